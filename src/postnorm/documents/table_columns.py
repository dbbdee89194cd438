"""Which cells of a table are translated, and which columns receive the results."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ..data.column_content import Content
from ..data.columns import Column, build_columns, find_columns, find_language_column
from ..data.formats.delimited import TITLE_ROWS, strip_trailing_empty_cells
from ..data.formats.table import Row, Table, format_cell
from ..data.header import Header, find_header, parse_column_name
from ..errors import PostNormError
from ..text.fields import join_fields
from .session import Item, Session

DEFAULT_TARGET_NAME = "translation"
RESULT_SUFFIXES = ("", "_score", "_flags")


@dataclass(frozen=True)
class TableOptions:
    source_column: str | None = None  # a name or a number from 1, or several with commas between
    target_column: str | None = None  # a new column's name, or an existing column whose empty cells are filled
    header: int | None = None  # the header's line number; 0 for none
    dataset_config: str | None = None  # a spreadsheet's sheet

    def get_requested_names(self) -> list[str]:
        names = (name.strip().casefold() for name in str(self.source_column or "").split(","))
        return [name for name in names if name and not name.isdecimal()]


@dataclass(frozen=True)
class TableLayout:
    header: Header
    width: int  # of the input
    source_indices: list[int]
    result_names: list[str]  # of the translation, the score and the flags
    result_indices: list[int]  # from `width` up for the columns that are new

    @classmethod
    def detect(cls, table: Table, options: TableOptions, session: Session) -> Self:
        header = _find_document_header(table, options)
        rows = [cells for number, cells in table.peek_text_rows(header.row_number) if number > header.row_number]
        width = max([len(header.names), *map(len, rows)])
        columns = build_columns(header.names, [cells for cells in rows if any(cells)], width, is_bilingual=False)
        target_name = str(options.target_column or DEFAULT_TARGET_NAME)
        if target_name.isdecimal():
            target = find_columns(target_name, columns, table.name)[0]
            target_name = target.header or target_name
        indices = {(column.header or str(column.index + 1)).casefold(): column.index for column in columns}
        result_names = [target_name + suffix for suffix in RESULT_SUFFIXES]
        new_indices = iter(range(width, width + len(result_names)))
        result_indices = [
            indices[name] if name in indices else next(new_indices) for name in map(str.casefold, result_names)
        ]
        headers = {column.index: column.header for column in columns}
        result_names = [headers.get(index) or name for index, name in zip(result_indices, result_names, strict=True)]

        if options.source_column:
            sources = find_columns(options.source_column, columns, table.name)
        else:
            sources = [_find_source([one for one in columns if one.index not in result_indices], table.name, session)]
            session.summary.notes.append(f"the source is column {sources[0].label!r}")
        if any(column.index in result_indices for column in sources):
            raise PostNormError(f"{table.name}: {target_name!r} is the source column. Give another --target_column.")
        if not header.names and table.column_names is None and options.header is None:
            session.summary.notes.append("no header was found (--header 1 makes the first row one)")
        return cls(header, width, [column.index for column in sources], result_names, result_indices)

    def translate_rows(self, rows: Iterable[Row], session: Session) -> Iterator[tuple[Row, Sequence[Any] | None]]:
        """Each row with the values for `result_indices`, or None if it has no source or already has a translation."""
        source_index, target_index = self.source_indices[0], self.result_indices[0]

        def generate_items() -> Iterator[Item[Row]]:
            for row in rows:
                number, cells = row
                if len(self.source_indices) > 1:
                    source = join_fields(
                        [
                            format_cell(cell)
                            for index in self.source_indices
                            for cell in cells[index : index + 1] or [""]
                        ]
                    )
                else:
                    source = cells[source_index] if source_index < len(cells) else ""
                    if isinstance(source, list | dict):
                        raise PostNormError(
                            f"{session.name}, row {number}: expected text, found a {type(source).__name__}"
                        )
                    source = source if type(source) is str else format_cell(source)
                if number <= self.header.row_number or not source.strip():
                    yield Item(number, (), row)
                elif target_index < min(len(cells), self.width) and format_cell(cells[target_index]).strip():
                    session.summary.kept_count += 1
                    yield Item(number, (), row)
                else:
                    yield Item(number, (source,), row)

        header_number = self.header.row_number if self.header.names else None
        for row, results in session.translate_items(generate_items()):
            if results:
                yield row, (results[0].text, round(results[0].score, 4), " ".join(results[0].flags))
            else:
                yield row, self.result_names if row[0] == header_number else None

    def get_existing_values(self, row: Row) -> list[Any]:
        """What a row already has at `result_indices`."""
        return [row[1][index] if index < self.width else None for index in self.result_indices]


def _find_document_header(table: Table, options: TableOptions) -> Header:
    """Unlike a corpus, a document may have one column, and any names."""
    requested_names = options.get_requested_names()
    if table.column_names is not None:
        return Header(table.column_names, 0)
    if options.header is None:
        first_rows = [(number, cells) for number, cells in table.peek_rows(TITLE_ROWS) if any(map(str.strip, cells))]
        for number, cells in first_rows:
            if requested_names and {cell.strip().casefold() for cell in cells}.issuperset(requested_names):
                return Header(cells, number)
        if first_rows and all(len(strip_trailing_empty_cells(cells)) == 1 for _, cells in first_rows):
            number, cells = first_rows[0]
            return Header(cells, number) if parse_column_name(cells[0]).role else Header([], 0)
    return find_header(table, options.header, requested_names)


def _find_source(columns: list[Column], table_name: str, session: Session) -> Column:
    if column := find_language_column(session.source_language, columns):
        return column
    filled = [column for column in columns if column.content is not Content.EMPTY]
    texts = [column for column in columns if column.is_text]
    for candidates in ([column for column in texts if column.name.role == "source"], texts, filled):
        if len(candidates) == 1:
            return candidates[0]
    labels = ", ".join(repr(column.label) for column in texts or filled)
    raise PostNormError(f"{table_name}: give the column to translate with --source_column. Its columns are {labels}.")
