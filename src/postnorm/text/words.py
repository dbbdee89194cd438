"""Words, and the scripts that do not separate them with spaces."""

import re

# Thai, Lao, Myanmar, Khmer, kana and Han
UNSPACED_RANGES = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
COMBINING_RANGES = "\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0970-\u0dff"  # with the Indic scripts
SPACED_WORD_CHARACTER = rf"(?:[^\W_{UNSPACED_RANGES}]|[{COMBINING_RANGES}])"
SPACED_CHARACTER = re.compile(SPACED_WORD_CHARACTER)
WORD = re.compile(rf"{SPACED_WORD_CHARACTER}+|[{UNSPACED_RANGES}]")  # in an unspaced script, each character
LETTERS = re.compile(r"[^\W\d_]+")


def is_word_character(character: str) -> bool:
    """Whether `character` is a letter, digit or mark of a script that separates words with spaces."""
    return SPACED_CHARACTER.match(character) is not None


def is_inside_word(text: str, index: int) -> bool:
    return 0 < index < len(text) and is_word_character(text[index - 1]) and is_word_character(text[index])
