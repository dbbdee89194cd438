"""Choosing the kind of synthetic pair that suits a corpus, if any does, and generating them."""

from collections.abc import Callable, Collection, Sequence
from random import Random

from ..blending import Example
from .alignment import Ids, align_pairs
from .splicing import Splicer, measure_agreement
from .stems import StemReplacer

MAX_ALIGNED_LENGTH = 40  # tokens on a side: the lattice grows with the product of the longest lengths
MIN_PAIR_COUNT = 50
MIN_COPIED_FRACTION = 0.5
MIN_AGREEMENT = 0.7

PairGenerator = Callable[[Random], tuple[Ids, Ids]]


def build_pair_generator(
    examples: Sequence[Example], tag_ids: Collection[int] | None, marker_id: int
) -> PairGenerator | None:
    """None if the sides do not correspond piece by piece. `tag_ids` is given only if the sources have tag fields, and
    the vocabulary is joint.

    A spliced pair can be wrong where a sound depends on distant letters, as stress does. So its source ends in
    `marker_id`, and the model can keep such errors out of its outputs for real words.
    """
    pairs = [(tuple(example["input_ids"][:-1]), tuple(example["labels"][:-1])) for example in examples]
    pairs = [pair for pair in pairs if all(0 < len(side) <= MAX_ALIGNED_LENGTH for side in pair)]
    if len(pairs) < MIN_PAIR_COUNT:
        return None
    if tag_ids is not None:
        replacer = StemReplacer(pairs, tag_ids)
        return replacer.generate_pair if replacer.stems and replacer.copied_fraction >= MIN_COPIED_FRACTION else None
    alignments = align_pairs(pairs)
    if len(alignments) < MIN_PAIR_COUNT or measure_agreement(alignments) < MIN_AGREEMENT:
        return None
    return Splicer(alignments, marker_id).generate_pair
