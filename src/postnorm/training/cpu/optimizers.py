"""AdamW and SOAP on the kernels. Their state and their checkpoints are those of the classes that they extend.

torch starts its threads once for each weight, or several times. That costs more than a small weight's update, and far
more on a busy machine.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ...inference.cpu.structs import BLOCK
from ..trainer import soap
from . import structs
from .library import TrainingLibrary
from .workers import allocate_zeros, get_array

RANGE_SIZE = 2**16  # elements: a larger weight with no basis is divided among threads
ADAM_COST = 64  # of one element, in the multiplications of a product
EMPTY = np.empty((0, 0), np.float32)


class WeightUpdater:
    """Runs the steps of one parameter group."""

    def __init__(self, library: TrainingLibrary, states: dict[Tensor, soap.State]) -> None:
        updates = [update for weight, state in states.items() for update in describe_updates(weight, state)]
        task_count = torch.get_num_threads()
        assigned: list[list[structs.WeightUpdate]] = [[] for _ in range(task_count)]
        costs = np.zeros(task_count)
        for update in sorted(updates, key=estimate_cost, reverse=True):
            assigned[costs.argmin()].append(update)
            costs[costs.argmin()] += estimate_cost(update)
        self.library, self.addresses = library, get_addresses(list(states))
        self.tasks = [structs.UpdateTask(updates, allocate_scratch(updates)) for updates in assigned]

    def run_step(self, group: dict[str, Any], step: int, covariance_decay: float = 1.0) -> None:
        (beta1, beta2), rate = group["betas"], float(group["lr"])
        job = structs.UpdateJob(
            self.tasks,
            np.zeros(1, np.int64),
            beta1,
            beta2,
            group["eps"],
            step_size=rate / (1 - beta1**step),
            inverse_correction=1 / (1 - beta2**step),
            weight_scale=1 - rate * group["weight_decay"],
            covariance_decay=covariance_decay,
        )
        self.library.run_in_threads("update_weights", job)


def get_addresses(weights: list[Any]) -> list[tuple[int, int]]:
    return [(weight.data_ptr(), weight.grad.data_ptr()) for weight in weights]


def describe_updates(weight: Tensor, state: soap.State) -> Iterator[structs.WeightUpdate]:
    arrays = [get_array(tensor) for tensor in (weight, weight.grad, state["mean"], state["square"])]
    if state["axes"]:
        matrices = (state[name].get(dim) for name in ("axes", "covariance") for dim in (0, 1))
        yield structs.WeightUpdate(*arrays, *(EMPTY if one is None else get_array(one) for one in matrices))
        return
    for start in range(0, weight.numel(), RANGE_SIZE):
        ranges = (array.reshape(1, -1, copy=False)[:, start : start + RANGE_SIZE] for array in arrays)
        yield structs.WeightUpdate(*ranges, EMPTY, EMPTY, EMPTY, EMPTY)  # type: ignore[call-arg]


def estimate_cost(update: structs.WeightUpdate) -> int:
    return update.weight.size * (ADAM_COST + 3 * (len(update.row_basis) + len(update.column_basis)))


def allocate_scratch(updates: list[structs.WeightUpdate]) -> np.ndarray:
    sizes = (max(update.weight.size, update.column_basis.size) for update in updates if update.column_basis.size)
    return allocate_zeros(3, max(sizes, default=0))


class KernelOptimizer(torch.optim.Optimizer):
    """Caches a WeightUpdater for each set of weights that share their hyperparameters and their step count."""

    def __init__(self, params: ParamsT, library: TrainingLibrary, **options: Any) -> None:
        super().__init__(params, **options)
        self.library = library
        self.updaters: dict[int, WeightUpdater] = {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.updaters = {}  # the state tensors are new

    def get_updater(self, weights: list[Tensor], get_state: Callable[[Tensor], soap.State]) -> WeightUpdater:
        updater = self.updaters.get(id(weights[0]))
        if updater is None or updater.addresses != get_addresses(weights):
            updater = WeightUpdater(self.library, {weight: get_state(weight) for weight in weights})
            self.updaters[id(weights[0])] = updater
        return updater


def create_adamw_state(weight: Tensor) -> soap.State:
    return {"step": 0, "exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}


class KernelAdamW(KernelOptimizer, torch.optim.AdamW):
    """For weights whose sizes are multiples of BLOCK."""

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for step, weights in soap.advance_steps(self, group, create_adamw_state, "step").items():
                self.get_updater(weights, self.get_moments).run_step(group, step)
        return loss

    def get_moments(self, weight: Tensor) -> soap.State:
        return {"mean": self.state[weight]["exp_avg"], "square": self.state[weight]["exp_avg_sq"], "axes": {}}


class KernelSoap(KernelOptimizer, soap.Soap):
    """A weight whose shape does not fill the kernels' vectors, such as a small embedding, is left to torch."""

    def update_parameters(self, weights: list[Tensor], group: dict[str, Any], step: int) -> None:
        if compiled := [weight for weight in weights if self.fills_vectors(weight)]:
            updater = self.get_updater(compiled, self.state.__getitem__)
            updater.run_step(group, step, soap.get_covariance_decay(group, step))
        super().update_parameters([weight for weight in weights if not self.fills_vectors(weight)], group, step)

    def fills_vectors(self, weight: Tensor) -> bool:
        axes = self.state[weight]["axes"]
        return weight.shape[-1] % BLOCK == 0 and (0 not in axes or (1 in axes and weight.shape[0] % BLOCK == 0))

    def update_eigenbases(self, states: list[soap.State]) -> None:
        """One matrix on each thread: threads gain next to nothing within a small QR decomposition."""
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with ThreadPoolExecutor(thread_count) as pool:
                list(pool.map(soap.update_eigenbasis, states))
        finally:
            torch.set_num_threads(thread_count)
