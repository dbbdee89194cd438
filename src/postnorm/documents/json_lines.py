"""JSON Lines. Each record is copied as it was, with the new fields at its end."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from ..data.formats.json_records import is_json_lines, read_json, read_json_lines
from ..errors import PostNormError
from .raw_lines import read_raw_lines, split_terminator
from .session import Session
from .table_columns import TableLayout, TableOptions

ENCODER = json.JSONEncoder(ensure_ascii=False)


def translate_json_lines(path: Path, output: BinaryIO, session: Session, options: TableOptions) -> None:
    first_record = (
        next((record for _, _, record in read_json_lines(path) if record), None) if is_json_lines(path) else None
    )
    if not isinstance(first_record, dict):
        raise PostNormError(f"{path} is not JSON Lines with one object a line, the only JSON that can be written back")
    is_nested = isinstance(first_record.get("translation"), dict)  # the results then go into that object
    if is_nested and not options.target_column:
        options = replace(options, target_column=session.target_language)
    table = read_json(path)
    layout = TableLayout.detect(table, options, session)
    result_names = layout.result_names
    keys = [ENCODER.encode(name) for name in result_names]
    key_start, has_escapable_keys = keys[0].removesuffix('"'), not keys[0].isascii()

    raw_lines = enumerate(read_raw_lines(path), 1)
    for (number, _), values in layout.translate_rows(table.rows, session):
        for line_number, line in raw_lines:
            if line_number == number:
                break
            output.write(line.encode())  # a blank line
        content, terminator = split_terminator(line)
        if is_nested or has_escapable_keys or key_start in content:
            record = json.loads(content.strip("\ufeff \u00a0"), strict=False)
            fields = record["translation"] if is_nested and isinstance(record.get("translation"), dict) else record
            if values or result_names[0] not in fields:
                fields.update(zip(result_names, values or (None, None, None), strict=True))
                content = ENCODER.encode(record)
        else:
            start = content[: content.rindex("}")].rstrip()
            encoded_values = map(_encode_value, values or (None, None, None))
            new_fields = ", ".join([f"{key}: {value}" for key, value in zip(keys, encoded_values, strict=True)])
            content = f"{start}{'' if start.endswith('{') else ', '}{new_fields}}}"
        output.write((content + terminator).encode())
    output.writelines(line.encode() for _, line in raw_lines)


def _encode_value(value: str | float | None) -> str:
    """JSONEncoder is fast only for strings."""
    return repr(value) if isinstance(value, float) and math.isfinite(value) else ENCODER.encode(value)
