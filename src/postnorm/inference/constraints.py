"""Constrained beam search: every output starts with a given prefix and contains given token sequences.

Beams are shared among hypotheses that have met different numbers of constraints, as in dynamic beam allocation (Post
and Vilar, 2018). <eos> is allowed only once all are met, and they are forced when the length limit leaves no slack.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from .batch import INACTIVE_SCORE, TOKEN, Backend, Batch, Sentence
from .search import extend_beams, run_search
from .search_config import SearchConfig

MIN_NUM_BEAMS = 8
NUM_CANDIDATES = 8
# A model that cannot copy gives the rest of a constraint an arbitrarily low probability, which would decide the search.
MIN_FORCED_LOG_PROB = -1.0
MIN_START_LOG_PROB = -30.0
PRUNING_MARGIN = 12.0  # below the best hypothesis that has met as many constraints


class Spelling(NamedTuple):
    tokens: Sequence[int]
    text: str  # what the tokens stand for in the output, with any leading space
    is_attached: bool = False  # whether it would continue a word that precedes it


class Constraint(NamedTuple):
    spellings: Sequence[Spelling]  # exactly one is emitted
    predecessor: int | None = None  # the index of a constraint that must be met first
    anchor: int | None = None  # a token that the model would write instead, and whose probability it inherits


class Placement(NamedTuple):
    start: int  # an index into the output tokens
    spelling: Spelling


class ConstrainedHypothesis(NamedTuple):
    score: float
    tokens: list[int]
    placements: tuple[Placement, ...]


class BeamState(NamedTuple):
    met: int = 0  # a bit for each constraint that has started
    pending: Sequence[int] = ()  # the remaining tokens of the prefix or of the latest constraint
    placements: tuple[Placement, ...] = ()


class Candidate(NamedTuple):
    total: float
    parent_beam: int
    token: int
    state: BeamState


class TokenClasses(NamedTuple):
    continues_word: frozenset[int]  # start with a letter, digit or hyphen, without a space
    ends_in_word: frozenset[int]


@dataclass(slots=True)
class ConstrainedSentence(Sentence):
    constraints: Sequence[Constraint] = ()
    prefix: Sequence[int] = ()
    banned_tokens: frozenset[int] = frozenset()  # allowed only inside a constraint
    states: list[BeamState] = field(default_factory=list)  # one for each running beam
    hypotheses: list[ConstrainedHypothesis] = field(default_factory=list)  # best first


def run_constrained_search(
    backend: Backend, config: SearchConfig, sentences: Sequence[ConstrainedSentence], token_classes: TokenClasses
) -> None:
    """Fill in each sentence's `hypotheses`. Each `limit` must leave room for its prefix, constraints and <eos>."""
    search = ConstrainedSearch(config, token_classes)
    for sentence in sentences:
        sentence.states = [BeamState(pending=sentence.prefix)]
    wide_config = replace(
        config,
        num_beams=search.num_beams,
        num_candidates=max(config.num_candidates, min(NUM_CANDIDATES, len(token_classes.ends_in_word) + 1)),
        needs_log_probs=True,
    )
    run_search(backend, wide_config, list(sentences), search.run_step)


def count_required_tokens(constraints: Sequence[Constraint]) -> int:
    return sum(max(len(spelling.tokens) for spelling in constraint.spellings) for constraint in constraints)


class ConstrainedSearch:
    def __init__(self, config: SearchConfig, token_classes: TokenClasses) -> None:
        self.eos_token_id, self.length_penalty = config.eos_token_id, config.length_penalty
        self.hypothesis_count, self.num_beams = config.num_beams, max(config.num_beams, MIN_NUM_BEAMS)
        self.token_classes = token_classes

    def run_step(self, batch: Batch, config: SearchConfig) -> list[int]:
        sentences: list[ConstrainedSentence] = batch.sentences  # type: ignore[assignment]
        requests = [self.list_requested_tokens(sentence) for sentence in sentences]
        shape = len(sentences), self.num_beams, max(map(len, requests))
        batch.requested_tokens = requested_tokens = np.full(shape, self.eos_token_id, np.int64)
        batch.requested_log_probs = requested_log_probs = np.empty(shape, np.float32)
        for slot, tokens in enumerate(requests):
            requested_tokens[slot, :, : len(tokens)] = tokens
        top_log_probs, top_tokens = batch.backend.decode_step(batch, config)
        batch.positions[: len(sentences)] += 1

        parent_beams, next_tokens = np.zeros(shape[:2], np.int64), np.full(shape[:2], self.eos_token_id, np.int64)
        scores, finished_slots = np.full(shape[:2], INACTIVE_SCORE, np.float32), []
        for slot, sentence in enumerate(sentences):
            length, candidates = int(batch.positions[slot]), []
            for beam, state in enumerate(sentence.states):
                parent = Candidate(
                    float(batch.scores[slot, beam]), beam, int(batch.paths[slot, beam, length - 1, TOKEN]), state
                )
                top = dict(zip(top_tokens[slot, beam].tolist(), top_log_probs[slot, beam].tolist(), strict=True))
                requested = dict(zip(requests[slot], requested_log_probs[slot, beam].tolist(), strict=False))
                candidates += self.expand_beam(sentence, parent, length, top, requested)
            selected = self.select_candidates(sentence, candidates, batch.paths[slot, :, 1:length, TOKEN])
            sentence.states = [candidate.state for candidate in selected]
            if self.is_finished(sentence, selected, length):
                finished_slots.append(slot)
            for beam, candidate in enumerate(selected):
                scores[slot, beam], parent_beams[slot, beam], next_tokens[slot, beam], _ = candidate
        extend_beams(batch, parent_beams, next_tokens, scores)
        return finished_slots

    def list_requested_tokens(self, sentence: ConstrainedSentence) -> list[int]:
        tokens = {self.eos_token_id, *(state.pending[0] for state in sentence.states if state.pending)}
        for constraint in sentence.constraints:
            tokens.update(spelling.tokens[0] for spelling in constraint.spellings)
            tokens.update(() if constraint.anchor is None else [constraint.anchor])
        return list(tokens)

    def expand_beam(
        self,
        sentence: ConstrainedSentence,
        parent: Candidate,
        length: int,
        top_log_probs: dict[int, float],
        requested_log_probs: dict[int, float],
    ) -> list[Candidate]:
        """The allowed ways to extend `parent` to `length` tokens. There is always at least one."""
        total, beam, last_token, state = parent
        if state.pending:
            log_prob = max(MIN_FORCED_LOG_PROB, requested_log_probs[state.pending[0]])
            return [Candidate(total + log_prob, beam, state.pending[0], state._replace(pending=state.pending[1:]))]

        candidates, unmet, anchors = [], [], set()
        follows_word = last_token in self.token_classes.ends_in_word
        for index, constraint in enumerate(sentence.constraints):
            if state.met >> index & 1:
                continue
            unmet.append(constraint)
            if constraint.predecessor is not None and not state.met >> constraint.predecessor & 1:
                continue
            floor = MIN_START_LOG_PROB
            if constraint.anchor is not None:
                floor = max(floor, requested_log_probs[constraint.anchor])
                anchors.add(constraint.anchor)
            for spelling in constraint.spellings:
                if not (spelling.is_attached and follows_word) or spelling is constraint.spellings[0]:
                    placements = (*state.placements, Placement(length - 1, spelling))
                    started = BeamState(state.met | 1 << index, spelling.tokens[1:], placements)
                    is_first = spelling is constraint.spellings[0]
                    log_prob = max(floor if is_first else MIN_START_LOG_PROB, requested_log_probs[spelling.tokens[0]])
                    candidates.append(Candidate(total + log_prob, beam, spelling.tokens[0], started))

        free_tokens = {}
        if length + count_required_tokens(unmet) < sentence.limit:
            excluded = {self.eos_token_id, *anchors}
            latest = state.placements[-1] if state.placements else None
            ends_constraint = latest is not None and latest.start + len(latest.spelling.tokens) == length - 1
            if latest and ends_constraint:
                excluded.update(
                    (latest.spelling.tokens[0], *(one.anchor for one in sentence.constraints if one.anchor))
                )
            free_tokens = {
                token: log_prob
                for token, log_prob in top_log_probs.items()
                if log_prob > INACTIVE_SCORE
                and token not in excluded
                and token not in sentence.banned_tokens
                and not (ends_constraint and follows_word and token in self.token_classes.continues_word)
            }
        if not unmet and (self.eos_token_id in top_log_probs or not free_tokens):
            free_tokens[self.eos_token_id] = max(MIN_START_LOG_PROB, requested_log_probs[self.eos_token_id])
        return candidates + [Candidate(total + log_prob, beam, token, state) for token, log_prob in free_tokens.items()]

    def select_candidates(
        self, sentence: ConstrainedSentence, candidates: list[Candidate], paths: np.ndarray
    ) -> list[Candidate]:
        """Record the candidates that end, and return those that continue. A bank holds the candidates that have met
        one number of constraints. Each bank's best is taken before any bank's second best.
        """
        ranked, bank_sizes, best_totals = [], Counter[int](), dict[int, float]()
        for candidate in sorted(candidates, key=lambda candidate: -candidate.total):
            bank = candidate.state.met.bit_count()
            rank = bank_sizes[bank]
            if (
                rank >= self.num_beams
                or candidate.total < best_totals.setdefault(bank, candidate.total) - PRUNING_MARGIN
            ):
                continue
            if candidate.token == self.eos_token_id:
                tokens = [*paths[candidate.parent_beam].tolist(), candidate.token]
                score = candidate.total / len(tokens) ** self.length_penalty
                sentence.hypotheses.append(ConstrainedHypothesis(score, tokens, candidate.state.placements))
            else:
                ranked.append((rank, bank, candidate))
                bank_sizes[bank] += 1
        sentence.hypotheses.sort(key=lambda hypothesis: -hypothesis.score)
        del sentence.hypotheses[self.hypothesis_count :]
        ranked.sort(key=lambda entry: (entry[0], -entry[1] if entry[0] else -entry[2].total - 3 * entry[1]))
        return [candidate for _, _, candidate in ranked[: self.num_beams]]

    def is_finished(self, sentence: ConstrainedSentence, running: list[Candidate], length: int) -> bool:
        if not running or len(sentence.hypotheses) < self.hypothesis_count:
            return not running
        best_score = max(candidate.total for candidate in running) / length**self.length_penalty
        return best_score <= sentence.hypotheses[-1].score
