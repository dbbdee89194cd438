"""Protected spans: the parts of a text that a translation must contain unchanged."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any, NamedTuple

_BRACES = r"\{[^{}]*+\}"
for _ in range(4):  # ICU messages nest, and a bounded depth keeps matching linear
    _BRACES = rf"\{{(?:[^{{}}]++|{_BRACES})*+\}}"
_ADDRESS_CHARACTER = r"[^\s<>\"«»“”„‘’‹›`()\[\]\p{Extended_Pictographic}\u3000-\u303f\uff00-\uff65]"
_ADDRESS_TAIL = rf"(?:{_ADDRESS_CHARACTER}|\({_ADDRESS_CHARACTER}*+\))+(?<![.,;:!?'…])"
_ASCII_START = r"(?<![A-Za-z0-9_])"
_DOMAINS = "com|org|net|edu|gov|info|io|dev|app|ai|eu|uk|de|fr|nl|ch|ru|cn|jp"
_EXTENSIONS = (
    "txt|md|rst|pdf|docx?|xlsx?|pptx?|csv|tsv|jsonl?|xml|ya?ml|toml|ini|cfg|conf|log|html?|css|js|ts|py|rs|java|cpp|sh"
    "|sql|exe|dll|zip|tar|gz|png|jpe?g|gif|svg|mp[34]|wav"
)

# The first kind that matches at a position wins.
PATTERNS = {
    "tag": r"""<!--.{0,500}?-->|</?(?:[A-Za-z][\w:.-]*+|\d++)"""
    r"""(?:\s++[\w:.@-]++(?:\s*+=\s*+(?:"[^"<]*+"|'[^'<]*+'|[^\s"'<>]++))?)*+\s*+/?>"""
    r"""|\[/?(?:b|i|u|s|url|color|size|quote|code)(?:=[^\[\]\s]++)?\]""",
    "url": rf"{_ASCII_START}(?:[A-Za-z][A-Za-z0-9+]{{1,15}}://|www\.|mailto:){_ADDRESS_TAIL}"
    rf"|(?<![A-Za-z0-9_.@/\\-])(?:[A-Za-z0-9-]++\.){{1,6}}(?:{_DOMAINS})(?![A-Za-z0-9_@-]|\.[A-Za-z])"
    rf"(?:(?::\d++)?/(?:{_ADDRESS_TAIL})?)?",
    "email": r"(?<![\p{Latin}0-9_.+-])[\p{Latin}0-9_.+-]++@[\p{Latin}0-9-]++(?:\.[\p{Latin}0-9-]++)++"
    r"|(?<![\w@])@[A-Za-z]\w*+",
    "placeholder": r"%%|%\(\w++\)[-+#0]*+\d*+(?:\.\d++)?[A-Za-z]|%[A-Z][A-Z_0-9]++%"
    r"|(?!(?<=\d)%[A-Za-z]{2})%(?:\d++\$)?[-+#0]*+(?:\d++|\*)?(?:\.(?:\d++|\*))?(?:(?:hh?|ll?|[zjtL])?[diouxXfeg]|[A-Za-z@])"
    rf"|(?<!\d)%\d++|<%.{{0,200}}?%>|[$%#]?{_BRACES}|\$\([^()]++\)|\$[A-Za-z_][A-Za-z0-9_]*+\$?|\$\d(?![.,]?\d)"
    r"|\[\[[^\[\]]++\]\]|`[^`]{1,200}+`|(?<![\w:]):[a-z_]{2,}+:?|(?<!\w)__\w+__(?!\w)"
    r"|&(?!apos;|quot;)(?:[a-z]{2,8}|#\d++|#x[0-9A-Fa-f]++);|\\[nrt]",
    "path": rf"(?<![\w/\\.<>%)\]}}])(?:(?:~|\.\.?)?/(?=[A-Za-z_.])|[A-Za-z]:[\\/]|\\\\){_ADDRESS_TAIL}"
    rf"|(?<![A-Za-z0-9_./\\-])(?:[A-Za-z0-9_-]++[./\\]){{1,20}}(?<=\.)(?:{_EXTENSIONS})(?![A-Za-z0-9_])",
    "emoji": r"(?:(?=[\p{Extended_Pictographic}\p{Regional_Indicator}]|[#*0-9]\ufe0f?\u20e3)\X)++",
    # An identifier such as A320 or 3f2a is one span. A suffix, as in 3rd or 10km, is left to the model.
    "number": rf"{_ASCII_START}(?:[A-Za-z_]++|\d++[A-Za-z]++)\d[A-Za-z0-9_]*+(?:\.\d++)*+"
    r"|(?:(?<![^\s(\[>=])[-+−])?\d++(?:[.,:/-]\d++)*+",
}
SPAN_KINDS = tuple(PATTERNS)
# Most sentences match neither of these, and need no further work.
POSSIBLE_SPAN = re.compile(r"[^\w\s.,;!?'\"()\-«»“”„’。，！？、]|[\d_]|\.\w")
ARGUMENT_SUFFIX = re.compile(r"[A-Za-z@][A-Za-z0-9]")  # from the argument's last character
POSSIBLE_MARKUP = re.compile(r"[%{$<]")
POSITIONAL_ARGUMENT = re.compile(r"%(?![%({]|\d+\$|\d+$|\w+%$).+|\{(?:[:!][^{}]*)?\}")
TAG_NAME = re.compile(r"[<\[](/?)([\w:.-]+)")
MAX_ADDED_DIGITS = 2  # a translation may write "May" or "twelve" in digits


class Span(NamedTuple):
    start: int
    end: int
    kind: str
    text: str

    @property
    def key(self) -> str:
        """What must stay equal. The model chooses between a decimal point and a decimal comma."""
        return self.text.replace(",", ".") if self.kind == "number" else self.text

    @property
    def is_positional(self) -> bool:
        """Whether this is a format argument that is identified only by its order, such as `%s` or `{}`."""
        return self.kind == "placeholder" and POSITIONAL_ARGUMENT.fullmatch(self.text) is not None


@cache
def compile_span_pattern() -> Any:
    import regex  # for Unicode properties and grapheme clusters

    return regex.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in PATTERNS.items()))


def find_spans(text: str, kinds: Collection[str] = SPAN_KINDS) -> list[Span]:
    if not kinds or not POSSIBLE_SPAN.search(text):
        return []
    matches = compile_span_pattern().finditer(text)
    return [
        Span(match.start(), match.end(), match.lastgroup, match[0]) for match in matches if match.lastgroup in kinds
    ]


def replace_spans(text: str, spans: Sequence[Span], replacements: Sequence[str]) -> str:
    """`spans` are in ascending order and do not overlap."""
    parts, position = list[str](), 0
    for span, replacement in zip(spans, replacements, strict=True):
        parts += text[position : span.start], replacement
        position = span.end
    return "".join(parts) + text[position:]


def remove_spans(text: str, spans: Sequence[Span]) -> str:
    return replace_spans(text, spans, [" "] * len(spans))


def pair_tags(spans: Sequence[Span]) -> list[tuple[Span, Span]]:
    """Each opening tag with its closing tag, outermost first. Pairs never cross; a tag with no partner is omitted."""
    stack: list[tuple[str, Span]] = []
    open_counts, pairs = Counter[str](), []
    for span in spans:
        if span.kind != "tag" or span.text.endswith("/>") or not (match := TAG_NAME.match(span.text)):
            continue
        name = match[2].lower()
        if not match[1]:
            stack.append((name, span))
            open_counts[name] += 1
            continue
        while open_counts[name]:
            open_name, opening = stack.pop()
            open_counts[open_name] -= 1
            if open_name == name:
                pairs.append((opening, span))
                break
    return sorted(pairs)


def describe_nesting(text: str, spans: Sequence[Span]) -> Counter[tuple[tuple[str, ...], bool]]:
    """For each tag pair: the opening tags from the outermost to its own, and whether it encloses any text."""
    nesting: Counter[tuple[tuple[str, ...], bool]] = Counter()
    ancestors: list[tuple[Span, Span]] = []
    for opening, closing in pair_tags(spans):
        ancestors = [*(pair for pair in ancestors if pair[1].start > opening.start), (opening, closing)]
        content = text[opening.end : closing.start]
        has_text = bool(remove_spans(content, find_spans(content, ["tag"])).strip())
        nesting[tuple(pair[0].text for pair in ancestors), has_text] += 1
    return nesting


def preserves_spans(source: str, source_spans: Sequence[Span], output: str, kinds: Collection[str]) -> bool:
    """Whether `output` has each span exactly as often as `source`, with positional arguments in the same order and
    tags nested in the same way, and no placeholder or tag of its own.
    """
    if not source_spans and not POSSIBLE_MARKUP.search(output):
        return True
    output_spans = find_spans(output, kinds)
    expected_counts = Counter(span.key for span in source_spans)
    has_numbers = any(span.kind == "number" for span in source_spans)

    def is_allowed_addition(span: Span) -> bool:
        if span.kind == "number":
            return not has_numbers or len(span.text) <= MAX_ADDED_DIGITS
        return span.kind not in ("placeholder", "tag") or span.text.startswith(("$", "&"))

    checked = [span for span in output_spans if span.key in expected_counts or not is_allowed_addition(span)]
    return (
        Counter(span.key for span in checked) == expected_counts
        and [span.text for span in checked if span.is_positional]
        == [span.text for span in source_spans if span.is_positional]
        and describe_nesting(output, checked) == describe_nesting(source, source_spans)
        and find_suffixed_arguments(output, checked) <= find_suffixed_arguments(source, source_spans)
    )


def find_suffixed_arguments(text: str, spans: Sequence[Span]) -> set[str]:
    """The printf arguments that run into a Latin letter or digit, as in "%ds". A model that copies "%lu" token by token
    can write "%luu", which parses as the same argument.
    """
    return {span.text for span in spans if span.text[0] == "%" and ARGUMENT_SUFFIX.match(text, span.end - 1)}
