"""Recipes: YAML files of settings. The named ones are in this directory.

A recipe may come from anyone and may be published, so it says how to train and never where anything goes.
"""

from importlib.resources import files
from pathlib import Path

import yaml

from ....errors import PostNormError
from ....migrations import RECIPE_FORMAT_VERSION, migrate_recipe
from ..schema import Settings

RECIPE_FILE = "recipe.yaml"

# Prefixes of the settings that name a destination, a credential, a service or a file to load. A recipe cannot set them.
REFUSED_PREFIXES = (
    *("hub_", "push_to_hub", "report_to", "run_name", "project", "trackio_", "logging_dir", "output_dir", "license"),
    *("resume_from_checkpoint", "deepspeed", "fsdp", "accelerator_config", "parallelism_config", "generation_config"),
    *("ddp_", "local_rank", "dry_run"),
)
# Prefixes of the settings that do not affect the model. They are not saved, and may change when a run resumes.
UNSAVED_PREFIXES = (
    *REFUSED_PREFIXES,
    *("logging_", "log_", "disable_tqdm", "save_", "use_cpu", "dataloader_", "skip_memory_metrics"),
)


def read_recipe(recipe: str | Path) -> Settings:
    """The unvalidated settings of a named recipe or a file, migrated to the current format."""
    named = {path.name.removesuffix(".yaml"): path for path in files(__name__).iterdir() if path.name.endswith(".yaml")}
    path = named.get(str(recipe)) or Path(recipe).expanduser()
    if not path.is_file():
        raise PostNormError(f"recipe {str(recipe)!r} is neither a file nor one of {', '.join(sorted(named))}")
    try:
        settings = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise PostNormError(f"recipe {recipe} is not valid YAML: {error}") from None
    if not isinstance(settings, dict):
        raise PostNormError(f"recipe {recipe} must hold lines of `name: value`")
    if refused := [str(name) for name in settings if str(name).startswith(REFUSED_PREFIXES)]:
        raise PostNormError(
            f"recipe {recipe} sets {', '.join(refused)}. A recipe says how to train, and cannot say where data goes or "
            "what else to load. Remove the key; if you want its effect, pass it as an option."
        )
    return migrate_recipe(settings, f"recipe {recipe}")


def select_saved_settings(settings: Settings) -> Settings:
    """The settings that determine the model."""
    return {name: value for name, value in settings.items() if not name.startswith(UNSAVED_PREFIXES)}


def format_recipe(settings: Settings) -> str:
    saved = {"format_version": RECIPE_FORMAT_VERSION} | select_saved_settings(settings)
    has_lists = any(isinstance(value, list) for value in saved.values())
    return yaml.safe_dump(saved, sort_keys=False, allow_unicode=True, default_flow_style=None if has_lists else False)
