"""New pairs for transcriptions: the start of one aligned pair, and the end of another (after Ryan and Hulden, 2020)."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from random import Random

from .alignment import Ids, Unit

JOINT_COUNT = 2
OVERLAP = 2  # aligned units that the two pairs share at the joint, so that each keeps some of its context


class Splicer:
    def __init__(self, alignments: Sequence[list[Unit]], marker_id: int) -> None:
        self.marker_id = marker_id
        self.alignments = [units for units in alignments if len(units) >= OVERLAP]
        self.max_length = max(map(len, alignments))
        self.endings: dict[tuple[Unit, ...], list[list[Unit]]] = defaultdict(list)
        for units in self.alignments:
            for index in range(OVERLAP, len(units) + 1):
                self.endings[tuple(units[index - OVERLAP : index])].append(units[index:])

    def generate_pair(self, rng: Random) -> tuple[Ids, Ids]:
        while True:
            units = rng.choice(self.alignments)
            for _ in range(JOINT_COUNT):
                index = rng.randint(OVERLAP, len(units))
                units = units[:index] + rng.choice(self.endings[tuple(units[index - OVERLAP : index])])
            target = tuple(token for _, emitted in units for token in emitted)
            if target and len(units) <= self.max_length:
                return (*(token for token, _ in units), self.marker_id), target


def measure_agreement(alignments: Sequence[list[Unit]]) -> float:
    """The probability that a source token emits the same tokens in two pairs in which it has the same neighbours.

    It is near 1 for a pronunciation or a transliteration, and low where the two sides do not correspond in order.
    """
    emissions: dict[Ids, Counter[Ids]] = defaultdict(Counter)
    for units in alignments:
        source = (-1, *(token for token, _ in units), -1)
        for index, (_, emitted) in enumerate(units):
            emissions[source[index : index + 3]][emitted] += 1
    repeated = [counts for counts in emissions.values() if counts.total() > 1]
    agreeing = sum(count * (count - 1) / (counts.total() - 1) for counts in repeated for count in counts.values())
    return agreeing / max(sum(counts.total() for counts in repeated), 1)
