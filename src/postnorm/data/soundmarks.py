"""The reference task: turn the spoken names of letters into the letters, learning from noisy targets."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import datasets
from datasets.fingerprint import Hasher

from ..hub import create_repository

NAMES = "ei bi: si: di: i: ef dʒi: eit∫ ai dʒei kei el em en əu pi: kju: ɑ: es ti: ju: vi: d∧blju: eks wai zi:"
SOUNDMARKS = dict(zip(ascii_lowercase, NAMES.split(), strict=True))


@dataclass
class SoundmarkConfig(datasets.BuilderConfig):
    num_examples: int = 1000  # the first 80% train and the rest test; as many as the test's are drawn to validate
    length: int | tuple[int, int] = 6  # tokens an example: fixed, or a minimum and a maximum
    probability: float = 0.9  # that a target letter is kept, and not drawn from all 26
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_examples < 2:
            raise ValueError(f"num_examples must be at least 2, not {self.num_examples}")
        if len(self.lengths) != 2 or not 1 <= self.lengths[0] <= self.lengths[1]:
            raise ValueError(f"length must be a positive integer or (minimum, maximum), not {self.length}")
        if not 0 <= self.probability <= 1:
            raise ValueError(f"probability must be from 0 to 1, not {self.probability}")

    @property
    def lengths(self) -> tuple[int, int]:
        return (self.length, self.length) if isinstance(self.length, int) else self.length

    @property
    def ceiling(self) -> float:
        """The character accuracy, in percent, that a perfect model can expect against the noisy targets."""
        return 100 * (self.probability + (1 - self.probability) / len(SOUNDMARKS))


class SoundmarkSplits(datasets.DatasetDict):
    def push_to_hub(self, repo_id: str, *args: Any, **options: Any) -> Any:
        """`datasets` ignores `private=True` for an existing public repository. This refuses instead."""
        if options.get("private"):
            create_repository(repo_id, private=True, token=options.get("token"), repo_type="dataset")
        return super().push_to_hub(repo_id, *args, **options)


class SoundmarkBuilder(datasets.GeneratorBasedBuilder):
    """Splits train, validation and test, with columns source, target and clean_target."""

    BUILDER_CONFIG_CLASS = SoundmarkConfig
    VERSION = datasets.Version("1.0.0")
    config: SoundmarkConfig

    def __init__(self, **kwargs: Any) -> None:
        # datasets keys its cache on the arguments passed. This adds the code, and with it the defaults.
        super().__init__(**({"dataset_name": "soundmarks", "hash": Hasher.hash(Path(__file__).read_bytes())} | kwargs))

    def load(self) -> datasets.DatasetDict:
        """`download_and_prepare()`, then `as_dataset()`."""
        self.download_and_prepare()
        return SoundmarkSplits(self.as_dataset())

    def _info(self) -> datasets.DatasetInfo:
        columns = dict.fromkeys(("source", "target", "clean_target"), datasets.Value("string"))
        return datasets.DatasetInfo(description=__doc__, features=datasets.Features(columns), license="apache-2.0")

    def _split_generators(self, dl_manager: datasets.DownloadManager) -> list[datasets.SplitGenerator]:
        total = self.config.num_examples
        train_count = total * 4 // 5
        parts = {
            "train": ("main", 0, train_count),
            "validation": ("validation", 0, total - train_count),
            "test": ("main", train_count, total),
        }
        return [
            datasets.SplitGenerator(split, {"stream": stream, "start": start, "stop": stop})
            for split, (stream, start, stop) in parts.items()
        ]

    def _generate_examples(self, stream: str, start: int, stop: int) -> Iterator[tuple[int, dict[str, str]]]:
        rng = random.Random(f"{stream} {self.config.seed}")
        for index in range(stop):
            letters = rng.choices(ascii_lowercase, k=rng.randint(*self.config.lengths))
            noisy = [one if rng.random() < self.config.probability else rng.choice(ascii_lowercase) for one in letters]
            if index >= start:
                source = " ".join(SOUNDMARKS[letter] for letter in letters)
                yield index, {"source": source, "target": " ".join(noisy), "clean_target": " ".join(letters)}
