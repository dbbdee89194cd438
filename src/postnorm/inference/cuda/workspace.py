"""The static tensors of one batch shape, and the search that runs in them."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ...data.batching import pad_rows
from ...modeling.masks import build_segment_mask
from ...modeling.metadata import AttentionMetadata, attend_with_sdpa
from ..batch import TOKEN, WRITER, Hypothesis, Sentence
from ..search_config import SearchConfig
from ..torch_steps import TorchBackend, compute_log_probs, select_top_tokens
from .beams import UNWRITTEN, BeamState
from .graphs import GraphCache

STEPS_PER_CHECK = 2  # the host reads which sentences are done only this often
MIN_KEY_POSITIONS = 16
MAX_CAPTURED_ENCODER_TOKENS = 4096  # in a larger batch, skipping padding saves more than a graph does
MIN_COMPACTED_ROWS = 64  # with fewer beams than this, a step's time no longer depends on their number


class Shape(NamedTuple):
    slot_count: int
    source_length: int
    capacity: int  # output tokens

    def count_positions(self, num_beams: int) -> int:
        return self.slot_count * (self.source_length + self.capacity * num_beams)


def round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


class Workspace:
    """A step reads only the first slots and positions. Each count is a power of two, and each pair has one graph."""

    def __init__(self, model: TorchBackend, config: SearchConfig, shape: Shape) -> None:
        self.model, self.config, self.shape = model, config, shape
        device, num_beams = model.device, config.num_beams
        self.graphs = GraphCache(device)
        self.state = BeamState.allocate(shape.slot_count, num_beams, shape.capacity, device)
        self.memory = model.allocate_cache(shape.slot_count, shape.source_length)
        self.cache = model.allocate_cache(shape.slot_count, shape.capacity * num_beams)
        self.source_ids = torch.empty(shape.slot_count, shape.source_length, dtype=torch.long, device=device)
        self.position = torch.zeros(1, dtype=torch.long, device=device)
        self.beam_indices = torch.arange(num_beams, device=device)
        self.suppress_tokens = torch.from_numpy(config.suppress_tokens).to(device)
        self.pad_token_id = model.model.config.pad_token_id

    def search(self, sentences: list[Sentence]) -> list[Sentence]:
        """Finish `sentences`, which are sorted longest first. Returns those that need a larger capacity."""
        self.start_search(sentences)
        slot_count, position = self.shape.slot_count, 0
        while sentences and position < self.shape.capacity:
            for _ in range(STEPS_PER_CHECK):
                position += 1
                position_count = min(max(round_up_to_power_of_two(position), MIN_KEY_POSITIONS), self.shape.capacity)
                self.graphs.run((slot_count, position_count), partial(self.run_step, slot_count, position_count))
            is_done = self.state.is_done[: len(sentences), 0].cpu().numpy()
            running = np.flatnonzero(~is_done)
            can_shrink = len(running) <= slot_count // 2 and slot_count * self.config.num_beams > MIN_COMPACTED_ROWS
            if can_shrink or not len(running) or position == self.shape.capacity:
                self.collect_hypotheses(sentences, is_done, position)
                sentences = [sentences[slot] for slot in running]
                if sentences:
                    slot_count = self.compact_slots(running, position)
        return sentences

    def start_search(self, sentences: list[Sentence]) -> None:
        sources = [sentence.source for sentence in sentences]
        ids = np.full(self.source_ids.shape, self.pad_token_id)
        ids[: len(sources), : len(sources[0])] = pad_rows(sources, self.pad_token_id)
        ids[len(sources) :, 0] = self.config.eos_token_id  # attention over no keys could be NaN
        self.source_ids.copy_(torch.from_numpy(ids))
        limits = [sentence.limit for sentence in sentences] + [0] * (self.shape.slot_count - len(sentences))
        self.state.limits.copy_(torch.tensor(limits)[:, None])
        if self.source_ids.numel() <= MAX_CAPTURED_ENCODER_TOKENS:
            self.graphs.run("encode", partial(self.model.encode_ids, self.source_ids, self.memory))
        else:
            self.model.encode_sources(sources, self.memory)
        self.state.reset(self.config.decoder_start_token_id)
        self.position.zero_()

    def run_step(self, slot_count: int, position_count: int) -> None:
        config, state = self.config, self.state.narrow(slot_count)
        is_on_path = state.paths[:, :, :position_count, WRITER, None] == self.beam_indices
        self_visible = is_on_path.view(slot_count, 1, config.num_beams, -1)
        cross_visible = build_segment_mask(None, self.source_ids[:slot_count] != self.pad_token_id)
        write_indices = slice(None), self.position * config.num_beams + self.beam_indices
        x = self.model.run_decoder(
            state.paths[..., TOKEN].index_select(2, self.position)[:, :, 0],
            self.position,
            (AttentionMetadata(self_visible, attend_with_sdpa), AttentionMetadata(cross_visible, attend_with_sdpa)),
            self.model.split_cache(self.cache[:slot_count, :, : position_count * config.num_beams], write_indices),
            self.model.split_cache(self.memory[:slot_count]),
        )
        log_probs = compute_log_probs(self.model.model.lm_head(x).float(), self.suppress_tokens, config)
        scores, tokens = select_top_tokens(log_probs, config.num_candidates)
        self.position += 1
        shape = slot_count, config.num_beams, -1
        state.advance(scores.view(shape), tokens.view(shape), self.position, config)

    def collect_hypotheses(self, sentences: list[Sentence], is_done: np.ndarray, position: int) -> None:
        slots = np.flatnonzero(is_done)
        tokens = self.state.finished_tokens[: len(sentences), :, 1 : position + 1].cpu().numpy()[slots]
        scores = self.state.finished_scores[: len(sentences)].cpu().numpy()[slots]
        lengths = (tokens != UNWRITTEN).sum(2)
        for slot, *beams in zip(slots.tolist(), scores.tolist(), tokens.tolist(), lengths.tolist(), strict=True):
            sentences[slot].finished = [
                Hypothesis(score, row[:length]) for score, row, length in zip(*beams, strict=True) if score > -np.inf
            ]

    def compact_slots(self, running: np.ndarray, position: int) -> int:
        """Move the running sentences to the first slots. Returns the number of slots that a step now needs."""
        slots = torch.from_numpy(running).to(self.model.device)
        written_cache = self.cache[:, :, : position * self.config.num_beams]
        for tensor in (*self.state.list_tensors(), self.source_ids, self.memory, written_cache):
            tensor[: len(slots)] = tensor[slots]
        return round_up_to_power_of_two(len(slots))
