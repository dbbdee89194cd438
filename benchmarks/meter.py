"""Measuring a contender's training speed from inside its process. It also runs in eole's environment."""

import json
import os
import sys
import time
from typing import Any

import torch
from peak import get_peak_resident_bytes

HAS_GPU = torch.cuda.is_available()
PROCESS_COUNT = int(os.environ.get("WORLD_SIZE", 1))
GPU_WARMUP_UPDATES = 60  # it compiles, and meets each batch shape
# On a CPU, the warm-up ends with the first window that is not this much faster than the one before it.
STEADY_RATIO = 1.1
WINDOW_SECONDS = 2
SETTLING_UPDATES = 10  # after a pause: the prefetched batches are used up, and the memory is allocated again
MIN_TIMED_UPDATES = 4


class Meter:
    """Counts the tokens that are not padding, and ends the process after `seconds` of timed updates.

    The device is synchronised only at the two ends of that interval. With `is_gated`, the process reports to its parent
    and waits for a line on stdin twice: before its first update, and after its warm-up.
    """

    def __init__(self, seconds: float, is_gated: bool, min_warmup_updates: int) -> None:
        self.seconds, self.is_gated, self.min_warmup_updates = seconds, is_gated, min_warmup_updates
        self.first_timed_update: int | None = None
        self.window_speed = 0.0
        self.update_count, self.start_time, self.has_started = 0, 0.0, False
        self.token_count: Any = 0

    def count_tokens(self, *masks: Any) -> None:
        if not self.has_started:
            self.has_started = True
            self.wait_for_parent("loaded")
        for mask in masks:
            self.token_count = self.token_count + mask.sum()

    def count_update(self, *_: Any) -> None:
        self.update_count += 1
        if self.first_timed_update is None:
            if not self.is_warm():
                return
            self.wait_for_parent("warm")
            self.first_timed_update = self.update_count + (SETTLING_UPDATES if self.is_gated else 0)
        if self.update_count == self.first_timed_update:
            self.start_time, self.token_count = read_clock(), 0
        timed_count = self.update_count - self.first_timed_update
        if timed_count >= MIN_TIMED_UPDATES and time.perf_counter() - self.start_time >= self.seconds:
            elapsed, token_count = read_clock() - self.start_time, PROCESS_COUNT * int(self.token_count)
            peak_bytes = torch.cuda.max_memory_allocated() if HAS_GPU else get_peak_resident_bytes()
            result = {"speed": token_count / elapsed, "update_tokens": token_count / timed_count}
            result |= {"updates": timed_count, "peak_mb": PROCESS_COUNT * peak_bytes / 2**20}
            print(json.dumps({name: round(value) for name, value in result.items()}), flush=True)
            if os.environ.get("RANK", "0") == "0":  # the parent ends the other processes
                os._exit(0)

    def is_warm(self) -> bool:
        if HAS_GPU:
            return self.update_count >= GPU_WARMUP_UPDATES
        elapsed = read_clock() - self.start_time
        if self.update_count < self.min_warmup_updates or elapsed < WINDOW_SECONDS:
            return False
        previous_speed, self.window_speed = self.window_speed, int(self.token_count) / elapsed
        self.start_time, self.token_count = read_clock(), 0
        return self.window_speed < STEADY_RATIO * previous_speed

    def wait_for_parent(self, stage: str) -> None:
        if self.is_gated:
            read_clock()
            torch.cuda.empty_cache()
            print(json.dumps({"stage": stage}), flush=True)
            sys.stdin.readline()

    def instrument_trainer(self, trainer_class: Any) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        def run_training_step(trainer: Any, model: Any, inputs: Any, *others: Any) -> Any:
            self.count_tokens(inputs["input_ids"] != 0, inputs["labels"] != -100)
            return original(trainer, model, inputs, *others)

        original, trainer_class.training_step = trainer_class.training_step, run_training_step
        register_optimizer_step_post_hook(self.count_update)


def read_clock() -> float:
    if HAS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()
