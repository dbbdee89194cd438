"""Lossless sentence splitting: where a line's segments are. All that lies between them is copied."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise

from .languages import get_base_language
from .spans import Span, pair_tags, replace_spans

Range = tuple[int, int]

ALPHANUMERIC = re.compile(r"[^\W_]")
# In the masked line, every character of a span is one of these private-use characters.
CONTENT, EMOJI, OPENING_TAG, CLOSING_TAG = "\ue000\ue001\ue002\ue003"
CLOSERS = f"\"'”“’»«›)\\]」』）】{CLOSING_TAG}"
SENTENCE_END = re.compile(
    rf"(?<![.!?…।॥؟۔።։])(?P<stop>[.!?…।॥؟۔።։]++)[{CLOSERS}]*+(?:\s*+{EMOJI}++)*+(?:\s++(?=\S)|(?<={EMOJI}))"
    rf"|(?<![。！？])(?P<wide_stop>[。！？]++)[”’」』）】\"){CLOSING_TAG}]*+"
    rf"|(?<!{EMOJI}){EMOJI}++\s++(?=\S)"
)
# A line that does not match is one segment as it stands. It makes ordinary text cheap.
MAY_NEED_SPLITTING = re.compile(r"^[^\w]|[^\w ,'’&;:-](?!$)|[^\w.!?。！？]$|^\d+[.)]\s")
LINE_PREFIX = re.compile(r"\s*+(?:(?:[-*+•◦▪–—]|#{1,6}|>+|\d{1,3}[.)](?=\s+[^\Wa-z])|\[[ xX]\])\s++)*+")
BLOCK_TAG = re.compile(
    r"<!--|</?(?:p|br|hr|div|li|[uod]l|d[td]|t[rdh]|h[1-6]|blockquote|section|body|html)[\s/>]", re.I
)
DELIMITER = re.compile(r"""[()\[\]"“”„«»‹›「」『』（）【】]|(?<!\w)['‘]|['’](?!\w)""")
CLOSING_DELIMITERS = {
    **dict(zip("([\"'“‘«»‹›「『（【", ")]\"'”’»«›‹」』）】", strict=True)),
    "„": "“”",
}
ABBREVIATION_CONTEXT = 40  # characters on each side of a full stop


def find_segments(line: str, language: str | None, spans: Sequence[Span] = ()) -> list[Range]:
    """The ranges of `line` to translate, in linear time. Outside them are whitespace, list markers, block tags, emoji
    at a sentence's edge, and the quotes, brackets and tags that enclose a whole sentence or cross into another.
    """
    if not spans and not MAY_NEED_SPLITTING.search(line):
        return [(0, len(line))] if ALPHANUMERIC.search(line) else []
    masked = replace_spans(line, spans, [get_mask(span) for span in spans])
    boundaries = {0, len(line), *find_sentence_ends(masked, language)}
    boundaries.update(index for match in re.finditer("\t", masked) for index in match.span())
    excluded = [LINE_PREFIX.match(masked).span()]  # type: ignore[union-attr]
    excluded += [(span.start, span.end) for span in spans if span.kind == "tag" and BLOCK_TAG.match(span.text)]
    sentence_starts = sorted(boundaries.union(*excluded))
    blanked = blank_ranges(masked, excluded)

    pairs = sorted([*pair_delimiters(masked), *((one[:2], other[:2]) for one, other in pair_tags(spans))])
    sentences = [trim_range(blanked, *bounds) for bounds in pairwise(sentence_starts)]
    for opening, closing in pairs:  # outermost first
        first, last = (bisect_right(sentence_starts, delimiter[0]) - 1 for delimiter in (opening, closing))
        if first != last or sentences[first] == (opening[0], closing[1]):
            excluded += opening, closing
            for index, (start, end) in ((first, opening), (last, closing)):
                if start == sentences[index][0]:
                    sentences[index] = trim_range(blanked, end, sentences[index][1])
                elif end == sentences[index][1]:
                    sentences[index] = trim_range(blanked, sentences[index][0], start)
    blanked = blank_ranges(masked, excluded)
    ranges = (trim_range(blanked, *bounds) for bounds in pairwise(sorted(boundaries.union(*excluded))))
    return [bounds for bounds in ranges if has_words(blanked[slice(*bounds)])]


def get_mask(span: Span) -> str:
    """Sentences do not end inside a span, and a span is not a word to translate."""
    if span.kind == "tag":
        return (CLOSING_TAG if span.text[1] == "/" else OPENING_TAG) * len(span.text)
    return (EMOJI if span.kind == "emoji" else CONTENT) * len(span.text)


def has_words(text: str) -> bool:
    """Tokenized corpora write punctuation as entities, such as `&quot;`."""
    return ALPHANUMERIC.search(re.sub(r"&\w{2,6};", "", text) if "&" in text else text) is not None


def blank_ranges(text: str, ranges: list[Range]) -> str:
    characters = list(text)
    for start, end in ranges:
        characters[start:end] = " " * (end - start)
    return "".join(characters)


def trim_range(masked: str, start: int, end: int) -> Range:
    while start < end and (masked[start].isspace() or masked[start] == EMOJI):
        start += 1
    while start < end and (masked[end - 1].isspace() or masked[end - 1] == EMOJI):
        end -= 1
    return start, end


def pair_delimiters(text: str) -> Iterator[tuple[Range, Range]]:
    """The matching quotes and brackets. A delimiter with no partner, such as an inch mark, is ordinary text."""
    stack: list[re.Match[str]] = []
    for match in DELIMITER.finditer(text):
        for depth in range(1, min(len(stack), 3) + 1):
            if match[0] in CLOSING_DELIMITERS[stack[-depth][0]]:
                yield stack[-depth].span(), match.span()
                del stack[-depth:]
                break
        else:
            follows_word = text[match.start() - 1 : match.start()].isalnum()
            if match[0] in CLOSING_DELIMITERS and not (follows_word and match[0] in "\"'" and text.isascii()):
                stack.append(match)


def find_sentence_ends(masked: str, language: str | None) -> Iterator[int]:
    for match in SENTENCE_END.finditer(masked):
        following = masked[match.end() : match.end() + ABBREVIATION_CONTEXT]
        first_letter = letter[0] if (letter := ALPHANUMERIC.search(following)) else ""
        if match["wide_stop"]:
            is_end = True
        elif not match["stop"]:  # an emoji in place of a full stop
            is_end = first_letter.isupper()
        elif first_letter.islower() and (match[0].strip() != match["stop"] or match["stop"] in ("...", "…")):
            is_end = False  # "Stop!" he said
        elif match["stop"] in ("...", "…") and masked[match.start() - 1 : match.start()].isspace():
            is_end = False  # an omission
        else:
            preceding = masked[max(match.start() - ABBREVIATION_CONTEXT, 0) : match.start()]
            is_end = match["stop"] != "." or not is_abbreviation(preceding, following, language)
        if is_end:
            yield match.end()


def is_abbreviation(preceding: str, following: str, language: str | None) -> bool:
    """Whether the full stop between two texts is inside a sentence, by sentencex's rules for `language`.

    sentencex gets only the neighbouring words, because it never splits inside quotes or brackets.
    """
    import sentencex

    def remove_delimiters(text: str) -> str:
        text = re.sub(f"{CONTENT}+", "10", text)
        return re.sub(f"[{CLOSERS}(\\[„‘{EMOJI}{OPENING_TAG}]", "", text)

    left = remove_delimiters(preceding).lstrip() + "."
    pieces = sentencex.segment(get_base_language(language) or "en", f"{left} {remove_delimiters(following).lstrip()}")
    length = 0
    for piece in pieces:
        length += len("".join(piece.split()))
        if length == len("".join(left.split())):
            return False
    return True


def are_single_sentences(texts: list[str], language: str | None) -> bool:
    return sum(len(find_segments(text, language)) == 1 for text in texts) >= 0.75 * len(texts)
