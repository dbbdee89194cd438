"""Reading a saved model without torch, and validating its files against each other before anything runs."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from safetensors import safe_open

from ..adapters import ADAPTER_CONFIG_FILE
from ..errors import PostNormError
from ..hub import CARD_FILE, LICENSE_FILES, MODEL_FILE_PATTERNS, wrap_hub_errors
from ..migrations import migrate_model_config
from .codec import Codec
from .search_config import check_settings, is_integer
from .weight_shapes import get_tied_weight_names, get_weight_shapes

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
TARGET_TOKENIZER_FILE = "target_tokenizer.json"
# The card and the licence are downloaded too, so that push_to_hub needs no stored token to read them.
DOWNLOAD_PATTERNS = [*MODEL_FILE_PATTERNS, CARD_FILE, *LICENSE_FILES, ADAPTER_CONFIG_FILE]
OPTIONAL_FIELDS = ["source_vocab_size", "source_lang", "target_lang", "output_length_ratio"]
OPTIONAL_FIELDS += ["source_fields", "data_columns", "text_policy"]
STORED_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F64": "<f8"}
MAX_LAYERS = 4096


@dataclass
class Checkpoint:
    """The contents of a model directory. Later changes to the directory do not affect it."""

    name: str  # the path or Hub id that the user gave
    directory: Path
    stored_config: dict[str, Any]
    config: SimpleNamespace  # stored_config, migrated, with the attribute access of PostNormConfig
    generation_settings: dict[str, Any]
    tokenizer_settings: dict[str, Any]
    source_codec: Codec
    target_codec: Codec  # source_codec itself if the vocabulary is joint
    weights: dict[str, np.ndarray]  # a complete state_dict: tied weights are one array under several names


def read_checkpoint(directory: Path, name: str | Path) -> Checkpoint:
    """Never runs the code that is saved with the model. `name` is the path or Hub id that `directory` came from."""
    if not (directory / "config.json").exists():
        raise PostNormError(f"{name} holds no finished model: it has no config.json")
    stored_config = read_json(directory / "config.json")
    model_type = stored_config.get("model_type")
    if model_type != "postnorm":
        raise_for_model_type(name, model_type)

    tokenizer_settings = read_json(directory / "tokenizer_config.json")
    source_codec = target_codec = read_codec(directory / "tokenizer.json", tokenizer_settings)
    if tokenizer_settings.get("separate_vocabularies") or (directory / TARGET_TOKENIZER_FILE).exists():
        target_codec = read_codec(directory / TARGET_TOKENIZER_FILE, tokenizer_settings)

    config_fields = dict.fromkeys(OPTIONAL_FIELDS) | migrate_model_config(stored_config, source_codec.is_subwords)
    with wrap_file_errors(directory / "config.json"):
        check_config(config_fields)
    config = SimpleNamespace(**config_fields)
    weights = read_weights(directory, config)

    generation_settings = read_json(directory / "generation_config.json")
    with wrap_file_errors(directory / "generation_config.json"):
        check_settings(
            {key: value for key, value in generation_settings.items() if value is not None}, config.vocab_size
        )
    with wrap_file_errors(directory / "tokenizer_config.json"):
        check_positive_integer("model_max_length", tokenizer_settings.setdefault("model_max_length", 1024))
    with wrap_file_errors(directory / "tokenizer.json"):
        check_vocabulary_size(source_codec, config.source_vocab_size or config.vocab_size)
    with wrap_file_errors(directory / ("tokenizer.json" if target_codec is source_codec else TARGET_TOKENIZER_FILE)):
        if target_codec is not source_codec or config.source_vocab_size:
            check_vocabulary_size(target_codec, config.vocab_size)
        check_eos_token(target_codec, tokenizer_settings, config.eos_token_id, generation_settings["eos_token_id"])
    codecs = source_codec, target_codec
    return Checkpoint(
        str(name), directory, stored_config, config, generation_settings, tokenizer_settings, *codecs, weights
    )


def resolve_model_directory(name: str | Path, revision: str | None, token: str | None) -> Path:
    """The directory `name`, or else the cached snapshot of the Hub repository `name`."""
    if (directory := Path(name).expanduser()).exists():
        return directory
    from huggingface_hub import snapshot_download

    with wrap_hub_errors(f"{name} is neither a model directory nor a model on the Hub"):
        return Path(snapshot_download(str(name), revision=revision, token=token, allow_patterns=DOWNLOAD_PATTERNS))


def is_adapter_directory(directory: Path) -> bool:
    return (directory / ADAPTER_CONFIG_FILE).exists() and not (directory / "config.json").exists()


def raise_for_model_type(name: str | Path, model_type: Any) -> None:
    if model_type == "marian":
        raise PostNormError(f"{name} is not a postnorm model but a Marian one. Run `postnorm convert` on it first.")
    raise PostNormError(f"{name} is not a postnorm model: its model_type is {model_type!r}")


@contextmanager
def wrap_file_errors(path: Path) -> Iterator[None]:
    """Report any failure to read or validate `path` as one message that names the file."""
    try:
        yield
    except FileNotFoundError as error:
        raise PostNormError(f"{path} is missing") from error
    except (OSError, MemoryError):
        raise
    except Exception as error:  # tokenizers raises plain Exception
        raise PostNormError(f"{path} is damaged, or belongs to another model: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    with wrap_file_errors(path):
        contents = json.loads(path.read_bytes())
        if not isinstance(contents, dict):
            raise ValueError(f"expected a JSON object, not {type(contents).__name__}")
        return contents


def get_special_token(tokenizer_settings: dict[str, Any], name: str) -> str:
    token = tokenizer_settings.get(f"{name}_token") or f"<{name}>"
    return token["content"] if isinstance(token, dict) else token


def read_codec(path: Path, tokenizer_settings: dict[str, Any]) -> Codec:
    with wrap_file_errors(path):
        return Codec(path.read_text(encoding="utf-8-sig"), get_special_token(tokenizer_settings, "unk"))


def read_weights(directory: Path, config: SimpleNamespace) -> dict[str, np.ndarray]:
    path, file_names = directory / WEIGHTS_FILE, {WEIGHTS_FILE}
    if not path.exists() and (directory / INDEX_FILE).exists():
        path = directory / INDEX_FILE
        index = read_json(path)
        with wrap_file_errors(path):
            file_names = {Path(file_name).name for file_name in index["weight_map"].values()}
    weights: dict[str, np.ndarray] = {}
    for file_name in sorted(file_names):
        with wrap_file_errors(directory / file_name):
            weights |= read_safetensors(directory / file_name)
    with wrap_file_errors(path):
        tied_names = get_tied_weight_names(config)
        if tied := [weights[name] for name in tied_names if name in weights]:
            weights = dict.fromkeys(tied_names, tied[0]) | weights
        check_weight_shapes(weights, get_weight_shapes(config))
    return weights


def read_safetensors(path: Path) -> dict[str, np.ndarray]:
    """The library validates the file, whose tensors are then views of one buffer. Its own NumPy loader is slower,
    and cannot read bfloat16, which is widened here to float32.
    """
    with safe_open(path, "numpy") as file:
        slices = {name: file.get_slice(name) for name in file.offset_keys()}
        headers = {name: (tensor.get_dtype(), tensor.get_shape()) for name, tensor in slices.items()}
    with path.open("rb") as stream:
        buffer = np.fromfile(stream, np.uint8, offset=int.from_bytes(stream.read(8), "little"))
    weights, offset = {}, 0
    for name, (dtype, shape) in headers.items():
        if dtype not in STORED_DTYPES:
            raise ValueError(f"{name} has dtype {dtype}, not one of {', '.join(STORED_DTYPES)}")
        values = np.ndarray(shape, STORED_DTYPES[dtype], buffer, offset)
        offset += values.nbytes
        weights[name] = (values.astype(np.uint32) << 16).view(np.float32) if dtype == "BF16" else values
        if not np.isfinite(weights[name]).all():
            raise ValueError(f"{name} contains NaN or infinity")
    return weights


def check_weight_shapes(weights: dict[str, np.ndarray], expected_shapes: dict[str, tuple[int, ...]]) -> None:
    for name, shape in expected_shapes.items():
        if name not in weights:
            raise ValueError(f"the weight {name} is missing")
        if weights[name].shape != shape:
            raise ValueError(f"{name} has shape {weights[name].shape}, but config.json implies {shape}")
    if unexpected := weights.keys() - expected_shapes.keys():
        raise ValueError(f"config.json describes no weight named {min(unexpected)}")


def check_positive_integer(name: str, value: Any, maximum: float = float("inf")) -> None:
    if not is_integer(value, 1):
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    if value > maximum:
        raise ValueError(f"{name} must be at most {maximum}, not {value}")


def check_config(config: dict[str, Any]) -> None:
    """The fields that inference reads. PostNormConfig.check covers them too, but importing it imports torch."""
    for name in ("vocab_size", "d_model", "d_ff", "num_heads", "d_k", "d_v"):
        check_positive_integer(name, config.get(name))
    for name in ("encoder_layers", "decoder_layers"):
        check_positive_integer(name, config.get(name), MAX_LAYERS)
    if config["source_vocab_size"] is not None:
        check_positive_integer("source_vocab_size", config["source_vocab_size"])
    field_types = dict.fromkeys(["scale_embedding", "tie_word_embeddings", "output_bias", "split_sentences"], bool)
    for name, field_type in (field_types | {"activation_function": str, "eos_token_id": int}).items():
        if not isinstance(config.get(name), field_type):
            raise ValueError(f"{name} must be of type {field_type.__name__}, not {config.get(name)!r}")
    for name in ("source_lang", "target_lang"):
        if not isinstance(config[name], str | None):
            raise ValueError(f"{name} must be a string or null, not {config[name]!r}")
    for name in ["layer_norm_eps"] + ["output_length_ratio"] * (config["output_length_ratio"] is not None):
        if not (isinstance(config.get(name), int | float) and 0 < config[name] < float("inf")):
            raise ValueError(f"{name} must be a positive number, not {config.get(name)!r}")


def check_vocabulary_size(codec: Codec, embedding_count: int) -> None:
    token_count = 1 + max([*codec.backend.get_vocab().values(), *codec.backend.encode("").ids])
    if token_count > embedding_count:
        raise ValueError(f"the tokenizer has {token_count} tokens, but the model has {embedding_count} embeddings")


def check_eos_token(codec: Codec, tokenizer_settings: dict[str, Any], config_id: int, generation_ids: Any) -> None:
    eos_token = get_special_token(tokenizer_settings, "eos")
    token_id = codec.backend.token_to_id(eos_token)
    if token_id != config_id or token_id not in np.atleast_1d(generation_ids):
        raise ValueError(
            f"{eos_token} has id {token_id}, but eos_token_id is {config_id} in config.json and {generation_ids} in "
            "generation_config.json"
        )
