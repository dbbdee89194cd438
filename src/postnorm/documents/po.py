"""gettext catalogs. polib parses the file; only the lines of the entries that are filled change."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ..data.formats.po import find_singular_index, get_catalog_language, get_header_field, load_catalog
from ..errors import PostNormError
from ..text.languages import get_base_language, normalize_language
from .raw_lines import get_terminator, read_raw_lines
from .session import NOTE_PREFIX, Item, Session, TextResult, format_review_note

PLURAL_COUNT = re.compile(r"nplurals\s*=\s*(\d+)")
DEFAULT_PLURAL_FORMS = "nplurals=2; plural=(n != 1);"  # what gettext assumes
PRINTF_DIRECTIVE = re.compile(
    r"%(?:%|(\(\w+\)|\d+\$)?[-+ #0']*+(?:\*(?:\d+\$)?|\d*+)(?:\.(?:\*(?:\d+\$)?|\d*+))?(?:<\w+>|[hlLqjzt]*+[a-zA-Z@])|)"
)
BRACE_FIELD = re.compile(r"\{[^{}]*\}|[{}]")


class EntryLines(NamedTuple):
    """Line indices of an entry."""

    comments: int
    keywords: int
    msgstr: int
    end: int


def translate_po(path: Path, output: BinaryIO, session: Session) -> None:
    catalog = load_catalog(path)
    lines = list(read_raw_lines(path, catalog.encoding))
    byte_order_mark = "\ufeff" if lines and lines[0].startswith("\ufeff") else ""
    lines[:1] = [line.removeprefix("\ufeff") for line in lines[:1]]
    terminator = get_terminator(lines)
    entries = [entry for entry in catalog if entry.msgid and not entry.obsolete]
    all_ranges = list(_find_entries(lines))
    ranges = [one for one in all_ranges if not _has_empty_msgid(lines, one)]
    if len(ranges) != len(entries) or not entries:
        raise PostNormError(f"{path} has no messages, or is not laid out as gettext writes catalogs")

    document_language = get_catalog_language(catalog) or None
    header_updates = _complete_header(catalog, document_language or session.target_language)
    catalog.metadata |= header_updates
    plural_count = PLURAL_COUNT.search(get_header_field(catalog, "Plural-Forms"))
    form_count, singular_index = int(plural_count[1]) if plural_count else 2, find_singular_index(catalog)

    items = []
    for entry, entry_lines in zip(entries, ranges, strict=True):
        sources = _get_untranslated_sources(entry, min(form_count, 20), singular_index)
        if sources:
            items.append(Item(entry_lines.keywords + 1, list(sources.values()), (entry, entry_lines, sources)))
        else:
            session.summary.kept_count += 1
    for (entry, entry_lines, sources), results in session.translate_items(items, document_language):
        is_valid = all(map(_are_placeholders_kept, [entry] * len(results), sources.values(), results))
        translations = {form: result.text for form, result in zip(sources, results, strict=True)} if is_valid else {}
        note = format_review_note(results if is_valid else session.reject_results(results))
        block = _fill_entry(entry, lines, entry_lines, translations, note, terminator)
        lines[entry_lines.comments : entry_lines.end] = [block] + [""] * (entry_lines.end - entry_lines.comments - 1)

    encoding = catalog.encoding
    if not _can_encode("".join(lines), encoding) or "charset=CHARSET" in get_header_field(catalog, "Content-Type"):
        encoding, header_updates["Content-Type"] = "utf-8", "text/plain; charset=UTF-8"
    if header_updates:
        header_lines = next((one for one in all_ranges[:1] if one not in ranges[:1]), None)
        _update_header(lines, header_lines, header_updates, terminator)
        session.summary.notes.append(f"set the header's {', '.join(header_updates)}")
    output.write((byte_order_mark + "".join(lines)).encode(encoding))


def _find_entries(lines: list[str]) -> Iterator[EntryLines]:
    stripped = [line.strip() for line in lines]
    keywords = None
    for index, line in enumerate(stripped):
        if keywords is None and line.startswith(("msgctxt", "msgid")):
            keywords = index
        elif keywords is not None and line.startswith("msgstr"):
            comments, end = keywords, index + 1
            while comments and stripped[comments - 1].startswith("#") and not stripped[comments - 1].startswith("#~"):
                comments -= 1
            for later_index in range(end, len(lines)):
                if stripped[later_index].startswith(('"', "msgstr")):
                    end = later_index + 1
                elif stripped[later_index]:
                    break
            yield EntryLines(comments, keywords, index, end)
            keywords = None


def _has_empty_msgid(lines: list[str], entry_lines: EntryLines) -> bool:
    return bool(re.search(r'(^|\s)msgid(\s*"")+\s*\Z', "".join(lines[entry_lines.keywords : entry_lines.msgstr])))


def _get_untranslated_sources(entry: Any, form_count: int, singular_index: int) -> dict[int, str]:
    """The source text for each empty form."""
    if not entry.msgid_plural:
        return {} if entry.msgstr or not entry.msgid.strip() else {0: entry.msgid}
    # A form that also serves other counts than one, as in Japanese or Russian, needs the plural's placeholders.
    has_own_singular = form_count == 2 or _list_placeholders(entry.msgid) == _list_placeholders(entry.msgid_plural)
    singular = entry.msgid if has_own_singular and form_count > 1 else entry.msgid_plural
    sources = {form: singular if form == singular_index else entry.msgid_plural for form in range(form_count)}
    return {form: source for form, source in sources.items() if not entry.msgstr_plural.get(form) and source.strip()}


def _list_placeholders(text: str) -> list[str]:
    """Unnamed printf arguments in order, then the named and numbered ones sorted."""
    directives = [match for match in PRINTF_DIRECTIVE.finditer(text) if match[0] != "%%"]
    return [match[0] for match in directives if not match[1]] + sorted(match[0] for match in directives if match[1])


def _are_placeholders_kept(entry: Any, source: str, result: TextResult) -> bool:
    formats = [flag for flag in entry.flags if flag.endswith("-format") and not flag.startswith("no-")]
    if any("brace" in name or name in ("java-format", "csharp-format") for name in formats):
        return sorted(BRACE_FIELD.findall(source)) == sorted(BRACE_FIELD.findall(result.text))
    return not formats or _list_placeholders(source) == _list_placeholders(result.text)


def _format_field(keyword: str, text: str, terminator: str) -> str:
    from polib import escape

    text_lines = re.findall(r"[^\n]*\n|[^\n]+", text)
    strings = [f'"{escape(line)}"' for line in (["", *text_lines] if len(text_lines) > 1 else [text])]
    return f"{keyword} {terminator.join(strings)}{terminator}"


def _fill_entry(
    entry: Any, lines: list[str], entry_lines: EntryLines, translations: dict[int, str], note: str, terminator: str
) -> str:
    comments = [line for line in lines[entry_lines.comments : entry_lines.keywords] if f"# {NOTE_PREFIX}" not in line]
    fields = lines[entry_lines.keywords : entry_lines.end]
    if translations:
        if "fuzzy" not in entry.flags:
            # Flags come last, but for the previous msgid.
            index = next((i for i, line in enumerate(comments) if line.startswith(("#,", "#|"))), len(comments))
            has_flags = index < len(comments) and comments[index].startswith("#,")
            flags_line = comments.pop(index).replace("#,", "#, fuzzy,", 1) if has_flags else f"#, fuzzy{terminator}"
            comments.insert(index, flags_line)
        forms = sorted(({form: text for form, text in entry.msgstr_plural.items() if text} | translations).items())
        fields[entry_lines.msgstr - entry_lines.keywords :] = [
            _format_field(f"msgstr[{form}]" if entry.msgid_plural else "msgstr", text, terminator)
            for form, text in forms
        ]
    index = next((i for i, line in enumerate(comments) if line[1:2] in (".", ":", ",", "|")), len(comments))
    return "".join([*comments[:index], f"# {note}{terminator}", *comments[index:], *fields])


def _complete_header(catalog: Any, language: str | None) -> dict[str, str]:
    """The fields that a template leaves open and msgfmt needs."""
    updates = {}
    if not get_header_field(catalog, "Content-Type"):
        updates["Content-Type"] = "text/plain; charset=UTF-8"
    if not get_catalog_language(catalog) and (tag := normalize_language(language)):
        updates["Language"] = tag.replace("-", "_")
    has_plurals = any(entry.msgid_plural and not entry.obsolete for entry in catalog)
    plural_forms = get_header_field(catalog, "Plural-Forms")
    if (has_plurals or plural_forms) and not PLURAL_COUNT.search(plural_forms):
        updates["Plural-Forms"] = _look_up_plural_forms(language)
    return updates


def _look_up_plural_forms(language: str | None) -> str:
    from babel import UnknownLocaleError
    from babel.messages.plurals import get_plural

    try:
        return get_plural(get_base_language(language) or "en").plural_forms
    except (UnknownLocaleError, ValueError):
        return DEFAULT_PLURAL_FORMS


def _update_header(lines: list[str], header_lines: EntryLines | None, updates: dict[str, str], terminator: str) -> None:
    from polib import unescape

    start, end = (header_lines.msgstr, header_lines.end) if header_lines else (0, 0)
    header = "".join(unescape(line[line.index('"') + 1 : line.rindex('"')]) for line in lines[start:end] if '"' in line)
    fields = {line.partition(":")[0].lower(): line for line in header.split("\n") if line}
    fields |= {name.lower(): f"{name}: {value}" for name, value in updates.items()}
    msgstr = _format_field("msgstr", "".join(f"{line}\n" for line in fields.values()), terminator)
    lines[start:end] = [msgstr if header_lines else f'msgid ""{terminator}{msgstr}{terminator}']


def _can_encode(text: str, encoding: str) -> bool:
    try:
        codecs.encode(text, encoding)
    except UnicodeEncodeError:
        return False
    return True
