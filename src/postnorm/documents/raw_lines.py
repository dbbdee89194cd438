"""A file's lines exactly as stored, for adapters that change some lines and copy the rest."""

import io
from collections.abc import Iterator
from pathlib import Path

from ..text.compression import CHUNK_BYTES, open_decompressed
from ..text.lines import uses_cr_terminators


def read_raw_lines(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    """Numbered as text.lines numbers them, but with their terminators and any byte-order mark."""
    with open_decompressed(path) as file:
        start = file.read(CHUNK_BYTES).decode("latin-1")
    with open_decompressed(path) as file:
        # The format's own reader reports an invalid byte, with its line number.
        yield from io.TextIOWrapper(file, encoding, "surrogateescape", "" if uses_cr_terminators(start) else "\n")


def split_terminator(line: str) -> tuple[str, str]:
    content = line.rstrip("\r\n")
    return content, line[len(content) :]


def get_terminator(lines: list[str]) -> str:
    """The line terminator that a file uses."""
    return next(filter(None, (split_terminator(line)[1] for line in lines)), "\n")
