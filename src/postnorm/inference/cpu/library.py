"""Loading the kernels' object code: from the disk cache, or else from a compiler subprocess."""

import ctypes
import hashlib
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import NamedTuple

import llvmlite.binding as llvm

from ...errors import PostNormError
from ...files import write_atomically
from .target import Target, create_target_machine

logger = logging.getLogger(__name__)

ENTRY_POINTS = {"encode_sources": 3, "decode_step": 5, "serve_products": 1}  # with their argument counts
LOADED_LIBRARIES: dict[Target, "KernelLibrary"] = {}
SOURCE_DIRECTORY = Path(__file__).parent
SOURCE_PATTERNS = ["kernels/*.py", "structs.py", "target.py"]
LOAD_LOCK = Lock()
DIGEST_SIZE = hashlib.sha256().digest_size


class CompilationError(RuntimeError):
    pass


class KernelPackage(NamedTuple):
    module: str  # running it writes the object code to stdout
    description: str
    directory: Path  # holds the sources that it needs besides those in SOURCE_DIRECTORY


class KernelLibrary:
    """The entry points of kernels/. They take struct addresses and integers, and release the GIL."""

    def __init__(self, target: Target, object_code: bytes) -> None:
        self.object_code = object_code
        self.engine = load_object_code(target, object_code)
        self.encode_sources = self.bind_entry_point("encode_sources")
        self.decode_step = self.bind_entry_point("decode_step")
        self.serve_products = self.bind_entry_point("serve_products")

    def bind_entry_point(self, name: str) -> Callable[..., None]:
        """In Numba's calling convention, two output pointers precede the arguments, and an exception is a status."""
        prototype = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * (2 + ENTRY_POINTS[name]))
        function, unused_output = prototype(self.engine.get_function_address(name)), (ctypes.c_int64 * 1)()

        def call(*arguments: int) -> None:
            if function(unused_output, unused_output, *arguments) > 0:  # the kernels raise for nothing else
                raise PostNormError("a token id is outside the model's vocabulary")

        return call


def load_object_code(target: Target, object_code: bytes) -> llvm.ExecutionEngine:
    """Its functions stay in memory as long as the result does."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), create_target_machine(target))
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
    engine.finalize_object()
    return engine


def load_library(target: Target) -> KernelLibrary:
    with LOAD_LOCK:
        if target not in LOADED_LIBRARIES:
            package = KernelPackage(f"{__package__}.kernels", "int8" if target.int8 else "float32", SOURCE_DIRECTORY)
            LOADED_LIBRARIES[target] = KernelLibrary(target, read_or_compile_kernels(package, target))
        return LOADED_LIBRARIES[target]


def read_or_compile_kernels(package: KernelPackage, target: Target) -> bytes:
    """A cache file is named for the target and the sources, and holds a checksum followed by the object code."""
    digest = hashlib.sha256(f"{target} {llvm.get_process_triple()}".encode())
    for directory in dict.fromkeys([SOURCE_DIRECTORY, package.directory]):
        for path in sorted(path for pattern in SOURCE_PATTERNS for path in directory.glob(pattern)):
            digest.update(path.read_bytes())
    file_name = f"{digest.hexdigest()[:32]}.bin"
    for directory in iterate_cache_directories():
        with suppress(OSError):
            contents = (directory / file_name).read_bytes()
            if hashlib.sha256(contents[DIGEST_SIZE:]).digest() == contents[:DIGEST_SIZE]:
                return contents[DIGEST_SIZE:]

    object_code = compile_kernels(package, target)
    for directory in iterate_cache_directories():
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            with write_atomically(directory / file_name) as path:
                path.write_bytes(hashlib.sha256(object_code).digest() + object_code)
            break
    return object_code


def iterate_cache_directories() -> Iterator[Path]:
    """The user's cache, then a temporary directory for a read-only home. The files are executable code, so the
    second is used only if no other user can write to it.
    """
    with suppress(RuntimeError):  # the user has no home directory
        yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "postnorm", "kernels")
    if hasattr(os, "getuid"):
        with suppress(OSError):
            directory = Path(tempfile.gettempdir(), f"postnorm-kernels-{os.getuid()}")
            directory.mkdir(mode=0o700, exist_ok=True)
            if directory.lstat().st_uid == os.getuid() and not directory.lstat().st_mode & 0o022:
                yield directory


def compile_kernels(package: KernelPackage, target: Target) -> bytes:
    logger.warning(
        f"Compiling the {package.description} kernels for this processor. This takes some seconds, the first time only."
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")} | {
        "NUMBA_CPU_NAME": target.cpu_name,
        "NUMBA_CPU_FEATURES": target.features,
        "NUMBA_OPT": "0",  # Numba would optimize a function again for each caller. The compiler does it once.
        "POSTNORM_PRECISION": "int8" if target.int8 else "float32",
        "PYTHONPATH": os.pathsep.join(str(path) for path in sys.path if path),
    }
    command = [sys.executable, "-P", "-m", package.module]
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, check=True
        ).stdout
    except subprocess.CalledProcessError as error:
        raise CompilationError(error.stderr.decode(errors="replace").strip()[-1000:] or str(error)) from error
    except OSError as error:
        raise CompilationError(str(error)) from error
