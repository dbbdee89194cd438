"""Options that several subcommands share."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

LOADING = ("device", "dtype", "revision", "token")
SEGMENTING = ("target_lang", "split_sentences", "max_length")
TEXT = ("protect_spans", "normalize_case", "glossary", "translation_memory", "max_new_tokens")
LAYOUT = ("source_column", "target_column", "header", "dataset_config")
HEAD = ("attention", "layer", "head")
DATA_HELP = "a TSV, CSV, JSON Lines or Parquet file, two aligned text files, or a Hub data set's name"
SWITCHES = {
    "split_sentences": "translate a line sentence by sentence (default: if the model was trained on single sentences)",
    "protect_spans": "keep placeholders, addresses, tags, emoji, numbers and names (default: for a model of sentences)",
    "normalize_case": "give the model its usual letter case, and restore capitals (default: true)",
}


def add_loading(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("device and Hub")
    group.add_argument("--device", help="such as cpu or cuda (default: a GPU, if there is one)")
    group.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="the precision to compute in")
    group.add_argument("--revision", help="the branch, tag or commit of a model on the Hub")
    group.add_argument("--token", help="a Hub token (default: the one you are logged in with)")


def add_decoding(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="+", metavar="MODEL", help="a model directory or Hub id; several are an ensemble"
    )
    parser.add_argument("--num_beams", type=int, metavar="N", help="1 is greedy (default: the model's own)")
    parser.add_argument("--max_length", type=int, metavar="N", help="the most tokens in a line (default: the model's)")
    add_language(parser)
    parser.add_argument(
        "--max_new_tokens", type=int, metavar="N", help="the most tokens in an output (default: by the source's length)"
    )
    parser.add_argument("--int8", action="store_true", help="decode with 8-bit integer products on the CPU: faster")
    group = parser.add_argument_group("text")
    group.add_argument("--glossary", type=Path, metavar="FILE", help="pairs of a source term and its target term")
    group.add_argument(
        "--translation_memory", type=Path, metavar="FILE", help="pairs of a source and its known translation"
    )
    for name, description in SWITCHES.items():
        group.add_argument(
            f"--{name}", type=parse_boolean, nargs="?", const=True, metavar="true|false", help=description
        )
    add_loading(parser)


def add_language(parser: ArgumentParser) -> None:
    parser.add_argument("--target_lang", metavar="CODE", help="the language that a multilingual model should write")


def parse_boolean(word: str) -> bool:
    return bool(["false", "true"].index(word.lower()))


def add_layout(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("reading a table")
    group.add_argument("--source_column", metavar="COLUMN", help="a name, or a number from 1")
    group.add_argument("--target_column", metavar="COLUMN", help="a name, or a number from 1")
    group.add_argument("--header", type=int, metavar="LINE", help="the header's line number, or 0 for none")
    group.add_argument("--dataset_config", metavar="NAME", help="which part of a Hub data set, such as de-en")


def add_head(parser: ArgumentParser, title: str) -> None:
    group = parser.add_argument_group(title)
    group.add_argument("--attention", choices=["encoder", "decoder", "cross"])
    group.add_argument("--layer", type=int, metavar="N", help="from 0")
    group.add_argument("--head", type=int, metavar="N", help="from 0")


def get_given_options(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}
