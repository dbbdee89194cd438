"""The sentences that a search is decoding, their key-value caches, and the interface of a backend."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from .search_config import SearchConfig

INACTIVE_SCORE = -1e9  # the score of a beam that has not started, as in generate()
TOKEN, WRITER = 0, 1  # indices into the last axis of Batch.paths


class Hypothesis(NamedTuple):
    score: float
    tokens: list[int]


@dataclass(slots=True)
class Sentence:
    source: list[int]
    limit: int  # the maximum number of output tokens
    finished: list[Hypothesis] = field(default_factory=list)  # best first


class Backend(Protocol):
    """The model as a search needs it. It keeps no state between calls, so threads can share it."""

    max_rows: int  # beams in one step that use the device efficiently
    max_cached_positions: int  # in one batch

    @property
    def worker_count(self) -> int:
        """The number of searches to run in parallel."""

    def allocate_cache(self, slot_count: int, position_count: int) -> Any:
        """Storage for keys and values: [slots, layers, positions, ...]."""

    def encode_sources(self, sources: list[list[int]], memory: Any) -> None:
        """Write each source's cross-attention keys and values at the start of its slot."""

    def decode_step(self, batch: "Batch", config: SearchConfig) -> tuple[np.ndarray, np.ndarray]:
        """Read each beam's latest token into the cache, and return the log-probabilities and the ids of the most
        probable next tokens, best first: [sentences, beams, config.num_candidates].

        If `batch.requested_tokens` is not None, also write the log-probability of each of those tokens into
        `batch.requested_log_probs`.
        """


class Batch:
    """Sentences fill the first slots, and each is at its own position.

    The cache is never reordered. A beam writes at `position * num_beams + beam`, and its path records, for each
    position, the token that was read there and the beam that wrote its keys and values.
    """

    def __init__(self, backend: Backend, config: SearchConfig, longest: Sentence, max_sentences: int) -> None:
        """For up to `max_sentences` at once, of which none has a longer source than `longest`."""
        self.backend, self.num_beams, self.start_token = backend, config.num_beams, config.decoder_start_token_id
        source_length = len(longest.source)
        self.capacity = min(source_length + source_length // 2 + 8, longest.limit)  # output positions in the cache
        preferred_slot_count = max(min(backend.max_rows // self.num_beams, max_sentences), 1)
        positions_per_slot = source_length + self.capacity * self.num_beams
        self.slot_count = min(max(backend.max_cached_positions // positions_per_slot, 1), preferred_slot_count)
        # Much shorter sources are left for a later batch, which has more slots.
        self.min_source_length = 0 if self.slot_count == preferred_slot_count else source_length // 2

        self.sentences: list[Sentence] = []
        self.positions, self.source_lengths, self.limits = np.empty((3, self.slot_count), np.int64)
        self.scores = np.empty((self.slot_count, self.num_beams), np.float32)
        self.worst_finished_scores = np.empty(self.slot_count, np.float32)  # -inf until num_beams have finished
        self.paths = np.zeros((self.slot_count, self.num_beams, self.capacity + 1, 2), np.int32)
        self.memory = backend.allocate_cache(self.slot_count, source_length)
        self.cache = backend.allocate_cache(self.slot_count, self.capacity * self.num_beams)
        # Set before each step of a constrained search: int64 and float32, [sentences, beams, requests].
        self.requested_tokens: np.ndarray | None = None
        self.requested_log_probs: np.ndarray | None = None

    def fill_slots(self, queue: deque[Sentence]) -> None:
        first_slot = len(self.sentences)
        if 4 * first_slot > 3 * self.slot_count or not queue:  # the encoder is faster on many sources at once
            return
        with suppress(IndexError):  # another worker may take the last one
            while len(self.sentences) < self.slot_count and len(queue[0].source) >= self.min_source_length:
                self.sentences.append(queue.popleft())
        if added := self.sentences[first_slot:]:
            slots = slice(first_slot, len(self.sentences))
            self.positions[slots], self.worst_finished_scores[slots] = 0, -np.inf
            self.source_lengths[slots] = [len(sentence.source) for sentence in added]
            self.limits[slots] = [sentence.limit for sentence in added]
            self.scores[slots] = [0] + [INACTIVE_SCORE] * (self.num_beams - 1)
            self.paths[slots, :, 0] = [(self.start_token, beam) for beam in range(self.num_beams)]
            self.backend.encode_sources([sentence.source for sentence in added], self.memory[slots])

    def release_slots(self, slots: list[int]) -> None:
        """Remove the sentences in `slots`, which are in ascending order. The last sentences move into those slots."""
        for slot in reversed(slots):
            sentence = self.sentences.pop()
            if (last := len(self.sentences)) == slot:
                continue
            self.sentences[slot] = sentence
            source_length, cache_length = len(sentence.source), self.positions[last] * self.num_beams
            self.memory[slot, :, :source_length] = self.memory[last, :, :source_length]
            self.cache[slot, :, :cache_length] = self.cache[last, :, :cache_length]
            for array in (self.positions, self.source_lengths, self.limits, self.scores, self.worst_finished_scores):
                array[slot] = array[last]
            self.paths[slot] = self.paths[last]

    def grow_cache(self) -> None:
        """Double the capacity. Far past `max_cached_positions`, admit no more sentences, so that one output that
        never ends stays cheap.
        """
        sentence_count, old_cache = len(self.sentences), self.cache
        self.paths = np.pad(self.paths, [(0, 0), (0, 0), (0, self.capacity), (0, 0)])
        self.capacity *= 2
        if self.slot_count * self.capacity * self.num_beams > 2 * self.backend.max_cached_positions:
            self.slot_count = 0
        self.cache = self.backend.allocate_cache(max(self.slot_count, sentence_count), self.capacity * self.num_beams)
        self.cache[:sentence_count, :, : old_cache.shape[2]] = old_cache[:sentence_count]
