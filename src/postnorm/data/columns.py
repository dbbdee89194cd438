"""Which columns of a table are the source and the target."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, Literal, Self

from ..errors import PostNormError
from ..text.fields import TAG_FIELD, TEXT_FIELD
from ..text.languages import find_matching_language, is_same_language
from ..text.lines import format_excerpt
from .column_content import Content, classify_column, does_target_depend_on, is_counter
from .header import ColumnName, get_language_label, parse_column_name

type Languages = tuple[str | None, str | None]

SIDES = ("source", "target")
MAX_LISTED_READINGS = 6
# The share of rows that must have a source with several targets before a column of this content counts as their cause.
DEPENDENCE_SHARES = {Content.LABELS: 0.1, Content.LANGUAGE_CODES: 0.02, Content.NUMBERS: 0.3, Content.TEXT: 0.3}


@dataclass(frozen=True)
class ReadOptions:
    """How to read a corpus. None means that the value is inferred."""

    source_column: str | None = None  # a name or a number from 1, or several of them with commas between
    target_column: str | None = None
    header: int | None = None  # the header's line number; 0 for none
    dataset_config: str | None = None  # a Hub data set's config, or a spreadsheet's sheet
    list_values: Literal["tokens", "alternatives"] | None = None  # what a list in a JSON or Parquet field holds
    denoising: bool = False  # the file holds plain text, and each line is its own target
    infer_layout: bool = True  # if false, only listed names make a header, and without one columns 1 and 2 are the pair
    filter_pairs: bool = True
    clean_lexicons: bool = True  # strip slashes, variant markers and probabilities from a table of pronunciations
    holdout_unit: Literal["rows", "sources"] = "rows"  # what the size of a held-out validation split counts
    # The model's direction, which decides between columns named for languages, whatever their order.
    source_lang: str | None = None
    target_lang: str | None = None
    # For a model with several source fields: their kinds, and the source and target columns that it was trained on.
    source_fields: Sequence[str] | None = None
    data_columns: Sequence[str] | None = None

    def apply_model_config(self, config: Mapping[str, Any], target_lang: str | None = None) -> Self:
        """These options, with a model's direction and source fields where they give none."""
        names = ("source_lang", "target_lang", "source_fields", "data_columns")
        values: dict[str, Any] = {name: getattr(self, name) or config.get(name) for name in names}
        values["target_lang"] = target_lang or values["target_lang"]
        return replace(self, **values)

    def get_requested_names(self) -> list[str]:
        """The columns that the user gave by name, in lower case."""
        parts = f"{self.source_column or ''},{self.target_column or ''}".casefold().split(",")
        return [name for part in parts if (name := part.strip()) and not name.isdecimal()]


@dataclass(frozen=True)
class ColumnSelection:
    source_indices: list[int]
    target_index: int
    languages: Languages
    is_positional: bool  # nothing but their order says which side is the source
    source_fields: list[str] | None = None
    data_columns: list[str] | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Column:
    index: int
    header: str
    cells: list[str]
    content: Content
    name: ColumnName

    @property
    def label(self) -> str:
        """How an option refers to this column."""
        is_usable = self.header and "," not in self.header and not self.header.startswith("-")
        return self.header if is_usable else str(self.index + 1)

    @property
    def is_text(self) -> bool:
        return self.content is Content.TEXT and self.name.role != "features" and not self.is_metadata

    @property
    def is_metadata(self) -> bool:
        is_indonesian = self.name.language and 2 * sum(" " in cell.strip() for cell in self.cells) > len(self.cells)
        return self.name.role == "metadata" and not is_indonesian


def build_columns(names: Sequence[str], rows: Sequence[list[str]], width: int, is_bilingual: bool) -> list[Column]:
    columns = []
    for index in range(width):
        header = names[index].strip() if index < len(names) else ""
        cells = [row[index] if index < len(row) else "" for row in rows]
        content = Content.TEXT if is_bilingual or not rows else classify_column(cells)
        name = ColumnName(None, get_language_label(header)) if is_bilingual else parse_column_name(header)
        columns.append(Column(index, header, cells, content, name))
    return columns


def find_columns(requested: str, columns: Sequence[Column], table_name: str) -> list[Column]:
    """The columns for an option's value: a name, a language, a number from 1, or several with commas between."""
    requested = str(requested).strip()
    for column in columns:
        if column.header and column.header.casefold() == requested.casefold():
            return [column]
    if "," in requested:
        return [column for part in requested.split(",") for column in find_columns(part, columns, table_name)]
    if requested.isdecimal() and 1 <= int(requested) <= len(columns):
        return [columns[int(requested) - 1]]
    if column_by_language := find_language_column(requested, columns):
        return [column_by_language]
    headers = ", ".join(repr(column.header) for column in columns if column.header)
    raise PostNormError(
        f"{table_name} has no column {requested!r}. Give a number from 1 to {len(columns)}"
        + (f", or one of {headers}." if headers else ".")
    )


def select_columns(columns: list[Column], options: ReadOptions, table_name: str, is_bilingual: bool) -> ColumnSelection:
    """The user's options decide first, then the names of the columns, then their content."""
    sources = find_columns(options.source_column, columns, table_name) if options.source_column else []
    targets = find_columns(options.target_column, columns, table_name) if options.target_column else []
    if len(targets) > 1:
        raise PostNormError(f"--target_column takes one column, not {options.target_column!r}")
    if not sources and options.source_fields and len(columns) > 2:
        sources, targets = _find_model_columns(columns, options, targets, table_name)
    is_explicit = bool(sources)
    sides = {side: chosen for side, chosen in zip(SIDES, (sources, targets), strict=True) if chosen}
    _assign_by_name(sides, columns, options)
    if is_bilingual and "source" not in sides and columns[0] not in sides.get("target", []):
        sides["source"] = [columns[0]]
    is_positional = not sides
    _assign_by_content(sides, columns, table_name)

    sources, target = sides["source"], sides["target"][0]
    if target in sources:
        raise PostNormError(f"{table_name}: the source and the target are the same column, {target.label!r}")
    ignored = [column for column in columns if column not in (*sources, target) and column.content is not Content.EMPTY]
    if options.infer_layout and not is_explicit and not is_bilingual:
        _check_ignored_columns(ignored, sources[0], target, columns, table_name)
    languages = _get_languages(sources[0], target, ignored)
    if is_positional and is_reversed(languages, options):
        sources, target, languages = [target], sources[0], languages[::-1]

    notes = [f"columns {' + '.join(map(_format_name, sources))} → {_format_name(target)}"]
    if ignored:
        notes.append("ignoring " + ", ".join(f"{_format_name(one)} ({one.content})" for one in ignored[:8]))
    source_indices, is_positional = [column.index for column in sources], is_positional and not any(languages)
    if len(sources) == 1:
        return ColumnSelection(source_indices, target.index, languages, is_positional, notes=notes)
    source_fields = list(options.source_fields or _get_field_kinds(sources))
    if len(source_fields) != len(sources):
        raise PostNormError(
            f"the model takes {len(source_fields)} source fields, but --source_column has {len(sources)}"
        )
    notes.append(f"source fields: {', '.join(source_fields)}")
    data_columns = [column.label for column in (*sources, target)]
    return ColumnSelection(source_indices, target.index, languages, False, source_fields, data_columns, notes)


def is_reversed(languages: Languages, options: ReadOptions) -> bool:
    """Whether `languages` are the direction in `options` backwards."""
    expected = options.source_lang, options.target_lang
    is_forward = any(map(is_same_language, languages, expected))
    return not is_forward and any(map(is_same_language, languages[::-1], expected))


def _format_name(column: Column) -> str:
    return format_excerpt(column.header or str(column.index + 1), 30)


def find_language_column(language: str | None, columns: Sequence[Column]) -> Column | None:
    named = {one.name.language: one for one in columns if one.name.language and one.content is not Content.ROW_NUMBERS}
    if matching := find_matching_language(language, list(named)):
        return named[matching]
    varieties = [column for label, column in named.items() if is_same_language(label, language)]
    return varieties[0] if len(varieties) == 1 else None


def _get_unassigned(sides: dict[str, list[Column]], columns: list[Column]) -> list[Column]:
    return [column for column in columns if not any(column in chosen for chosen in sides.values())]


def _assign_by_name(sides: dict[str, list[Column]], columns: list[Column], options: ReadOptions) -> None:
    for side, language in zip(SIDES, (options.source_lang, options.target_lang), strict=True):
        if side not in sides and (column := find_language_column(language, _get_unassigned(sides, columns))):
            sides[side] = [column]
    # Beside two columns of text, "source" may be the name of a corpus and "line" a number.
    has_two_texts = sum(column.is_text for column in columns) >= 2
    headers = {column.header.casefold() for column in columns if column.content is not Content.LANGUAGE_CODES}
    trusts_names = not has_two_texts or headers.issuperset(SIDES)
    for side in SIDES:
        candidates = [column for column in _get_unassigned(sides, columns) if column.is_text or trusts_names]
        named = [column for column in candidates if column.name.role == side]
        named = [column for column in named if column.header.casefold() == side] or named
        if side not in sides and len(named) == 1:
            sides[side] = named


def _assign_by_content(sides: dict[str, list[Column]], columns: list[Column], table_name: str) -> None:
    missing = [side for side in SIDES if side not in sides]
    if not missing:
        return
    unassigned = _get_unassigned(sides, columns)
    filled = [column for column in unassigned if column.content is not Content.EMPTY]
    texts = [column for column in unassigned if column.is_text]
    never_sides = (Content.ROW_NUMBERS, Content.NUMBERS, Content.LANGUAGE_CODES, Content.ATTRIBUTIONS)
    candidate_sets = (
        texts,
        [column for column in texts if column.name.role or column.name.language],
        [column for column in filled if column.content not in never_sides and not column.is_metadata],
        filled,
        unassigned,
    )
    for candidates in candidate_sets:
        # Keys beside text are never a side. If both columns are numbered, they are texts such as "word1" and "Wort1".
        counter_count = sum(is_counter(column.cells) for column in candidates)
        if len(candidates) == len(missing) and not (counter_count == 1 and len(missing) == 2):
            sides.update({side: [column] for side, column in zip(missing, candidates, strict=True)})
            return
    choices = texts if len(texts) > len(missing) else filled
    readings = [
        sides | {side: [column] for side, column in zip(missing, chosen, strict=True)}
        for chosen in combinations(choices, len(missing))
    ]
    if len(missing) == 2 and len(texts) == 3:
        readings.append({"source": texts[:2], "target": texts[2:]})
    if len(missing) == 2 and len(filled) == 3 and (tags := [one for one in filled if one.content is Content.TAGS]):
        first, second = (column for column in filled if column is not tags[0])
        readings.insert(0, {"source": [first, tags[0]], "target": [second]})
    problem = "cannot tell which columns are the source and the target"
    if len(texts) < len(missing):
        described = ", ".join(f"{_format_name(column)} holds {column.content}" for column in columns[:8])
        problem = f"expected two columns of text, but {described}"
    raise _build_ambiguity_error(table_name, problem, columns, readings)


def _check_ignored_columns(
    ignored: list[Column], source: Column, target: Column, columns: list[Column], table_name: str
) -> None:
    """Refuse to drop a column that the target depends on."""

    def is_needed(column: Column) -> bool:
        if column.content is Content.TAGS and any(";" in cell or "=" in cell for cell in column.cells):
            return not column.is_metadata
        share = 0.0 if column.content is Content.TAGS else DEPENDENCE_SHARES.get(column.content)
        is_measurement = column.content is Content.NUMBERS and len(set(column.cells)) > min(len(column.cells) / 4, 30)
        is_translation = column.content is Content.TEXT and (column.name.language or column.name.role == "target")
        if share is None or is_measurement or is_translation:
            return False
        if column.is_metadata and column.content is not Content.LANGUAGE_CODES:
            return False
        return does_target_depend_on(column.cells, source.cells, target.cells, share)

    if needed := list(filter(is_needed, ignored)):
        problem = f"the target may depend on column {', '.join(map(_format_name, needed))} as well as on the source"
        readings = [{"source": [source, *needed], "target": [target]}, {"source": [source], "target": [target]}]
        raise _build_ambiguity_error(table_name, problem, columns, readings)


def _build_ambiguity_error(
    table_name: str, problem: str, columns: list[Column], readings: list[dict[str, list[Column]]]
) -> PostNormError:
    lines = [f"{table_name}: {problem}. Its first rows:"]
    for row_index in range(min(len(columns[0].cells), 3) if columns else 0):
        cells = (f"{column.label}: {format_excerpt(column.cells[row_index], 30)}" for column in columns[:8])
        lines.append("  " + "  ".join(cells))
    if readings:
        lines.append("Add the options for the reading that you mean:")
    for reading in readings[:MAX_LISTED_READINGS]:
        flags = (f"--{side}_column {shlex.quote(','.join(one.label for one in reading[side]))}" for side in SIDES)
        examples = (" + ".join(format_excerpt("".join(one.cells[:1]), 30) for one in reading[side]) for side in SIDES)
        lines.append(f"  {' '.join(flags)}    ({' → '.join(examples)})")
    return PostNormError("\n".join(lines))


def _get_languages(source: Column, target: Column, ignored: list[Column]) -> Languages:
    """From the header, or from two constant columns of codes, as in "deu, eng, Danke., Thanks."."""
    codes = [one for one in ignored if one.content is Content.LANGUAGE_CODES and len(set(one.cells)) == 1]
    if len(codes) == 2 and not source.name.language and not target.name.language:
        codes.sort(key=lambda column: column.header.casefold().startswith(("target", "tgt", "trg")))
        if not codes[0].header and source.index > target.index:
            codes.reverse()
        return get_language_label(codes[0].cells[0].strip()), get_language_label(codes[1].cells[0].strip())
    return source.name.language, target.name.language


def _get_field_kinds(sources: list[Column]) -> list[str]:
    """Tags and labels become whole tokens. A few lemmas, each repeated, look like labels, so one field stays text."""
    closed_contents = (Content.TAGS, Content.LABELS, Content.LANGUAGE_CODES)
    open_columns = [column for column in sources if column.content not in closed_contents]
    labels = [column for column in sources if column.content is not Content.TAGS]
    open_columns = open_columns or sorted(labels, key=lambda column: len(set(column.cells)))[-1:]
    return [TEXT_FIELD if column in open_columns else TAG_FIELD for column in sources]


def _find_model_columns(
    columns: list[Column], options: ReadOptions, targets: list[Column], table_name: str
) -> tuple[list[Column], list[Column]]:
    """The columns that a model with several source fields was trained on, if this table has the same layout."""
    labels, source_fields = options.data_columns or [], options.source_fields or []
    by_label = {column.label.casefold(): column for column in columns}
    by_label |= {str(column.index + 1): column for column in columns}
    if labels and all(label.casefold() in by_label for label in labels):
        *sources, target = (by_label[label.casefold()] for label in labels)
        tag_indices = {column.index for column, kind in zip(sources, source_fields, strict=True) if kind == TAG_FIELD}
        is_misplaced = any(one.content is Content.TAGS and one.index not in tag_indices for one in (*sources, target))
        if not is_misplaced and all(column.content is not Content.ROW_NUMBERS for column in (*sources, target)):
            return sources, targets or [target]
    raise PostNormError(
        f"the model takes {len(source_fields)} source fields ({', '.join(source_fields)}), and the columns of "
        f"{table_name} differ from those that it was trained on ({', '.join(labels)}). "
        "Name them, for example with --source_column 1,3 --target_column 2."
    )
