"""Upgrades of stored dictionaries (config.json, recipes, run.json) to the current format. Imports no torch.

A format version increases when a key that is absent from an older file would otherwise change that file's meaning.
"""

from typing import Any

from .errors import PostNormError

CONFIG_FORMAT_VERSION = 1  # modeling/configuration_postnorm.py repeats it: remote code cannot import this module
RECIPE_FORMAT_VERSION = 3
RUN_RECORD_FORMAT_VERSION = 3

# For each recipe version, the values that disable the features that it added. An older recipe is completed with them.
DISABLED_FEATURES: dict[int, dict[str, Any]] = {
    2: {
        "augment_data": False,
        "clean_lexicons": False,
        "filter_pairs": False,
        "holdout_unit": "sources",
        "infer_layout": False,
        "list_values": "tokens",
        "sequence_packing": False,
        "split_digits": False,
    },
    3: {"cpu_kernels": False, "replay_fraction": 0.0, "synthetic_fraction": 0.0},
}


def get_format_version(stored: dict[str, Any], current_version: int, file_name: str) -> int:
    """The version of `stored`. A file without one was written by a user, for the current format."""
    version = stored.get("format_version", current_version)
    if type(version) is not int or version < 1:
        raise PostNormError(f"{file_name}: format_version must be a positive integer, not {version!r}")
    if version > current_version:
        raise PostNormError(
            f"{file_name} has format_version {version}, so it was written by a later postnorm: this one reads "
            f"versions up to {current_version}. Upgrade postnorm."
        )
    return version


def migrate_model_config(config: dict[str, Any], source_is_subwords: bool) -> dict[str, Any]:
    """The contents of config.json in the current format, with `split_sentences` always a bool."""
    get_format_version(config, CONFIG_FORMAT_VERSION, "config.json")
    migrated = config | {"format_version": CONFIG_FORMAT_VERSION}
    if config.get("split_sentences") is None:
        # Before this key existed, `postnorm train` (which sets output_length_ratio) used subwords only for sentences.
        migrated["split_sentences"] = config.get("output_length_ratio") is not None and source_is_subwords
    return migrated


def migrate_recipe(recipe: dict[str, Any], file_name: str) -> dict[str, Any]:
    """The settings of a recipe in the current format, without `format_version`."""
    version = get_format_version(recipe, RECIPE_FORMAT_VERSION, file_name)
    settings = {name: value for name, value in recipe.items() if name != "format_version"}
    for later_version in range(version + 1, RECIPE_FORMAT_VERSION + 1):
        settings = DISABLED_FEATURES[later_version] | settings
    return settings


def migrate_run_record(record: dict[str, Any], file_name: str) -> dict[str, Any]:
    """A checkpoint's run.json in the current format."""
    version = get_format_version(record, RUN_RECORD_FORMAT_VERSION, file_name)
    if version == 1:
        record = {"inputs": record["inputs"], "overrides": record["asked"], "settings": record["settings"]}
    settings = migrate_recipe(record["settings"] | {"format_version": version}, file_name)
    return record | {"settings": settings, "format_version": RUN_RECORD_FORMAT_VERSION}
