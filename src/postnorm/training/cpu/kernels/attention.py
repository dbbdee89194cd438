"""softmax(QKᵀ / √d_k) V and its gradients, one head of one pair at a time.

The backward pass computes the weights again, so memory is linear in the length. A product writes whole blocks, which
can reach into the next head's columns: heads run in ascending order, so that head then overwrites them.
"""

from numpy import float32

from ....inference.cpu.kernels import vectors as v
from ....inference.cpu.kernels.compiler import kernel
from ....inference.cpu.kernels.exponential import compute_exp
from ....inference.cpu.structs import BLOCK, LOWEST
from ..structs import QUERY_CHUNK, Attention, Sequences, Workspace
from .lanes import get_mask, select_first_lanes
from .products import multiply, pack_transposed
from .views import Matrix, get_zero_matrix, slice_matrix, split_columns, transpose

MIN_EXPONENT = -50.0  # products of smaller probabilities would be subnormal numbers, which are slow


@kernel
def compute_weights(attention: Attention, q: Matrix, first_query: int, weights: Matrix, workspace: Workspace) -> None:
    """weights = softmax(q Kᵀ / √d_k), with zeros for the keys that a query cannot see."""
    multiply(q, workspace.key_blocks, get_zero_matrix(), weights)
    key_count, scale, zeros = weights.shape[1], float32(1) / v.sqrt(float32(attention.d_k)), v.narrow_zeros()
    for row in range(len(q)):
        visible_count = first_query + row + 1 if attention.is_causal else key_count
        maxima, sums = zeros + LOWEST, zeros
        for i in range(0, visible_count, BLOCK):
            maxima = select_first_lanes(visible_count - i, v.maximum(maxima, v.load_narrow(weights, row, i)), maxima)
        maximum = v.reduce_max(maxima)
        for i in range(0, key_count, BLOCK):
            exponents = v.maximum((v.load_narrow(weights, row, i) - maximum) * scale, MIN_EXPONENT)
            values = select_first_lanes(visible_count - i, compute_exp(exponents), zeros)
            v.store(weights, row, i, values)
            sums += values
        inverse_sum = float32(1) / v.reduce_sum(sums)
        for i in range(0, key_count, BLOCK):
            v.store(weights, row, i, v.load_narrow(weights, row, i) * inverse_sum)


@kernel
def drop_weights(attention: Attention, weights: Matrix, seed: int, head: int) -> None:
    if attention.dropout.threshold:
        for row in range(len(weights)):
            for i in range(0, weights.shape[1], BLOCK):
                mask = get_mask(attention.dropout, (seed + row) * attention.num_heads + head, i)
                v.store(weights, row, i, v.load_narrow(weights, row, i) * mask)


@kernel
def backpropagate_softmax(attention: Attention, weights: Matrix, gradient: Matrix) -> None:
    """Turn `gradient` from that of the weights into that of q Kᵀ."""
    key_count, scale, zeros = weights.shape[1], float32(1) / v.sqrt(float32(attention.d_k)), v.narrow_zeros()
    for row in range(len(weights)):
        products = zeros
        for i in range(0, key_count, BLOCK):
            product = v.load_narrow(weights, row, i) * v.load_narrow(gradient, row, i)
            products += select_first_lanes(key_count - i, product, zeros)
        mean = v.reduce_sum(products)
        for i in range(0, key_count, BLOCK):
            v.store(gradient, row, i, v.load_narrow(weights, row, i) * (v.load_narrow(gradient, row, i) - mean) * scale)


@kernel
def attend_in_head(
    attention: Attention,
    queries: Sequences,
    keys: Sequences,
    pair: int,
    head: int,
    is_backward: bool,
    workspace: Workspace,
) -> None:
    """Write the head's context or, from the context's gradient, the gradients of its queries, keys and values."""
    d_k, d_v, zeros = attention.d_k, attention.d_v, get_zero_matrix()
    first_row, first_key = queries.offsets[pair], keys.offsets[pair]
    query_count, key_count = queries.offsets[pair + 1] - first_row, keys.offsets[pair + 1] - first_key
    k = slice_matrix(attention.k, first_key, key_count, head * d_k, d_k)
    values = slice_matrix(attention.v, first_key, key_count, head * d_v, d_v)
    dk = slice_matrix(workspace.k_gradient, first_key, key_count, head * d_k, d_k)
    dv = slice_matrix(workspace.v_gradient, first_key, key_count, head * d_v, d_v)
    pack_transposed(k, workspace.key_blocks)
    if is_backward:
        pack_transposed(values, workspace.value_blocks)

    for end in range(query_count, 0, -QUERY_CHUNK):  # the last queries see every key, so they initialise dk and dv
        start = max(end - QUERY_CHUNK, 0)
        row, row_count, visible_count = first_row + start, end - start, end if attention.is_causal else key_count
        q = slice_matrix(attention.q, row, row_count, head * d_k, d_k)
        weights = slice_matrix(workspace.attention_weights, 0, row_count, 0, visible_count)
        compute_weights(attention, q, start, weights, workspace)
        if not is_backward:
            drop_weights(attention, weights, queries.seed + row, head)
            context = slice_matrix(attention.context, row, row_count, head * d_v, d_v)
            multiply(weights, split_columns(values), zeros, context)
            continue
        d_context = slice_matrix(workspace.inner_gradient, row, row_count, head * d_v, d_v)
        d_scores = slice_matrix(workspace.score_gradient, 0, row_count, 0, visible_count)
        multiply(d_context, workspace.value_blocks, zeros, d_scores)
        drop_weights(attention, d_scores, queries.seed + row, head)
        backpropagate_softmax(attention, weights, d_scores)
        drop_weights(attention, weights, queries.seed + row, head)
        multiply(d_scores, split_columns(k), zeros, slice_matrix(workspace.q_gradient, row, row_count, head * d_k, d_k))
        multiply(transpose(d_scores), split_columns(q), zeros if end == query_count else dk, dk)
        multiply(transpose(weights), split_columns(d_context), zeros if end == query_count else dv, dv)


@kernel
def attend(attention: Attention, queries: Sequences, keys: Sequences, is_backward: bool, workspace: Workspace) -> None:
    for pair in range(len(queries.offsets) - 1):
        for head in range(attention.num_heads):
            attend_in_head(attention, queries, keys, pair, head, is_backward, workspace)
