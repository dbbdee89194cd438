"""Matrix products: the only kernels in which float32 and int8 differ.

Every output is summed in the same order whatever its tile or thread, so no result depends on the rest of the batch.
"""

from numba import types
from numpy import float32

from ..structs import (
    BLOCK,
    CLAIMED,
    COMPLETED,
    HELPER_COUNT,
    INT16_MAX,
    INT16_NORM,
    PANEL,
    PUBLISHED,
    FloatMatrix,
    Linear,
    ProductInputs,
    ProductQueue,
    Workspace,
)
from . import atomics
from . import vectors as v
from .compiler import INT8, TARGET, inline_kernel, kernel

BLOCKS_PER_PANEL = PANEL // BLOCK
# A tile is the rows and blocks whose sums stay in registers. AVX2's int8 needs extra registers for its partial sums.
HAS_AVX512 = TARGET.has_feature("avx512f")
HAS_VNNI = TARGET.has_feature("avxvnni") or TARGET.has_feature("avx512vnni")
TILE_ROWS = 6 if not INT8 else 4 if HAS_AVX512 or HAS_VNNI else 3
HAS_INT16 = TARGET.supports_int8 and not INT8  # for a screened output layer
TILE_BLOCKS = 4 if HAS_AVX512 else 1
MIN_SHARED_WORDS = 2**15  # weight words times row tiles: a smaller product is not worth sharing between threads
MAX_POLLS_BEFORE_YIELD = 200_000  # on a busy machine, yielding costs a time slice, far longer than a helper's task

Sums = v.NarrowIntegers if INT8 else v.Narrow
allocate_sums, get_zero_sums = v.define_local_array(Sums, TILE_ROWS * BLOCKS_PER_PANEL), v.define_zeros(Sums)


@kernel
def quantize_to_int16(x: FloatMatrix, width: int, workspace: Workspace) -> None:
    """Equal to weights.quantize_rows_to_int16."""
    for row in range(len(x)):
        squares = magnitudes = v.narrow_zeros()
        for i in range(0, width, BLOCK):
            values = v.load_narrow(x, row, i)
            squares, magnitudes = squares + values * values, v.maximum(magnitudes, v.maximum(values, values * -1.0))
        scale = max(v.sqrt(v.reduce_sum(squares)) / float32(INT16_NORM), v.reduce_max(magnitudes) / float32(INT16_MAX))
        workspace.row_scales[row] = scale
        inverse_scale = float32(1) / max(scale, float32(1e-20))
        for i in range(0, width, BLOCK):
            v.store_int16(workspace.quantized, row, i >> 1, v.load_narrow(x, row, i) * inverse_scale)


@kernel
def quantize_inputs(x: FloatMatrix, linear: Linear, workspace: Workspace) -> None:
    """Convert x to the type of the weights. In int8, a row has 256 levels from its minimum to its maximum."""
    if not INT8:
        if HAS_INT16 and len(linear.scale):
            quantize_to_int16(x, 2 * linear.weight.shape[1], workspace)
        return
    width = 4 * linear.weight.shape[1]
    for row in range(len(x)):
        lows = highs = v.load_narrow(x, row, 0)
        for i in range(BLOCK, width, BLOCK):
            values = v.load_narrow(x, row, i)
            lows, highs = v.minimum(lows, values), v.maximum(highs, values)
        low = v.reduce_min(lows)
        scale = max(v.reduce_max(highs) - low, float32(1e-20)) / float32(255)
        workspace.row_minimums[row], workspace.row_scales[row] = low, scale
        inverse_scale = float32(1) / scale
        for i in range(0, width, PANEL):
            v.store(workspace.quantized, row, i >> 2, (v.load(x, row, i) - low) * inverse_scale)


@inline_kernel
def multiply_tiles(
    inputs: ProductInputs,
    linear: Linear,
    outputs: FloatMatrix,
    workspace: Workspace,
    panel: int,
    first_panel: int,
    first_row: int,
    tile_rows: int,
    tile_blocks: int,
    is_int16: bool,
) -> int:
    """Compute one panel of columns for as many rows as fill whole tiles, and return the first row that is left.

    The last three arguments are constants in each call, so loops are unrolled and branches removed.
    """
    weight, sums = linear.weight, allocate_sums()
    depth, end_row = weight.shape[1], len(inputs) - (len(inputs) - first_row) % tile_rows
    tile_count = (end_row - first_row) // tile_rows
    part_size = (tile_blocks * depth // BLOCKS_PER_PANEL // max(tile_count, 1) + 1) * BLOCKS_PER_PANEL
    for block in range(panel * BLOCKS_PER_PANEL, (panel + 1) * BLOCKS_PER_PANEL, tile_blocks):
        for row in range(first_row, end_row, tile_rows):
            if tile_rows == TILE_ROWS and tile_count >= 4:  # fetch a part of the next blocks while these are in use
                part = (row - first_row) // tile_rows * part_size
                for k in range(part, part + part_size, BLOCKS_PER_PANEL):
                    v.prefetch(weight, block + tile_blocks, k, 0)
            for i in range(tile_rows * tile_blocks):
                sums[i] = get_zero_sums()
            for k in range(0, depth, 2 if INT8 else 1):
                for r in range(tile_rows):
                    value = v.load_scalar(inputs, row + r, k)
                    for b in range(tile_blocks):
                        i, weights = r * tile_blocks + b, v.load_narrow(weight, block + b, k, 0)
                        if INT8:
                            next_value = v.load_scalar(inputs, row + r, k + 1)
                            next_weights = v.load_narrow(weight, block + b, k + 1, 0)
                            sums[i] = v.add_byte_products(sums[i], value, weights, next_value, next_weights)
                        elif HAS_INT16 and is_int16:
                            sums[i] = v.add_int16_products(sums[i], value, weights)
                        else:
                            sums[i] = sums[i] + weights * value
            for r in range(tile_rows):
                for b in range(tile_blocks):
                    column = (block + b) * BLOCK
                    result = v.load_narrow(linear.bias, column)
                    if INT8:
                        minimum = v.load_scalar(workspace.row_minimums, row + r)
                        result = result + v.load_narrow(linear.weight_sum, column) * minimum
                    elif not is_int16:
                        result = result + sums[r * tile_blocks + b]
                    if INT8 or is_int16:
                        scales = v.load_narrow(linear.scale, column) * v.load_scalar(workspace.row_scales, row + r)
                        result = result + v.convert_to_float(sums[r * tile_blocks + b]) * scales
                    v.store(outputs, row + r, column - first_panel * PANEL, result)
    return end_row


@inline_kernel
def multiply_panel(
    inputs: ProductInputs,
    linear: Linear,
    outputs: FloatMatrix,
    workspace: Workspace,
    panel: int,
    first_panel: int,
    is_int16: bool,
) -> None:
    """The largest tiles first, then smaller ones for the remaining rows."""
    row = multiply_tiles(inputs, linear, outputs, workspace, panel, first_panel, 0, TILE_ROWS, TILE_BLOCKS, is_int16)
    if TILE_ROWS > 4:
        row = multiply_tiles(inputs, linear, outputs, workspace, panel, first_panel, row, 4, TILE_BLOCKS, is_int16)
    row = multiply_tiles(inputs, linear, outputs, workspace, panel, first_panel, row, 2, max(TILE_BLOCKS, 2), is_int16)
    multiply_tiles(inputs, linear, outputs, workspace, panel, first_panel, row, 1, BLOCKS_PER_PANEL, is_int16)


@kernel
def multiply_panels(
    inputs: ProductInputs,
    linear: Linear,
    outputs: FloatMatrix,
    workspace: Workspace,
    first_panel: int,
    start: int,
    end: int,
) -> None:
    """Panels `start` to `end` of inputs Wᵀ + b. Column 0 of `outputs` is the start of `first_panel`."""
    for panel in range(start, end):
        if HAS_INT16 and len(linear.scale):
            multiply_panel(inputs, linear, outputs, workspace, panel, first_panel, True)
        else:
            multiply_panel(inputs, linear, outputs, workspace, panel, first_panel, False)


# The arguments of multiply_panels, then the queue's count of tasks before this product, and the panels in a task.
write_product, read_product = atomics.define_mailbox(
    types.Tuple([*multiply_panels.signatures[0][:4], *[types.int64] * 4])
)


@kernel
def run_task(queue: ProductQueue) -> bool:
    """Claim and run one task, if there is one. The three counters only increase. The product is not overwritten
    until all of its tasks have completed, so it is safe to read after a claim.
    """
    task = atomics.load_counter(queue.counters, CLAIMED)
    if task >= atomics.load_counter(queue.counters, PUBLISHED):
        return False
    if atomics.increment_if_equal(queue.counters, CLAIMED, task):
        inputs, linear, outputs, workspace, first_panel, end_panel, first_task, task_panels = read_product(
            queue.product
        )
        start = first_panel + (task - first_task) * task_panels
        multiply_panels(inputs, linear, outputs, workspace, first_panel, start, min(start + task_panels, end_panel))
        atomics.add_to_counter(queue.counters, COMPLETED, 1)
    return True


@kernel
def serve_products(queue: ProductQueue) -> None:
    """The loop of a helper thread. The owner never waits for a helper that has claimed nothing."""
    while atomics.load_counter(queue.counters, HELPER_COUNT):
        if not run_task(queue):
            atomics.yield_processor()


@kernel
def multiply(
    x: FloatMatrix,
    linear: Linear,
    outputs: FloatMatrix,
    workspace: Workspace,
    first_column: int,
    end_column: int,
) -> None:
    """Write columns `first_column` to `end_column` of x Wᵀ + b at the start of `outputs`, after quantize_inputs."""
    inputs = workspace.quantized[: len(x)] if INT8 or len(linear.scale) else x
    queue, first_panel, end_panel = workspace.product_queue, first_column // PANEL, end_column // PANEL
    word_count = (end_column - first_column) * linear.weight.shape[1]
    thread_count = 1 + atomics.load_counter(queue.counters, HELPER_COUNT)
    if thread_count == 1 or word_count * (1 + len(inputs) // TILE_ROWS) < MIN_SHARED_WORDS:
        multiply_panels(inputs, linear, outputs, workspace, first_panel, first_panel, end_panel)
        return
    task_panels = max((end_panel - first_panel) // (4 * thread_count), 1)
    task_count = (end_panel - first_panel + task_panels - 1) // task_panels
    first_task = atomics.load_counter(queue.counters, PUBLISHED)
    write_product(queue.product, (inputs, linear, outputs, workspace, first_panel, end_panel, first_task, task_panels))
    atomics.add_to_counter(queue.counters, PUBLISHED, task_count)
    poll_count = 0
    while atomics.load_counter(queue.counters, COMPLETED) < first_task + task_count:
        poll_count += 1
        if not run_task(queue) and poll_count > MAX_POLLS_BEFORE_YIELD:
            atomics.yield_processor()


@kernel
def apply_linear(linear: Linear, x: FloatMatrix, outputs: FloatMatrix, workspace: Workspace) -> None:
    """outputs = x Wᵀ + b"""
    quantize_inputs(x, linear, workspace)
    multiply(x, linear, outputs, workspace, 0, len(linear.bias))
