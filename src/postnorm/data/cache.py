"""Prepared data, kept in the datasets cache under a key made of everything that it depends on."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import datasets
import psutil
import tokenizers
from filelock import FileLock, Timeout

from ..errors import PostNormError
from ..files import commit_path, remove_path

if TYPE_CHECKING:
    from ..tokenization import PostNormTokenizer

SIZE_LIMIT_VARIABLE = "POSTNORM_CACHE_LIMIT_GB"
DEFAULT_SIZE_LIMIT_GB = 20.0
USERS_DIRECTORY = ".users"  # in each entry: one empty file for each process that has opened it, named by its id


def compute_digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:32]


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_tokenizer(tokenizer: "PostNormTokenizer") -> str:
    sides = [side.backend_tokenizer.to_str() for side in (tokenizer, tokenizer.target)]
    return compute_digest(sides, tokenizer.is_joint, tokenizer.special_tokens_map, tokenizer.model_max_length)


@cache
def hash_source_code() -> str:
    """A release that reads or tokenizes differently must not be served an earlier one's results."""
    from importlib.util import find_spec

    specs = (find_spec(f"postnorm.{name}") for name in ("data", "text", "tokenization"))
    directories = [Path(spec.origin).parent for spec in specs if spec and spec.origin]
    paths = [path for directory in directories for path in sorted(directory.rglob("*.py"))]
    return compute_digest(tokenizers.__version__, list(map(hash_file, paths)))


def create_cache_directory() -> Path:
    directory = Path(datasets.config.HF_DATASETS_CACHE, "postnorm")
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def get_or_build_entry(key: Any, build: Callable[[Path], object]) -> Path:
    """The directory for `key`. If there is none yet, one process fills it with `build` while any others wait."""
    size_limit = _get_size_limit()
    entry = create_cache_directory() / compute_digest(hash_source_code(), key)
    with FileLock(entry.with_suffix(".lock")):
        if is_new := not entry.exists():
            partial_entry = entry.with_suffix(".partial")
            remove_path(partial_entry)
            partial_entry.mkdir(mode=0o700)  # it holds the user's corpus
            try:
                build(partial_entry)
                commit_path(partial_entry, entry)
            finally:
                remove_path(partial_entry)
        (entry / USERS_DIRECTORY).mkdir(exist_ok=True)
        (entry / USERS_DIRECTORY / str(os.getpid())).touch()
        os.utime(entry)
    if is_new:
        evict_entries(entry.parent, size_limit)
    return entry


def evict_entries(cache_directory: Path, size_limit: float) -> None:
    """Delete entries, least recently used first, until at most `size_limit` bytes are left or the rest are in use."""
    entries = []
    for entry in cache_directory.iterdir():
        with suppress(FileNotFoundError):  # another process may be evicting too
            if entry.is_dir() and len(entry.stem) == 32:
                entries.append((entry.stat().st_mtime, sum(path.stat().st_size for path in entry.iterdir()), entry))
    total_size = sum(size for _, size, _ in entries)
    for _, size, entry in sorted(entries):
        if total_size <= size_limit:
            return
        with suppress(Timeout, OSError), FileLock(entry.with_suffix(".lock"), timeout=0):
            if not any(psutil.pid_exists(int(path.name)) for path in (entry / USERS_DIRECTORY).glob("[0-9]*")):
                # After the rename, an interrupted deletion leaves no incomplete entry under a valid name.
                remove_path(entry.replace(entry.with_suffix(".partial")))
                total_size -= size


def _get_size_limit() -> float:
    value = os.environ.get(SIZE_LIMIT_VARIABLE) or DEFAULT_SIZE_LIMIT_GB
    try:
        return 1e9 * float(value)
    except ValueError:
        raise PostNormError(f"{SIZE_LIMIT_VARIABLE} must be a number of gigabytes, not {value!r}") from None
