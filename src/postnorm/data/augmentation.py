"""Augmentation that teaches a model of sentences to copy names, numbers and other spans, and to read informal text.

Pairs are edited in place, so an epoch has as many pairs as before.
"""

import random
import re
import string
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from ..text.policy import TextPolicy
from ..text.spans import Span, find_spans
from ..text.tags import TAG
from ..text.words import LETTERS

Pair = tuple[str, str]

# The share of pairs that get each edit. A pair gets at most one.
EDIT_RATES = {
    "name": 0.012,
    "number": 0.01,
    "placeholder": 0.005,
    "address": 0.002,
    "tag": 0.002,
    "emoji": 0.002,
    "final_stop": 0.005,
    "lower_case": 0.002,
}
MIN_PAIR_COUNT = 1000  # fewer pairs give no reliable word translations, and too few edits to learn from
LEXICON_SAMPLE_SIZE = 3000  # pairs
MAX_LEXICON_WORDS = 30  # in a sentence
MIN_DICE, MIN_COOCCURRENCES = 0.6, 4
FUNCTION_WORD_COUNT = 12
FINAL_STOPS = ".。"
PLACEHOLDER_FORMATS = ("{%s}", "{%s}", "{{%s}}", "${%s}", "$%s", "%%(%s)s")
FIXED_PLACEHOLDERS = ("%s", "%s", "%d", "%d", "%1$s", "%.2f", "{0}", "{1}", "{}")
ADDRESS_FORMATS = ("https://{}.com/{}", "www.{}.org/{}", "{}@{}.net", "/{}/{}.txt")
TAG_NAMES = ("b", "i", "em", "strong", "a", "span")


class Augmenter:
    def __init__(self, sample: Sequence[Pair], policy: TextPolicy, seed: int) -> None:
        """`sample` is the corpus or a random sample of it."""
        self.policy, self.random = policy, random.Random(seed)
        sample = sample[:: max(len(sample) // LEXICON_SAMPLE_SIZE, 1)]
        word_sets = [tuple(set(LETTERS.findall(text.lower())[:MAX_LEXICON_WORDS]) for text in pair) for pair in sample]
        counts = [Counter(word for sets in word_sets for word in sets[side]) for side in (0, 1)]
        self.function_words = [{word for word, _ in side.most_common(FUNCTION_WORD_COUNT)} for side in counts]
        cooccurrences: Counter[Pair] = Counter()
        for source_words, target_words in word_sets:
            cooccurrences.update(product(source_words - self.function_words[0], target_words - self.function_words[1]))
        dice = {
            words: 2 * count / (counts[0][words[0]] + counts[1][words[1]])
            for words, count in cooccurrences.items()
            if count >= MIN_COOCCURRENCES
        }
        self.lexicon = dict(sorted((words for words in dice if dice[words] >= MIN_DICE), key=lambda w: (dice[w], w)))
        self.words = sorted(word for side in counts for word in side if len(word) > 3) or ["word"]
        self.letters = sorted(set("".join(counts[0])) & set("".join(counts[1]))) or list(string.ascii_lowercase)

        kinds = {*policy.protected_kinds, "final_stop"}
        kinds |= {"address"} if {"url", "email", "path"} <= kinds else set()
        kinds |= {"name"} if policy.known_words else set()
        kinds |= {"lower_case"} if policy.source_case == policy.target_case == "mixed" else set()
        self.edits = [edit if edit in kinds else None for edit in EDIT_RATES] + [None]
        self.weights = [*EDIT_RATES.values(), 1 - sum(EDIT_RATES.values())]

    def augment_pairs(self, pairs: Iterable[Pair]) -> Iterator[Pair]:
        for source, target in pairs:
            if edit := self.random.choices(self.edits, self.weights)[0]:
                start = tag.end() if (tag := TAG.match(source)) else 0
                edited_source, target = self.apply_edit(edit, source[start:], target)
                source = source[:start] + edited_source
            yield source, target

    def apply_edit(self, edit: str, source: str, target: str) -> Pair:
        if edit == "final_stop":
            has_stops = all(len(text) > 1 and text[-1] in FINAL_STOPS and text[-2] != "." for text in (source, target))
            return (source[:-1].rstrip(), target[:-1].rstrip()) if has_stops else (source, target)
        if find_spans(source):  # it teaches copying as it is
            return source, target
        if edit == "lower_case":
            return source.lower(), target
        if edit == "emoji":
            emoji = chr(self.random.randrange(0x1F600, 0x1F650))
            return f"{source} {emoji}", f"{target} {emoji}"
        if not (aligned := self.choose_aligned_words(source, target, include_articles=edit != "tag")):
            return source, target
        template = self.generate_template(edit)
        source, target = (
            text[: span.start] + template.replace("\0", span.text) + text[span.end :]
            for text, span in zip((source, target), aligned, strict=True)
        )
        return source, target

    def choose_aligned_words(self, source: str, target: str, include_articles: bool) -> list[Span] | None:
        """A source word and its translation, each unique in its text. With `include_articles`, mostly a word that
        follows a function word on both sides, together with that word, since a name replaces "a man" and not "man".
        """
        sides = [list(LETTERS.finditer(text)) for text in (source, target)]
        source_words, target_words = ([match[0].lower() for match in matches] for matches in sides)
        words, phrases = [], []
        for i, word in enumerate(source_words):
            if source_words.count(word) == 1 == target_words.count(translation := self.lexicon.get(word, "")):
                j = target_words.index(translation)
                words.append(((i, i), (j, j)))
                source_articles, target_articles = self.function_words
                if i and j and source_words[i - 1] in source_articles and target_words[j - 1] in target_articles:
                    phrases.append(((i - 1, i), (j - 1, j)))
        candidates = phrases if include_articles and phrases and self.random.random() < 0.75 else words
        if not candidates:
            return None
        spans = []
        for matches, (first, last) in zip(sides, self.random.choice(candidates), strict=True):
            start, end = matches[first].start(), matches[last].end()
            spans.append(Span(start, end, "word", matches[first].string[start:end]))
        return spans

    def generate_template(self, edit: str) -> str:
        """The text that replaces the aligned words on both sides. NUL stands for the words themselves."""
        choose = self.random.choice
        if edit == "name":
            return " ".join(self.generate_word().capitalize() for _ in range(choose((1, 1, 1, 2))))
        if edit == "number":
            if self.random.random() < 0.1:
                return f"{self.random.randrange(24)}{choose('.:')}{self.random.randrange(60):02}"
            return str(self.random.randrange(2, 10 ** choose((2, 2, 3, 3, 4, 4, 5))))
        if edit == "tag":
            name = choose(TAG_NAMES)
            return f"<{name}>\0</{name}>"
        first, second = (re.sub("[^a-z]", "", choose(self.words))[:8] or "item" for _ in range(2))
        if edit == "address":
            return choose(ADDRESS_FORMATS).format(first, second)
        return choose((choose(FIXED_PLACEHOLDERS), choose(PLACEHOLDER_FORMATS) % first))

    def generate_word(self) -> str:
        """Fragments of the corpus's words, so that it is tokenized as an unseen name would be."""
        fragments = [self.random.choice((self.random.choice(self.letters), self.random.choice(self.words)[:3]))]
        for word in self.random.choices(self.words, k=self.random.randint(1, 3)):
            start = self.random.randrange(len(word) - 1)
            fragments.append(word[start : start + 2])
        return "".join(fragments)
