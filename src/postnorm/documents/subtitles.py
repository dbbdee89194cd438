"""SRT and WebVTT. Only the text of cues changes; WebVTT also gets a NOTE with each cue's score."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from ..errors import PostNormError
from ..text.lines import read_line_batches
from .raw_lines import get_terminator, read_raw_lines, split_terminator
from .session import Item, Session, format_review_note
from .wrapping import split_paragraphs

TIMING = re.compile(r"\W*\d[\d:.,]+\s*-->\s*\d")


def translate_subtitles(path: Path, output: BinaryIO, session: Session) -> None:
    for _ in read_line_batches(path):  # refuses another encoding, or a line past the limit
        pass
    lines = list(read_raw_lines(path))
    if not any(map(TIMING.match, lines)):
        raise PostNormError(f"{path} has no subtitle cue: no line reads like 00:00:01,000 --> 00:00:02,000")
    is_webvtt, terminator = lines[0].lstrip("\ufeff").startswith("WEBVTT"), get_terminator(lines)
    cues = list(_find_cues(lines, is_webvtt))
    for (block_start, start, end), results in session.translate_items(
        cues, split_text=partial(split_paragraphs, is_subtitle=True)
    ):
        translation = results[0].text.replace("-->", "->") + split_terminator(lines[end - 1])[1]
        lines[start:end] = [translation] + [""] * (end - start - 1)
        if is_webvtt and block_start:
            lines[block_start] = f"NOTE {format_review_note(results)}{terminator * 2}{lines[block_start]}"
    output.write("".join(lines).encode())


def _find_cues(lines: list[str], is_webvtt: bool) -> Iterator[Item[tuple[int, int, int]]]:
    """Each cue with text: the index of its first line (0 if no blank line precedes it), and the range of its text."""
    timing_indices = [index for index, line in enumerate(lines) if TIMING.match(line)]
    for index, next_index in zip(timing_indices, [*timing_indices[1:], len(lines)], strict=True):
        start, end = index + 1, next_index
        if is_webvtt:  # a blank line ends the cue; in SRT, text may follow one
            end = next((one for one in range(start, end) if not lines[one].strip()), end)
        elif next_index < len(lines) and end > start and lines[end - 1].strip("\ufeff \t\r\n").isdecimal():
            end -= 1  # the next cue's number
        while end > start and not lines[end - 1].strip():
            end -= 1
        if end > start:
            block_start = next((one for one in (index, index - 1) if one > 0 and not lines[one - 1].strip()), 0)
            yield Item(start + 1, [split_terminator("".join(lines[start:end]))[0]], (block_start, start, end))
