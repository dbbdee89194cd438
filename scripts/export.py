"""Write a model in a format that runs without postnorm."""

from argparse import ArgumentParser, Namespace

from . import options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model or PEFT adapter: a directory or Hub id")
    parser.add_argument("--to", required=True, choices=["marian", "ctranslate2", "onnx"], help="the format")
    add_output_and_hub_options(parser)


def add_output_and_hub_options(parser: ArgumentParser) -> None:
    parser.add_argument("--output_dir", required=True, metavar="DIR", help="a new or empty directory")
    parser.add_argument("--revision", help="the branch, tag or commit of a model on the Hub")
    parser.add_argument("--token", help="a Hub token (default: the one you are logged in with)")


def run(args: Namespace) -> None:
    from postnorm.conversion.exporting import export

    print(export(args.model, args.output_dir, to=args.to, **options.get_given_options(args, "revision", "token")))
