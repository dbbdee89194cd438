"""Blending a corpus with extra pairs, which are synthetic or replayed, at a fixed share of the tokens."""

from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np

from .batching import get_pair_lengths

Example = dict[str, list[int]]  # input_ids and labels
type Examples = datasets.Dataset | list[Example]
MAX_REPEAT_COUNT = 100
MAX_LIST_TOKENS = 1_000_000  # of the real pairs. A list is faster to read than Arrow, but it is all in memory.


@dataclass(frozen=True)
class Blend:
    """One pass over `examples` holds the real pairs `repeat_count` times, so that each epoch has other extra pairs."""

    examples: Examples
    lengths: np.ndarray  # [examples, 2]
    repeat_count: int = 1


def blend_examples(real: datasets.Dataset, extra: Examples, extra_fraction: float) -> Blend:
    real_lengths, extra_lengths = get_pair_lengths(real), get_pair_lengths(extra)
    tokens_per_epoch = real_lengths.sum() * extra_fraction / (1 - extra_fraction)
    repeat_count = int(np.clip(round(extra_lengths.sum() / tokens_per_epoch), 1, MAX_REPEAT_COUNT))
    extra_count = max(round(repeat_count * tokens_per_epoch / extra_lengths.sum(1).mean()), 1)
    extra_indices = np.resize(np.random.RandomState(0).permutation(len(extra)), extra_count)
    indices = np.concatenate([np.tile(np.arange(len(real)), repeat_count), len(real) + extra_indices])
    lengths = np.concatenate([real_lengths, extra_lengths])[indices]
    if isinstance(extra, list) and real_lengths.sum() <= MAX_LIST_TOKENS:
        examples = real.to_list() + extra
        return Blend([examples[index] for index in indices.tolist()], lengths, repeat_count)
    parts: Any = [real, datasets.Dataset.from_list(extra, real.features) if isinstance(extra, list) else extra]
    return Blend(datasets.concatenate_datasets(parts).select(indices, keep_in_memory=True), lengths, repeat_count)
