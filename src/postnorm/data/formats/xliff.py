"""XLIFF 1.x and 2.x."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from ...errors import PostNormError
from ...text.languages import is_same_language
from .table import FUZZY, UNTRANSLATED, Row, Table
from .xml_documents import Element, extract_segment_text, get_local_name, iterate_elements

UNTRANSLATED_STATES = ("new", "needs-translation", "initial")
UNREVIEWED_QUALIFIERS = ("fuzzy-match", "mt-suggestion", "tm-suggestion", "leveraged-mt")
MACHINE_SUBSTATE = "postnorm:needs-review"  # XLIFF 2 has no such state of its own


def read_xliff(path: Path) -> Table:
    skipped: Counter[str] = Counter()
    languages: list[str | None] = []
    rows = _read_rows(path, languages, skipped)
    first_rows = list(islice(rows, 1))
    source_language, target_language = languages or (None, None)
    column_names = [source_language or "source", target_language or "target"]
    return Table(str(path), "XLIFF", chain(first_rows, rows), column_names, is_bilingual=True, skipped=skipped)


def get_unit_languages(unit: Element) -> list[str | None]:
    attributes = {name: value for ancestor in unit.iterancestors() for name, value in ancestor.items()}
    source_language = attributes.get("source-language") or attributes.get("srcLang")
    return [source_language, attributes.get("target-language") or attributes.get("trgLang")]


def is_translatable(unit: Element) -> bool:
    """The nearest `translate` attribute decides."""
    values = (element.get("translate") for element in chain([unit], unit.iterancestors()))
    return next(filter(None, values), "yes") != "no"


def _read_rows(path: Path, languages: list[str | None], skipped: Counter[str]) -> Iterator[Row]:
    """Fills `languages` from the first translated unit."""
    checked_parent = None
    for unit in iterate_elements(path, "trans-unit", "unit"):
        if not is_translatable(unit):
            skipped["as not to be translated"] += 1
            continue
        original_data = {data.get("id"): data.text or "" for data in unit.iterfind("{*}originalData/{*}data")}
        for container, source, target in find_segments(unit):
            target_text = "" if target is None else extract_segment_text(target, original_data)
            if reason := _get_skip_reason(container) if target_text.strip() else UNTRANSLATED:
                skipped[reason] += 1
                continue
            if unit.getparent() is not checked_parent:
                checked_parent = unit.getparent()
                _check_languages(path, unit, languages)
            yield source.sourceline, [extract_segment_text(source, original_data), target_text]


def _check_languages(path: Path, unit: Element, languages: list[str | None]) -> None:
    unit_languages = get_unit_languages(unit)
    if not languages:
        languages.extend(unit_languages)
    for expected, found in zip(languages, unit_languages, strict=True):
        if expected and found and not is_same_language(expected, found):
            raise PostNormError(
                f"{path}, line {unit.sourceline}: this unit has the language {found!r} where earlier ones have "
                f"{expected!r}. Save each language pair as its own file."
            )


def find_segments(
    unit: Element, include_untranslated: bool = False
) -> Iterator[tuple[Element, Element, Element | None]]:
    """Each segment's container, source and target. `include_untranslated` also segments a unit with no target."""
    for container in unit.iterchildren("{*}segment") if get_local_name(unit) == "unit" else [unit]:
        source, target = container.find("{*}source"), container.find("{*}target")
        source_marks = container.findall("{*}seg-source//{*}mrk[@mtype='seg']")
        target_marks = {mark.get("mid"): mark for mark in container.iterfind("{*}target//{*}mrk[@mtype='seg']")}
        is_untranslated = target is None or not (len(target) or (target.text or "").strip())
        if source_marks and (target_marks or (include_untranslated and is_untranslated)):
            yield from ((container, mark, target_marks.get(mark.get("mid"))) for mark in source_marks)
        elif source is not None:
            yield container, source, target


def _get_skip_reason(container: Element) -> str | None:
    target = container.find("{*}target")
    state = target.get("state") or container.get("state") or ""
    if container.get("approved") == "yes" or state in ("final", "signed-off", "reviewed"):
        return None
    if state in UNTRANSLATED_STATES:
        return UNTRANSLATED
    is_suggestion = state != "translated" and target.get("state-qualifier") in UNREVIEWED_QUALIFIERS
    return (
        FUZZY if state.startswith("needs-") or is_suggestion or container.get("subState") == MACHINE_SUBSTATE else None
    )
