"""Detecting validation or test pairs whose sides are swapped, in a file that does not name them."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from ..errors import PostNormError
from ..text.lines import format_excerpt
from .pair_stream import Pair
from .readers import PairList
from .text_profile import compute_bigram_overlap

MIN_SWAPPED_SHARE = 0.8
SCORED_PAIRS = 16
MAX_SCORED_LENGTH = 200  # characters
MIN_MATCHING_OVERLAP = 0.15
MIN_SCORE_GAIN = 0.5  # in log probability per token
MIN_BIGRAM_GAIN = 0.1  # in log likelihood ratio per character


def check_direction_with_pairs(name: str, pairs: Sequence[Pair], training_pairs: Sequence[Pair]) -> None:
    """Refuse `pairs` if their sources resemble the training targets, and their targets the training sources."""
    source_counts, target_counts = (
        Counter(bigram for pair in training_pairs for bigram in _split_bigrams(pair[side])) for side in (0, 1)
    )
    source_total, target_total = source_counts.total(), target_counts.total()
    prior = 1 / min(source_total, target_total)

    def compute_target_likeness(text: str) -> float:
        bigrams = _split_bigrams(text)
        ratios = (
            (target_counts[bigram] / target_total + prior) / (source_counts[bigram] / source_total + prior)
            for bigram in bigrams
        )
        return sum(map(math.log, ratios)) / len(bigrams)

    gains = [compute_target_likeness(source) - compute_target_likeness(target) for source, target in pairs]
    _refuse_if_swapped(name, pairs, [gain > MIN_BIGRAM_GAIN for gain in gains], "the training targets")


def check_direction_with_model(
    loaded: PairList,
    compute_scores: Callable[[list[str], list[str]], Sequence[float]],
    outputs: Sequence[str] | None = None,
) -> None:
    """Refuse the pairs if a model finds them far more probable backwards. `compute_scores` is Translator.score.

    Scoring loads torch, so it is skipped if the model's `outputs`, one for each pair, already resemble the targets.
    """
    if not loaded.is_positional or (outputs and _do_outputs_match_targets(loaded.pairs, outputs)):
        return
    short_pairs = [pair for pair in loaded.pairs if max(map(len, pair)) <= MAX_SCORED_LENGTH]
    pairs = short_pairs[:: len(short_pairs) // SCORED_PAIRS + 1]
    sources, targets = [source for source, _ in pairs], [target for _, target in pairs]
    try:
        scores = compute_scores(sources + targets, targets + sources)
    except PostNormError:  # such as a length limit, which translating reports with the user's line number
        return
    gains = [backward - forward for forward, backward in zip(scores, scores[len(pairs) :], strict=False)]
    _refuse_if_swapped(loaded.name, pairs, [gain > MIN_SCORE_GAIN for gain in gains], "the model's outputs")


def _do_outputs_match_targets(pairs: Sequence[Pair], outputs: Sequence[str]) -> bool:
    sample = list(zip(pairs, outputs, strict=False))[:: len(pairs) // 100 + 1]
    source_overlap, target_overlap = (
        sum(compute_bigram_overlap(pair[side], output) for pair, output in sample) / len(sample) for side in (0, 1)
    )
    return target_overlap > max(source_overlap, MIN_MATCHING_OVERLAP)


def _split_bigrams(text: str) -> list[str]:
    padded = f" {text[:MAX_SCORED_LENGTH]} "
    return [padded[index : index + 2] for index in range(len(padded) - 1)]


def _refuse_if_swapped(name: str, pairs: Sequence[Pair], is_swapped: list[bool], reference: str) -> None:
    if len(is_swapped) >= 2 and sum(is_swapped) >= MIN_SWAPPED_SHARE * len(is_swapped):
        raise PostNormError(
            f"{name}: the source and the target seem to be swapped. Sources such as {format_excerpt(pairs[0][0], 40)} "
            f"look like {reference}. Give aligned files in the other order, or give a table a header, or pass "
            "--source_column (2 swaps the columns of every table, and 1 keeps them)."
        )
