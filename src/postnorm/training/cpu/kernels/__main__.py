"""Compile the training kernels into one object file, and write it to stdout."""

import llvmlite.binding as llvm

from ....inference.cpu.kernels.linker import link_entry_points, write_object_file
from .jobs import run_tasks
from .updates import update_weights

ENTRY_POINTS = run_tasks, update_weights
# OpenMP calls a function of one pointer. In Numba's calling convention, two output pointers come first.
THREAD_FUNCTION = """
declare i32 @NAME(ptr, ptr, ptr)

define void @NAME_thread(ptr %job) {
  %result = alloca ptr
  %exception = alloca ptr
  call i32 @NAME(ptr %result, ptr %exception, ptr %job)
  ret void
}
"""

if __name__ == "__main__":
    module = link_entry_points(ENTRY_POINTS)
    for entry_point in ENTRY_POINTS:
        module.link_in(llvm.parse_assembly(THREAD_FUNCTION.replace("NAME", entry_point.__name__)))
    write_object_file(module)
