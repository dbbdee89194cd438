"""From a segment's spans, terms and prefix to a constrained search, and from its hypotheses back to text.

A span or name that the model cannot copy is represented, on both sides, by a surrogate: a short number. The
span's own text replaces the surrogate afterwards, so the guarantee does not depend on the vocabulary.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import cycle
from typing import NamedTuple

from ..text.casing import convert_case
from ..text.glossary import Term, match_terms
from ..text.lines import normalize_text
from ..text.policy import TextPolicy
from ..text.spans import Span, find_spans, remove_spans, replace_spans
from ..text.words import is_inside_word, is_word_character
from .codec import Codec
from .constraints import ConstrainedHypothesis, Constraint, Placement, Spelling, TokenClasses

MARKUP_CHARACTERS = "%{}$<>"
MAX_LITERAL_TOKENS = 12  # a longer span always gets a surrogate
MAX_FUSED_SPELLINGS = 4
MIN_BANNED_PREFIX_LENGTH = 5  # with its space; a shorter token starts many other words
SURROGATES = [str(number) for number in range(23, 99, 6)]  # models of any language pair copy numbers


class Requirement(NamedTuple):
    """A range of the source, and the text that the output must contain for it."""

    start: int
    end: int
    text: str
    kind: str  # a span kind, "name" or "term"
    is_ordered: bool = False


class ForcedInput(NamedTuple):
    source: str  # with surrogates
    constraints: list[Constraint]
    banned_tokens: frozenset[int]


def list_requirements(text: str, spans: Sequence[Span], terms: Sequence[Term], prefix: str) -> list[Requirement]:
    """What `prefix` does not already contain, in source order. Spans with no space or word between them, and the
    parts of a name, are merged into one.
    """
    missing = [term for term, match in zip(terms, match_terms(prefix, terms), strict=True) if not match]
    found = [Requirement(*term[:2], term.targets[0], "name" if term.is_name else "term") for term in missing]
    prefix_counts = Counter(span.key for span in find_spans(prefix))
    for span in spans:
        prefix_counts[span.key] -= 1
        if prefix_counts[span.key] < 0 and not any(term.start < span.end and span.start < term.end for term in terms):
            found.append(Requirement(*span[:2], span.text, span.kind, span.is_positional or span.kind == "tag"))
    merged: list[Requirement] = []
    for current in sorted(found):
        previous = merged[-1] if merged else current
        gap, kinds = text[previous.end : current.start], {previous.kind, current.kind}
        is_joined = (
            gap in (" ", "-") if kinds == {"name"} else not kinds & {"name", "term"} and not re.search(r"[\w\s]", gap)
        )
        if merged and is_joined:
            joined_text, is_ordered = previous.text + gap + current.text, previous.is_ordered or current.is_ordered
            merged[-1] = Requirement(previous.start, current.end, joined_text, previous.kind, is_ordered)
        else:
            merged.append(current)
    return merged


class ConstraintBuilder:
    """Holds the tables that depend only on the vocabularies. Each is built on first use."""

    def __init__(self, source_codec: Codec, target_codec: Codec, policy: TextPolicy) -> None:
        self.source_codec, self.target_codec, self.policy = source_codec, target_codec, policy

    @cached_property
    def token_texts(self) -> dict[int, str]:
        """The text that each ordinary target token adds after another token, with any leading space."""
        backend = self.target_codec.backend
        special = {token for token, added in backend.get_added_tokens_decoder().items() if added.special}
        vocabulary = sorted((token, text) for text, token in backend.get_vocab().items() if token not in special)
        context = next((token for token, text in vocabulary if text.isalnum()), vocabulary[0][0])
        offset = len(backend.decode([context]))
        texts = backend.decode_batch([[context, token] for token, _ in vocabulary])
        return {token: text[offset:] for (token, _), text in zip(vocabulary, texts, strict=True)}

    @cached_property
    def token_classes(self) -> TokenClasses:
        texts = self.token_texts.items()
        return TokenClasses(
            continues_word=frozenset(token for token, text in texts if is_word_character(text[:1]) or text[:1] == "-"),
            ends_in_word=frozenset(token for token, text in texts if is_word_character(text[-1:])),
        )

    @cached_property
    def tokens_by_character(self) -> dict[str, list[int]]:
        """The tokens that contain each character other than a letter. All digits are listed under "0"."""
        tokens: dict[str, list[int]] = {}
        for token, text in self.token_texts.items():
            for character in {"0" if one.isdigit() else one for one in text if not one.isalpha()}:
                tokens.setdefault(character, []).append(token)
        return tokens

    def needs_surrogate(self, requirement: Requirement, draft_kinds: set[str]) -> bool:
        """`draft_kinds` are the span kinds in the unconstrained output, which the model is evidently able to write."""
        if requirement.kind == "term":
            return False
        source_tokens = self.source_codec.encode_fragment(requirement.text)
        tokens = self.target_codec.encode_fragment(requirement.text)
        if self.source_codec.unk_token_id in source_tokens or self.target_codec.unk_token_id in tokens:
            return True
        if requirement.kind == "number" and len(requirement.text) <= len(SURROGATES[0]):
            return False
        # A model that writes some number or name has not shown that it can copy any.
        is_learned = requirement.kind in (*self.policy.copied_kinds, *(draft_kinds - {"number"}))
        return not is_learned or len(tokens) > MAX_LITERAL_TOKENS

    def build_input(
        self, text: str, requirements: Sequence[Requirement], draft: str, anchors: dict[int, list[int]]
    ) -> ForcedInput:
        """`draft` is the unconstrained output. `anchors` maps the start of a term to the tokens of the model's own
        translation of it, which are banned.
        """
        draft_kinds = {span.kind for span in find_spans(draft)}
        surrogates = cycle([number for number in SURROGATES if number not in text] or SURROGATES)
        constraints: list[Constraint] = []
        has_numbers = any(requirement.kind == "number" for requirement in requirements)
        source_texts, banned_tokens, latest = [], set[int](), dict[str | None, int]()
        for index, requirement in enumerate(requirements):
            source_texts.append(text[requirement.start : requirement.end])
            spelled_text = requirement.text
            if self.needs_surrogate(requirement, draft_kinds):
                spelled_text = next(surrogates)
                before, after = text[: requirement.start][-1:], text[requirement.end :][:1]
                source_texts[-1] = " " * is_word_character(before) + spelled_text + " " * is_word_character(after)
                has_numbers = True
            chain = None if requirement.is_ordered else requirement.text  # equal constraints need no permutations
            spellings = list(self.generate_spellings(spelled_text, requirement.text))
            own_tokens = anchors.get(requirement.start, [])
            banned_tokens.update(own_tokens, *map(self.find_prefix_tokens, own_tokens))
            constraints.append(Constraint(spellings, latest.get(chain), next(iter(own_tokens), None)))
            latest[chain] = index

        ranges = [Span(*requirement[:2], requirement.kind, requirement.text) for requirement in requirements]
        free_text = replace_spans(text, ranges, [" "] * len(ranges))
        banned_characters = [character for character in MARKUP_CHARACTERS if character not in free_text]
        if has_numbers:
            banned_characters.append("0")
        for character in banned_characters:
            banned_tokens.update(self.tokens_by_character.get(character, ()))
        return ForcedInput(replace_spans(text, ranges, source_texts), constraints, frozenset(banned_tokens))

    def find_prefix_tokens(self, token: int) -> list[int]:
        """The tokens that start to spell `token`, with which a model would evade a ban on it."""
        backend = self.target_codec.backend
        text = backend.id_to_token(token) or ""
        prefixes = (backend.token_to_id(text[:length]) for length in range(MIN_BANNED_PREFIX_LENGTH, len(text)))
        return [prefix for prefix in prefixes if prefix is not None]

    def convert_to_target_case(self, text: str) -> str:
        case = self.target_codec.letter_case
        return text if case == "mixed" else convert_case(text, case)

    def encode_prefix(self, prefix: str) -> list[int]:
        return self.target_codec.encode_fragment(self.convert_to_target_case(prefix)) if prefix else []

    def generate_spellings(self, spelled_text: str, output_text: str) -> Iterator[Spelling]:
        """The token sequences for `spelled_text`: after a space, without one, and fused with punctuation."""
        codec = self.target_codec
        spelled_text = self.convert_to_target_case(spelled_text)
        tokens = codec.encode_fragment(spelled_text) or [codec.unk_token_id]
        is_spaced = self.token_texts.get(tokens[0], " ").startswith(" ")
        has_space = is_spaced and (self.is_spaced_script or is_word_character(output_text[0]))
        yield Spelling(tokens, " " * has_space + output_text)
        for context in "a(1":
            context_tokens, attached = codec.encode_fragment(context), codec.encode_fragment(context + spelled_text)
            if is_spaced and len(attached) > len(context_tokens) and attached[: len(context_tokens)] == context_tokens:
                yield Spelling(attached[len(context_tokens) :], output_text, is_attached=True)
                break
        fused = [self.token_texts[token] for token in self.tokens_by_character.get(spelled_text[0], ())]
        leads = [match[1] for text in fused if (match := re.fullmatch(r"( [^\w\s%{$<]+)[%{$<]", text))]
        for lead in leads[:MAX_FUSED_SPELLINGS]:
            yield Spelling(codec.encode_fragment(lead.lstrip() + spelled_text), lead + output_text)

    @cached_property
    def is_spaced_script(self) -> bool:
        return len(self.token_classes.ends_in_word) > len(self.token_texts) / 2

    def assemble_text(self, hypothesis: ConstrainedHypothesis, prefix: str, prefix_length: int, repair: bool) -> str:
        """The output, with each constraint's own text. `repair` deletes any span that the model wrote outside a
        constraint, and sets constraints apart with spaces, since adjacent text can extend a span such as a URL.
        """
        decode, tokens = self.target_codec.backend.decode, hypothesis.tokens
        decoded, text = decode(tokens), prefix
        position = len(decode(tokens[:prefix_length]))
        for index, (start, spelling) in enumerate([*hypothesis.placements, Placement(len(tokens), Spelling((), ""))]):
            free_text = decoded[position : len(decode(tokens[:start]))]
            if repair:
                free_text = f"{remove_spans(free_text, find_spans(free_text))} "
            text = join_words(text, free_text) if index else text + free_text  # it may complete the prefix's last word
            text = join_words(text, spelling.text) + " " * repair
            position = len(decode(tokens[: start + len(spelling.tokens)]))
        return normalize_text(text)


def join_words(left: str, right: str) -> str:
    return left + " " * is_inside_word(left + right, len(left)) + right
