"""Batches that hold a budget of tokens and little padding, in an order that depends only on the seed and the epoch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch

from ..errors import PostNormError
from ..modeling.loss import IGNORE_INDEX


def is_arrow_dataset(dataset: Any) -> bool:
    """Whether its Arrow columns hold the examples as they are read: a `datasets.Dataset` with no transform."""
    import datasets  # imported here, like pyarrow below, so that translating does not wait for it to load

    return isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom"


def get_pair_lengths(dataset: Any) -> np.ndarray:
    """[pairs, 2]: the number of tokens in each pair's input_ids and labels."""
    import pyarrow.compute as pc

    names = ["input_ids", "labels"]
    if is_arrow_dataset(dataset):
        tables = dataset.select_columns(names).with_format("arrow").iter(100_000)
        return np.concatenate([np.stack([pc.list_value_length(table[name]) for name in names], 1) for table in tables])
    return np.array([[len(dataset[index][name]) for name in names] for index in range(len(dataset))])


class BatchSampler:
    """The batch sampler of one process. Every epoch, and every process, has the same number of batches.

    With `max_tokens`, pairs of similar length share a batch of at most that many source plus target tokens, padding
    included (a longer pair gets its own batch). Otherwise a batch is `batch_size` pairs drawn at random.
    """

    def __init__(
        self,
        lengths: np.ndarray,
        max_tokens: int | None,
        batch_size: int,
        seed: int,
        process_count: int = 1,
        rank: int = 0,
    ) -> None:
        self.seed, self.process_count, self.rank = seed, process_count, rank
        self.epoch = 0
        self.start_index = 0  # the first batch of the epoch to yield
        if max_tokens is None:
            self.sort_keys = np.zeros(len(lengths), np.int8)
            starts = list(range(0, len(lengths), batch_size))
        else:
            source, target = lengths.astype(np.int64).T
            # Source lengths ascend and descend alternately, so neighbours are similar where the target length changes.
            self.sort_keys = target * 2**32 + np.where(target % 2, source, -source)
            starts = find_batch_starts(lengths[np.argsort(self.sort_keys)], max_tokens)
        self.bounds = [*starts, len(lengths)]
        while (len(self.bounds) - 1) % process_count:  # halve the largest batch: no pair is dropped or repeated
            sizes = np.diff(self.bounds)
            largest = int(sizes.argmax())
            if sizes[largest] < 2:
                raise PostNormError(f"{len(lengths)} pairs cannot be divided evenly among {process_count} processes")
            self.bounds.insert(largest + 1, self.bounds[largest] + int(sizes[largest]) // 2)

    def __len__(self) -> int:
        return (len(self.bounds) - 1) // self.process_count

    def __iter__(self) -> Iterator[list[int]]:
        rng = np.random.RandomState([self.seed, self.epoch])  # unlike Generator's, its stream is frozen across releases
        order = rng.permutation(len(self.sort_keys))
        order = order[np.argsort(self.sort_keys[order], kind="stable")]
        spans = list(pairwise(self.bounds))
        for batch_index in rng.permutation(len(spans))[self.rank :: self.process_count][self.start_index :]:
            yield order[slice(*spans[batch_index])].tolist()


def find_batch_starts(lengths: np.ndarray, max_tokens: int) -> list[int]:
    """The index at which each batch starts, when batches are filled in the order of `lengths`."""
    starts, start = [], 0
    while start < len(lengths):
        starts.append(start)
        candidates = lengths[start : start + max_tokens // max(int(lengths[start].sum()), 1)]
        padded_sizes = np.maximum.accumulate(candidates).sum(1) * np.arange(1, len(candidates) + 1)
        start += max(int(np.searchsorted(padded_sizes, max_tokens, side="right")), 1)
    return starts


@dataclass
class PaddingCollator:
    """Pads input_ids and labels on the right, in one numpy assignment each."""

    pad_token_id: int

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        batch = {"input_ids": pad_rows([example["input_ids"] for example in examples], self.pad_token_id)}
        batch["attention_mask"] = batch["input_ids"] != self.pad_token_id
        if "labels" in examples[0]:
            batch["labels"] = pad_rows([example["labels"] for example in examples], IGNORE_INDEX)
        return batch


def pad_rows(rows: Sequence[Sequence[int]], padding_value: int) -> torch.Tensor:
    lengths = np.array([len(row) for row in rows])
    padded = np.full((len(rows), lengths.max()), padding_value, np.int64)
    padded[np.arange(lengths.max()) < lengths[:, None]] = np.fromiter(chain.from_iterable(rows), np.int64)
    return torch.from_numpy(padded)
