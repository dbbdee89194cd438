"""Signs that an output should be reviewed."""

import re
from collections import Counter

from .words import WORD

FLAGS = ("lost_span", "missing_term", "repetition", "truncated", "too_short", "too_long", "unknown_symbols")
REPEATED_CHARACTERS = re.compile(r"(\S{1,8}?)\1{5}")
MAX_LENGTH_RATIO = 2.5
LENGTH_SLACK = 4  # tokens


def has_repetition(source: str, output: str) -> bool:
    """Whether `output` repeats itself clearly more than `source` does."""
    if REPEATED_CHARACTERS.search(output) and not REPEATED_CHARACTERS.search(source):
        return True
    excess = count_repeated_trigrams(output)
    return excess >= 3 and excess >= count_repeated_trigrams(source) + 3


def count_repeated_trigrams(text: str) -> int:
    """A word that occurs three times in a row counts as three repeats."""
    words = WORD.findall(text.lower())
    trigrams = Counter(zip(words, words[1:], words[2:], strict=False))
    return trigrams.total() - len(trigrams) + sum(3 for first, second, third in trigrams if first == second == third)


def check_length(source_length: int, output_length: int, length_ratio: float) -> str | None:
    """Lengths are in tokens, and `length_ratio` is the usual number of output tokens for each source token."""
    expected_length = length_ratio * source_length
    if output_length <= 1 or MAX_LENGTH_RATIO * output_length < expected_length - LENGTH_SLACK / 2:
        return "too_short"
    return "too_long" if output_length > MAX_LENGTH_RATIO * expected_length + LENGTH_SLACK else None
