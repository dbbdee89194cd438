"""Translating segments so that their spans, terms, markup and letter case survive.

Every segment first gets the ordinary search. Only one whose outputs break a requirement gets the constrained search.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..text.casing import convert_case
from ..text.flags import check_length, has_repetition
from ..text.glossary import match_terms
from ..text.markup import attach_markers, select_range, split_units
from ..text.spans import find_spans, preserves_spans
from .batch import Sentence
from .codec import Codec
from .constraints import MIN_START_LOG_PROB, ConstrainedSentence, count_required_tokens, run_constrained_search
from .erasure import ErasureQuery, measure_dependence
from .forced_decoding import compute_token_log_probs
from .forcing import ConstraintBuilder, list_requirements
from .preparation import PreparedSegment, SegmentPreparer
from .results import SentenceTranslation
from .runtime import ModelRuntime
from .search_config import MAX_NUM_BEAMS, SearchConfig
from .segments import Segment

N_BEST_BEAM_FACTORS = (2, 4)


class Output(NamedTuple):
    text: str
    score: float
    source_length: int  # in tokens
    length: int
    is_truncated: bool


class SegmentTranslator:
    """The settings of one call. With `n_best` None, outputs have no meaningful score, and only the flags that cost
    nothing: truncated, unknown_symbols, lost_span and missing_term.
    """

    def __init__(
        self,
        runtime: ModelRuntime,
        preparer: SegmentPreparer,
        config: SearchConfig,
        n_best: int | None,
        max_length: int,
    ) -> None:
        self.max_length = max_length
        self.runtime, self.preparer, self.config, self.n_best = runtime, preparer, config, n_best
        self.source_codec, self.target_codec = runtime.source_codec, runtime.target_codec
        builder = runtime.backend_cache.get("constraint_builder")
        if builder is None or builder.source_codec is not self.source_codec or builder.policy != preparer.policy:
            builder = ConstraintBuilder(self.source_codec, self.target_codec, preparer.policy)
        self.builder = runtime.backend_cache["constraint_builder"] = builder

    def prepare_segments(
        self, segments: Sequence[Segment], build_error: Callable[[Segment, str], Exception]
    ) -> list[PreparedSegment]:
        """Raises `build_error(segment, problem)` for a segment of more than `max_length` tokens."""

        def encode_texts(codec: Codec, texts: list[str], label: str = "") -> list[list[int]]:
            return codec.encode(
                texts, self.max_length, lambda text, problem: build_error(segments[texts.index(text)], label + problem)
            )

        if any(segment.prefix for segment in segments):
            encode_texts(self.target_codec, [segment.prefix for segment in segments], "has a prefix that ")
        if any(len(segment.text) > self.max_length for segment in segments):  # refuse it before any slower step
            encode_texts(self.source_codec, [segment.text for segment in segments])
        prepared = [self.preparer.prepare_segment(segment) for segment in segments]
        sources = encode_texts(self.source_codec, [one.original.format_source(one.text) for one in prepared])
        for one, source_ids in zip(prepared, sources, strict=True):
            one.source_ids = source_ids
        return prepared

    def translate_segments(self, segments: Sequence[PreparedSegment]) -> list[list[SentenceTranslation]]:
        """For each segment, its distinct translations, best first."""
        segments, outputs = list(segments), self.search_outputs(segments, self.config)
        if "tag" in self.preparer.policy.copied_kinds:  # the search cannot guarantee that a pair encloses text
            indices = [index for index, one in enumerate(segments) if not one.has_spans(outputs[index][0].text)]
            for index in indices:
                segment = segments[index] = self.preparer.prepare_segment(segments[index].original, detaches_tags=True)
                segment.source_ids = self.source_codec.backend.encode(segment.original.format_source(segment.text)).ids
            for index, found in zip(
                indices, self.search_outputs([segments[i] for i in indices], self.config), strict=True
            ):
                outputs[index] = found
        if self.n_best and self.n_best > 1:
            self.complete_n_best(segments, outputs, self.n_best)
        translations = []
        for segment, found, texts in zip(segments, outputs, self.restore_markers(segments, outputs), strict=True):
            built = [self.build_translation(segment, output, text) for output, text in zip(found, texts, strict=True)]
            translations.append(select_distinct(built) if len(built) > 1 else built)
        return translations

    def complete_n_best(self, segments: Sequence[PreparedSegment], outputs: list[list[Output]], n_best: int) -> None:
        """Where several hypotheses spelled one text or broke a requirement, find more texts with a wider beam."""
        for factor in N_BEST_BEAM_FACTORS:
            num_beams = min(factor * self.config.num_beams, MAX_NUM_BEAMS)
            num_candidates = min(num_beams + 1, self.runtime.config.vocab_size)
            config = replace(self.config, num_beams=num_beams, num_candidates=num_candidates)
            indices = [index for index, found in enumerate(outputs) if len(found) < n_best]
            for index, found in zip(indices, self.search_outputs([segments[i] for i in indices], config), strict=True):
                outputs[index] = select_distinct(outputs[index] + found)
        outputs[:] = [found[:n_best] for found in outputs]

    def search_outputs(self, segments: Sequence[PreparedSegment], config: SearchConfig) -> list[list[Output]]:
        free = [segment for segment in segments if not segment.original.prefix]
        limits = {length: config.get_output_limit(length) for length in {len(one.source_ids) for one in free}}
        sentences = [Sentence(segment.source_ids, limits[len(segment.source_ids)]) for segment in free]
        self.runtime.search(config, sentences)
        free_outputs = iter(self.decode_outputs(free, sentences, config))
        outputs = [[] if segment.original.prefix else next(free_outputs) for segment in segments]

        failed = []
        for index, (segment, found) in enumerate(zip(segments, outputs, strict=True)):
            valid = [one for one in found if segment.has_spans(one.text) and segment.has_terms(one.text)]
            if valid and valid[0] is found[0]:
                outputs[index] = valid
            else:
                failed.append(index)
        if failed:
            drafts = [outputs[index][0].text if outputs[index] else "" for index in failed]
            forced = self.force_outputs([segments[index] for index in failed], drafts, config)
            for index, found in zip(failed, forced, strict=True):
                outputs[index] = found
        return outputs

    def decode_outputs(
        self, segments: Sequence[PreparedSegment], sentences: list[Sentence], config: SearchConfig
    ) -> Iterable[list[Output]]:
        count = config.num_beams if self.n_best and self.n_best > 1 else 1
        texts = iter(
            self.target_codec.decode([one.tokens for sentence in sentences for one in sentence.finished[:count]])
        )
        for segment, sentence in zip(segments, sentences, strict=True):
            found = []
            for score, tokens in sentence.finished[:count]:
                has_own_eos = tokens[-1] == config.eos_token_id and config.forced_eos_token_id is None
                is_truncated = len(tokens) == sentence.limit and not has_own_eos
                found.append(
                    Output(segment.apply_term_case(next(texts)), score, len(sentence.source), len(tokens), is_truncated)
                )
            yield select_distinct(found) if count > 1 else found

    def force_outputs(
        self, segments: Sequence[PreparedSegment], drafts: Sequence[str], config: SearchConfig
    ) -> list[list[Output]]:
        """`drafts` are the outputs of the ordinary search, which show how the model translates each glossary term."""
        sentences = []
        for segment, draft, anchors in zip(segments, drafts, self.find_anchors(segments, drafts), strict=True):
            requirements = list_requirements(segment.text, segment.spans, segment.terms, segment.original.prefix)
            source, constraints, banned_tokens = self.builder.build_input(segment.text, requirements, draft, anchors)
            source_ids = self.source_codec.backend.encode(segment.original.format_source(source)).ids
            prefix = self.builder.encode_prefix(segment.original.prefix)
            required_count = len(prefix) + count_required_tokens(constraints)
            limit = config.get_output_limit(len(source_ids))
            limit = max(limit, required_count + 1) if config.output_length_ratio is None else limit + required_count
            banned_tokens = banned_tokens if segment.kinds else frozenset()
            sentences.append(ConstrainedSentence(source_ids, limit, [], constraints, prefix, banned_tokens))
        run_constrained_search(self.runtime.build_step_backend(), config, sentences, self.builder.token_classes)
        return [self.assemble_outputs(*pair) for pair in zip(segments, sentences, strict=True)]

    def assemble_outputs(self, segment: PreparedSegment, sentence: ConstrainedSentence) -> list[Output]:
        """The hypotheses that meet the requirements as they are. If there are none, those that do after a repair."""
        for repair in (False, True):
            outputs = []
            for hypothesis in sentence.hypotheses:
                text = self.builder.assemble_text(hypothesis, segment.original.prefix, len(sentence.prefix), repair)
                length = len(hypothesis.tokens)
                outputs.append(Output(text, hypothesis.score, len(sentence.source), length, length == sentence.limit))
            if valid := [one for one in outputs if segment.has_spans(one.text) and segment.has_terms(one.text)]:
                return select_distinct(valid)[: self.n_best or 1]
        return outputs[:1]

    def find_anchors(self, segments: Sequence[PreparedSegment], drafts: Sequence[str]) -> list[dict[int, list[int]]]:
        """For each segment, the first tokens of the words in its draft that translate each missing glossary term."""
        queries = {}
        for index, (segment, draft) in enumerate(zip(segments, drafts, strict=True)):
            matches = zip(segment.terms, match_terms(draft, segment.terms), strict=True)
            if draft and (ranges := [term[:2] for term, span in matches if not span and not term.is_name]):
                queries[index] = ErasureQuery(segment.text, ranges, draft, segment.original.format_source)
        anchors: list[dict[int, list[int]]] = [{} for _ in segments]
        for (index, query), rows in zip(queries.items(), self.measure_dependence(list(queries.values())), strict=True):
            units = split_units(query.output)
            for (start, end), row in zip(query.ranges, rows, strict=True):
                if selected := select_range(row, [True] * len(units), len(split_units(query.source[start:end]))):
                    encoding = self.target_codec.backend.encode(query.output)
                    positions = [encoding.char_to_token(first) for first, _ in units[slice(*selected)]]
                    tokens = [encoding.ids[position] for position in positions if position is not None]
                    # A short token that recurs is a function word or a fragment, and is needed elsewhere.
                    anchors[index][start] = [
                        token
                        for token in tokens
                        if encoding.ids.count(token) == 1 or len(self.builder.token_texts.get(token, "").strip()) > 3
                    ]
        return anchors

    def restore_markers(self, segments: Sequence[PreparedSegment], outputs: list[list[Output]]) -> list[list[str]]:
        queries = [
            ErasureQuery(
                segment.text, [marker[:2] for marker in segment.markers], output.text, segment.original.format_source
            )
            for segment, found in zip(segments, outputs, strict=True)
            if segment.markers
            for output in found
        ]
        evidence = iter(self.measure_dependence(queries))
        return [
            [
                attach_markers(one.text, one.markers, output.text, next(evidence)) if one.markers else output.text
                for output in found
            ]
            for one, found in zip(segments, outputs, strict=True)
        ]

    def build_translation(self, prepared: PreparedSegment, output: Output, text: str) -> SentenceTranslation:
        """`text` is `output.text` with its markers."""
        source, flags = prepared.original.text, []
        if prepared.restores_capitals:
            prefix, rest = text[: len(prepared.original.prefix)], text[len(prepared.original.prefix) :]
            language = prepared.original.language or self.runtime.config.target_lang
            text = prefix + convert_case(rest, "upper", language, find_spans(rest, prepared.kinds))
        if (self.n_best or prepared.spans or prepared.markers) and self.has_lost_span(prepared, output, text):
            flags.append("lost_span")
        if not prepared.has_terms(output.text):
            flags.append("missing_term")
        if self.n_best and has_repetition(source, text):
            flags.append("repetition")
        if output.is_truncated:
            flags.append("truncated")
        if self.n_best and (flag := self.check_length(output)):
            flags.append(flag)
        if not self.source_codec.unknown_token_ids.isdisjoint(prepared.source_ids):
            tokens = self.source_codec.encode_fragment(prepared.remove_copied_text())
            prepared.unknown_token_count = tokens.count(self.source_codec.unk_token_id)
            if not self.source_codec.unknown_token_ids.isdisjoint(tokens):
                flags.append("unknown_symbols")
        return SentenceTranslation(source, text, output.score, tuple(flags))

    def has_lost_span(self, prepared: PreparedSegment, output: Output, text: str) -> bool:
        """Where protection is off, the kinds that the model's policy would protect are still checked."""
        if any(not term.is_name for term in prepared.terms):  # a glossary term can replace a span, or add one
            return not prepared.has_spans(output.text)
        source, kinds = prepared.original.text, prepared.kinds or self.preparer.policy.protected_kinds
        return not preserves_spans(source, find_spans(source, kinds), text, kinds)

    def check_length(self, output: Output) -> str | None:
        """`output_length_ratio` is at least 1.5 times the mean ratio in training, and never below 1.5."""
        flag = check_length(output.source_length, output.length, (self.runtime.config.output_length_ratio or 1.5) / 1.5)
        return flag if flag != "too_short" or self.preparer.policy.is_sentences or not output.text else None

    def measure_dependence(self, queries: list[ErasureQuery]) -> list[list[list[float]]]:
        return measure_dependence(queries, self.source_codec, self.target_codec, self.score_tokens) if queries else []

    def score_tokens(self, pairs: list[tuple[list[int], list[int]]]) -> list[np.ndarray]:
        sources, targets = [source for source, _ in pairs], [target for _, target in pairs]
        rows = compute_token_log_probs(self.runtime.build_step_backend(), self.config, sources, targets)
        return [row.clip(MIN_START_LOG_PROB) for row in rows]


def select_distinct[T: (Output, SentenceTranslation)](outputs: list[T]) -> list[T]:
    """Each text once, with its best score, best first."""
    best: dict[str, T] = {}
    for output in sorted(outputs, key=lambda output: -output.score):
        best.setdefault(output.text, output)
    return list(best.values())
