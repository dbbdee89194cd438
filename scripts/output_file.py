"""Opening the destination of --output."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from postnorm.errors import PostNormError
from postnorm.files import write_atomically


@contextmanager
def open_output(path: Path | None, input_paths: list[Path | None]) -> Iterator[TextIO]:
    """stdout if `path` is None. A regular file is replaced only when complete; a stream is written directly."""
    if path is None:
        yield sys.stdout
        sys.stdout.flush()
        return
    if path.is_file() and any(other and other.exists() and path.samefile(other) for other in input_paths):
        raise PostNormError("--output is the input file. Choose another name.")
    destination, descriptor = path.resolve(), find_open_descriptor(path)
    if descriptor is not None:
        with os.fdopen(os.dup(descriptor), "w", encoding="utf-8") as file:
            yield file
    elif path.is_dir() or not destination.parent.is_dir():
        raise PostNormError(f"--output {path} is not a file in an existing directory")
    elif path.exists() and not path.is_file():  # a named pipe or a device
        with path.open("w", encoding="utf-8") as file:
            yield file
    else:
        with write_atomically(destination) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
            if destination.exists():
                temporary_path.chmod(destination.stat().st_mode)
            yield file


def find_open_descriptor(path: Path) -> int | None:
    """The inherited descriptor that `path` names, as /dev/stdout and /dev/fd/3 do. Reopening it would truncate it."""
    for descriptor in [int(path.name)] if path.name.isdecimal() and path.parent.name == "fd" else [1, 2]:
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None
