"""Sequence packing: several pairs in each row, so that batches have static shapes and next to no padding."""

from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from ..modeling.loss import IGNORE_INDEX
from .batching import BatchSampler, is_arrow_dataset

WIDTH_MULTIPLE = 8  # attention kernels need their masks aligned
PAIRS_PER_ROW = 8  # of the mean length: with fewer, more of a row is padding; with more, attention costs more
LENGTH_QUANTILE = 0.99  # the main shape fits at least this fraction of the pairs
SHAPE_GROWTH = 4  # longer pairs go in batches with this many times fewer, wider rows
MAX_UNPACKED_WIDTH = 128


class BatchShape(NamedTuple):
    row_count: int
    source_width: int
    target_width: int


@dataclass(frozen=True)
class PackingPlan:
    """Which pairs share a row. It depends only on the lengths, so every epoch and every process has the same rows."""

    shapes: list[BatchShape]  # narrowest first
    shape_indices: np.ndarray  # [rows]
    pair_indices: np.ndarray  # [pairs], row by row
    row_offsets: np.ndarray  # [rows + 1], into pair_indices

    def build_sampler(self, seed: int, process_count: int = 1, rank: int = 0) -> BatchSampler:
        """Batches of row indices. A row costs the inverse of its shape's row count, so no batch exceeds that count."""
        budget = 2**40
        costs = np.array([(budget // shape.row_count, 0) for shape in self.shapes])
        return BatchSampler(costs[self.shape_indices], budget, 0, seed, process_count, rank)


def plan_packing(lengths: np.ndarray, max_tokens: int | None, batch_size: int) -> PackingPlan | None:
    """For batches of `max_tokens` source plus target tokens, or else of `batch_size` pairs, one in each row.

    None if that second form would be mostly padding. `lengths` is [pairs, 2].
    """
    lengths = lengths.astype(np.int64)
    if max_tokens is None:
        if lengths.max() > MAX_UNPACKED_WIDTH:
            return None
        shape, indices = BatchShape(batch_size, *round_up_widths(lengths.max(0))), np.arange(len(lengths) + 1)
        return PackingPlan([shape], np.zeros(len(lengths), np.int64), indices[:-1], indices)

    shapes: list[BatchShape] = []
    shape_indices: list[int] = []
    row_of_pair, remaining = np.empty(len(lengths), np.int64), np.arange(len(lengths))
    for shape in choose_shapes(lengths, max_tokens):
        fits = (lengths[remaining] <= shape[1:]).all(1)
        if fits.any():
            rows = assign_rows(lengths[remaining[fits]], np.array(shape[1:]))
            row_of_pair[remaining[fits]] = len(shape_indices) + rows
            shape_indices += [len(shapes)] * (int(rows.max()) + 1)
            shapes.append(shape)
            remaining = remaining[~fits]
    offsets = np.concatenate([[0], np.bincount(row_of_pair).cumsum()])
    return PackingPlan(shapes, np.array(shape_indices), np.argsort(row_of_pair, kind="stable"), offsets)


def round_up_widths(widths: np.ndarray) -> list[int]:
    return (np.ceil(widths / WIDTH_MULTIPLE).astype(np.int64) * WIDTH_MULTIPLE).tolist()


def choose_shapes(lengths: np.ndarray, max_tokens: int) -> list[BatchShape]:
    """The main shape, then wider ones until every pair fits. Only a pair longer than `max_tokens` exceeds it."""
    means = lengths.mean(0)
    pairs_per_row = max(PAIRS_PER_ROW, (np.quantile(lengths, LENGTH_QUANTILE, axis=0) / means).max())
    row_count, shapes = max(round(max_tokens / (pairs_per_row * means.sum())), 1), []
    while True:
        units = max(max_tokens // row_count // WIDTH_MULTIPLE, 2)
        source_units = min(max(round(units * means[0] / means.sum()), 1), units - 1)
        widths = WIDTH_MULTIPLE * source_units, WIDTH_MULTIPLE * (units - source_units)
        shapes.append(BatchShape(max(max_tokens // sum(widths), 1), *widths))
        is_too_long = (lengths > widths).any(1)
        if not is_too_long.any():
            return shapes
        if row_count == 1:
            return [*shapes, BatchShape(1, *round_up_widths(lengths[is_too_long].max(0)))]
        row_count = max(row_count // SHAPE_GROWTH, 1)


def assign_rows(lengths: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Each pair's row, numbered from 0 with no row empty: bin packing in two dimensions, in vectorised rounds.

    A round offers one pair to every row, the longest pair to the row with the most space on one side. The sides
    alternate. Pairs that still fit nowhere go into further rows.
    """
    rows, first_row = np.empty(len(lengths), np.int64), 0
    pending = np.argsort(-(lengths / widths).sum(1), kind="stable")
    while len(pending):
        row_count = int(np.ceil((lengths[pending].sum(0) / widths).max()))
        space = np.tile(widths, (row_count, 1))
        rejected = []
        for round_index, start in enumerate(range(0, len(pending), row_count)):
            side, pairs = round_index % 2, pending[start : start + row_count]
            pairs = pairs[np.argsort(-lengths[pairs, side], kind="stable")]
            targets = np.argsort(-space[:, side], kind="stable")[: len(pairs)]
            fits = (lengths[pairs] <= space[targets]).all(1)
            rows[pairs[fits]] = first_row + targets[fits]
            space[targets[fits]] -= lengths[pairs[fits]]
            rejected.append(pairs[~fits])
        pending, first_row = np.concatenate(rejected), first_row + row_count
    return rows


class PackedDataset:
    """The rows of a plan. It is indexed a batch at a time, and gathers the tokens from flat arrays."""

    def __init__(self, dataset: Any, lengths: np.ndarray, plan: PackingPlan, pad_token_id: int) -> None:
        self.plan, self.pad_token_id = plan, pad_token_id
        self.lengths = lengths.astype(np.int64)
        self.token_offsets = self.lengths.cumsum(0) - self.lengths
        self.tokens = [concatenate_column(dataset, name) for name in ("input_ids", "labels")]

    def __len__(self) -> int:
        return len(self.plan.shape_indices)

    def __getitems__(self, row_indices: list[int]) -> dict[str, torch.Tensor]:
        plan, rows = self.plan, np.array(row_indices)
        shape = plan.shapes[plan.shape_indices[rows].max()]
        pair_counts = plan.row_offsets[rows + 1] - plan.row_offsets[rows]
        pairs = plan.pair_indices[concatenate_ranges(plan.row_offsets[rows], pair_counts)]
        batch = {}
        sides = ("input_ids", "segment_ids", self.pad_token_id), ("labels", "decoder_segment_ids", IGNORE_INDEX)
        for side, (ids_name, segments_name, padding_value) in enumerate(sides):
            lengths, width = self.lengths[pairs, side], shape[1 + side]
            row_lengths = np.add.reduceat(lengths, pair_counts.cumsum() - pair_counts)
            destinations = concatenate_ranges(np.arange(len(rows)) * width, row_lengths)
            ids, segment_ids = np.full(shape.row_count * width, padding_value), np.zeros(shape.row_count * width, int)
            ids[destinations] = self.tokens[side][concatenate_ranges(self.token_offsets[pairs, side], lengths)]
            segment_ids[destinations] = np.arange(1, len(pairs) + 1).repeat(lengths)
            batch[ids_name] = torch.from_numpy(ids).view(-1, width)
            batch[segments_name] = torch.from_numpy(segment_ids).view(-1, width)
        batch["segment_ids"].masked_fill_(batch["input_ids"] == self.pad_token_id, 0)  # examples may come padded
        return batch


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The indices start, start + 1, ..., start + length - 1 of each range in turn."""
    ends = lengths.cumsum()
    return np.arange(ends[-1]) + (starts - ends + lengths).repeat(lengths)


def concatenate_column(dataset: Any, name: str) -> np.ndarray:
    import pyarrow.compute as pc

    if is_arrow_dataset(dataset):
        tables = dataset.select_columns(name).with_format("arrow").iter(100_000)
        return np.concatenate([pc.list_flatten(table[name]).to_numpy() for table in tables], dtype=np.int32)
    return np.fromiter(chain.from_iterable(dataset[index][name] for index in range(len(dataset))), np.int32)
