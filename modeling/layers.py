"""The parts of the Transformer, from small to large. Section numbers are the paper's.

Activations are [batch, length, d_model]. Training on a CPU may remove the padding, and then they are
[tokens, d_model]: only attention needs the rows restored.
"""

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer

from .cache import KeysValues, LayerCache
from .configuration_postnorm import PostNormConfig
from .cpu import Dropout, Linear
from .metadata import AttentionKernel, AttentionMetadata


def compute_sinusoids(positions: Tensor, d_model: int) -> Tensor:
    """Section 3.5. [..., length] -> [..., length, d_model]: sine on even features, cosine on odd ones.

    Computed on each call, so the length is unlimited, and in float64, so large positions keep their precision.
    """
    dtype = torch.float32 if positions.device.type == "mps" else torch.float64  # Apple's GPUs have no float64
    frequencies = 10000 ** -(torch.arange(0, d_model, 2, dtype=dtype, device=positions.device) / d_model)
    angles = positions[..., None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)[..., :d_model]


class PositionalEncoding(nn.Module):
    """Sections 3.4 and 3.5: scale the token embeddings and add the positions."""

    def __init__(self, config: PostNormConfig) -> None:
        super().__init__()
        self.scale = config.d_model**0.5 if config.scale_embedding else 1.0

    def forward(self, embeddings: Tensor, positions: Tensor) -> Tensor:
        return embeddings * self.scale + compute_sinusoids(positions, embeddings.shape[-1]).to(embeddings.dtype)


class ScaledDotProductAttention(nn.Module):
    """Section 3.2.1: softmax(QKᵀ / √d_k) V. Returns the context and the weights."""

    def __init__(self, config: PostNormConfig) -> None:
        super().__init__()
        self.dropout = Dropout(config.attention_dropout)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, kernel: AttentionKernel | None = None
    ) -> tuple[Tensor, Tensor | None]:
        if kernel is not None:  # a faster implementation of the lines below, which returns no weights
            return kernel(self, q, k, v, visible), None
        d_k = q.shape[-1]
        scores = (q * d_k**-0.5) @ k.mT  # [batch, heads, queries, keys]
        if visible is not None:  # the lowest finite number, since -inf would turn a row of padding into NaN
            scores = scores.masked_fill(~visible, torch.finfo(scores.dtype).min)
        weights = scores.softmax(dim=-1)
        context = self.dropout(weights) @ v  # [batch, heads, queries, d_v]
        return context.transpose(1, 2), weights


class MultiHeadAttention(nn.Module):
    """Section 3.2.2. Queries come from `x`, and keys and values from `memory`. In self-attention they are the same."""

    def __init__(self, config: PostNormConfig) -> None:
        super().__init__()
        assert config.d_k and config.d_v
        self.num_heads = config.num_heads
        self.q_proj = Linear(config.d_model, config.num_heads * config.d_k)
        self.k_proj = Linear(config.d_model, config.num_heads * config.d_k)
        self.v_proj = Linear(config.d_model, config.num_heads * config.d_v)
        self.attention = ScaledDotProductAttention(config)
        self.out_proj = Linear(config.num_heads * config.d_v, config.d_model)

    def forward(
        self, x: Tensor, memory: Tensor, metadata: AttentionMetadata, cache: LayerCache | None = None
    ) -> Tensor:
        q = self.split_heads(metadata.queries.restore_padding(self.q_proj(x)))
        k, v = (cache and cache.read_if_complete()) or self.project_memory(memory, metadata, cache)
        context, _ = self.attention(q, k, v, metadata.visible, metadata.kernel)  # [batch, queries, heads, d_v]
        return self.out_proj(metadata.queries.remove_padding(context.flatten(2)))

    def project_memory(self, memory: Tensor, metadata: AttentionMetadata, cache: LayerCache | None) -> KeysValues:
        k = self.split_heads(metadata.keys.restore_padding(self.k_proj(memory)))
        v = self.split_heads(metadata.keys.restore_padding(self.v_proj(memory)))
        return (k, v) if cache is None else cache.append(k, v)

    def split_heads(self, x: Tensor) -> Tensor:
        """[batch, length, heads * d] -> [batch, heads, length, d]"""
        return x.view(*x.shape[:2], self.num_heads, -1).transpose(1, 2)


class FeedForward(nn.Module):
    """Section 3.3: max(0, xW₁ + b₁)W₂ + b₂, at each position alone."""

    def __init__(self, config: PostNormConfig) -> None:
        super().__init__()
        self.fc1 = Linear(config.d_model, config.d_ff)
        self.activation = ACT2FN[config.activation_function]
        self.dropout = Dropout(config.activation_dropout)
        self.fc2 = Linear(config.d_ff, config.d_model)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.dropout(self.activation(self.fc1(x))))


class EncoderLayer(GradientCheckpointingLayer):
    """Section 3.1. The norm comes after each residual sum: hence "post-norm"."""

    def __init__(self, config: PostNormConfig) -> None:
        super().__init__()
        self.self_attention = MultiHeadAttention(config)
        self.self_attention_norm = nn.LayerNorm(config.d_model, config.layer_norm_eps)
        self.feed_forward = FeedForward(config)
        self.feed_forward_norm = nn.LayerNorm(config.d_model, config.layer_norm_eps)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        x = self.self_attention_norm(x + self.dropout(self.self_attention(x, x, metadata)))
        return self.feed_forward_norm(x + self.dropout(self.feed_forward(x)))


class DecoderLayer(GradientCheckpointingLayer):
    """Section 3.1: causal self-attention, attention over the encoder's output, and the feed-forward network."""

    def __init__(self, config: PostNormConfig) -> None:
        super().__init__()
        self.self_attention = MultiHeadAttention(config)
        self.self_attention_norm = nn.LayerNorm(config.d_model, config.layer_norm_eps)
        self.cross_attention = MultiHeadAttention(config)
        self.cross_attention_norm = nn.LayerNorm(config.d_model, config.layer_norm_eps)
        self.feed_forward = FeedForward(config)
        self.feed_forward_norm = nn.LayerNorm(config.d_model, config.layer_norm_eps)
        self.dropout = Dropout(config.dropout)

    def forward(
        self,
        x: Tensor,
        memory: Tensor,
        self_metadata: AttentionMetadata,
        cross_metadata: AttentionMetadata,
        self_cache: LayerCache | None = None,
        cross_cache: LayerCache | None = None,
    ) -> Tensor:
        x = self.self_attention_norm(x + self.dropout(self.self_attention(x, x, self_metadata, self_cache)))
        x = self.cross_attention_norm(x + self.dropout(self.cross_attention(x, memory, cross_metadata, cross_cache)))
        return self.feed_forward_norm(x + self.dropout(self.feed_forward(x)))
