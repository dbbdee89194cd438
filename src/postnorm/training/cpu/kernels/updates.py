"""A step of AdamW, or of SOAP, whose reference implementation is trainer/soap.py."""

from numpy import float32

from ....inference.cpu.kernels import vectors as v
from ....inference.cpu.kernels.atomics import add_to_counter
from ....inference.cpu.kernels.compiler import inline_kernel, kernel
from ....inference.cpu.structs import BLOCK, FloatMatrix
from ..structs import UpdateJob, WeightUpdate
from .lanes import compute_sqrt, keep_where_positive
from .products import multiply, pack_transposed
from .views import Matrix, get_zero_matrix, reshape_to_blocks, reshape_to_matrix, split_columns, transpose

MIN_MAGNITUDE = 1e-30  # a moment that decays below this becomes 0, and not a subnormal number, which is slow


@inline_kernel
def compute_adam_step(job: UpdateJob, update: WeightUpdate, row: int, column: int, gradient: v.Narrow) -> v.Narrow:
    mean = v.load_narrow(update.mean, row, column) * job.beta1 + gradient * (float32(1) - job.beta1)
    square = v.load_narrow(update.square, row, column) * job.beta2 + gradient * gradient * (float32(1) - job.beta2)
    v.store(update.mean, row, column, keep_where_positive(mean, v.maximum(mean, mean * -1.0) - MIN_MAGNITUDE))
    v.store(update.square, row, column, keep_where_positive(square, square - MIN_MAGNITUDE))
    return mean * -job.step_size / (compute_sqrt(square * job.inverse_correction) + job.eps)


@kernel
def scale_matrix(source: Matrix, factor: float, target: Matrix) -> None:
    for row in range(len(source)):
        for i in range(0, source.shape[1], BLOCK):
            v.store(target, row, i, v.load_narrow(source, row, i) * factor)


@kernel
def apply_adamw(job: UpdateJob, update: WeightUpdate) -> None:
    for row in range(len(update.weight)):
        for i in range(0, update.weight.shape[1], BLOCK):
            step = compute_adam_step(job, update, row, i, v.load_narrow(update.gradient, row, i))
            v.store(update.weight, row, i, v.load_narrow(update.weight, row, i) * job.weight_scale + step)


@kernel
def apply_soap(job: UpdateJob, update: WeightUpdate, scratch: FloatMatrix) -> None:
    """For a matrix whose columns are projected. Its rows are too, unless there are too many."""
    (row_count, column_count), zeros = update.weight.shape, get_zero_matrix()
    half_projected = reshape_to_matrix(scratch[0], row_count, column_count)
    projected = reshape_to_matrix(scratch[1], row_count, column_count) if len(update.row_basis) else half_projected
    multiply(update.gradient, split_columns(update.column_basis), zeros, half_projected)
    if len(update.row_basis):
        multiply(transpose(update.row_basis), split_columns(half_projected), zeros, projected)
    for row in range(row_count):
        for i in range(0, column_count, BLOCK):
            v.store(projected, row, i, compute_adam_step(job, update, row, i, v.load_narrow(projected, row, i)))
    if len(update.row_basis):
        multiply(update.row_basis, split_columns(projected), zeros, half_projected)
    inverse_basis = reshape_to_blocks(scratch[2], column_count, column_count)
    pack_transposed(update.column_basis, inverse_basis)
    scale_matrix(update.weight, job.weight_scale, update.weight)
    multiply(half_projected, inverse_basis, update.weight, update.weight)


@kernel
def update_covariances(update: WeightUpdate, decay: float, scratch: FloatMatrix) -> None:
    gradient, (row_count, column_count) = update.gradient, update.gradient.shape
    scaled = reshape_to_matrix(scratch[0], row_count, column_count)
    scale_matrix(gradient, float32(1) - decay, scaled)
    scale_matrix(update.column_covariance, decay, update.column_covariance)
    multiply(transpose(gradient), split_columns(scaled), update.column_covariance, update.column_covariance)
    if len(update.row_covariance):
        transposed = reshape_to_blocks(scratch[2], column_count, row_count)
        pack_transposed(scaled, transposed)
        scale_matrix(update.row_covariance, decay, update.row_covariance)
        multiply(gradient, transposed, update.row_covariance, update.row_covariance)


@kernel
def update_weights(job: UpdateJob) -> None:
    for _ in range(len(job.tasks)):
        task = add_to_counter(job.counters, 0, 1)
        if task >= len(job.tasks):
            break
        updates, scratch = job.tasks[task].updates, job.tasks[task].scratch
        for index in range(len(updates)):
            if len(updates[index].column_basis) == 0:
                apply_adamw(job, updates[index])
                continue
            apply_soap(job, updates[index], scratch)
            if job.covariance_decay < 1:
                update_covariances(updates[index], job.covariance_decay, scratch)
