"""Every form that pairs come in, read as one stream. Nothing here imports torch, transformers or datasets."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, zip_longest
from os import PathLike
from pathlib import Path
from typing import Any

from ..errors import PostNormError
from ..text.compression import get_extension
from ..text.fields import parse_source_line
from ..text.languages import is_same_language
from ..text.lines import normalize_text, read_line_batches
from .columns import Languages, ReadOptions, build_columns, find_columns, is_reversed
from .formats import detect_format, read_table
from .formats.python_objects import read_python_object
from .header import get_language_label, is_header_row
from .hub_datasets import find_split_name, is_hub_name, load_hub_dataset
from .pair_stream import EMPTY_SIDE, NumberedPair, Pair, PairStream, convert_to_text, extract_pairs, format_skipped

# One or more paths, a Hub data set's name, a Dataset, an IterableDataset, a DataFrame, or a list of (source, target).
Data = Any

VERSE_RANGE = "<range>"  # in Bible corpora: this verse's text is part of the line above


@dataclass(frozen=True)
class PairList:
    """Normalized pairs in memory."""

    name: str
    pairs: list[Pair]
    row_numbers: list[int]  # each pair's line or row in the user's file
    languages: Languages
    notes: list[str]
    skipped: dict[str, int]  # by reason
    is_positional: bool  # nothing but their order says which side is the source

    def format_summary(self) -> str:
        return "; ".join([f"{len(self.pairs):,} pairs", *self.notes, *format_skipped(self.skipped)])


def load_pairs(
    data: Data, options: ReadOptions | None = None, split: str = "test", token: str | None = None
) -> PairList:
    """Read all of `data`, without the cache. Only pairs with an empty side are left out."""
    options = options or ReadOptions()
    stream = read_pairs(resolve_data(data, split, options, token), options, split)
    pairs, row_numbers = [], []
    for number, source, target in stream.numbered_pairs:
        if all(pair := (normalize_text(source), normalize_text(target))):
            pairs.append(pair)
            row_numbers.append(number)
        else:
            stream.skipped[EMPTY_SIDE] += 1
    if not pairs:
        raise build_no_pairs_error(stream)
    skipped = dict(+stream.skipped)
    return PairList(stream.name, pairs, row_numbers, stream.languages, stream.notes, skipped, stream.is_positional)


def build_no_pairs_error(stream: PairStream) -> PostNormError:
    return PostNormError(f"no pairs in {stream.name}: {', '.join(format_skipped(stream.skipped)) or 'it has no rows'}")


def are_paths(data: Data) -> bool:
    return isinstance(data, list | tuple) and bool(data) and all(isinstance(one, str | PathLike) for one in data)


def resolve_data(data: Data, split: str, options: ReadOptions, token: str | None = None) -> Data:
    """A list of paths that exist, or the Python object that holds `split`, downloaded if need be."""
    if isinstance(data, Mapping) and data and all(hasattr(value, "with_format") for value in data.values()):
        return data[find_split_name(split, list(map(str, data)), "the data set")]
    names = [data] if isinstance(data, str | PathLike) else data
    if not are_paths(names):
        return data
    if len(names) == 1 and isinstance(names[0], str) and is_hub_name(names[0]):
        return load_hub_dataset(names[0], split, options.dataset_config, token)
    paths = [Path(name).expanduser() for name in names]
    for path in paths:
        if not path.is_file():
            raise PostNormError(f"{path} is not a regular file" if path.exists() else f"{path}: no such file")
    return paths


def read_pairs(data: Data, options: ReadOptions, split: str) -> PairStream:
    """`data` is what resolve_data returned."""
    if options.denoising:
        return _read_plain_text(data, options)
    if not are_paths(data):
        stream = extract_pairs(read_python_object(data), options)
    elif len(data) == 1:
        stream = _read_file(data[0], options)
    elif all(detect_format(path) != "text" for path in data):
        stream = _read_parts(data, options)
    else:
        stream = _read_aligned_files(data, options, split)
    if options.source_fields and not stream.source_fields:
        stream.source_fields, stream.is_positional = list(options.source_fields), False
        stream.numbered_pairs = _parse_source_lines(stream.numbered_pairs, stream)
    if options.filter_pairs:
        stream.numbered_pairs = _merge_verse_ranges(stream.numbered_pairs, stream.notes)
    return stream


def _read_file(path: Path, options: ReadOptions) -> PairStream:
    is_header = partial(is_header_row, requested_names=options.get_requested_names())
    file_format = detect_format(path)
    if file_format == "lexicon" and not options.clean_lexicons:
        file_format = "tsv"
    return extract_pairs(read_table(path, file_format, is_header, options.dataset_config), options)


def _read_parts(paths: list[Path], options: ReadOptions) -> PairStream:
    """Several files of pairs, one after the other, in the direction of the first."""
    first = _read_file(paths[0], options)
    source_lang, target_lang = first.languages
    options = replace(options, source_lang=source_lang, target_lang=target_lang)
    notes, skipped = [f"{len(paths)} files of pairs, one after the other"], Counter[str]()

    def iterate_pairs() -> Iterator[NumberedPair]:
        for part in chain([first], (_read_file(path, options) for path in paths[1:])):
            for expected, found in zip(first.languages, part.languages, strict=True):
                if expected and found and not is_same_language(expected, found):
                    raise PostNormError(
                        f"{part.name} has the language {found!r} where {first.name} has {expected!r}. "
                        "Give each corpus its own --train."
                    )
            yield from part.numbered_pairs
            notes.extend(note for note in part.notes if note not in notes)
            skipped.update(part.skipped)

    name = ", ".join(map(str, paths))
    return replace(first, name=name, numbered_pairs=iterate_pairs(), notes=notes, skipped=skipped)


def _read_aligned_files(paths: list[Path], options: ReadOptions, split: str) -> PairStream:
    if len(paths) > 2:
        raise PostNormError(
            f"give files of pairs, or one source file and one target file, not {len(paths)} files of plain text"
        )
    for path in paths:
        # Tabs in one of the files alone are whitespace, or separate the fields of a source.
        if get_extension(path) == ".tsv" or detect_format(path) not in ("text", "tsv", "lexicon"):
            raise PostNormError(f"two files are read as aligned lines of plain text, but {path} is a table of pairs")
    languages, notes = (_get_file_language(paths[0]), _get_file_language(paths[1])), ["aligned files"]
    if split != "train" and is_reversed(languages, options):
        paths, languages = paths[::-1], languages[::-1]
        notes.append(f"{paths[0].name} is the source, by its extension")
    name = " and ".join(map(str, paths))
    return PairStream(name, _zip_lines(*paths), languages, notes, is_positional=not any(languages))


def _get_file_language(path: Path) -> str | None:
    extension = get_extension(path)
    if extension == ".txt":  # train.en.txt
        extension = Path(path.name.lower().partition(".txt")[0]).suffix
    return get_language_label(extension[1:])


def _zip_lines(source_path: Path, target_path: Path) -> Iterator[NumberedPair]:
    sides = [chain.from_iterable(read_line_batches(path)) for path in (source_path, target_path)]
    pair_count, extra_counts, is_uneven = 0, [0, 0], False
    for source, target in zip_longest(*sides):
        if source is not None and target is not None:
            pair_count += 1
            yield pair_count, source, target
        else:
            extra_counts[source is None] += 1
            is_uneven |= bool((source or target or "").strip())  # blank lines after the other file's end shift nothing
    if is_uneven:
        raise PostNormError(
            f"aligned files must have as many lines: {source_path} has {pair_count + extra_counts[0]}, "
            f"{target_path} has {pair_count + extra_counts[1]}"
        )


def _parse_source_lines(numbered_pairs: Iterable[NumberedPair], stream: PairStream) -> Iterator[NumberedPair]:
    for number, source, target in numbered_pairs:
        try:
            joined_source = parse_source_line(source, stream.source_fields)
        except PostNormError as error:
            raise PostNormError(f"{stream.name}, row {number}: {error}") from None
        yield number, joined_source, target


def _merge_verse_ranges(numbered_pairs: Iterable[NumberedPair], notes: list[str]) -> Iterator[NumberedPair]:
    """Join a pair with `<range>` on one side to the pair above it."""
    previous, continuations, merged_count = None, list[NumberedPair](), 0

    def join_range(first: NumberedPair) -> NumberedPair:
        _, sources, targets = zip(first, *continuations, strict=True)
        continuations.clear()
        if not first[1].strip() or not first[2].strip():
            return first
        source, target = (" ".join(text for text in side if text != VERSE_RANGE) for side in (sources, targets))
        return first[0], source, target

    for pair in numbered_pairs:
        if previous and (pair[1] == VERSE_RANGE or pair[2] == VERSE_RANGE):
            continuations.append(pair)
            merged_count += 1
            continue
        if previous:
            yield join_range(previous) if continuations else previous
        previous = pair
    if previous:
        yield join_range(previous) if continuations else previous
    if merged_count:
        notes.append(f"{merged_count:,} {VERSE_RANGE} line(s) merged with the line above")


def _read_plain_text(data: Data, options: ReadOptions) -> PairStream:
    """Each line as its own target."""
    lines: Iterable[str]
    if are_paths(data) and get_extension(data[0]) != ".tsv" and detect_format(data[0]) in ("text", "tsv", "lexicon"):
        name, language = str(data[0]), _get_file_language(data[0])
        lines = chain.from_iterable(read_line_batches(data[0]))
    elif not are_paths(data) and (table := read_python_object(data)).column_names:
        name, language = table.name, None
        columns = build_columns(table.column_names, [], len(table.column_names), is_bilingual=False)
        index = find_columns(options.source_column or "text", columns, name)[0].index
        lines = (line for _, cells in table.rows for line in convert_to_text(cells[index], name).split("\n"))
    else:
        raise PostNormError("denoising takes files of plain text, or a data set with a `text` column, and no pairs")
    numbered_pairs = ((number, line, line) for number, line in enumerate(lines, 1) if line.strip())
    return PairStream(name, numbered_pairs, (language, language))
