"""How one forward pass runs its attention: which mask, which kernel, and whether padding is skipped.

This is the one interface to the optimisations. No choice made here changes a result.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import EncoderDecoderCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .cpu import (
    TokenLayout,
    align_mask,
    attend_with_aligned_keys,
    is_eager_cpu,
    plan_token_layout,
    prefers_eager_attention,
)
from .masks import build_causal_mask, build_segment_mask, compute_position_ids, is_packed

# (attention module, q, k, v, visible) -> context, [batch, queries, heads, d_v]
AttentionKernel = Callable[..., Tensor]
MAX_UNCHECKED_LENGTH = 512  # on a GPU, a longer [length, length] mask costs more than synchronising to avoid it


@dataclass(frozen=True)
class AttentionMetadata:
    """For one kind of attention (encoder, decoder or cross) in one forward pass. The layers of a stack share it."""

    visible: Tensor | None  # broadcasts to [batch, heads, queries, keys]; None: the kernel needs no mask
    kernel: AttentionKernel | None  # None: the formula as written in layers.py
    queries: TokenLayout = field(default_factory=TokenLayout)
    keys: TokenLayout = field(default_factory=TokenLayout)


def attend_with_sdpa(
    attention: Any, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, is_causal: bool = False
) -> Tensor:
    """torch's fused kernel, which never holds all the scores."""
    if q.is_cpu and torch.is_autocast_enabled("cpu"):  # the CPU kernel is several times slower in bfloat16
        with torch.autocast("cpu", enabled=False):
            return attend_with_sdpa(attention, q.float(), k.float(), v.float(), visible, is_causal)
    rate = attention.dropout.p if attention.training else 0.0
    return nn.functional.scaled_dot_product_attention(q, k, v, visible, rate, is_causal).transpose(1, 2)


def attend_with_registered_kernel(
    name: str, attention: Any, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, is_causal: bool
) -> Tensor:
    rate, scale = attention.dropout.p if attention.training else 0.0, q.shape[-1] ** -0.5
    kernel = ALL_ATTENTION_FUNCTIONS[name]
    return kernel(attention, q, k, v, visible, dropout=rate, scaling=scale, is_causal=is_causal)[0]


def is_right_padded(segment_ids: Tensor | None) -> bool:
    """Whether each row is known to hold one sequence that starts at index 0. False where checking costs too much."""
    if segment_ids is None:
        return True
    if is_packed(segment_ids) or torch.compiler.is_compiling():
        return False
    if not segment_ids.is_cpu and segment_ids.shape[1] <= MAX_UNCHECKED_LENGTH:
        return False
    return bool((segment_ids[:, :-1] >= segment_ids[:, 1:]).all())


def get_default_position_ids(embeddings: Tensor, segment_ids: Tensor | None, start: int | Tensor) -> Tensor:
    """[length] where all rows have the same positions, and otherwise [batch, length]."""
    length = embeddings.shape[1]
    if segment_ids is None or is_right_padded(segment_ids):
        return torch.arange(length, device=embeddings.device) + start
    return compute_position_ids(segment_ids)[:, -length:]  # the segment ids also cover the cached tokens


class AttentionPlanner:
    """Builds the metadata for a stack whose input is `x`. `options` are the keywords of the stack's forward()."""

    def __init__(self, stack: Any, x: Tensor, options: dict[str, Any]) -> None:
        def is_requested(output: str) -> bool:
            return bool(options.get(output, getattr(stack.config, output)))

        self.x, self.config = x, stack.config
        self.implementation = "eager" if is_requested("output_attentions") else stack.config._attn_implementation
        self.may_align_keys = stack.training and not is_requested("output_attentions")
        self.may_skip_padding = stack.training and not is_requested("output_hidden_states")

    def plan_encoder(self, segment_ids: Tensor | None) -> AttentionMetadata:
        layout = self.plan_layout(segment_ids)
        return AttentionMetadata(*self.plan_bidirectional(segment_ids, segment_ids, self.x.shape[1]), layout, layout)

    def plan_decoder(
        self, segment_ids: Tensor | None, source_ids: Tensor | None, memory: Tensor, cache: EncoderDecoderCache | None
    ) -> tuple[AttentionMetadata, AttentionMetadata]:
        """For self-attention and for cross-attention. `source_ids` are the source's segment ids."""
        if is_packed(segment_ids) != is_packed(source_ids):
            raise ValueError("a packed batch needs both segment_ids and decoder_segment_ids")
        if cache is not None:
            self.may_align_keys = self.may_skip_padding = False
        target, source = self.plan_layout(segment_ids), self.plan_layout(source_ids)
        return (
            AttentionMetadata(*self.plan_causal(segment_ids, cache), target, target),
            AttentionMetadata(*self.plan_bidirectional(segment_ids, source_ids, memory.shape[1]), target, source),
        )

    def plan_layout(self, segment_ids: Tensor | None) -> TokenLayout:
        return plan_token_layout(segment_ids if self.may_skip_padding else None)

    def plan_bidirectional(
        self, query_ids: Tensor | None, key_ids: Tensor | None, key_count: int
    ) -> tuple[Tensor | None, AttentionKernel | None]:
        visible = build_segment_mask(query_ids, key_ids)
        if self.should_align_keys(key_count):
            return align_mask(visible, key_count), attend_with_aligned_keys
        kernel = self.select_kernel(is_causal=False)
        if kernel and visible is not None and is_eager_cpu(visible) and visible.all():
            return None, kernel
        return visible, kernel

    def plan_causal(
        self, segment_ids: Tensor | None, cache: EncoderDecoderCache | None
    ) -> tuple[Tensor | None, AttentionKernel | None]:
        length = self.x.shape[1]
        start = 0 if cache is None else cache.get_seq_length()
        if is_right_padded(segment_ids):  # causality alone hides that padding
            segment_ids = None
        is_fused = self.implementation != "eager" and not self.should_align_keys(length)
        # A fused kernel needs no [length, length] mask if its queries are all the keys, or only the last one.
        ends_at_last_key = cache is None or (not cache.is_compileable and (start == 0 or length == 1))
        if is_fused and ends_at_last_key and segment_ids is None:
            return None, self.select_kernel(is_causal=bool(length > 1))
        key_count = length if cache is None else cache.get_mask_sizes(length, 0)[0]
        visible = build_causal_mask(torch.arange(length, device=self.x.device) + start, key_count, segment_ids)
        if self.should_align_keys(key_count):
            return align_mask(visible, key_count), attend_with_aligned_keys
        return visible, self.select_kernel(is_causal=False)

    def should_align_keys(self, key_count: int) -> bool:
        return self.may_align_keys and prefers_eager_attention(self.x, key_count, self.config.attention_dropout)

    def select_kernel(self, is_causal: bool) -> AttentionKernel | None:
        if self.implementation == "eager":
            return None
        if self.implementation == "sdpa":
            return partial(attend_with_sdpa, is_causal=True) if is_causal else attend_with_sdpa
        return partial(attend_with_registered_kernel, self.implementation, is_causal=is_causal)
