"""The gradient of a batch, from the kernels, in the `grad` of a torch model's weights."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...inference.cpu.structs import BLOCK
from ...inference.weight_shapes import get_weight_shapes
from ...modeling import PostNormForConditionalGeneration
from . import structs
from .library import TrainingLibrary
from .shards import PaddedPairs
from .structs import PACK_WEIGHTS, RUN_SHARDS, SUM_GRADIENTS, TILE
from .workers import WorkerBuilder, allocate_gradients, allocate_packed_weight

MAX_GRADIENT_BYTES = 2**32  # of all the workers' copies together
GROWTH_FACTOR = 1.25  # of a worker's buffers, when a micro-batch does not fit them
MODEL_PACKAGE = PostNormForConditionalGeneration.__module__.rpartition(".")[0]
TORCH_MODULES = nn.Embedding, nn.LayerNorm, nn.Linear, nn.ModuleList, nn.ReLU


def is_supported(model: nn.Module) -> bool:
    """Whether the kernels compute what `model` does: it is unaltered and uses ReLU, and its widths fill vectors."""
    if type(model) is not PostNormForConditionalGeneration or not all(map(is_unaltered, model.modules())):
        return False
    config: Any = model.config
    widths = config.d_model, config.d_ff, config.num_heads * config.d_k, config.num_heads * config.d_v
    shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters(remove_duplicate=False)}
    return (
        shapes == get_weight_shapes(config)  # buffers are sized from the config, and kernels check no bounds
        and all(width % BLOCK == 0 for width in widths)
        and config.d_k % TILE == config.d_v % TILE == 0
        and all(
            weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous() and not weight._backward_hooks
            for weight in model.parameters()
        )
    )


def is_unaltered(module: nn.Module) -> bool:
    """False for another activation, an adapter or a user's hook. transformers adds hooks that only record outputs."""
    hooks = {**module._forward_hooks, **module._forward_pre_hooks, **module._backward_hooks}.values()
    is_known = type(module) in TORCH_MODULES or type(module).__module__.startswith(MODEL_PACKAGE)
    return is_known and all(getattr(hook, "__name__", "") == "output_capturing_hook" for hook in hooks)


class TrainingEngine:
    """It reads the model's weights in place, so it follows any optimiser."""

    def __init__(self, model: PostNormForConditionalGeneration, library: TrainingLibrary) -> None:
        self.model, self.library, self.weights = model, library, list(model.parameters())
        self.addresses = [weight.data_ptr() for weight in self.weights]
        linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
        self.packed_weights = {linear: allocate_packed_weight(linear) for linear in linears}
        flat, views = allocate_gradients(self.weights)
        self.shared = structs.Model(list(self.packed_weights.values()), flat)
        self.gradient, self.gradients = torch.from_numpy(flat), [torch.from_numpy(view) for view in views.values()]
        self.gradient_norm = 0.0
        self.max_worker_count = max(min(torch.get_num_threads(), MAX_GRADIENT_BYTES // flat.nbytes), 1)
        self.workers: dict[int, structs.Worker] = {}

    def is_stale(self, model: nn.Module) -> bool:
        """Whether the model or a weight's memory has been replaced, as by an assignment to its `data`."""
        return model is not self.model or self.addresses != [weight.data_ptr() for weight in self.weights]

    def accumulate_gradients(
        self, input_ids: Tensor, labels: Tensor, label_count: int, smoothing: float, r_drop: float
    ) -> Tensor:
        """Add the gradient of the loss to each weight's `grad`. The loss is a sum over labels, over `label_count`."""
        copy_count, config = 2 if r_drop else 1, self.model.config
        seed = int(torch.randint(2**62, ()))  # from torch's generator, whose state checkpoints hold
        pairs = PaddedPairs.from_batch(input_ids.numpy(), labels.numpy(), config)
        shards = pairs.split(self.max_worker_count, config.d_model, copy_count, seed)
        max_length = max(input_ids.shape[1], labels.shape[1])
        job = structs.Job(
            self.shared,
            [structs.Shard(self.get_worker(index, shard, max_length), shard) for index, shard in enumerate(shards)],
            structs.Objective(smoothing, r_drop, 1 / max(copy_count * label_count, 1)),
            accumulates=any(weight.grad is not None for weight in self.weights),
            counters=np.zeros(2, np.int64),
            losses=np.zeros(len(shards), np.float32),
            squared_norms=np.zeros(len(shards), np.float32),
        )
        for phase in (PACK_WEIGHTS, RUN_SHARDS, SUM_GRADIENTS):
            job.counters[:] = phase, 0
            self.library.run_in_threads("run_tasks", job)
        self.assign_gradients(float(job.squared_norms.sum()))
        return torch.tensor(job.losses.sum())

    def get_worker(self, index: int, shard: list[structs.MicroBatch], max_length: int) -> structs.Worker:
        """The worker of that index, with larger buffers if necessary."""
        row_count = max((len(side.tokens) for batch in shard for side in (batch.source, batch.target)), default=1)
        capacities = 0, 0
        if worker := self.workers.get(index):
            capacities = len(worker.workspace.update), len(worker.workspace.sinusoids)
            if row_count <= capacities[0] and max_length <= capacities[1]:
                return worker
            del worker, self.workers[index]  # before the new one is allocated
        sizes = map(max, capacities, (math.ceil(GROWTH_FACTOR * size) for size in (row_count, max_length)))
        self.workers[index] = WorkerBuilder(self.model, self.packed_weights, *sizes).build_worker()
        return self.workers[index]

    def assign_gradients(self, squared_norm: float) -> None:
        has_frozen_weights = False
        for weight, gradient in zip(self.weights, self.gradients, strict=True):
            if weight.requires_grad:
                weight.grad = gradient
            else:
                has_frozen_weights = True
                gradient.zero_()
        self.gradient_norm = float(self.gradient.norm()) if has_frozen_weights else math.sqrt(squared_norm)

    def clip_gradients(self, max_norm: float) -> float:
        """As `clip_grad_norm_`, whose result it returns."""
        if not self.gradient_norm <= max_norm:
            self.gradient *= max_norm / (self.gradient_norm + 1e-6)
        return self.gradient_norm
