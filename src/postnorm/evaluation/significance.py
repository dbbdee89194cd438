"""Confidence intervals and a paired test for any metric in scores.py.

The methods, sample counts and random draws are those of sacreBLEU's `--confidence` and `--paired-ar`, so its command
reproduces the results for BLEU and chrF. It holds all samples in memory at once; here they are drawn in batches.
"""

import math

import numpy as np

from .scores import Statistics

SEED = 12345
BOOTSTRAP_SAMPLE_COUNT = 1000
PERMUTATION_COUNT = 10_000
SIGNIFICANCE_LEVEL = 0.05
NORMAL_QUANTILE = 1.959964  # of 0.975
BATCH_ELEMENTS = 2**22
TIE_TOLERANCE = 1e-9


def compute_bootstrap_interval(statistics: Statistics) -> tuple[float, float]:
    """Return the central 95% of the scores of test sets that are resampled with replacement."""
    generator, rows = np.random.default_rng(SEED), statistics.rows.astype(np.float64)
    samples = (generator.integers(len(rows), size=len(rows)) for _ in range(BOOTSTRAP_SAMPLE_COUNT))
    totals = (np.bincount(indices, minlength=len(rows)) @ rows for indices in samples)
    scores = sorted(statistics.compute_from_totals(total.tolist()) for total in totals)
    tail_count = BOOTSTRAP_SAMPLE_COUNT // 40
    return scores[tail_count], scores[-1 - tail_count]


def compute_wilson_interval(statistics: Statistics) -> tuple[float, float]:
    """Return the 95% interval of a percentage of items. The bootstrap's would have no width at 0% and at 100%."""
    success_count, item_count = statistics.rows.sum(0).tolist()
    center = success_count + NORMAL_QUANTILE**2 / 2
    radius = NORMAL_QUANTILE * math.sqrt(success_count * (1 - success_count / item_count) + NORMAL_QUANTILE**2 / 4)
    scale = 100 / (item_count + NORMAL_QUANTILE**2)
    return max(scale * (center - radius), 0.0), min(scale * (center + radius), 100.0)


def compute_p_value(system: Statistics, baseline: Statistics) -> float:
    """Approximate randomization: how often a random swap of the two outputs of each item gives as large a difference.

    A tie counts as large enough. sacreBLEU leaves ties out, and so reports p = 0.0001 for two identical systems.
    """
    differences = (system.rows - baseline.rows).astype(np.float32)  # sums of counts are exact up to 2**24
    if not differences.any():
        return 1.0
    observed = abs(system.compute_score() - baseline.compute_score())
    compute_score, generator = system.compute_from_totals, np.random.default_rng(SEED)
    system_totals, baseline_totals = system.rows.sum(0), baseline.rows.sum(0)
    # NumPy draws booleans 32 at a time, so batches of a multiple of 32 continue one stream.
    batch_size, extreme_count = 32 * max(BATCH_ELEMENTS // (32 * len(differences)), 1), 0
    for start in range(0, PERMUTATION_COUNT, batch_size):
        is_swapped = generator.integers(
            2, size=(min(batch_size, PERMUTATION_COUNT - start), len(differences)), dtype=bool
        )
        shifts = is_swapped.astype(np.float32) @ differences
        for first, second in zip((system_totals - shifts).tolist(), (baseline_totals + shifts).tolist(), strict=True):
            extreme_count += abs(compute_score(first) - compute_score(second)) >= observed - TIE_TOLERANCE
    return (extreme_count + 1) / (PERMUTATION_COUNT + 1)
