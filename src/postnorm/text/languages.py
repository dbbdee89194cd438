"""Language codes and names, normalized to BCP 47 tags. langcodes is imported only when a spelling needs it."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

LANGUAGE_CODE = re.compile(r"[a-z]{2,3}([-_][a-z0-9]{2,8}){0,3}", re.IGNORECASE | re.ASCII)
QUALIFIED_NAME = re.compile(r"(.+?)\s*[(\[](.+)[)\]]")
MAX_NAME_LENGTH = 60

# Valid ISO 639 codes that in a header or a file extension are abbreviations, and the codes for "no one language".
_RESERVED_CODES = (
    "in src tgt trg txt tsv csv raw tok bpe spm lem tag ref hyp out dev val pos key idx uid url seg sys new old "
    "dat doc log tmp bak lex dic ids mis mul und zxx"
)
RESERVED_CODES = frozenset(_RESERVED_CODES.split())


@lru_cache(maxsize=4096)
def normalize_language(name: str | None) -> str | None:
    """The BCP 47 tag for a language code or name, or None if `name` is neither.

    "deu", "ger", "deu_Latn", "German" and "Deutsch" give "de". "pt_br" and "Portuguese (Brazil)" give "pt-BR".
    """
    name = (name or "").strip()
    if not name or len(name) > MAX_NAME_LENGTH:
        return None
    if LANGUAGE_CODE.fullmatch(name):
        if re.split("[-_]", name)[0].lower() in RESERVED_CODES:
            return None
        if tag := _standardize_code(name):
            return tag
    if code := _look_up_name("language", name):
        return _standardize_code(code)
    if (match := QUALIFIED_NAME.fullmatch(name)) and (language := normalize_language(match[1])):
        qualifier = _look_up_name("script", match[2]) or _look_up_name("territory", match[2]) or match[2]
        return _standardize_code(f"{language}-{qualifier}") or language
    return None


def get_base_language(name: str | None) -> str | None:
    """The language without its script and region: "zho_Hant" gives "zh". None if `name` is not a language."""
    if name and re.fullmatch("[a-z]{2}", name) and name not in RESERVED_CODES | {"iw", "ji", "jw", "mo", "sh", "tl"}:
        return name  # already canonical (the listed codes are deprecated aliases); this avoids importing langcodes
    tag = normalize_language(name)
    return tag and tag.partition("-")[0]


def is_same_language(first: str | None, second: str | None) -> bool:
    """Whether two spellings name one language, in any script or region. Other labels are compared without case."""
    if not first or not second:
        return False
    if first.casefold() == second.casefold():
        return True
    base_languages = {get_base_language(first), get_base_language(second)}
    return None not in base_languages and (len(base_languages) == 1 or base_languages == {"no", "nb"})


def find_matching_language(name: str | None, candidates: Sequence[str]) -> str | None:
    """The one candidate that `name` means, as it is spelled in `candidates`. None if there is none, or several.

    The closest spelling wins. "pt" matches a lone "pt-BR" and "pt-BR" matches "pt", but "pt-PT" never matches "pt-BR".
    """
    if not name:
        return None
    for is_match in (_is_same_label, _is_same_tag, _is_same_variety, _is_compatible_variety):
        if matches := list(dict.fromkeys(candidate for candidate in candidates if is_match(name, candidate))):
            return matches[0] if len(matches) == 1 else None
    return None


def get_default_script(name: str | None) -> str | None:
    """The ISO 15924 code of the script that a language is usually written in, such as "Cyrl" for "be"."""
    tag = normalize_language(name)
    return tag and _parse_tag(tag).maximize().script


def _is_same_label(first: str, second: str) -> bool:
    return first.casefold() == second.casefold()


def _is_same_tag(first: str, second: str) -> bool:
    return normalize_language(first) is not None and normalize_language(first) == normalize_language(second)


def _is_same_variety(first: str, second: str) -> bool:
    """Compatible, and in one script once defaults are filled in: "zh-TW" and "zh-Hant"."""
    return _is_compatible_variety(first, second) and get_default_script(first) == get_default_script(second)


def _is_compatible_variety(first: str, second: str) -> bool:
    first_tag, second_tag = normalize_language(first), normalize_language(second)
    if not first_tag or not second_tag or not is_same_language(first_tag, second_tag):
        return False
    if "-" not in first_tag or "-" not in second_tag:
        return True
    territories = {_parse_tag(tag).territory for tag in (first_tag, second_tag)} - {None}
    return len(territories) < 2 and get_default_script(first_tag) == get_default_script(second_tag)


def _parse_tag(tag: str) -> Any:
    import langcodes

    return langcodes.Language.get(tag)


def _standardize_code(code: str) -> str | None:
    import langcodes

    if not langcodes.tag_is_valid(code):
        return None
    tag = langcodes.standardize_tag(code, macro=True)
    return None if tag.partition("-")[0] in RESERVED_CODES else tag


def _look_up_name(category: str, name: str) -> str | None:
    """An exact match in any language. `langcodes.find` also matches prefixes, so "English is hard" would be "en"."""
    from language_data.names import normalize_name

    for name_language in ("en", "und"):
        if codes := _load_name_index(category, name_language).get(normalize_name(name)):
            return codes[0].decode()
    return None


@cache
def _load_name_index(category: str, name_language: str) -> Any:
    from language_data.names import load_trie
    from language_data.util import data_filename

    return load_trie(data_filename(f"trie/{name_language}/name_to_{category}.marisa"))
