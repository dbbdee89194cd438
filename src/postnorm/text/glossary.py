"""Glossaries: source terms whose translations must contain given target terms."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .spans import Span, replace_spans
from .words import WORD, is_inside_word

UNIT = re.compile(rf"{WORD.pattern}|\S")


class Term(NamedTuple):
    """An occurrence of a glossary term, or of a name that is copied."""

    start: int
    end: int
    targets: Sequence[str]  # any of them is acceptable, and the first is the one that is forced
    is_name: bool = False


class Glossary:
    """A source term in lower case matches in any case. One with capitals matches only as written, or in a text whose
    case is not informative. Terms match whole words, and the longest wins.
    """

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        self.entries: dict[tuple[str, ...], dict[tuple[str, ...], list[str]]] = defaultdict(dict)
        self.max_lengths: dict[str, int] = {}  # in units, by first unit
        for source, target in pairs:
            if (units := tuple(UNIT.findall(source))) and target:
                key = tuple(map(fold_case, units))
                self.entries[key].setdefault(units, []).append(target)
                self.max_lengths[key[0]] = max(self.max_lengths.get(key[0], 0), len(key))

    def find_terms(self, text: str, spans: Sequence[Span] = (), ignore_case: bool = False) -> list[Term]:
        """The terms in `text`, except those that cover a tag or only a part of one of `spans`."""
        matches = list(UNIT.finditer(text))
        units = tuple(match[0] for match in matches)
        keys, terms, index = tuple(map(fold_case, units)), [], 0
        while index < len(units):
            for end_index in range(min(index + self.max_lengths.get(keys[index], 0), len(units)), index, -1):
                start, end = matches[index].start(), matches[end_index - 1].end()
                targets = self.get_targets(keys[index:end_index], units[index:end_index], ignore_case)
                if targets and all(is_compatible(span, start, end) for span in spans):
                    terms.append(Term(start, end, targets))
                    index = end_index - 1
                    break
            index += 1
        return terms

    def get_targets(self, key: tuple[str, ...], units: tuple[str, ...], ignore_case: bool) -> list[str] | None:
        variants = self.entries.get(key, {})
        lowercase = (targets for one, targets in variants.items() if ignore_case or "".join(one).islower())
        return variants.get(units) or next(lowercase, None)


def fold_case(text: str) -> str:
    return text.replace("İ", "i").replace("ı", "i").casefold()


def is_compatible(span: Span, start: int, end: int) -> bool:
    is_inside = start <= span.start and span.end <= end
    return span.end <= start or end <= span.start or (is_inside and span.kind == "number")


def find_occurrences(text: str, term: str, is_name: bool = False) -> Iterator[Span]:
    """Where `term` is in `text` as whole words, in any case. A name may take a genitive "s"."""
    for match in re.finditer(re.escape(term), text, re.IGNORECASE):
        end = match.end() + (is_name and text.startswith("s", match.end()))
        if not is_inside_word(text, match.start()) and not is_inside_word(text, end):
            yield Span(*match.span(), "term", match[0])


def match_terms(output: str, terms: Sequence[Term]) -> list[Span | None]:
    """For each term, an occurrence of its own in `output`, with the text that belongs there. None if it is missing."""
    matched: dict[int, Span] = {}
    for index, term in sorted(enumerate(terms), key=lambda entry: -len(entry[1].targets[0])):
        for target in term.targets:
            for span in find_occurrences(output, target, term.is_name):
                if index not in matched and all(
                    span.end <= one.start or one.end <= span.start for one in matched.values()
                ):
                    keeps_capital = span.start == 0 and span.text == target[0].upper() + target[1:]
                    matched[index] = span if keeps_capital else span._replace(text=target)
    return [matched.get(index) for index in range(len(terms))]


def apply_term_case(output: str, terms: Sequence[Term]) -> str:
    """Write each term as the glossary does, which a lower-case model cannot."""
    spans = sorted(span for span in match_terms(output, terms) if span)
    return replace_spans(output, spans, [span.text for span in spans])
