"""What a format adapter uses to have its texts translated. It hides the model, and keeps the counts."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from ..errors import LineError, PostNormError
from .wrapping import Paragraph, split_paragraphs

MAX_REMEMBERED_TEXTS = 100_000
MAX_LISTED_LOCATIONS = 10
NOTE_PREFIX = "postnorm:"
BROKEN_MARKUP = "broken_markup"


class TextResult(NamedTuple):
    text: str
    score: float  # the lowest of its sentences
    flags: tuple[str, ...]


class Item[Payload](NamedTuple):
    """An entry, row or cue. One with no text to translate passes through in its turn."""

    location: int  # its line or row number
    texts: Sequence[str]  # none may be blank
    payload: Payload


@dataclass
class DocumentSummary:
    translated_count: int = 0
    kept_count: int = 0  # existing translations
    flagged_count: int = 0
    unfilled_count: int = 0  # left untranslated, as the output would have made the file invalid
    flagged_locations: list[int] = field(default_factory=list)  # the first few line or row numbers
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        counts = f"{self.translated_count:,} translated, {self.kept_count:,} kept, {self.flagged_count:,} flagged"
        if self.flagged_locations:
            has_more = self.flagged_count > len(self.flagged_locations)
            counts += f" (at line {', '.join(map(str, self.flagged_locations))}{', …' if has_more else ''})"
        if self.unfilled_count:
            counts += (
                f"; {self.unfilled_count:,} left untranslated, as the output broke a placeholder or an inline code"
            )
        return "; ".join([counts, *self.notes])


class Session:
    """The translation of one document.

    `stream_results` takes lines and the document's target language, and yields objects like TextResult in order.
    """

    def __init__(
        self,
        name: str,
        stream_results: Callable[[Iterable[str], str | None], Iterable[Any]],
        source_language: str | None = None,
        target_language: str | None = None,
    ) -> None:
        self.name, self.stream_results = name, stream_results
        self.source_language, self.target_language = source_language, target_language  # the model's, if known
        self.summary = DocumentSummary()

    def translate_items[Payload](
        self,
        items: Iterable[Item[Payload]],
        language: str | None = None,
        split_text: Callable[[str], list[Paragraph]] = split_paragraphs,
    ) -> Iterator[tuple[Payload, list[TextResult]]]:
        """Each item's payload with a result for each of its texts, in order and in bounded memory."""
        # A slot is a list that receives one line's result. Repeats of a line share its slot.
        slots: OrderedDict[str, list[TextResult]] = OrderedDict()
        waiting: deque[tuple[int, list[TextResult] | None, Any]] = deque()  # for each line sent, in order

        def generate_lines() -> Iterator[str]:
            for item in items:
                layouts = []
                new_lines: list[tuple[str, list[TextResult] | None]] = []
                for text in item.texts:
                    layout = []
                    for paragraph in split_text(text):
                        if (slot := slots.get(paragraph.text)) is not None:
                            slots.move_to_end(paragraph.text)
                        else:
                            slot = slots[paragraph.text] = []
                            new_lines.append((paragraph.text, slot))
                            if len(slots) > MAX_REMEMBERED_TEXTS:
                                slots.popitem(last=False)
                        layout.append((paragraph, slot))
                    layouts.append(layout)
                # An item with nothing new sends a blank line, so that reading never runs far ahead of writing.
                *earlier_lines, (last_line, last_slot) = new_lines or [("", None)]
                for line, line_slot in earlier_lines:
                    waiting.append((item.location, line_slot, None))
                    yield line
                waiting.append((item.location, last_slot, (item.payload, layouts)))
                yield last_line

        received_count = 0
        try:
            for result in self.stream_results(generate_lines(), language):
                received_count += 1
                location, slot, completed = waiting.popleft()
                if slot is not None:
                    slot.append(TextResult(result.text, result.score, result.flags))
                if completed:
                    results = [_assemble_text(layout) for layout in completed[1]]
                    self._count_results(location, results)
                    yield completed[0], results
        except LineError as error:
            location = waiting[error.line_number - received_count - 1][0]
            raise PostNormError(f"{self.name}: the text at line {location} {error.problem}") from None

    def reject_results(self, results: list[TextResult]) -> list[TextResult]:
        """Record that an item stays untranslated. Returns its results with a flag that says why."""
        self.summary.translated_count -= 1
        self.summary.unfilled_count += 1
        return [result._replace(flags=(*result.flags, BROKEN_MARKUP)) for result in results]

    def _count_results(self, location: int, results: list[TextResult]) -> None:
        self.summary.translated_count += bool(results)
        if any(result.flags for result in results):
            self.summary.flagged_count += 1
            if len(self.summary.flagged_locations) < MAX_LISTED_LOCATIONS:
                self.summary.flagged_locations.append(location)


def format_review_note(results: Sequence[TextResult]) -> str:
    """The lowest score and every flag, for a comment in the document."""
    flags = ", ".join(_merge_flags(results))
    return f"{NOTE_PREFIX} score {min(result.score for result in results):.4f}" + (f"; {flags}" if flags else "")


def _merge_flags(results: Iterable[TextResult]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(chain.from_iterable(result.flags for result in results)))


def _assemble_text(layout: list[tuple[Paragraph, list[TextResult]]]) -> TextResult:
    """An empty output is replaced by its source, since a blank would end a cue or mean "untranslated"."""
    text = "".join([paragraph.wrap(slot[0].text.strip() or paragraph.text) for paragraph, slot in layout])
    if len(layout) == 1:
        return TextResult(text, *layout[0][1][0][1:])
    results = [slot[0] for _, slot in layout]
    return TextResult(text, min(result.score for result in results), _merge_flags(results))
