"""Linking compiled kernels into one object file that loads without Numba."""

import sys
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

from ..target import create_target_machine
from .compiler import TARGET

C_LIBRARY_FUNCTIONS = {"sched_yield", "SwitchToThread"}
# Unroll the loops over a tile completely on every target, or its sums would not stay in registers. Unroll no others.
LLVM_OPTIONS = ["-unroll-threshold=5000", "-unroll-runtime=false", "-unroll-allow-partial=false"]


def link_entry_points(entry_points: Sequence[Any]) -> llvm.ModuleRef:
    module, names = llvm.parse_assembly(""), {entry_point.__name__ for entry_point in entry_points}
    for entry_point in entry_points:
        (compiled,) = entry_point.overloads.values()
        part = llvm.parse_assembly(compiled.library.get_llvm_str())
        part.get_function(compiled.fndesc.mangled_name).name = entry_point.__name__
        module.link_in(part)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name not in names:
            symbol.linkage = "internal"
    return module


def write_object_file(module: llvm.ModuleRef) -> None:
    """Optimize `module`, and write its object code to stdout."""
    for option in LLVM_OPTIONS:
        llvm.set_option("postnorm", option)
    machine = create_target_machine(TARGET)
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    pass_builder = llvm.create_pass_builder(machine, options)
    pass_builder.getModulePassManager().run(module, pass_builder)
    imported = {symbol.name for symbol in module.functions if symbol.is_declaration}
    if unresolved := {name for name in imported if not name.startswith("llvm.")} - C_LIBRARY_FUNCTIONS:
        raise RuntimeError(f"the kernels must load without Numba's runtime, but they call {sorted(unresolved)}")
    sys.stdout.buffer.write(machine.emit_object(module))
