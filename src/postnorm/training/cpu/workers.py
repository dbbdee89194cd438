"""Building a worker's structs from a torch model: views of its weights, and new gradients and activations."""

from itertools import accumulate, count
from typing import Any

import numpy as np
from torch import Tensor, nn

from ...inference.cpu.engine import compute_sinusoids
from ...inference.cpu.structs import BLOCK, allocate_aligned, round_up
from . import structs
from .structs import QUERY_CHUNK

LOGIT_ROWS = 256  # with fewer, the output layer's products are bound by reading and writing its weights
NO_BIAS = np.empty(0, np.float32)


def allocate_zeros(*shape: int) -> np.ndarray:
    array = allocate_aligned(shape)
    array.fill(0)
    return array


def allocate_gradients(weights: list[Tensor]) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """One flat array, and a view of it for the id of each weight. Every view starts on a cache line."""
    offsets = [0, *accumulate(round_up(weight.numel()) for weight in weights)]
    flat = allocate_zeros(offsets[-1])
    starts = zip(weights, offsets, strict=False)
    return flat, {id(weight): flat[start : start + weight.numel()].reshape(weight.shape) for weight, start in starts}


def get_array(weight: Tensor | None) -> np.ndarray:
    return NO_BIAS if weight is None else weight.detach().numpy()


def allocate_packed_weight(linear: nn.Linear) -> structs.PackedWeight:
    output_count, input_count = linear.weight.shape
    return structs.PackedWeight(
        get_array(linear.weight),
        get_array(linear.bias),
        forward_blocks=allocate_zeros(round_up(output_count, BLOCK) // BLOCK, input_count, BLOCK),
        backward_blocks=allocate_zeros(input_count // BLOCK, output_count, BLOCK),
        padded_bias=allocate_zeros(round_up(output_count, BLOCK)),
    )


class WorkerBuilder:
    """For micro-batches of up to `row_count` tokens on a side, in sequences of up to `max_length`."""

    def __init__(
        self, model: Any, packed_weights: dict[nn.Linear, structs.PackedWeight], row_count: int, max_length: int
    ) -> None:
        self.model, self.config, self.packed_weights = model, model.config, packed_weights
        self.row_count, self.max_length = row_count, round_up(max_length, BLOCK)
        self.gradient, self.gradients = allocate_gradients(list(model.parameters()))
        self.dropout_sites = count()

    def build_worker(self) -> structs.Worker:
        stacks = self.build_stack(self.model.model.encoder), self.build_stack(self.model.model.decoder)
        return structs.Worker(*stacks, self.build_linear(self.model.lm_head), self.build_workspace(), self.gradient)

    def allocate_rows(self, width: int, row_count: int | None = None) -> np.ndarray:
        """The extra block also keeps rows from being a power of two apart, and evicting each other from the cache."""
        return allocate_zeros(row_count or self.row_count, round_up(width, BLOCK) + BLOCK)

    def build_dropout(self, dropout: nn.Dropout) -> structs.Dropout:
        return structs.Dropout(int(dropout.p * 2**32), 1 / (1 - dropout.p), next(self.dropout_sites))

    def build_linear(self, linear: nn.Linear) -> structs.Linear:
        gradients = self.gradients[id(linear.weight)], self.gradients.get(id(linear.bias), NO_BIAS)
        return structs.Linear(self.packed_weights[linear], *gradients)

    def build_norm(self, norm: nn.LayerNorm, dropout: nn.Dropout) -> structs.ResidualNorm:
        return structs.ResidualNorm(
            self.build_dropout(dropout),
            get_array(norm.weight),
            get_array(norm.bias),
            norm.eps,
            self.gradients[id(norm.weight)],
            self.gradients[id(norm.bias)],
            normalized=self.allocate_rows(self.config.d_model),
            inverse_stds=allocate_zeros(self.row_count),
            output=self.allocate_rows(self.config.d_model),
        )

    def build_attention(self, layer: Any, name: str, x: np.ndarray, is_causal: bool) -> structs.Attention:
        module, config = getattr(layer, name), self.config
        key_width, value_width = config.num_heads * config.d_k, config.num_heads * config.d_v
        return structs.Attention(
            x,
            q_proj=self.build_linear(module.q_proj),
            k_proj=self.build_linear(module.k_proj),
            v_proj=self.build_linear(module.v_proj),
            out_proj=self.build_linear(module.out_proj),
            norm=self.build_norm(getattr(layer, f"{name}_norm"), layer.dropout),
            dropout=self.build_dropout(module.attention.dropout),
            num_heads=config.num_heads,
            d_k=config.d_k,
            d_v=config.d_v,
            is_causal=is_causal,
            q=self.allocate_rows(key_width),
            k=self.allocate_rows(key_width),
            v=self.allocate_rows(value_width),
            context=self.allocate_rows(value_width),
        )

    def build_layer(self, layer: Any, x: np.ndarray) -> structs.Layer:
        is_decoder, module = hasattr(layer, "cross_attention"), layer.feed_forward
        attentions = [self.build_attention(layer, "self_attention", x, is_causal=is_decoder)]
        if is_decoder:
            attentions.append(self.build_attention(layer, "cross_attention", attentions[0].norm.output, False))
        feed_forward = structs.FeedForward(
            attentions[-1].norm.output,
            self.build_linear(module.fc1),
            self.build_linear(module.fc2),
            self.build_norm(layer.feed_forward_norm, layer.dropout),
            self.build_dropout(module.dropout),
            hidden=self.allocate_rows(self.config.d_ff),
        )
        return structs.Layer(attentions, feed_forward)

    def build_stack(self, stack: Any) -> structs.Stack:
        weight, x = stack.embed_tokens.weight, self.allocate_rows(self.config.d_model)
        scale, dropout = stack.positional_encoding.scale, self.build_dropout(stack.dropout)
        embedding = structs.Embedding(get_array(weight), self.gradients[id(weight)], scale, dropout, x)
        layers = []
        for layer in stack.layers:
            layers.append(self.build_layer(layer, x))
            x = layers[-1].feed_forward.norm.output
        return structs.Stack(embedding, layers, x, self.allocate_rows(self.config.d_model))

    def build_workspace(self) -> structs.Workspace:
        config, key_block_count = self.config, self.max_length // BLOCK
        key_width, value_width = config.num_heads * config.d_k, config.num_heads * config.d_v
        return structs.Workspace(
            sinusoids=compute_sinusoids(self.max_length, config.d_model),
            update=self.allocate_rows(config.d_model),
            inner_gradient=self.allocate_rows(max(config.d_ff, value_width)),
            q_gradient=self.allocate_rows(key_width),
            k_gradient=self.allocate_rows(key_width),
            v_gradient=self.allocate_rows(value_width),
            key_blocks=allocate_zeros(key_block_count, config.d_k, BLOCK),
            value_blocks=allocate_zeros(key_block_count, config.d_v, BLOCK),
            attention_weights=self.allocate_rows(self.max_length, QUERY_CHUNK),
            score_gradient=self.allocate_rows(self.max_length, QUERY_CHUNK),
            logits=self.allocate_rows(config.vocab_size, LOGIT_ROWS),
            logit_difference=allocate_zeros(round_up(config.vocab_size, BLOCK)),
        )
