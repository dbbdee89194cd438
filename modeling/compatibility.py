"""All the differences between the releases of transformers and torch that the saved code supports.

Each is detected by its feature, and does nothing on the current releases.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers

MIN_VERSION, MAX_MAJOR_VERSION = (5, 4), 5


def check_transformers_version() -> None:
    """Releases before MIN_VERSION slice the decoder's input differently, and would generate wrong text silently."""
    major, minor = (int(part) for part in transformers.__version__.split(".")[:2])
    if (major, minor) < MIN_VERSION or major > MAX_MAJOR_VERSION:
        raise ImportError(
            f"postnorm models cannot run on transformers {transformers.__version__}. "
            f"Run: pip install 'transformers>={MIN_VERSION[0]}.{MIN_VERSION[1]},<{MAX_MAJOR_VERSION + 1}'"
        )


def get_cache_name() -> str:
    """The name of the cache in generate()'s arguments and in the output classes."""
    from transformers.modeling_outputs import Seq2SeqLMOutput

    return "cache" if "cache" in inspect.signature(Seq2SeqLMOutput).parameters else "past_key_values"


def accept_legacy_cache_name(forward: Callable[..., Any]) -> Callable[..., Any]:
    if get_cache_name() == "cache":
        return forward

    @functools.wraps(forward)
    def forward_with_renamed_cache(*args: Any, **kwargs: Any) -> Any:
        if "past_key_values" in kwargs:
            kwargs["cache"] = kwargs.pop("past_key_values")
        return forward(*args, **kwargs)

    return forward_with_renamed_cache


def call_with_supported_options(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Omit the keywords that this release of `function` does not have."""
    parameters = inspect.signature(function).parameters
    return function(*args, **{name: value for name, value in options.items() if name in parameters})


def get_cpu_capabilities() -> dict[str, Any]:
    return dict(torch.cpu.get_capabilities()) if hasattr(torch.cpu, "get_capabilities") else {}  # torch 2.11
