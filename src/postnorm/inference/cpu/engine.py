"""A model's packed weights, the kernels that run them, and each thread's scratch memory."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from threading import Lock, Thread, local
from typing import Any

import numpy as np

from . import structs
from .library import CompilationError, load_library
from .structs import BLOCK, HELPER_COUNT, allocate_aligned, round_up
from .target import Target, get_target
from .weights import ACTIVATIONS, ModelPacker, pad_axes

logger = logging.getLogger(__name__)

HELPER_LOCK = Lock()  # helper threads poll, so only one search in the process has them


def get_thread_count() -> int:
    """torch's setting if it is loaded, or else OMP_NUM_THREADS, or else the number of usable processors."""
    if get_num_threads := getattr(sys.modules.get("torch"), "get_num_threads", None):
        return get_num_threads()
    if (setting := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(setting) > 0:
        return int(setting)
    return getattr(os, "process_cpu_count", os.cpu_count)() or 1


@lru_cache(maxsize=16)
def compute_sinusoids(position_count: int, d_model: int) -> np.ndarray:
    """Equal to modeling.layers.compute_sinusoids."""
    angles = np.arange(position_count)[:, None] * 10000 ** -(np.arange(0, d_model, 2) / d_model)
    table = np.stack([np.sin(angles), np.cos(angles)], -1).reshape(position_count, -1)[:, :d_model]
    return pad_axes(table, position_count, round_up(d_model))


class ThreadState(local):
    def __init__(self) -> None:
        self.workspace: structs.Workspace | None = None
        self.product_queue = structs.ProductQueue(np.zeros(HELPER_COUNT + 8, np.int64), np.zeros(64, np.int64))


class CpuEngine:
    """Threads can share one."""

    def __init__(
        self, config: Any, weights: Mapping[str, np.ndarray], target: Target, allows_screening: bool = True
    ) -> None:
        self.library, self.int8, self.d_model = load_library(target), target.int8, config.d_model
        self.model = ModelPacker(config, weights, target, allows_screening).pack_model(get_thread_count())
        self.thread_state = ThreadState()
        layer = self.model.decoder_layers[0]
        attention, feed_forward = layer.self_attention, layer.feed_forward
        self.key_value_width = len(layer.memory_proj.bias)
        self.context_width = attention.heads.group_count * attention.heads.value_width
        self.projected_width = max(len(attention.in_proj.bias), len(feed_forward.fc1.bias))
        self.cache_dtype = np.dtype(np.uint16 if target.int8 else np.float32)
        linears = attention.in_proj, attention.out_proj, layer.cross_attention.in_proj, layer.cross_attention.out_proj
        layer_bytes = sum(linear.weight.nbytes for linear in (*linears, feed_forward.fc1, feed_forward.fc2))
        self.step_bytes = (
            config.decoder_layers * layer_bytes + self.model.lm_head.linear.weight.nbytes
        )  # read in each step

    def get_workspace(self, row_count: int, position_count: int) -> structs.Workspace:
        """The calling thread's workspace, enlarged if necessary."""
        if (workspace := self.thread_state.workspace) is not None:
            if len(workspace.x) >= row_count and len(workspace.sinusoids) >= position_count:
                return workspace
            row_count, position_count = max(row_count, len(workspace.x)), max(position_count, len(workspace.sinusoids))
        self.thread_state.workspace = self.allocate_workspace(row_count, round_up(position_count))
        return self.thread_state.workspace

    def allocate_workspace(self, row_count: int, position_count: int) -> structs.Workspace:
        def allocate_rows(width: int, dtype: Any = np.float32) -> np.ndarray:
            """Rows that are a power of two apart would evict each other from the processor's cache."""
            return allocate_aligned((row_count, round_up(width) + BLOCK), dtype)

        quantized_width = max(self.projected_width, round_up(self.d_model)) // 4 if self.int8 else self.d_model
        return structs.Workspace(
            sinusoids=compute_sinusoids(position_count, self.d_model),
            x=allocate_rows(self.d_model),
            projected=allocate_rows(self.projected_width),
            context=allocate_rows(self.context_width),
            update=allocate_rows(self.d_model),
            quantized=allocate_rows(quantized_width, np.int32 if self.int8 else np.float32),
            row_minimums=np.empty(row_count, np.float32),
            row_scales=np.empty(row_count, np.float32),
            key_indices=np.empty(position_count, np.int64),
            attention_scores=allocate_aligned((position_count, BLOCK)),
            product_queue=self.thread_state.product_queue,
        )

    @contextmanager
    def run_helpers(self, helper_count: int) -> Iterator[None]:
        """Within the block, that many more threads take parts of the calling thread's matrix products."""
        if not helper_count or not HELPER_LOCK.acquire(blocking=False):
            yield
            return
        queue = self.thread_state.product_queue

        def serve_products() -> None:  # the closure keeps the queue's memory alive until the thread returns
            self.library.serve_products(queue.address)

        try:
            queue.counters[HELPER_COUNT] = helper_count
            for _ in range(helper_count):
                Thread(target=serve_products).start()
            yield
        finally:
            queue.counters[HELPER_COUNT] = 0
            HELPER_LOCK.release()


def build_engine(
    config: Any, weights: Mapping[str, np.ndarray], int8: bool, allows_screening: bool = True
) -> CpuEngine | None:
    """None if the kernels do not implement the model's activation, or cannot be compiled."""
    if config.activation_function not in ACTIVATIONS:
        return None
    if int8 and not get_target(int8).supports_int8:
        logger.warning("int8 needs an x86 processor with AVX2. Translating in float32.")
        int8 = False
    try:
        return CpuEngine(config, weights, get_target(int8), allows_screening)
    except CompilationError as error:
        logger.warning(f"The CPU kernels could not be compiled, so torch translates, more slowly. The cause:\n{error}")
        return None
