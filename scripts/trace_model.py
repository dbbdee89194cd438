"""Run one forward pass and print each step's shape."""

from argparse import ArgumentParser, Namespace

from postnorm.errors import PostNormError

from . import options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a directory or Hub id (default: an untrained base)")
    parser.add_argument("--text", help="the source (default: a batch of 2 sources of 4 tokens)")
    parser.add_argument("--target", help="the target (default: the model's translation)")
    parser.add_argument("--all_layers", action="store_true", help="not only the first layer of each stack")
    options.add_head(parser, "also print one head's scores (default: decoder, layer 0, head 0)")
    options.add_loading(parser)


def run(args: Namespace) -> None:
    from postnorm.inference.translator import Translator
    from postnorm.inspection.shapes import trace

    loading = options.get_given_options(args, *options.LOADING)
    if loading and not args.model:
        raise PostNormError(f"--{next(iter(loading))} needs a MODEL")
    result = trace(args.model and Translator.from_pretrained(args.model, **loading), args.text, args.target)
    head = options.get_given_options(args, *options.HEAD)
    print(result.format_shapes(args.all_layers) + (f"\n\n{result.matrices(**head)}" if head else ""))
