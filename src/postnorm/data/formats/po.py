"""gettext catalogs. The source is the `msgid`."""

import gettext
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import PostNormError
from ...text.compression import decompress_to_file, get_extension
from .table import FUZZY, UNTRANSLATED, Row, Table

PLURAL_EXPRESSION = re.compile(r"plural\s*=\s*([^;]+)")


def read_po(path: Path) -> Table:
    catalog, skipped = load_catalog(path), Counter[str]()
    singular_index = find_singular_index(catalog)

    def iterate_rows() -> Iterator[Row]:
        for index, entry in enumerate(catalog, 1):
            if entry.obsolete:
                continue
            if "fuzzy" in getattr(entry, "flags", ()):
                skipped[FUZZY] += 1
                continue
            forms = sorted(entry.msgstr_plural.items()) if entry.msgid_plural else [(singular_index, entry.msgstr)]
            pairs = [(entry.msgid if form == singular_index else entry.msgid_plural, text) for form, text in forms]
            for source, target in dict.fromkeys(pairs):
                if target.strip():
                    yield getattr(entry, "linenum", None) or index, [source, target]
                else:
                    skipped[UNTRANSLATED] += 1

    column_names = [
        get_header_field(catalog, "X-Source-Language") or "msgid",
        get_catalog_language(catalog) or "msgstr",
    ]
    return Table(str(path), "gettext PO", iterate_rows(), column_names, is_bilingual=True, skipped=skipped)


def load_catalog(path: Path) -> Any:
    """A polib catalog, decoded with the charset that its header declares."""
    import polib

    with decompress_to_file(path) as local_path:
        try:
            return (polib.mofile if get_extension(path) == ".mo" else polib.pofile)(str(local_path))
        except UnicodeDecodeError as error:
            raise PostNormError(
                f"{path}: the byte 0x{error.object[error.start]:02x} is not {error.encoding} text. "
                "Save the file as UTF-8, and declare that charset in its header."
            ) from None
        except (OSError, ValueError) as error:
            reason = str(error).replace(f"{local_path} ", "")
            raise PostNormError(f"{path} is not a valid gettext catalog: {reason}") from None


def get_header_field(catalog: Any, name: str) -> str:
    return next((value.strip() for key, value in catalog.metadata.items() if key.lower() == name.lower()), "")


def get_catalog_language(catalog: Any) -> str:
    """The header's language without a modifier or an encoding: "sr" for "sr@latin"."""
    return re.split("[@.]", get_header_field(catalog, "Language"))[0]


def find_singular_index(catalog: Any) -> int:
    """The plural form for a count of one. It is not the first in Arabic or Latvian."""
    expression = PLURAL_EXPRESSION.search(get_header_field(catalog, "Plural-Forms"))
    try:
        return int(gettext.c2py(expression[1])(1)) if expression else 0
    except (ValueError, ZeroDivisionError):  # a template has the placeholder "EXPRESSION"
        return 0
