"""Pairs, normalized and memory-mapped, so that a corpus need not fit in memory."""

import hashlib
import json
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Self

import datasets
import numpy as np
import pyarrow as pa
from tqdm import tqdm

from ..errors import PostNormError
from ..text.fields import remove_tag_fields
from ..text.lines import normalize_text
from .cache import compute_digest, create_cache_directory, get_or_build_entry, hash_file
from .columns import Languages, ReadOptions
from .pair_stream import EMPTY_SIDE, Pair, PairStream, format_skipped
from .readers import Data, are_paths, build_no_pairs_error, read_pairs, resolve_data

BATCH_ROWS = 50_000
WRITE_BATCH_ROWS = 2000  # Python objects for this many pairs stay in the processor's cache
SCHEMA = pa.schema({"source": pa.string(), "target": pa.string(), "row_number": pa.int64()})
PAIRS_FILE, METADATA_FILE = "pairs.arrow", "metadata.json"


@dataclass(frozen=True)
class Corpus:
    table: pa.Table
    row_mask: np.ndarray  # True for the table's rows that are in this corpus
    fingerprint: str  # of the pairs themselves, whatever format they came in
    name: str
    skipped: dict[str, int]  # pairs left out, by reason
    languages: Languages  # as the file spells them
    notes: list[str]
    is_positional: bool  # nothing but their order says which side is the source
    source_fields: list[str] | None
    data_columns: list[str] | None

    @classmethod
    def load(cls, data: Data, split: str, options: ReadOptions, token: str | None = None) -> Self:
        """Read all of `data`, so that any malformed row is found now. A file or a Dataset is read only once."""
        data = resolve_data(data, split, options, token)

        def write_entry(directory: Path) -> None:
            _write_pairs(read_pairs(data, options, split), directory)

        if are_paths(data):
            identity = [(str(path), hash_file(path)) for path in data]
        elif isinstance(data, datasets.Dataset):
            identity = [(data._fingerprint, "")]
        else:  # an iterable can be read only once, and is identified by what it gave
            with tempfile.TemporaryDirectory(dir=create_cache_directory()) as name:
                write_entry(Path(name))
                paths = sorted(Path(name).iterdir())
                key = "pairs", list(map(hash_file, paths))
                return cls._open_entry(key, lambda directory: [path.replace(directory / path.name) for path in paths])
        return cls._open_entry(("pairs", identity, options, split == "train"), write_entry)

    @classmethod
    def _open_entry(cls, key: object, build: Callable[[Path], object]) -> Self:
        directory = get_or_build_entry(key, build)
        metadata = json.loads((directory / METADATA_FILE).read_bytes())
        table = pa.ipc.open_stream(pa.memory_map(str(directory / PAIRS_FILE))).read_all()
        return cls(table, np.ones(len(table), bool), **(metadata | {"languages": tuple(metadata["languages"])}))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """One after the other, with nothing copied. A side has a language only if the parts agree on it."""
        if len(parts) == 1:
            return parts[0]
        if len({tuple(part.source_fields or ()) for part in parts}) > 1:
            listed = "; ".join(f"{part.name}: {', '.join(part.source_fields or ['text'])}" for part in parts)
            raise PostNormError(f"the corpora must have the same source fields ({listed})")
        sides = zip(*(part.languages for part in parts), strict=True)
        source_language, target_language = (side[0] if len(set(side)) == 1 else None for side in sides)
        return replace(
            parts[0],
            table=pa.concat_tables(part.table for part in parts),
            row_mask=np.concatenate([part.row_mask for part in parts]),
            fingerprint=compute_digest([part.fingerprint for part in parts]),
            name=", ".join(dict.fromkeys(part.name for part in parts)),
            skipped=dict(sum((Counter(part.skipped) for part in parts), Counter())),
            languages=(source_language, target_language),
            notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
        )

    def rewrite_pairs(self, key: object, generate_pairs: Callable[[], Iterable[Pair]], name: str = "the data") -> Self:
        """A corpus of other pairs, derived from these. `key` holds everything else that they depend on."""

        def write_entry(directory: Path) -> None:
            numbered_pairs = ((number, *pair) for number, pair in enumerate(generate_pairs(), 1))
            _write_pairs(PairStream(name, numbered_pairs), directory)

        derived = self._open_entry(("pairs", self.fingerprint, key), write_entry)
        skipped = dict(Counter(self.skipped) + Counter(derived.skipped))
        return replace(
            self, table=derived.table, row_mask=derived.row_mask, fingerprint=derived.fingerprint, skipped=skipped
        )

    @property
    def direction(self) -> str:
        return " → ".join(language or "?" for language in self.languages)

    def __len__(self) -> int:
        return int(self.row_mask.sum())

    def format_notes(self) -> list[str]:
        """What was inferred about the file, and how many pairs were left out for each reason."""
        return [*self.notes, *format_skipped(self.skipped)]

    def iter_batches(self) -> Iterator[pa.Table]:
        for start in range(0, len(self.table), BATCH_ROWS):
            row_mask, batch = self.row_mask[start : start + BATCH_ROWS], self.table.slice(start, BATCH_ROWS)
            if row_mask.any():
                yield batch if row_mask.all() else batch.filter(row_mask)

    def iter_texts(self, side: str) -> Iterator[str]:
        for batch in self.iter_batches():
            yield from batch[side].to_pylist()

    def iter_pairs(self) -> Iterator[Pair]:
        return zip(self.iter_texts("source"), self.iter_texts("target"), strict=True)

    def select_rows(self, row_mask: np.ndarray, key: object) -> Self:
        """`key` identifies the selection in the fingerprint."""
        return replace(self, row_mask=row_mask, fingerprint=compute_digest(self.fingerprint, key))

    def sample_pairs(self, size: int) -> Self:
        """At most `size` pairs, always the same ones."""
        if len(self) <= size:
            return self
        row_mask = np.zeros_like(self.row_mask)
        row_mask[np.random.RandomState(0).choice(np.flatnonzero(self.row_mask), size, replace=False)] = True
        return self.select_rows(row_mask, ("sample", size))

    def split_holdout(self, size: int, unit: str = "rows") -> tuple[Self, Self]:
        """The rest, and about `size` rows or sources. Sources that differ only in case or tags stay together."""
        keys = self._hash_sources(self.source_fields)
        if self.source_fields and len(np.unique(keys)) < 20:
            keys = self._hash_sources(None)
        distinct_keys, row_counts = np.unique(keys, return_counts=True)
        if len(distinct_keys) < 2:
            raise PostNormError("every pair has the same source, so none can be held out for validation")
        held_keys = first_keys = distinct_keys[: min(size, len(distinct_keys) // 2)]
        if unit == "rows":
            is_eligible = row_counts <= max(size, int(row_counts.min()))
            source_count = 1 + int(np.abs(np.cumsum(row_counts[is_eligible]) - size).argmin())
            held_keys = distinct_keys[is_eligible][: min(source_count, len(first_keys))]
        is_held = np.zeros_like(self.row_mask)
        is_held[self.row_mask] = np.isin(keys, held_keys)
        key = [size] if np.array_equal(held_keys, first_keys) else [size, unit]
        return self.select_rows(self.row_mask & ~is_held, ["rest", *key]), self.select_rows(is_held, ["held", *key])

    def _hash_sources(self, source_fields: list[str] | None) -> np.ndarray:
        texts = (remove_tag_fields(source, source_fields) for source in self.iter_texts("source"))
        keys = np.fromiter((zlib.crc32(text.casefold().encode()) for text in texts), np.uint32)
        return keys * np.uint32(2654435761)  # CRCs of similar texts are correlated; this multiplier mixes them


def _write_pairs(stream: PairStream, directory: Path) -> None:
    numbered_pairs, fingerprint, pair_count = iter(stream.numbered_pairs), hashlib.sha256(), 0
    progress = tqdm(desc="Reading", unit=" pairs", unit_scale=True, delay=2, leave=False, disable=None)
    with progress, pa.ipc.new_stream(str(directory / PAIRS_FILE), SCHEMA) as writer:
        while batch := list(islice(numbered_pairs, WRITE_BATCH_ROWS)):
            normalized = ((normalize_text(source), normalize_text(target), number) for number, source, target in batch)
            rows = [row for row in normalized if row[0] and row[1]]
            stream.skipped[EMPTY_SIDE] += len(batch) - len(rows)
            pair_count += len(rows)
            if rows:
                fingerprint.update("".join([f"{source}\t{target}\n" for source, target, _ in rows]).encode())
                writer.write_batch(pa.record_batch(list(zip(*rows, strict=True)), SCHEMA))
            progress.update(len(batch))
    if not pair_count:
        raise build_no_pairs_error(stream)
    metadata = {name: value for name, value in vars(stream).items() if name != "numbered_pairs"}
    metadata |= {"fingerprint": fingerprint.hexdigest(), "skipped": +stream.skipped}
    (directory / METADATA_FILE).write_text(json.dumps(metadata))
