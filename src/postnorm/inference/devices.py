"""Choosing the default device without importing torch where there can be no GPU."""

import os
import sys
from pathlib import Path
from typing import Any

GPU_DEVICE_FILES = ["/dev/nvidiactl", "/dev/kfd", "/dev/dxg"]  # CUDA, ROCm and WSL


def is_cpu_device(device: Any) -> bool:
    """Whether `device`, a torch device or its name, is the CPU. None means a CUDA or ROCm GPU if there is one."""
    if device is not None:
        return str(device).partition(":")[0] == "cpu"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not has_gpu_driver():
        return True
    import torch

    return not torch.cuda.is_available()


def has_gpu_driver() -> bool:
    if sys.platform == "win32":
        return Path(os.environ["SYSTEMROOT"], "System32", "nvcuda.dll").exists()
    return any(Path(path).exists() for path in GPU_DEVICE_FILES)
