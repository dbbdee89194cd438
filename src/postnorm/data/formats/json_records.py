"""JSON Lines, JSON arrays, and the JSON objects that hold a table."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from ...errors import PostNormError
from ...text.compression import get_extension
from ...text.lines import MAX_LINE_LENGTH, format_excerpt, read_line_batches, read_text_chunks
from .table import Table, build_record_table

MAX_JSON_DEPTH = 100
MAX_OBJECT_LENGTH = 2**28  # characters, in a top-level object: unlike an array, it is parsed in one piece
WHITESPACE = re.compile(r"[\s\ufeff]*")
ARRAY_OF_RECORDS = re.compile(r"\s*\[\s*([\[{\]]|$)")
SURROGATE_ESCAPE = re.compile(r"\\u[dD]")
# Numbers stay as they were typed, so 1.50 is not 1.5. NaN and Infinity are missing values.
DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)


def read_json(path: Path) -> Table:
    if is_json_lines(path):
        records = ((number, record) for number, _, record in read_json_lines(path) if record is not None)
        return build_record_table(str(path), "JSON Lines", records, "line")
    return build_record_table(str(path), "JSON", enumerate(_read_document_records(path), 1), "record")


def is_json_lines(path: Path) -> bool:
    """Whether the first line is a whole record. In a `.json` file another line must follow it."""
    start = next((chunk for chunk in read_text_chunks(path) if chunk.strip()), "").lstrip()
    if not start or ARRAY_OF_RECORDS.match(start):
        return not start
    first_line, *rest = re.split(r"[\r\n]", start, maxsplit=1)
    if not "".join(rest).strip():
        return get_extension(path) != ".json"
    return first_line.rstrip().endswith(("}", "]")) or first_line.rstrip().endswith("},")


def read_json_lines(path: Path) -> Iterator[tuple[int, str, Any]]:
    """Each line's number, text and value. A blank line has the value None."""
    for number, line in enumerate(chain.from_iterable(read_line_batches(path)), 1):
        if not (text := line.lstrip("\ufeff").strip()):
            yield number, line, None
            continue
        try:
            record = DECODER.decode(text)
            _validate_value(record, text)
        except (ValueError, RecursionError) as error:
            raise PostNormError(
                f"{path}, line {number}: expected one JSON object a line ({_describe_error(error)}): "
                f"{format_excerpt(line)}"
            ) from None
        yield number, line, record


def _validate_value(value: Any, text: str) -> None:
    if SURROGATE_ESCAPE.search(text):  # half of an escaped surrogate pair parses, but cannot be encoded
        json.dumps(value, ensure_ascii=False).encode()
    if text.count("{") + text.count("[") > MAX_JSON_DEPTH:
        level = [value]
        for _ in range(MAX_JSON_DEPTH + 1):
            containers = [one.values() if isinstance(one, dict) else one for one in level if type(one) in (dict, list)]
            if not containers:
                return
            level = list(chain.from_iterable(containers))
        raise RecursionError


def _describe_error(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return f"nested deeper than the limit of {MAX_JSON_DEPTH} levels"
    return getattr(error, "msg", "an unpaired \\u escape")


class _JsonStream:
    """Parses consecutive values from a file, holding only the unparsed text in memory."""

    def __init__(self, path: Path) -> None:
        self.path, self.chunks = path, read_text_chunks(path)
        self.buffer, self.position, self.discarded_line_count = "", 0, 0

    def peek_character(self) -> str:
        """The next character that is not whitespace, or "" at the end of the file."""
        while True:
            whitespace = WHITESPACE.match(self.buffer, self.position)
            self.position = whitespace.end() if whitespace else self.position
            if self.position < len(self.buffer) or not self._extend_buffer():
                return self.buffer[self.position : self.position + 1]

    def consume_character(self, character: str) -> bool:
        is_present = self.peek_character() == character
        self.position += is_present
        return is_present

    def parse_value(self, max_length: int) -> Any:
        self.peek_character()
        while True:
            try:
                value, end = DECODER.raw_decode(self.buffer, self.position)
                _validate_value(value, self.buffer[self.position : end])
            except json.JSONDecodeError as error:
                may_be_incomplete = error.pos >= len(self.buffer) - 16 or error.msg.startswith("Unterminated")
                if may_be_incomplete and len(self.buffer) - self.position > max_length:
                    raise self.build_error(f"a value is over the limit of {max_length:,} characters") from None
                if not may_be_incomplete or not self._extend_buffer():
                    raise self.build_error(error.msg, error.pos) from None
            except (ValueError, RecursionError) as error:
                raise self.build_error(_describe_error(error)) from None
            else:
                self.position = end
                return value

    def build_error(self, reason: str, position: int | None = None) -> PostNormError:
        line_number = self.discarded_line_count + self.buffer.count("\n", 0, position or self.position) + 1
        return PostNormError(f"{self.path}, line {line_number}: invalid JSON ({reason})")

    def _extend_buffer(self) -> bool:
        """At least double the unparsed text, so that parsing a long value again and again stays linear."""
        chunks, length = [], 0
        while length <= len(self.buffer) - self.position and (chunk := next(self.chunks, "")):
            chunks.append(chunk)
            length += len(chunk)
        if chunks:
            self.discarded_line_count += self.buffer.count("\n", 0, self.position)
            self.buffer, self.position = "".join([self.buffer[self.position :], *chunks]), 0
        return bool(chunks)


def _read_document_records(path: Path) -> Iterator[Any]:
    stream = _JsonStream(path)
    while stream.peek_character():
        if stream.consume_character("["):
            while not stream.consume_character("]"):
                yield stream.parse_value(MAX_LINE_LENGTH)
                if not stream.consume_character(",") and stream.peek_character() != "]":
                    raise stream.build_error("expected ',' or ']'")
        else:
            is_first_value = stream.position == 0 or not stream.buffer[: stream.position].strip()
            value = stream.parse_value(MAX_OBJECT_LENGTH)
            is_only_value = is_first_value and not stream.peek_character()
            yield from _unpack_object(value) if is_only_value and isinstance(value, dict) else [value]


def _unpack_object(document: dict[str, Any]) -> Iterator[Any]:
    """The records in an object that is a whole file."""
    values = list(document.values())
    record_lists = [one for one in values if isinstance(one, list) and one and isinstance(one[0], dict | list)]
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):  # pandas, orient="split"
        yield from (dict(zip(map(str, document["columns"]), row, strict=False)) for row in document["data"])
    elif len(record_lists) == 1:
        yield from record_lists[0]
    elif _is_column_mapping(values, list):
        yield from (dict(zip(document, row, strict=True)) for row in zip(*values, strict=True))
    elif _is_column_mapping(values, dict) and all(key.isdecimal() for key in values[0]):  # pandas, orient="columns"
        yield from ({name: column.get(key) for name, column in document.items()} for key in values[0])
    elif len(values) > 1 and all(isinstance(one, dict) for one in values):
        yield from values
    elif len(values) > 4 and not record_lists:  # a dictionary from source to target
        yield from document.items()
    else:
        yield document


def _is_column_mapping(values: list[Any], column_type: type[list[Any]] | type[dict[str, Any]]) -> bool:
    if not 1 < len(values) <= 50 or not all(isinstance(one, column_type) for one in values):
        return False
    return len(set(map(len, values))) == 1 and len(values[0]) >= min(len(values), 3)
