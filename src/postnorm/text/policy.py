"""What a model's training data shows about spans, names and letter case. It is stored as `config.text_policy`."""

import base64
import hashlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from .casing import detect_corpus_case
from .spans import SPAN_KINDS, find_spans
from .words import LETTERS

MAX_POLICY_PAIRS = 100_000
SPAN_SAMPLE_SIZE = 10_000  # pairs
MIN_EVIDENCE = 10  # occurrences, below which the data decides nothing
MIN_EVIDENCE_SHARE = 0.005  # of the pairs: a few noisy pairs must not turn a kind's protection off
MIN_CAPITALIZED_SHARE = 0.15
MAX_KNOWN_WORDS = 12_000
FILTER_BITS_PER_WORD, FILTER_HASH_COUNT = 10, 7  # about 1% false positives


@dataclass(frozen=True)
class TextPolicy:
    is_sentences: bool
    source_case: str = "mixed"  # a result of detect_corpus_case
    target_case: str = "mixed"
    translated_kinds: Sequence[str] = ()  # the span kinds that the targets do not copy
    copied_kinds: Sequence[str] = ()  # the span kinds that are frequent in the data, and copied
    capitalizes_nouns: bool = False  # whether many source words inside a sentence are capitalized, as in German
    is_augmented: bool = False  # whether training taught the model to copy spans and names
    known_words: str | None = None  # a Bloom filter of the source words that are translated; None: names are not copied

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(**{field.name: values[field.name] for field in fields(cls) if field.name in values})

    def to_dict(self) -> dict[str, Any]:
        return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}

    @property
    def protected_kinds(self) -> tuple[str, ...]:
        return tuple(kind for kind in SPAN_KINDS if self.is_sentences and kind not in self.translated_kinds)


class BloomFilter:
    """A compact set of words that can be queried but not listed."""

    def __init__(self, bits: bytearray) -> None:
        self.bits = bits

    @classmethod
    def from_words(cls, words: Collection[str]) -> Self:
        bloom_filter = cls(bytearray(len(words) * FILTER_BITS_PER_WORD // 8 + 8))
        for word in words:
            for index in bloom_filter.hash_word(word):
                bloom_filter.bits[index // 8] |= 1 << index % 8
        return bloom_filter

    @classmethod
    def from_base64(cls, encoded: str) -> Self:
        return cls(bytearray(base64.b64decode(encoded)))

    def to_base64(self) -> str:
        return base64.b64encode(self.bits).decode()

    def hash_word(self, word: str) -> Iterator[int]:
        digest = hashlib.blake2s(word.encode()).digest()
        return (int.from_bytes(digest[4 * i : 4 * i + 4]) % (8 * len(self.bits)) for i in range(FILTER_HASH_COUNT))

    def __contains__(self, word: str) -> bool:
        return all(self.bits[index // 8] >> index % 8 & 1 for index in self.hash_word(word))


def build_text_policy(
    pairs: Sequence[tuple[str, str]],
    *,
    is_sentences: bool,
    is_augmented: bool = False,
    is_fine_tuning: bool = False,
) -> TextPolicy:
    """`pairs` is the corpus before augmentation, or a sample of `MAX_POLICY_PAIRS` of it."""
    sample = pairs[:: len(pairs) // SPAN_SAMPLE_SIZE + 1]
    source_case, target_case = (detect_corpus_case([pair[side] for pair in sample]) for side in (0, 1))
    if not is_sentences:
        return TextPolicy(False, source_case, target_case)
    # The filter must hold all that the model knows. From a large corpus, it learns by itself which names to copy.
    is_complete = len(pairs) < MAX_POLICY_PAIRS and not is_fine_tuning
    known_words = build_known_words(pairs) if is_complete else None
    copy_rates = measure_copy_rates(sample)
    translated_kinds = [kind for kind, rate in copy_rates.items() if rate < 0.5]
    copied_kinds = [kind for kind in copy_rates if kind not in translated_kinds]
    inner_words = [word for source, _ in sample[:1000] for word in source.split()[1:]]
    capitalizes_nouns = sum(map(str.istitle, inner_words)) > MIN_CAPITALIZED_SHARE * len(inner_words)
    return TextPolicy(
        True, source_case, target_case, translated_kinds, copied_kinds, capitalizes_nouns, is_augmented, known_words
    )


def measure_copy_rates(pairs: Sequence[tuple[str, str]]) -> dict[str, float]:
    """The share of spans that the targets copy, for each kind that is frequent enough. Ordinary prose spells out a
    single digit and copies longer numbers, so single digits count only where they are nearly all the numbers.
    """
    totals, copied = Counter[str](), Counter[str]()
    for source, target in pairs:
        for span in find_spans(source):
            group = "digit" if span.kind == "number" and len(span.text) == 1 else span.kind
            totals[group] += 1
            copied[group] += span.key in (target.replace(",", ".") if span.kind == "number" else target)
    min_count = max(MIN_EVIDENCE, MIN_EVIDENCE_SHARE * len(pairs))
    if totals["number"] < min_count and totals["digit"] > len(pairs) / 10:
        totals["number"], copied["number"] = totals["digit"], copied["digit"]
    return {kind: copied[kind] / totals[kind] for kind in SPAN_KINDS if totals[kind] >= min_count}


def build_known_words(pairs: Sequence[tuple[str, str]]) -> str | None:
    """A filter of the lower-cased source words that occur repeatedly and are usually translated, so it holds no names.
    None unless the targets copy most capitalized words that occur once, which stand for names that a model never saw.
    """
    totals, copied, inner_capitalized = Counter[str](), Counter[str](), set[str]()
    for source, target in pairs:
        words = LETTERS.findall(source)
        inner_capitalized.update(word.lower() for word in words[1:] if word.istitle())
        totals.update(map(str.lower, words))
        copied.update(word.lower() for word in words if word[0].isupper() and word in target)
    rare_names = [word for word in inner_capitalized if totals[word] == 1]
    if len(rare_names) < MIN_EVIDENCE or sum(copied[word] for word in rare_names) < len(rare_names) / 2:
        return None
    translated = [word for word, count in totals.items() if count > 1 and copied[word] <= count / 2]
    return BloomFilter.from_words(translated).to_base64() if len(translated) <= MAX_KNOWN_WORDS else None
