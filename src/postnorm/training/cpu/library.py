"""Loading the training kernels, and running them on torch's threads."""

import ctypes
import logging
from functools import cache
from pathlib import Path

import torch

from ...inference.cpu.library import CompilationError, KernelPackage, load_object_code, read_or_compile_kernels
from ...inference.cpu.structs import Struct
from ...inference.cpu.target import Target

logger = logging.getLogger(__name__)

ENTRY_POINTS = "run_tasks", "update_weights"
PACKAGE = KernelPackage(f"{__package__}.kernels", "training", Path(__file__).parent)


class TrainingLibrary:
    """A thread pool of its own would compete with torch's OpenMP threads, which spin after each of its operations."""

    def __init__(self, target: Target) -> None:
        self.run_in_parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
        self.run_in_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        self.engine = load_object_code(target, read_or_compile_kernels(PACKAGE, target))
        self.addresses = {name: self.engine.get_function_address(f"{name}_thread") for name in ENTRY_POINTS}

    def run_in_threads(self, entry_point: str, job: Struct) -> None:
        self.run_in_parallel(self.addresses[entry_point], job.address, torch.get_num_threads(), 0)


@cache
def load_training_library(target: Target) -> TrainingLibrary | None:
    try:
        return TrainingLibrary(target)
    except (AttributeError, CompilationError) as error:  # AttributeError: this torch has no GNU OpenMP interface
        logger.warning(f"The training kernels cannot run here, so torch trains, more slowly. The cause:\n{error}")
        return None
