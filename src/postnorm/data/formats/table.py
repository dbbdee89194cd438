"""What every format reader returns."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from ...errors import PostNormError
from ...text.lines import format_excerpt

type Row = tuple[int, list[Any]]  # the number of the line or row where it starts, from 1, and its cells

SAMPLE_ROWS = 1000  # dialects, field names and the content of columns are inferred from this many rows
MISSING_FIELD: Any = object()  # the cell for a field that a record lacks
UNTRANSLATED, FUZZY = "as untranslated", "as fuzzy or unreviewed"


@dataclass
class Table:
    name: str
    format_name: str
    rows: Iterator[Row]
    column_names: list[str] | None = None  # None if the format does not name them; one of the rows may then be a header
    row_unit: str = "line"
    separator: str | None = None
    has_typed_cells: bool = False  # cells may be numbers, None, lists or objects
    is_bilingual: bool = False  # each column is one language's text, and the first is the source
    is_positional: bool = False  # rows are tuples from a program, so none is a header
    skipped: Counter[str] = field(default_factory=Counter)  # entries left out, by reason; filled as rows are read

    def peek_rows(self, row_count: int = SAMPLE_ROWS) -> list[Row]:
        """The first rows, which stay in `rows`. A read error among them is raised when `rows` reaches it."""
        first_rows: list[Row] = []
        try:
            first_rows.extend(islice(self.rows, row_count))
        except PostNormError as error:
            if len(first_rows) < 2:
                raise
            self.rows = _raise_on_iteration(error)
        self.rows = chain(first_rows, self.rows)
        return first_rows

    def peek_text_rows(self, extra_row_count: int = 0) -> list[Row]:
        """The first rows, with every cell as text."""
        rows = self.peek_rows(SAMPLE_ROWS + extra_row_count)
        return [(number, list(map(format_cell, cells))) for number, cells in rows] if self.has_typed_cells else rows

    def format_location(self, row_number: int) -> str:
        return f"{self.name}, {self.row_unit} {row_number}"


def is_missing(value: Any) -> bool:
    """None, NaN, and pandas' NA and NaT."""
    if value is None or value is MISSING_FIELD or type(value).__name__ in ("NAType", "NaTType"):
        return True
    return isinstance(value, float) and math.isnan(value)


def format_cell(value: Any) -> str:
    """Any cell as text, for inferring what its column holds."""
    if isinstance(value, list):
        return " ".join(map(format_cell, value))
    return "" if is_missing(value) else str(value)


def _raise_on_iteration(error: Exception) -> Iterator[Row]:
    raise error
    yield


def build_record_table(name: str, format_name: str, records: Iterable[tuple[int, Any]], row_unit: str) -> Table:
    """A table from numbered records, which are all mappings or all lists. The first records give the field names."""
    records = iter(records)
    first_records = list(islice(records, SAMPLE_ROWS))
    has_fields = bool(first_records) and isinstance(first_records[0][1], Mapping)
    field_names = list(
        dict.fromkeys(key for _, one in first_records if isinstance(one, Mapping) for key in _flatten_record(one))
    )

    def iterate_rows() -> Iterator[Row]:
        for number, record in chain(first_records, records):
            if has_fields and isinstance(record, dict | Mapping):
                fields = _flatten_record(record)
                yield number, [fields.get(key, MISSING_FIELD) for key in field_names]
            elif not has_fields and isinstance(record, list | tuple):
                yield number, list(record)
            else:
                expected = "a record with named fields" if has_fields else "a record or a (source, target) pair"
                raise PostNormError(
                    f"{name}, {row_unit} {number}: expected {expected}, found {format_excerpt(str(record))}"
                )

    column_names = [str(key) for key in field_names] if has_fields else None
    return Table(name, format_name, iterate_rows(), column_names, row_unit, has_typed_cells=True)


def _flatten_record(record: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Hub data sets keep their pairs in a `translation` object."""
    translation = record.get("translation")
    return translation if isinstance(translation, dict) else record
