"""The steps of a run:

options + recipe → overrides → corpus → DataConfig → tokenizer → token statistics → TrainConfig → model → artifacts
"""

import os
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..cards.document import normalize_license
from ..data.cache import hash_file
from ..data.readers import Data
from ..errors import PostNormError
from ..hub import create_repository
from ..loading import delay_progress_bars
from .artifacts.final_model import FinalModel
from .artifacts.output_directory import OutputDirectory
from .artifacts.run_record import RunRecord
from .artifacts.summary import describe_dry_run, describe_run
from .building import TRAINER_TYPES, TrainerFactory, check_fine_tuning_settings, get_device_settings
from .config.overrides import load_overrides
from .config.recipes import select_saved_settings
from .config.resolution import collect_settings, resolve_data_config, resolve_train_config
from .config.schema import DEFAULT_SEED, RunOptions, Settings
from .corpora import TextData, load_text_data, tokenize_data
from .ensemble import train_members
from .extra_pairs import ExtraPairs
from .fitting import fit_model
from .pretrained import PretrainedModel
from .replay import report_drift
from .trainer.callbacks import log_info
from .trainer.distributed import is_main_process
from .trainer.time_budget import Clock
from .vocabulary import build_tokenizer, load_tokenizer


@dataclass(frozen=True)
class RunRequest:
    train: Data
    valid: Data
    replay_data: Data
    unlabelled_data: str | Path | None
    init_from: str | Path | None
    teacher: str | Path | None
    revision: str | None  # of init_from
    token: str | None
    overrides: Settings
    options: RunOptions

    def load_models(self) -> tuple[PretrainedModel | None, PretrainedModel | None]:
        initial = PretrainedModel.load(self.init_from, self.revision, self.token) if self.init_from else None
        if initial:
            check_fine_tuning_settings(self.overrides, initial)
        return initial, PretrainedModel.load(self.teacher, None, self.token) if self.teacher else None

    def get_card_options(self) -> Settings:
        return {
            "license": self.options.license,
            "init_from": self.init_from,
            "revision": self.revision,
            "token": self.token,
        }


@dataclass(frozen=True)
class TrainResult:
    output_dir: Path | None  # None after a dry run
    scores: dict[str, float]  # of the final weights, on the validation pairs
    settings: Settings  # as saved in recipe.yaml
    steps: int


def train(
    train: Data,
    output_dir: str | Path | None = None,
    valid: Data = None,
    *,
    recipe: str | Path | None = None,
    init_from: str | Path | None = None,
    teacher: str | Path | None = None,
    replay_data: Data = None,
    unlabelled_data: str | Path | None = None,
    device: str | None = None,
    revision: str | None = None,
    token: str | None = None,
    start_time: float | None = None,
    **options: Any,
) -> TrainResult:
    """Train a model on pairs and save it in `output_dir`. The same call resumes an interrupted run.

    `train`, `valid` and `replay_data` are each a file, two aligned files, a Hub data set's name, a
    `datasets.Dataset`, or a list of (source, target); or a dict of those by target language. `options` are the settings
    of docs/training.md, and override the recipe's. `max_minutes` counts from this call, or from `start_time`, a value
    of `time.monotonic()`.
    """
    clock = Clock(time.monotonic() if start_time is None else start_time)
    overrides = load_overrides(recipe, {"hub_token": token} | options | get_device_settings(device), TRAINER_TYPES)
    if "license" in overrides:
        overrides["license"] = normalize_license(overrides["license"])
    inputs = train, valid, replay_data, unlabelled_data, init_from, teacher
    request = RunRequest(*inputs, revision, token, overrides, RunOptions.from_settings(overrides))
    with ExitStack() as stack:
        if request.options.dry_run:  # it takes the same steps, in a temporary directory
            output_dir = stack.enter_context(tempfile.TemporaryDirectory())
        if output_dir is None:
            raise PostNormError("--output_dir is required, except with --dry_run")
        directory = OutputDirectory(output_dir)
        with directory.acquire_lock(), delay_progress_bars():
            return run_pipeline(request, directory, clock)


def run_pipeline(request: RunRequest, directory: OutputDirectory, clock: Clock) -> TrainResult:
    hub_options = prepare_upload(request.options, request.overrides.get("hub_token"), directory.path)

    # On resuming, the stored settings replace the overrides, so both stages resolve as they did before.
    checkpoint = directory.find_checkpoint(request.options.resume_from_checkpoint)
    record = RunRecord.load(checkpoint) if checkpoint else None
    overrides = record.restore_settings(request.overrides) if record else request.overrides

    initial, teacher = request.load_models()
    text = load_text_data(request.train, request.valid, request.replay_data, overrides, initial, teacher, request.token)
    del teacher
    inputs = get_fingerprints(text, initial, request.unlabelled_data)
    if record:
        record.check_inputs(inputs)

    data_config = resolve_data_config(overrides, text.facts, initial.tokenizer.model_max_length if initial else None)
    tokenizer = load_tokenizer(checkpoint) if checkpoint else build_tokenizer(text.mixture, data_config, initial)
    seed, device = overrides.get("seed", DEFAULT_SEED), "cpu" if overrides.get("use_cpu") else None
    data = tokenize_data(text, data_config, tokenizer, initial, seed)
    extra_pairs = ExtraPairs(text, data, data_config, initial, seed, device)
    unlabelled_sources = extra_pairs.read_unlabelled_sources(request.unlabelled_data)

    factory = TrainerFactory(directory.path, extra_pairs.blend_for_training(), initial, clock)
    planner = factory.create_planner(overrides, data_config)
    train_config = resolve_train_config(planner, factory.time_steps)
    settings = select_saved_settings(collect_settings(data_config, train_config))
    if request.options.dry_run:
        print(describe_dry_run(text, factory, planner, train_config, settings))
        return TrainResult(None, {}, settings, 0)

    directory.write_setup_files(settings, text.mixture)
    if data_config.ensemble_size > 1:  # the run's own model then continues from the first member
        members = train_members(factory, planner, train_config, settings, inputs)
        factory = replace(factory, data=extra_pairs.blend_for_student(members, unlabelled_sources), initial=members[0])
    trainer = factory.build_trainer(train_config, hub_options)
    log_info(describe_run(trainer, settings))
    record = record or RunRecord.create(inputs, overrides, settings)
    train_config, scores = fit_model(trainer, train_config, planner, record, clock)

    settings = collect_settings(data_config, train_config)
    FinalModel(trainer, text, factory.data, settings, scores, request.get_card_options()).save(directory)
    if initial and is_main_process():
        report_drift(initial, trainer.model, tokenizer, extra_pairs.replay)
    return TrainResult(directory.path, scores, select_saved_settings(settings), trainer.state.global_step)


def get_fingerprints(
    text: TextData, initial: PretrainedModel | None, unlabelled_data: str | Path | None
) -> dict[str, Any]:
    """What must not change when a run resumes, besides its settings. The keys are stored in run.json."""
    return {
        "training data": text.train.fingerprint,
        "validation data": text.validation.fingerprint,
        "--replay_data": text.replay and [corpus.fingerprint for corpus in text.replay.train],
        "--unlabelled_data": unlabelled_data and hash_file(Path(unlabelled_data).expanduser()),
        "--init_from model": initial and initial.weights_hash,
        "number of processes": int(os.environ.get("WORLD_SIZE", 1)),
    }


def prepare_upload(options: RunOptions, token: str | None, output_directory: Path) -> Settings:
    """Trainer's Hub arguments. The repository is created now, so that a refusal comes before any work."""
    if not options.push_to_hub or options.dry_run:
        return {}
    repo_id = options.hub_model_id or output_directory.resolve().name
    if is_main_process():
        create_repository(repo_id, private=options.hub_private_repo, token=token)
    return {"push_to_hub": True, "hub_model_id": repo_id, "hub_private_repo": options.hub_private_repo}
