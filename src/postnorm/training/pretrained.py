"""The existing models that a run can use: the one it starts from, and a teacher."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from ..loading import hash_weights, load_model
from ..modeling import PostNormForConditionalGeneration
from ..tokenization import PostNormTokenizer, get_tag_languages


@dataclass(frozen=True)
class PretrainedModel:
    model: PostNormForConditionalGeneration  # on the CPU, in float32
    tokenizer: PostNormTokenizer

    @classmethod
    def load(cls, name: str | Path, revision: str | None, token: str | None) -> Self:
        return cls(*load_model(name, "cpu", "float32", revision, token))

    @property
    def languages(self) -> list[str]:
        return get_tag_languages(self.tokenizer)

    @cached_property
    def weights_hash(self) -> str:
        return hash_weights(self.model)
