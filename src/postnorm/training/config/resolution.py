"""The two stages that complete the user's overrides: DataConfig from the text, TrainConfig from the token counts."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ...data.text_profile import TextProfile
from ...errors import PostNormError
from ...evaluation.scores import METRIC_NAMES
from ...text.languages import normalize_language
from . import defaults
from .defaults import Workload
from .overrides import merge_layers
from .schema import SCHEMA, DataConfig, Settings, TrainConfig

MIN_TIMED_STEPS = 10
UNBOUNDED_STEPS = 10**6  # the nominal length of a run that is only being timed


@dataclass(frozen=True)
class Timing:
    step_seconds: float
    elapsed_seconds: float  # since the start of the run


@dataclass(frozen=True)
class CorpusFacts:
    """What the first stage knows about the training text."""

    source: TextProfile
    target: TextProfile
    pair_count: int
    corpus_count: int
    languages: tuple[str | None, str | None]  # the target's is None if tags select it
    has_single_sentences: bool  # on the source side
    has_source_fields: bool = False  # whether a source is joined from several columns
    has_replay_data: bool = False


def resolve_data_config(overrides: Settings, facts: CorpusFacts, initial_max_length: int | None) -> DataConfig:
    """`initial_max_length` is that of the model to fine-tune, if there is one. Its vocabulary is kept."""
    derived: Settings = {
        "segment_type": defaults.choose_segment_type(facts.source, facts.target),
        "split_sentences": facts.source.is_sentences and facts.has_single_sentences and not facts.has_source_fields,
        "sampling_temperature": defaults.SAMPLING_TEMPERATURE if facts.corpus_count > 1 else None,
        "max_length": initial_max_length,
    }
    if not overrides.get("denoising"):  # otherwise there is no direction for fine-tuning to inherit
        for name, language in zip(("source_lang", "target_lang"), facts.languages, strict=True):
            derived[name] = language and (normalize_language(language) or language)
    if initial_max_length is None:
        derived |= defaults.choose_vocabulary(facts.source, facts.target, facts.pair_count, overrides)
    is_sentences = merge_layers(derived, overrides)["segment_type"] == "sentences"
    if initial_max_length is not None and not overrides.get("denoising"):
        derived["replay_fraction"] = defaults.choose_replay_fraction(is_sentences, facts.has_replay_data)
    elif not overrides.get("denoising"):
        derived["synthetic_fraction"] = defaults.choose_synthetic_fraction(is_sentences, facts.pair_count)
    config = DataConfig.from_settings(merge_layers(derived, overrides))
    if facts.has_replay_data and not config.replay_fraction:
        raise PostNormError(
            "--replay_data would not be used, since replay_fraction is 0. Set --replay_fraction above 0."
        )
    if config.ensemble_size > 1 and (initial_max_length is not None or "max_minutes" in overrides or config.denoising):
        raise PostNormError("--ensemble_size above 1 cannot be used with --init_from, --max_minutes or --denoising")
    return config


@dataclass(frozen=True)
class SchedulePlanner:
    """The second stage up to the step count, which a timed run revises as it goes."""

    overrides: Settings
    workload: Workload
    derived: Settings  # the values that do not depend on the step count
    steps_per_epoch: int

    @classmethod
    def create(
        cls, overrides: Settings, workload: Workload, count_epoch_steps: Callable[[Settings], int]
    ) -> "SchedulePlanner":
        derived = defaults.choose_model_shape(workload, overrides.get("max_minutes"))
        derived = derived | defaults.choose_batch_size(workload) | defaults.choose_validation(workload)
        derived["noise"] = defaults.DENOISING_NOISE if overrides.get("denoising") else None
        settings = merge_layers(derived, overrides)
        derived |= defaults.choose_optimizer(workload, workload.initial_d_model or settings["d_model"], overrides)
        return cls(overrides, workload, derived, count_epoch_steps(settings))

    @property
    def budget_seconds(self) -> float | None:
        return 60 * self.overrides["max_minutes"] if "max_minutes" in self.overrides else None

    @property
    def closing_steps(self) -> float:
        return defaults.estimate_closing_steps(self.workload, self.steps_per_epoch)

    def get_step_limit(self) -> int | None:
        """The lower of `max_steps` and `num_train_epochs`, if the user set either."""
        limits = [self.overrides["max_steps"]] if "max_steps" in self.overrides else []
        if "num_train_epochs" in self.overrides:
            limits.append(math.ceil(self.overrides["num_train_epochs"] * self.steps_per_epoch))
        return min(limits, default=None)

    def count_timed_steps(self, completed_steps: int, remaining_seconds: float, step_seconds: float) -> int:
        """The total step count that ends the run within `max_minutes`, at `step_seconds` a step from now on."""
        budget = self.budget_seconds or math.inf
        remaining_steps = defaults.count_steps_within(remaining_seconds, step_seconds, self.closing_steps, budget)
        step_count = max(completed_steps + max(remaining_steps, 1), MIN_TIMED_STEPS)
        return min(step_count, self.get_step_limit() or step_count)

    def build_config(self, step_count: int) -> TrainConfig:
        overrides, workload = self.overrides, self.workload
        d_model = workload.initial_d_model or merge_layers(self.derived, overrides)["d_model"]
        derived = self.derived | defaults.choose_regularization(
            workload, d_model, step_count, step_count / self.steps_per_epoch
        )
        derived |= defaults.choose_intervals(workload, step_count, self.steps_per_epoch, "max_minutes" in overrides)
        precision = workload.hardware.mixed_precision  # it already reflects the overrides
        settings = merge_layers(derived, overrides)
        settings |= {"max_steps": step_count, "bf16": precision == "bf16", "fp16": precision == "fp16"}
        if settings.get("eval_strategy") == "epoch":  # a checkpoint of an epoch's last step would miss its validation
            settings |= {"eval_strategy": "steps", "eval_steps": self.steps_per_epoch}
        if settings["metric_for_best_model"].removeprefix("eval_") not in ("loss", *METRIC_NAMES):
            raise PostNormError(f"metric_for_best_model must be loss or one of {', '.join(METRIC_NAMES)}")
        trainer_arguments = {name: value for name, value in settings.items() if name not in SCHEMA}
        return replace(TrainConfig.from_settings(settings), trainer_arguments=trainer_arguments)


def resolve_train_config(planner: SchedulePlanner, time_steps: Callable[[TrainConfig, float], Timing]) -> TrainConfig:
    """`time_steps` trains for a number of seconds. It is called only under `max_minutes`."""
    if (budget := planner.budget_seconds) is not None:
        timing = time_steps(planner.build_config(UNBOUNDED_STEPS), min(0.01 * budget, 10))
        return planner.build_config(planner.count_timed_steps(0, budget - timing.elapsed_seconds, timing.step_seconds))
    step_count = defaults.choose_step_count(planner.workload, planner.derived["optim"], planner.steps_per_epoch)
    return planner.build_config(planner.get_step_limit() or step_count)


def collect_settings(data_config: DataConfig, train_config: TrainConfig) -> Settings:
    """Both stages as one flat dictionary, which is the form of a recipe."""
    return data_config.to_settings() | train_config.to_settings() | dict(train_config.trainer_arguments)
