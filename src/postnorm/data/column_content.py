"""What a column holds, judged from a sample of its cells."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from enum import StrEnum
from itertools import pairwise

from ..text.fields import TAG_SEPARATORS
from ..text.languages import LANGUAGE_CODE, get_base_language
from .text_profile import SENTENCE_END

NUMBERS = re.compile(r"[-+±$€£#(\[]?\d[\d\s.,:;/%+()\[\]eE€TZ-]*|[-+]?\.\d+|nan|-?inf")  # also dates and alignments
KEY = re.compile(
    r"(?=\S*\d)[\w.:/#@|+-]+"  # s001, or a UUID
    r"|[A-Za-z]\w*([._/]\w+|::?[a-z]\w*)+"  # menu.file.open, BUTTON_SAVE
    r"|[a-z]+([A-Z][a-z]+)+"
    r"|(\d ?)?\w+\.? \d+[:.]\d+",  # a verse: GEN 1:1
    re.ASCII,
)
ATTRIBUTION = re.compile(r"\bCC[- ]?(BY|0)|©|\battribution:|^(https?://|www\.)\S+$|^[\w.+-]+@[\w.-]+$", re.IGNORECASE)
UPPER_CASE_TAG = re.compile(r"[A-Z0-9][A-Z0-9._:=()/$-]*|\w+=[\w.:-]+|_")
PART_OF_SPEECH = re.compile(
    r"(n|v|a|r|adj|adv|adp|aux|det|noun|verb|adjective|adverb|num|prep|pron|propn|conj|intj|nn|vb|jj|rb)[a-z]?\.?",
    re.IGNORECASE,
)
MAX_LABELS = 12


class Content(StrEnum):
    """The values name the content in messages."""

    EMPTY = "nothing"
    SPARSE = "mostly empty"
    ROW_NUMBERS = "row numbers"
    NUMBERS = "numbers"
    KEYS = "keys"
    LANGUAGE_CODES = "language codes"
    LABELS = "labels"
    ATTRIBUTIONS = "attributions"
    TAGS = "tags"
    TEXT = "text"


def classify_column(cells: Sequence[str]) -> Content:
    values = [value for cell in cells if (value := cell.strip())]
    if not values:
        return Content.EMPTY
    counts = Counter(values)

    def has_mostly(pattern: re.Pattern[str], share: float = 0.9) -> bool:
        matches = sum(count for value, count in counts.items() if len(value) < 200 and pattern.fullmatch(value))
        return matches >= share * len(values)

    if has_mostly(NUMBERS):
        return Content.ROW_NUMBERS if is_counter(values) else Content.NUMBERS
    is_repetitive = len(counts) <= len(values) / 2
    if is_repetitive and has_mostly(LANGUAGE_CODE, 1) and _are_language_codes(counts):
        return Content.LANGUAGE_CODES
    if sum(count for value, count in counts.items() if ATTRIBUTION.search(value[:200])) >= 0.8 * len(values):
        return Content.ATTRIBUTIONS
    if _are_tags(counts) or (len(counts) > 1 and has_mostly(PART_OF_SPEECH)):
        return Content.TAGS
    if has_mostly(KEY, 0.8):
        return Content.LABELS if is_repetitive else Content.KEYS
    if len(values) < len(cells) / 3:
        return Content.SPARSE
    are_names = all(len(value.split()) <= 3 and not SENTENCE_END.search(value) for value in counts)
    if is_repetitive and (len(counts) == 1 or (are_names and len(counts) <= MAX_LABELS)):
        return Content.LABELS
    return Content.ATTRIBUTIONS if len(values) > 2 and _are_numbered_credits(values) else Content.TEXT


def is_counter(values: Sequence[str]) -> bool:
    """Whether the values count upwards after a fixed prefix: 1, 2, 3 or s001, s002, s003."""
    matches = [re.fullmatch(r"([^\d\s]*)(\d{1,18})\.?", value.strip()) for value in values]
    numbered = [match for match in matches if match]
    if len(numbered) < max(len(values), 3) or len({match[1] for match in numbered}) > 1:
        return False
    return all(int(first[2]) < int(second[2]) for first, second in pairwise(numbered))


def does_target_depend_on(column: Sequence[str], sources: Sequence[str], targets: Sequence[str], share: float) -> bool:
    """Whether at least `share` of the rows have a source with several targets, and `column` tells those apart."""
    groups: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)
    for value, source, target in zip(column, sources, targets, strict=True):
        groups[source].add((value, target))
    ambiguous = [group for group in groups.values() if len({target for _, target in group}) > 1]
    row_count = sum(map(len, ambiguous))
    resolved_count = sum(len({value for value, _ in group}) for group in ambiguous)
    return row_count > 0 and row_count >= share * len(sources) and resolved_count >= 0.9 * row_count


def _are_language_codes(counts: Counter[str]) -> bool:
    languages = [get_base_language(value) for value in counts]
    return all(languages) and (len(counts) == 1 or 2 * sum(len(one or "") == 2 for one in languages) > len(counts))


def _are_tags(counts: Counter[str]) -> bool:
    """Feature bundles such as N;NOM;PL, TENSE:PAST or Case=Nom|Number=Sing."""
    if len(counts) < 2 and not any(";" in value for value in counts):
        return False
    tags = Counter(tag for value in counts.elements() for tag in re.split(f"[{TAG_SEPARATORS}]+", value[:200]) if tag)
    if not tags or len(tags) > 500:
        return False
    is_closed = len(tags) <= 0.3 * tags.total()
    are_upper_case = sum(count for tag, count in tags.items() if UPPER_CASE_TAG.fullmatch(tag)) >= 0.9 * tags.total()
    bundle_count = sum(count for value, count in counts.items() if re.fullmatch(r"\S+[;|+:=]\S*[^\W\d]\S*", value[:80]))
    if bundle_count >= counts.total() / 2:
        return are_upper_case or is_closed or all(";" in value and " " not in value for value in counts)
    # Upper-case phones have one or two letters, and a few upper-case words are labels.
    long_tag_count = sum(count for tag, count in tags.items() if len(tag.rstrip("012")) > 2)
    is_varied = len(counts) > MAX_LABELS or tags.total() > 1.5 * counts.total()
    return are_upper_case and is_closed and is_varied and len(tags) <= 150 and long_tag_count >= tags.total() / 4


def _are_numbered_credits(values: list[str]) -> bool:
    """Cells that repeat one phrase around a varying number, such as "Contributed by user #12"."""
    return len({value[:10] for value in values}) == 1 and all(
        len(value) >= 10 and re.search(r"#\d", value) for value in values
    )
