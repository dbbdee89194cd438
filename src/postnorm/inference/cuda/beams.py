"""Beam selection in tensor operations of static shape, with the results of search.py. Greedy search is one beam."""

from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from ..batch import INACTIVE_SCORE, TOKEN, WRITER
from ..search_config import SearchConfig

UNWRITTEN = -1


@dataclass
class BeamState:
    """Every tensor's first axis is the sentence. All sentences are at the same position."""

    paths: Tensor  # [sentences, beams, capacity + 1, TOKEN or WRITER], as in Batch
    scores: Tensor  # [sentences, beams]: the sum of each running beam's log-probabilities
    finished_tokens: Tensor  # [sentences, beams, capacity + 1], best first
    finished_scores: Tensor  # [sentences, beams]; -inf where there is no hypothesis yet
    limits: Tensor  # [sentences, 1]
    is_done: Tensor  # [sentences, 1]

    @classmethod
    def allocate(cls, sentence_count: int, num_beams: int, capacity: int, device: torch.device) -> Self:
        with device:
            return cls(
                paths=torch.empty(sentence_count, num_beams, capacity + 1, 2, dtype=torch.long),
                scores=torch.empty(sentence_count, num_beams),
                finished_tokens=torch.empty(sentence_count, num_beams, capacity + 1, dtype=torch.long),
                finished_scores=torch.empty(sentence_count, num_beams),
                limits=torch.empty(sentence_count, 1, dtype=torch.long),
                is_done=torch.empty(sentence_count, 1, dtype=torch.bool),
            )

    def list_tensors(self) -> list[Tensor]:
        return [getattr(self, field.name) for field in fields(self)]

    def narrow(self, sentence_count: int) -> Self:
        return type(self)(*(tensor[:sentence_count] for tensor in self.list_tensors()))

    def reset(self, start_token_id: int) -> None:
        """Start a search. A slot whose limit is 0 holds no sentence."""
        self.paths.fill_(UNWRITTEN)
        self.paths[:, :, 0, TOKEN].fill_(start_token_id)
        self.paths[:, :, 0, WRITER] = torch.arange(self.paths.shape[1], device=self.paths.device)
        self.scores.fill_(INACTIVE_SCORE)[:, 0].zero_()
        self.finished_scores.fill_(-torch.inf)
        torch.eq(self.limits, 0, out=self.is_done)

    def advance(self, log_probs: Tensor, tokens: Tensor, length: Tensor, config: SearchConfig) -> None:
        """Extend the beams with the best of their candidates, [sentences, beams, candidates], to `length` tokens."""
        _, num_beams, candidate_count = tokens.shape
        is_at_limit = self.limits == length
        if config.forced_eos_token_id is not None:
            is_forced = is_at_limit[:, :, None]
            tokens = tokens.masked_fill(is_forced, config.forced_eos_token_id)
            log_probs = log_probs.masked_fill(is_forced, -torch.inf)
            log_probs[:, :, :1].masked_fill_(is_forced, 0)
        totals, tokens = (log_probs + self.scores[:, :, None]).flatten(1), tokens.flatten(1)
        is_end = is_at_limit | (tokens == config.eos_token_id)
        length_factor = length.float() ** config.length_penalty

        def extend_paths(candidates: Tensor) -> Tensor:
            paths = select_beams(self.paths, candidates // candidate_count)
            writers = torch.arange(num_beams, device=paths.device).expand_as(candidates)
            return paths.index_copy_(2, length, torch.stack([tokens.gather(1, candidates), writers], -1)[:, :, None])

        # Candidates that end, and that rank among the first num_beams, compete with the finished hypotheses.
        best_totals, best = totals.topk(num_beams)
        is_finished = is_end.gather(1, best) & (best_totals > INACTIVE_SCORE / 2) & ~self.is_done
        new_scores = (best_totals / length_factor).masked_fill_(~is_finished, -torch.inf)
        finished_scores, ranking = torch.cat([self.finished_scores, new_scores], 1).topk(num_beams)
        hypotheses = torch.cat([self.finished_tokens, extend_paths(best)[..., TOKEN]], 1)
        self.finished_tokens.copy_(select_beams(hypotheses, ranking))
        self.finished_scores.copy_(finished_scores)

        # The first num_beams candidates that do not end keep running.
        scores, running = totals.masked_fill(is_end, -torch.inf).topk(num_beams)
        self.paths.copy_(extend_paths(running))
        self.scores.copy_(scores)

        worst_finished = finished_scores[:, -1:]
        if config.early_stopping is True:
            is_settled = worst_finished > -torch.inf
        elif config.early_stopping == "never" and config.length_penalty > 0:
            is_settled = scores[:, :1] / self.limits.float() ** config.length_penalty <= worst_finished
        else:  # generate()'s estimate of whether the best running beam could still displace a finished one
            is_settled = scores[:, :1] / length_factor <= worst_finished
        self.is_done |= is_at_limit | is_settled


def select_beams(x: Tensor, beam_indices: Tensor) -> Tensor:
    """`x[sentence, beam_indices[sentence]]` for every sentence."""
    shape = *beam_indices.shape, *x.shape[2:]
    return x.gather(1, beam_indices.view(*beam_indices.shape, *[1] * (x.ndim - 2)).expand(shape))
