"""The output layer and the label-smoothed loss in one step that never holds all the logits."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .cpu import is_eager_cpu

IGNORE_INDEX = -100

# Logits held at once. On a CPU they should fit in the cache; a GPU is faster with few, large kernels.
CPU_CHUNK_SIZE = 2**21
GPU_CHUNK_SIZE = 2**27
MIN_CHUNK_ROWS = 256  # with fewer, reading the weights costs more than multiplying by them
MIN_PROBABILITY = 1e-30  # a smaller one may have underflowed


def compute_chunked_loss(
    hidden: Tensor, head: nn.Linear, labels: Tensor, smoothing: float, r_drop: float = 0.0
) -> Tensor:
    """`cross_entropy(head(hidden), labels, label_smoothing=smoothing, reduction="sum")`, for [tokens, d_model].

    With `r_drop`, rows 2i and 2i + 1 are one token under two dropout masks, and the mean of the two KL divergences
    between their predictions is added with that weight (Liang et al., 2021).
    """
    device = hidden.device.type
    is_autocast = device != "meta" and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if is_autocast else hidden.dtype
    with torch.autocast(device, enabled=False) if is_autocast else nullcontext():
        return ChunkedLoss.apply(hidden, head.weight, head.bias, labels, smoothing, r_drop, dtype)


class ChunkedLoss(torch.autograd.Function):
    """With logits z, label y and smoothing ε, a token's loss is logsumexp(z) - (1 - ε) z[y] - ε mean(z).

    Its gradient in z, softmax(z) - (1 - ε) onehot(y) - ε / V, is known as soon as z is. So each chunk of logits is
    turned into gradients at once and freed, and `backward` only scales them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        smoothing: float,
        r_drop: float,
        dtype: torch.dtype,
    ) -> Tensor:
        vocab_size = len(weight)
        chunk_size = CPU_CHUNK_SIZE if hidden.is_cpu else GPU_CHUNK_SIZE
        chunk_rows = max(chunk_size // vocab_size // MIN_CHUNK_ROWS, 1) * MIN_CHUNK_ROWS
        softmax_dtype = torch.float32 if dtype == torch.float16 else dtype  # float16's exponent range is too narrow
        has_label = (labels != IGNORE_INDEX)[:, None]
        labels = labels.clamp(min=0)[:, None]
        hidden = hidden * has_label  # an ignored row then adds nothing to the weights' gradient
        w, b = weight.to(dtype), None if bias is None else bias.to(dtype)

        # The mean logit is linear in the weights, so its term needs no pass over the logits.
        mean_weight = weight.mean(0, dtype=torch.float32)
        losses = -smoothing * (hidden.float() @ mean_weight)
        grad_hidden = (-smoothing * mean_weight).repeat(len(hidden), 1)
        grad_weight = torch.zeros_like(weight, dtype=softmax_dtype)
        grad_bias = None
        if bias is not None:
            losses -= smoothing * bias.mean(dtype=torch.float32)
            grad_bias = (-smoothing / vocab_size * has_label.sum()).repeat(vocab_size)

        for start in range(0, len(hidden), chunk_rows):
            chunk = slice(start, start + chunk_rows)
            x, y = hidden[chunk].to(dtype), labels[chunk]
            z = nn.functional.linear(x, w, b).to(softmax_dtype)
            label_logit = z.gather(1, y).float()
            logit_difference = z[0::2] - z[1::2] if r_drop else None
            if is_eager_cpu(z):  # two passes fewer, at the price of a branch on the values
                grad = torch.softmax(z, 1, out=z)
                probability = grad.gather(1, y).float()
                nll = -probability.log()
                if (underflowed := probability[:, 0] < MIN_PROBABILITY).any():
                    exact_logits = nn.functional.linear(x[underflowed], w, b).float()
                    nll[underflowed] = exact_logits.logsumexp(1, keepdim=True) - label_logit[underflowed]
            else:  # logsumexp(z) = max(z) - log max(softmax(z)), and the largest probability cannot underflow
                grad = z.softmax(1)
                nll = z.amax(1, keepdim=True).float() - grad.amax(1, keepdim=True).float().log() - label_logit
            losses[chunk] += (nll + smoothing * label_logit)[:, 0]
            if logit_difference is not None:
                losses[chunk][0::2] += add_symmetric_kl(grad[0::2], grad[1::2], logit_difference, r_drop / 2)
            grad = grad.scatter_(1, y, (grad.gather(1, y).float() + smoothing - 1).to(softmax_dtype)).to(dtype)
            grad_hidden[chunk] += grad @ w
            if softmax_dtype == dtype:
                grad_weight.addmm_(grad.T, x)
            else:
                grad_weight += grad.T @ x
            if grad_bias is not None:
                grad_bias += has_label[chunk, 0].to(dtype) @ grad

        grad_weight = grad_weight.float().sub_(smoothing / vocab_size * hidden.sum(0, dtype=torch.float32))
        ctx.save_for_backward(grad_hidden * has_label, grad_weight, grad_bias)
        return (losses * has_label[:, 0]).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if grad is None else grad * scale for grad in ctx.saved_tensors), None, None, None, None


def add_symmetric_kl(p: Tensor, q: Tensor, d: Tensor, weight: float) -> Tensor:
    """`weight` times KL(p‖q) + KL(q‖p), which is Σ (p - q) d, where `d` is p's logits minus q's.

    Its gradient in p's logits, p (d - Σ p d) + p - q, is added to p, and the corresponding one to q.
    """
    p_d, q_d = p * d, q * d
    p_mean, q_mean = p_d.sum(1, keepdim=True), q_d.sum(1, keepdim=True)
    p_minus_q = torch.sub(p, q, out=d)
    p.add_(p_d.addcmul_(p, p_mean, value=-1).add_(p_minus_q), alpha=weight)
    q.sub_(q_d.addcmul_(q, q_mean, value=-1).add_(p_minus_q), alpha=weight)
    return weight * (p_mean.float() - q_mean.float())[:, 0]
