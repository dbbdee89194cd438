"""Letter case: converting a source to the case that a model was trained on, and its translation back."""

import re
from collections.abc import Callable, Sequence

from .languages import get_base_language
from .spans import Span, remove_spans, replace_spans
from .words import LETTERS

CASED_WORD = re.compile(r"[^\W\d_]+(?:['’][^\W\d_]+)*")
LOWERCASE_LONG_WORD = re.compile(r"(?<![\w'’-])[a-z]{5}")  # a quick test that rules out title case
MAX_MINOR_WORD_LENGTH = 4  # title case may leave such words in lower case
MAX_OUTLIER_SHARE = 0.002
MIN_UPPERCASE_SHARE = 0.05
DOTLESS_I_LANGUAGES = ("tr", "az")


def detect_corpus_case(texts: Sequence[str]) -> str:
    """Returns "lower" or "upper" for one-case texts. Where many texts are in capitals and others are not, a model
    learns what capitals mean, and the result is "significant". Otherwise it is "mixed".
    """
    with_upper, with_lower = sum(text != text.lower() for text in texts), sum(text != text.upper() for text in texts)
    if min(with_upper, with_lower) <= MAX_OUTLIER_SHARE * len(texts) and with_upper != with_lower:
        return "lower" if with_lower > with_upper else "upper"
    return "significant" if sum(map(str.isupper, texts)) >= MIN_UPPERCASE_SHARE * len(texts) else "mixed"


def detect_text_case(text: str, spans: Sequence[Span] = ()) -> str | None:
    """Returns "upper" for a text in capitals, "title" for title case, and otherwise None. `spans` are ignored."""
    text = remove_spans(text, spans) if spans else text
    if LOWERCASE_LONG_WORD.search(text):
        return None
    if text.replace("ß", "").isupper():
        return "upper" if sum(map(len, LETTERS.findall(text))) > 1 else None
    words = CASED_WORD.findall(text)
    lowercase = [word for word in words if word[0].islower()]
    capitalized_count = sum(word[0].isupper() and not word[1:].isupper() for word in words)  # acronyms do not count
    is_title = capitalized_count >= 2 and capitalized_count > len(lowercase) and words[-1][0].isupper()
    return "title" if is_title and all(len(word) <= MAX_MINOR_WORD_LENGTH for word in lowercase) else None


def convert_case(text: str, case: str, language: str | None = None, spans: Sequence[Span] = ()) -> str:
    """`text` in "lower" or "upper" case, except for `spans`."""
    if spans:
        ends, starts = [0, *(span.end for span in spans)], [*(span.start for span in spans), len(text)]
        gaps = [convert_case(text[end:start], case, language) for end, start in zip(ends, starts, strict=True)]
        return "".join(gap + span.text for gap, span in zip(gaps, spans, strict=False)) + gaps[-1]
    if get_base_language(language) in DOTLESS_I_LANGUAGES:
        text = text.replace("i", "İ") if case == "upper" else text.replace("I", "ı").replace("İ", "i")
    return text.upper() if case == "upper" else text.lower()


def truecase_text(
    text: str, spans: Sequence[Span], get_cost: Callable[[str], tuple[int, int]], language: str | None = None
) -> str:
    """Restore ordinary case. Each word takes the form with the lowest `get_cost`, which starts with its number of
    tokens: a subword vocabulary has the longest tokens for the forms that were frequent in training.
    """
    masked = replace_spans(text, spans, [" " * len(span.text) for span in spans])
    words = [Span(*match.span(), "word", match[0]) for match in CASED_WORD.finditer(masked)]
    forms = []
    for word in words:
        lower = convert_case(word.text, "lower", language)
        capitalized = word.text[0] + lower[1:]
        if word is words[0] and not any(span.kind != "tag" and span.start < word.start for span in spans[:3]):
            forms.append(min(capitalized, word.text, key=lambda form: get_cost(form)[0]))
        elif not word.text.isupper() and word.text != capitalized:  # such as "McCoy"
            forms.append(word.text)
        else:
            forms.append(min(lower, capitalized, word.text, key=get_cost))
    return replace_spans(text, words, forms)
