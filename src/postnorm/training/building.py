"""From settings to objects: Trainer's arguments, the model and the trainer."""

import copy
import math
import tempfile
from dataclasses import dataclass, fields, replace
from pathlib import Path

from transformers import PrinterCallback, ProgressCallback, set_seed
from transformers.integrations import get_reporting_integration_callbacks

from ..errors import PostNormError, wrap_value_errors
from ..loading import resolve_device
from ..modeling import PostNormConfig, PostNormForConditionalGeneration
from .config.defaults import SOAP, Hardware, Workload
from .config.recipes import select_saved_settings
from .config.resolution import SchedulePlanner, Timing
from .config.schema import MODEL, VOCABULARY, DataConfig, Settings, TrainConfig, iter_group
from .corpora import TokenizedData
from .pretrained import PretrainedModel
from .trainer import soap
from .trainer.arguments import PostNormTrainingArguments
from .trainer.batch_plan import plan_batches
from .trainer.callbacks import log_info
from .trainer.distributed import all_reduce_max
from .trainer.time_budget import Clock, StepTimerCallback
from .trainer.validation import ValidatingTrainer

TRAINER_TYPES = {
    one.name: one.type for one in fields(PostNormTrainingArguments) if one.init and one.name != "output_dir"
}
DROPOUT_SETTINGS = ("dropout", "attention_dropout", "activation_dropout")
BATCH_SETTINGS = (
    "batch_tokens",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "sequence_packing",
    "noise",
)
DEVICE_SETTINGS = ("use_cpu", "bf16", "fp16", "ddp_backend", "ddp_timeout", "local_rank")


def get_device_settings(device: str | None) -> Settings:
    if device is None:
        return {}
    resolved = resolve_device(device)
    if resolved.index:
        raise PostNormError(
            f"a process trains on the first visible GPU. Select another with CUDA_VISIBLE_DEVICES={resolved.index}."
        )
    return {"use_cpu": resolved.type == "cpu"}


def check_fine_tuning_settings(settings: Settings, initial: PretrainedModel) -> None:
    fixed_names = {one.name for group in (MODEL, VOCABULARY) for one in iter_group(group)} - {
        *DROPOUT_SETTINGS,
        "max_length",
        "split_digits",
    }
    for name in sorted(fixed_names & settings.keys()):
        if settings[name] != getattr(initial.model.config, name, None):
            raise PostNormError(f"{name} cannot be set with --init_from: the model's own shape and tokenizer are kept")


@dataclass(frozen=True)
class TrainerFactory:
    """Builds the run's trainer, and the temporary ones that measure the hardware."""

    output_directory: Path
    data: TokenizedData
    initial: PretrainedModel | None
    clock: Clock

    def create_planner(self, settings: Settings, data_config: DataConfig) -> SchedulePlanner:
        args = self.build_arguments({name: settings[name] for name in DEVICE_SETTINGS if name in settings})
        initial_config = self.initial.model.config if self.initial else None
        workload = Workload(
            statistics=self.data.compute_statistics((initial_config and initial_config.output_length_ratio) or 0),
            hardware=Hardware(args.device.type, args.world_size, args.mixed_precision),
            is_sentences=data_config.is_sentences,
            initial_d_model=initial_config.d_model if initial_config else None,
        )
        return SchedulePlanner.create(settings, workload, self.count_epoch_steps)

    def count_epoch_steps(self, settings: Settings) -> int:
        args = self.build_arguments(
            {name: settings[name] for name in (*DEVICE_SETTINGS, *BATCH_SETTINGS) if name in settings}
        )
        batches, _ = plan_batches(args, self.data.blend.lengths, args.batch_tokens, args.train_batch_size)
        return math.ceil(len(batches) / self.data.blend.repeat_count / args.gradient_accumulation_steps)

    def time_steps(self, config: TrainConfig, seconds: float) -> Timing:
        """Train a temporary model for about `seconds`."""
        log_info("Timing a few steps")
        arguments = select_saved_settings(dict(config.trainer_arguments))
        arguments |= {name: value for name, value in config.trainer_arguments.items() if name in DEVICE_SETTINGS}
        arguments |= {"eval_strategy": "no", "eval_on_start": False, "load_best_model_at_end": False}
        with tempfile.TemporaryDirectory() as directory:
            factory = replace(self, output_directory=Path(directory))
            trainer = factory.build_trainer(replace(config, trainer_arguments=arguments))
            # SOAP updates its basis at each of its first steps, then periodically: skip the former and time the latter.
            step_counts = (soap.WARMUP_STEPS, soap.BASIS_UPDATE_INTERVAL) if config.optim == SOAP else ()
            trainer.add_callback(timer := StepTimerCallback(seconds, *step_counts))
            trainer.train()
        return Timing(timer.step_seconds, all_reduce_max(self.clock.get_elapsed_seconds(), trainer.args))

    def build_arguments(self, settings: Settings) -> PostNormTrainingArguments:
        defaults: Settings = {
            "eval_strategy": "steps" if "eval_steps" in settings else "no",
            "save_strategy": "steps" if "save_steps" in settings else "no",
            "save_total_limit": 2,
            "logging_steps": min(max(settings.get("max_steps", 0) // 200, 5), 100),
            "greater_is_better": not settings.get("metric_for_best_model", "").endswith(("loss", "error_rate")),
            "hub_strategy": "end",
            "disable_tqdm": False,
        }
        arguments = defaults | {name: value for name, value in settings.items() if name in TRAINER_TYPES}
        with wrap_value_errors():
            return PostNormTrainingArguments(str(self.output_directory), **arguments)

    def build_model(self, config: TrainConfig) -> PostNormForConditionalGeneration:
        tokenizer = self.data.tokenizer
        source_size, target_size = len(tokenizer), len(tokenizer.target)
        config_names = {one.name for one in fields(PostNormConfig)}
        values = {name: value for name, value in config.to_settings().items() if name in config_names}
        values |= self.data.config_fields
        set_seed(config.seed)
        with wrap_value_errors():
            if self.initial is None:
                values |= {"vocab_size": target_size, "source_vocab_size": None if tokenizer.is_joint else source_size}
                model = PostNormForConditionalGeneration(PostNormConfig(**values))
            else:
                model_config = copy.deepcopy(self.initial.model.config)
                model_config.update(values)  # layers read their dropout rates when they are built
                model = PostNormForConditionalGeneration(model_config)
                model.load_state_dict(self.initial.model.state_dict())
                model.generation_config = copy.deepcopy(self.initial.model.generation_config)
                model.resize_token_embeddings(
                    max(source_size, model.get_input_embeddings().num_embeddings), None, False
                )
                model.resize_decoder_token_embeddings(max(target_size, model_config.vocab_size), mean_resizing=False)
        model.generation_config.max_length = max(model.generation_config.max_length, 1 + tokenizer.model_max_length)
        return model

    def build_trainer(self, config: TrainConfig, hub_options: Settings | None = None) -> ValidatingTrainer:
        args = self.build_arguments(config.to_settings() | dict(config.trainer_arguments) | (hub_options or {}))
        try:
            reporters = [reporter() for reporter in get_reporting_integration_callbacks(args.report_to)]
        except (RuntimeError, ValueError) as error:  # its package is missing, or its name is wrong
            raise PostNormError(f"report_to: {error}") from error
        args.report_to = []
        trainer = ValidatingTrainer(
            self.build_model(config),
            args,
            train_dataset=self.data.blend.examples,
            epochs_per_pass=self.data.blend.repeat_count,
            validation_set=self.data.validation,
            saves_periodically=config.trainer_arguments.get("save_strategy") != "no",
            processing_class=self.data.tokenizer,
            callbacks=reporters,
        )
        trainer.remove_callback(PrinterCallback if args.disable_tqdm else ProgressCallback)
        return trainer
