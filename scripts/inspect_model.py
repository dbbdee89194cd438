"""Translate a text, and write a page or a figure of what the model did."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from . import options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model directory or Hub id")
    parser.add_argument("text", metavar="TEXT")
    parser.add_argument("--output", type=Path, default="inspect.html", metavar="FILE", help=".html, .png, .pdf or .svg")
    parser.add_argument("--target", help="follow this translation, not the model's own")
    options.add_language(parser)
    parser.add_argument("--num_beams", type=int, metavar="N", help="1 is greedy (default: the model's own)")
    options.add_head(parser, "what a figure shows (default: cross, the last layer, the mean of its heads)")
    options.add_loading(parser)


def run(args: Namespace) -> None:
    from postnorm.inference.translator import Translator
    from postnorm.inspection.report import inspect
    from postnorm.text.tags import prepend_language_tag

    translator = Translator.from_pretrained(args.model, **options.get_given_options(args, *options.LOADING))
    text = prepend_language_tag(args.target_lang, args.text) if args.target_lang and translator.languages else args.text
    report = inspect(translator, text, args.target, num_beams=args.num_beams)
    report.save(args.output, **options.get_given_options(args, *options.HEAD))
    print(report.translation)
    print(f"Wrote {args.output}", file=sys.stderr)
