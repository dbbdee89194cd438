"""Training the members of an ensemble, whose joint outputs the run's own model then learns."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..data.cache import compute_digest
from ..files import remove_path
from .artifacts.output_directory import OutputDirectory
from .artifacts.run_record import RunRecord
from .building import TrainerFactory
from .config.recipes import select_saved_settings
from .config.resolution import SchedulePlanner
from .config.schema import Settings, TrainConfig
from .fitting import fit_model
from .pretrained import PretrainedModel
from .trainer.callbacks import log_info

MEMBER_NAME = re.compile(r"member-\d+-[0-9a-f]{8}")


def train_members(
    factory: TrainerFactory, planner: SchedulePlanner, config: TrainConfig, settings: Settings, inputs: dict[str, Any]
) -> list[PretrainedModel]:
    """Each has the run's settings and another seed. A directory is named for all that its member depends on, so an
    interrupted run continues with the members that it has, and a run with other data or settings does not.
    """
    members, digest = [], compute_digest(select_saved_settings(settings), inputs)[:8]
    for number in range(1, settings["ensemble_size"] + 1):
        path = factory.output_directory / f"member-{number}-{digest}"
        if not (path / "config.json").exists():
            log_info(f"Training member {number} of {settings['ensemble_size']}")
            member_config = replace(config, seed=(config.seed + number) % 2**32)
            train_member(replace(factory, output_directory=path), planner, member_config, inputs)
        members.append(PretrainedModel.load(path, None, None))
    return members


def train_member(
    factory: TrainerFactory, planner: SchedulePlanner, config: TrainConfig, inputs: dict[str, Any]
) -> None:
    directory = OutputDirectory(factory.output_directory)
    with directory.acquire_lock():
        trainer = factory.build_trainer(config)
        record = RunRecord(inputs, {}, config.to_settings(), checkpoint=directory.find_checkpoint(None))
        fit_model(trainer, config, planner, record, factory.clock)

        def write_model(path: Path) -> None:
            trainer.model.save_pretrained(path)
            trainer.processing_class.save_pretrained(path)

        if trainer.is_world_process_zero():
            directory.commit_model(write_model, keep_checkpoints=False)
        trainer.accelerator.wait_for_everyone()


def remove_members(output_directory: Path) -> None:
    for path in output_directory.iterdir():
        if MEMBER_NAME.fullmatch(path.name):
            remove_path(path)
