"""Translating lines: split each, answer what the translation memory knows, translate the rest, and join."""

from collections import Counter
from collections.abc import Sequence

from ..errors import LineError, PostNormError
from ..text.fields import parse_source_line
from ..text.lines import normalize_text
from ..text.memory import TranslationMemory
from .results import SentenceTranslation, Translation, merge_translations
from .segment_translator import SegmentTranslator
from .segments import Segment, Segmenter, SplitLine

MAX_LINE_CHARACTERS = 1_000_000


def split_numbered_line(segmenter: Segmenter, line: str, line_number: int, prefix: str = "") -> SplitLine:
    if len(line) > MAX_LINE_CHARACTERS:
        raise LineError(line_number, f"has more than {MAX_LINE_CHARACTERS:,} characters. Split it into shorter lines.")
    if segmenter.source_fields:
        try:
            parse_source_line(segmenter.parse_language_tag(line)[1], segmenter.source_fields)
        except PostNormError as error:
            raise LineError(line_number, f"is invalid: {error}") from error
    return segmenter.split_line(line, prefix)


class LineTranslator:
    """The settings of one call, and its `counts` of unknown tokens and of flags."""

    def __init__(
        self, segmenter: Segmenter, segment_translator: SegmentTranslator, memory: TranslationMemory | None
    ) -> None:
        self.segmenter, self.segment_translator, self.memory = segmenter, segment_translator, memory
        self.n_best = segment_translator.n_best or 1
        self.counts = Counter[str]()

    def translate_lines(
        self, lines: Sequence[str], prefixes: Sequence[str], line_offset: int
    ) -> list[list[Translation]]:
        """The translations of each line, best first. A segment that occurs several times is translated once."""
        split_lines = [
            self.find_known_line(line, prefix) or split_numbered_line(self.segmenter, line, line_number, prefix)
            for line_number, (line, prefix) in enumerate(zip(lines, prefixes, strict=True), line_offset + 1)
        ]
        occurrences = Counter(segment for line in split_lines for segment in line.segments)
        results = {segment: self.find_known_translations(segment) for segment in occurrences}

        def build_error(segment: Segment, problem: str) -> LineError:
            return LineError(line_offset + 1 + [segment in line.segments for line in split_lines].index(True), problem)

        unknown = [segment for segment, translations in results.items() if not translations]
        prepared = self.segment_translator.prepare_segments(unknown, build_error)
        for one, translations in zip(prepared, self.segment_translator.translate_segments(prepared), strict=True):
            results[one.original] = translations
            for flag in translations[0].flags:
                count = one.unknown_token_count if flag == "unknown_symbols" else 1
                self.counts[flag] += count * occurrences[one.original]
        return [self.join_segments(line, [results[segment] for segment in line.segments]) for line in split_lines]

    def find_known_line(self, line: str, prefix: str) -> SplitLine | None:
        """The line as one segment, if the memory has all of it."""
        if self.memory is None or self.segmenter.source_fields:
            return None
        language, line = self.segmenter.parse_language_tag(line)
        segment = Segment(normalize_text(line), language, prefix)
        margins = [line[: len(line) - len(line.lstrip())], line[len(line.rstrip()) :]]
        is_known = segment.text and self.find_known_translations(segment)
        return SplitLine([segment], margins if self.segmenter.split_sentences else ["", ""]) if is_known else None

    def find_known_translations(self, segment: Segment) -> list[SentenceTranslation]:
        """For a multilingual model, entries without a language tag are for the target language of the call."""
        if self.memory is None:
            return []
        targets = self.memory.find_targets(segment.format_source(segment.text), segment.prefix)
        if not targets and segment.language and self.segmenter.target_lang == segment.language:
            targets = self.memory.find_targets(segment.text, segment.prefix)
        return [SentenceTranslation(segment.text, target, 0.0) for target in targets[: self.n_best]]

    def join_segments(self, line: SplitLine, results: list[list[SentenceTranslation]]) -> list[Translation]:
        if len(results) == 1:
            before, after = line.separators
            return [Translation(before + one.text + after, one.score, one.flags, (one,)) for one in results[0]]
        parts = [[Translation(one.text, one.score, one.flags, (one,)) for one in result] for result in results]
        return merge_translations(parts, line.join_outputs, self.n_best)
