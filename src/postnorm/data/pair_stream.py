"""A table's rows as (source, target) pairs."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from ..errors import PostNormError
from ..text.fields import join_fields
from ..text.lines import format_excerpt
from .columns import ColumnSelection, Languages, ReadOptions, build_columns, select_columns
from .formats.delimited import get_usual_width, strip_trailing_empty_cells
from .formats.lexicon import are_slashed_lists, split_slashed_list
from .formats.table import MISSING_FIELD, Table, is_missing
from .header import Header, find_header

type Pair = tuple[str, str]
type NumberedPair = tuple[int, str, str]  # with the number of its line or row in the user's file

EMPTY_SIDE = "with an empty side"


@dataclass
class PairStream:
    name: str
    numbered_pairs: Iterable[NumberedPair]
    languages: Languages = (None, None)
    notes: list[str] = field(default_factory=list)  # what was inferred, for the user to check; grows as pairs are read
    skipped: Counter[str] = field(default_factory=Counter)  # by reason; grows as pairs are read
    is_positional: bool = False  # nothing but their order says which side is the source
    source_fields: list[str] | None = None
    data_columns: list[str] | None = None


def format_skipped(skipped: Mapping[str, int]) -> list[str]:
    return [f"{count:,} skipped {reason}" for reason, count in skipped.items() if count]


def extract_pairs(table: Table, options: ReadOptions) -> PairStream:
    header = find_header(table, options.header, options.get_requested_names(), options.infer_layout)
    rows = [cells for number, cells in table.peek_text_rows(header.row_number) if number > header.row_number]
    rows = [cells for cells in rows if any(cell.strip() for cell in cells)]
    if table.column_names is not None and not table.peek_rows(1):
        return PairStream(table.name, [], skipped=table.skipped)
    filled_width = max(len(header.names), get_usual_width(map(strip_trailing_empty_cells, rows)), 2)
    width = max(filled_width, get_usual_width(rows))
    is_unnamed = not (header.names or options.source_column or options.target_column)
    if is_unnamed and ((table.is_positional and width == 2) or not options.infer_layout):
        selection = ColumnSelection([0], 1, (None, None), is_positional=True)
    else:
        columns = build_columns(header.names, rows, width, table.is_bilingual)
        selection = select_columns(columns, options, table.name, table.is_bilingual)

    notes = [*([] if table.is_positional else [table.format_name]), *selection.notes]
    if header.row_number:
        first_row = f"pairs start at {table.row_unit} {header.row_number + 1}"
        notes.append(first_row + (" (--header 0 reads the header as a pair)" if header.names else ""))
    reader = _RowReader(table, header, selection, filled_width, width, options, notes)
    numbered_pairs = reader.read_typed_rows() if table.has_typed_cells else reader.read_text_rows()
    targets = [cells[selection.target_index] for cells in rows if selection.target_index < len(cells)]
    if options.clean_lexicons and are_slashed_lists(targets):
        notes.append("each pronunciation between slashes is one target")
        numbered_pairs = (
            (number, word, one) for number, word, cell in numbered_pairs for one in split_slashed_list(cell)
        )
    return PairStream(
        table.name,
        numbered_pairs,
        selection.languages,
        notes,
        table.skipped,
        selection.is_positional,
        selection.source_fields,
        selection.data_columns,
    )


@dataclass
class _RowReader:
    table: Table
    header: Header
    selection: ColumnSelection
    filled_width: int  # the usual number of cells, without empty ones at the end
    width: int
    options: ReadOptions
    notes: list[str]

    def read_text_rows(self) -> Iterator[NumberedPair]:
        source_indices, target_index = self.selection.source_indices, self.selection.target_index
        source_index, has_fields = source_indices[0], len(source_indices) > 1
        min_width, header_row = max(*source_indices, target_index) + 1, self.header.row_number
        max_plain_width = max(self.filled_width, min_width)
        skips_repeats = self.options.infer_layout and header_row and len(self.header.names) >= min_width
        header_target = self.header.names[target_index] if skips_repeats else None
        extra_cell_count = 0
        for number, cells in self.table.rows:
            if number <= header_row:
                continue
            if not min_width <= len(cells) <= max_plain_width:
                if not (filled_count := len(strip_trailing_empty_cells(cells))):
                    continue
                if len(cells) < min_width or (len(cells) > self.width and filled_count > self.filled_width):
                    raise self._build_width_error(number, cells)
                extra_cell_count += filled_count > max_plain_width
            source = join_fields([cells[index] for index in source_indices]) if has_fields else cells[source_index]
            target = cells[target_index]
            if target == header_target and cells[source_index].lstrip("\ufeff") == self.header.names[source_index]:
                self.table.skipped["as a repeated header"] += 1
            elif source.strip() or any(cell.strip() for cell in cells):
                yield number, source, target
        if extra_cell_count:
            self.notes.append(f"{extra_cell_count:,} row(s) with extra cells, which are ignored")

    def read_typed_rows(self) -> Iterator[NumberedPair]:
        indices = [*self.selection.source_indices, self.selection.target_index]
        source_index, target_index, has_fields = indices[0], indices[-1], len(indices) > 2
        for number, cells in self.table.rows:
            if number <= self.header.row_number:
                continue
            if len(cells) != self.width and not max(indices) < len(cells) < self.width:
                raise self._build_width_error(number, cells)
            if type(cells[source_index]) is type(cells[target_index]) is str and not has_fields:
                yield number, cells[source_index], cells[target_index]
                continue
            for *fields, target in product(*(self._convert_cell(cells, index, number) for index in indices)):
                yield number, join_fields(fields) if has_fields else fields[0], target

    def _convert_cell(self, cells: list[Any], index: int, number: int) -> list[str]:
        """The texts in a cell: one, unless it is a list of alternatives."""
        value, location = cells[index], self.table.format_location(number)
        if value is MISSING_FIELD:
            raise PostNormError(f"{location}: no field {(self.table.column_names or [])[index]!r}")
        value = value.tolist() if hasattr(value, "tolist") else value
        texts = [convert_to_text(one, location) for one in (value if isinstance(value, list | tuple) else [value])]
        if len(texts) < 2 or self.options.list_values == "tokens":
            return [" ".join(texts)]
        if self.options.list_values is None:
            raise PostNormError(
                f"{location}: expected text, found the list {format_excerpt(str(value))}. Pass --list_values tokens "
                "to join its items with spaces, or --list_values alternatives to make a pair of each."
            )
        return texts

    def _build_width_error(self, number: int, cells: list[Any]) -> PostNormError:
        separator = self.table.separator
        if separator is None:
            expected, found, row_text = "values", len(cells), str(cells)
        else:
            expected, row_text = f"columns separated by {separator!r}", separator.join(cells)
            found = len(strip_trailing_empty_cells(cells))
        return PostNormError(
            f"{self.table.format_location(number)}: expected {self.filled_width} {expected}, "
            f"found {found}: {format_excerpt(row_text)}"
        )


def convert_to_text(value: Any, location: str) -> str:
    if is_missing(value):
        return ""
    if isinstance(value, dict | list | tuple | set | bytes | bool):
        raise PostNormError(f"{location}: expected text, found {format_excerpt(str(value))}")
    return f"{value:.15g}" if isinstance(value, float) else str(value)
