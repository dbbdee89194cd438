"""Matrix products. One kernel serves the linear layers, their gradients and attention, through strided views."""

from ....inference.cpu.kernels import vectors as v
from ....inference.cpu.kernels.compiler import TARGET, inline_kernel, kernel
from ....inference.cpu.structs import BLOCK
from ..structs import TILE, Linear, PackedWeight
from .views import Blocks, Matrix, repeat_row, slice_matrix, split_columns, transpose, transpose_tile

# A tile is the rows and blocks whose sums stay in registers.
TILE_ROWS = 6
TILE_BLOCKS = 4 if TARGET.has_feature("avx512f") else 1
# This much of the right operand stays in the level 2 cache while the left one passes by.
CACHED_DEPTH = 128
CACHED_BLOCKS = 16

allocate_sums = v.define_local_array(v.Narrow, TILE_ROWS * TILE_BLOCKS)


@inline_kernel
def multiply_tiles(
    a: Matrix, b: Blocks, addend: Matrix, c: Matrix, row: int, start: int, end: int, first_k: int, tile_blocks: int
) -> int:
    """One tile of rows, in blocks `start` to `end`, as far as they fill whole tiles. Returns the first block left.

    `a` holds the depth from `first_k` on. `tile_blocks` is a constant in each call, so the tile's loops are unrolled.
    """
    sums, last_row, block = allocate_sums(), len(a) - 1, start
    while block + tile_blocks <= end:
        for i in range(TILE_ROWS * tile_blocks):
            sums[i] = v.narrow_zeros()
        for k in range(a.shape[1]):
            for r in range(TILE_ROWS):
                value = v.load_scalar(a, min(row + r, last_row), k)
                for j in range(tile_blocks):
                    sums[r * tile_blocks + j] += v.load_narrow(b, block + j, first_k + k, 0) * value
        for r in range(TILE_ROWS):
            if row + r <= last_row:
                for j in range(tile_blocks):
                    column = (block + j) * BLOCK
                    v.store(c, row + r, column, sums[r * tile_blocks + j] + v.load_narrow(addend, row + r, column))
        block += tile_blocks
    return block


@kernel
def multiply(a: Matrix, b: Blocks, addend: Matrix, c: Matrix) -> None:
    """c = addend + a b, for the rows of `a` and the columns of `c`. The columns are rounded up to whole blocks."""
    block_count = (c.shape[1] + BLOCK - 1) // BLOCK
    for first_k in range(0, a.shape[1], CACHED_DEPTH):
        part = slice_matrix(a, 0, len(a), first_k, min(CACHED_DEPTH, a.shape[1] - first_k))
        for start in range(0, block_count, CACHED_BLOCKS):
            end = min(start + CACHED_BLOCKS, block_count)
            for row in range(0, len(a), TILE_ROWS):
                block = multiply_tiles(part, b, addend, c, row, start, end, first_k, TILE_BLOCKS)
                if TILE_BLOCKS > 1:
                    block = multiply_tiles(part, b, addend, c, row, block, end, first_k, 2)
                    multiply_tiles(part, b, addend, c, row, block, end, first_k, 1)
        addend = c


@kernel
def pack_transposed(matrix: Matrix, blocks: Blocks) -> None:
    """Store matrixᵀ as a right operand."""
    for row in range(0, len(matrix), TILE):
        for column in range(0, matrix.shape[1], TILE):
            transpose_tile(matrix, row, column, blocks)


@kernel
def pack_weight(packed: PackedWeight, part: int, part_count: int) -> None:
    """Copy one of `part_count` ranges of a weight's rows into its packed forms."""
    weight, block_count = packed.weight, len(packed.forward_blocks)
    first_block = block_count * part // part_count
    start, end = first_block * BLOCK, min(block_count * (part + 1) // part_count * BLOCK, len(weight))
    pack_transposed(slice_matrix(weight, start, end - start, 0, weight.shape[1]), packed.forward_blocks[first_block:])
    for row in range(start, end):
        for block in range(len(packed.backward_blocks)):
            v.store(packed.backward_blocks, block, row, 0, v.load_narrow(weight, row, block * BLOCK))
    for row in range(start, min(end, len(packed.bias))):
        packed.padded_bias[row] = packed.bias[row]


@kernel
def apply_linear(linear: Linear, x: Matrix, row_count: int, y: Matrix) -> None:
    """y = x Wᵀ + b"""
    packed = linear.packed
    output_count, input_count = packed.weight.shape
    x, y = slice_matrix(x, 0, row_count, 0, input_count), slice_matrix(y, 0, row_count, 0, output_count)
    multiply(x, packed.forward_blocks, repeat_row(packed.padded_bias), y)


@kernel
def backpropagate_linear(linear: Linear, x: Matrix, row_count: int, dy: Matrix, addend: Matrix, dx: Matrix) -> None:
    """dx = addend + dy W. Adds dyᵀ x to the weight's gradient, and the rows of dy to the bias's."""
    output_count, input_count = linear.weight_gradient.shape
    dy = slice_matrix(dy, 0, row_count, 0, output_count)
    multiply(dy, linear.packed.backward_blocks, addend, slice_matrix(dx, 0, row_count, 0, input_count))
    multiply(transpose(dy), split_columns(x), linear.weight_gradient, linear.weight_gradient)
    bias_gradient = linear.bias_gradient
    for row in range(row_count):
        for i in range(0, len(bias_gradient), BLOCK):
            v.store(bias_gradient, i, v.load_narrow(bias_gradient, i) + v.load_narrow(dy, row, i))
