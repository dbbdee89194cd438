"""Checkpoints that are either complete or absent, and that hold no training arguments."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import Seq2SeqTrainer
from transformers.trainer import TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from ...errors import PostNormError
from ...files import commit_path, remove_path

STAGING_DIRECTORY = "_unfinished"


def list_checkpoints(directory: str | Path) -> list[Path]:
    """Oldest first. Trainer's own listing also matches a user's `checkpoint-100-backup`, and would delete it."""
    checkpoints = [
        path
        for path in Path(directory).glob("checkpoint-*")
        if re.fullmatch(r"checkpoint-[0-9]+", path.name) and (path / TRAINER_STATE_NAME).is_file()
    ]
    return sorted(checkpoints, key=lambda path: int(path.name.removeprefix("checkpoint-")))


@contextmanager
def wrap_save_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # torch, safetensors and tokenizers each raise their own type
        raise PostNormError(
            f"could not save in {directory} ({error}). If the disk is full, free some space and run the same command: "
            "the earlier checkpoints are intact."
        ) from error


@contextmanager
def override_attributes(target: object, **values: Any) -> Iterator[None]:
    previous = {name: getattr(target, name) for name in values}
    vars(target).update(values)
    try:
        yield
    finally:
        vars(target).update(previous)


class AtomicCheckpointTrainer(Seq2SeqTrainer):
    """Trainer writes a checkpoint in place, and resumes from a partial one. This one stages it, then renames it."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.checkpoint_writers: list[Callable[[Path], None]] = []  # each adds files to a staged checkpoint
        self.checkpoint_limit = self.args.save_total_limit

    def train(self, resume_from_checkpoint: Any = None, *others: Any, **options: Any) -> Any:
        def ignore_tied_weights(module: Any, incompatible_keys: Any) -> None:
            """A tied weight is saved once, and Trainer would report its other names as missing."""
            tied = {name for pair in module.all_tied_weights_keys.items() for name in pair}
            incompatible_keys.missing_keys[:] = [name for name in incompatible_keys.missing_keys if name not in tied]

        self.checkpoint_limit = self.args.save_total_limit
        hook = self.model.register_load_state_dict_post_hook(ignore_tied_weights)
        # With no limit in the arguments, Trainer deletes nothing: rotate_checkpoints does that.
        with hook, override_attributes(self.args, save_total_limit=None):
            result = super().train(resume_from_checkpoint, *others, **options)
        if self.args.should_save and self.checkpoint_limit == 1 and self.state.best_model_checkpoint:
            best = Path(self.state.best_model_checkpoint)
            for checkpoint in set(list_checkpoints(best.parent)) - {best}:
                remove_path(checkpoint)
        return result

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call=True)
        if self.args.should_save:  # a pickle that holds local paths and any Hub token, and that nothing reads
            Path(output_dir or self.args.output_dir, TRAINING_ARGS_NAME).unlink(missing_ok=True)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub("Model save")

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        checkpoint = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        staging_directory = Path(self.args.output_dir, STAGING_DIRECTORY)
        if self.args.should_save:
            remove_path(staging_directory)
        self.accelerator.wait_for_everyone()
        try:
            with wrap_save_errors(checkpoint.parent):
                # A checkpoint holds pickles, so it is never pushed.
                with override_attributes(self.args, output_dir=str(staging_directory), push_to_hub=False):
                    staged = Path(self._get_output_dir(trial), checkpoint.name)
                    super()._save_checkpoint(model, trial)
                self.accelerator.wait_for_everyone()  # each process adds its own random state
                if self.state.best_model_checkpoint == str(staged):
                    self.state.best_model_checkpoint = str(checkpoint)
                if self.args.should_save:
                    self.commit_checkpoint(staged, checkpoint)
        finally:
            if self.args.should_save:
                remove_path(staging_directory)
        self.accelerator.wait_for_everyone()
        if self.args.push_to_hub and self.args.hub_strategy != "end":
            self.push_to_hub(f"Training in progress, step {self.state.global_step}")

    def commit_checkpoint(self, staged: Path, checkpoint: Path) -> None:
        self.state.save_to_json(staged / TRAINER_STATE_NAME)
        for write_files in self.checkpoint_writers:
            write_files(staged)
        checkpoint.parent.mkdir(exist_ok=True)
        if (checkpoint / TRAINER_STATE_NAME).exists():  # from a run that went past the checkpoint that was resumed
            checkpoint.replace(staged.with_name("replaced"))
        commit_path(staged, checkpoint)
        self.rotate_checkpoints(checkpoint)

    def rotate_checkpoints(self, latest: Path) -> None:
        """Delete the oldest checkpoints over `save_total_limit`, but never the latest or the best."""
        if not self.checkpoint_limit or self.checkpoint_limit < 0:
            return
        checkpoints = list_checkpoints(latest.parent)
        deletable = [path for path in checkpoints if path != latest and str(path) != self.state.best_model_checkpoint]
        for path in deletable[: max(len(checkpoints) - self.checkpoint_limit, 0)]:
            remove_path(path)
