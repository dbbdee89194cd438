"""Joining the lines of a wrapped sentence before translation, and wrapping its translation the same way."""

import re
import unicodedata
from bisect import bisect_left
from itertools import accumulate
from typing import NamedTuple

LINE_BREAK = re.compile(r"((?<![ \t])[ \t]*+(?:\r\n?|\n)\s*+)")
MARKUP = re.compile(r"<[^<>\n]{1,200}>|\{\\[^{}\n]{1,200}\}")
CLAUSE_END = re.compile(r"[.!?:…。！？：।؟♪][\"'”’»」)\]]*$")
ITEM_START = re.compile(r"[-–—•*·♪>]|\d+[.)]\s|[^\W\d][\w ]{0,20}:\s")  # a bullet, a dialogue dash, a label
COLUMN_GAP = re.compile(r"\t|\S {3}")
DIALOGUE_DASH = re.compile(r"[-–—]\s*(?![\d\s-])")


class Paragraph(NamedTuple):
    text: str  # on one line
    prefix: str = ""
    suffix: str = ""
    breaks: tuple[tuple[float, str], ...] = ()  # each line break's position, as a share of the text, and its whitespace

    def wrap(self, translation: str) -> str:
        """The translation, with as many line breaks as the source had, each near the same position."""
        if not self.breaks:
            return self.prefix + translation + self.suffix
        candidates, parts, start = _find_break_positions(translation), [], 0
        for index, (share, whitespace) in enumerate(self.breaks):
            first = bisect_left(candidates, start + 1)
            last = max(len(candidates) - (len(self.breaks) - index - 1), first + 1)  # later breaks need a position too
            if first >= len(candidates):
                break
            ideal = share * len(translation)
            nearest = bisect_left(candidates, ideal, first, last)
            _, position = min(
                (abs(one - ideal), one) for one in candidates[max(nearest - 1, first) : min(nearest + 1, last)]
            )
            parts += [translation[start:position], whitespace]
            start = position + (translation[position] == " ")
        return self.prefix + "".join(parts) + translation[start:] + self.suffix


def split_paragraphs(text: str, is_subtitle: bool = False) -> list[Paragraph]:
    """The parts of a non-blank text to translate. Their wrapped translations, concatenated, have its layout."""
    content = text.strip()
    if content is text and "\n" not in text and "\r" not in text and not is_subtitle:
        return [Paragraph(text)]
    prefix, _, suffix = text.partition(content)
    pieces = LINE_BREAK.split(content)
    lines, separators = pieces[::2], [*pieces[1::2], suffix]
    visible_lines = [MARKUP.sub("", line).strip() for line in lines]
    ends_in_punctuation = _find_punctuated_paragraphs(visible_lines, separators)
    paragraphs, start = [], 0
    for index, separator in enumerate(separators):
        is_inside_sentence = (
            index + 1 < len(lines)
            and not _is_paragraph_break(separator)
            and _is_wrapped(visible_lines[index], visible_lines[index + 1], is_subtitle, ends_in_punctuation[index + 1])
        )
        if not is_inside_sentence:
            paragraph = _join_lines(lines[start : index + 1], separators[start:index], is_subtitle)
            paragraphs.append(paragraph._replace(prefix=prefix + paragraph.prefix, suffix=paragraph.suffix + separator))
            prefix, start = "", index + 1
    return paragraphs


def _is_paragraph_break(separator: str) -> bool:
    return max(separator.count("\n"), separator.count("\r")) > 1


def _find_punctuated_paragraphs(lines: list[str], separators: list[str]) -> list[bool]:
    """For each line, whether it or a later one in its paragraph ends a sentence."""
    flags, is_punctuated = [], False
    for line, separator in zip(reversed(lines), reversed(separators), strict=True):
        is_punctuated = bool(CLAUSE_END.search(line[-20:])) or (is_punctuated and not _is_paragraph_break(separator))
        flags.append(is_punctuated)
    return flags[::-1]


def _is_wrapped(line: str, next_line: str, is_subtitle: bool, ends_in_punctuation: bool) -> bool:
    """Whether the break between two lines is inside a sentence, and not between sentences or the items of a list."""
    if not line or not next_line or CLAUSE_END.search(line[-20:]) or ITEM_START.match(next_line):
        return False
    if is_subtitle:
        return not (line[0] in "[(" and line[-1] in "])")  # a sound description
    if COLUMN_GAP.search(line) or COLUMN_GAP.search(next_line):
        return False
    word_count = len(line.split())
    if next_line[0].isupper():
        return line.endswith(",") or (ends_in_punctuation and word_count >= 3)
    return ends_in_punctuation or word_count >= 3


def _is_unspaced(character: str) -> bool:
    """Chinese and Japanese are wrapped between any two characters. Korean has spaces."""
    return unicodedata.east_asian_width(character) in "WF" and not "\uac00" <= character <= "\ud7a3"


def _join_lines(lines: list[str], separators: list[str], is_subtitle: bool) -> Paragraph:
    spaces = ["" if _is_unspaced(a[-1]) and _is_unspaced(b[0]) else " " for a, b in zip(lines, lines[1:], strict=False)]
    spaced_lines = [line + space for line, space in zip(lines, [*spaces, ""], strict=True)]
    text = "".join(spaced_lines)
    start, end = _find_subtitle_content(text) if is_subtitle else (0, len(text))
    positions = (
        position - len(space) for position, space in zip(accumulate(map(len, spaced_lines)), spaces, strict=False)
    )
    breaks = tuple(((one - start) / max(end - start, 1), gap) for one, gap in zip(positions, separators, strict=True))
    return Paragraph(text[start:end], text[:start], text[end:], breaks)


def _find_subtitle_content(text: str) -> tuple[int, int]:
    """The text inside a dialogue dash and inside styling that covers all of it."""
    start, end = 0, len(text)
    while opening := DIALOGUE_DASH.match(text, start, end) or MARKUP.match(text, start, end):
        name = re.match(r"<(\w+)", opening[0])
        closing = f"</{name[1]}>" if name else None
        if closing and (position := text.find(closing, start, end)) >= 0:
            if position + len(closing) != end:
                break
            end = position
        start = opening.end()
    return start, end


def _find_break_positions(text: str) -> list[int]:
    is_markup = bytearray(len(text))
    for match in MARKUP.finditer(text):
        is_markup[match.start() : match.end()] = b"\1" * len(match[0])
    return [
        index
        for index in range(1, len(text))
        if not is_markup[index]
        and (text[index] == " " or (text[index].isalpha() and all(map(_is_unspaced, text[index - 1 : index + 1]))))
    ]
