"""SOAP (Vyas et al., 2024): AdamW in the eigenbasis of each weight matrix's gradient covariance.

Adam gives each weight its own step size, which helps little where gradients are correlated, as they are along a
matrix's rows and columns. In the eigenbasis of their covariance they are uncorrelated. So each gradient is projected
onto that basis, Adam computes its update there, and the update is projected back.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

MAX_PRECONDITIONED_SIZE = 1024  # a longer dimension, such as a vocabulary, is not projected
BASIS_UPDATE_INTERVAL = 20  # steps
COVARIANCE_UPDATE_INTERVAL = 2  # steps
WARMUP_STEPS = 10  # until then both are updated at every step, since the basis starts as the identity
FLUSH_THRESHOLD = 1e-30  # a dead unit's covariance would decay into subnormal numbers, which are slow

# Its keys are stored in checkpoints. "mean" and "square" are Adam's moments; "axes" holds each dimension's eigenbasis.
State = dict[str, Any]


class Soap(torch.optim.Optimizer):
    """Takes AdamW's hyperparameters. For one-dimensional parameters (biases and norms) it is AdamW."""

    def __init__(
        self, params: ParamsT, lr: float, betas: tuple[float, float], eps: float, weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            for step, weights in advance_steps(self, group, create_state, "steps").items():
                self.update_parameters(weights, group, step)
                if step < WARMUP_STEPS or step % BASIS_UPDATE_INTERVAL == 0:
                    self.update_eigenbases([self.state[weight] for weight in weights if self.state[weight]["axes"]])
        return loss

    def update_parameters(self, weights: list[Tensor], group: dict[str, Any], step: int) -> None:
        for weight in weights:
            assert weight.grad is not None
            update_parameter(weight, weight.grad, self.state[weight], group, get_covariance_decay(group, step))

    def update_eigenbases(self, states: list[State]) -> None:
        for state in states:
            update_eigenbasis(state)


def advance_steps(
    optimizer: torch.optim.Optimizer, group: dict[str, Any], initialize_state: Callable[[Tensor], State], step_key: str
) -> dict[int, list[Tensor]]:
    """Increment the step count of each weight that has a gradient. Returns those weights by their new count."""
    weights_by_step: dict[int, list[Tensor]] = {}
    for weight in group["params"]:
        if weight.grad is not None:
            state = optimizer.state[weight]
            if not state:
                state |= initialize_state(weight)
            state[step_key] = int(state[step_key]) + 1  # AdamW loads its count as a tensor
            weights_by_step.setdefault(state[step_key], []).append(weight)
    return weights_by_step


def get_covariance_decay(group: dict[str, Any], step: int) -> float:
    """1 for a step that leaves the covariances as they are."""
    is_due = step < WARMUP_STEPS or step % COVARIANCE_UPDATE_INTERVAL == 0
    return group["betas"][1] ** COVARIANCE_UPDATE_INTERVAL if is_due else 1.0


def update_parameter(weight: Tensor, grad: Tensor, state: State, group: dict[str, Any], decay: float) -> None:
    if not state["axes"]:
        apply_adamw(weight, grad, state, group)
        return

    update = torch.zeros_like(weight)
    apply_adamw(update, project_to_eigenbasis(grad, state["axes"]), state, group)
    weight.mul_(1 - group["lr"] * group["weight_decay"])
    weight.add_(project_to_eigenbasis(update, {dim: basis.T for dim, basis in state["axes"].items()}))
    if decay < 1:
        for dim, covariance in state["covariance"].items():
            rows = grad.T if dim else grad
            covariance.addmm_(rows, rows.T, beta=decay, alpha=1 - decay)


def create_state(weight: Tensor) -> State:
    sizes = {dim: size for dim, size in enumerate(weight.shape) if weight.ndim == 2 and size <= MAX_PRECONDITIONED_SIZE}
    return {
        "steps": 0,
        "mean": torch.zeros_like(weight),
        "square": torch.zeros_like(weight),
        "covariance": {dim: weight.new_zeros(size, size) for dim, size in sizes.items()},
        "axes": {dim: weight.new_ones(size).diag() for dim, size in sizes.items()},
    }


def project_to_eigenbasis(matrix: Tensor, bases: dict[int, Tensor]) -> Tensor:
    """`matrix` in the coordinates of `bases`, whose columns are the basis vectors of dimension 0, 1 or both."""
    for dim, basis in bases.items():
        matrix = matrix @ basis if dim else basis.T @ matrix
    return matrix


def apply_adamw(weight: Tensor, grad: Tensor, state: State, group: dict[str, Any]) -> None:
    completed_steps = torch.full((), state["steps"] - 1.0, device=weight.device)
    options = {name: group[name] for name in ("lr", "eps", "weight_decay")}
    options["beta1"], options["beta2"] = group["betas"]
    moments = [state["mean"]], [state["square"]]
    adamw([weight], [grad], *moments, [], [completed_steps], fused=True, amsgrad=False, maximize=False, **options)


def update_eigenbasis(state: State) -> None:
    """Apply one power iteration to each basis, and rotate Adam's moments into the new one, all in place."""
    rotations = {}
    for dim, covariance in state["covariance"].items():
        covariance.copy_(torch.hardshrink(covariance, FLUSH_THRESHOLD))
        old_basis = state["axes"][dim]
        product = covariance @ old_basis
        order = (old_basis * product).sum(0).argsort(descending=True, stable=True)  # by estimated eigenvalue
        new_basis = torch.linalg.qr(product[:, order].float()).Q.to(old_basis).contiguous()
        rotations[dim] = old_basis.T @ new_basis
        old_basis.copy_(new_basis)
    state["mean"].copy_(project_to_eigenbasis(state["mean"], rotations))
    state["square"].copy_(project_to_eigenbasis(state["square"], {dim: one.square() for dim, one in rotations.items()}))
