"""Strided views of matrices. They are built-in functions, since a kernel cannot return an array."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.np.arrayobj import populate_array

from ....inference.cpu.kernels.compiler import I64, define_builtin, get_element_pointer
from ....inference.cpu.kernels.vectors import F32, shuffle_lanes
from ....inference.cpu.structs import BLOCK
from ..structs import TILE

Matrix: Any = types.Array(types.float32, 2, "A")
Blocks: Any = types.Array(types.float32, 3, "A")  # [columns / BLOCK, rows, BLOCK]
FLOAT_BYTES = 4


def build_view(context: Any, builder: Any, view_type: Any, data: Any, shape: list[Any], strides: list[Any]) -> Any:
    view = context.make_array(view_type)(context, builder)
    populate_array(view, builder.bitcast(data, view.data.type), shape, strides, I64(FLOAT_BYTES), meminfo=None)
    return view._getvalue()


def define_view(view_type: Any) -> Callable[[Any], Any]:
    """Decorate `describe(builder, shape, strides, *integers)`, which returns a byte offset, a shape and strides."""

    def decorate(describe: Any) -> Any:
        @define_builtin(lambda *_: view_type)
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            array = context.make_array(signature.args[0])(context, builder, values[0])
            shape, strides = (cgutils.unpack_tuple(builder, field) for field in (array.shape, array.strides))
            offset, shape, strides = describe(builder, shape, strides, *values[1:])
            data = builder.gep(builder.bitcast(array.data, cgutils.voidptr_t), [offset])
            return build_view(context, builder, view_type, data, shape, strides)

        return emit

    return decorate


@define_view(Matrix)
def slice_matrix(
    builder: Any, shape: Any, strides: Any, row: Any, row_count: Any, column: Any, column_count: Any
) -> Any:
    offset = builder.add(builder.mul(row, strides[0]), builder.mul(column, strides[1]))
    return offset, [row_count, column_count], strides


@define_view(Matrix)
def transpose(builder: Any, shape: Any, strides: Any) -> Any:
    return I64(0), shape[::-1], strides[::-1]


@define_view(Matrix)
def repeat_row(builder: Any, shape: Any, strides: Any) -> Any:
    """A matrix with any number of rows, each of which is the given vector."""
    return I64(0), [I64(1), shape[0]], [I64(0), strides[0]]


@define_view(Blocks)
def split_columns(builder: Any, shape: Any, strides: Any) -> Any:
    block_count = builder.udiv(builder.add(shape[1], I64(BLOCK - 1)), I64(BLOCK))
    return I64(0), [block_count, shape[0], I64(BLOCK)], [I64(BLOCK * FLOAT_BYTES), strides[0], I64(FLOAT_BYTES)]


@define_view(Matrix)
def reshape_to_matrix(builder: Any, shape: Any, strides: Any, row_count: Any, column_count: Any) -> Any:
    """The start of a vector."""
    return I64(0), [row_count, column_count], [builder.mul(column_count, strides[0]), strides[0]]


@define_view(Blocks)
def reshape_to_blocks(builder: Any, shape: Any, strides: Any, row_count: Any, column_count: Any) -> Any:
    """The start of a vector."""
    row_bytes = I64(BLOCK * FLOAT_BYTES)
    shape = [builder.udiv(column_count, I64(BLOCK)), row_count, I64(BLOCK)]
    return I64(0), shape, [builder.mul(row_count, row_bytes), row_bytes, strides[0]]


@define_builtin(lambda: Matrix)
def get_zero_matrix(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Zeros, with any number of rows and columns."""
    data = context.insert_unique_const(builder.module, "zeros", ir.Constant(ir.ArrayType(F32, BLOCK), None))
    return build_view(context, builder, Matrix, data, [I64(1), I64(1)], [I64(0), I64(0)])


@define_builtin(lambda *_: types.none)
def transpose_tile(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`(source, row, column, target)`: copy the square at source[row, column] into `target`, which holds sourceᵀ as
    blocks. Rows past the end of `source` repeat its last row.
    """
    (source, row, column, target), vector = values, ir.VectorType(F32, TILE)
    row_count = builder.extract_value(context.make_array(signature.args[0])(context, builder, source).shape, 0)
    last_row, vectors = builder.sub(row_count, I64(1)), []
    for offset in range(TILE):
        index = builder.add(row, I64(offset))
        indices = builder.select(builder.icmp_signed("<", index, last_row), index, last_row), column
        vectors.append(
            builder.load(get_element_pointer(context, builder, signature.args[0], source, indices, vector), align=4)
        )
    for distance in (1, 2, 4):  # exchange that bit between the row index and the lane index
        low = [lane - distance + TILE if lane & distance else lane for lane in range(TILE)]
        high = [lane + TILE if lane & distance else lane + distance for lane in range(TILE)]
        vectors = [
            shuffle_lanes(builder, vectors[i & ~distance], high if i & distance else low, vectors[i | distance])
            for i in range(TILE)
        ]
    for offset, value in enumerate(vectors):
        start = builder.udiv(row, I64(BLOCK)), builder.add(column, I64(offset)), builder.urem(row, I64(BLOCK))
        builder.store(value, get_element_pointer(context, builder, signature.args[3], target, start, vector), align=4)
    return context.get_dummy_value()
