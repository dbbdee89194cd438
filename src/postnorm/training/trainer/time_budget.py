"""`--max_minutes`: a schedule whose length is revised from the clock, and recorded so that it can be replayed.

The learning rate and the validation steps depend only on the list of revisions. A recipe that holds that list repeats
the run exactly, on a machine of any speed.
"""

import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback, TrainerControl, TrainerState, get_scheduler

from ..config.resolution import SchedulePlanner
from ..config.schema import TrainConfig
from .arguments import PostNormTrainingArguments as Arguments
from .distributed import all_reduce_max

MEASUREMENT_COUNT = 60  # how often a run measures its speed
MIN_MEASURED_STEPS = 4
REVISION_THRESHOLD = 0.1  # the relative error in the remaining steps that causes a revision


class ScheduleRevision(NamedTuple):
    first_step: int  # it applies once this many steps are complete
    max_steps: int
    warmup_steps: int
    eval_steps: int

    @classmethod
    def from_config(cls, first_step: int, config: TrainConfig) -> "ScheduleRevision":
        """As in Trainer, an interval below 1 is a fraction of the run."""
        intervals = config.warmup_steps, config.eval_steps
        steps = (math.ceil(value * config.max_steps if value < 1 else value) for value in intervals)
        return cls(first_step, config.max_steps, *steps)


@dataclass(frozen=True)
class Clock:
    start_time: float  # time.monotonic() at the start of the run, moved back by the time used before a resume

    def get_elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time


class ScheduleCallback(TrainerCallback):
    """Applies each revision at its first step."""

    def __init__(self, revisions: list[ScheduleRevision]) -> None:
        self.revisions = revisions
        self.applied: ScheduleRevision | None = None

    def get_revision(self, step: int) -> ScheduleRevision:
        return next(revision for revision in reversed(self.revisions) if revision.first_step <= step)

    def on_train_begin(self, args: Arguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.applied = None
        state.max_steps = self.get_revision(max(state.global_step - 1, 0)).max_steps

    def on_step_begin(self, args: Arguments, state: TrainerState, *_: Any, lr_scheduler: Any, **__: Any) -> None:
        revision = self.get_revision(state.global_step)
        if revision == self.applied:
            return
        self.applied = revision
        state.max_steps = revision.max_steps
        if isinstance(lr_scheduler, LambdaLR):  # the others follow the validation score, and not the step count
            optimizer = torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate)
            steps = revision.warmup_steps, revision.max_steps
            schedule = get_scheduler(args.lr_scheduler_type, optimizer, *steps, args.lr_scheduler_kwargs)
            lr_scheduler.lr_lambdas = schedule.lr_lambdas * len(lr_scheduler.lr_lambdas)
            if revision.first_step == state.global_step > 0:  # recompute this step's rate
                lr_scheduler.last_epoch -= 1
                lr_scheduler.step()

    def on_step_end(self, args: Arguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Count from the last validation. Trainer's multiples of `eval_steps` would be uneven when it changes."""
        if args.eval_strategy == "steps" and self.applied and state.global_step >= args.eval_delay:
            last_step = next((entry["step"] for entry in reversed(state.log_history) if "eval_loss" in entry), 0)
            is_due = state.global_step - last_step >= self.applied.eval_steps
            control.should_evaluate = is_due or state.global_step >= state.max_steps


class TimeBudgetCallback(ScheduleCallback):
    """Adds a revision whenever the recent speed shows that the run would miss its deadline, in either direction."""

    def __init__(self, revisions: list[ScheduleRevision], planner: SchedulePlanner, clock: Clock) -> None:
        super().__init__(revisions)
        self.planner, self.clock = planner, clock
        self.budget_seconds = planner.budget_seconds or math.inf
        self.step_start_seconds: float | None = None
        self.measured_steps, self.measured_seconds = 0, 0.0

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self.step_start_seconds = None  # this step's duration would include the validation

    on_save = on_evaluate

    def on_step_begin(self, args: Arguments, state: TrainerState, *others: Any, **options: Any) -> None:
        elapsed_seconds = all_reduce_max(self.clock.get_elapsed_seconds(), args)
        if self.step_start_seconds is not None:
            self.measured_steps += 1
            self.measured_seconds += elapsed_seconds - self.step_start_seconds
        self.step_start_seconds = elapsed_seconds
        if (
            self.measured_steps >= MIN_MEASURED_STEPS
            and self.measured_seconds >= self.budget_seconds / MEASUREMENT_COUNT
        ):
            self.revise_schedule(state.global_step, self.budget_seconds - elapsed_seconds)
        super().on_step_begin(args, state, *others, **options)

    def revise_schedule(self, step: int, remaining_seconds: float) -> None:
        step_seconds = self.measured_seconds / self.measured_steps
        self.measured_steps, self.measured_seconds = 0, 0.0
        max_steps, current = self.planner.count_timed_steps(step, remaining_seconds, step_seconds), self.revisions[-1]
        if step > current.first_step and abs(max_steps - current.max_steps) > REVISION_THRESHOLD * (
            current.max_steps - step
        ):
            self.revisions.append(ScheduleRevision.from_config(step, self.planner.build_config(max_steps)))


class StepTimerCallback(TrainerCallback):
    """Ends a trial run after `seconds`, and keeps the mean duration of the steps after the first `skipped_steps`."""

    def __init__(self, seconds: float, skipped_steps: int = 2, min_steps: int = 0) -> None:
        self.seconds, self.skipped_steps, self.min_steps = seconds, skipped_steps, min_steps
        self.start_time, self.step_seconds = 0.0, 0.0

    def on_step_end(self, args: Arguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if args.device.type != "cpu":
            torch.accelerator.synchronize()
        if state.global_step <= self.skipped_steps:
            self.start_time = time.monotonic()
            return
        elapsed_seconds = all_reduce_max(time.monotonic() - self.start_time, args)
        self.step_seconds = elapsed_seconds / (state.global_step - self.skipped_steps)
        control.should_training_stop = elapsed_seconds >= self.seconds and state.global_step >= self.min_steps
