"""The output layer, the loss and their gradients, a chunk of tokens at a time. modeling/loss.py has the formulas."""

from numpy import float32

from ....inference.cpu.kernels import vectors as v
from ....inference.cpu.kernels.compiler import kernel
from ....inference.cpu.kernels.exponential import compute_exp
from ....inference.cpu.structs import BLOCK, LOWEST, FloatMatrix, FloatVector, IndexVector
from ..structs import Objective, Worker
from .attention import MIN_EXPONENT
from .lanes import select_first_lanes
from .products import apply_linear, backpropagate_linear
from .views import get_zero_matrix, slice_matrix


@kernel
def convert_to_probabilities(logits: FloatMatrix, row: int, vocab_size: int, label: int, smoothing: float) -> float:
    """Apply softmax to a row, and return its smoothed cross-entropy. Columns past `vocab_size` become 0."""
    zeros, label_logit = v.narrow_zeros(), logits[row, label]
    maxima, logit_sums, exp_sums = zeros + LOWEST, zeros, zeros
    for i in range(0, vocab_size, BLOCK):
        values = v.load_narrow(logits, row, i)
        maxima = select_first_lanes(vocab_size - i, v.maximum(maxima, values), maxima)
        logit_sums += select_first_lanes(vocab_size - i, values, zeros)
    maximum = v.reduce_max(maxima)
    for i in range(0, vocab_size, BLOCK):
        values = compute_exp(v.maximum(v.load_narrow(logits, row, i) - maximum, MIN_EXPONENT))
        values = select_first_lanes(vocab_size - i, values, zeros)
        v.store(logits, row, i, values)
        exp_sums += values
    exp_sum = v.reduce_sum(exp_sums)
    inverse_sum = float32(1) / exp_sum
    for i in range(0, vocab_size, BLOCK):
        v.store(logits, row, i, v.load_narrow(logits, row, i) * inverse_sum)
    mean_logit = v.reduce_sum(logit_sums) / float32(vocab_size)
    return maximum + v.log(exp_sum) - label_logit + smoothing * (label_logit - mean_logit)


@kernel
def add_symmetric_kl(
    rows: FloatMatrix, p_row: int, q_row: int, vocab_size: int, difference: FloatVector, weight: float
) -> float:
    """As the function of that name in modeling/loss.py, for two rows of probabilities."""
    p_sums = q_sums = v.narrow_zeros()
    for i in range(0, vocab_size, BLOCK):
        p_sums += v.load_narrow(rows, p_row, i) * v.load_narrow(difference, i)
        q_sums += v.load_narrow(rows, q_row, i) * v.load_narrow(difference, i)
    p_mean, q_mean = v.reduce_sum(p_sums), v.reduce_sum(q_sums)
    for i in range(0, vocab_size, BLOCK):
        p, q, d = v.load_narrow(rows, p_row, i), v.load_narrow(rows, q_row, i), v.load_narrow(difference, i)
        v.store(rows, p_row, i, p + (p * (d - p_mean) + p - q) * weight)
        v.store(rows, q_row, i, q - (q * (d - q_mean) + p - q) * weight)
    return weight * (p_mean - q_mean)


@kernel
def subtract_target(rows: FloatMatrix, row: int, vocab_size: int, label: int, objective: Objective) -> None:
    """Turn a row of probabilities into the gradient of its logits."""
    scale, uniform = objective.scale if label >= 0 else float32(0), objective.smoothing / float32(vocab_size)
    rows[row, max(label, 0)] -= float32(1) - objective.smoothing
    for i in range(0, vocab_size, BLOCK):
        gradient = (v.load_narrow(rows, row, i) - uniform) * scale
        v.store(rows, row, i, select_first_lanes(vocab_size - i, gradient, v.narrow_zeros()))


@kernel
def compute_token_loss(worker: Worker, row: int, copy_row: int, label: int, objective: Objective) -> float:
    """Turn a token's logits into their gradient. `copy_row` holds its second copy, if there is R-Drop."""
    logits, difference = worker.workspace.logits, worker.workspace.logit_difference
    vocab_size, index = len(worker.lm_head.weight_gradient), max(label, 0)
    if objective.r_drop > 0:
        for i in range(0, vocab_size, BLOCK):
            v.store(difference, i, v.load_narrow(logits, row, i) - v.load_narrow(logits, copy_row, i))
    loss = convert_to_probabilities(logits, row, vocab_size, index, objective.smoothing)
    if objective.r_drop > 0:
        loss += convert_to_probabilities(logits, copy_row, vocab_size, index, objective.smoothing)
        loss += add_symmetric_kl(logits, row, copy_row, vocab_size, difference, objective.r_drop * float32(0.5))
        subtract_target(logits, copy_row, vocab_size, label, objective)
    subtract_target(logits, row, vocab_size, label, objective)
    return loss * objective.scale if label >= 0 else 0.0


@kernel
def backpropagate_loss(worker: Worker, labels: IndexVector, objective: Objective) -> float:
    """Write the gradient of the decoder's output, and return the loss."""
    decoder, logits, copy_count = worker.decoder, worker.workspace.logits, 2 if objective.r_drop > 0 else 1
    token_count, max_chunk_size = len(labels) // copy_count, len(logits) // copy_count
    chunk_count, loss = (token_count + max_chunk_size - 1) // max_chunk_size, 0.0
    for chunk in range(chunk_count):
        start = token_count * chunk // chunk_count
        size = token_count * (chunk + 1) // chunk_count - start
        for copy in range(copy_count):
            x = slice_matrix(decoder.output, copy * token_count + start, size, 0, decoder.output.shape[1])
            apply_linear(worker.lm_head, x, size, slice_matrix(logits, copy * size, size, 0, logits.shape[1]))
        for row in range(size):
            loss += compute_token_loss(worker, row, size + row, labels[start + row], objective)
        for copy in range(copy_count):
            x = slice_matrix(decoder.output, copy * token_count + start, size, 0, decoder.output.shape[1])
            dx = slice_matrix(decoder.gradient, copy * token_count + start, size, 0, decoder.output.shape[1])
            dy = slice_matrix(logits, copy * size, size, 0, logits.shape[1])
            backpropagate_linear(worker.lm_head, x, size, dy, get_zero_matrix(), dx)
    return loss
