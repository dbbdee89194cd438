"""All the CPU optimisations. Each computes what the plain torch operation does, and defers to it on other devices."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.functional import pad

from .compatibility import get_cpu_capabilities

# torch sends float32 products to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN is twice as fast there.
CAPABILITIES = get_cpu_capabilities()
PREFERS_ONEDNN = bool(
    CAPABILITIES.get("avx512_f")
    and "AMD" in CAPABILITIES.get("cpu_name", "")
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
MIN_ONEDNN_MULTIPLICATIONS = 2**21  # below this, the call overhead exceeds the gain
WEIGHT_LOAD_ROWS = 8  # loading the weights costs as much as multiplying this many rows, and MKL uses one thread for it
DROPOUT_LEVELS = 2**16
MIN_PADDING_FRACTION = 0.08  # below this, moving the rows costs more than skipping the padding saves
VECTOR_WIDTH = 16
MAX_EAGER_KEYS_FLOAT32, MAX_EAGER_KEYS_HALF = 64, 512


def is_eager_cpu(x: Tensor) -> bool:
    """Whether Python may branch on the values of `x`. That would synchronise a GPU, and break a compiled graph."""
    return x.is_cpu and not is_compiling()


class Linear(nn.Linear):
    """`nn.Linear` on the faster of torch's two CPU libraries."""

    def forward(self, x: Tensor) -> Tensor:
        if not (PREFERS_ONEDNN and not torch.is_grad_enabled() and self.should_use_onednn(x)):
            return nn.functional.linear(x, self.weight, self.bias)
        rows = x.reshape(-1, self.in_features)
        row_count = len(rows)
        # oneDNN compiles a kernel for each shape, so the row count is rounded up by at most an eighth.
        if extra_rows := -row_count % max(2 ** row_count.bit_length() // 16, 1):
            rows = pad(rows, (0, 0, 0, extra_rows))
        y = torch.ops.mkldnn._linear_pointwise(rows, self.weight, self.bias, "none", [], "")
        return y[:row_count].view(*x.shape[:-1], -1)

    def should_use_onednn(self, x: Tensor) -> bool:
        return (
            is_eager_cpu(x)
            and (x.numel() + WEIGHT_LOAD_ROWS * self.in_features) * self.out_features >= MIN_ONEDNN_MULTIPLICATIONS
            and x.dtype == self.weight.dtype == torch.float32
            and not (torch.is_autocast_enabled("cpu") or torch.jit.is_tracing())
        )


class Dropout(nn.Dropout):
    """`nn.Dropout`, with the rate rounded to a multiple of 1/65,536 on a CPU.

    There torch draws one random number for each element, on one thread, which costs more than the preceding layer.
    This takes four 16-bit draws from each output of a faster generator. That is seeded from torch's on each call, so
    seeds and activation checkpointing work as usual.
    """

    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(x) if self.training and self.p else x  # a decoding step makes dozens of no-op calls

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and is_eager_cpu(x)):
            return super().forward(x)
        dropped_levels = min(round(self.p * DROPOUT_LEVELS), DROPOUT_LEVELS - 1)
        bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw((x.numel() + 3) // 4)
        draws = torch.from_numpy(bits.view(np.int16))[: x.numel()].view(x.shape)
        # Clamping gives 0 or 1 in vector instructions. Comparing integers and multiplying by booleans do not.
        threshold = max(dropped_levels, 1) - 1 - DROPOUT_LEVELS // 2
        is_kept = draws.clamp_(threshold, threshold + 1).sub_(threshold)
        scale = torch.tensor(DROPOUT_LEVELS / (DROPOUT_LEVELS - dropped_levels), dtype=x.dtype)
        if x.element_size() == 2:  # multiplying by the scale's bit pattern saves a conversion pass
            return x * is_kept.mul_(scale.view(torch.int16)).view(x.dtype)
        return x * is_kept.to(x.dtype).mul_(scale)


@dataclass(frozen=True)
class TokenLayout:
    """Converts between [batch, length, features] and [tokens, features], so that only attention processes padding.

    `TokenLayout()` leaves tensors as they are.
    """

    shape: tuple[int, ...] = ()
    token_indices: Tensor | None = None  # into the flattened [batch * length]; None: all rows are kept
    extra_rows: int = 0  # appended after the tokens

    def remove_padding(self, x: Tensor, fill_value: int = 0) -> Tensor:
        if not self.shape:
            return x
        x = x.flatten(0, 1) if self.token_indices is None else x.flatten(0, 1).index_select(0, self.token_indices)
        return torch.cat([x, x.new_full((self.extra_rows, *x.shape[1:]), fill_value)]) if self.extra_rows else x

    def restore_padding(self, x: Tensor) -> Tensor:
        if not self.shape:
            return x
        batch_size, length = self.shape
        if self.extra_rows:
            x, _ = x.split([len(x) - self.extra_rows, self.extra_rows])
        if self.token_indices is not None:
            x = x.new_zeros(batch_size * length, x.shape[-1]).index_put_((self.token_indices,), x)
        return x.view(batch_size, length, -1)


def plan_token_layout(segment_ids: Tensor | None) -> TokenLayout:
    if segment_ids is None or not is_eager_cpu(segment_ids):
        return TokenLayout()
    indices = segment_ids.flatten().nonzero().squeeze(1)
    skips_padding = 0 < len(indices) <= (1 - MIN_PADDING_FRACTION) * segment_ids.numel()
    row_count = len(indices) if skips_padding else segment_ids.numel()
    # oneDNN compiles a half-precision kernel for each shape, so the row count is rounded up.
    extra_rows = -row_count % max(2 ** row_count.bit_length() // 32, 16) if torch.is_autocast_enabled("cpu") else 0
    if not (skips_padding or extra_rows):
        return TokenLayout()
    return TokenLayout(tuple(segment_ids.shape), indices if skips_padding else None, extra_rows)


def cast_to_autocast_dtype(x: Tensor) -> Tensor:
    """For the input of a stack. Otherwise each projection would convert its own input and gradient."""
    return x.to(torch.get_autocast_dtype("cpu")) if x.is_cpu and torch.is_autocast_enabled("cpu") else x


def prefers_eager_attention(x: Tensor, key_count: int, attention_dropout: float) -> bool:
    """Whether training is faster without sdpa. With dropout, sdpa computes all the weights too, and more slowly."""
    max_keys = MAX_EAGER_KEYS_FLOAT32 if x.dtype == torch.float32 else MAX_EAGER_KEYS_HALF
    return x.is_cpu and (key_count <= max_keys or attention_dropout > 0)


def align_mask(visible: Tensor | None, key_count: int) -> Tensor:
    """Extend a mask to a whole number of vectors: softmax processes a remainder one element at a time."""
    visible = torch.ones(1, 1, 1, key_count, dtype=torch.bool) if visible is None else visible
    return pad(visible, (0, -key_count % VECTOR_WIDTH))


def attend_with_aligned_keys(attention: Any, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """The eager attention, with zero keys and values up to the width of a mask from `align_mask`."""
    if extra_keys := visible.shape[-1] - k.shape[2]:
        k, v = pad(k, (0, 0, 0, extra_keys)), pad(v, (0, 0, 0, extra_keys))
    return attention.forward(q, k, v, visible)[0]
