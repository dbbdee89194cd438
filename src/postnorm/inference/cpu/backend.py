"""The engine as a backend of the search, and the choice of how threads divide a search."""

from itertools import accumulate, chain
from threading import local

import numpy as np

from ..batch import Batch, Sentence
from ..search import run_search
from ..search_config import SearchConfig
from . import structs
from .engine import CpuEngine, get_thread_count
from .structs import BLOCK, LOWEST, SOFTMAX_TILE, allocate_aligned, round_up

ENCODER_TOKENS = 192  # in one call, so that the activations stay in the processor's cache
LOGIT_COUNT = 2**16  # computed at a time, for the same reason
MAX_CACHE_BYTES = 2**27  # of one batch
# With so few beams, a step is bound by reading the weights. Threads then share one batch, and each reads a part.
MAX_COOPERATIVE_ROWS = 16
# Of the weights that one step reads. Below it, more rows only cost memory, and starting helper threads does not pay.
LARGE_MODEL_BYTES = 2**24
MAX_COOPERATIVE_THREADS = 8
NO_CANDIDATES = structs.Candidates(np.empty((0, 0, 0), np.int64), np.empty((0, 0, 0), np.float32))


def search_on_cpu(engine: CpuEngine, config: SearchConfig, sentences: list[Sentence]) -> None:
    thread_count = get_thread_count()
    if len(sentences) > 1 and len(sentences) * config.num_beams > MAX_COOPERATIVE_ROWS:
        return run_search(CpuBackend(engine, thread_count), config, sentences)
    helper_count = min(thread_count, MAX_COOPERATIVE_THREADS) - 1 if engine.step_bytes >= LARGE_MODEL_BYTES else 0
    with engine.run_helpers(helper_count):
        return run_search(CpuBackend(engine, 1), config, sentences)


class CpuBackend:
    """Implements batch.Backend."""

    def __init__(self, engine: CpuEngine, worker_count: int | None = None) -> None:
        self.engine, self.worker_count = engine, worker_count or get_thread_count()
        self.max_rows = 192 if engine.step_bytes >= LARGE_MODEL_BYTES else 120
        self.layer_count = len(engine.model.decoder_layers)
        position_bytes = self.layer_count * engine.key_value_width * engine.cache_dtype.itemsize
        self.max_cached_positions = MAX_CACHE_BYTES // position_bytes
        self.latest_step = local()  # each worker's config and DecoderBatch, which serve until its cache is replaced

    def allocate_cache(self, slot_count: int, position_count: int) -> np.ndarray:
        shape = slot_count, self.layer_count, position_count, self.engine.key_value_width
        return allocate_aligned(shape, self.engine.cache_dtype)

    def encode_sources(self, sources: list[list[int]], memory: np.ndarray) -> None:
        engine, max_length = self.engine, max(map(len, sources))
        if max_length > memory.shape[2] or len(sources) > len(memory):
            raise ValueError(
                f"memory of shape {memory.shape} cannot hold {len(sources)} sources of {max_length} tokens"
            )
        keys_values = allocate_aligned((max_length, engine.key_value_width), engine.cache_dtype)
        sources_per_call = max(ENCODER_TOKENS // max(max_length, 1), 1)
        workspace = engine.get_workspace(max(ENCODER_TOKENS, max_length), max_length)
        for start in range(0, len(sources), sources_per_call):
            group = sources[start : start + sources_per_call]
            tokens, offsets = (
                np.array([*chain(*group)], np.int64),
                np.array([0, *accumulate(map(len, group))], np.int64),
            )
            batch = structs.EncoderBatch(tokens, offsets, keys_values, memory[start : start + sources_per_call])
            engine.library.encode_sources(engine.model.address, batch.address, workspace.address)

    def decode_step(self, batch: Batch, config: SearchConfig) -> tuple[np.ndarray, np.ndarray]:
        """The results are valid until the calling thread's next step."""
        requested = NO_CANDIDATES
        if batch.requested_tokens is not None and batch.requested_log_probs is not None:
            requested = structs.Candidates(batch.requested_tokens, batch.requested_log_probs)
            requested.log_probs.fill(LOWEST)
        best, sentence_count = self.run_decoder(batch, config, requested, False).best, len(batch.sentences)
        return best.log_probs[:sentence_count], best.tokens[:sentence_count]

    def compute_probabilities(self, batch: Batch, config: SearchConfig) -> np.ndarray:
        """Like decode_step, but returns every token's probability: [sentences, beams, padded vocabulary]. At position
        0, only beam 0 has meaningful values. The engine must not be screened.
        """
        return self.run_decoder(batch, config, NO_CANDIDATES, True).probabilities[: len(batch.sentences)]

    def run_decoder(
        self, batch: Batch, config: SearchConfig, requested: structs.Candidates, writes_probabilities: bool
    ) -> structs.DecoderBatch:
        latest, engine = self.latest_step, self.engine
        if getattr(latest, "config", None) is not config or latest.batch.cache is not batch.cache:
            latest.config, latest.batch = config, self.build_decoder_batch(batch, config, writes_probabilities)
        decoder_batch = latest.batch
        decoder_batch.best.log_probs.fill(LOWEST)
        workspace = engine.get_workspace(len(decoder_batch.row_slots), max(batch.capacity, batch.memory.shape[2]))
        engine.library.decode_step(
            engine.model.address, decoder_batch.address, requested.address, workspace.address, len(batch.sentences)
        )
        return decoder_batch

    def build_decoder_batch(
        self, batch: Batch, config: SearchConfig, writes_probabilities: bool
    ) -> structs.DecoderBatch:
        shape = len(batch.cache), config.num_beams, config.num_candidates
        row_count, padded_vocab_size = shape[0] * shape[1], len(self.engine.model.lm_head.linear.bias)
        part_size = padded_vocab_size if writes_probabilities else min(LOGIT_COUNT // row_count + 1, padded_vocab_size)
        suppression = np.zeros(padded_vocab_size, np.float32)
        suppression[config.suppress_tokens] = LOWEST
        return structs.DecoderBatch(
            batch.paths,
            batch.positions,
            batch.source_lengths,
            batch.memory,
            batch.cache,
            config.num_beams,
            row_slots=np.empty(row_count, np.int64),
            row_beams=np.empty(row_count, np.int64),
            logits=allocate_aligned((row_count, round_up(part_size, SOFTMAX_TILE) + BLOCK)),
            max_logits=np.empty(row_count, np.float32),
            exp_sums=np.empty(row_count, np.float32),
            suppression=suppression,
            renormalize_logits=config.renormalize_logits,
            needs_log_probs=config.needs_log_probs,
            best=structs.Candidates(np.zeros(shape, np.int64), np.empty(shape, np.float32)),
            probabilities=np.zeros((shape[0] if writes_probabilities else 0, shape[1], padded_vocab_size), np.float32),
        )
