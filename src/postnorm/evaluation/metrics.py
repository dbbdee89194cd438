"""The metrics as `evaluate` modules that need no network. A reference is a text, or a list of correct texts."""

from typing import Any, ClassVar

import datasets
import evaluate

from .scores import LINE_METRICS, SOURCE_METRICS, summarize_statistics


class TextMetric(evaluate.Metric):
    score_name: ClassVar[str]

    def __init__(self, **kwargs: Any) -> None:
        # With a cache on disk, two processes that compute scores at the same time would contend for one file.
        super().__init__(**({"keep_in_memory": "num_process" not in kwargs} | kwargs))

    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        features = [
            datasets.Features({"predictions": text, "references": datasets.List(text)}),
            datasets.Features({"predictions": text, "references": text}),
        ]
        return evaluate.MetricInfo(description=self.__doc__, citation="", inputs_description="", features=features)

    def _compute(self, predictions: list[str], references: list[Any], **options: Any) -> dict[str, Any]:
        references = [[texts] if isinstance(texts, str) else texts for texts in references]
        statistics = (LINE_METRICS | SOURCE_METRICS)[self.score_name](predictions, references, **options)
        return summarize_statistics({self.score_name: statistics})


class ExactMatch(TextMetric):
    """The percentage of outputs that equal a reference. For pronunciations, the word error rate is 100 minus this."""

    score_name = "exact_match"


class CharacterAccuracy(TextMetric):
    """Characters that match the closest reference at the same index, ignoring spaces. A missing one is a mismatch."""

    score_name = "character_accuracy"


class TokenErrorRate(TextMetric):
    """The edit distance to the closest reference over its length, in space-separated tokens or else in characters."""

    score_name = "token_error_rate"


class Bleu(TextMetric):
    """sacreBLEU, cased. `tokenize` defaults to "zh" for Chinese, "char" for other unspaced scripts, else "13a"."""

    score_name = "bleu"


class Chrf(TextMetric):
    """sacreBLEU's chrF."""

    score_name = "chrf"
