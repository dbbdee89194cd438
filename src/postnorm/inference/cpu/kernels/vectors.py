"""SIMD vectors for Numba, whose loops are not reliably vectorized, and never into byte multiplications.

LLVM maps a vector of any width to the target's registers. Only the integer products are specific to x86.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from ..structs import BLOCK, PANEL
from .compiler import TARGET, call_function, define_builtin, get_element_pointer

F32, I8, I16, I32, I64 = ir.FloatType(), *(ir.IntType(bits) for bits in (8, 16, 32, 64))
ELEMENT_TYPES = {types.float32: F32, types.int32: I32, types.uint16: ir.HalfType()}
ROUNDING_OFFSET = 1.5 * 2**23  # adding this to a float32 leaves the nearest integer in its lowest bits


class Vector(types.Type):
    def __init__(self, lanes: int, element: ir.Type = F32) -> None:
        self.lanes, self.llvm = lanes, ir.VectorType(element, lanes)
        super().__init__(f"{lanes} x {element}")


@register_model(Vector)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


Narrow: Any = Vector(BLOCK)
Wide: Any = Vector(PANEL)
NarrowIntegers: Any = Vector(BLOCK, I32)


def shuffle_lanes(builder: Any, value: Any, lanes: Any, other: Any = None) -> Any:
    return builder.shuffle_vector(value, other or value, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def repeat_lanes(builder: Any, value: Any, lanes: int) -> Any:
    """A scalar, or a narrower vector, repeated to fill `lanes`."""
    if not isinstance(value.type, ir.VectorType):
        value = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, I32(0))
    if value.type.count == lanes:
        return value
    return shuffle_lanes(builder, value, [lane % value.type.count for lane in range(lanes)])


def emit_rounding(builder: Any, value: Any, element: ir.Type) -> Any:
    lanes = value.type.count
    shifted = builder.fadd(value, repeat_lanes(builder, F32(ROUNDING_OFFSET), lanes))
    return builder.trunc(builder.bitcast(shifted, ir.VectorType(I32, lanes)), ir.VectorType(element, lanes))


def define_load(lanes: int) -> Any:
    """`load(array, *indices)` reads `lanes` elements that start at array[indices]. float16 becomes float32."""

    @define_builtin(lambda array, *_: Vector(lanes, I32 if array.dtype == types.int32 else F32))
    def load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stored = ir.VectorType(ELEMENT_TYPES[signature.args[0].dtype], lanes)
        pointer = get_element_pointer(context, builder, signature.args[0], values[0], values[1:], stored)
        loaded = builder.load(pointer, align=2)
        return loaded if stored == signature.return_type.llvm else builder.fpext(loaded, signature.return_type.llvm)

    return load


load, load_narrow = define_load(PANEL), define_load(BLOCK)


@define_builtin(lambda *_: types.none)
def store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`store(array, *indices, vector)`. An int32 array gets the values rounded to bytes, four to an element."""
    (array, *indices, value), dtype = values, signature.args[0].dtype
    lanes = value.type.count
    if dtype == types.int32:
        value = emit_rounding(builder, value, I8)
    elif dtype == types.uint16:
        value = builder.fptrunc(value, ir.VectorType(ir.HalfType(), lanes))
    builder.store(value, get_element_pointer(context, builder, signature.args[0], array, indices, value.type), align=2)
    return context.get_dummy_value()


@define_builtin(lambda array, *_: array.dtype)
def load_scalar(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """array[indices], without Numba's handling of negative indices."""
    element = context.get_data_type(signature.return_type)
    return builder.load(get_element_pointer(context, builder, signature.args[0], values[0], values[1:], element))


@define_builtin(lambda *_: types.none)
def prefetch(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Start to move the PANEL elements at array[indices] into the level 2 cache. They may be out of bounds."""
    pointer = get_element_pointer(context, builder, signature.args[0], values[0], values[1:], I8)
    for offset in range(0, PANEL * signature.args[0].dtype.bitwidth // 8, 64):
        call_function(
            builder, "llvm.prefetch.p0", ir.VoidType(), builder.gep(pointer, [I64(offset)]), I32(0), I32(2), I32(1)
        )
    return context.get_dummy_value()


@define_builtin(lambda *_: types.none)
def store_int16(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`store_int16(array, *indices, vector)`: the values rounded to int16, two to an element."""
    array, *indices, value = values
    value = emit_rounding(builder, value, I16)
    builder.store(value, get_element_pointer(context, builder, signature.args[0], array, indices, value.type), align=2)
    return context.get_dummy_value()


def define_local_array(vector: Vector, length: int) -> Any:
    """A function that returns an array of vectors. It lives in registers if its loops have constant bounds."""

    @define_builtin(lambda: types.CPointer(vector))
    def allocate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(
            cgutils.alloca_once(builder, ir.ArrayType(vector.llvm, length)), vector.llvm.as_pointer()
        )

    return allocate


def define_zeros(vector: Vector) -> Any:
    return define_builtin(lambda: vector)(lambda *_: ir.Constant(vector.llvm, None))


def define_binary(emit: Callable[..., Any], function: Any = None) -> Any:
    """A lane-wise function of a vector and a vector or a number. The narrower operand is repeated."""

    def get_result_type(*operands: Any) -> Any:
        is_match = len(operands) == 2 and isinstance(operands[0], Vector)
        return max(operands, key=lambda operand: getattr(operand, "lanes", 0)) if is_match else None

    @define_builtin(get_result_type, function, Vector, types.Any)
    def apply(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left, right = values
        if not isinstance(signature.args[1], Vector):
            right = context.cast(builder, right, signature.args[1], types.float32)
        return emit(builder, *(repeat_lanes(builder, value, signature.return_type.lanes) for value in (left, right)))

    return apply


def define_unary(emit: Callable[[Any, Any], Any], result_type: Any = None) -> Any:
    """A function of one vector. By default its result is a float vector of the same width."""
    define = define_builtin(lambda vector: result_type or Vector(vector.lanes))
    return define(lambda context, builder, signature, values: emit(builder, values[0]))


def emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def emit_minimum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def emit_sum(builder: Any, a: Any, b: Any) -> Any:
    return builder.fadd(a, b, flags=["contract"])


def emit_scaling(builder: Any, value: Any, exponent: Any) -> Any:
    """value * 2 ** n, where `exponent` is n + ROUNDING_OFFSET."""
    integers = ir.VectorType(I32, value.type.count)
    shifted = builder.shl(builder.bitcast(exponent, integers), repeat_lanes(builder, I32(23), integers.count))
    return builder.bitcast(builder.add(builder.bitcast(value, integers), shifted), value.type)


def define_reduction(combine: Callable[..., Any], lanes: int = 1) -> Any:
    """A function that combines a vector's two halves until `lanes` are left."""

    def emit(builder: Any, value: Any) -> Any:
        while (half := value.type.count // 2) >= lanes:
            halves = (shuffle_lanes(builder, value, range(start, start + half)) for start in (0, half))
            value = combine(builder, *halves)
        return builder.extract_element(value, I32(0)) if lanes == 1 else value

    return define_unary(emit, types.float32 if lanes == 1 else Vector(lanes))


def define_swap(distance: int) -> Any:
    return define_unary(lambda builder, x: shuffle_lanes(builder, x, [i ^ distance for i in range(x.type.count)]))


define_binary(emit_sum, operator.add)
define_binary(emit_sum, operator.iadd)
define_binary(lambda builder, a, b: builder.fsub(a, b, flags=["contract"]), operator.sub)
define_binary(lambda builder, a, b: builder.fmul(a, b, flags=["contract"]), operator.mul)
define_binary(lambda builder, a, b: builder.fdiv(a, b), operator.truediv)
maximum, minimum, scale_by_power_of_two = map(define_binary, (emit_maximum, emit_minimum, emit_scaling))
reduce_max, reduce_min, reduce_sum = map(define_reduction, (emit_maximum, emit_minimum, emit_sum))
sum_to_narrow = define_reduction(emit_sum, BLOCK)
swap_8, swap_4, swap_2, swap_1 = map(define_swap, (8, 4, 2, 1))
zeros, narrow_zeros = define_zeros(Wide), define_zeros(Narrow)
convert_to_float = define_unary(lambda builder, x: builder.sitofp(builder.bitcast(x, NarrowIntegers.llvm), Narrow.llvm))


@define_builtin(lambda *_: types.int64)
def get_greater_lanes(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """A bit mask of the lanes of a wide vector that are greater than a float32."""
    return builder.bitcast(builder.fcmp_ordered(">", values[0], repeat_lanes(builder, values[1], PANEL)), I64)


def define_integer_product(emit: Callable[..., Any]) -> Any:
    """A function of `(sums, inputs, weights, ...)`. `emit` gets one register of int32 lanes from each argument."""

    @define_builtin(lambda sums, *_: sums)
    def apply(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = 16 if TARGET.has_feature("avx512bw") else 8
        words = [builder.bitcast(repeat_lanes(builder, value, BLOCK), NarrowIntegers.llvm) for value in values]
        results = [
            emit(builder, *(shuffle_lanes(builder, value, range(start, start + lanes)) for value in words))
            for start in range(0, BLOCK, lanes)
        ]
        return builder.bitcast(shuffle_lanes(builder, results[0], range(BLOCK), results[-1]), values[0].type)

    return apply


def emit_int16_products(builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    """Add to each lane the products of its two int16 weights with the two int16 inputs."""
    name = "avx2.pmadd.wd" if sums.type.count == 8 else "avx512.pmaddw.d.512"
    operands = (builder.bitcast(value, ir.VectorType(I16, 2 * sums.type.count)) for value in (inputs, weights))
    return builder.add(sums, call_function(builder, f"llvm.x86.{name}", sums.type, *operands))


def emit_byte_products(builder: Any, sums: Any, *operands: Any) -> Any:
    """`operands` is inputs and weights, twice. Add to each lane the products of its eight signed weight bytes with the
    eight unsigned input bytes. weights.quantize_rows keeps this exact without VNNI.
    """
    lanes, factors = sums.type.count, (operands[:2], operands[2:])
    if TARGET.has_feature("avx512vnni") or (lanes == 8 and TARGET.has_feature("avxvnni")):
        for pair in factors:
            sums = call_function(builder, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", sums.type, sums, *pair)
        return sums
    name = "llvm.x86.avx2.pmadd.ub.sw" if lanes == 8 else "llvm.x86.avx512.pmaddubs.w.512"
    halves, bytes_ = ir.VectorType(I16, 2 * lanes), ir.VectorType(I8, 4 * lanes)
    products = (
        call_function(builder, name, halves, *(builder.bitcast(value, bytes_) for value in pair)) for pair in factors
    )
    return emit_int16_products(builder, sums, builder.add(*products), repeat_lanes(builder, I16(1), halves.count))


add_int16_products, add_byte_products = map(define_integer_product, (emit_int16_products, emit_byte_products))


def define_scalar_function(name: str, value_type: Any, *constants: Any) -> Any:
    """An LLVM intrinsic of one scalar. Numba's own versions take longer to compile, and can need its runtime."""
    define = define_builtin(lambda _: value_type)
    return define(lambda context, builder, _, values: call_function(builder, name, values[0].type, *values, *constants))


sqrt = define_scalar_function("llvm.sqrt.f32", types.float32)
log = define_scalar_function("llvm.log.f32", types.float32)
exp = define_scalar_function("llvm.exp.f32", types.float32)
count_trailing_zeros = define_scalar_function("llvm.cttz.i64", types.int64, ir.IntType(1)(1))
