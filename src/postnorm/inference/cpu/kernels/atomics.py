"""Atomic operations on an element of an int64 array, and passing values between threads."""

import sys
from typing import Any

from llvmlite import ir
from numba import types

from .compiler import I64, call_function, define_builtin, get_element_pointer


def get_counter_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return get_element_pointer(context, builder, signature.args[0], values[0], [values[1]], I64)


@define_builtin(lambda *_: types.int64)
def load_counter(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.load_atomic(get_counter_pointer(context, builder, signature, values), "acquire", 8)


@define_builtin(lambda *_: types.int64)
def add_to_counter(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.atomic_rmw("add", get_counter_pointer(context, builder, signature, values), values[2], "acq_rel")


@define_builtin(lambda *_: types.boolean)
def increment_if_equal(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    pointer, expected = get_counter_pointer(context, builder, signature, values), values[2]
    result = builder.cmpxchg(pointer, expected, builder.add(expected, I64(1)), "acq_rel", "acquire")
    return builder.extract_value(result, 1)


@define_builtin(lambda: types.int32)
def yield_processor(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return call_function(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", ir.IntType(32))


def define_mailbox(value_type: Any) -> tuple[Any, Any]:
    """`write(words, value)` and `read(words)`, which copy a value of `value_type` to and from an int64 array."""

    def get_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointee = context.get_value_type(value_type)
        return get_element_pointer(context, builder, signature.args[0], values[0], [I64(0)], pointee)

    @define_builtin(lambda *_: types.none)
    def write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = context.cast(builder, values[1], signature.args[1], value_type)
        builder.store(value, get_pointer(context, builder, signature, values))
        return context.get_dummy_value()

    @define_builtin(lambda _: value_type)
    def read(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(get_pointer(context, builder, signature, values))

    return write, read
