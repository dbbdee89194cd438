"""Streaming XML in its declared encoding. External entities and DTDs are never fetched."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...errors import PostNormError
from ...text.compression import open_decompressed

type Element = Any  # lxml.etree._Element

# Without huge_tree, libxml2 limits nesting to 256 levels, a text node to 10 MB, and the expansion of entities.
PARSER_OPTIONS: dict[str, Any] = {"resolve_entities": "internal", "no_network": True, "load_dtd": False}


@contextmanager
def wrap_xml_errors(path: Path) -> Iterator[None]:
    from lxml import etree

    try:
        yield
    except etree.XMLSyntaxError as error:
        raise PostNormError(f"{path} is not well-formed XML, or is past a parser limit: {error.msg}") from None


def read_root_name(path: Path) -> str:
    from lxml import etree

    with wrap_xml_errors(path), open_decompressed(path) as file:
        _, root = next(etree.iterparse(file, events=("start",), **PARSER_OPTIONS))
        return get_local_name(root)


def iterate_elements(path: Path, *names: str) -> Iterator[Element]:
    """Each complete element with one of these local names. It is freed once the next one is requested."""
    from lxml import etree

    tags = [f"{{*}}{name}" for name in names]
    with wrap_xml_errors(path), open_decompressed(path) as file:
        for _, element in etree.iterparse(file, tag=tags, remove_comments=True, remove_pis=True, **PARSER_OPTIONS):
            yield element
            element.clear()
            while element is not None:
                while element.getprevious() is not None and element.getparent() is not None:
                    del element.getparent()[0]
                element = element.getparent()


def get_local_name(element: Element) -> str:
    return element.tag.rpartition("}")[2] if isinstance(element.tag, str) else ""


def extract_segment_text(element: Element, original_data: dict[str, str] | None = None) -> str:
    """A TMX or XLIFF segment as text. An inline code becomes the markup that it stands for, or else a short tag."""
    parts = [element.text or ""]
    for child in element:
        name, content = get_local_name(child), extract_segment_text(child, original_data)
        start, end, standalone = (
            _get_native_code(child, suffix, original_data or {}) for suffix in ("Start", "End", "")
        )
        identifier = child.get("id") or child.get("x") or child.get("i")
        opening = f'{name} id="{identifier}"' if identifier else name
        if name in ("g", "pc"):
            parts.append(f"{start}{content}{end}" if start and end else f"<{opening}>{content}</{name}>")
        elif name in ("mrk", "hi", "sub", "sm", "em") or content:
            parts.append(content)
        elif name:
            parts.append(standalone or f"<{opening}/>")
        parts.append(child.tail or "")
    return "".join(parts)


def _get_native_code(element: Element, suffix: str, original_data: dict[str, str]) -> str | None:
    native_code = original_data.get(element.get(f"dataRef{suffix}"))
    return native_code or element.get(f"disp{suffix}") or (None if suffix else element.get("equiv-text"))
