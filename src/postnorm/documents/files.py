"""Choosing the adapter for a file."""

from pathlib import Path
from typing import BinaryIO

from ..errors import PostNormError
from ..text.compression import COMPRESSION_NAMES, get_extension
from ..text.lines import read_line_batches
from .session import Session

FORMAT_EXTENSIONS = {
    "PO": ".po .pot",
    "XLIFF": ".xlf .xliff",
    "SRT": ".srt",
    "WebVTT": ".vtt",
    "TSV": ".tsv .tab",
    "CSV": ".csv",
    "JSON Lines": ".jsonl .ndjson .json",
    "Parquet": ".parquet",
    "xlsx": ".xlsx .xlsm",
}
FORMAT_BY_EXTENSION = {one: name for name, extensions in FORMAT_EXTENSIONS.items() for one in extensions.split()}
BINARY_FORMATS = ("Parquet", "xlsx")
UNWRITABLE_EXTENSIONS = (
    ".doc .docx .odt .rtf .pdf .ppt .pptx .odp .epub .idml .xls .xlsb .ods .html .htm .xhtml .xml .tmx .sdlxliff .mo "
    ".ass .ssa .ttml .yaml .yml .toml .ini .properties .strings .resx .arb .ipynb"
)


def detect_document_format(path: Path, has_source_column: bool, has_source_fields: bool) -> str | None:
    """A key of FORMAT_EXTENSIONS, or None for plain text. `has_source_fields`: the model takes tab-separated lines."""
    extension = get_extension(path)
    if extension in UNWRITABLE_EXTENSIONS.split():
        raise PostNormError(
            f"{path}: a {extension} file cannot be written back. The formats that can are "
            f"{', '.join(FORMAT_EXTENSIONS)} and plain text. To translate it line by line anyway, pipe it to stdin."
        )
    document_format = FORMAT_BY_EXTENSION.get(extension)
    if has_source_column:
        return document_format or "TSV"
    if document_format == "TSV":
        has_tabs = any("\t" in line for line in next(read_line_batches(path), []))
        return "TSV" if has_tabs and not has_source_fields else None
    return document_format


def check_output_path(path: Path | None, document_format: str) -> None:
    """`path` is None for stdout."""
    if path is None:
        if document_format in BINARY_FORMATS:
            raise PostNormError(f"{document_format} is a binary format, so give a file with --output")
        return
    extension = path.suffix.lower()
    is_other_format = FORMAT_BY_EXTENSION.get(extension, document_format) != document_format
    if is_other_format or extension in COMPRESSION_NAMES or extension in UNWRITABLE_EXTENSIONS.split():
        raise PostNormError(f"the output is uncompressed {document_format}, like the input, so it cannot be {path}")


def write_document(
    path: Path, document_format: str, output: BinaryIO, session: Session, **table_options: object
) -> None:
    """Write `path` to `output` with its texts translated. `table_options` are the fields of TableOptions."""
    from . import delimited, json_lines, parquet, po, spreadsheet, subtitles, xliff
    from .table_columns import TableOptions

    adapters = {
        "PO": po.translate_po,
        "XLIFF": xliff.translate_xliff,
        "SRT": subtitles.translate_subtitles,
        "WebVTT": subtitles.translate_subtitles,
    }
    table_adapters = {
        "TSV": delimited.translate_delimited,
        "CSV": delimited.translate_delimited,
        "JSON Lines": json_lines.translate_json_lines,
        "Parquet": parquet.translate_parquet,
        "xlsx": spreadsheet.translate_spreadsheet,
    }
    if document_format in table_adapters:
        table_adapters[document_format](path, output, session, TableOptions(**table_options))  # type: ignore[arg-type]
    elif table_options:
        raise PostNormError(f"--{next(iter(table_options))} is for tables, and {path} is {document_format}")
    else:
        adapters[document_format](path, output, session)
