"""A run's output directory: locking it, resuming in it, and committing the model. Users' own files there survive."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub.constants import HF_HOME

from ...data.mixture import Mixture
from ...errors import PostNormError
from ...files import apply_default_permissions, commit_path, remove_path, write_atomically
from ...hub import CARD_FILE
from ..config.recipes import RECIPE_FILE, format_recipe
from ..config.schema import Settings
from ..trainer.callbacks import log_info
from ..trainer.checkpoints import STAGING_DIRECTORY, list_checkpoints, wrap_save_errors
from ..trainer.distributed import is_main_process

# Marks an unfinished run. From the start of the commit, it lists the files that are the run's, as JSON.
MARKER_FILE = ".postnorm-run"
LOCK_FILE = f"{MARKER_FILE}.lock"
SETUP_FILES = {MARKER_FILE, RECIPE_FILE}  # written before the first step


class OutputDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        if (self.path / "config.json").exists():
            raise PostNormError(
                f"{self.path} already holds a finished model. Choose another --output_dir; to train this model "
                "further, name it with --init_from."
            )
        if self.path.exists() and (not self.path.is_dir() or self.has_foreign_files()):
            raise PostNormError(f"{self.path} already holds other files. Choose a new or empty --output_dir.")

    def list_names(self) -> set[str]:
        return {entry.name for entry in self.path.iterdir()}

    def has_foreign_files(self) -> bool:
        names = self.list_names() - {".DS_Store"}
        return bool(names) and MARKER_FILE not in names

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other runs. A run that ends with nothing to keep restores the directory's earlier state."""
        is_main, existed = is_main_process(), self.path.exists()
        if is_main:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / MARKER_FILE).touch()
        try:
            lock = FileLock(self.path / LOCK_FILE).acquire(timeout=0) if is_main else nullcontext()
        except Timeout:
            raise PostNormError(f"another run is training in {self.path} right now") from None
        try:
            with lock:
                yield
        finally:
            if is_main:
                remove_path(self.path / LOCK_FILE)
                if (names := self.list_names()) <= SETUP_FILES:
                    for path in [self.path / name for name in names] if existed else [self.path]:
                        remove_path(path)
                elif "config.json" in names:
                    remove_path(self.path / MARKER_FILE)

    def find_checkpoint(self, requested: str | bool | None) -> Path | None:
        """The checkpoint to resume from: the one named by `requested`, or else the latest here."""
        if isinstance(requested, str) and requested.lower() not in ("true", "false"):
            return Path(requested).expanduser()
        checkpoints = list_checkpoints(self.path)
        if not checkpoints and str(requested).lower() == "true":
            raise PostNormError(f"{self.path} holds no checkpoint to resume from")
        if checkpoints and str(requested).lower() == "false":
            raise PostNormError(f"{self.path} holds checkpoints. To start a new run, choose another --output_dir.")
        return checkpoints[-1] if checkpoints else None

    def write_setup_files(self, settings: Settings, mixture: Mixture) -> None:
        if not is_main_process():
            return
        with write_atomically(self.path / RECIPE_FILE) as temporary_path:
            temporary_path.write_text(format_recipe(settings), encoding="utf-8")
        path = self.get_dropped_pairs_path()
        if dropped_count := mixture.write_dropped_pairs(path):
            log_info(f"The {dropped_count:,} dropped pair(s) are listed in {path}. --filter_pairs false keeps them.")

    def get_dropped_pairs_path(self) -> Path:
        """Outside this directory: the pairs are training text, and any tool may upload or copy a model's directory."""
        resolved = self.path.resolve()
        path_hash = hashlib.sha256(bytes(resolved)).hexdigest()[:8]
        return Path(HF_HOME, "postnorm", "dropped-pairs", f"{resolved.name[:40]}-{path_hash}.jsonl")

    def commit_model(self, write_model: Callable[[Path], None], keep_checkpoints: bool) -> None:
        """Move config.json last: until it is there, the directory neither loads nor counts as finished."""
        staging_directory = self.path / STAGING_DIRECTORY
        remove_path(staging_directory)
        try:
            with wrap_save_errors(self.path):
                staging_directory.mkdir()
                write_model(staging_directory)
                apply_default_permissions(staging_directory)
                self.resolve_name_conflicts(staging_directory)
                for path in sorted(staging_directory.iterdir(), key=lambda path: path.name == "config.json"):
                    commit_path(path, self.path / path.name)
        finally:
            remove_path(staging_directory)
        if not keep_checkpoints:
            for checkpoint in list_checkpoints(self.path):
                remove_path(checkpoint)

    def resolve_name_conflicts(self, staging_directory: Path) -> None:
        """A user's README.md keeps its name. Any other file of theirs is renamed, since the model needs that name."""
        own_names = {*json.loads((self.path / MARKER_FILE).read_text() or "[]"), RECIPE_FILE}
        foreign_names = self.list_names() - own_names
        for name in sorted({path.name for path in staging_directory.iterdir()} & foreign_names):
            stem, suffix = ("model_card", ".md") if name == CARD_FILE else (name, ".backup")
            candidates = (f"{stem}{f'-{number}' if number > 1 else ''}{suffix}" for number in count(1))
            new_name = next(candidate for candidate in candidates if candidate not in foreign_names)
            directory = staging_directory if name == CARD_FILE else self.path
            (directory / name).replace(directory / new_name)
            subject = "the model card is in" if name == CARD_FILE else "it was renamed to"
            log_info(f"{self.path / name} was not written by this run, so {subject} {new_name}")
        (self.path / MARKER_FILE).write_text(json.dumps([path.name for path in staging_directory.iterdir()]))
