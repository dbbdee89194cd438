"""Translate lines of text, or a catalog, table or subtitle file into the same format."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from postnorm.errors import PostNormError
from postnorm.inference.streams import PrefetchIterator
from postnorm.text.lines import read_lines

from . import options
from .output_file import open_output


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--input",
        type=Path,
        metavar="FILE",
        help="UTF-8 text, or a PO, XLIFF, TSV, CSV, JSON Lines, Parquet, xlsx, SRT or WebVTT file (default: stdin)",
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="appears when all is done (default: stdout)")
    parser.add_argument("--jsonl", action="store_true", help="a JSON object for each input line, with scores and flags")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--n_best", type=int, metavar="N", help="N lines of: input line number, score, translation")
    modes.add_argument("--score", type=Path, metavar="FILE", help="print the scores of these translations instead")
    parser.add_argument(
        "--target_prefix_file",
        type=Path,
        metavar="FILE",
        help="the start of each output: one line for each input line, or a file of source and prefix pairs",
    )
    group = parser.add_argument_group("tables")
    group.add_argument("--source_column", metavar="COLUMN", help="the column to translate: a name, or a number from 1")
    group.add_argument("--target_column", metavar="COLUMN", help="the column to add or fill (default: translation)")
    group.add_argument("--header", type=int, metavar="LINE", help="the header's line number, or 0 for none")
    group.add_argument("--dataset_config", metavar="NAME", help="a spreadsheet's sheet")
    options.add_decoding(parser)


def run(args: Namespace) -> None:
    from postnorm.inference.documents import TABLE_OPTIONS, find_document_format
    from postnorm.inference.translator import Translator

    for path in filter(None, (args.input, args.score)):
        if not path.exists() or path.is_dir():
            raise PostNormError(f"{path} is not a file")
    for name in args.model[1:]:
        if Path(name).is_file():
            raise PostNormError(f"{name} is a file, not a model. To translate it, use --input {name}")
    text_options = options.get_given_options(args, *options.TEXT, "target_prefix_file")
    if args.score and text_options:
        raise PostNormError(f"--{next(iter(text_options))} does not apply to --score, which translates nothing")
    translator = Translator.from_pretrained(args.model, **options.get_given_options(args, "int8", *options.LOADING))
    table_options = options.get_given_options(args, *TABLE_OPTIONS)
    is_file = args.input is not None and args.input.is_file()
    if is_file and (document_format := find_document_format(translator, args.input, args.source_column)):
        translate_document(args, translator, document_format, text_options | table_options)
    elif table_options:
        raise PostNormError(f"--{next(iter(table_options))} needs a table, given as a file with --input")
    else:
        translate_lines(args, translator, text_options)


def translate_document(args: Namespace, translator: Any, document_format: str, file_options: dict[str, Any]) -> None:
    from postnorm.documents.files import check_output_path

    if args.jsonl or args.score or args.n_best is not None:
        raise PostNormError(
            f"--jsonl, --n_best and --score are for lines of text, and {args.input} is {document_format}. "
            "To translate it line by line anyway, pipe it to stdin."
        )
    check_output_path(args.output, document_format)
    file_options |= options.get_given_options(args, "num_beams", *options.SEGMENTING)
    with open_output(args.output, [args.glossary, args.translation_memory]) as output:
        summary = translator.translate_file(args.input, output.buffer, progress=not output.isatty(), **file_options)
    print(summary, file=sys.stderr)


def translate_lines(args: Namespace, translator: Any, text_options: dict[str, Any]) -> None:
    from postnorm.inference.translator import track_progress

    resources = [args.score, args.glossary, args.translation_memory, args.target_prefix_file]
    with open_output(args.output, [args.input or Path("/dev/stdin"), *resources]) as output:
        segmenting, line_count = options.get_given_options(args, *options.SEGMENTING), None
        if args.score:
            segmenting["split_sentences"] = False
        sources: Iterable[str] = read_texts(args.input)
        if args.input and args.input.is_file():
            line_count = translator.check_lines(read_texts(args.input), protect_spans=args.protect_spans, **segmenting)
        else:
            sources = PrefetchIterator(sources)
        if args.score:
            del segmenting["split_sentences"]
            results: Iterable[Any] = translator.stream_scores(sources, read_texts(args.score), **segmenting)
        else:
            n_best = 1 if args.jsonl and args.n_best is None else args.n_best
            results = translator.stream(sources, args.num_beams, n_best=n_best, **segmenting, **text_options)
        is_interactive = output.isatty() or (args.input is None and sys.stdin.isatty())
        for line_number, result in enumerate(results if is_interactive else track_progress(results, line_count), 1):
            output.write(format_result(line_number, result, args.jsonl))
            if line_count is None:  # the process that writes the input may be waiting for this line
                output.flush()


def read_texts(path: Path | None) -> Iterator[str]:
    return (line.rstrip("\n") for line in read_lines(path))


def format_result(line_number: int, result: Any, jsonl: bool) -> str:
    if jsonl:
        fields = {"score": result} if isinstance(result, float) else describe_translations(result)
        return json.dumps({"line": line_number} | fields, ensure_ascii=False) + "\n"
    if isinstance(result, list):
        return "".join(f"{line_number}\t{item.score:.4f}\t{item.text}\n" for item in result)
    return f"{result:.4f}\n" if isinstance(result, float) else f"{result}\n"


def describe_translations(translations: list[Any]) -> dict[str, Any]:
    best = translations[0]
    return {
        "translation": best.text,
        "score": best.score,
        "flags": best.flags,
        "sentences": best.sentences,
        "n_best": [{"text": item.text, "score": item.score} for item in translations],
    }
