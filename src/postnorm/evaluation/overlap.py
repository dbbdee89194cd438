"""Finding the test sources that a model was trained on.

Training stores hashes of its sources in the user's cache, under a key derived from the weights. They are not stored
with the model, because anyone who has them can check whether a given text was in the training data.
"""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import reduce
from pathlib import Path

import numpy as np

from ..files import write_atomically
from ..text.tags import TAG

WEIGHTS_SAMPLE_BYTES = 2**20


def hash_sources(sources: Iterable[str]) -> np.ndarray:
    """Return a 64-bit hash of each normalised source, ignoring letter case and a leading language tag."""
    texts = (source[tag.end() :].lstrip() if (tag := TAG.match(source)) else source for source in sources)
    digests = (hashlib.blake2b(text.casefold().encode(), digest_size=8).digest() for text in texts)
    return np.fromiter(digests, "S8").view(np.uint64)


def get_record_path(model_directory: Path) -> Path | None:
    """The key follows the weights, so it still applies after the model is copied, renamed or pulled from the Hub."""
    from huggingface_hub.constants import HF_HOME

    if not (weights_paths := sorted(model_directory.glob("model*.safetensors"))):
        return None
    digest = hashlib.sha256()
    with weights_paths[0].open("rb") as file:
        digest.update(file.read(WEIGHTS_SAMPLE_BYTES))
        file.seek(-min(WEIGHTS_SAMPLE_BYTES, file.tell()), os.SEEK_END)
        digest.update(file.read())
    return Path(HF_HOME, "postnorm", "training-sources", f"{digest.hexdigest()[:32]}.npy")


def record_training_sources(model_directory: Path, sources: Iterable[str]) -> None:
    with suppress(OSError):  # a read-only cache must not fail a finished run
        if path := get_record_path(model_directory):
            path.parent.parent.mkdir(parents=True, exist_ok=True)
            path.parent.mkdir(mode=0o700, exist_ok=True)
            with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                np.save(file, np.unique(hash_sources(sources)))


def load_training_hashes(model_directory: Path | None) -> np.ndarray | None:
    """Return the sorted hashes of the model's training sources, if it was trained with this cache."""
    with suppress(OSError, ValueError, EOFError):
        if model_directory and (path := get_record_path(model_directory)):
            return np.load(path, mmap_mode="r")
    return None


def load_ensemble_hashes(model_directories: Iterable[Path | None]) -> np.ndarray | None:
    """Return the sorted union of the training hashes that are recorded for any of the models."""
    recorded = [hashes for hashes in map(load_training_hashes, model_directories) if hashes is not None]
    return reduce(np.union1d, recorded) if recorded else None


def find_training_sources(sources: Iterable[str], training_hashes: np.ndarray) -> list[bool]:
    """For each source, whether its hash is among the sorted `training_hashes`."""
    hashes = hash_sources(sources)
    indices = np.searchsorted(training_hashes, hashes).clip(max=len(training_hashes) - 1)
    return (training_hashes[indices] == hashes).tolist()
