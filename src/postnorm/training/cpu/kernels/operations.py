"""The operations between the products, each with its gradient. Each makes one pass over its rows."""

from numpy import float32

from ....inference.cpu.kernels import vectors as v
from ....inference.cpu.kernels.compiler import kernel
from ....inference.cpu.structs import BLOCK, FloatMatrix
from ..structs import Embedding, FeedForward, ResidualNorm, Sequences
from .lanes import get_mask, keep_where_positive


@kernel
def embed_tokens(embedding: Embedding, sequences: Sequences, sinusoids: FloatMatrix) -> None:
    offsets = sequences.offsets
    for sequence in range(len(offsets) - 1):
        for row in range(offsets[sequence], offsets[sequence + 1]):
            token, position = sequences.tokens[row], row - offsets[sequence]
            for i in range(0, embedding.weight.shape[1], BLOCK):
                x = v.load_narrow(embedding.weight, token, i) * embedding.scale + v.load_narrow(sinusoids, position, i)
                v.store(embedding.output, row, i, x * get_mask(embedding.dropout, sequences.seed + row, i))


@kernel
def backpropagate_embedding(embedding: Embedding, sequences: Sequences, gradient: FloatMatrix) -> None:
    for row in range(len(sequences.tokens)):
        token = sequences.tokens[row]
        for i in range(0, embedding.weight.shape[1], BLOCK):
            dx = v.load_narrow(gradient, row, i) * get_mask(embedding.dropout, sequences.seed + row, i)
            total = v.load_narrow(embedding.weight_gradient, token, i) + dx * embedding.scale
            v.store(embedding.weight_gradient, token, i, total)


@kernel
def add_and_normalize(norm: ResidualNorm, x: FloatMatrix, update: FloatMatrix, sequences: Sequences) -> None:
    """norm.output = norm(x + dropout(update))"""
    width, normalized = len(norm.weight), norm.normalized
    for row in range(len(sequences.tokens)):
        sums = squares = v.narrow_zeros()
        for i in range(0, width, BLOCK):
            mask = get_mask(norm.dropout, sequences.seed + row, i)
            values = v.load_narrow(x, row, i) + v.load_narrow(update, row, i) * mask
            v.store(normalized, row, i, values)
            sums += values
        mean = v.reduce_sum(sums) / float32(width)
        for i in range(0, width, BLOCK):
            centered = v.load_narrow(normalized, row, i) - mean
            squares += centered * centered
        norm.inverse_stds[row] = inverse_std = float32(1) / v.sqrt(v.reduce_sum(squares) / float32(width) + norm.eps)
        for i in range(0, width, BLOCK):
            values = (v.load_narrow(normalized, row, i) - mean) * inverse_std
            v.store(normalized, row, i, values)
            v.store(norm.output, row, i, values * v.load_narrow(norm.weight, i) + v.load_narrow(norm.bias, i))


@kernel
def backpropagate_norm(norm: ResidualNorm, gradient: FloatMatrix, update: FloatMatrix, sequences: Sequences) -> None:
    """Turn `gradient` from that of the output into that of x, and write the update's gradient into `update`."""
    width = len(norm.weight)
    for row in range(len(sequences.tokens)):
        sums = products = v.narrow_zeros()
        for i in range(0, width, BLOCK):
            dy, normalized = v.load_narrow(gradient, row, i), v.load_narrow(norm.normalized, row, i)
            v.store(norm.weight_gradient, i, v.load_narrow(norm.weight_gradient, i) + dy * normalized)
            v.store(norm.bias_gradient, i, v.load_narrow(norm.bias_gradient, i) + dy)
            scaled = dy * v.load_narrow(norm.weight, i)
            sums, products = sums + scaled, products + scaled * normalized
        mean, projection = v.reduce_sum(sums) / float32(width), v.reduce_sum(products) / float32(width)
        inverse_std = norm.inverse_stds[row]
        for i in range(0, width, BLOCK):
            scaled = v.load_narrow(gradient, row, i) * v.load_narrow(norm.weight, i)
            dx = (scaled - mean - v.load_narrow(norm.normalized, row, i) * projection) * inverse_std
            v.store(gradient, row, i, dx)
            v.store(update, row, i, dx * get_mask(norm.dropout, sequences.seed + row, i))


@kernel
def apply_relu(feed_forward: FeedForward, sequences: Sequences) -> None:
    """hidden = dropout(max(hidden, 0))"""
    hidden = feed_forward.hidden
    for row in range(len(sequences.tokens)):
        for i in range(0, len(feed_forward.fc1.bias_gradient), BLOCK):
            mask = get_mask(feed_forward.dropout, sequences.seed + row, i)
            v.store(hidden, row, i, v.maximum(v.load_narrow(hidden, row, i), 0.0) * mask)


@kernel
def backpropagate_relu(feed_forward: FeedForward, gradient: FloatMatrix, row_count: int) -> None:
    """A unit that was dropped is 0, like one that was negative, so the mask is not needed."""
    for row in range(row_count):
        for i in range(0, len(feed_forward.fc1.bias_gradient), BLOCK):
            dy = v.load_narrow(gradient, row, i) * feed_forward.dropout.scale
            v.store(gradient, row, i, keep_where_positive(dy, v.load_narrow(feed_forward.hidden, row, i)))
