"""Sources of several fields, such as a lemma and its features. Users separate the fields with tabs."""

import re
from collections.abc import Sequence

from ..errors import PostNormError
from .lines import format_excerpt, normalize_text

FIELD_SEPARATOR = "\u2409"  # the visible symbol for a tab; unlike a tab, it survives normalize_text
TEXT_FIELD, TAG_FIELD = "text", "tags"
TAG_SEPARATORS = ";|,+ "  # within a tag field


def join_fields(fields: Sequence[str]) -> str:
    """One source text from its fields. It is empty if every field is."""
    normalized = [normalize_text(field.replace(FIELD_SEPARATOR, " ")) for field in fields]
    return FIELD_SEPARATOR.join(normalized) if any(normalized) else ""


def parse_source_line(line: str, source_fields: Sequence[str] | None) -> str:
    """The source text for a tab-separated line, given the model's `source_fields`. Call it before normalize_text."""
    if not source_fields or not line.strip():
        return line
    fields = re.split(f"[\t{FIELD_SEPARATOR}]", line)
    while len(fields) > len(source_fields) and not fields[-1].strip():
        fields.pop()
    if len(fields) != len(source_fields):
        raise PostNormError(
            f"this model takes {len(source_fields)} tab-separated fields ({', '.join(source_fields)}), "
            f"but found {len(fields)} in {format_excerpt(line)}"
        )
    return join_fields(fields)


def remove_tag_fields(source: str, source_fields: Sequence[str] | None) -> str:
    """The text fields of a joined source, separated by spaces."""
    if not source_fields:
        return source
    fields = zip(source.split(FIELD_SEPARATOR), source_fields, strict=False)
    return " ".join(field for field, kind in fields if kind == TEXT_FIELD)
