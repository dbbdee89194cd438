"""A card's languages and example input, derived from the config and the vocabulary and never from a training pair."""

from itertools import islice
from typing import Any

from ..text.fields import TAG_FIELD
from ..text.languages import get_base_language
from ..text.tags import prepend_language_tag
from ..tokenization import get_tag_languages
from ..tokenization.source_fields import TAG_MARKER

EXAMPLE_SENTENCES = {
    "ar": "المكتبة مغلقة اليوم.",
    "de": "Die Bibliothek ist heute geschlossen.",
    "en": "The library is closed today.",
    "es": "La biblioteca está cerrada hoy.",
    "fr": "La bibliothèque est fermée aujourd'hui.",
    "it": "La biblioteca è chiusa oggi.",
    "ja": "図書館は今日休みです。",
    "ko": "도서관은 오늘 문을 닫습니다.",
    "nl": "De bibliotheek is vandaag gesloten.",
    "pl": "Biblioteka jest dziś zamknięta.",
    "pt": "A biblioteca está fechada hoje.",
    "ru": "Библиотека сегодня закрыта.",
    "tr": "Kütüphane bugün kapalı.",
    "zh": "图书馆今天不开门。",
}
EXAMPLE_TOKEN_COUNT = 4


def list_language_codes(config: Any, tokenizer: Any) -> list[str]:
    languages = [config.source_lang, config.target_lang, *(get_tag_languages(tokenizer) if tokenizer else [])]
    return list(dict.fromkeys(filter(None, map(get_base_language, languages))))


def build_example_input(config: Any, tokenizer: Any) -> str:
    """A sentence in the source language, or the first symbols of a closed vocabulary; with a tag if one is required."""
    if tokenizer is None:
        return "a text"
    source_language = get_base_language(config.source_lang)
    if tokenizer.is_subwords:
        text = EXAMPLE_SENTENCES.get(source_language or "en", f"A sentence in the source language ({source_language}).")
    else:
        vocabulary, added_tokens = tokenizer.get_vocab(), tokenizer.get_added_vocab()
        tokens = [token for token in sorted(vocabulary) if token[0].isalpha() and token not in added_tokens]
        tokens.sort(key=lambda token: not token.islower())
        ids = [vocabulary[token] for token in islice(tokens, EXAMPLE_TOKEN_COUNT)]
        text = tokenizer.backend_tokenizer.decode(ids) or "a text"
    if source_fields := getattr(config, "source_fields", None):
        tags = sorted(token[1:] for token in tokenizer.get_vocab() if token.startswith(TAG_MARKER) and token[1:])
        text = "\t".join(tags[0] if field == TAG_FIELD and tags else text for field in source_fields)
    tag_languages = get_tag_languages(tokenizer)
    return prepend_language_tag(tag_languages[0], text) if tag_languages else text
