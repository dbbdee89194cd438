"""Atomic writes: a crash or a full disk never leaves a partial file under the destination's name."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import PostNormError

STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
RUST_ERRNO = re.compile(r"\(os error (\d+)\)")  # safetensors and tokenizers give the errno only in the message


def commit_path(temporary_path: Path, destination: Path) -> None:
    """Flush a finished file or directory to disk, then rename it to `destination`."""
    for path in [temporary_path, *temporary_path.rglob("*")]:
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
    temporary_path.replace(destination)


@contextmanager
def write_atomically(destination: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `destination` if the block succeeds."""
    temporary_path = destination.with_name(f".{destination.name}.{os.getpid()}.partial")
    try:
        yield temporary_path
        commit_path(temporary_path, destination)
    finally:
        remove_path(temporary_path)


@contextmanager
def create_directory_atomically(destination: Path) -> Iterator[Path]:
    """Yield a staging directory whose contents become those of `destination`, which must be new or empty."""
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise PostNormError(f"{destination} already exists and is not an empty directory. Choose another --output_dir.")
    stage = fill_empty_directory if destination.exists() else write_atomically
    with wrap_write_errors(destination), stage(destination.resolve()) as staging_directory:
        staging_directory.mkdir(parents=True)
        yield staging_directory
        apply_default_permissions(staging_directory)


@contextmanager
def fill_empty_directory(directory: Path) -> Iterator[Path]:
    """Stage inside `directory` and move the entries up. A rename cannot replace it on Windows, or if it is a mount."""
    staging_directory = directory / f".{os.getpid()}.partial"
    incomplete_paths = [staging_directory]
    try:
        yield staging_directory
        # Loaders read config.json first, so an interrupted move never leaves a model that appears complete.
        for path in sorted(staging_directory.iterdir(), key=lambda path: path.name == "config.json"):
            incomplete_paths.append(directory / path.name)
            commit_path(path, directory / path.name)
        incomplete_paths = [staging_directory]
    finally:
        for path in incomplete_paths:
            remove_path(path)


def apply_default_permissions(new_directory: Path) -> None:
    """Give each file the mode that the umask allows. safetensors creates files that only their owner can read."""
    file_mode = new_directory.stat().st_mode & 0o666
    for path in new_directory.rglob("*"):
        if path.is_file():
            path.chmod(file_mode)


@contextmanager
def wrap_write_errors(destination: Path) -> Iterator[None]:
    """Raise PostNormError when a library fails to write because the disk or the quota is full."""
    try:
        yield
    except Exception as error:
        rust_errno = RUST_ERRNO.search(str(error))
        error_number = int(rust_errno[1]) if rust_errno else getattr(error, "errno", None)
        if error_number not in STORAGE_ERRNOS:
            raise
        raise PostNormError(
            f"could not write {destination}: {os.strerror(error_number)}. Free disk space, or choose another path."
        ) from error


def remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
