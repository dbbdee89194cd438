"""What one side of a corpus holds: sentences, words, or symbols from a closed inventory."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from ..text.fields import remove_tag_fields

SENTENCE_END = re.compile(r"[.!?。！？।؟።][\"'”’»」)]?$")
MAX_SYMBOL_LETTERS = 2.5  # the mean for phones and other short symbols
MAX_SHORT_SYMBOLS = 600
MAX_LONG_SYMBOLS = 200
MAX_FIXED_POSITION_WORDS = 12


@dataclass(frozen=True)
class TextProfile:
    alphabet: Counter[str]
    mean_length: float  # in characters
    is_closed_inventory: bool  # space-separated symbols, such as phones, of which new text has no new ones
    is_sentences: bool

    @classmethod
    def from_texts(cls, texts: Iterable[str], source_fields: Sequence[str] | None = None) -> Self:
        """The profile of a non-empty sample. Repeated texts count once, and tag fields do not count."""
        distinct = [text for text in dict.fromkeys(remove_tag_fields(text, source_fields) for text in texts) if text]
        if not distinct:
            return cls(Counter(" "), 1.0, is_closed_inventory=False, is_sentences=False)
        token_rows = [text.split() for text in distinct]
        alphabet = Counter("".join(distinct))
        mean_length, mean_tokens = alphabet.total() / len(distinct), sum(map(len, token_rows)) / len(distinct)
        is_closed = mean_tokens >= 1.5 and _is_closed_inventory(token_rows)
        is_punctuated = sum(bool(SENTENCE_END.search(text)) for text in distinct) > 0.3 * len(distinct)
        is_unspaced_prose = mean_length > 30 and len(alphabet) > 70
        is_sentences = not is_closed and (mean_tokens >= 3.5 or is_punctuated or is_unspaced_prose)
        return cls(alphabet, mean_length, is_closed, is_sentences and (is_punctuated or not _has_word_slot(token_rows)))

    def compute_alphabet_overlap(self, other: Self) -> float:
        """The share of characters, on the side with the smaller share, that the other side uses often too."""

        def compute_coverage(first: Counter[str], second: Counter[str]) -> float:
            threshold = 1e-4 * second.total()
            return sum(count for character, count in first.items() if second[character] > threshold) / first.total()

        return min(compute_coverage(self.alphabet, other.alphabet), compute_coverage(other.alphabet, self.alphabet))


def compute_bigram_overlap(first: str, second: str) -> float:
    """The Dice coefficient of two texts' sets of character bigrams."""
    first_bigrams, second_bigrams = (set(pairwise(f" {text} ")) for text in (first, second))
    return 2 * len(first_bigrams & second_bigrams) / (len(first_bigrams) + len(second_bigrams))


def count_letters(token: str) -> int:
    return sum(unicodedata.category(character)[0] != "M" for character in token)


def _is_closed_inventory(token_rows: list[list[str]]) -> bool:
    counts = Counter(token for row in token_rows for token in row)
    if len(counts) > MAX_SHORT_SYMBOLS:
        return False
    unseen_probability = sum(count == 1 for count in counts.values()) / counts.total()  # Good-Turing estimate
    mean_letters = sum(count_letters(token) * count for token, count in counts.items()) / counts.total()
    if mean_letters <= MAX_SYMBOL_LETTERS:
        return unseen_probability <= 0.25 and not _has_word_slot(token_rows)
    return unseen_probability <= 0.005 and len(counts) <= MAX_LONG_SYMBOLS and not _has_word_slot(token_rows)


def _has_word_slot(token_rows: list[list[str]]) -> bool:
    """Whether one position holds words of its own, as in "ház N NOM PL".

    A paradigm table repeats each lemma, so no lemma is rare, yet the next table has new ones. Symbols of a closed
    inventory move between positions instead.
    """
    token_rows = token_rows[:: len(token_rows) // 2000 + 1]
    for direction in (1, -1):
        indices: defaultdict[str, set[int]] = defaultdict(set)
        for row in token_rows:
            for index, token in enumerate(row[::direction]):
                indices[token].add(index)
        for index in range(3):
            tokens = [row[::direction][index] for row in token_rows if len(row) > index]
            words = [token for token in tokens if len(indices[token]) == 1 and count_letters(token) > 2]
            if len(set(words)) > MAX_FIXED_POSITION_WORDS and len(words) > 0.8 * len(token_rows):
                other_tokens = [token for row in token_rows for i, token in enumerate(row[::direction]) if i != index]
                if len(set(other_tokens)) < 0.2 * len(other_tokens):  # in prose, the other positions are open too
                    return True
    return False
