"""The training loop of a run, with its callbacks, and the final validation."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ..evaluation.scores import METRIC_NAMES
from .artifacts.curves import draw_curves
from .artifacts.run_record import RunRecord
from .config.resolution import SchedulePlanner
from .config.schema import TrainConfig
from .trainer.callbacks import DivergenceCallback, ProgressBarCallback, format_scores, log_info
from .trainer.time_budget import Clock, ScheduleCallback, ScheduleRevision, TimeBudgetCallback
from .trainer.validation import ValidatingTrainer


def fit_model(
    trainer: ValidatingTrainer,
    config: TrainConfig,
    planner: SchedulePlanner,
    record: RunRecord,
    clock: Clock,
) -> tuple[TrainConfig, dict[str, float]]:
    """Returns `config` with the schedule and the batch size that ran, and the final weights' validation scores."""
    is_timed = record.schedule_revisions is not None
    revisions = [ScheduleRevision(*values) for values in record.schedule_revisions or config.schedule_revisions or []]
    if is_timed:
        clock = Clock(clock.start_time - record.elapsed_seconds)
        revisions = revisions or [ScheduleRevision.from_config(0, config)]
        trainer.add_callback(TimeBudgetCallback(revisions, replace(planner, overrides=record.overrides), clock))
    elif revisions:
        trainer.add_callback(ScheduleCallback(revisions))

    def write_record(staged_checkpoint: Path) -> None:
        timed_record = replace(record, schedule_revisions=revisions, elapsed_seconds=clock.get_elapsed_seconds())
        (timed_record if is_timed else record).save(staged_checkpoint)

    trainer.checkpoint_writers.append(write_record)
    trainer.add_callback(trainer.checkpoint_callback)
    trainer.add_callback(DivergenceCallback(trainer.model.config.vocab_size))
    if checkpoint := record.checkpoint:
        log_info(f"Resuming from {checkpoint}")
    with trainer.checkpoint_callback.handle_signals():
        with report_progress(trainer):
            trainer.train(checkpoint and str(checkpoint))
        scores = score_final_model(trainer, config)
    return apply_run_history(config, trainer, revisions), scores


@contextmanager
def report_progress(trainer: ValidatingTrainer) -> Iterator[None]:
    """Show a progress bar, and draw the curves however training ends."""
    trainer.add_callback(progress := ProgressBarCallback(trainer.epochs_per_pass))
    try:
        yield
    finally:
        progress.on_train_end()
        args, history = trainer.args, trainer.state.log_history
        if trainer.is_world_process_zero() and history:
            metric = args.metric_for_best_model.removeprefix("eval_")
            with suppress(OSError):  # on a full disk, the error about the checkpoint matters more
                draw_curves(history, metric, args.label_smoothing_factor > 0, Path(args.output_dir))


def score_final_model(trainer: ValidatingTrainer, config: TrainConfig) -> dict[str, float]:
    if trainer.state.global_step < trainer.state.max_steps:
        log_info(f"Stopped early at step {trainer.state.global_step:,}: the validation score had stopped improving")
    trainer.model.generation_config.num_beams = trainer.num_beams = config.num_beams
    if config.length_penalty is not None:
        trainer.model.generation_config.length_penalty = config.length_penalty
    trainer.metric_names = METRIC_NAMES
    metrics = trainer.evaluate()
    scores = {name: metrics[f"eval_{name}"] for name in ("loss", *METRIC_NAMES)}
    log_info(f"Keeping {trainer.final_weights_description}.")
    log_info(f"Validation with {config.num_beams} beam(s): {format_scores(scores)}")
    return scores


def apply_run_history(
    config: TrainConfig, trainer: ValidatingTrainer, revisions: list[ScheduleRevision]
) -> TrainConfig:
    if len(revisions) > 1:
        _, max_steps, warmup_steps, eval_steps = revisions[-1]
        config = replace(config, max_steps=max_steps, warmup_steps=warmup_steps, eval_steps=eval_steps)
        config = replace(config, schedule_revisions=[[*revision] for revision in revisions])  # type: ignore[misc]
    if trainer.args.auto_find_batch_size:
        name = "batch_tokens" if config.batch_tokens else "per_device_train_batch_size"
        config = replace(config, **{name: trainer.state.train_batch_size})
    return config
