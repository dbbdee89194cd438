"""Reading an unbounded stream in chunks, without blocking on lines that have not arrived."""

from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest
from queue import Queue
from threading import Thread
from typing import Any, Self

from ..errors import PostNormError

MAX_CHUNK_ITEMS = 4096
MAX_CHUNK_CHARACTERS = 2**20


class PrefetchIterator:
    """The items of a slow source, such as a terminal or a pipe, read in a background thread."""

    def __init__(self, items: Iterable[str]) -> None:
        self.queue: Queue[Any] = Queue(MAX_CHUNK_ITEMS)
        Thread(target=self.fill_queue, args=[items], daemon=True).start()

    def fill_queue(self, items: Iterable[str]) -> None:
        try:
            for item in items:
                self.queue.put(item)
            self.queue.put(StopIteration())
        except Exception as error:
            self.queue.put(error)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if isinstance(item := self.queue.get(), Exception):
            self.queue.put(item)
            raise item
        return item


def iterate_chunks[Item](items: Iterable[Item], count_characters: Callable[[Item], int]) -> Iterator[list[Item]]:
    """A chunk ends at either size limit, or when a PrefetchIterator has no item ready."""
    chunk: list[Item] = []
    character_count, would_block = 0, items.queue.empty if isinstance(items, PrefetchIterator) else None
    for item in items:
        chunk.append(item)
        character_count += count_characters(item)
        if len(chunk) >= MAX_CHUNK_ITEMS or character_count >= MAX_CHUNK_CHARACTERS or (would_block and would_block()):
            yield chunk
            chunk, character_count = [], 0
    if chunk:
        yield chunk


def zip_pairs(sources: Iterable[str], targets: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Like zip(strict=True), but the error gives both counts."""
    pairs = zip_longest(sources, targets)
    for pair_count, (source, target) in enumerate(pairs):
        if source is None or target is None:
            longer_count = pair_count + 1 + sum(1 for _ in pairs)
            counts = (pair_count, longer_count) if source is None else (longer_count, pair_count)
            raise PostNormError("there are {:,} sources and {:,} targets".format(*counts))
        yield source, target
