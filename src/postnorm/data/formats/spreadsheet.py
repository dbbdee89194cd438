"""Excel and OpenDocument spreadsheets."""

import datetime
import zipfile
from pathlib import Path
from typing import Any

from ...errors import PostNormError
from ...text.compression import check_expanded_size, decompress_to_file
from .table import Table


def read_spreadsheet(path: Path, sheet_name: str | None) -> Table:
    return build_sheet_table(path, *load_sheet(path, sheet_name))


def build_sheet_table(path: Path, name: str, sheet: Any) -> Table:
    first_row, first_column = sheet.start or (0, 0)
    # iter_rows starts at the sheet's first row, but at the first used column.
    rows = (
        (number, [""] * first_column + [_format_cell(value) for value in values])
        for number, values in enumerate(sheet.iter_rows() if sheet.start else [], 1)
        if number > first_row
    )
    return Table(str(path), f"spreadsheet, sheet {name!r}", rows, row_unit="row")


def load_sheet(path: Path, sheet_name: str | None) -> tuple[str, Any]:
    """The named sheet, or else the only visible one that holds a table."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        with decompress_to_file(path) as local_path:
            if zipfile.is_zipfile(local_path):
                with zipfile.ZipFile(local_path) as archive:
                    expanded_bytes = sum(member.file_size for member in archive.infolist())
                check_expanded_size(path, expanded_bytes, local_path.stat().st_size)
            with local_path.open("rb") as file:
                workbook = CalamineWorkbook.from_filelike(file)
        names = [one.name for one in workbook.sheets_metadata if one.visible == SheetVisibleEnum.Visible]
        if sheet_name is not None:
            if sheet_name not in workbook.sheet_names:
                raise PostNormError(f"{path} has no sheet {sheet_name!r}. It has {', '.join(map(repr, names))}.")
            names = [sheet_name]
        sheets = [(name, workbook.get_sheet_by_name(name, load_merged_cells=False)) for name in names]
    except (CalamineError, zipfile.BadZipFile) as error:
        raise PostNormError(f"{path} cannot be read as a spreadsheet: {error}") from error
    lists = [(name, sheet) for name, sheet in sheets if sheet.height > 1]
    tables = [(name, sheet) for name, sheet in lists if sheet.width > 1] or lists or sheets[:1]
    if len(tables) != 1:
        listed = ", ".join(repr(name) for name, _ in tables)
        raise PostNormError(f"{path} has tables in the sheets {listed}. Choose one with --dataset_config NAME.")
    return tables[0]


def _format_cell(value: Any) -> str:
    """A cell's value as a spreadsheet shows it by default."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ")
    return str(value)
