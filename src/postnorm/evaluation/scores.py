"""The metrics, as percentages. Each is a function of statistics that are summed over the test items.

That form lets significance.py resample a test set without scoring any text again.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

References = Sequence[Sequence[str]]  # for each item, the texts that count as correct

# Kana, Thai, Lao, Tibetan, Burmese and Khmer.
UNSPACED_SCRIPT = re.compile("[\u3040-\u30ff\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff]")
HAN_SCRIPT = re.compile("[\u3400-\u9fff]")


@dataclass(frozen=True)
class Statistics:
    rows: np.ndarray  # [items, statistics]
    compute_from_totals: Callable[[list[float]], float]
    signature: str | None = None  # sacreBLEU's

    def compute_score(self) -> float:
        return self.compute_from_totals(self.rows.sum(0).tolist())


def build_ratio_statistics(counts: Sequence[tuple[int, int]]) -> Statistics:
    return Statistics(np.array(counts), lambda totals: 100 * totals[0] / max(totals[1], 1))


def count_exact_matches(outputs: Sequence[str], references: References) -> Statistics:
    return build_ratio_statistics([(output in texts, 1) for output, texts in zip(outputs, references, strict=True)])


def count_matching_characters(outputs: Sequence[str], references: References) -> Statistics:
    """Compare by index with the closest reference, ignoring spaces. A missing character is a mismatch."""
    counts = []
    for output, texts in zip(outputs, references, strict=True):
        actual, *candidates = ("".join(text.split()) for text in (output, *texts))
        matches = [(sum(map(str.__eq__, actual, expected)), len(expected)) for expected in candidates]
        counts.append(max(matches, key=lambda count: count[0] / max(count[1], 1)))
    return build_ratio_statistics(counts)


def choose_token_splitter(references: References) -> Callable[[str], list[str]]:
    """Tokens are separated by spaces or, if most references have no space, are characters."""
    spaced_count = sum(" " in texts[0] for texts in references)
    return str.split if 2 * spaced_count >= len(references) else list


def find_closest_reference(tokens: list[str], candidates: list[list[str]]) -> tuple[int, list[str]]:
    """Return the smallest edit distance and its reference. Of equally close references, the longest is chosen."""
    distances = [(Levenshtein.distance(tokens, candidate), candidate) for candidate in candidates]
    return min(distances, key=lambda pair: (pair[0], -len(pair[1])))


def count_token_edits(outputs: Sequence[str], references: References) -> Statistics:
    split_tokens, counts = choose_token_splitter(references), []
    for output, texts in zip(outputs, references, strict=True):
        distance, expected = find_closest_reference(split_tokens(output), [*map(split_tokens, texts)])
        counts.append((distance, len(expected)))
    return build_ratio_statistics(counts)


def choose_bleu_tokenizer(references: References) -> str:
    text = "".join(texts[0] for texts in references)
    letter_count = sum(map(str.isalpha, text))
    if len(UNSPACED_SCRIPT.findall(text)) > 0.2 * letter_count:
        return "char"
    return "zh" if len(HAN_SCRIPT.findall(text)) > 0.3 * letter_count else "13a"


def count_bleu_ngrams(outputs: Sequence[str], references: References, tokenize: str | None = None) -> Statistics:
    from sacrebleu import BLEU

    metric = BLEU(tokenize=tokenize or choose_bleu_tokenizer(references), force=True)
    return extract_sacrebleu_statistics(metric, outputs, references)


def count_chrf_ngrams(outputs: Sequence[str], references: References) -> Statistics:
    from sacrebleu import CHRF

    return extract_sacrebleu_statistics(CHRF(), outputs, references)


def extract_sacrebleu_statistics(metric: Any, outputs: Sequence[str], references: References) -> Statistics:
    """Use the two methods that sacreBLEU's own significance tests are built on."""
    width = max(map(len, references))
    columns = [[texts[index] if index < len(texts) else None for texts in references] for index in range(width)]
    rows = []
    for start in range(0, len(outputs), 1000):  # sacreBLEU holds the n-grams of all the references that it is given
        batch = slice(start, start + 1000)
        rows += metric._extract_corpus_statistics(outputs[batch], [column[batch] for column in columns])
    metric.num_refs = width if all(len(texts) == width for texts in references) else -1
    return Statistics(
        np.array(rows),
        lambda totals: min(metric._compute_score_from_stats(totals).score, 100.0),
        str(metric.get_signature()),
    )


LINE_METRICS: dict[str, Callable[..., Statistics]] = {"bleu": count_bleu_ngrams, "chrf": count_chrf_ngrams}
SOURCE_METRICS: dict[str, Callable[..., Statistics]] = {
    "exact_match": count_exact_matches,
    "token_error_rate": count_token_edits,
    "character_accuracy": count_matching_characters,
}
METRIC_NAMES = (*LINE_METRICS, *SOURCE_METRICS)


def group_references(sources: Sequence[str], targets: Sequence[str]) -> dict[str, list[str]]:
    """Map each distinct source, in order of first occurrence, to all its targets."""
    references: dict[str, list[str]] = {}
    for source, target in zip(sources, targets, strict=True):
        references.setdefault(source, []).append(target)
    return references


def collect_statistics(
    sources: Sequence[str],
    outputs: Sequence[str],
    targets: Sequence[str],
    names: Collection[str] = METRIC_NAMES,
    tokenize: str | None = None,
) -> dict[str, Statistics]:
    """For BLEU and chrF an item is a line, as in sacreBLEU's command. For the others it is a distinct source."""
    source_outputs = list(dict(zip(sources, outputs, strict=True)).values())
    source_references = list(group_references(sources, targets).values())
    statistics = {}
    for name in names:
        if name in SOURCE_METRICS:
            statistics[name] = SOURCE_METRICS[name](source_outputs, source_references)
        else:
            options = {"tokenize": tokenize} if name == "bleu" else {}
            statistics[name] = LINE_METRICS[name](outputs, [[target] for target in targets], **options)
    return statistics


def summarize_statistics(statistics: dict[str, Statistics]) -> dict[str, Any]:
    """Return each metric's score under its name, and its signature, if it has one, under `<name>_signature`."""
    scores: dict[str, Any] = {}
    for name, metric_statistics in statistics.items():
        scores[name] = metric_statistics.compute_score()
        if metric_statistics.signature:
            scores[f"{name}_signature"] = metric_statistics.signature
    return scores


def compute_scores(
    sources: Sequence[str],
    outputs: Sequence[str],
    targets: Sequence[str],
    names: Collection[str] = METRIC_NAMES,
    tokenize: str | None = None,
) -> dict[str, Any]:
    """Score the outputs for a list of pairs. `tokenize` names BLEU's tokenizer."""
    return summarize_statistics(collect_statistics(sources, outputs, targets, names, tokenize))
