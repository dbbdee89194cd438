"""Inline tags and emoji: detaching them from a source, and attaching them to the corresponding words of its output."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .sentences import ALPHANUMERIC
from .spans import Span, find_spans, pair_tags, replace_spans
from .words import SPACED_WORD_CHARACTER, UNSPACED_RANGES, WORD

COMPOUND_WORD = re.compile(rf"{SPACED_WORD_CHARACTER}+(?:['’-]{SPACED_WORD_CHARACTER}+)*|[{UNSPACED_RANGES}]")
MIN_RELATIVE_EVIDENCE = 0.5


class Marker(NamedTuple):
    """A tag pair and the range that it encloses, or an emoji (`opening` is empty) and the word before it."""

    start: int
    end: int
    opening: str
    closing: str


def mask_spans(text: str, spans: Sequence[Span]) -> str:
    """`text` with spaces for its tags and emoji, and one word for each other span."""
    return replace_spans(
        text, spans, [(" " if span.kind in ("tag", "emoji") else "x") * len(span.text) for span in spans]
    )


def detach_markers(text: str, spans: Sequence[Span]) -> tuple[str, list[Marker]]:
    """`text` without its emoji and the tag pairs that enclose words. The markers refer to it, outermost first."""
    masked, all_pairs = mask_spans(text, spans), pair_tags(spans)
    pairs = [pair for pair in all_pairs if ALPHANUMERIC.search(masked, pair[0].end, pair[1].start)]
    kept_ranges = [range(pair[0].end, pair[1].start) for pair in all_pairs if pair not in pairs]
    emoji = [span for span in spans if span.kind == "emoji" and ALPHANUMERIC.search(masked, 0, span.start)]
    emoji = [span for span in emoji if not any(span.start in indices for indices in kept_ranges)]
    removed = sorted([*emoji, *(span for pair in pairs for span in pair)])

    def shift_index(index: int) -> int:
        return index - sum(len(span.text) for span in removed if span.end <= index)

    markers = [Marker(shift_index(one.end), shift_index(other.start), one.text, other.text) for one, other in pairs]
    for span in emoji:
        word = list(WORD.finditer(masked, 0, span.start))
        start, end = word[-1].span() if word else (0, span.start)
        markers.append(
            Marker(shift_index(start), shift_index(end), "", " " * text[span.start - 1].isspace() + span.text)
        )
    return replace_spans(text, removed, [""] * len(removed)), markers


def split_units(text: str) -> list[tuple[int, int]]:
    """The ranges of the words and spans of `text`. No marker is placed inside one."""
    return [match.span() for match in COMPOUND_WORD.finditer(mask_spans(text, find_spans(text)))]


def select_range(
    evidence: Sequence[float], allowed: Sequence[bool], max_length: int, min_length: int = 1
) -> tuple[int, int] | None:
    """The run of allowed units in which `evidence` most exceeds a share of its maximum, if there is one."""
    indices = [index for index, is_allowed in enumerate(allowed) if is_allowed]
    threshold = MIN_RELATIVE_EVIDENCE * max([1e-6, *(evidence[index] for index in indices)])
    best_total, best_range = -float("inf"), None
    for start in indices:
        total = 0.0
        for end in range(start + 1, min(start + max_length, len(evidence)) + 1):
            if not allowed[end - 1]:
                break
            total += evidence[end - 1] - threshold
            if end - start >= min_length and total > best_total:
                best_total, best_range = total, (start, end)
    return best_range


def estimate_max_units(word_count: int, output: str) -> int:
    """The most units of `output` that can translate `word_count` words. In an unspaced script a unit is a character."""
    return 3 * word_count if re.search(f"[{UNSPACED_RANGES}]", output) else max(word_count + word_count // 2, 1)


@dataclass
class TagNode:
    marker: Marker
    evidence: Sequence[float]
    children: list["TagNode"] = field(default_factory=list)

    def count_leaves(self) -> int:
        return sum(child.count_leaves() for child in self.children) or 1

    def format_source(self, source: str) -> str:
        ranges = [Span(*child.marker[:2], "tag", child.format_source(source)) for child in self.children]
        content = replace_spans(source[: self.marker.end], ranges, [one.text for one in ranges])[self.marker.start :]
        return self.marker.opening + content + self.marker.closing


def build_tag_tree(markers: Sequence[Marker], evidence: Sequence[Sequence[float]]) -> list[TagNode]:
    """The outermost tag pairs."""
    roots: list[TagNode] = []
    for marker, row in zip(markers, evidence, strict=True):
        siblings = roots
        while siblings and marker.end <= siblings[-1].marker.end:
            siblings = siblings[-1].children
        if marker.opening:
            siblings.append(TagNode(marker, row))
    return roots


def attach_markers(source: str, markers: Sequence[Marker], output: str, evidence: Sequence[Sequence[float]]) -> str:
    """`evidence` has a row for each marker: how much each of `split_units(output)` depends on the marked words.

    A pair stays inside the pairs that enclosed it, and apart from all others. If the output has too few words for
    that, a pair encloses a copy of its source words.
    """
    units = split_units(output)
    insertions: list[tuple[int, tuple[int, int], str]] = []  # index, order among those at that index, text

    def place_siblings(nodes: list[TagNode], first: int, last: int, depth: int) -> None:
        is_free = [first <= index < last for index in range(len(units))]
        reserved_count = sum(node.count_leaves() for node in nodes)
        # The most certain pair chooses first, and leaves a unit for each pair that is still to be placed.
        for node in sorted(nodes, key=lambda node: -max(node.evidence, default=0)):
            marker, min_length = node.marker, node.count_leaves()
            reserved_count -= min_length
            word_count = len(split_units(source[marker.start : marker.end]))
            max_length = max(min(estimate_max_units(word_count, output), sum(is_free) - reserved_count), min_length)
            selected = select_range(node.evidence, is_free, max_length, min_length)
            if selected is None:
                insertions.append(
                    (units[last - 1][1] if units else len(output), (-depth, 1), " " + node.format_source(source))
                )
                continue
            start, end = selected
            is_free[start:end] = [False] * (end - start)
            insertions.append((units[start][0], (2, depth), marker.opening))
            insertions.append((units[end - 1][1], (-depth, 0), marker.closing))
            place_siblings(node.children, start, end, depth + 1)

    place_siblings(build_tag_tree(markers, evidence), 0, len(units), 0)
    for order, (marker, row) in enumerate(zip(markers, evidence, strict=True)):
        if not marker.opening:
            selected = select_range(row, [True] * len(units), estimate_max_units(1, output))
            insertions.append((units[selected[1] - 1][1] if selected else len(output), (1, order), marker.closing))
    points = [Span(index, index, "marker", text) for index, _, text in sorted(insertions)]
    return replace_spans(output, points, [point.text for point in points])
