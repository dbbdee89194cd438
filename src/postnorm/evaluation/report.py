"""Writing one row for each test pair: as TSV, as JSON Lines, or as an offline page."""

import csv
import json
from collections.abc import Iterable
from importlib.resources import files
from os import PathLike
from pathlib import Path
from typing import Any, TextIO

from ..errors import PostNormError
from ..files import wrap_write_errors, write_atomically
from ..pages import render_page
from .result import Evaluation

FORMULA_PREFIXES = ("=", "+", "-", "@")


def write_tsv(evaluation: Evaluation, file: TextIO) -> None:
    writer = csv.writer(file, "excel-tab", lineterminator="\n")
    for index, row in enumerate(evaluation.iterate_rows()):
        if index == 0:
            writer.writerow(row)
        writer.writerow(map(format_cell, row.values()))


def format_cell(value: Any) -> str:
    """A spreadsheet evaluates a text that starts like a formula, unless an apostrophe precedes it."""
    if isinstance(value, str):
        return f"'{value}" if value.startswith(FORMULA_PREFIXES) else value
    return ",".join(value) if isinstance(value, list) else json.dumps(value)


def write_json_lines(evaluation: Evaluation, file: TextIO) -> None:
    file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in evaluation.iterate_rows())


def write_page(evaluation: Evaluation, file: TextIO) -> None:
    data = {"summary": str(evaluation), "rows": list(evaluation.iterate_rows())}
    file.write(render_page(files(__package__) / "page.html", data))


WRITERS = {".tsv": write_tsv, ".jsonl": write_json_lines, ".html": write_page}


def check_report_path(path: Path, inputs: Iterable[Any]) -> None:
    """Validate `path` before the translation starts. Of `inputs`, only paths and lists of paths are compared."""
    if path.suffix.lower() not in WRITERS:
        raise PostNormError(f"--output must end in one of {', '.join(WRITERS)}, not {path.name!r}")
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise PostNormError(f"--output {path} is not a regular file in a directory that exists")
    for data in inputs:
        for name in data[:100] if isinstance(data, list | tuple) else [data]:
            if isinstance(name, str | PathLike) and Path(name).expanduser().resolve() == path.resolve():
                raise PostNormError(f"--output {path} is one of the input files. Choose another name.")


def write_report(evaluation: Evaluation, path: Path) -> None:
    with (
        wrap_write_errors(path),
        write_atomically(path.resolve()) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        if path.exists():
            temporary_path.chmod(path.stat().st_mode)
        WRITERS[path.suffix.lower()](evaluation, file)
