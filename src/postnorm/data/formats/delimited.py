"""TSV, CSV and `|||` text, as people, libraries and spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from ...errors import PostNormError
from ...text.lines import MAX_LINE_LENGTH, read_line_batches
from .table import Row, Table

TITLE_ROWS = 10  # a header is looked for in this many rows
SEPARATOR_DECLARATION = re.compile(r"sep=(.)")  # Excel's optional first line
QUOTED_CELL = re.compile(r'"(?:[^"]++|"")*+"')
QUOTED_RECORD = re.compile(rf'(?:{QUOTED_CELL.pattern}|[^"\t\n]*+)(?:\t(?:{QUOTED_CELL.pattern}|[^"\t\n]*+))*+')
MAX_LINES_PER_RECORD = 1000


def read_delimited(
    path: Path,
    file_format: str,
    first_lines: list[str],
    is_header: Callable[[Sequence[str]], bool],
    allows_one_column: bool = False,
) -> Table:
    if not any(line.strip() for line in first_lines):
        raise PostNormError(f"{path} is empty")
    if file_format == "triple_bar":
        lines = chain.from_iterable(read_line_batches(path))
        split_lines = ((number, line.split("|||")) for number, line in enumerate(lines, 1))
        return Table(str(path), "||| text", split_lines, separator="|||")
    separator = _detect_separator(path, file_format == "csv", first_lines, is_header) or "\t" * allows_one_column
    if not separator:
        raise PostNormError(
            f"{path} has no tab between source and target. If it is one side of a corpus, give the other "
            "side's file too. If commas or semicolons separate its columns, name it .csv."
        )
    if separator == "\t":
        rows = _read_tab_separated_rows(path, first_lines)
    else:
        rows = _parse_quoted_rows(path, chain.from_iterable(read_line_batches(path)), separator)
    if SEPARATOR_DECLARATION.fullmatch(first_lines[0].strip('"')):
        next(rows)
    return Table(str(path), "TSV" if separator == "\t" else "CSV", rows, separator=separator)


def strip_trailing_empty_cells(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def get_usual_width(rows: Iterable[Sequence[str]]) -> int:
    """The most common number of cells."""
    counts = Counter(map(len, rows))
    return counts.most_common(1)[0][0] if counts else 0


def _detect_separator(
    path: Path, is_csv: bool, first_lines: list[str], is_header: Callable[[Sequence[str]], bool]
) -> str | None:
    if declaration := SEPARATOR_DECLARATION.fullmatch(first_lines[0].strip('"')):
        return declaration[1]
    if not is_csv and any("\t" in line for line in first_lines[:TITLE_ROWS]):
        return "\t"
    samples: dict[str, list[list[str]]] = {"\t": [line.split("\t") for line in first_lines if line.strip()]}
    for separator in ",;|":
        rows: list[Row] = []
        with suppress(PostNormError):  # the wrong separator, or a cell cut by the sample's end
            rows.extend(_parse_quoted_rows(path, first_lines, separator, batch_size=1))
        samples[separator] = [cells for _, cells in rows if any(cell.strip() for cell in cells)]
    for separator, sample in samples.items():
        if any(len(cells) > 1 and is_header(cells) for cells in sample[: TITLE_ROWS if is_csv else 1]):
            return separator
    if not is_csv:  # without a header, commas may well be punctuation
        return "\t" if get_usual_width(samples["\t"]) > 1 else None
    regular_row_counts = {
        separator: sum(len(cells) == width for cells in sample) if (width := get_usual_width(sample)) > 1 else 0
        for separator, sample in samples.items()
    }
    if not (best_count := max(regular_row_counts.values())):
        return ","  # reading then names the first row that is not a pair
    best = [separator for separator, count in regular_row_counts.items() if count == best_count]
    if best[:2] == [",", ";"]:
        raise PostNormError(f"{path}: either ',' or ';' could be the separator. Add a header: source,target")
    return best[0]


def _parse_quoted_rows(
    path: Path, lines: Iterable[str], separator: str, line_offset: int = 0, batch_size: int = 1000
) -> Iterator[Row]:
    reader = csv.reader((line + "\n" for line in lines), delimiter=separator, strict=True, skipinitialspace=True)
    number = line_offset + 1
    while True:
        rows = []
        # The limit is process-wide, so it is raised only while this reader runs.
        previous_limit = csv.field_size_limit(MAX_LINE_LENGTH)
        try:
            for cells in islice(reader, batch_size):
                rows.append((number, cells))
                number = line_offset + reader.line_num + 1
        except csv.Error as error:
            problem = "a carriage return is outside quotes" if "new-line" in str(error) else None
            raise PostNormError(
                f"{path}, line {number}: {problem or f'a quoted field is not closed properly ({error})'}"
            ) from None
        finally:
            csv.field_size_limit(previous_limit)
        if not rows:
            return
        yield from rows


def _read_tab_separated_rows(path: Path, first_lines: list[str]) -> Iterator[Row]:
    """A quote is text, unless the whole file was quoted by CSV rules. That is checked at the first quote."""
    batches, line_count, is_quoting_checked = read_line_batches(path), 0, False
    for lines in batches:
        if not is_quoting_checked and '"' in "".join(lines):
            is_quoting_checked = True
            if uses_csv_quoting(path, first_lines):
                yield from _parse_quoted_rows(path, chain(lines, chain.from_iterable(batches)), "\t", line_count)
                return
        for number, line in enumerate(lines, line_count + 1):
            yield number, line.split("\t")
        line_count += len(lines)


def uses_csv_quoting(path: Path, first_lines: list[str]) -> bool:
    """Whether every quote in a TSV file follows CSV rules, and something in it shows that a program put them there."""
    unquoted_lines = [line for line in first_lines if '"' not in line and "\t" in line]
    usual_tab_count = get_usual_width(line.split("\t") for line in unquoted_lines) - 1
    has_quotes = has_escape = has_unquoted_text = has_unquoted_comma = has_needless_quotes = False
    lines = chain.from_iterable(read_line_batches(path))
    for line in lines:
        if '"' not in line:
            has_unquoted_text = has_unquoted_text or ("\t" in line and any(map(str.isalpha, line)))
            has_unquoted_comma = has_unquoted_comma or "," in line
            continue
        record_lines, quote_count, has_quotes = [line], line.count('"'), True
        while quote_count % 2:
            if len(record_lines) > MAX_LINES_PER_RECORD or (next_line := next(lines, None)) is None:
                return False
            record_lines.append(next_line)
            quote_count += next_line.count('"')
        record = "\n".join(record_lines)
        if not QUOTED_RECORD.fullmatch(record):
            return False
        contents, outside = [cell[1:-1] for cell in QUOTED_CELL.findall(record)], QUOTED_CELL.sub("", record)
        tab_count = outside.count("\t")
        if any("\t" in content or "\n" in content for content in contents):
            is_regular = tab_count == usual_tab_count or (usual_tab_count < 1 <= tab_count)
            is_broken_as_text = any(one.count("\t") != tab_count for one in record_lines)
            if not is_regular:
                return False
            has_escape = has_escape or is_broken_as_text
        has_escape = has_escape or any('""' in content or "\r" in content for content in contents)
        has_unquoted_text = has_unquoted_text or any(map(str.isalpha, outside))
        has_unquoted_comma = has_unquoted_comma or "," in outside
        has_needless_quotes = has_needless_quotes or not all("," in content for content in contents)
    # Some writers quote every text cell, and Excel quotes exactly the cells that hold a comma.
    return has_quotes and (has_escape or not has_unquoted_text or not (has_unquoted_comma or has_needless_quotes))
