"""Word alignment by erasure: the output words that become improbable when some source words are removed.

It needs only log-probabilities, so it works on every backend and for models that never saw a tag.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..text.markup import split_units
from .codec import Codec

NEIGHBOR_COUNT = 3  # words on each side
NEUTRAL_SOURCE = "0"
SMOOTHING = 4.0  # in nats: a smaller dependence is weak evidence, whatever its share
ScoreFunction = Callable[[list[tuple[list[int], list[int]]]], list[np.ndarray]]


class ErasureQuery(NamedTuple):
    source: str
    ranges: Sequence[tuple[int, int]]  # in `source`
    output: str
    format_source: Callable[[str], str]


def measure_dependence(
    queries: Sequence[ErasureQuery], source_codec: Codec, target_codec: Codec, score_tokens: ScoreFunction
) -> list[list[list[float]]]:
    """For each query and each of its ranges, how much each of `split_units(output)` depends on that range.

    An article or an adjective depends on its noun through agreement, so the neighbouring source words are erased too,
    and an output word counts for a range only as far as it does not depend on one of those. A word that its
    context predicts barely depends on its source, so it also counts if the range alone, as a source, raises its
    probability above that for a neutral source.
    """
    encodings = target_codec.backend.encode_batch([query.output for query in queries])
    erased_ranges, pairs = [], []
    for (source, ranges, _, format_source), encoding in zip(queries, encodings, strict=True):
        erased_ranges.append(sorted({*ranges, *(one for bounds in ranges for one in find_neighbors(source, bounds))}))
        variants = [source, *(f"{source[:start]} {source[end:]}" for start, end in erased_ranges[-1])]
        variants += [text for start, end in ranges for text in (source[start:end], NEUTRAL_SOURCE)]
        pairs += [(source_codec.backend.encode(format_source(text)).ids, encoding.ids) for text in variants]
    log_probs, results = iter(score_tokens(pairs)), []
    for (source, ranges, output, _), erased, encoding in zip(queries, erased_ranges, encodings, strict=True):
        units, baseline, rows = split_units(output), next(log_probs), []
        (token_starts, token_ends), unit_bounds = np.array(encoding.offsets).T, np.array(units).reshape(-1, 2, 1)
        is_in_unit = (token_starts < unit_bounds[:, 1]) & (token_ends > unit_bounds[:, 0])  # [units, tokens]
        decreases = {bounds: (is_in_unit @ (baseline - next(log_probs))).clip(0) for bounds in erased}
        for start, end in ranges:
            own = decreases[start, end]
            others = sum(decreases[bounds] for bounds in find_neighbors(source, (start, end)))
            gain = (is_in_unit @ (next(log_probs) - next(log_probs))).clip(0)
            evidence = (own + gain) / (own + gain + others + SMOOTHING)
            rows.append(find_copy(source[start:end].strip(), output, units) or evidence.tolist())
        results.append(rows)
    return results


def find_neighbors(source: str, bounds: tuple[int, int]) -> list[tuple[int, int]]:
    units = split_units(source)
    before, after = [unit for unit in units if unit[1] <= bounds[0]], [unit for unit in units if unit[0] >= bounds[1]]
    return before[-NEIGHBOR_COUNT:] + after[:NEIGHBOR_COUNT]


def find_copy(text: str, output: str, units: Sequence[tuple[int, int]]) -> list[float] | None:
    """Certain evidence, where `text` is a name or a span that occurs once in `output`."""
    start = output.find(text)
    if len(text) < 3 or text.isalpha() and text.islower() or output.count(text) != 1:
        return None
    is_aligned = any(start == first for first, _ in units) and any(start + len(text) == last for _, last in units)
    return [float(start <= first < start + len(text)) for first, _ in units] if is_aligned else None
