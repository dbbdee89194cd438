"""The text that describes a run before it starts."""

import textwrap

import torch

from ..building import TrainerFactory
from ..config.defaults import estimate_run_seconds
from ..config.recipes import select_saved_settings
from ..config.resolution import SchedulePlanner
from ..config.schema import Settings, TrainConfig
from ..corpora import TextData
from ..trainer.arguments import get_fastest_dtype
from ..trainer.trainer import PostNormTrainer

DRY_RUN_TIMING_SECONDS = 3
PRECISION_NAMES = {"no": "float32", "bf16": "bfloat16", "fp16": "float16"}


def describe_run(trainer: PostNormTrainer, settings: Settings) -> str:
    config, args = trainer.model.config, trainer.args
    vocabulary = " + ".join(f"{size:,}" for size in (config.source_vocab_size, config.vocab_size) if size)
    uses_kernels = trainer.get_library() is not None
    precision = "float32 kernels" if uses_kernels else PRECISION_NAMES.get(args.mixed_precision, args.mixed_precision)
    devices = f"{args.world_size} × {args.device.type}" if args.world_size > 1 else args.device.type
    lines = [
        f"Model: {trainer.model.num_parameters():,} parameters, {vocabulary} token types; {precision} on {devices}"
    ]
    if args.bf16 and not uses_kernels and args.device.type == "cpu" and get_fastest_dtype(True) == torch.float32:
        lines.append("This CPU has no bfloat16 instructions: a new run with --dtype float32 would be much faster")
    listed = ", ".join(f"{name}={value}" for name, value in select_saved_settings(settings).items())
    return "\n".join([*lines, "Settings:", textwrap.indent(textwrap.fill(listed, 110), "  ")])


def describe_dry_run(
    text: TextData, factory: TrainerFactory, planner: SchedulePlanner, config: TrainConfig, settings: Settings
) -> str:
    step_seconds = factory.time_steps(config, DRY_RUN_TIMING_SECONDS).step_seconds
    model_count = settings["ensemble_size"] + 1 if settings["ensemble_size"] > 1 else 1
    duration = format_duration(
        model_count * estimate_run_seconds(config.max_steps, step_seconds, planner.closing_steps)
    )
    lines = [*text.mixture.describe_corpora(), describe_run(factory.build_trainer(config), settings)]
    lines.append(f"Expected time: about {duration} for {config.max_steps:,} steps, or less if training stops early")
    if text.is_distilled:
        lines.append("The teacher was not run: its time is not included, and the settings follow the original targets")
    return "\n".join(lines)


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:.1f} hours"
