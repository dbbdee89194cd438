"""The callbacks of `postnorm train`: progress, periodic checkpoints, stop signals and divergence."""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState

from ...errors import PostNormError
from ...evaluation.scores import METRIC_NAMES
from .arguments import PostNormTrainingArguments as Arguments
from .distributed import all_reduce_max, is_main_process

SAVE_INTERVAL_SECONDS = 60
MAX_SAVING_FRACTION = 0.02  # of the run's time; a large model on a slow disk is saved less often
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class MessageStream:
    """stderr, with write errors deferred. In `train 2>&1 | head` the run saves a checkpoint before it fails."""

    error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def write(self, text: str) -> None:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except OSError as error:
            self.error = error

    def flush(self) -> None:
        """`write` has flushed already."""


MESSAGE_STREAM = MessageStream()


def log_info(message: str) -> None:
    if is_main_process():
        tqdm.write(message, file=MESSAGE_STREAM)


def format_scores(scores: dict[str, Any]) -> str:
    return ", ".join(f"{name} {scores[name]:.2f}" for name in ("loss", *METRIC_NAMES) if name in scores)


class ProgressBarCallback(TrainerCallback):
    """A bar, and a line for each validation, on stderr. Trainer's own callbacks write to stdout."""

    def __init__(self, epochs_per_pass: int) -> None:
        self.epochs_per_pass = epochs_per_pass
        self.bar: tqdm | None = None

    def on_train_begin(self, args: Arguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.on_train_end()
        self.bar = tqdm(
            desc="Training",
            total=state.max_steps,
            initial=state.global_step,
            unit="step",
            file=MESSAGE_STREAM,
            dynamic_ncols=True,
            smoothing=0.02,
            mininterval=0.2 if sys.stderr.isatty() else 30,
            maxinterval=60,
            disable=args.disable_tqdm or not state.is_world_process_zero,
        )

    def on_step_end(self, args: Arguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self.bar is not None:
            self.bar.total = state.max_steps  # a timed run revises it
            self.bar.update()

    def on_log(self, args: Arguments, state: TrainerState, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        epoch = (state.epoch or 0) * self.epochs_per_pass
        if self.bar is not None and "loss" in logs:
            self.bar.set_postfix(epoch=f"{epoch:.1f}", loss=f"{logs['loss']:.3f}", refresh=False)
        if self.bar is not None and "eval_loss" in logs:
            scores = {name.removeprefix("eval_"): value for name, value in logs.items()}
            log_info(f"Step {state.global_step:,}, epoch {epoch:.1f}: validation {format_scores(scores)}")

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self.bar is not None:
            self.bar.close()
        self.bar = None


class ValidationInterrupt(KeyboardInterrupt):
    """Raised in every process, when a stop signal has arrived during a validation."""


class CheckpointCallback(TrainerCallback):
    """Saves a checkpoint periodically, after the last step, and after the step in which a stop signal arrived."""

    def __init__(self, saves_periodically: bool) -> None:
        self.interval = SAVE_INTERVAL_SECONDS if saves_periodically else math.inf
        self.is_signalled = self.is_stopping = self.is_interruptible = False
        self.saved_step = 0
        self.save_start_time = time.monotonic()
        self.next_save_time = self.save_start_time + self.interval

    @contextmanager
    def handle_signals(self) -> Iterator[None]:
        def on_signal(number: int, frame: Any) -> None:
            if self.is_signalled and number == signal.SIGINT and "RANK" not in os.environ:  # torchrun repeats signals
                raise KeyboardInterrupt
            self.is_signalled = True
            with suppress(OSError):
                os.write(2, b"\nSaving a checkpoint. Press Ctrl-C again to stop at once.\n")
            if self.is_interruptible:
                self.is_interruptible = False
                raise ValidationInterrupt

        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
        # nohup sets SIGHUP to be ignored, and that is kept.
        numbers = [one for one in numbers if one.name != "SIGHUP" or signal.getsignal(one) != signal.SIG_IGN]
        previous_handlers = {number: signal.signal(number, on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)
            MESSAGE_STREAM.error = None

    @contextmanager
    def allow_interrupt(self, args: Arguments) -> Iterator[None]:
        """A stop signal aborts this block at once. The block must hold no collective operation."""
        with suppress(ValidationInterrupt):
            self.is_interruptible = True
            try:
                yield
            finally:
                self.is_interruptible = False
        self.raise_if_signalled(args)

    def raise_if_signalled(self, args: Arguments) -> None:
        if all_reduce_max(self.is_signalled, args):
            raise ValidationInterrupt

    def on_train_begin(self, args: Arguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.saved_step = state.global_step

    def on_prediction_step(self, args: Arguments, *_: Any, **__: Any) -> None:
        self.raise_if_signalled(args)

    def on_step_end(self, args: Arguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.save_start_time = time.monotonic()
        should_stop = self.is_signalled or MESSAGE_STREAM.error is not None
        priority = all_reduce_max(2 if should_stop else self.save_start_time >= self.next_save_time, args)
        self.is_stopping = priority == 2
        control.should_save = control.should_save or priority > 0

    def on_epoch_end(self, args: Arguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # With this checkpoint, an interruption of the final validations loses no training.
        if control.should_training_stop and state.global_step > self.saved_step and self.interval < math.inf:
            control.should_save = True

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self.save_start_time = time.monotonic()

    def on_save(self, args: Arguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self.is_stopping:
            raise MESSAGE_STREAM.error or KeyboardInterrupt
        now = time.monotonic()
        self.saved_step = state.global_step
        self.next_save_time = now + max(self.interval, (now - self.save_start_time) / MAX_SAVING_FRACTION)


class DivergenceCallback(TrainerCallback):
    """Stops a run whose loss is not finite, or is several times that of a uniform distribution."""

    def __init__(self, vocab_size: int) -> None:
        self.loss_threshold = max(5 * math.log(vocab_size), 30)

    def on_step_end(self, args: Arguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if control.should_save or control.should_evaluate or control.should_training_stop:
            control.should_log = True  # the loss is checked before any weights are stored

    def on_log(self, args: Arguments, state: TrainerState, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        loss = logs.get("loss", logs.get("eval_loss", 0.0))
        if not loss < self.loss_threshold:
            precision = ", --fp16 false" if args.fp16 else ""
            raise PostNormError(
                f"training diverged: the loss is {loss:.3g} at step {state.global_step:,}. Try a lower rate "
                f"(--learning_rate {args.learning_rate / 4:.2g}), a longer warm-up (--warmup_steps){precision} or "
                "--max_grad_norm 1, in a new --output_dir."
            )
