"""XLIFF 1.x and 2.x. Inline codes reach the model as short tags, and are put back as the elements that they were."""

import copy
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ..data.formats.xliff import (
    MACHINE_SUBSTATE,
    UNTRANSLATED_STATES,
    find_segments,
    get_unit_languages,
    is_translatable,
)
from ..data.formats.xml_documents import (
    PARSER_OPTIONS,
    Element,
    extract_segment_text,
    get_local_name,
    wrap_xml_errors,
)
from ..errors import PostNormError
from ..text.compression import open_decompressed
from ..text.languages import is_same_language, normalize_language
from .session import Item, Session, format_review_note

CONTAINER_CODES = ("g", "pc", "mrk")
START_CODES, END_CODES = ("bpt", "bx", "sc", "sm"), ("ept", "ex", "ec", "em")
CODE_TAG = re.compile(r"(</?code\d+/?>)")
INVALID_XML_CHARACTER = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


class Segment(NamedTuple):
    unit: Element
    container: Element  # the trans-unit, or in XLIFF 2 the segment
    source: Element
    codes: dict[str, Element]  # by the tag that the model sees


def translate_xliff(path: Path, output: BinaryIO, session: Session) -> None:
    from lxml import etree

    with wrap_xml_errors(path), open_decompressed(path) as file:
        tree = etree.parse(file, etree.XMLParser(strip_cdata=False, **PARSER_OPTIONS))
    if get_local_name(root := tree.getroot()) != "xliff":
        raise PostNormError(f"{path} is not XLIFF: its root element is <{get_local_name(root)}>")
    units_by_language: dict[str | None, list[Element]] = {}
    for unit in filter(is_translatable, root.iter("{*}trans-unit", "{*}unit")):
        source_language, target_language = get_unit_languages(unit)
        language = None if is_same_language(source_language, target_language) else target_language  # as in a template
        units_by_language.setdefault(language, []).append(unit)

    for language, units in units_by_language.items():
        for segment, results in session.translate_items(list(_find_untranslated(units, session)), language):
            if (content := _parse_translation(results[0].text, segment)) is None:
                results = session.reject_results(results)
            else:
                _set_target(segment, content)
            _add_note(segment, format_review_note(results))
    if tag := normalize_language(session.target_language):
        for element in root.iter("{*}xliff", "{*}file"):
            for source_name, target_name in (("source-language", "target-language"), ("srcLang", "trgLang")):
                if element.get(source_name) and not element.get(target_name):
                    element.set(target_name, tag)
    standalone = tree.docinfo.standalone or None
    output.write(etree.tostring(tree, encoding=tree.docinfo.encoding, xml_declaration=True, standalone=standalone))


def _find_untranslated(units: list[Element], session: Session) -> Iterator[Item[Segment]]:
    for unit in units:
        for container, source, target in find_segments(unit, include_untranslated=True):
            target_text = "" if target is None else extract_segment_text(target).strip()
            # Extraction tools copy the source into the target, and mark it as untranslated.
            state = container.get("state") or container.find("{*}target").get("state") if target_text else None
            if target_text and not (
                state in UNTRANSLATED_STATES and target_text == extract_segment_text(source).strip()
            ):
                session.summary.kept_count += 1
                continue
            codes: dict[str, Element] = {}
            if (text := _serialize_source(source, codes)).strip():
                yield Item(source.sourceline, [text], Segment(unit, container, source, codes))


def _serialize_source(element: Element, codes: dict[str, Element]) -> str:
    """The text with tags for its inline elements. Adds each tag and its element to `codes`."""
    parts, open_tags = [element.text or ""], {}
    end_keys = {_get_pair_key(child) for child in element if get_local_name(child) in END_CODES}
    for child in element:
        name, tag = get_local_name(child), f"code{len(codes) + 1}"
        if _is_container(child):
            codes[f"<{tag}>"] = codes[f"</{tag}>"] = child
            parts.append(f"<{tag}>{_serialize_source(child, codes)}</{tag}>")
        elif name:
            if name in START_CODES and _get_pair_key(child) in end_keys:
                open_tags[_get_pair_key(child)] = tag
                parts.append(f"<{tag}>")
            elif name in END_CODES and _get_pair_key(child) in open_tags:
                parts.append(f"</{open_tags.pop(_get_pair_key(child))}>")
            else:
                parts.append(f"<{tag}/>")
            codes[parts[-1]] = child
        parts.append(child.tail or "")
    return "".join(parts)


def _is_container(code: Element) -> bool:
    """Whether an inline element holds text to translate."""
    is_protected = code.get("mtype") == "protected" or code.get("translate") == "no"
    return get_local_name(code) in CONTAINER_CODES and not is_protected


def _get_pair_key(code: Element) -> str | None:
    return code.get("startRef") or code.get("rid") or code.get("id")


def _parse_translation(text: str, segment: Segment) -> Element | None:
    """An element that holds the translation, or None if an inline code is missing, repeated or out of order."""
    pieces = CODE_TAG.split(text)
    tags = pieces[1::2]
    if sorted(tags) != sorted(segment.codes) or INVALID_XML_CHARACTER.search(text):
        return None
    content = segment.source.makeelement(segment.source.tag)
    content.text = pieces[0]
    parents, opened_tags = [("", content)], set()
    for tag, following_text in zip(tags, pieces[2::2], strict=True):
        code, opening_tag = segment.codes[tag], tag.replace("</", "<")
        opened_tags.add(tag)
        if opening_tag not in opened_tags:
            return None
        if not _is_container(code):
            parents[-1][1].append(child := copy.deepcopy(code))
            child.tail = None
        elif tag == opening_tag:
            parents[-1][1].append(child := code.makeelement(code.tag, code.attrib))
            parents.append((tag, child))
        elif parents.pop()[0] != opening_tag:
            return None
        _append_text(parents[-1][1], following_text)
    return content


def _append_text(element: Element, text: str) -> None:
    if len(element):
        element[-1].tail = (element[-1].tail or "") + text
    else:
        element.text = (element.text or "") + text


def _create_sibling(anchor: Element, name: str, is_before: bool = False) -> Element:
    """A new element next to `anchor`, in its namespace and with its indentation."""
    element = anchor.makeelement(anchor.tag.removesuffix(get_local_name(anchor)) + name)
    previous = anchor.getprevious()
    indentation = anchor.getparent().text if previous is None else previous.tail
    parent = anchor.getparent()
    parent.insert(parent.index(anchor) + (not is_before), element)
    element.tail, anchor.tail = (indentation, anchor.tail) if is_before else (anchor.tail, indentation)
    return element


def _set_target(segment: Segment, content: Element) -> None:
    container, source = segment.container, segment.source
    segmented_source = container.find("{*}seg-source")
    if (target := container.find("{*}target")) is None:
        target = _create_sibling(
            container.find("{*}source") if segmented_source is None else segmented_source, "target"
        )
    destination = target
    if get_local_name(source) == "mrk":  # one of several segments in the unit
        if not len(target):
            target.text = segmented_source.text
            target.extend(map(copy.deepcopy, segmented_source))
            for mark in target.iterfind(".//{*}mrk[@mtype='seg']"):
                mark.text, mark[:] = None, []
        marks = (mark for mark in target.iter("{*}mrk") if mark.get("mid") == source.get("mid"))
        if (destination := next(marks, None)) is None:
            target.append(destination := source.makeelement(source.tag, source.attrib))
    destination.text, destination[:] = content.text, list(content)
    if container is segment.unit:
        target.attrib.update({"state": "needs-review-translation", "state-qualifier": "mt-suggestion"})
        container.attrib.pop("approved", None)
    else:
        container.attrib.update({"state": "translated", "subState": MACHINE_SUBSTATE})


def _add_note(segment: Segment, text: str) -> None:
    unit = segment.unit
    if segment.container is unit:
        anchor = list(unit.iterchildren("{*}source", "{*}seg-source", "{*}target", "{*}note"))[-1]
        note = _create_sibling(anchor, "note")
        note.set("from", "postnorm")
    else:
        if (notes := unit.find("{*}notes")) is None:
            anchor = next(unit.iterchildren("{*}originalData", "{*}segment", "{*}ignorable"))
            notes = _create_sibling(anchor, "notes", is_before=True)
        notes.append(note := notes.makeelement(notes.tag.removesuffix("s"), {"category": "postnorm"}))
    note.text = text
