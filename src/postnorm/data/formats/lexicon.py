"""Pronunciation lexicons in the styles of CMUdict, Kaldi, the Montreal Forced Aligner and ipa-dict."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, takewhile
from pathlib import Path

from ...text.lines import read_line_batches
from ..text_profile import count_letters
from .table import Row, Table

LEXICON_EXTENSIONS = (".dict", ".dic", ".lex")
COMMENT_PREFIXES = (";;;", "#")
INLINE_COMMENT = re.compile(r"[ \t](# .{0,80}[a-z]{3}|;;;).*")
VARIANT_MARKER = re.compile(r"(?<=.)\(\d+\)$")
NON_SPEECH_WORD = re.compile(r"<[^<>]+>|\[[^\[\]]+\]|!sil|!sent_(start|end)", re.IGNORECASE)
DISAMBIGUATION_SYMBOL = re.compile(r"#\d+")
PROBABILITY = re.compile(r"-?\d*\.\d+(e-?\d+)?|\d+e-\d+")
SLASHED_PRONUNCIATION = re.compile(r"/([^/]+)/")
SLASHED_LIST = re.compile(r"/[^/]+/([\s,;]*+/[^/]+/)*+")


def is_lexicon(lines: list[str], extension: str) -> bool:
    """Whether non-blank lines are a lexicon. A plain table of words and phones needs no reader of its own."""
    entries = [_split_entry(line) for line in lines if not line.startswith(COMMENT_PREFIXES)]
    if not entries:
        return False
    if are_slashed_lists([" ".join(tokens) for _, tokens in entries]):
        return not any("\t" in line for line in lines)
    tab_lines = [line.strip() for line in lines if "\t" in line]
    middle_cells = [cell for line in tab_lines for cell in line.split("\t")[1:-1] if cell.strip()]
    has_tabs_between_phones = len({line.count("\t") for line in tab_lines}) > 3
    are_probabilities = all(PROBABILITY.fullmatch(cell) or cell in ("0", "1") for cell in middle_cells)
    if not are_probabilities and not has_tabs_between_phones:
        return False
    if extension in LEXICON_EXTENSIONS:
        return True
    phones = [token for _, tokens in entries for token in tokens if not PROBABILITY.fullmatch(token)]
    is_short = sum(count_letters(re.sub(r"\d|_[BIES]$", "", phone)) <= 2 for phone in phones) > 0.9 * len(phones)
    inventory = set(phones)
    words = [word for word, _ in entries]
    has_words = sum(word not in inventory for word in words) > len(words) / 2 and not "".join(words).isdecimal()
    if not (is_short and has_words and len(inventory) <= 600 and len(phones) >= 2 * len(entries)):
        return False
    if len(tab_lines) < len(entries) / 2:
        return all(phone.isascii() or phone < "\u2e80" for phone in inventory)  # not segmented Chinese or Japanese
    has_comments = any(line.startswith(COMMENT_PREFIXES) and "\t" not in line for line in lines)
    has_probabilities = any(PROBABILITY.fullmatch(token) for _, tokens in entries for token in tokens[:1])
    has_variants = any(VARIANT_MARKER.search(word) for word in words)
    return has_comments or has_probabilities or has_variants or has_tabs_between_phones


def are_slashed_lists(cells: list[str]) -> bool:
    """Whether the cells are pronunciations as ipa-dict writes them: "/ˈeɪbəl/, /ˈeɪbl/"."""
    return sum(bool(SLASHED_LIST.fullmatch(cell.strip())) for cell in cells) > 0.6 * len(cells)


def split_slashed_list(cell: str) -> list[str]:
    return SLASHED_PRONUNCIATION.findall(cell) if SLASHED_LIST.fullmatch(cell.strip()) else [cell]


def read_lexicon(path: Path, first_lines: list[str]) -> Table:
    """Rows of a word and its pronunciation, without comments, probabilities or variant markers."""
    entries = [_split_entry(line)[1] for line in first_lines if line.strip() and not line.startswith(COMMENT_PREFIXES)]
    inventory = set(chain.from_iterable(entries))
    # A digit alone is a phone in X-SAMPA, and a probability only where every entry starts with a number.
    always_has_number = all(
        tokens and (tokens[0].isdecimal() or PROBABILITY.fullmatch(tokens[0])) for tokens in entries
    )
    skipped: Counter[str] = Counter()

    def strip_probabilities(tokens: list[str]) -> list[str]:
        numbers = list(takewhile(lambda token: token in ("0", "1") or PROBABILITY.fullmatch(token), tokens[:-1]))
        return tokens[len(numbers) :] if always_has_number or not all(map(str.isdecimal, numbers)) else tokens

    def iterate_rows() -> Iterator[Row]:
        for number, line in enumerate(chain.from_iterable(read_line_batches(path)), 1):
            if not line.strip() or line.startswith(";;;"):
                continue
            word, tokens = _split_entry(line)
            # CMUdict has the entry "#HASH-MARK  HH AE1 SH M AA2 R K".
            if line.startswith("#") and not (tokens and ("\t" in line or inventory.issuperset(tokens))):
                continue
            if NON_SPEECH_WORD.fullmatch(word):
                skipped["as a marker of silence or noise"] += 1
                continue
            if tokens and DISAMBIGUATION_SYMBOL.fullmatch(tokens[-1]):
                tokens.pop()
            yield number, [VARIANT_MARKER.sub("", word), " ".join(strip_probabilities(tokens))]

    return Table(str(path), "pronunciation lexicon", iterate_rows(), skipped=skipped)


def _split_entry(line: str) -> tuple[str, list[str]]:
    """The word, which may hold spaces if a tab follows it, and the tokens after it."""
    if "#" in line or ";;;" in line:
        line = INLINE_COMMENT.sub("", line)
    if "\t" in line:
        word, _, rest = line.partition("\t")
        return word.strip(), rest.split()
    word, *tokens = line.split() or [""]
    return word, tokens
