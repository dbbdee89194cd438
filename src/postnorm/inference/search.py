"""Greedy and beam search with the results of generate(), in a batch that replaces finished sentences with new ones."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from .batch import INACTIVE_SCORE, TOKEN, WRITER, Backend, Batch, Hypothesis, Sentence
from .search_config import SearchConfig

# Decodes one position of every sentence in the batch, and returns the finished slots in ascending order.
StepFunction = Callable[[Batch, SearchConfig], list[int]]


def run_search(
    backend: Backend, config: SearchConfig, sentences: list[Sentence], run_step: StepFunction | None = None
) -> None:
    """Fill in each sentence's `finished`. `run_step` defaults to greedy or beam search, by `config.num_beams`."""
    run_step = run_step or (run_greedy_step if config.num_beams == 1 else run_beam_step)
    queue = deque(sorted(sentences, key=lambda sentence: -len(sentence.source)))
    worker_count = max(min(backend.worker_count, len(sentences)), 1)
    arguments = backend, config, queue, -(-len(sentences) // worker_count), run_step
    if worker_count == 1:
        return run_worker(*arguments)
    with ThreadPoolExecutor(worker_count) as pool:
        try:
            for future in [pool.submit(run_worker, *arguments) for _ in range(worker_count)]:
                future.result()
        finally:
            queue.clear()  # on Ctrl-C, the workers finish only their current batch


def run_worker(
    backend: Backend, config: SearchConfig, queue: deque[Sentence], max_sentences: int, run_step: StepFunction
) -> None:
    while True:
        try:
            longest = queue[0]
        except IndexError:
            return
        batch = Batch(backend, config, longest, max_sentences)
        batch.fill_slots(queue)
        position_bound = 0  # no sentence is past this position
        while batch.sentences:
            if position_bound >= batch.capacity:
                position_bound = int(batch.positions[: len(batch.sentences)].max())
                if position_bound >= batch.capacity:
                    batch.grow_cache()
            position_bound += 1
            if finished_slots := run_step(batch, config):
                batch.release_slots(finished_slots)
                batch.fill_slots(queue)


def run_greedy_step(batch: Batch, config: SearchConfig) -> list[int]:
    log_probs, tokens = batch.backend.decode_step(batch, config)
    sentence_count = len(tokens)
    positions, at_limit = advance_positions(batch, config, log_probs, tokens)
    best_tokens = tokens[:, 0, 0]
    batch.scores[:sentence_count] += log_probs[:, 0]
    batch.paths[np.arange(sentence_count), 0, positions, TOKEN] = best_tokens
    finished_slots = (at_limit | (best_tokens == config.eos_token_id)).nonzero()[0].tolist()
    for slot in finished_slots:
        add_hypothesis(batch, config, slot, 0, best_tokens[slot], batch.scores[slot, 0])
    return finished_slots


def run_beam_step(batch: Batch, config: SearchConfig) -> list[int]:
    """Rank every beam's candidates. Those that end among the first `num_beams` are finished, and the first
    `num_beams` that do not end continue.
    """
    log_probs, tokens = batch.backend.decode_step(batch, config)
    sentence_count, num_beams, candidate_count = tokens.shape
    positions, at_limit = advance_positions(batch, config, log_probs, tokens)
    slots = np.arange(sentence_count)[:, None]
    totals = (log_probs + batch.scores[:sentence_count, :, None]).reshape(sentence_count, -1)
    tokens = tokens.reshape(sentence_count, -1)
    is_end = at_limit[:, None] | (tokens == config.eos_token_id)

    selected = np.argsort(-totals)[:, :num_beams]
    if (selected_ends := is_end[slots, selected]).any():
        for slot, index in zip(selected_ends.nonzero()[0].tolist(), selected[selected_ends].tolist(), strict=True):
            if totals[slot, index] > INACTIVE_SCORE / 2:
                add_hypothesis(batch, config, slot, index // candidate_count, tokens[slot, index], totals[slot, index])
        totals[is_end] = -np.inf
        selected = np.argsort(-totals)[:, :num_beams]
    extend_beams(batch, selected // candidate_count, tokens[slots, selected], totals[slots, selected])

    worst_scores = batch.worst_finished_scores[:sentence_count]
    if config.early_stopping is True:
        is_done = worst_scores > -np.inf
    else:  # generate()'s estimate of whether the best running beam could still displace a finished one
        uses_limit = config.early_stopping == "never" and config.length_penalty > 0
        lengths = batch.limits[:sentence_count] if uses_limit else positions
        is_done = batch.scores[:sentence_count, 0] / lengths ** float(config.length_penalty) <= worst_scores
    return (at_limit | is_done).nonzero()[0].tolist()


def advance_positions(
    batch: Batch, config: SearchConfig, log_probs: np.ndarray, tokens: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Increment every sentence's position. Returns the output lengths, and which are at their limit."""
    positions = batch.positions[: len(tokens)]
    positions += 1
    at_limit = positions == batch.limits[: len(tokens)]
    if config.forced_eos_token_id is not None and at_limit.any():
        log_probs[at_limit] = -np.inf
        log_probs[at_limit, :, 0], tokens[at_limit, :, 0] = 0, config.forced_eos_token_id
    return positions, at_limit


def extend_beams(batch: Batch, parent_beams: np.ndarray, tokens: np.ndarray, scores: np.ndarray) -> None:
    """Replace each beam with its parent's path plus one token. The arguments are [sentences, beams]."""
    sentence_count, num_beams = tokens.shape
    slots, positions = np.arange(sentence_count), batch.positions[:sentence_count]
    batch.scores[:sentence_count] = scores
    paths = batch.paths[:sentence_count, :, : positions.max() + 1]
    paths[:] = paths[slots[:, None], parent_beams]
    paths[slots, :, positions, TOKEN] = tokens
    paths[slots, :, positions, WRITER] = np.arange(num_beams)


def add_hypothesis(batch: Batch, config: SearchConfig, slot: int, beam: int, token: int, total: float) -> None:
    tokens = [*batch.paths[slot, beam, 1 : batch.positions[slot], TOKEN].tolist(), int(token)]
    finished = batch.sentences[slot].finished
    finished.append(Hypothesis(float(total) / len(tokens) ** config.length_penalty, tokens))
    finished.sort(reverse=True)
    del finished[config.num_beams :]
    if len(finished) == config.num_beams:
        batch.worst_finished_scores[slot] = finished[-1].score
