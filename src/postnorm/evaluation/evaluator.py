"""`postnorm evaluate` as one call: translate a test set, score the outputs, and compare them with a baseline's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..data.columns import ReadOptions
from ..data.direction import check_direction_with_model
from ..data.readers import Data, PairList, load_pairs
from ..errors import LineError, PostNormError
from ..inference.results import Translation
from ..inference.translator import Translator
from .confusions import count_confusions
from .overlap import find_training_sources, hash_sources, load_ensemble_hashes
from .report import check_report_path, write_report
from .result import Comparison, Evaluation, Score
from .scores import Statistics, build_ratio_statistics, collect_statistics, group_references
from .significance import compute_bootstrap_interval, compute_p_value, compute_wilson_interval

LOADING_OPTIONS = ("int8", "device", "dtype", "revision", "token")
READING_OPTIONS = ("source_column", "target_column", "header", "dataset_config", "list_values")
PROPORTION_METRICS = ("exact_match", "n_best_accuracy")


@dataclass(frozen=True)
class SystemOutputs:
    n_best_lists: list[list[Translation]]
    statistics: dict[str, Statistics]


def evaluate(
    model: Any,
    test: Data,
    *,
    baseline_model: Any = None,
    train: Data = None,
    output: str | Path | None = None,
    n_best: int | None = None,
    tokenize: str | None = None,
    log_message: Callable[[str], object] | None = None,
    **options: Any,
) -> Evaluation:
    """Score `model` on the pairs in `test`. docs/evaluating.md describes the arguments and the result.

    A model is a directory, a Hub id, a Translator, or a loaded model with or without PEFT adapters. A list of models
    is an ensemble. `options` are those of `Translator.from_pretrained`, of `Translator.translate`, and for reading
    a table.
    """
    loading, reading = (pop_options(options, names) for names in (LOADING_OPTIONS, READING_OPTIONS))
    if output is not None:
        check_report_path(Path(output).expanduser(), [test, train, *options.values()])
    translator = load_translator(model, loading)
    # A revision belongs to one repository, so it does not apply to the baseline.
    baseline = None if baseline_model is None else load_translator(baseline_model, loading | {"revision": None})
    read_options = ReadOptions(**reading).apply_model_config(vars(translator.config), options.get("target_lang"))
    test_set = load_pairs(test, read_options, "test", loading.get("token"))
    if log_message:
        log_message(f"Test data: {test_set.format_summary()}")
    sources, targets = ([pair[side] for pair in test_set.pairs] for side in (0, 1))
    if train is None:
        training_hashes = load_ensemble_hashes([member.directory for member in translator.runtime.members])
    else:
        training_pairs = load_pairs(train, read_options, "train", loading.get("token")).pairs
        training_hashes = np.unique(hash_sources(source for source, _ in training_pairs))

    is_word_model = not translator.text_policy.is_sentences
    if n_best is None:
        n_best = translator.runtime.build_search_config(options.get("num_beams")).num_beams if is_word_model else 1
    system = run_system(translator, test_set, n_best, tokenize, options)
    references = group_references(sources, targets)
    outputs = dict(zip(sources, (translations[0].text for translations in system.n_best_lists), strict=True))
    evaluation = Evaluation(
        test_set=test_set,
        translations=[translations[0] for translations in system.n_best_lists],
        statistics=system.statistics,
        metrics={name: estimate_score(name, statistics) for name, statistics in system.statistics.items()},
        primary_metric="exact_match" if is_word_model else "bleu",
        n_best=n_best,
        confusions=count_confusions([*outputs.values()], [*references.values()]) if is_word_model else None,
        is_in_training_data=None if training_hashes is None else find_training_sources(sources, training_hashes),
    )
    if baseline is not None:
        comparison = compare_systems(system, run_system(baseline, test_set, n_best, tokenize, options))
        evaluation = replace(evaluation, baseline=comparison)
    if output is not None:
        write_report(evaluation, Path(output).expanduser())
    return evaluation


def pop_options(options: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def load_translator(model: Any, loading_options: dict[str, Any]) -> Translator:
    if isinstance(model, Translator):
        return model
    if isinstance(model, list | tuple):
        return Translator.from_runtimes([load_translator(member, loading_options).runtime for member in model])
    if isinstance(model, str | Path):
        return Translator.from_pretrained(model, **loading_options)
    from ..adapters import load_saved_tokenizer

    tokenizer = load_saved_tokenizer(model, loading_options.get("token"))
    return Translator(model, tokenizer, loading_options.get("int8", False))


def run_system(
    translator: Translator, test_set: PairList, n_best: int, tokenize: str | None, options: dict[str, Any]
) -> SystemOutputs:
    sources, targets = ([pair[side] for pair in test_set.pairs] for side in (0, 1))
    if translator.languages and options.get("target_lang") is None:
        options = options | {"target_lang": test_set.languages[1]}
    try:
        n_best_lists = translator.translate(sources, n_best=n_best, **options)
    except LineError as error:  # it counts pairs, and the file may also have a header, comments or skipped rows
        line_number = test_set.row_numbers[error.line_number - 1]
        raise PostNormError(f"{test_set.name}, line {line_number} {error.problem}") from error
    outputs = [translations[0].text for translations in n_best_lists]
    check_direction_with_model(test_set, partial(translator.score, target_lang=options.get("target_lang")), outputs)
    statistics = collect_statistics(sources, outputs, targets, tokenize=tokenize)
    if n_best > 1:
        candidates = dict(zip(sources, n_best_lists, strict=True))
        matches = [
            (any(translation.text in texts for translation in candidates[source]), 1)
            for source, texts in group_references(sources, targets).items()
        ]
        statistics["n_best_accuracy"] = build_ratio_statistics(matches)
    return SystemOutputs(n_best_lists, statistics)


def estimate_score(name: str, statistics: Statistics) -> Score:
    compute_interval = compute_wilson_interval if name in PROPORTION_METRICS else compute_bootstrap_interval
    return Score(statistics.compute_score(), *compute_interval(statistics))


def compare_systems(system: SystemOutputs, baseline: SystemOutputs) -> Comparison:
    return Comparison(
        outputs=[translations[0].text for translations in baseline.n_best_lists],
        statistics=baseline.statistics,
        metrics={name: estimate_score(name, statistics) for name, statistics in baseline.statistics.items()},
        p_values={
            name: compute_p_value(system.statistics[name], baseline.statistics[name]) for name in system.statistics
        },
    )
