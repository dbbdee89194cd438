"""Splitting a line into the segments that a model translates, and the text between them."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import PostNormError
from ..text.fields import parse_source_line
from ..text.languages import find_matching_language
from ..text.lines import normalize_text
from ..text.sentences import ALPHANUMERIC, find_segments
from ..text.spans import find_spans, remove_spans
from ..text.tags import TAG, prepend_language_tag

WIDE_PUNCTUATION_END = re.compile(r"[。！？，、；：][”’」』）】]*$")


class Segment(NamedTuple):
    text: str  # normalized
    language: str | None = None  # the target language, for a multilingual model
    prefix: str = ""  # the start of the output

    def format_source(self, text: str) -> str:
        """The model's input for `self.text` or a variant of it."""
        text = text if text is self.text else normalize_text(text)
        return prepend_language_tag(self.language, text) if self.language else text


class SplitLine(NamedTuple):
    segments: list[Segment]
    separators: list[str]  # before each segment, and after the last

    def join_outputs(self, outputs: Sequence[str]) -> str:
        """Scripts that end a sentence with full-width punctuation put no space after it, and all others need one."""
        parts = [self.separators[0]]
        for index, (output, separator) in enumerate(zip(outputs, self.separators[1:], strict=True)):
            if index + 1 < len(outputs) and output:
                if WIDE_PUNCTUATION_END.search(output[-8:]):
                    separator = "" if separator == " " else separator
                elif WIDE_PUNCTUATION_END.search(self.segments[index].text[-8:]) and not re.search(r"[\s<]", separator):
                    closers = re.match(r"[”’」』）】]*", separator)[0]  # type: ignore[index]
                    separator = f"{closers} {separator[len(closers) :]}"
            parts += output, separator
        return "".join(parts)


class Segmenter:
    def __init__(
        self,
        config: Any,
        languages: list[str],
        target_lang: str | None,
        split_sentences: bool,
        span_kinds: Sequence[str] = (),
    ) -> None:
        """`languages` are those of a multilingual model's tags. `span_kinds` are the protected kinds."""
        self.source_fields = getattr(config, "source_fields", None)
        self.source_lang, self.model_target_lang, self.languages = config.source_lang, config.target_lang, languages
        self.split_sentences, self.span_kinds = (False, ()) if self.source_fields else (split_sentences, span_kinds)
        self.target_lang = languages[0] if len(languages) == 1 else None
        if target_lang is not None:
            known = languages or [language for language in [config.target_lang] if language]
            self.target_lang = find_matching_language(target_lang, known)
            if self.target_lang is None:
                detail = f"it writes {', '.join(known)}" if known else "it was trained with no choice of language"
                raise PostNormError(f"this model has no target language {target_lang!r}: {detail}")

    def parse_language_tag(self, line: str) -> tuple[str | None, str]:
        """The language of a multilingual model's tag, which one on the line overrides, and the rest of the line."""
        if not self.languages:
            return None, line
        if tag := TAG.match(line.lstrip()):
            return find_matching_language(tag[1], self.languages) or tag[1], line.lstrip()[tag.end() :].lstrip()
        return self.target_lang, line

    def split_line(self, line: str, prefix: str = "") -> SplitLine:
        """A line with no segments is copied to the output."""
        language, line = self.parse_language_tag(line)
        if not (stripped := line.strip()) or not stripped.strip("\ufeff"):
            return SplitLine([], [""])
        if self.split_sentences:
            ranges = find_segments(line, self.source_lang, find_spans(line, self.span_kinds))
        elif not self.span_kinds:
            text = normalize_text(parse_source_line(line, self.source_fields))
            return SplitLine([Segment(text, self.check_language(language), prefix)], ["", ""])
        elif (spans := find_spans(line, self.span_kinds)) and not ALPHANUMERIC.search(remove_spans(line, spans)):
            ranges = []
        else:
            ranges = [(len(line) - len(line.lstrip()), len(line.rstrip()))]
        segments, separators, position = [], [], 0
        for start, end in ranges:
            segments.append(Segment(normalize_text(line[start:end]), self.check_language(language)))
            separators.append(line[position:start])
            position = end
        split = SplitLine(segments, [*separators, line[position:]])
        return self.apply_prefix(split, prefix) if prefix and segments else split

    def apply_prefix(self, line: SplitLine, prefix: str) -> SplitLine:
        """Each complete sentence of `prefix` replaces a segment, and the rest is the prefix of the next segment."""
        language = line.segments[0].language or self.model_target_lang
        ranges = find_segments(prefix, language, find_spans(prefix, self.span_kinds)) if self.split_sentences else []
        index = max(min(len(ranges), len(line.segments)) - 1, 0)
        start = ranges[index][0] if index else 0
        leading = line.separators[0] if not index else prefix[:start]
        if not index and prefix.startswith(leading.lstrip()):
            start = len(leading.lstrip())
        segment = line.segments[index]._replace(prefix=prefix[start:])
        return SplitLine([segment, *line.segments[index + 1 :]], [leading, *line.separators[index + 1 :]])

    def check_language(self, language: str | None) -> str | None:
        if self.languages and language not in self.languages:
            example = prepend_language_tag(self.languages[0])
            missing = f"needs a target language (--target_lang, or {example} before the text)"
            problem = f"has no target language {language!r}" if language else missing
            raise PostNormError(f"this model {problem}: it writes {', '.join(self.languages)}")
        return language

    def format_whole_line(self, line: str) -> str:
        """The model's input for a line that is neither split nor otherwise processed. Empty for a blank line."""
        language, line = self.parse_language_tag(line)
        text = normalize_text(parse_source_line(line, self.source_fields))
        return text and Segment(text, self.check_language(language)).format_source(text)
