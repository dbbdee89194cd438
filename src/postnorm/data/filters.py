"""Dropping the pairs of a sentence corpus that are misaligned, untranslated, or also in the validation data."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import PostNormError
from .cache import compute_digest
from .corpus import Corpus
from .pair_stream import format_skipped
from .text_profile import TextProfile, compute_bigram_overlap

# A pair gets the first reason that applies.
NO_TEXT = "as the target has no letter or digit"
COPY = "as an untranslated copy"
LENGTH_RATIO = "as one side is far too long for the other"
IN_VALIDATION = "as the source is in the validation data"
REASONS = (NO_TEXT, COPY, LENGTH_RATIO, IN_VALIDATION)

SAMPLE_PAIRS = 20_000
PROFILED_PAIRS = 2000
MAX_EXCEPTION_SHARE = 0.2  # copies, or targets without text, are the corpus's convention above this share
MIN_RATIO_DEVIATION = math.log(1.85)
MAX_ROBUST_DEVIATIONS = 3.1
LENGTH_SMOOTHING = 0.15  # of a side's median length; it is added to each length, as short texts vary more


@dataclass(frozen=True)
class LengthModel:
    """The distribution of a corpus's log length ratio, in characters."""

    offsets: tuple[float, float]
    median: float
    max_deviation: float

    @classmethod
    def fit(cls, source_lengths: np.ndarray, target_lengths: np.ndarray) -> Self:
        source_offset, target_offset = (
            LENGTH_SMOOTHING * float(np.median(lengths)) for lengths in (source_lengths, target_lengths)
        )
        ratios = np.log((target_lengths + target_offset) / (source_lengths + source_offset))
        median = float(np.median(ratios))
        robust_deviation = 1.4826 * float(np.median(np.abs(ratios - median)))  # the standard deviation, if normal
        max_deviation = max(MIN_RATIO_DEVIATION, MAX_ROBUST_DEVIATIONS * robust_deviation)
        return cls((source_offset, target_offset), median, max_deviation)

    def find_outliers(self, source_lengths: np.ndarray, target_lengths: np.ndarray) -> np.ndarray:
        ratios = np.log((target_lengths + self.offsets[1]) / (source_lengths + self.offsets[0]))
        return np.abs(ratios - self.median) > self.max_deviation


@dataclass(frozen=True)
class DroppedPairs:
    corpus: Corpus  # before filtering
    reason_codes: np.ndarray  # for each of its pairs: 0 if kept, or 1 plus an index in REASONS

    def iter_records(self) -> Iterator[dict[str, Any]]:
        row_mask = np.zeros_like(self.corpus.row_mask)
        row_mask[self.corpus.row_mask] = self.reason_codes > 0
        rows = (
            row for batch in self.corpus.select_rows(row_mask, "dropped").iter_batches() for row in batch.to_pylist()
        )
        for code, row in zip(self.reason_codes[self.reason_codes > 0], rows, strict=True):
            reason = REASONS[code - 1].removeprefix("as ")
            yield {"file": self.corpus.name, "line": row.pop("row_number"), "reason": reason} | row


def filter_corpus(corpus: Corpus, validation: Sequence[Corpus]) -> tuple[Corpus, DroppedPairs]:
    """The pairs to train on, and the rest. A corpus of words or symbols is returned whole."""
    reason_codes = _compute_reason_codes(corpus, validation)
    dropped = DroppedPairs(corpus, reason_codes)
    if not reason_codes.any():
        return corpus, dropped
    counts = dict(zip(REASONS, np.bincount(reason_codes, minlength=len(REASONS) + 1)[1:].tolist(), strict=True))
    if reason_codes.all():
        raise PostNormError(
            f"no pairs are left in {corpus.name}: {', '.join(format_skipped(counts))}. "
            "Pass --filter_pairs false to keep them."
        )
    row_mask = corpus.row_mask.copy()
    row_mask[corpus.row_mask] = reason_codes == 0
    filtered = corpus.select_rows(row_mask, ("filtered", compute_digest(np.flatnonzero(reason_codes).tolist())))
    return replace(filtered, skipped=dict(Counter(corpus.skipped) + Counter(counts))), dropped


def _compute_reason_codes(corpus: Corpus, validation: Sequence[Corpus]) -> np.ndarray:
    sample = pa.concat_tables(corpus.sample_pairs(SAMPLE_PAIRS).iter_batches())
    profiled = sample.take(np.arange(0, len(sample), len(sample) // PROFILED_PAIRS + 1))
    sources, targets = profiled["source"].to_pylist(), profiled["target"].to_pylist()
    profiles = TextProfile.from_texts(sources, corpus.source_fields), TextProfile.from_texts(targets)
    if not any(profile.is_sentences for profile in profiles):
        return np.zeros(len(corpus), np.int8)

    length_model = LengthModel.fit(*_get_lengths(sample))
    drops_no_text = _find_targets_without_text(sample).mean() <= MAX_EXCEPTION_SHARE
    drops_copies = _find_copies(sample).mean() <= MAX_EXCEPTION_SHARE and not _is_monolingual(sources, targets)
    validation_texts = [source for part in validation for source in part.iter_texts("source")]
    validation_sources = pc.utf8_lower(pa.array(validation_texts, pa.string()))

    def classify_batch(batch: pa.Table) -> np.ndarray:
        is_in_validation = np.zeros(len(batch), bool)
        if validation_texts:
            is_in_validation = pc.is_in(pc.utf8_lower(batch["source"]), validation_sources).to_numpy()
        conditions = [
            _find_targets_without_text(batch) & drops_no_text,
            _find_copies(batch) & drops_copies,
            length_model.find_outliers(*_get_lengths(batch)),
            is_in_validation,
        ]
        return np.select(conditions, np.arange(1, len(REASONS) + 1, dtype=np.int8), np.int8(0))

    return np.concatenate([classify_batch(batch) for batch in corpus.iter_batches()])


def _get_lengths(batch: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    return pc.utf8_length(batch["source"]).to_numpy(), pc.utf8_length(batch["target"]).to_numpy()


def _match_where(texts: pa.ChunkedArray, row_mask: np.ndarray, pattern: str) -> np.ndarray:
    """True for the rows in `row_mask` whose text matches. The other rows are not searched."""
    matches = row_mask.copy()
    matches[row_mask] = pc.match_substring_regex(texts.filter(row_mask), pattern).to_numpy()
    return matches


def _find_targets_without_text(batch: pa.Table) -> np.ndarray:
    has_no_text = ~pc.match_substring_regex(batch["target"], r"[\pL\pN]").to_numpy()
    return _match_where(batch["source"], has_no_text, r"\pL")


def _find_copies(batch: pa.Table) -> np.ndarray:
    """A text with no word in it, such as "%s: %d", is its own translation."""
    return _match_where(batch["source"], pc.equal(batch["source"], batch["target"]).to_numpy(), r"\pL\pM*\pL")


def _is_monolingual(sources: list[str], targets: list[str]) -> bool:
    """Whether targets are edits of their sources, as in error correction, where a copy is a correct answer."""
    pairs = zip(sources[:: len(sources) // 200 + 1], targets[:: len(sources) // 200 + 1], strict=True)
    overlaps = [compute_bigram_overlap(source.lower(), target.lower()) for source, target in pairs if source != target]
    return not overlaps or float(np.median(overlaps)) > 0.7
