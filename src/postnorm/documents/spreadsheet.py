"""Excel workbooks."""

import io
import zipfile
from copy import copy
from pathlib import Path
from typing import BinaryIO

from ..data.formats.spreadsheet import build_sheet_table, load_sheet
from ..errors import PostNormError
from ..text.compression import decompress_to_file, get_extension
from .session import Session
from .table_columns import TableLayout, TableOptions

# Parts of a workbook that openpyxl drops, or writes back only in part.
UNPRESERVED_PARTS = ("xl/drawings/drawing", "xl/slicers/", "xl/threadedComments/", "xl/richData/", "xl/embeddings/")


def translate_spreadsheet(path: Path, output: BinaryIO, session: Session, options: TableOptions) -> None:
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, MergedCell

    sheet_name, values = load_sheet(path, options.dataset_config)
    table = build_sheet_table(path, sheet_name, values)
    layout = TableLayout.detect(table, options, session)
    with decompress_to_file(path) as local_path:
        content = io.BytesIO(local_path.read_bytes())
    if not zipfile.is_zipfile(content):
        raise PostNormError(f"{path} is not in the xlsx format. Save it as an Excel workbook (.xlsx).")
    if any(name.startswith(UNPRESERVED_PARTS) for name in zipfile.ZipFile(content).namelist()):
        raise PostNormError(
            f"{path} has charts, images, shapes or threaded comments, which would not all be written back. "
            "Copy the table into a workbook of its own."
        )
    workbook = openpyxl.load_workbook(content, rich_text=True, keep_vba=get_extension(path) == ".xlsm")
    sheet = workbook[sheet_name]
    # A formula that was never calculated has no value to read, so new columns start after the last cell in use.
    used_width = max(
        (cell.column for row in sheet.iter_rows(min_col=layout.width) for cell in row if cell.value is not None),
        default=0,
    )
    offset = max(used_width - layout.width, 0)
    column_numbers = [index + 1 + offset * (index >= layout.width) for index in layout.result_indices]

    for (number, _), results in layout.translate_rows(table.rows, session):
        if not results or sheet.cell(number, column_numbers[0]).data_type == "f":
            continue
        for column_number, value in zip(column_numbers, results, strict=True):
            if isinstance(cell := sheet.cell(number, column_number), MergedCell):
                raise PostNormError(f"{path}: the cell {cell.coordinate} is merged, so it cannot take a result")
            if isinstance(value, str):
                cell.value = ILLEGAL_CHARACTERS_RE.sub("", value) or None
                cell.data_type = "s"  # openpyxl takes text that starts with "=" for a formula
            else:
                cell.value = value
            if number == layout.header.row_number and not cell.has_style:
                cell.font = copy(sheet.cell(number, layout.source_indices[0] + 1).font)
    workbook.save(output)
