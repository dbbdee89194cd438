"""The result of an evaluation: as a dictionary, as a summary for people, and as one row for each test pair."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..data.readers import PairList
from ..inference.results import Translation
from ..text.fields import FIELD_SEPARATOR
from .confusions import Confusion
from .scores import Statistics, group_references
from .significance import SIGNIFICANCE_LEVEL

METRIC_LABELS = {"bleu": "BLEU", "exact_match": "exact match"}
NAME_WIDTH = 20


class Score(NamedTuple):
    value: float
    low: float  # the bounds of the 95% confidence interval
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2f} ({self.low:.2f} to {self.high:.2f})"


@dataclass(frozen=True)
class Comparison:
    """The baseline's results, and for each metric the p-value of the model's difference from it."""

    outputs: list[str]
    statistics: dict[str, Statistics]
    metrics: dict[str, Score]
    p_values: dict[str, float]


@dataclass(frozen=True, repr=False)
class Evaluation:
    test_set: PairList
    translations: list[Translation]
    statistics: dict[str, Statistics]
    metrics: dict[str, Score]
    primary_metric: str  # the verdict uses one metric, because testing several would multiply the false positives
    n_best: int
    confusions: list[Confusion] | None  # None for a model of sentences
    is_in_training_data: list[bool] | None  # for each pair's source; None if the training data is not available
    baseline: Comparison | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        result = serialize_scores(self.metrics)
        result |= {f"{name}_signature": value.signature for name, value in self.statistics.items() if value.signature}
        result |= self.count_items()
        if self.confusions is not None:
            result["confusions"] = [confusion._asdict() for confusion in self.confusions]
        if self.baseline:
            result["baseline"] = serialize_scores(self.baseline.metrics)
            result |= {"p_values": self.baseline.p_values, "verdict": self.format_verdict(self.baseline)}
        return result

    def count_items(self) -> dict[str, int]:
        sources = [source for source, _ in self.test_set.pairs]
        counts = {"pairs": len(sources), "sources": len(set(sources))}
        if self.is_in_training_data is not None:
            counts["sources_in_training"] = sum(dict(zip(sources, self.is_in_training_data, strict=True)).values())
        return counts | ({"n_best": self.n_best} if self.n_best > 1 else {})

    def format_verdict(self, baseline: Comparison) -> str:
        name = self.primary_metric
        difference, p_value = self.metrics[name].value - baseline.metrics[name].value, baseline.p_values[name]
        if baseline.outputs == [translation.text for translation in self.translations]:
            return "No difference: the model and the baseline give the same outputs."
        direction = "higher" if difference >= 0 else "lower"
        measurement = f"{METRIC_LABELS[name]} is {abs(difference):.2f} points {direction} (p = {p_value:.4f})"
        if p_value >= SIGNIFICANCE_LEVEL:
            return f"No reliable difference: the model's {measurement}, which may be chance on a test set of this size."
        outcome = "better" if difference > 0 else "worse"
        return f"The model is {outcome} than the baseline: its {measurement}, which is unlikely to be chance."

    def __repr__(self) -> str:
        """Return what the command prints."""
        rows = [["", "score (95% interval)"], *([name, str(score)] for name, score in self.metrics.items())]
        if self.baseline:
            rows[0] += ["baseline", "p"]
            for row in rows[1:]:
                row += [str(self.baseline.metrics[row[0]]), f"{self.baseline.p_values[row[0]]:.4f}"]
        lines = [f"{name:<{NAME_WIDTH}}{''.join(f'{cell:<28}' for cell in cells)}".rstrip() for name, *cells in rows]
        details = {name: value for name, value in self.to_dict().items() if name.endswith("_signature")}
        lines += [f"{name:<{NAME_WIDTH}}{value}" for name, value in (details | self.count_items()).items()]
        if self.confusions:
            lines += ["", "Most common errors (expected → actual):"]
            lines += [
                f"{count:>6}  {format_token(expected)} → {format_token(actual)}"
                for expected, actual, count in self.confusions
            ]
        if self.baseline:
            lines += ["", self.format_verdict(self.baseline)]
        return "\n".join(lines)

    def iterate_rows(self) -> Iterator[dict[str, Any]]:
        """Yield what `--output` writes for each test pair."""
        references = group_references(*zip(*self.test_set.pairs, strict=True))
        for index, (source, reference) in enumerate(self.test_set.pairs):
            translation, chrf = self.translations[index], compute_item_score(self.statistics["chrf"], index)
            row = {
                "line": self.test_set.row_numbers[index],
                "source": source.replace(FIELD_SEPARATOR, "\t"),
                "reference": reference,
                "output": translation.text,
                "score": round(translation.score, 4),
                "chrf": chrf,
                "correct": translation.text in references[source],
                "flags": list(translation.flags),
            }
            if self.is_in_training_data is not None:
                row["in_training_data"] = self.is_in_training_data[index]
            if self.baseline:
                row["baseline_output"] = self.baseline.outputs[index]
                row["chrf_gain"] = round(chrf - compute_item_score(self.baseline.statistics["chrf"], index), 2)
            yield row


def format_token(token: str) -> str:
    return {"": "(nothing)", " ": "(space)"}.get(token, token if token.isprintable() else ascii(token))


def compute_item_score(statistics: Statistics, index: int) -> float:
    return round(statistics.compute_from_totals(statistics.rows[index].tolist()), 2)


def serialize_scores(metrics: dict[str, Score]) -> dict[str, Any]:
    values = {name: score.value for name, score in metrics.items()}
    return values | {f"{name}_interval": [score.low, score.high] for name, score in metrics.items()}
