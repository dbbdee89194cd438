"""SOAP against AdamW, and against the properties of its eigenbasis."""

import copy

import pytest
import torch
from torch.testing import assert_close

from postnorm import PostNormError, PostNormTrainingArguments
from postnorm.training.trainer import soap
from postnorm.training.trainer.soap import Soap

SETTINGS = {"lr": 0.02, "betas": (0.9, 0.98), "eps": 1e-9}


def run_optimizer(optimizer_class, weights, compute_loss, steps, **settings):
    weights = [weight.clone().requires_grad_() for weight in weights]
    optimizer = optimizer_class(weights, **SETTINGS | settings)
    for _ in range(steps):
        optimizer.zero_grad()
        compute_loss(*weights).backward()
        optimizer.step()
    return weights, optimizer


def test_with_no_preconditioned_dimension_it_is_adamw(monkeypatch):
    monkeypatch.setattr(soap, "MAX_PRECONDITIONED_SIZE", 2)
    torch.manual_seed(0)
    start = [torch.randn(2), torch.randn(3, 4)]

    def compute_loss(vector, matrix):
        return (vector.sum() * matrix - 1).square().sum()

    actual, baseline = (
        run_optimizer(optimizer_class, start, compute_loss, 30, weight_decay=0.3)[0]
        for optimizer_class in (Soap, torch.optim.AdamW)
    )
    assert_close(actual, baseline)


def test_the_basis_becomes_the_eigenvectors_of_the_gradients_covariance():
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(size, 3)).Q for size in (4, 6))
    grad = left * torch.tensor([9.0, 3.0, 1.0]) @ right.T
    (weight,), optimizer = run_optimizer(Soap, [torch.zeros(4, 6)], lambda weight: (weight * grad).sum(), 45)
    for dim, expected in enumerate((left, right)):
        assert_close((optimizer.state[weight]["axes"][dim].T @ expected).abs()[:3], torch.eye(3), atol=1e-3, rtol=0)


@pytest.mark.parametrize("max_size", [1024, 16], ids=["both sides", "one side"])
def test_correlated_inputs_are_fitted_better_than_by_adamw_at_its_best_rate(max_size, monkeypatch):
    monkeypatch.setattr(soap, "MAX_PRECONDITIONED_SIZE", max_size)
    torch.manual_seed(0)
    inputs = torch.randn(200, 16) * torch.logspace(0, -2.5, 16) @ torch.linalg.qr(torch.randn(16, 16)).Q
    targets = inputs @ torch.randn(16, 24)

    def compute_batch_loss(weight):
        rows = torch.randint(200, (8,))
        return (inputs[rows] @ weight - targets[rows]).square().mean()

    def measure_error(optimizer_class, rate):
        (weight,), _ = run_optimizer(
            optimizer_class, [torch.zeros(16, 24)], compute_batch_loss, 300, lr=rate, weight_decay=0
        )
        return (inputs @ weight - targets).square().mean()

    actual, baseline = (
        min(measure_error(optimizer_class, rate) for rate in (0.01, 0.03, 0.1))
        for optimizer_class in (Soap, torch.optim.AdamW)
    )
    assert actual < baseline / 1.5


def test_a_weight_with_a_zero_gradient_only_decays_and_one_with_none_stays():
    start = [torch.ones(3, 5), torch.ones(2, 2)]
    (dead, unused), _ = run_optimizer(Soap, start, lambda dead, _: 0 * dead.sum(), 25, weight_decay=0.5)
    assert_close(dead, torch.full((3, 5), 0.99**25))
    assert_close(unused, start[1])


def test_half_precision_weights_learn_alike_and_their_state_reloads_whole():
    torch.manual_seed(0)
    start = torch.randn(4, 6)
    (exact,), _ = run_optimizer(Soap, [start], torch.norm, 45)
    (weight,), optimizer = run_optimizer(Soap, [start.bfloat16()], torch.norm, 45)
    assert weight.norm().item() == pytest.approx(exact.norm().item(), rel=0.1)
    assert exact.norm() < 0.8 * start.norm()
    reloaded = Soap([weight], **SETTINGS)
    reloaded.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_close(reloaded.state[weight], optimizer.state[weight], atol=0, rtol=0)


def test_optim_args_are_refused_and_not_ignored(tmp_path):
    with pytest.raises(PostNormError, match="soap takes no optim_args"):
        PostNormTrainingArguments(str(tmp_path), optim="soap", optim_args="momentum=0.9")
