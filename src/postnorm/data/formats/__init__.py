"""One reader a file format. Each yields rows, and knows nothing of which columns are the source and the target."""

import re
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ...errors import PostNormError
from ...text.compression import get_extension, open_decompressed
from ...text.lines import read_line_batches
from . import delimited, json_records, lexicon, parquet, po, spreadsheet, tmx, xliff, xml_documents
from .table import SAMPLE_ROWS, Table

SUPPORTED_FORMATS = (
    "TSV, CSV, JSON, JSON Lines, Parquet, spreadsheets (xlsx, xls, ods), TMX, XLIFF, gettext PO, text with ||| "
    "between the sides, pronunciation lexicons, and two aligned text files"
)
FORMAT_EXTENSIONS = {
    "csv": ".csv",
    "json": ".json .jsonl .ndjson",
    "parquet": ".parquet .pq",
    "spreadsheet": ".xlsx .xlsm .xls .xlsb .ods",
    "xml": ".xml .tmx .xlf .xliff .sdlxliff .mxliff .mqxliff",
    "po": ".po .pot .mo",
    "unsupported": ".doc .docx .odt .rtf .pdf .ppt .pptx .epub .numbers .pages .tar .tgz .7z .rar .sqlite .pkl",
}
FORMAT_BY_EXTENSION = {
    extension: name for name, extensions in FORMAT_EXTENSIONS.items() for extension in extensions.split()
}
XML_START = re.compile(rb"(\xef\xbb\xbf)?\s*<(\?xml|tmx[\s>]|xliff[\s>]|!DOCTYPE)")
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\t]*"\s*:|\s*\[\s*\[\s*"')


def detect_format(path: Path) -> str:
    """A key of FORMAT_EXTENSIONS, or "tsv", "lexicon", "triple_bar" or "text", by the extension or else the content."""
    extension = get_extension(path)
    if extension in FORMAT_BY_EXTENSION:
        return FORMAT_BY_EXTENSION[extension]
    with open_decompressed(path) as file:
        if XML_START.match(file.read(1024)):
            return "xml"
    lines = [line for line in read_first_lines(path) if line.strip()]
    if JSON_START.match("".join(line[:200] for line in lines[:4])):
        return "json"
    if sum("|||" in line and "\t" not in line for line in lines) > len(lines) / 2:
        return "triple_bar"
    if lexicon.is_lexicon(lines, extension):
        return "lexicon"
    if extension in (".tsv", ".tab") or sum("\t" in line for line in lines) >= max(len(lines) / 2, 1):
        return "tsv"
    return "text"


def read_table(
    path: Path, file_format: str, is_header: Callable[[Sequence[str]], bool], sheet_name: str | None = None
) -> Table:
    """The rows of a file. `is_header` recognizes a row of column names, which settles a doubtful separator."""
    match file_format:
        case "json":
            return json_records.read_json(path)
        case "parquet":
            return parquet.read_parquet(path)
        case "spreadsheet":
            return spreadsheet.read_spreadsheet(path, sheet_name)
        case "po":
            return po.read_po(path)
        case "lexicon":
            return lexicon.read_lexicon(path, read_first_lines(path))
        case "xml":
            readers: dict[str, Any] = {"tmx": tmx.read_tmx, "xliff": xliff.read_xliff}
            if (root_name := xml_documents.read_root_name(path)) in readers:
                return readers[root_name](path)
            raise PostNormError(
                f"{path} is XML with the root element <{root_name}>, a schema that postnorm does not read. "
                f"It reads {SUPPORTED_FORMATS}."
            )
        case "unsupported":
            raise PostNormError(f"{path}: postnorm does not read this format. It reads {SUPPORTED_FORMATS}.")
    return delimited.read_delimited(path, file_format, read_first_lines(path), is_header)


def read_first_lines(path: Path) -> list[str]:
    batches: Any = read_line_batches(path)
    with closing(batches):
        return list(islice(chain.from_iterable(batches), SAMPLE_ROWS))
