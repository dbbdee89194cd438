"""Dividing a padded batch among workers, and each worker's shard into micro-batches with no padding."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np

from ...errors import PostNormError
from ...modeling.loss import IGNORE_INDEX
from .structs import MicroBatch, Sequences

MIN_SHARD_TOKENS = 64  # with fewer, a worker spends longer on reading weights and writing gradients than on products
MICRO_BATCH_TOKENS_PER_FEATURE = 8  # times d_model: activations stay in the cache, and weights are read few times


@dataclass(frozen=True)
class PaddedPairs:
    """Arrays of [pairs, length]. A mask is True for the positions that are computed."""

    source_ids: np.ndarray
    source_mask: np.ndarray
    decoder_input_ids: np.ndarray
    labels: np.ndarray
    target_mask: np.ndarray

    @classmethod
    def from_batch(cls, source_ids: np.ndarray, labels: np.ndarray, config: Any) -> Self:
        """As in the model, a target runs from its first label to its last, and reads <pad> after an ignored one."""
        pad_id = config.pad_token_id
        has_label = (labels != IGNORE_INDEX) & (labels != pad_id)
        decoder_input_ids = np.where(has_label, labels, pad_id)
        for ids, size in ((source_ids, config.source_vocab_size), (decoder_input_ids, None)):
            if ids.min() < 0 or ids.max() >= (size or config.vocab_size):
                raise PostNormError("a token id is outside the model's vocabulary")
        decoder_input_ids = np.roll(decoder_input_ids, 1, 1)
        decoder_input_ids[np.arange(len(labels)), has_label.argmax(1)] = config.decoder_start_token_id
        label_counts = has_label.cumsum(1)
        target_mask = (label_counts > 0) & (has_label | (label_counts < label_counts[:, -1:]))
        source_mask = source_ids != pad_id
        source_mask[:, 0] |= ~source_mask.any(1)  # attention needs a key
        return cls(source_ids, source_mask, decoder_input_ids, np.where(has_label, labels, IGNORE_INDEX), target_mask)

    def split(self, max_shard_count: int, d_model: int, copy_count: int, seed: int) -> list[list[MicroBatch]]:
        """Shards of about equal token counts. Each pair occurs `copy_count` times in its micro-batch."""
        pairs = np.flatnonzero(self.target_mask.any(1))
        lengths = np.stack([self.source_mask.sum(1), self.target_mask.sum(1)])
        costs = copy_count * lengths.sum(0)[pairs]
        shard_count = max(min(max_shard_count, int(costs.sum()) // MIN_SHARD_TOKENS, len(pairs)), 1)
        part_count = math.ceil(costs.sum() / shard_count / (MICRO_BATCH_TOKENS_PER_FEATURE * d_model))
        limits = np.linspace(0, costs.sum(), shard_count * part_count + 1)
        shards: list[list[MicroBatch]] = [[] for _ in range(shard_count)]
        seeds = np.array([seed, seed])  # they count the rows of the whole batch, so masks do not depend on the shards
        for index, (start, end) in enumerate(pairwise(np.searchsorted(costs.cumsum() - costs / 2, limits))):
            if start < end:
                rows = np.tile(pairs[start:end], copy_count)
                offsets = np.zeros((2, len(rows) + 1), np.int64)
                lengths[:, rows].cumsum(1, out=offsets[:, 1:])
                target_mask = self.target_mask[rows]
                source = Sequences(self.source_ids[rows][self.source_mask[rows]], offsets[0], int(seeds[0]))
                target = Sequences(self.decoder_input_ids[rows][target_mask], offsets[1], int(seeds[1]))
                shards[index // part_count].append(MicroBatch(source, target, self.labels[rows][target_mask]))
                seeds += offsets[:, -1]
        return shards
