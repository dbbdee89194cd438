"""Dividing sentences into batches of a few static shapes, and keeping each shape's tensors and graphs for reuse."""

from collections.abc import Hashable
from dataclasses import astuple, replace
from threading import Lock

import torch

from ...modeling import PostNormForConditionalGeneration
from ..batch import Sentence
from ..search_config import SearchConfig
from ..torch_steps import TorchBackend
from .workspace import Shape, Workspace, round_up_to_power_of_two

MIN_SOURCE_LENGTH = 32
MAX_BATCH_LOGITS = 2**27
MAX_WORKSPACE_COUNT = 16


def supports_graphs(model: PostNormForConditionalGeneration) -> bool:
    """A graph would freeze the choice of adapter, and cannot move offloaded weights."""
    return not (model.training or hasattr(model, "peft_config") or hasattr(model.lm_head, "_hf_hook"))


class CudaBackend:
    """A SearchBackend. The graphs read the model's weights in place, so they follow a model that is being trained."""

    def __init__(self, model: PostNormForConditionalGeneration) -> None:
        self.model = model
        self.lock = Lock()
        self.workspaces: dict[Hashable, Workspace] = {}  # least recently used first
        self.weight_addresses: list[int] = []

    @torch.inference_mode()
    def __call__(self, config: SearchConfig, sentences: list[Sentence]) -> None:
        with self.lock, torch.autocast(self.model.device.type, enabled=False):
            self.drop_stale_workspaces()
            queue = sorted(sentences, key=lambda sentence: -len(sentence.source))
            while queue:
                source_length = max(round_up_to_power_of_two(len(queue[0].source)), MIN_SOURCE_LENGTH)
                queue = queue[self.search_batch(config, queue, source_length, 2 * source_length) :]

    def search_batch(self, config: SearchConfig, queue: list[Sentence], source_length: int, capacity: int) -> int:
        """Finish the first sentences of `queue`, as many as fit in one batch. Returns their number."""
        max_rows = min(self.steps.max_rows, MAX_BATCH_LOGITS // self.model.config.vocab_size)
        slot_positions = Shape(1, source_length, capacity).count_positions(config.num_beams)
        max_slots = max(min(max_rows // config.num_beams, self.steps.max_cached_positions // slot_positions), 1)
        batch = queue[: round_up_to_power_of_two(max_slots + 1) // 2]
        shape = Shape(round_up_to_power_of_two(len(batch)), source_length, capacity)
        overflow = self.get_workspace(config, shape).search(batch)
        while overflow:  # these few start again, so that the cache need not be sized for an output that never ends
            overflow = overflow[self.search_batch(config, overflow, source_length, 4 * capacity) :]
        return len(batch)

    def drop_stale_workspaces(self) -> None:
        """A graph holds addresses, which change when the model is moved, cast or resized."""
        addresses = [weight.data_ptr() for weight in self.model.parameters()]
        if addresses != self.weight_addresses:
            self.workspaces.clear()
            self.weight_addresses, self.steps = addresses, TorchBackend(self.model)

    def get_workspace(self, config: SearchConfig, shape: Shape) -> Workspace:
        settings = astuple(replace(config, unsupported_options={}, suppress_tokens=config.suppress_tokens.tolist()))
        key = shape, repr(settings)
        workspace = self.workspaces.pop(key, None)
        if workspace is None:
            self.evict_workspaces(2 * self.steps.max_cached_positions - shape.count_positions(config.num_beams))
            workspace = Workspace(self.steps, config, shape)
        self.workspaces[key] = workspace
        return workspace

    def evict_workspaces(self, max_positions: int) -> None:
        def count_positions() -> int:
            return sum(kept.shape.count_positions(kept.config.num_beams) for kept in self.workspaces.values())

        while self.workspaces and (len(self.workspaces) >= MAX_WORKSPACE_COUNT or count_positions() > max_positions):
            del self.workspaces[next(iter(self.workspaces))]
