"""Selecting the backend that runs a batch of sentences to completion."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from threading import Lock
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from ..errors import PostNormError
from .batch import Backend, Sentence
from .cpu.backend import CpuBackend, search_on_cpu
from .cpu.engine import CpuEngine, build_engine
from .ensemble import EnsembleBackend, Member
from .forced_decoding import compute_token_log_probs
from .search import run_search
from .search_config import SearchConfig

if TYPE_CHECKING:
    from .runtime import ModelRuntime

logger = logging.getLogger(__name__)

ENGINE_LOCK = Lock()  # threads that start together build one engine


class EngineOptions(NamedTuple):
    int8: bool
    allows_screening: bool  # an ensemble needs every logit in full precision


class SearchBackend(Protocol):
    def __call__(self, config: SearchConfig, sentences: list[Sentence], /) -> None:
        """Set each sentence's finished hypotheses, best first. Several threads may call this at once."""


def select_backend(runtime: "ModelRuntime", config: SearchConfig) -> SearchBackend:
    """Called for each batch, since a torch model can change or move between batches.

    A backend that is expensive to build keeps itself in `runtime.backend_cache`, which is never pickled.
    """
    if config.unsupported_options:
        if runtime.int8 or runtime.is_ensemble:
            subject, names = "an ensemble" if runtime.is_ensemble else "int8", ", ".join(config.unsupported_options)
            raise PostNormError(f"{subject} does not support the generation setting(s) {names}")
        from .generate_backend import search_with_generate

        return partial(search_with_generate, runtime.model, runtime.tokenizer.target)
    if not runtime.is_ensemble and runtime.has_torch_model and runtime.model.device.type == "cuda":
        from .cuda.backend import CudaBackend, supports_graphs

        if supports_graphs(runtime.model):
            return runtime.backend_cache.setdefault("cuda", CudaBackend(runtime.model))
    backend = build_step_backend(runtime)
    return partial(search_on_cpu, backend.engine) if isinstance(backend, CpuBackend) else partial(run_search, backend)


def build_step_backend(runtime: "ModelRuntime", allows_int8: bool = True) -> Backend:
    if not runtime.is_ensemble:
        return build_model_backend(runtime, EngineOptions(runtime.int8 and allows_int8, allows_screening=True))
    members = [
        Member(build_model_backend(member, EngineOptions(member.int8 and allows_int8, allows_screening=False)), maps)
        for member, maps in zip(runtime.members, runtime.get_token_maps(), strict=True)
    ]
    return EnsembleBackend(members, runtime.config.vocab_size)


def build_model_backend(runtime: "ModelRuntime", options: EngineOptions) -> Backend:
    if engine := get_cpu_engine(runtime, options):
        return CpuBackend(engine)
    from .torch_steps import TorchBackend

    return TorchBackend(runtime.model)


def compute_log_probs(runtime: "ModelRuntime", sources: list[list[int]], targets: list[list[int]]) -> list[float]:
    backend = build_step_backend(runtime, allows_int8=False)
    if isinstance(backend, CpuBackend | EnsembleBackend):
        config = replace(runtime.build_search_config(1), suppress_tokens=np.empty(0, np.int64))
        return [float(row.sum()) for row in compute_token_log_probs(backend, config, sources, targets)]
    from . import scoring

    return scoring.compute_log_probs(runtime.model, sources, targets)


def get_cpu_engine(runtime: "ModelRuntime", options: EngineOptions) -> CpuEngine | None:
    """An engine with the model's current weights, or None if only torch can run the model."""
    if stored_weights := runtime.stored_weights:
        return get_cached_engine(runtime, options, b"checkpoint", lambda: stored_weights)
    from .live_weights import convert_to_numpy, get_standard_weights, hash_weights

    if (weights := get_standard_weights(runtime.model, allow_cast=options.int8)) is None:
        return get_cached_engine(runtime, options, b"nonstandard", lambda: None)
    return get_cached_engine(runtime, options, hash_weights(weights), lambda: convert_to_numpy(weights))


def get_cached_engine(
    runtime: "ModelRuntime",
    options: EngineOptions,
    version: bytes,
    get_weights: Callable[[], dict[str, np.ndarray] | None],
) -> CpuEngine | None:
    """Builds the engine again if `version`, which identifies the weights, has changed."""
    key = str(options)
    with ENGINE_LOCK:
        if key not in runtime.backend_cache or runtime.backend_cache[key][0] != version:
            runtime.backend_cache.pop(key, None)  # release the old weights first
            weights = get_weights()
            engine = None if weights is None else build_engine(runtime.config, weights, *options)
            if options.int8 and engine is None:
                logger.warning("The CPU engine cannot run this model (see docs/engine.md). Translating without int8.")
            runtime.backend_cache[key] = version, engine
        return runtime.backend_cache[key][1]
