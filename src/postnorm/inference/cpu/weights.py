"""Converting a state_dict of NumPy arrays to the layout that the kernels read."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ..weight_shapes import OUTPUT_WEIGHT, SOURCE_EMBEDDINGS, TARGET_EMBEDDINGS
from . import structs
from .structs import BLOCK, INT16_MAX, INT16_NORM, LOWEST, allocate_aligned, round_up
from .target import Target

ACTIVATIONS = {
    "relu": structs.RELU,
    "silu": structs.SILU,
    "swish": structs.SILU,
    "gelu": structs.GELU,
    "gelu_python": structs.GELU,
    "gelu_new": structs.GELU_TANH,
    "gelu_pytorch_tanh": structs.GELU_TANH,
}
CHUNK_WEIGHTS = 2**16  # converted at a time, so that temporary arrays stay in the processor's cache
MIN_SCREENED_VOCAB_SIZE = 2048  # below it, recomputing logits costs more than screening saves
MIN_PARALLEL_D_MODEL = 256  # smaller arrays do not keep NumPy outside the GIL for long enough


def pad_axes(array: np.ndarray, *shape: int, value: float = 0) -> np.ndarray:
    """A contiguous float32 array of `shape`, with `array` at the start of each axis. It may be `array` itself."""
    if array.shape == shape:
        return np.ascontiguousarray(array, np.float32)
    padded = np.full(shape, value, np.float32)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def quantize_rows(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """int8 weights, and each row's scale.

    AVX2 adds four products with unsigned bytes in 16 bits: columns 0, 1, 4 and 5 of every 8, and likewise the others.
    The sum cannot overflow if neither the positive nor the negative weights among the four add up to more than 128
    in magnitude. Scaling those sums to 126 leaves room for rounding.
    """

    def sum_groups(values: np.ndarray) -> np.ndarray:
        pairs = (values[:, ::2] + values[:, 1::2]).T
        return np.concatenate([pairs[0::4] + pairs[2::4], pairs[1::4] + pairs[3::4]])

    bounds = (sum_groups(np.abs(weight)) + np.abs(sum_groups(weight))).max(0) / 2
    scales = np.maximum(bounds, np.float32(1e-20)) / np.float32(126)
    return np.rint(weight / scales[:, None]).astype(np.int8), scales


def quantize_rows_to_int16(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    norms = np.sqrt(np.einsum("ij,ij->i", weight, weight))
    scales = np.maximum(norms / INT16_NORM, np.abs(weight).max(1) / INT16_MAX).clip(1e-20)
    return np.rint(weight / scales[:, None]).astype(np.int16), scales


def pack_linear(weight: np.ndarray, bias: np.ndarray, dtype: type, padding_bias: float = 0) -> structs.Linear:
    """`weight` is [outputs, inputs]. It is converted to `dtype`: np.float32, np.int16 or np.int8."""
    output_count, input_count = map(round_up, weight.shape)
    depth = input_count * np.dtype(dtype).itemsize // 4
    blocks = allocate_aligned((output_count // BLOCK, depth, BLOCK), np.int32)
    scales, sums = np.empty((2, 0 if dtype is np.float32 else output_count), np.float32)
    chunk_rows = round_up(CHUNK_WEIGHTS // input_count + 1)
    for start in range(0, output_count, chunk_rows):
        end = min(start + chunk_rows, output_count)
        rows = pad_axes(weight[start:end], end - start, input_count)
        if dtype is np.int8:
            rows, scales[start:end] = quantize_rows(rows)
            sums[start:end] = rows.sum(1, np.int32) * scales[start:end]
        elif dtype is np.int16:
            rows, scales[start:end] = quantize_rows_to_int16(rows)
        blocks[start // BLOCK : end // BLOCK] = rows.view(np.int32).reshape(-1, BLOCK, depth).transpose(0, 2, 1)
    blocks = blocks if dtype is np.int8 else blocks.view(np.float32)
    return structs.Linear(blocks, pad_axes(bias, output_count, value=padding_bias), scales, sums)


class ModelPacker:
    """Each method takes the name of a torch module, and returns its counterpart in structs.py."""

    def __init__(self, config: Any, weights: Mapping[str, np.ndarray], target: Target, allows_screening: bool) -> None:
        self.config, self.weights = config, weights
        self.allows_screening = allows_screening and target.supports_int8 and not target.int8
        self.dtype: type = np.int8 if target.int8 else np.float32
        heads_per_group = min(1 << (config.num_heads - 1).bit_length(), BLOCK)
        key_width, value_width = round_up(heads_per_group * config.d_k), round_up(heads_per_group * config.d_v)
        self.heads = structs.HeadLayout(
            -(-config.num_heads // heads_per_group), heads_per_group, key_width, value_width
        )

    def get_parameters(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(self.weights[f"{name}.weight"], np.float32), np.asarray(
            self.weights[f"{name}.bias"], np.float32
        )

    def interleave_heads(self, array: np.ndarray, axis: int) -> np.ndarray:
        """Reorder the `heads * d` features on `axis` as HeadLayout describes."""
        group_count, group_size = self.heads.group_count, self.heads.heads_per_group
        before, after = array.shape[:axis], array.shape[axis + 1 :]
        by_head = array.reshape(*before, self.config.num_heads, -1, *after)
        head_width = round_up(group_size * by_head.shape[axis + 1]) // group_size
        padded = pad_axes(by_head, *before, group_count * group_size, head_width, *after)
        by_group = padded.reshape(*before, group_count, group_size, head_width, *after)
        return by_group.swapaxes(axis + 1, axis + 2).reshape(*before, -1, *after)

    def pack_projections(self, name: str, projections: str) -> structs.Linear:
        """Several of q_proj, k_proj and v_proj, given by their initials, as one linear layer."""
        weights, biases = [], []
        for initial in projections:
            weight, bias = self.get_parameters(f"{name}.{initial}_proj")
            if initial == "q":
                weight, bias = weight * self.config.d_k**-0.5, bias * self.config.d_k**-0.5
            weights.append(self.interleave_heads(weight, 0))
            biases.append(self.interleave_heads(bias, 0))
        return pack_linear(np.concatenate(weights), np.concatenate(biases), self.dtype)

    def pack_norm(self, name: str) -> structs.LayerNorm:
        weight, bias = self.get_parameters(name)
        weight, bias, mask = (pad_axes(row, round_up(len(row))) for row in (weight, bias, np.ones_like(weight)))
        return structs.LayerNorm(weight, bias, mask, self.config.d_model, self.config.layer_norm_eps)

    def pack_attention(self, name: str, projections: str) -> structs.Attention:
        weight, bias = self.get_parameters(f"{name}.out_proj")
        out_proj = pack_linear(self.interleave_heads(weight, 1), bias, self.dtype)
        in_proj = self.pack_projections(name, projections)
        return structs.Attention(in_proj, out_proj, self.pack_norm(f"{name}_norm"), self.heads)

    def pack_feed_forward(self, name: str) -> structs.FeedForward:
        fc1, fc2 = (pack_linear(*self.get_parameters(f"{name}.{part}"), self.dtype) for part in ("fc1", "fc2"))
        activation = ACTIVATIONS[self.config.activation_function]
        return structs.FeedForward(fc1, activation, fc2, self.pack_norm(f"{name}_norm"))

    def pack_encoder_layer(self, name: str) -> structs.EncoderLayer:
        return structs.EncoderLayer(
            self.pack_attention(f"{name}.self_attention", "qkv"), self.pack_feed_forward(f"{name}.feed_forward")
        )

    def pack_decoder_layer(self, name: str) -> structs.DecoderLayer:
        return structs.DecoderLayer(
            self_attention=self.pack_attention(f"{name}.self_attention", "qkv"),
            memory_proj=self.pack_projections(f"{name}.cross_attention", "kv"),
            cross_attention=self.pack_attention(f"{name}.cross_attention", "q"),
            feed_forward=self.pack_feed_forward(f"{name}.feed_forward"),
        )

    def pack_embedding(self, name: str) -> structs.Embedding:
        weight, d_model = self.weights[name], self.config.d_model
        scale = d_model**0.5 if self.config.scale_embedding else 1.0
        return structs.Embedding(pad_axes(weight, len(weight), round_up(d_model)), scale)

    def pack_output_layer(self) -> structs.OutputLayer:
        weight, width = self.weights[OUTPUT_WEIGHT], round_up(self.config.d_model)
        bias = self.weights.get("lm_head.bias", np.zeros(len(weight), np.float32))
        if not self.allows_screening or len(weight) < MIN_SCREENED_VOCAB_SIZE:
            linear = pack_linear(weight, bias, self.dtype, LOWEST)
            return structs.OutputLayer(linear, False, np.empty((0, width), np.float32), 0.0)
        linear = pack_linear(weight, bias, np.int16, LOWEST)
        # Each factor is rounded by at most half a step, and the other's L1 norm is at most √width times its L2 norm.
        max_error = float(linear.scale.max()) * (INT16_NORM * width**0.5 + width)
        return structs.OutputLayer(linear, True, pad_axes(weight, len(weight), width), max_error)

    def pack_model(self, thread_count: int) -> structs.Model:
        config = self.config
        encoder_names = [f"model.encoder.layers.{index}" for index in range(config.encoder_layers)]
        decoder_names = [f"model.decoder.layers.{index}" for index in range(config.decoder_layers)]
        with ThreadPoolExecutor(thread_count if config.d_model >= MIN_PARALLEL_D_MODEL else 1) as pool:
            lm_head = pool.submit(self.pack_output_layer)
            return structs.Model(
                source_embedding=self.pack_embedding(SOURCE_EMBEDDINGS),
                encoder_layers=list(pool.map(self.pack_encoder_layer, encoder_names)),
                target_embedding=self.pack_embedding(TARGET_EMBEDDINGS),
                decoder_layers=list(pool.map(self.pack_decoder_layer, decoder_names)),
                lm_head=lm_head.result(),
            )
