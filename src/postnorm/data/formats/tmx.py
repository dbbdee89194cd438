"""TMX translation memories: one column for each language, starting with `srclang`."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from ...text.languages import find_matching_language
from .table import SAMPLE_ROWS, Row, Table
from .xml_documents import extract_segment_text, get_local_name, iterate_elements

XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"


def read_tmx(path: Path) -> Table:
    declared_sources: Counter[str] = Counter()
    units = _read_units(path, declared_sources)
    first_units = list(islice(units, SAMPLE_ROWS))
    languages = list(dict.fromkeys(language for _, segments in first_units for language in segments))
    for declared_source, _ in declared_sources.most_common():
        if source_language := find_matching_language(declared_source, languages):
            languages.sort(key=lambda language: language != source_language)
            break

    def iterate_rows() -> Iterator[Row]:
        for line_number, segments in chain(first_units, units):
            yield line_number, [segments.get(language, "") for language in languages]

    return Table(str(path), "TMX", iterate_rows(), languages, is_bilingual=True)


def _read_units(path: Path, declared_sources: Counter[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each unit's line number and its text by language. Counts the units that each `srclang` applies to."""
    header_source = ""
    for element in iterate_elements(path, "header", "tu"):
        if get_local_name(element) == "header":
            header_source = element.get("srclang", "")
            continue
        declared_sources[element.get("srclang", header_source)] += 1
        segments: dict[str, str] = {}
        for variant in element.iterchildren("{*}tuv"):
            language = (variant.get(XML_LANG) or variant.get("lang") or "").lower().replace("_", "-")
            for segment in variant.iterchildren("{*}seg"):
                segments.setdefault(language, extract_segment_text(segment))
        yield element.sourceline, segments
