"""Reading what a user supplies beside the input: a glossary, a translation memory and target prefixes."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..errors import PostNormError
from ..text.lines import normalize_text, read_lines

PAIR_SUFFIXES = {".tsv", ".csv", ".json", ".jsonl", ".parquet", ".tmx", ".xlf", ".xliff", ".po", ".xlsx"}


def load_resource_pairs(name: str, data: Any, config: Any, target_lang: str | None) -> list[tuple[str, str]]:
    """`data` is a dictionary, or anything that training can read. `name` is the option that it was given for."""
    from ..data.columns import ReadOptions
    from ..data.readers import load_pairs

    if isinstance(data, str | Path) and not Path(data).exists():
        raise PostNormError(f"{name}: {data} does not exist")
    if isinstance(data, Mapping):
        data = list(data.items())
    if isinstance(data, list) and not data:
        return []
    try:
        return load_pairs(data, ReadOptions().apply_model_config(vars(config), target_lang), split="train").pairs
    except PostNormError as error:
        raise PostNormError(f"{name}: {error}") from error


class PrefixReader:
    """The target prefix of each input text: by position from a list or a text file, or by source from pairs."""

    def __init__(
        self, prefixes: str | Iterable[str] | None, path: str | Path | None, config: Any, target_lang: str | None
    ) -> None:
        if prefixes is not None and path is not None:
            raise PostNormError("give target_prefix or target_prefix_file, not both")
        self.name = "target_prefix" if path is None else str(path)
        self.constant = prefixes if isinstance(prefixes, str) else ""
        self.by_source: dict[str, str] = {}
        self.by_position: Iterator[str] | None = None
        self.count = 0
        if path is not None and PAIR_SUFFIXES.intersection(suffix.lower() for suffix in Path(path).suffixes[-2:]):
            self.by_source = dict(reversed(load_resource_pairs("target_prefix_file", path, config, target_lang)))
        elif path is not None:
            if not Path(path).exists() or Path(path).is_dir():
                raise PostNormError(f"target_prefix_file: {path} is not a file")
            self.by_position = read_lines(Path(path))
        elif prefixes is not None and not isinstance(prefixes, str):
            self.by_position = iter(prefixes)

    def read_prefix(self, text: str) -> str:
        if self.by_source:
            return self.by_source.get(normalize_text(text), "")
        if self.by_position is None:
            return self.constant and normalize_text(self.constant)
        if (prefix := next(self.by_position, None)) is None:
            raise PostNormError(
                f"{self.name} has {self.count:,} prefix(es), and the input has more lines. "
                "Give an empty prefix for a line that has none."
            )
        self.count += 1
        return normalize_text(prefix)

    def check_exhausted(self) -> None:
        if extra_count := sum(1 for _ in self.by_position or ()):
            raise PostNormError(
                f"{self.name} has {self.count + extra_count:,} prefixes, and the input has {self.count:,} line(s)"
            )
