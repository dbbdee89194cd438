"""The operations of the model other than products. Each works on one row, or on each row independently."""

from numpy import float32

from ..structs import (
    BLOCK,
    GELU,
    LOWEST,
    PANEL,
    RELU,
    SILU,
    Embedding,
    FloatMatrix,
    FloatVector,
    HeadLayout,
    KeyValueRows,
    LayerNorm,
    Workspace,
)
from . import vectors as v
from .compiler import inline_kernel, kernel
from .exponential import compute_exp

PREFETCH_DISTANCE = 4  # keys


@kernel
def embed_token(embedding: Embedding, token: int, position: int, row: int, workspace: Workspace) -> None:
    if not 0 <= token < len(embedding.weight):
        raise IndexError
    for i in range(0, embedding.weight.shape[1], PANEL):
        scaled = v.load(embedding.weight, token, i) * embedding.scale
        v.store(workspace.x, row, i, scaled + v.load(workspace.sinusoids, position, i))


@kernel
def add_and_normalize(norm: LayerNorm, x: FloatMatrix, update: FloatMatrix) -> None:
    """x = norm(x + update)"""
    width, feature_count = len(norm.weight), float32(norm.feature_count)
    for row in range(len(x)):
        sums = squares = v.zeros()
        for i in range(0, width, PANEL):
            values = v.load(x, row, i) + v.load(update, row, i)
            v.store(x, row, i, values)
            sums = sums + values
        mean = v.reduce_sum(sums) / feature_count
        for i in range(0, width, PANEL):
            centered = (v.load(x, row, i) - mean) * v.load(norm.mask, i)
            squares = squares + centered * centered
        inverse_std = float32(1) / v.sqrt(v.reduce_sum(squares) / feature_count + norm.eps)
        for i in range(0, width, PANEL):
            normalized = (v.load(x, row, i) - mean) * inverse_std
            v.store(x, row, i, normalized * v.load(norm.weight, i) + v.load(norm.bias, i))


@kernel
def apply_activation(activation: int, x: FloatMatrix, width: int) -> None:
    for row in range(len(x)):
        if activation == RELU:
            for i in range(0, width, PANEL):
                v.store(x, row, i, v.maximum(v.load(x, row, i), 0.0))
            continue
        for i in range(0, width, BLOCK):
            values = v.load_narrow(x, row, i)
            if activation == GELU:  # max(x, 0) - |x| Φ(-|x|), with formula 7.1.26 of Abramowitz and Stegun for Φ
                magnitude = v.maximum(values, values * -1.0)
                t = (v.narrow_zeros() + 1.0) / (magnitude * 0.2316418882 + 1.0)
                series = (
                    (((t * 0.5307027145 - 0.7265760135) * t + 0.7107068705) * t - 0.142248368) * t + 0.127414796
                ) * t
                values = v.maximum(values, 0.0) - magnitude * series * compute_exp(values * values * -0.5)
            else:  # x sigmoid(gate), since (1 + tanh(u)) / 2 = sigmoid(2u)
                gate = values if activation == SILU else values * (values * values * 0.0713548163 + 1.5957691216)
                values = values / (compute_exp(v.minimum(gate * -1.0, 60.0)) + 1.0)
            v.store(x, row, i, values)


@kernel
def write_key_value(projected: FloatVector, first_column: int, cache: KeyValueRows, index: int) -> None:
    for i in range(0, cache.shape[1], PANEL):
        v.store(cache, index, i, v.load(projected, first_column + i))


@inline_kernel
def sum_by_head(x: v.Narrow, heads_per_group: int) -> v.Narrow:
    """Give each lane the sum of the lanes that belong to its head."""
    if heads_per_group <= 8:
        x = x + v.swap_8(x)
    if heads_per_group <= 4:
        x = x + v.swap_4(x)
    if heads_per_group <= 2:
        x = x + v.swap_2(x)
    if heads_per_group <= 1:
        x = x + v.swap_1(x)
    return x


@kernel
def attend(heads: HeadLayout, row: int, cache: KeyValueRows, key_count: int, workspace: Workspace) -> None:
    """context[row] = softmax(q Kᵀ) V in all heads. q starts projected[row]; K and V are cache[key_indices[:key_count]].

    Adjacent lanes belong to different heads, so each head's softmax runs down its own lanes.
    """
    queries, scores, key_indices = workspace.projected, workspace.attention_scores, workspace.key_indices
    value_offset = heads.group_count * heads.key_width
    for group in range(heads.group_count):
        max_scores, exp_sums = v.narrow_zeros() + LOWEST, v.narrow_zeros()
        for key in range(key_count):
            index, products = key_indices[key], v.zeros()
            upcoming_index = key_indices[min(key + PREFETCH_DISTANCE, key_count - 1)]
            for i in range(0, cache.shape[1], PANEL):
                v.prefetch(cache, upcoming_index, i)
            for i in range(group * heads.key_width, (group + 1) * heads.key_width, PANEL):
                products = products + v.load(queries, row, i) * v.load(cache, index, i)
            score = sum_by_head(v.sum_to_narrow(products), heads.heads_per_group)
            v.store(scores, key, 0, score)
            max_scores = v.maximum(max_scores, score)
        for key in range(key_count):
            weight = compute_exp(v.load_narrow(scores, key, 0) - max_scores)
            v.store(scores, key, 0, weight)
            exp_sums = exp_sums + weight
        inverse_sums = (v.narrow_zeros() + 1.0) / exp_sums
        for i in range(group * heads.value_width, (group + 1) * heads.value_width, PANEL):
            context = v.zeros()
            for key in range(key_count):
                context = context + v.load(cache, key_indices[key], value_offset + i) * v.load_narrow(scores, key, 0)
            v.store(workspace.context, row, i, context * inverse_sums)
