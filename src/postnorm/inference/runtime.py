"""A model as Translator uses it: configs, codecs and a search over token ids. Imports torch only when it is needed."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from threading import RLock
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..adapters import merge_adapters
from ..errors import PostNormError, wrap_value_errors
from ..migrations import migrate_model_config
from .backends import build_step_backend, compute_log_probs, select_backend
from .batch import Backend, Sentence
from .checkpoint import (
    Checkpoint,
    check_vocabulary_size,
    is_adapter_directory,
    read_checkpoint,
    resolve_model_directory,
)
from .codec import Codec
from .devices import is_cpu_device
from .search_config import SearchConfig
from .vocabulary_maps import IDENTITY_MAPS, TokenMaps, build_token_maps

if TYPE_CHECKING:
    from ..modeling import PostNormForConditionalGeneration
    from ..tokenization import PostNormTokenizer

MIN_SCORE = -1e20  # a search scores lower, or NaN, only if no token had a finite logit
LOAD_LOCK = RLock()  # transformers' loading is not thread-safe. Module-level, so that a runtime can be pickled.


class ModelRuntime:
    """Backed by a Checkpoint until `model` or `tokenizer` is accessed. From then on, that object is authoritative,
    and changes to it take effect in the next call.

    An ensemble is its first model's runtime, with `other_members`. They take part only in searching and scoring.
    """

    def __init__(
        self,
        model: "PostNormForConditionalGeneration | None" = None,
        tokenizer: "PostNormTokenizer | None" = None,
        int8: bool = False,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        """Takes `model` and `tokenizer`, or `checkpoint`."""
        self._model, self._tokenizer, self._checkpoint, self.int8 = model, tokenizer, checkpoint, int8
        self._codecs: tuple[Any, Codec, Codec] | None = None
        self.backend_cache: dict[str, Any] = {}
        self.other_members: list[ModelRuntime] = []
        if model is not None:
            self._model = merge_adapters(model).eval()
            if int8 and model.device.type != "cpu":
                raise PostNormError(f"int8 runs on a CPU, not on {model.device}")

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        *,
        int8: bool = False,
        device: Any = None,
        dtype: Any = None,
        revision: str | None = None,
        token: str | None = None,
    ) -> Self:
        """`token` is used for the download and is not kept."""
        directory = resolve_model_directory(name, revision, token)
        if is_cpu_device(device or ("cpu" if int8 else None)):
            device, dtype = "cpu", dtype or "float32"
        if is_adapter_directory(directory):
            from ..loading import load_model

            return cls(*load_model(name, device, dtype, revision, token), int8)
        checkpoint = read_checkpoint(directory, name)
        if device == "cpu" and str(dtype).removeprefix("torch.") == "float32":
            return cls(int8=int8, checkpoint=checkpoint)
        from ..loading import build_model

        return cls(build_model(checkpoint, device, dtype), None, int8, replace(checkpoint, weights={}))

    @staticmethod
    def combine_members(runtimes: Sequence["ModelRuntime"]) -> "ModelRuntime":
        """An ensemble of all their models. One runtime is returned as it is, and none is modified."""
        if not runtimes:
            raise PostNormError("the list of models is empty")
        if len(runtimes) == 1:
            return runtimes[0]
        ensemble = copy(runtimes[0])
        ensemble.other_members = [member for runtime in runtimes for member in runtime.members][1:]
        ensemble.get_token_maps()
        return ensemble

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"backend_cache": {}, "_codecs": None}

    @property
    def members(self) -> list["ModelRuntime"]:
        return [self, *self.other_members]

    @property
    def is_ensemble(self) -> bool:
        return bool(self.other_members)

    @property
    def checkpoint(self) -> Checkpoint:
        assert self._checkpoint is not None
        return self._checkpoint

    @property
    def directory(self) -> Path | None:
        """The directory or Hub snapshot that the model was read from."""
        return None if self._checkpoint is None else self._checkpoint.directory

    @property
    def stored_weights(self) -> dict[str, np.ndarray]:
        """The checkpoint's weights. Empty once there is a torch model."""
        return {} if self._checkpoint is None else self._checkpoint.weights

    @property
    def has_torch_model(self) -> bool:
        return self._model is not None

    @property
    def model(self) -> "PostNormForConditionalGeneration":
        with LOAD_LOCK:
            if self._model is None:
                from ..loading import build_model

                self._model = build_model(self.checkpoint, "cpu", "float32")
                self._checkpoint = replace(self.checkpoint, weights={})
            return self._model

    @property
    def tokenizer(self) -> "PostNormTokenizer":
        with LOAD_LOCK:
            if self._tokenizer is None:
                from ..loading import build_tokenizer

                self._tokenizer = build_tokenizer(self.checkpoint)
            return self._tokenizer

    @property
    def config(self) -> Any:
        """A PostNormConfig, or a namespace of config.json's fields. Read a newer field with getattr and a default."""
        return self.checkpoint.config if self._model is None else self._model.config

    @property
    def generation_settings(self) -> dict[str, Any]:
        return self.checkpoint.generation_settings if self._model is None else dict(vars(self._model.generation_config))

    @property
    def split_sentences(self) -> bool:
        return migrate_model_config(vars(self.config), self.source_codec.is_subwords)["split_sentences"]

    @property
    def max_length(self) -> int:
        """The default limit on the tokens in a segment."""
        if self._tokenizer is None:
            return self.checkpoint.tokenizer_settings["model_max_length"]
        return self._tokenizer.model_max_length

    @property
    def source_codec(self) -> Codec:
        return self._get_codecs()[0]

    @property
    def target_codec(self) -> Codec:
        return self._get_codecs()[1]

    def build_search_config(
        self, num_beams: int | None = None, n_best: int | None = None, **generation_options: Any
    ) -> SearchConfig:
        """The model's generation config, overridden by the arguments that are not None."""
        if generation_options.get("num_return_sequences") is not None:
            raise PostNormError("num_return_sequences is not an option of translate: use n_best")
        settings = self.generation_settings | {
            name: value for name, value in generation_options.items() if value is not None
        }
        if num_beams is None and isinstance(n_best, int):
            num_beams = max(settings.get("num_beams") or 1, n_best)
        if num_beams is not None:
            settings["num_beams"] = num_beams
        return SearchConfig.from_settings(settings, self.config.vocab_size, self.config.output_length_ratio, n_best)

    def search(self, config: SearchConfig, sentences: list[Sentence]) -> None:
        """Set each sentence's finished hypotheses."""
        if sentences:
            select_backend(self, config)(config, sentences)
        if not all(sentence.finished and sentence.finished[0].score > MIN_SCORE for sentence in sentences):
            raise PostNormError(
                "the model computes NaN or infinite logits, so its weights are damaged or have diverged"
            )

    def compute_log_probs(self, sources: list[list[int]], targets: list[list[int]]) -> list[float]:
        """The total log-probability of each target. Never uses int8."""
        return compute_log_probs(self, sources, targets)

    def build_step_backend(self) -> Backend:
        """For a search that the host drives step by step. Valid until the model changes: build one for each batch."""
        return build_step_backend(self)

    def get_token_maps(self) -> list[TokenMaps]:
        """One for each member. Raises PostNormError if the members do not match."""
        codecs = [member._get_codecs() for member in self.members]
        cached_codecs, maps = self.backend_cache.get("token_maps", (None, None))
        if cached_codecs != codecs:
            others = enumerate(self.other_members, 2)
            maps = [IDENTITY_MAPS, *(build_token_maps(self, member, number) for number, member in others)]
            self.backend_cache["token_maps"] = codecs, maps
        return maps

    def _get_codecs(self) -> tuple[Codec, Codec]:
        if self._tokenizer is None:
            return self.checkpoint.source_codec, self.checkpoint.target_codec
        sides = [self._tokenizer] if self._tokenizer.is_joint else [self._tokenizer, self._tokenizer.target]
        version = [len(side.backend_tokenizer.get_added_tokens_decoder()) for side in sides]  # add_tokens changes it
        if self._codecs is None or self._codecs[0] != version:
            codecs = [Codec(side.backend_tokenizer.to_str(), side.unk_token) for side in sides]
            with wrap_value_errors():
                check_vocabulary_size(codecs[0], self.config.source_vocab_size or self.config.vocab_size)
                check_vocabulary_size(codecs[-1], self.config.vocab_size)
            self._codecs = version, codecs[0], codecs[-1]
        return self._codecs[1:]
