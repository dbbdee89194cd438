"""TSV and CSV. Each row is copied as it was, and the new cells follow it."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice, pairwise, tee
from pathlib import Path
from typing import Any, BinaryIO

from ..data.formats import read_first_lines
from ..data.formats.delimited import read_delimited, uses_csv_quoting
from ..data.formats.table import Row
from ..data.header import is_header_row
from ..errors import PostNormError
from ..text.compression import get_extension
from .raw_lines import read_raw_lines, split_terminator
from .session import Session
from .table_columns import TableLayout, TableOptions


def translate_delimited(path: Path, output: BinaryIO, session: Session, options: TableOptions) -> None:
    first_lines, is_csv = read_first_lines(path), get_extension(path) == ".csv"
    is_header = partial(is_header_row, requested_names=options.get_requested_names())
    table = read_delimited(path, "csv" if is_csv else "tsv", first_lines, is_header, allows_one_column=True)
    layout, separator = TableLayout.detect(table, options, session), table.separator or "\t"
    is_quoted = separator != "\t" or uses_csv_quoting(path, first_lines)
    format_cell = partial(_quote_cell, separator=separator) if is_quoted else _flatten_cell
    are_columns_new = min(layout.result_indices) >= layout.width

    raw_lines = read_raw_lines(path)
    first_number = table.peek_rows(1)[0][0]
    output.write("".join(islice(raw_lines, first_number - 1)).encode())  # Excel's "sep=" line
    rows, following_rows = tee(table.rows)
    translated_rows = layout.translate_rows(rows, session)
    for ((number, cells), values), line_count in zip(translated_rows, _count_lines(following_rows), strict=True):
        record = next(raw_lines) if line_count == 1 else "".join(islice(raw_lines, line_count))
        if number >= layout.header.row_number and (values or any(cells)):
            if len(cells) > layout.width:
                raise PostNormError(f"{path}, line {number}: expected {layout.width} columns, found {len(cells)}")
            content, terminator = split_terminator(record)
            if are_columns_new:
                padding = separator * (layout.width + 1 - max(len(cells), 1))
                record = content + padding + separator.join(map(format_cell, values or ("", "", ""))) + terminator
            else:
                byte_order_mark = "\ufeff" if content.startswith("\ufeff") else ""
                filled_cells = _fill_cells(cells, values, layout)
                if filled_cells[: len(cells)] == cells:
                    record = separator.join([content, *map(format_cell, filled_cells[len(cells) :])]) + terminator
                else:
                    record = byte_order_mark + separator.join(map(format_cell, filled_cells)) + terminator
        output.write(record.encode())


def _count_lines(rows: Iterator[Row]) -> Iterator[int | None]:
    """The number of lines in each row. None, for the last row, means all that are left."""
    numbers = (number for number, _ in rows)
    return chain((next_number - number for number, next_number in pairwise(numbers)), [None])


def _fill_cells(cells: list[str], values: Sequence[Any] | None, layout: TableLayout) -> list[Any]:
    filled_cells = cells + [""] * (max(layout.width, max(layout.result_indices) + 1) - len(cells))
    for index, value in zip(layout.result_indices, values or (), strict=False):
        filled_cells[index] = value
    return filled_cells


def _quote_cell(value: Any, separator: str) -> str:
    text = str(value)
    if separator in text or '"' in text or "\n" in text or "\r" in text:
        return '"' + text.replace('"', '""') + '"'
    return text


def _flatten_cell(value: Any) -> str:
    return str(value).replace("\t", " ").replace("\n", " ")
