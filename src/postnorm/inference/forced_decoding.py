"""The log-probabilities of given translations, one decoder step at a time. Needs no torch, unlike scoring.py."""

from dataclasses import dataclass, field, replace

import numpy as np

from .batch import TOKEN, Backend, Batch, Sentence
from .search import run_search
from .search_config import SearchConfig


@dataclass(slots=True)
class SentencePair(Sentence):
    target: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)


def run_forced_step(batch: Batch, config: SearchConfig) -> list[int]:
    pairs: list[SentencePair] = batch.sentences  # type: ignore[assignment]
    slots, positions = np.arange(len(pairs)), batch.positions[: len(pairs)]
    tokens = np.array([pair.target[position] for pair, position in zip(pairs, positions.tolist(), strict=True)])
    batch.requested_tokens = tokens.astype(np.int64).reshape(-1, 1, 1)
    batch.requested_log_probs = np.empty(batch.requested_tokens.shape, np.float32)
    batch.backend.decode_step(batch, config)
    for pair, log_prob in zip(pairs, batch.requested_log_probs.ravel().tolist(), strict=True):
        pair.log_probs.append(log_prob)
    positions += 1
    batch.paths[slots, 0, positions, TOKEN] = tokens
    return (positions == batch.limits[slots]).nonzero()[0].tolist()


def compute_token_log_probs(
    backend: Backend, config: SearchConfig, sources: list[list[int]], targets: list[list[int]]
) -> list[np.ndarray]:
    """The log-probability of each token of each target. No target may be empty."""
    config = replace(config, num_beams=1, num_candidates=1, needs_log_probs=True)
    pairs = [SentencePair(source, len(target), target=target) for source, target in zip(sources, targets, strict=True)]
    run_search(backend, config, list(pairs), run_forced_step)
    return [np.array(pair.log_probs) for pair in pairs]
