"""Column names, and the row of a table that holds them."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache

from ..errors import PostNormError
from ..text.languages import LANGUAGE_CODE, get_base_language, get_default_script, is_same_language, normalize_language
from .basic_header import is_basic_header_row
from .column_content import Content, classify_column
from .formats.delimited import TITLE_ROWS, strip_trailing_empty_cells
from .formats.table import Table
from .text_profile import SENTENCE_END

ROLE_NAMES = {
    "source": "source src input original word grapheme spelling orthography text sentence question prompt "
    "instruction 原文 lemma term headword msgid article",
    "target": "target tgt trg output reference translation translated transliteration romanization pronunciation "
    "transcription phone phoneme ipa answer 译文 訳文 response "
    "completion meaning definition form msgstr summary correction",
    "metadata": "id idx index key uid uuid nr num row line attribution author license licence url note comment "
    "score split lang language frequency count probability date created updated status domain corpus dataset context "
    "reviewer translator unnamed",
    "features": "pos feature feat tag msd label",
}
ROLE_BY_NAME = {name: role for role, names in ROLE_NAMES.items() for name in names.split()}
GENERIC_WORDS = re.compile(
    r"[ _.](text|sentence|sent|word|string|segment|term|translation)s?$|^(text|sentence|sent|translation)[ _.]"
)
# In a word list, two short cells are language codes only if one of them is among these.
MAJOR_LANGUAGES = re.compile("ar|cs|da|de|el|en|es|fi|fr|hi|hu|id|it|ja|ko|nl|pl|pt|ro|ru|sv|th|tr|uk|vi|zh")
MIN_BODY_ROWS = 20  # for evidence from statistics
EAST_ASIAN_SCRIPTS = {"Hans": "Hani", "Hant": "Hani", "Jpan": r"Hani}\p{Hira}\p{Kana", "Kore": "Hang"}


@dataclass(frozen=True)
class ColumnName:
    role: str | None = None  # a key of ROLE_NAMES
    language: str | None = None  # as the file spells it, in lower case


@dataclass(frozen=True)
class Header:
    names: list[str]  # empty if the table has no header
    row_number: int  # of the header, or of the last title row; data starts after it


@lru_cache(maxsize=4096)
def parse_column_name(name: str) -> ColumnName:
    """The role and language in a name such as "Target text", "en_sentence" or "source (English)"."""
    name = " ".join(re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name[:100]).split()).rstrip(":*").casefold()
    if len(name) > 60:
        return ColumnName()
    name = GENERIC_WORDS.sub("", name) or name
    role = _get_role(name)
    if role and name != "id":
        return ColumnName(role)
    if language := get_language_label(name):
        return ColumnName(role, language)
    words = re.findall(r"[^\W\d_]+", name)
    roles = [_get_role(word) for word in words]
    if 1 <= len(words) <= 3 and all(roles):
        return ColumnName("metadata" if "metadata" in roles else roles[0])
    if len(words) == 2 and roles[1] == "metadata" and "_" in name:
        return ColumnName("metadata")
    if match := re.fullmatch(r"(source|src|target|tgt|trg)[ _:(-]+(.+?)\)?", name):
        return ColumnName(_get_role(match[1]), get_language_label(match[2]))
    return ColumnName()


def get_language_label(name: str) -> str | None:
    """`name` in lower case if it is a language and can be a target-language tag, or else its normalized tag."""
    tag = normalize_language(name)
    return tag and (name if re.fullmatch(r"[\w-]+", name, re.ASCII) else tag).casefold()


def is_header_row(cells: Sequence[str], requested_names: Collection[str] = (), body: Sequence[list[str]] = ()) -> bool:
    """Whether the cells are column names. `body` is the rows below them, which settle doubtful cases."""
    folded_cells = {cell.strip().casefold() for cell in cells}
    if requested_names and folded_cells.issuperset(requested_names):
        return True
    # A cell that recurs in its column is a value, such as a language code or a label.
    other_rows = [row for row in body[:100] if row != list(cells)]
    is_recurring = [
        2 * sum(row[i : i + 1] == [cell] for row in other_rows) > len(other_rows) > 1 for i, cell in enumerate(cells)
    ]
    names = [
        ColumnName() if recurs else parse_column_name(cell) for cell, recurs in zip(cells, is_recurring, strict=True)
    ]
    role_count = len({cell.strip().casefold() for cell, name in zip(cells, names, strict=True) if name.role})
    languages = {index: name.language for index, name in enumerate(names) if name.language and not name.role}
    if role_count >= 2 or (role_count and any(_is_certain_language(language) for language in languages.values())):
        return True
    return _is_language_header(cells, languages, body)


def find_header(
    table: Table, header_row: int | None, requested_names: Collection[str] = (), uses_content: bool = True
) -> Header:
    """`header_row` is the user's choice: a row number, 0 for no header, or None to detect it."""
    if table.column_names is not None or table.is_positional:
        names = table.column_names or []
        return Header([] if _are_default_names(names) else names, 0)
    rows = [(number, strip_trailing_empty_cells(cells)) for number, cells in table.peek_text_rows(header_row or 0)]
    if header_row is not None:
        names = dict(rows).get(header_row, [])
        if header_row and not names:
            raise PostNormError(f"{table.format_location(header_row)}: --header points at no column names")
        return Header(names, header_row)

    title_end, has_pairs_above, follows_gap = 0, False, False
    for index, (number, cells) in enumerate(rows[:TITLE_ROWS]):
        filled_count = sum(bool(cell.strip()) for cell in cells)
        if filled_count > 1:
            body = [later_cells for _, later_cells in rows[index + 1 :] if later_cells]
            if not has_pairs_above:
                if uses_content:
                    is_header = is_header_row(cells, requested_names, body) or _differs_from_body(cells, body)
                else:
                    is_header = is_basic_header_row(cells, requested_names)
                if is_header:
                    return Header(cells, number)
            # Between pairs, words such as "en" and "de" are a pair too.
            elif {"source", "target"} <= {cell.strip().casefold() for cell in cells} or (
                follows_gap and is_header_row(cells, requested_names, body)
            ):
                raise PostNormError(
                    f"{table.format_location(number)} looks like a header, but the rows above it look like pairs. "
                    f"Pass --header {number} to skip them, or --header 0 to read every row as a pair."
                )
            has_pairs_above = True
        follows_gap = not cells
        if not has_pairs_above and (follows_gap or cells[0].startswith("#")):  # a title or a comment
            title_end = number
    return Header([], title_end)


def _get_role(word: str) -> str | None:
    return ROLE_BY_NAME.get(word) or ROLE_BY_NAME.get(word.removesuffix("s"))


def _are_default_names(names: Sequence[str]) -> bool:
    """pandas numbers unnamed columns from 0."""
    return [name.strip() for name in names] == [str(index) for index in range(len(names))]


def _is_certain_language(label: str) -> bool:
    """A spelling that is unlikely to be an ordinary word."""
    base_language = get_base_language(label) or ""
    return bool(MAJOR_LANGUAGES.fullmatch(base_language)) or (len(label) > 3 and len(base_language) == 2)


def _is_language_header(cells: Sequence[str], languages: dict[int, str], body: Sequence[list[str]]) -> bool:
    """Most two- and three-letter words are some language's code, so "no" and "ne" may as well be a pair."""
    if len({normalize_language(label) for label in languages.values()}) < 2:
        return False
    if any(len(cell.split()) > 4 or SENTENCE_END.search(cell.strip()) for cell in cells):
        return False
    if any(is_same_language(label, "en") or re.search("[-_]", label) for label in languages.values()):
        return True
    if any(LANGUAGE_CODE.fullmatch(cells[index].strip()) and cells[index].strip().istitle() for index in languages):
        return False
    columns = {index: [row[index] for row in body if index < len(row)] for index in languages}
    if not all(_is_written_in(columns[index], label) for index, label in languages.items() if len(label) <= 3):
        return False
    return any(map(_is_certain_language, languages.values())) or _are_sentences(body)


def _is_written_in(cells: list[str], language: str) -> bool:
    import regex

    script = get_default_script(language) or "Latn"
    letters = "".join(filter(str.isalpha, "".join(cell[:100] for cell in cells[:100])))
    try:
        return len(regex.findall(rf"[\p{{{EAST_ASIAN_SCRIPTS.get(script, script)}}}]", letters)) >= len(letters) / 4
    except regex.error:  # a script code that is not a Unicode property
        return True


def _are_sentences(body: Sequence[list[str]]) -> bool:
    cells = [max(row, key=len) for row in body]
    return 2 * sum(len(cell) > 25 or bool(SENTENCE_END.search(cell.strip())) for cell in cells) > len(cells)


def _is_row_of_names(cells: list[str]) -> bool:
    return all(len(cell) <= 30 and len(cell.split()) <= 2 and not SENTENCE_END.search(cell.strip()) for cell in cells)


def _differs_from_body(cells: list[str], body: list[list[str]]) -> bool:
    """Whether a first row of unknown names is a header because it is unlike the rows below it."""
    if len(body) < 2 or any(len(cell.split()) > 4 or SENTENCE_END.search(cell.strip()) for cell in cells[1:]):
        return False
    columns = [[row[index] for row in body if index < len(row)] for index in range(len(cells))]
    contents = [classify_column(column) for column in columns]
    if _are_default_names(cells):
        return Counter(contents)[Content.TEXT] > 1
    if all(re.fullmatch(r"(column|col|field) ?\d", cell.strip().lower()) for cell in cells):
        return True
    if len(body) >= MIN_BODY_ROWS and _is_row_of_names(cells) and sum(map(_is_row_of_names, body)) < len(body) / 100:
        return _are_sentences(body)
    for cell, column, content in zip(cells, columns, contents, strict=True):
        is_new_label = content is Content.LABELS and cell not in column and len(cells) > 2
        if is_new_label and len(body) >= MIN_BODY_ROWS and _is_row_of_names(cells):
            return True
        has_digits = sum(bool(re.search(r"\d", value)) for value in column) >= 0.9 * len(column) and not re.search(
            r"\d", cell
        )
        is_numeric = content in (Content.ROW_NUMBERS, Content.NUMBERS, Content.KEYS) and has_digits
        if is_numeric and (len(cells) > 2 or len(body) >= MIN_BODY_ROWS):
            return True
        if content is Content.TAGS and all(map(str.isupper, column)) and cell.isalpha() and not cell.isupper():
            return True
    has_side_name = any(parse_column_name(cell).role in ("source", "target") for cell in cells)
    are_identifiers = all(re.fullmatch(r"[^\W\d]+(_\w+| ?\d)", cell.strip()) for cell in cells)
    return (has_side_name or are_identifiers) and _are_sentences(body) and not SENTENCE_END.search(cells[0].strip())
