"""Train a model on a file of pairs.

Settings that you leave out are chosen from the data, and the same command resumes an interrupted run. Options override
a recipe. Every other field of Seq2SeqTrainingArguments is an option too, such as --save_steps 500 or --report_to.
"""

import re
import sys
import time
from argparse import SUPPRESS, ArgumentParser, Namespace
from dataclasses import Field
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from postnorm.errors import PostNormError
from postnorm.training.config.schema import GROUPS, SCHEMA, Settings, iter_group

METAVARS = {int: "N", float: "X", str: "NAME", bool: "true|false"}
CALL_ARGUMENTS = ("recipe", "init_from", "teacher", "unlabelled_data", "device", "revision", "token")


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s --train FILE [FILE ...] --output_dir DIRECTORY [options]"
    files: dict[str, Any] = {"nargs": "+", "action": "append", "metavar": "FILE"}
    parser.add_argument(
        "--train",
        required=True,
        help="a file of pairs, two aligned text files, or a Hub data set's name. Repeat it for several corpora; "
        "de=FILE names a corpus's target language",
        **files,
    )
    parser.add_argument("--valid", help="the same (default: held out of --train)", **files)
    parser.add_argument("--output_dir", metavar="DIRECTORY", help="new, empty, or that of an interrupted run")
    parser.add_argument("--recipe", metavar="NAME|FILE", help="paper, tutorial, multi30k, cmudict, or a YAML file")
    parser.add_argument("--init_from", metavar="MODEL", help="a finished model to continue or fine-tune")
    parser.add_argument("--teacher", metavar="MODEL", help="learn this model's translations of the sources")
    parser.add_argument("--replay_data", help="earlier pairs, which --init_from's model should not forget", **files)
    parser.add_argument("--unlabelled_data", metavar="FILE", help="sources, one on each line, for --ensemble_size")
    parser.add_argument("--device", help="cpu or cuda (default: a GPU, if there is one)")
    parser.add_argument("--revision", help="the branch, tag or commit of --init_from on the Hub")
    parser.add_argument("--token", help="a Hub token (default: the one you are logged in with)")
    for title in GROUPS:
        group = parser.add_argument_group(title)
        for setting in iter_group(title):
            group.add_argument(f"--{setting.name}", **build_flag_options(setting))


def build_flag_options(setting: Field[Any]) -> dict[str, Any]:
    """The value stays a string: the library converts it, as it does for keywords and recipes."""
    types = [setting.type] if get_origin(setting.type) is Literal else get_args(setting.type) or [setting.type]
    metavar = "|".join(get_args(types[0])) if get_origin(types[0]) is Literal else METAVARS[types[0]]  # type: ignore[index]
    help_text, shown_default = setting.metadata["help"], setting.metadata["shown"]
    options = {"metavar": metavar, "help": f"{help_text} (default: {shown_default})" if shown_default else help_text}
    return options | {"default": SUPPRESS} | ({"nargs": "?", "const": True} if bool in types else {})


def run(args: Namespace) -> None:
    from postnorm.scripts.allocator import pause_garbage_collection, tune_cpu_memory

    settings = parse_settings(args.settings)
    settings["start_time"] = time.monotonic()  # --max_minutes includes the imports
    settings |= {name: value for name, value in vars(args).items() if name in SCHEMA or name in CALL_ARGUMENTS}
    tune_cpu_memory()
    with pause_garbage_collection():
        from postnorm.data.mixture import CorpusSpecs
        from postnorm.training.run import train

    pairs, valid, replay_data = (
        corpora and CorpusSpecs([*map(split_language, corpora)])
        for corpora in (args.train, args.valid, args.replay_data)
    )
    train(pairs, args.output_dir, valid, replay_data=replay_data, **settings)


def split_language(files: list[str]) -> tuple[str | None, list[str]]:
    """Separate `de=` from the first of a corpus's files."""
    match = re.fullmatch(r"([\w-]+)=(.+)", files[0])
    return (match[1], [match[2], *files[1:]]) if match and not Path(files[0]).exists() else (None, files)


def parse_settings(words: list[str]) -> Settings:
    """Options that argparse does not know: `--name value`, `--name=value`, `--name` for true, `--no_name` for false."""
    values_by_name: dict[str, list[str]] = {}
    current_values = None
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            current_values = values_by_name[name.replace("-", "_")] = [value] if equals else []
        elif current_values is None:
            raise PostNormError(f"{word!r} belongs to no option")
        else:
            current_values.append(word)
    settings: Settings = {}
    for name, values in values_by_name.items():
        if values:
            settings[name] = values[0] if len(values) == 1 else values
        else:
            settings[name.removeprefix("no_")] = not name.startswith("no_")
    return settings


if __name__ == "__main__":  # under torchrun or accelerate launch
    from postnorm.scripts import run_and_exit

    run_and_exit(["train", *sys.argv[1:]])
