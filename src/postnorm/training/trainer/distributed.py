"""The few collective operations that callbacks need in order to make the same decision in every process."""

import os
from functools import cache
from typing import Any

import torch
from transformers import TrainingArguments


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


@cache
def get_host_group() -> Any:
    """A process group for host tensors. A collective on the GPUs would wait for their queued updates."""
    return torch.distributed.new_group(backend="gloo")


def all_reduce_max(value: float, args: TrainingArguments) -> float:
    """The maximum of `value` over all processes."""
    if args.world_size == 1:
        return value
    tensor = torch.tensor(float(value), dtype=torch.float64)
    torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MAX, get_host_group())
    return tensor.item()


def all_gather_objects(value: Any, args: TrainingArguments) -> list[Any]:
    """The `value` of each process, in rank order."""
    values = [value] * args.world_size
    if args.world_size > 1:
        torch.distributed.all_gather_object(values, value, get_host_group())
    return values
