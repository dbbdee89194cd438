"""What each thread runs. A task's result depends on its index and not on its thread, so runs are reproducible."""

from numpy import float32

from ....inference.cpu.kernels import vectors as v
from ....inference.cpu.kernels.atomics import add_to_counter
from ....inference.cpu.kernels.compiler import kernel
from ....inference.cpu.structs import BLOCK, PANEL
from ..structs import PACK_WEIGHTS, RUN_SHARDS, Job
from .network import run_micro_batch
from .products import pack_weight


@kernel
def sum_gradients(job: Job, task: int) -> float:
    """Move one range of the workers' gradients into the model's. Returns the squared norm of that range."""
    total, task_count, squares = job.model.gradient, len(job.shards), v.narrow_zeros()
    panel_count = len(total) // PANEL
    for panel in range(panel_count * task // task_count, panel_count * (task + 1) // task_count):
        for i in range(panel * PANEL, (panel + 1) * PANEL, BLOCK):
            values = v.load_narrow(total, i) if job.accumulates else v.narrow_zeros()
            for shard in range(task_count):
                gradient = job.shards[shard].worker.gradient
                values += v.load_narrow(gradient, i)
                v.store(gradient, i, v.narrow_zeros())
            v.store(total, i, values)
            squares += values * values
    return v.reduce_sum(squares)


@kernel
def run_tasks(job: Job) -> None:
    phase, task_count = job.counters[0], len(job.shards)
    for _ in range(task_count):
        task = add_to_counter(job.counters, 1, 1)
        if task >= task_count:
            break
        if phase == PACK_WEIGHTS:
            for index in range(len(job.model.packed_weights)):
                pack_weight(job.model.packed_weights[index], task, task_count)
        elif phase == RUN_SHARDS:
            shard, loss = job.shards[task], float32(0)
            for index in range(len(shard.micro_batches)):
                loss += run_micro_batch(shard.worker, shard.micro_batches[index], job.objective)
            job.losses[task] = loss
        else:
            job.squared_norms[task] = sum_gradients(job, task)
