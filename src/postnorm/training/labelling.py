"""Labelling token sequences with a model or an ensemble, in cached chunks, so that an interrupted run continues."""

import json
from collections.abc import Sequence
from functools import cache, partial
from itertools import batched
from pathlib import Path

from tqdm import tqdm

from ..data.blending import Example
from ..data.cache import get_or_build_entry
from ..inference.translator import Translator
from ..loading import resolve_device
from .distillation import CHUNK_SIZE
from .pretrained import PretrainedModel


def label_sources(
    teachers: Sequence[PretrainedModel], sources: Sequence[list[int]], device: str | None
) -> list[Example]:
    """Each source with the teachers' joint output. One whose output is empty or truncated is left out."""
    tokenizer, models = teachers[0].tokenizer, [teacher.model for teacher in teachers]
    key = "labels", [teacher.weights_hash for teacher in teachers], models[0].generation_config.to_dict()

    @cache
    def get_translator() -> Translator:
        return Translator([model.to(resolve_device(device)) for model in models], tokenizer)

    def write_labels(chunk: Sequence[list[int]], directory: Path) -> None:
        (directory / "labels.json").write_text(json.dumps(get_translator().search_ids(list(chunk), num_beams=1)))

    examples = []
    with tqdm(desc="Labelling", total=len(sources), unit=" sources", delay=2, smoothing=0, leave=False) as bar:
        for chunk in batched(sources, CHUNK_SIZE):  # noqa: B911 (Python 3.12 has no `strict`)
            directory = get_or_build_entry((key, chunk), partial(write_labels, chunk))
            for source, labels in zip(chunk, json.loads((directory / "labels.json").read_bytes()), strict=True):
                if len(labels) > 1 and labels[-1] == tokenizer.target.eos_token_id:
                    examples.append({"input_ids": source, "labels": labels})
            bar.update(len(chunk))
    for model in models:
        model.to("cpu")
    return examples
