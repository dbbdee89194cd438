"""A segment as the model should read it: in the model's letter case, with its spans, terms and names identified."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from ..text.casing import convert_case, detect_text_case, truecase_text
from ..text.glossary import Glossary, Term, apply_term_case, match_terms
from ..text.languages import get_base_language
from ..text.lines import normalize_text
from ..text.markup import Marker, detach_markers
from ..text.policy import BloomFilter, TextPolicy
from ..text.sentences import blank_ranges
from ..text.spans import Span, find_spans, preserves_spans, remove_spans, replace_spans
from ..text.words import LETTERS
from .codec import Codec
from .segments import Segment

NAME_CANDIDATE = re.compile(r"(?<![\w'’])[^\W\d_a-z][^\W\d_]+\b(?!['’]t\b)")
MIN_INFLECTED_LENGTH = 7
MIN_LEARNED_TOKEN_LENGTH = 3  # letters; unfamiliar capitals are spelled one or two letters at a time
WORD_CACHE_SIZE = 2**16


@dataclass(slots=True)
class PreparedSegment:
    original: Segment
    text: str  # in the model's case and without markers. The ranges below refer to it.
    kinds: Sequence[str] = ()  # the span kinds that are protected
    spans: Sequence[Span] = ()
    terms: Sequence[Term] = ()
    markers: Sequence[Marker] = ()
    restores_capitals: bool = False
    source_ids: list[int] = field(default_factory=list)
    unknown_token_count: int = 0  # the <unk> tokens outside spans and terms

    def has_spans(self, output: str) -> bool:
        """A glossary term takes the place of any span inside it."""
        expected, spans = self.text, self.spans
        if entries := [term for term in self.terms if not term.is_name]:
            ranges = [Span(term.start, term.end, "term", "") for term in entries]
            matches = zip(entries, match_terms(output, entries), strict=True)
            expected = replace_spans(
                expected, ranges, [span.text if span else term.targets[0] for term, span in matches]
            )
            spans = find_spans(expected, self.kinds)
        return not self.kinds or preserves_spans(expected, spans, output, self.kinds)

    def has_terms(self, output: str) -> bool:
        return not self.terms or all(match_terms(output, self.terms))

    def remove_copied_text(self) -> str:
        """The text that the model has to translate by itself: without spans and terms."""
        ranges = [one[:2] for one in (*self.spans, *self.terms)]
        return normalize_text(blank_ranges(self.text, ranges))

    def apply_term_case(self, output: str) -> str:
        return apply_term_case(output, self.terms) if self.terms else output


def resolve_text_policy(config: Any, source_codec: Codec, target_codec: Codec) -> TextPolicy:
    """What training recorded. For a model without that record, what its vocabularies show."""
    if recorded := getattr(config, "text_policy", None):
        return TextPolicy.from_dict(recorded)
    is_sentences = (
        source_codec.is_subwords
        and target_codec.is_subwords
        or bool(config.split_sentences and target_codec.is_subwords)
    )
    is_sentences &= not getattr(config, "source_fields", None)
    capitalizes_nouns = is_sentences and get_base_language(config.source_lang) == "de"
    return TextPolicy(
        is_sentences, source_codec.letter_case, target_codec.letter_case, capitalizes_nouns=capitalizes_nouns
    )


class SegmentPreparer:
    def __init__(
        self,
        policy: TextPolicy,
        source_codec: Codec,
        source_lang: str | None,
        kinds: Sequence[str],
        normalize_case: bool,
        glossary: Glossary | None,
    ) -> None:
        self.policy, self.source_codec, self.source_lang, self.glossary = policy, source_codec, source_lang, glossary
        self.kinds = kinds
        self.one_case = policy.source_case if normalize_case and policy.source_case in ("lower", "upper") else None
        self.detects_case = normalize_case and policy.is_sentences and policy.source_case != "significant"
        self.known_words = BloomFilter.from_base64(policy.known_words) if policy.known_words else None
        self.is_unknown_word = lru_cache(WORD_CACHE_SIZE)(self._is_unknown_word)
        self.get_word_cost = lru_cache(WORD_CACHE_SIZE)(self._get_word_cost)

    def prepare_segment(self, segment: Segment, detaches_tags: bool = False) -> PreparedSegment:
        """Tags stay in the text if the model was trained on tags, unless `detaches_tags`."""
        text = segment.text
        spans = find_spans(text, self.kinds)
        case = detect_text_case(text, spans) if self.detects_case else None
        if case == "upper" and not self.one_case and self.has_learned_capitals(remove_spans(text, spans)):
            case = None
        if self.one_case:
            text = convert_case(text, self.one_case, self.source_lang, spans)
        elif case:
            text = truecase_text(text, spans, self.get_word_cost, self.source_lang)
        markers: Sequence[Marker] = ()
        if spans:
            spans = find_spans(text, self.kinds)
            keeps_tags = "tag" in self.policy.copied_kinds and not detaches_tags
            if not segment.prefix and not keeps_tags and any(span.kind in ("tag", "emoji") for span in spans):
                text, markers = detach_markers(text, spans)
                spans = find_spans(text, self.kinds)

        terms = []
        if self.glossary:
            has_own_case = self.one_case and case is None and not markers and len(text) == len(segment.text)
            ignore_case = not has_own_case and bool(case or self.one_case)
            terms = self.glossary.find_terms(segment.text if has_own_case else text, spans, ignore_case)
        if self.known_words and self.kinds:
            terms = sorted([*terms, *self.find_names(text, [*spans, *terms])])
        # Where the sides differ in case, as in truecasing data, the case of the output is the model's to decide.
        restores_capitals = case == "upper" and self.policy.source_case == self.policy.target_case
        return PreparedSegment(segment, text, self.kinds, spans, terms, markers, restores_capitals)

    def has_learned_capitals(self, text: str) -> bool:
        """Whether the vocabulary has tokens for these words in capitals, as for SQL keywords in a model of messages."""
        lengths = [self.get_word_cost(word)[0] for word in LETTERS.findall(text)]
        return sum(lengths) * MIN_LEARNED_TOKEN_LENGTH <= sum(map(len, LETTERS.findall(text)))

    def find_names(self, text: str, excluded: Sequence[Span | Term]) -> list[Term]:
        """The capitalized words that the model never learned to translate."""
        return [
            Term(*match.span(), [match[0]], is_name=True)
            for match in NAME_CANDIDATE.finditer(text)
            if self.is_unknown_word(match[0])
            and match[0][0].isupper()
            and not any(other.start < match.end() and match.start() < other.end for other in excluded)
        ]

    def _is_unknown_word(self, word: str) -> bool:
        """A long word that is a known word plus one letter is taken for an inflected form."""
        forms = [word.lower(), word.lower()[:-1]] if len(word) >= MIN_INFLECTED_LENGTH else [word.lower()]
        return self.known_words is not None and not any(form in self.known_words for form in forms)

    def _get_word_cost(self, word: str) -> tuple[int, int]:
        """The number of tokens, and a rank that decides between forms of one token. A lower id is a more frequent
        token, but a joint vocabulary also counts the targets, so rank is used only where capitals are common.
        """
        codec = self.source_codec
        if word.istitle() and word.isalpha() and self.is_unknown_word(word) and codec.count_tokens(word.lower()) > 1:
            return 0, 0  # probably a name
        tokens = codec.encode_fragment(word)
        rank = tokens[0] if len(tokens) == 1 and self.policy.capitalizes_nouns else 0
        return len(tokens) + len(word) * tokens.count(codec.unk_token_id), rank
