"""A backend that averages several models' next-token probabilities, so that one search decodes with all of them."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .batch import TOKEN, Backend, Batch
from .cpu.backend import CpuBackend
from .search_config import SearchConfig
from .vocabulary_maps import TokenMaps

MAX_PROBABILITY_COUNT = 2**22  # of one member in one step
MIN_ROWS = 32
MIN_PROBABILITY = 2.0**-100  # the floor of the CPU kernels' exponential
EXCLUDED = -1.0  # replaces the probability of a token that cannot be selected


class Member(NamedTuple):
    backend: Backend
    token_maps: TokenMaps


class EnsembleCache:
    """One cache for each member, indexed together."""

    def __init__(self, parts: list[Any]) -> None:
        self.parts, self.shape = parts, parts[0].shape

    def __getitem__(self, index: Any) -> "EnsembleCache":
        return EnsembleCache([part[index] for part in self.parts])

    def __setitem__(self, index: Any, other: "EnsembleCache") -> None:
        for part, values in zip(self.parts, other.parts, strict=True):
            part[index] = values


class EnsembleBackend:
    """Implements batch.Backend, with the first member's token ids. Members can differ in shape, device and dtype."""

    def __init__(self, members: Sequence[Member], vocab_size: int) -> None:
        self.members, self.vocab_size = members, vocab_size
        backends = [member.backend for member in members]
        self.max_rows = min(max(MAX_PROBABILITY_COUNT // vocab_size, MIN_ROWS), *(one.max_rows for one in backends))
        self.max_cached_positions = min(backend.max_cached_positions for backend in backends)
        self.worker_count = min(backend.worker_count for backend in backends)

    def allocate_cache(self, slot_count: int, position_count: int) -> EnsembleCache:
        return EnsembleCache([member.backend.allocate_cache(slot_count, position_count) for member in self.members])

    def encode_sources(self, sources: list[list[int]], memory: EnsembleCache) -> None:
        for (backend, token_maps), part in zip(self.members, memory.parts, strict=True):
            backend.encode_sources(token_maps.convert_sources(sources), part)

    def decode_step(self, batch: Batch, config: SearchConfig) -> tuple[np.ndarray, np.ndarray]:
        sums = self.sum_probabilities(batch, config)
        totals: Any = np.float32(len(self.members))
        if config.renormalize_logits:
            sums[..., config.suppress_tokens] = 0
            totals = sums.sum(-1, keepdims=True).clip(MIN_PROBABILITY)
        sums[..., config.suppress_tokens] = EXCLUDED

        def convert_to_log_probs(values: np.ndarray) -> np.ndarray:
            return np.where(values < 0, -np.inf, np.log(np.maximum(values / totals, MIN_PROBABILITY)))

        if batch.requested_tokens is not None and batch.requested_log_probs is not None:
            batch.requested_log_probs[:] = convert_to_log_probs(np.take_along_axis(sums, batch.requested_tokens, -1))
        best_sums, best_tokens = pop_largest(sums, config.num_candidates)
        return convert_to_log_probs(best_sums), best_tokens

    def sum_probabilities(self, batch: Batch, config: SearchConfig) -> np.ndarray:
        """Run one step of every member: [sentences, beams, vocabulary]."""
        sentence_count = len(batch.sentences)
        latest_index = np.arange(sentence_count), slice(None), batch.positions[:sentence_count], TOKEN
        latest_tokens, member_batch = batch.paths[latest_index], copy(batch)
        sums = np.zeros((*latest_tokens.shape, self.vocab_size), np.float32)
        for index, (backend, token_maps) in enumerate(self.members):
            member_batch.memory, member_batch.cache = batch.memory.parts[index], batch.cache.parts[index]
            target_ids = token_maps.target_ids
            batch.paths[latest_index] = latest_tokens if target_ids is None else target_ids[latest_tokens]
            probabilities = compute_probabilities(backend, member_batch, config, self.vocab_size)
            sums += probabilities if target_ids is None else probabilities.take(target_ids, -1)
        batch.paths[latest_index] = latest_tokens
        return sums


def compute_probabilities(backend: Backend, batch: Batch, config: SearchConfig, vocab_size: int) -> np.ndarray:
    """One step of one model, with no token suppressed: [sentences, beams, vocabulary]."""
    if isinstance(backend, CpuBackend):
        return backend.compute_probabilities(batch, config)[..., :vocab_size]
    batch.requested_tokens = np.tile(np.arange(vocab_size, dtype=np.int64), (len(batch.sentences), config.num_beams, 1))
    batch.requested_log_probs = np.empty(batch.requested_tokens.shape, np.float32)
    no_tokens = np.empty(0, np.int64)
    backend.decode_step(batch, replace(config, num_candidates=1, suppress_tokens=no_tokens, needs_log_probs=True))
    return np.exp(batch.requested_log_probs)


def pop_largest(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The `count` largest values on the last axis, in descending order, and their indices. Overwrites them in `values`.

    For a usual `count`, repeating argmax is several times faster than argpartition.
    """
    rows = values.reshape(-1, values.shape[-1])
    row_indices = np.arange(len(rows))
    largest, indices = np.empty((len(rows), count), values.dtype), np.empty((len(rows), count), np.int64)
    for rank in range(count):
        indices[:, rank] = columns = rows.argmax(1)
        largest[:, rank] = rows[row_indices, columns]
        rows[row_indices, columns] = -np.inf
    shape = *values.shape[:-1], count
    return largest.reshape(shape), indices.reshape(shape)
