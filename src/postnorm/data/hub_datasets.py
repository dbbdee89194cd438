"""One split of a data set on the Hub."""

import re
from pathlib import Path
from typing import Any

from ..errors import PostNormError
from .formats import FORMAT_BY_EXTENSION

HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.@+-]+))?")
FILE_EXTENSION = re.compile(r"\.(tsv|txt|dict|bz2|zst|zip|\w\w)$", re.IGNORECASE)
SPLIT_ALIASES = {"validation": ("validation", "valid", "val", "dev"), "test": ("test", "devtest")}


def is_hub_name(name: str) -> bool:
    """Whether `name` is `owner/name` or `owner/name:config`, and not a path, even to a missing file."""
    path = Path(name)
    is_local = path.exists() or path.parent.is_dir() or path.suffix.lower() in FORMAT_BY_EXTENSION
    return bool(HUB_NAME.fullmatch(name)) and not is_local and not FILE_EXTENSION.search(name.partition(":")[0])


def find_split_name(split: str, available: list[str], dataset_name: str) -> str:
    for alias in SPLIT_ALIASES.get(split, (split,)):
        if alias in available:
            return alias
    raise PostNormError(f"{dataset_name} has no {split!r} split. It has {', '.join(map(repr, available))}.")


def load_hub_dataset(name: str, split: str, config_name: str | None, token: str | None) -> Any:
    import datasets

    repo_id, _, own_config_name = name.partition(":")
    config_name = own_config_name or config_name
    try:
        if split == "train":
            return datasets.load_dataset(repo_id, config_name, split=split, token=token)
        # load_dataset downloads every split, even if one is requested, unless it is given that split's files.
        data_files = datasets.load_dataset_builder(repo_id, config_name, token=token).config.data_files
        if not data_files:  # offline, from the datasets cache
            return datasets.load_dataset(repo_id, config_name, split=split, token=token)
        split = find_split_name(split, list(map(str, data_files)), name)
        split_files = {split: list(data_files[split])}
        return datasets.load_dataset(
            repo_id, config_name, data_files=split_files, split=split, token=token, verification_mode="no_checks"
        )
    except PostNormError:
        raise
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        if "script" in str(error) and isinstance(error, RuntimeError):
            raise PostNormError(
                f"the Hub data set {repo_id} needs a loading script, which the datasets library no longer runs. "
                "Use a Parquet copy of it, or download its files and give their paths."
            ) from error
        raise PostNormError(f"{name} is not a file, and did not load as a Hub data set: {error}") from error
