"""The output layer, fused with the softmax and the selection of the best tokens, so that the logits of the whole
vocabulary never exist at once.

A screened layer estimates the logits with int16 products, which take half the time of float32. Every logit that could
be selected, is requested, or has a large part of the probability is then recomputed in float32.
"""

from numpy import float32

from ..structs import (
    BLOCK,
    LOWEST,
    PANEL,
    SOFTMAX_TILE,
    Candidates,
    DecoderBatch,
    FloatMatrix,
    FloatVector,
    IndexVector,
    Linear,
    OutputLayer,
    Workspace,
)
from . import vectors as v
from .compiler import inline_kernel, kernel
from .exponential import compute_exp
from .products import apply_linear, multiply, quantize_inputs

MAX_ESTIMATED_PROBABILITY = 1 / 64


@inline_kernel
def find_maximum(values: FloatVector) -> float:
    maxima = v.load(values, 0)
    for i in range(PANEL, len(values), PANEL):
        maxima = v.maximum(maxima, v.load(values, i))
    return v.reduce_max(maxima)


@inline_kernel
def compute_logit(lm_head: OutputLayer, token: int, row: int, workspace: Workspace) -> float:
    products = v.zeros()
    for i in range(0, lm_head.exact_weight.shape[1], PANEL):
        products = products + v.load(lm_head.exact_weight, token, i) * v.load(workspace.x, row, i)
    return v.reduce_sum(products) + v.load_scalar(lm_head.linear.bias, token)


@inline_kernel
def insert_candidate(best_logits: FloatVector, best_tokens: IndexVector, logit: float, token: int) -> None:
    """Replace the last entry of a sorted list. Of equal logits, the one that was inserted first wins."""
    rank = len(best_logits) - 1
    while rank and logit > best_logits[rank - 1]:
        best_logits[rank], best_tokens[rank] = best_logits[rank - 1], best_tokens[rank - 1]
        rank -= 1
    best_logits[rank], best_tokens[rank] = logit, token


@kernel
def merge_best(
    lm_head: OutputLayer,
    logits: FloatVector,
    first_token: int,
    tile_max: float,
    row: int,
    batch: DecoderBatch,
    workspace: Workspace,
) -> None:
    """Insert one tile of a row's logits into its best tokens, and correct its softmax for each recomputed logit."""
    slot, beam, max_logit = batch.row_slots[row], batch.row_beams[row], batch.max_logits[row]
    best_logits, best_tokens = batch.best.log_probs[slot, beam], batch.best.tokens[slot, beam]
    max_error, max_estimate = float32(0), float32(-LOWEST)
    if lm_head.is_screened:
        max_error = lm_head.max_error * workspace.row_scales[row]
        if batch.needs_log_probs:
            max_estimate = max_logit + v.log(batch.exp_sums[row] * float32(MAX_ESTIMATED_PROBABILITY))
    threshold = min(best_logits[-1] - max_error, max_estimate)
    for i in range(0, len(logits) if tile_max > threshold else 0, PANEL):
        lanes = v.get_greater_lanes(v.load(logits, i), threshold)
        while lanes:
            column = i + v.count_trailing_zeros(lanes)
            lanes &= lanes - 1
            logit, token = logits[column], first_token + column
            if logit > threshold:
                if lm_head.is_screened:
                    estimate, logit = logit, compute_logit(lm_head, token, row, workspace)
                    if batch.needs_log_probs:  # to first order, since the difference is about 1e-3
                        batch.exp_sums[row] += v.exp(estimate - max_logit) * (logit - estimate)
                if logit > best_logits[-1] and batch.suppression[token] == 0:
                    insert_candidate(best_logits, best_tokens, logit, token)
                    threshold = min(best_logits[-1] - max_error, max_estimate)


@kernel
def consume_logits(
    lm_head: OutputLayer,
    logits: FloatVector,
    first_token: int,
    row: int,
    batch: DecoderBatch,
    requested: Candidates,
    workspace: Workspace,
) -> None:
    """Add one tile of a row's logits to its running softmax, its best tokens and its requested tokens."""
    slot, beam = batch.row_slots[row], batch.row_beams[row]
    if batch.renormalize_logits:
        for i in range(0, len(logits), PANEL):
            v.store(logits, i, v.load(logits, i) + v.load(batch.suppression, first_token + i))
    tile_max = find_maximum(logits)

    if batch.needs_log_probs:
        if tile_max > batch.max_logits[row]:
            batch.exp_sums[row] *= v.exp(batch.max_logits[row] - tile_max)
            batch.max_logits[row] = tile_max
        max_logit, exp_sums = batch.max_logits[row], v.narrow_zeros()
        for i in range(0, len(logits), BLOCK):
            exp_sums = exp_sums + compute_exp(v.load_narrow(logits, i) - max_logit)
        batch.exp_sums[row] += v.reduce_sum(exp_sums)

    merge_best(lm_head, logits, first_token, tile_max, row, batch, workspace)
    for i in range(requested.tokens.shape[-1]):
        token = requested.tokens[slot, beam, i]
        if first_token <= token < first_token + len(logits):
            logit = logits[token - first_token]
            if lm_head.is_screened and token < len(lm_head.exact_weight):
                logit = compute_logit(lm_head, token, row, workspace)
            requested.log_probs[slot, beam, i] = logit + batch.suppression[token]


@kernel
def normalize_logits(candidates: Candidates, row: int, batch: DecoderBatch) -> None:
    slot, beam, log_sum = batch.row_slots[row], batch.row_beams[row], v.log(batch.exp_sums[row])
    for i in range(candidates.tokens.shape[-1]):
        logit = candidates.log_probs[slot, beam, i]
        if logit > LOWEST / 2:  # an entry that was not filled stays LOWEST
            candidates.log_probs[slot, beam, i] = logit - batch.max_logits[row] - log_sum


@kernel
def select_tokens(
    lm_head: OutputLayer, x: FloatMatrix, batch: DecoderBatch, requested: Candidates, workspace: Workspace
) -> None:
    """Fill `batch.best` and `requested.log_probs`, which start at LOWEST, for the beam of each row of x."""
    best, logits, vocab_size = batch.best, batch.logits, len(lm_head.linear.bias)
    for row in range(len(x)):
        batch.max_logits[row], batch.exp_sums[row] = LOWEST, 0

    quantize_inputs(x, lm_head.linear, workspace)
    part_size = logits.shape[1] - logits.shape[1] % SOFTMAX_TILE
    first_token = 0
    while first_token < vocab_size:
        width = min(part_size, vocab_size - first_token)
        multiply(x, lm_head.linear, logits, workspace, first_token, first_token + width)
        for row in range(len(x)):
            for start in range(0, width, SOFTMAX_TILE):
                tile = logits[row][start : min(start + SOFTMAX_TILE, width)]
                consume_logits(lm_head, tile, first_token + start, row, batch, requested, workspace)
        first_token += width

    if batch.needs_log_probs:
        for row in range(len(x)):
            normalize_logits(best, row, batch)
            normalize_logits(requested, row, batch)


@kernel
def write_probabilities(lm_head: Linear, x: FloatMatrix, batch: DecoderBatch, workspace: Workspace) -> None:
    """The whole softmax of each row of x, for an ensemble. `batch.logits` is as wide as the vocabulary."""
    apply_linear(lm_head, x, batch.logits, workspace)
    for row in range(len(x)):
        logits = batch.logits[row][: len(lm_head.bias)]
        probabilities = batch.probabilities[batch.row_slots[row], batch.row_beams[row]]
        max_logit, exp_sums = find_maximum(logits), v.narrow_zeros()
        for i in range(0, len(logits), BLOCK):
            weights = compute_exp(v.load_narrow(logits, i) - max_logit)
            v.store(logits, i, weights)
            exp_sums = exp_sums + weights
        # compute_exp turns NaN into a number, so max_logit * 0 passes it on.
        inverse_sum = float32(1) / v.reduce_sum(exp_sums) + max_logit * float32(0)
        for i in range(0, len(logits), PANEL):
            v.store(probabilities, i, v.load(logits, i) * inverse_sum)
