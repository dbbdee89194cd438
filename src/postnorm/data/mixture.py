"""A run's corpora: reading and filtering each, telling their languages apart, and giving each its share of an epoch."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Self

from ..errors import PostNormError
from ..files import write_atomically
from ..text.languages import find_matching_language, normalize_language
from ..text.lines import format_excerpt
from ..text.tags import TAG, prepend_language_tag
from .columns import ReadOptions
from .corpus import Corpus
from .direction import check_direction_with_pairs
from .filters import DroppedPairs, filter_corpus
from .header import get_language_label
from .pair_stream import Pair
from .readers import Data, are_paths

MAX_VALIDATION_PAIRS = 2000
EXAMPLE_COUNT = 3
LANGUAGE_HINT = "Give each corpus its target language, as in --train de=german.tsv --train fr=french.tsv."

type NamedData = tuple[str | None, Data]  # with its target language, or None to take that from the data


@dataclass(frozen=True)
class CorpusSpecs:
    """Corpora as the command line gives them."""

    named: list[NamedData]


@dataclass(frozen=True)
class Mixture:
    train: list[Corpus]
    valid: list[Corpus]
    tags: list[str]  # the target languages, if the model has to be told which one to write
    dropped: list[DroppedPairs] = field(default_factory=list)

    @classmethod
    def load(cls, train: Data, valid: Data, options: ReadOptions, known_tags: list[str], token: str | None) -> Self:
        """`known_tags` are those of the model that training starts from."""
        loader = _CorpusLoader(known_tags, token)
        parts = [loader.load_corpus(data, "train", options, label) for label, data in list_corpora(train, options)]
        languages = {part.languages[1] for part in parts}
        if len(parts) > 1 and None in languages and not options.denoising:
            raise PostNormError(f"the files' names and headers do not tell all their languages. {LANGUAGE_HINT}")
        needs_tags = (known_tags or len(languages) > 1) and not options.denoising
        tags = sorted({*known_tags, *filter(None, languages)}) if needs_tags else []

        valid_parts = [] if valid is None else loader.load_validation(list_corpora(valid, options), parts, options)
        dropped = []
        if options.filter_pairs and not options.denoising:
            results = [filter_corpus(part, valid_parts) for part in parts]
            parts, dropped = [kept for kept, _ in results], [rest for _, rest in results]
        if valid is None:
            splits = [part.split_holdout(compute_holdout_size(len(part)), options.holdout_unit) for part in parts]
            parts = [rest for rest, _ in splits]
            valid_parts = [replace(held, skipped={}, notes=["held out of the training data"]) for _, held in splits]
        return cls(parts, valid_parts, tags, dropped)

    def build_training_corpus(self, temperature: float) -> Corpus:
        """A direction's share of an epoch is as its size to the power 1 / `temperature`. The largest comes once."""
        directions = dict.fromkeys(part.languages for part in self.train)
        groups = [Corpus.concatenate([part for part in self.train if part.languages == one]) for one in directions]
        max_size, parts = max(map(len, groups)), []
        for group in map(self.add_tags, groups):
            repeat_count, remainder = divmod(round(max_size * (len(group) / max_size) ** (1 / temperature)), len(group))
            if len(groups) > 1:
                repeats = f", seen {repeat_count + remainder / len(group):.2g} times" if len(group) < max_size else ""
                group = replace(group, notes=[f"{group.direction}: {len(group):,}{repeats}", *group.notes])
            repeat = replace(group, skipped={}, notes=[])
            parts += [group, *[repeat] * (repeat_count - 1), *([repeat.sample_pairs(remainder)] if remainder else [])]
        return Corpus.concatenate(parts)

    def build_validation_corpus(self) -> Corpus:
        total_size, part_size = sum(map(len, self.valid)), max(MAX_VALIDATION_PAIRS // len(self.valid), 1)
        corpus = Corpus.concatenate([self.add_tags(part.sample_pairs(part_size)) for part in self.valid])
        if len(corpus) == total_size:
            return corpus
        return replace(corpus, notes=[*corpus.notes, f"a sample of {total_size:,}"])

    def add_tags(self, corpus: Corpus) -> Corpus:
        if not self.tags:
            return corpus
        default_language = corpus.languages[1] or (self.tags[0] if len(self.tags) == 1 else None)

        def generate_pairs() -> Iterator[Pair]:
            for source, target in corpus.iter_pairs():
                language = own_tag[1] if (own_tag := TAG.match(source)) else default_language
                if language not in self.tags:
                    found = f"some pairs are in {language!r}" if language else "some pairs have no target language"
                    raise PostNormError(f"{found}, and the model writes {', '.join(self.tags)}. {LANGUAGE_HINT}")
                yield source if own_tag else prepend_language_tag(language, source), target

        return corpus.rewrite_pairs(("tagged", default_language, self.tags), generate_pairs)

    def write_dropped_pairs(self, path: Path) -> int:
        """Write the filtered-out pairs as JSON Lines, if there are any, and return their count."""
        pair_count = sum(int((part.reason_codes > 0).sum()) for part in self.dropped)
        if pair_count:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with write_atomically(path) as partial_path, partial_path.open("w", encoding="utf-8") as file:
                for part in self.dropped:
                    file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in part.iter_records())
        return pair_count

    def describe_corpora(self) -> list[str]:
        """Lines that show how each corpus was read, its first pairs, and examples of what was dropped."""
        lines = []
        for purpose, parts in (("Training", self.train), ("Validation", self.valid)):
            for part in parts:
                direction = f" ({part.direction})" if any(part.languages) else ""
                lines.append(f"{purpose} data from {part.name}{direction}: {len(part):,} pairs")
                lines += [f"  {note}" for note in part.format_notes()]
                lines += [f"    {_format_pair(*pair)}" for pair in islice(part.iter_pairs(), EXAMPLE_COUNT)]
        for dropped in self.dropped:
            example_counts: Counter[str] = Counter()
            for record in dropped.iter_records():
                example_counts[record["reason"]] += 1
                if example_counts[record["reason"]] <= EXAMPLE_COUNT:
                    lines.append(f"Dropped {record['file']}, line {record['line']} ({record['reason']})")
                    lines.append(f"    {_format_pair(record['source'], record['target'])}")
        return lines


class _CorpusLoader:
    """Loads corpora, and gives each language the spelling that it had first."""

    def __init__(self, known_tags: list[str], token: str | None) -> None:
        self.known_tags, self.token = known_tags, token
        self.spellings = {normalize_language(tag) or tag.casefold(): tag for tag in known_tags}

    def load_corpus(self, data: Data, split: str, options: ReadOptions, label: str | None) -> Corpus:
        if label is not None:
            label = get_language_label(str(label).casefold()) or str(label).casefold()
            if not TAG.fullmatch(prepend_language_tag(label)):
                raise PostNormError(f"a language is named in letters, digits and hyphens, not as {label!r}")
        corpus = Corpus.load(data, split, replace(options, target_lang=label or options.target_lang), self.token)
        target_language = label or corpus.languages[1] or options.target_lang
        target_language = find_matching_language(target_language, self.known_tags) or target_language
        return replace(corpus, languages=(self._respell(corpus.languages[0]), self._respell(target_language)))

    def load_validation(self, specs: list[NamedData], train_parts: list[Corpus], options: ReadOptions) -> list[Corpus]:
        """Each in the direction of its training corpus, or of all of them if the counts differ."""
        self.known_tags = [*self.known_tags, *filter(None, (part.languages[1] for part in train_parts))]
        references = train_parts if len(specs) == len(train_parts) else [Corpus.concatenate(train_parts)] * len(specs)
        parts = []
        for (label, data), reference in zip(specs, references, strict=True):
            part_options = replace(
                options,
                source_lang=reference.languages[0],
                target_lang=reference.languages[1],
                source_fields=reference.source_fields,
            )
            parts.append(part := self.load_corpus(data, "validation", part_options, label))
            if part.is_positional and label in (None, reference.languages[1]):
                pairs, training_pairs = part.sample_pairs(100).iter_pairs(), reference.sample_pairs(500).iter_pairs()
                check_direction_with_pairs(part.name, list(pairs), list(training_pairs))
        return parts

    def _respell(self, language: str | None) -> str | None:
        return language and self.spellings.setdefault(normalize_language(language) or language.casefold(), language)


def list_corpora(data: Data, options: ReadOptions) -> list[NamedData]:
    specs: list[NamedData] = data.named if isinstance(data, CorpusSpecs) else [(None, data)]
    if isinstance(data, Mapping) and not {"train", "validation"} & data.keys() and not _is_column_mapping(data):
        specs = list(data.items())
    if not specs:
        raise PostNormError("there is no corpus to read")
    if not options.denoising:
        return specs
    return [(language, one) for language, files in specs for one in (files if are_paths(files) else [files])]


def _is_column_mapping(data: Mapping[str, Data]) -> bool:
    """Whether the values are lists of texts, and not corpora by target language."""
    return bool(data) and all(
        are_paths(values) and len(values) > 2 and not Path(str(values[0])[:200]).is_file() for values in data.values()
    )


def compute_holdout_size(pair_count: int) -> int:
    return max(min(pair_count // 20, 1000), min(pair_count // 10, 100), 1)


def _format_pair(source: str, target: str) -> str:
    return f"{format_excerpt(source)} → {format_excerpt(target)}"
