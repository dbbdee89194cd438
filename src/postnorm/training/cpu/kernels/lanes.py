"""The vector operations that only training needs: square roots, selecting lanes, and random masks."""

from typing import Any

from llvmlite import ir

from ....inference.cpu.kernels.compiler import call_function, define_builtin, inline_kernel
from ....inference.cpu.kernels.vectors import I32, Narrow, define_unary, narrow_zeros, repeat_lanes
from ....inference.cpu.structs import BLOCK
from ..structs import Dropout

LANE_INDICES = ir.Constant(ir.VectorType(I32, BLOCK), list(range(BLOCK)))
ZEROS = ir.Constant(Narrow.llvm, None)

compute_sqrt = define_unary(lambda builder, x: call_function(builder, f"llvm.sqrt.v{BLOCK}f32", x.type, x))


def repeat_integer(builder: Any, value: Any) -> Any:
    """The low 32 bits of an int64, in every lane."""
    return repeat_lanes(builder, builder.trunc(value, I32), BLOCK)


@define_builtin(lambda *_: Narrow)
def select_first_lanes(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`(count, a, b)`: the first `count` lanes of vector a, and the others of vector b."""
    return builder.select(builder.icmp_signed("<", LANE_INDICES, repeat_integer(builder, values[0])), *values[1:])


@define_builtin(lambda *_: Narrow)
def keep_where_positive(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`(a, b)`: a where b is positive, and 0 elsewhere."""
    return builder.select(builder.fcmp_ordered(">", values[1], ZEROS), values[0], ZEROS)


@define_builtin(lambda *_: Narrow)
def keep_at_random(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`(a, counter, threshold)`: a where the hash of counter + lane is at least `threshold`, and 0 elsewhere.

    The constants are those of lowbias32 (Wellons, 2018).
    """
    bits = builder.add(repeat_integer(builder, values[1]), LANE_INDICES)
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        bits = builder.xor(bits, builder.lshr(bits, repeat_lanes(builder, I32(shift), BLOCK)))
        bits = builder.mul(bits, repeat_lanes(builder, I32(factor), BLOCK))
    return builder.select(builder.icmp_unsigned(">=", bits, repeat_integer(builder, values[2])), values[0], ZEROS)


@inline_kernel
def get_mask(dropout: Dropout, row_seed: int, column: int) -> Narrow:
    """Dropout's factors for BLOCK columns of a row. The backward pass computes them again, and stores nothing."""
    scale = narrow_zeros() + dropout.scale
    if dropout.threshold == 0:
        return scale
    key = (row_seed + (dropout.site << 40)) * 0x2545F4914F6CDD1D
    key = (key ^ (key >> 32)) * 0x2545F4914F6CDD1D
    return keep_at_random(scale, (key >> 32) + column, dropout.threshold)
