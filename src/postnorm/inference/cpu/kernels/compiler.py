"""Numba extensions: kernels typed by their annotations, built-in functions, and the classes of structs.py."""

import os
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from inspect import signature
from operator import getitem
from typing import Annotated, Any, get_args, get_origin

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import templates
from numba.extending import lower_builtin, lower_getattr_generic, models, register_model
from numba.np.arrayobj import populate_array

from ..target import get_target

TARGET = get_target(int8=os.environ.get("POSTNORM_PRECISION") == "int8")
INT8 = TARGET.int8
I64 = ir.IntType(64)
SCALAR_TYPES = {int: types.int64, bool: types.int64, float: types.float32, None: types.none}


class StructType(types.Type):
    """A pointer to the words of a structs.Struct, or of a list of them."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        super().__init__(f"Struct({annotation})")


register_model(StructType)(models.OpaqueModel)


def convert_annotation(annotation: Any) -> Any:
    if isinstance(annotation, types.Type):
        return annotation
    if get_origin(annotation) is Annotated:
        spec = annotation.__metadata__[0]
        return types.Array(numba.from_dtype((INT8 and spec.int8_dtype) or spec.dtype), spec.ndim, "C")
    return SCALAR_TYPES[annotation] if annotation in SCALAR_TYPES else StructType(annotation)


def compile_kernel(function: Any, **options: Any) -> Any:
    """Compile now, for the annotated types. Kernels cannot allocate: they run without Numba's runtime."""
    annotations = signature(function)
    parameter_types = [convert_annotation(parameter.annotation) for parameter in annotations.parameters.values()]
    function_type = convert_annotation(annotations.return_annotation)(*parameter_types)
    options |= {"_nrt": False, "error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(function_type, **options)(function)


kernel: Any = compile_kernel
inline_kernel: Any = partial(compile_kernel, forceinline=True)


def define_builtin(get_result_type: Callable[..., Any], function: Any = None, *operand_types: Any) -> Any:
    """Decorate `emit(context, builder, signature, values)`, which generates the LLVM IR of a call.

    Defines a new function, or overloads `function` for `operand_types`. `get_result_type` gets the arguments' types,
    and returns None to reject them.
    """

    def decorate(emit: Any) -> Any:
        class Template(templates.AbstractTemplate):
            key = function or emit

            def generic(self, arguments: Any, _: Any) -> Any:
                result_type = get_result_type(*arguments)
                return None if result_type is None else templates.signature(result_type, *arguments)

        templates.infer_global(Template.key, types.Function(Template))
        lower_builtin(Template.key, *(operand_types or [types.VarArg(types.Any)]))(emit)
        return emit

    return decorate


def call_function(builder: Any, name: str, result_type: ir.Type, *values: Any) -> Any:
    function_type = ir.FunctionType(result_type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)


def load_word(builder: Any, struct: Any, index: Any) -> Any:
    word = builder.load(builder.gep(builder.bitcast(struct, I64.as_pointer()), [index]))
    word.set_metadata("invariant.load", builder.module.add_metadata([]))  # so that loads move out of loops
    return word


def locate_field(struct_type: StructType, name: str) -> tuple[int, Any]:
    """The index of a field's first word, and its Numba type."""
    index = 0
    for field in fields(struct_type.annotation):
        field_type = convert_annotation(field.type)
        if field.name == name:
            return index, field_type
        index += 1 + getattr(field_type, "ndim", 0)
    raise AttributeError(f"{struct_type.annotation} has no field {name!r}")


@templates.infer_getattr
class StructAttributes(templates.AttributeTemplate):
    key = StructType

    def generic_resolve(self, struct_type: StructType, name: str) -> Any:
        return locate_field(struct_type, name)[1]


@lower_getattr_generic(StructType)
def emit_field(context: Any, builder: Any, struct_type: StructType, struct: Any, name: str) -> Any:
    index, field_type = locate_field(struct_type, name)
    word = load_word(builder, struct, I64(index))
    if isinstance(field_type, StructType):
        return builder.inttoptr(word, cgutils.voidptr_t)
    if isinstance(field_type, types.Float):
        return builder.fptrunc(builder.bitcast(word, ir.DoubleType()), ir.FloatType())
    if not isinstance(field_type, types.Array):
        return word
    shape = [load_word(builder, struct, I64(index + 1 + axis)) for axis in range(field_type.ndim)]
    strides = [I64(field_type.dtype.bitwidth // 8)]
    for size in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], size))
    array = context.make_array(field_type)(context, builder)
    populate_array(array, builder.inttoptr(word, array.data.type), shape, strides, strides[-1], meminfo=None)
    return array._getvalue()


def get_item_type(items: Any, _: Any = None) -> StructType | None:
    return StructType(*get_args(items.annotation)) if isinstance(items, StructType) else None


@define_builtin(get_item_type, getitem, StructType, types.Integer)
def emit_list_item(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.inttoptr(load_word(builder, values[0], builder.add(values[1], I64(1))), cgutils.voidptr_t)


@define_builtin(lambda items: get_item_type(items) and types.int64, len, StructType)
def emit_list_length(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return load_word(builder, values[0], I64(0))


def get_element_pointer(context: Any, builder: Any, array_type: Any, array: Any, indices: Any, pointee: Any) -> Any:
    """The address of array[indices], with no check of bounds or of negative indices."""
    struct = context.make_array(array_type)(context, builder, array)
    pointer = cgutils.get_item_pointer(context, builder, array_type, struct, indices, wraparound=False)
    return builder.bitcast(pointer, pointee.as_pointer())
