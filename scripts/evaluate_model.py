"""Translate a test set and score the result, with confidence intervals."""

import json
import sys
from argparse import ArgumentParser, Namespace
from functools import partial
from typing import Any

from . import options

COMMAND_ONLY_OPTIONS = ("command", "settings", "json")


def add_arguments(parser: ArgumentParser) -> None:
    files: dict[str, Any] = {"nargs": "+", "metavar": "FILE"}
    parser.add_argument("--test", required=True, help=options.DATA_HELP, **files)
    parser.add_argument("--baseline_model", metavar="MODEL", help="test whether MODEL really differs from this one")
    parser.add_argument("--output", metavar="FILE", help="write each pair's result to a .tsv, .jsonl or .html file")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--train", help="count the test sources in this training data (default: as recorded by train)", **files
    )
    parser.add_argument(
        "--n_best",
        type=int,
        metavar="N",
        help="also give the accuracy within the N best (default for words: all beams)",
    )
    parser.add_argument(
        "--tokenize", choices=["13a", "intl", "zh", "char", "none"], help="BLEU's tokenizer (default: by the script)"
    )
    options.add_decoding(parser)
    options.add_layout(parser)


def run(args: Namespace) -> None:
    from postnorm.evaluation.evaluator import evaluate

    keywords = options.get_given_options(args, *(name for name in vars(args) if name not in COMMAND_ONLY_OPTIONS))
    evaluation = evaluate(**keywords, progress=True, log_message=partial(print, file=sys.stderr))
    print(json.dumps(evaluation.to_dict()) if args.json else evaluation)
