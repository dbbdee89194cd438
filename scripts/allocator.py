"""Process-wide memory settings for training on a CPU. Only the command applies them, never the library."""

import atexit
import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """For importing torch and transformers: they create millions of objects that live as long as the process."""
    if "torch" in sys.modules:  # main() was called from a program, whose own objects must stay collectable
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # later collections skip these objects
        gc.enable()
        atexit.register(gc.unfreeze)  # extension modules report objects that outlive the interpreter as leaks


def tune_cpu_memory() -> None:
    # oneDNN would cache 1,024 compiled primitives of about 400 kB each, most for shapes that do not recur.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "256")
    if platform.libc_ver()[0] == "glibc":
        # glibc would return each step's activations to the system, and page-fault them in again in the next step.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
