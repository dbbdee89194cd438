"""run.json, in each checkpoint: what the run was given, what it chose, and on which data."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from ...errors import PostNormError
from ...migrations import RUN_RECORD_FORMAT_VERSION, migrate_run_record
from ..config.overrides import expand_aliases, merge_layers
from ..config.recipes import select_saved_settings
from ..config.schema import Settings

RECORD_FILE = "run.json"


@dataclass(frozen=True)
class RunRecord:
    inputs: dict[str, Any]  # fingerprints, by the name that an error message uses
    overrides: Settings
    settings: Settings  # as resolved before the first step
    # Of a run under max_minutes:
    schedule_revisions: list[Any] | None = None
    elapsed_seconds: float = 0.0

    checkpoint: Path | None = None  # the one that this record was loaded from; not stored

    @classmethod
    def create(cls, inputs: dict[str, Any], overrides: Settings, settings: Settings) -> Self:
        return cls(inputs, select_saved_settings(overrides), settings, [] if "max_minutes" in overrides else None)

    @classmethod
    def load(cls, checkpoint: Path) -> Self:
        path = checkpoint / RECORD_FILE
        if not path.is_file():
            raise PostNormError(f"{checkpoint} is not a checkpoint of postnorm train: it has no {RECORD_FILE}")
        try:
            stored = json.loads(path.read_bytes())
        except ValueError as error:
            raise PostNormError(f"{path} is not valid JSON: {error}") from None
        record = migrate_run_record(stored, str(path))
        del record["format_version"]
        for name in ("overrides", "settings"):
            record[name] = merge_layers(expand_aliases(select_saved_settings(record[name])))
        return cls(**record, checkpoint=checkpoint)

    def save(self, checkpoint: Path) -> None:
        stored = {"format_version": RUN_RECORD_FORMAT_VERSION} | asdict(self)
        del stored["checkpoint"]
        (checkpoint / RECORD_FILE).write_text(json.dumps(stored))

    def restore_settings(self, overrides: Settings) -> Settings:
        """The stored settings, with those of `overrides` that may change. Refuses any other change."""
        saved = select_saved_settings(overrides)
        # Naming a value that the run derived changes nothing. Its own recipe names them all, and no override.
        is_own_recipe = self.settings.keys() <= saved.keys() | {"bf16", "fp16"}
        previous = self.settings if is_own_recipe else self.settings | self.overrides
        names = saved.keys() if is_own_recipe else saved.keys() | self.overrides.keys()
        changes = [
            f"{name} was {previous.get(name, 'unset')} and is now {saved.get(name, 'unset')}"
            for name in sorted(names)
            if previous.get(name) != saved.get(name)
        ]
        refuse_changes(changes, self.checkpoint)
        return {name: value for name, value in overrides.items() if name not in saved} | self.settings

    def check_inputs(self, inputs: dict[str, Any]) -> None:
        refuse_changes(
            [f"the {name} changed" for name in inputs if self.inputs.get(name) != inputs[name]], self.checkpoint
        )


def refuse_changes(changes: list[str], checkpoint: Path | None) -> None:
    if changes:
        raise PostNormError(
            f"cannot resume from {checkpoint}: {'; '.join(changes)}. Run it as before, or choose a new --output_dir."
        )
