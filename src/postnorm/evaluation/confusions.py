"""The most common errors in words and pronunciations."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from .scores import References, choose_token_splitter, find_closest_reference

MAX_CONFUSION_COUNT = 10


class Confusion(NamedTuple):
    expected: str  # empty for an inserted token
    actual: str  # empty for a deleted token
    occurrences: int


def count_confusions(outputs: Sequence[str], references: References) -> list[Confusion]:
    """Align each output with its closest reference, and return the most frequent edits."""
    split_tokens, counts = choose_token_splitter(references), Counter[tuple[str, str]]()
    for output, texts in zip(outputs, references, strict=True):
        actual = split_tokens(output)
        _, expected = find_closest_reference(actual, [*map(split_tokens, texts)])
        for edit in Levenshtein.editops(expected, actual):
            expected_token = "" if edit.tag == "insert" else expected[edit.src_pos]
            actual_token = "" if edit.tag == "delete" else actual[edit.dest_pos]
            counts[expected_token, actual_token] += 1
    return [Confusion(*tokens, count) for tokens, count in counts.most_common(MAX_CONFUSION_COUNT)]
