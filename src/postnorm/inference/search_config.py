"""The parameters of a search, resolved from a model's generation config and the caller's keywords."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import isfinite
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from ..errors import PostNormError

MAX_NUM_BEAMS = 256
DEFAULT_MAX_LENGTH = 1025  # what a new model's generation config holds: the start token and 1,024 more

# The generation settings that our search implements. Any other setting that is enabled sends the input to generate().
SUPPORTED_OPTIONS = {
    "decoder_start_token_id",
    "early_stopping",
    "eos_token_id",
    "forced_eos_token_id",
    "length_penalty",
    "max_length",
    "max_new_tokens",
    "num_beams",
    "renormalize_logits",
    "suppress_tokens",
}
# These change how generate() runs or what it returns, but not the best hypothesis.
IGNORED_OPTIONS = {
    "bos_token_id",
    "cache_implementation",
    "num_return_sequences",
    "output_attentions",
    "output_hidden_states",
    "output_logits",
    "output_scores",
    "pad_token_id",
    "return_dict_in_generate",
    "transformers_version",
    "use_cache",
}
SAMPLING_OPTIONS = {"epsilon_cutoff", "eta_cutoff", "min_p", "temperature", "top_h", "top_k", "top_p", "typical_p"}
DISABLED_VALUES = {
    "do_sample": False,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "remove_invalid_values": False,
    "repetition_penalty": 1,
}


@dataclass(frozen=True)
class SearchConfig:
    num_beams: int
    num_candidates: int  # next tokens per beam: enough to fill every beam even if one of them is <eos>
    length_penalty: float
    early_stopping: bool | str
    decoder_start_token_id: int
    eos_token_id: int
    forced_eos_token_id: int | None  # the last token of an output that reaches its limit
    suppress_tokens: np.ndarray
    renormalize_logits: bool  # whether the softmax excludes suppress_tokens
    needs_log_probs: bool  # False for greedy search without scores, where logits suffice
    max_new_tokens: int | None  # None: no limit other than output_length_ratio's
    output_length_ratio: float | None
    unsupported_options: dict[str, Any]  # the enabled settings that only generate() implements

    @classmethod
    def from_settings(
        cls,
        settings: Mapping[str, Any],
        vocab_size: int,
        output_length_ratio: float | None = None,
        n_best: int | None = None,
    ) -> Self:
        """Validate `settings`, a generation config as a dictionary. With `n_best`, hypotheses get scores."""
        settings = {name: value for name, value in settings.items() if value is not None and name[0] != "_"}
        check_settings(settings | ({} if n_best is None else {"n_best": n_best}), vocab_size)
        num_beams = int(settings.get("num_beams", 1))
        if n_best and n_best > num_beams:
            raise PostNormError(f"n_best is {n_best}, which is more than the {num_beams} beam(s) can find")

        max_length = settings.get("max_length", DEFAULT_MAX_LENGTH)
        if "max_new_tokens" in settings:
            max_new_tokens, output_length_ratio = settings["max_new_tokens"], None
        elif output_length_ratio is not None and max_length >= DEFAULT_MAX_LENGTH:
            max_new_tokens = None
        else:
            max_new_tokens = max_length - 1
        suppress_tokens = [token for token in settings.get("suppress_tokens", ()) if 0 <= token < vocab_size]
        return cls(
            num_beams=num_beams,
            num_candidates=1 if num_beams == 1 else min(num_beams + 1, vocab_size),
            length_penalty=float(settings.get("length_penalty", 1)),
            early_stopping=settings.get("early_stopping", False),
            decoder_start_token_id=settings["decoder_start_token_id"],
            eos_token_id=get_token_ids(settings["eos_token_id"])[0],
            forced_eos_token_id=next(iter(get_token_ids(settings.get("forced_eos_token_id", []))), None),
            suppress_tokens=np.array(suppress_tokens, np.int64),
            renormalize_logits=bool(settings.get("renormalize_logits")),
            needs_log_probs=num_beams > 1 or n_best is not None,
            max_new_tokens=max_new_tokens,
            output_length_ratio=output_length_ratio,
            unsupported_options=find_unsupported_options(settings),
        )

    def get_output_limit(self, source_length: int) -> int:
        """The most tokens in an output, <eos> included."""
        ratio_limit = self.output_length_ratio is not None and int(self.output_length_ratio * source_length) + 19
        return min(limit for limit in (ratio_limit, self.max_new_tokens) if limit)


def get_token_ids(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def find_unsupported_options(settings: dict[str, Any]) -> dict[str, Any]:
    handled = SUPPORTED_OPTIONS | IGNORED_OPTIONS | (set() if settings.get("do_sample") else SAMPLING_OPTIONS)
    handled -= {name for name in ("eos_token_id", "forced_eos_token_id") if len(get_token_ids(settings.get(name))) > 1}
    return {
        name: value for name, value in settings.items() if name not in handled and value != DISABLED_VALUES.get(name)
    }


def is_integer(value: Any, minimum: float, maximum: float = float("inf")) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and minimum <= int(value) <= maximum


def check_settings(settings: dict[str, Any], vocab_size: int) -> None:
    """Raise for the first supported setting that has an invalid value. The kernels index with these values."""

    def are_token_ids(value: Any) -> bool:
        return value != [] and all(is_integer(token, 0, vocab_size - 1) for token in get_token_ids(value))

    beam_count = f"an integer from 1 to {MAX_NUM_BEAMS}", lambda value: is_integer(value, 1, MAX_NUM_BEAMS)
    token_id = f"a token id below vocab_size ({vocab_size})"
    requirements = {
        "n_best": beam_count,
        "num_beams": beam_count,
        "max_new_tokens": ("an integer of at least 1", lambda value: is_integer(value, 1)),
        "max_length": ("an integer of at least 2", lambda value: is_integer(value, 2)),
        "length_penalty": ("a finite number", lambda value: isinstance(value, Real) and isfinite(value)),
        "early_stopping": ("True, False or 'never'", lambda value: isinstance(value, bool) or value == "never"),
        "decoder_start_token_id": (token_id, lambda value: is_integer(value, 0, vocab_size - 1)),
        "eos_token_id": (token_id, are_token_ids),
        "forced_eos_token_id": (token_id, are_token_ids),
        "suppress_tokens": (
            "a list of token ids that leaves at least one token",
            lambda value: (
                isinstance(value, list | tuple)
                and all(is_integer(token, 0) for token in value)
                and len({token for token in value if token < vocab_size}) < vocab_size
            ),
        ),
    }
    for name, (expected, is_valid) in requirements.items():
        is_required = name in ("decoder_start_token_id", "eos_token_id")
        if (name in settings or is_required) and not is_valid(settings.get(name)):
            raise PostNormError(f"{name} must be {expected}, not {settings.get(name)!r}")
