"""Convert a Marian checkpoint, such as one of OPUS-MT's, to a postnorm model."""

from argparse import ArgumentParser, Namespace

from . import export, options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MARIAN_MODEL", help="a Marian model's directory or Hub id")
    export.add_output_and_hub_options(parser)


def run(args: Namespace) -> None:
    from postnorm.conversion.converting import convert

    print(convert(args.model, args.output_dir, **options.get_given_options(args, "revision", "token")))
