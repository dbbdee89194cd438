"""The results of translating, and merging those of a text's sentences and lines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..text.flags import FLAGS


class Record(dict[str, Any]):
    """A dataclass that is also a dictionary of its fields, so that JSON and data sets keep their names."""

    def __post_init__(self) -> None:
        self.update(vars(self))


@dataclass(frozen=True)
class SentenceTranslation(Record):
    source: str
    text: str
    score: float  # log-probability / length ** length_penalty, as generate() ranks beams. 0 from a translation memory.
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Translation(Record):
    text: str
    score: float  # the lowest score of its sentences, or 0 if it has none
    flags: tuple[str, ...] = ()  # those of all its sentences, in the order of FLAGS
    sentences: tuple[SentenceTranslation, ...] = ()

    @classmethod
    def from_sentences(cls, text: str, sentences: Sequence[SentenceTranslation]) -> "Translation":
        if len(sentences) == 1:
            return cls(text, sentences[0].score, sentences[0].flags, tuple(sentences))
        flags = {flag for sentence in sentences for flag in sentence.flags}
        score = min((sentence.score for sentence in sentences), default=0.0)
        return cls(text, score, tuple(flag for flag in FLAGS if flag in flags), tuple(sentences))


class TranslationResult(NamedTuple):
    """The translations of one text. The properties are those of the best."""

    n_best: list[Translation]  # distinct texts, best first

    @property
    def text(self) -> str:
        return self.n_best[0].text

    @property
    def score(self) -> float:
        return self.n_best[0].score

    @property
    def flags(self) -> tuple[str, ...]:
        return self.n_best[0].flags

    @property
    def sentences(self) -> tuple[SentenceTranslation, ...]:
        return self.n_best[0].sentences

    @property
    def is_truncated(self) -> bool:
        return "truncated" in self.flags


def merge_translations(
    parts: Sequence[Sequence[Translation]], join: Callable[[list[str]], str], n_best: int
) -> list[Translation]:
    """The `n_best` combinations of one alternative for each part, by the sum of their scores."""
    paths: list[tuple[float, Any]] = [(0.0, None)]  # a total score, and a linked list of choices in reverse order
    for alternatives in parts:
        extended = [(total + choice.score, (choice, node)) for total, node in paths for choice in alternatives]
        paths = sorted(extended, key=lambda path: -path[0])[:n_best]
    merged: dict[str, Translation] = {}
    for _, node in paths:
        choices: list[Translation] = []
        while node:
            choice, node = node
            choices.append(choice)
        choices.reverse()
        text = join([choice.text for choice in choices])
        sentences = [sentence for choice in choices for sentence in choice.sentences]
        merged.setdefault(text, Translation.from_sentences(text, sentences))
    return sorted(merged.values(), key=lambda translation: -translation.score)
