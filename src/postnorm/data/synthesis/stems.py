"""New pairs for inflection: a copied stem gets another beginning (after Anastasopoulos and Neubig, 2019)."""

from collections.abc import Collection, Sequence
from difflib import SequenceMatcher
from random import Random

from .alignment import Ids

MIN_STEM_LENGTH = 2
KEPT_LENGTH = 5  # tokens at the stem's end stay, since they select the suffix
MISSPELLING_RATE = 0.3  # of the new beginnings. Half of their tokens are random, so that rare letters are copied too.


class StemReplacer:
    """For a joint vocabulary. `tag_ids` are the source tokens that are not letters of the word."""

    def __init__(self, pairs: Sequence[tuple[Ids, Ids]], tag_ids: Collection[int]) -> None:
        words = [tuple(token for token in source if token not in tag_ids) for source, _ in pairs]
        matches = (SequenceMatcher(None, *pair, autojunk=False).find_longest_match() for pair in pairs)
        self.stems = [
            (*pair, match) for pair, match in zip(pairs, matches, strict=True) if match.size >= MIN_STEM_LENGTH
        ]
        self.copied_fraction = sum(match.size for _, _, match in self.stems) / max(sum(map(len, words)), 1)
        self.words, self.letters = words, sorted({token for word in words for token in word})

    def generate_pair(self, rng: Random) -> tuple[Ids, Ids]:
        source, target, (source_start, target_start, size) = rng.choice(self.stems)
        removed_count, word = rng.randint(0, max(size - KEPT_LENGTH, 0)), rng.choice(self.words)
        beginning = word[: rng.randint(0, max(len(word) - 2, 1))]
        if rng.random() < MISSPELLING_RATE:
            beginning = tuple(rng.choice(self.letters) if rng.random() < 0.5 else token for token in beginning)
        return (
            source[:source_start] + beginning + source[source_start + removed_count :],
            target[:target_start] + beginning + target[target_start + removed_count :],
        )
