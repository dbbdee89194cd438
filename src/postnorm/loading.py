"""Building the torch model and the tokenizer of a validated checkpoint."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path

import torch
from transformers import GenerationConfig
from transformers.utils import logging

from .adapters import load_adapter
from .errors import PostNormError
from .inference.checkpoint import (
    Checkpoint,
    is_adapter_directory,
    read_checkpoint,
    resolve_model_directory,
    wrap_file_errors,
)
from .modeling import PostNormConfig, PostNormForConditionalGeneration
from .tokenization import PostNormTokenizer

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@contextmanager
def delay_progress_bars() -> Iterator[None]:
    """transformers draws a bar for each load and save. Show one only if it takes a while."""
    previous = logging.set_tqdm_hook(lambda factory, args, options: factory(*args, **(options | {"delay": 2})))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)


def load_model(
    name: str | Path,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    token: str | None = None,
) -> tuple[PostNormForConditionalGeneration, PostNormTokenizer]:
    """Never runs code that came with the checkpoint. The device defaults to a GPU, where there is one."""
    directory = resolve_model_directory(name, revision, token)
    if is_adapter_directory(directory):
        load_base = partial(load_model, device="cpu", dtype="float32", token=token)
        model, tokenizer = load_adapter(name, load_base, revision=revision, token=token)
        return model.to(resolve_device(device), resolve_dtype(dtype)), tokenizer
    checkpoint = read_checkpoint(directory, name)
    return build_model(checkpoint, device, dtype), build_tokenizer(checkpoint)


@delay_progress_bars()
def build_model(
    checkpoint: Checkpoint, device: str | torch.device | None, dtype: str | torch.dtype | None
) -> PostNormForConditionalGeneration:
    """`dtype` defaults to the checkpoint's. On a CPU, the parameters may share memory with `checkpoint.weights`."""
    device, dtype = resolve_device(device), resolve_dtype(dtype)
    with wrap_file_errors(checkpoint.directory / "config.json"):
        config = PostNormConfig.from_dict(deepcopy(checkpoint.stored_config))
    with wrap_file_errors(checkpoint.directory / "generation_config.json"):
        generation_config = GenerationConfig.from_dict(deepcopy(checkpoint.generation_settings))
    tensors = {id(weight): torch.from_numpy(weight) for weight in checkpoint.weights.values()}
    state_dict = {name: tensors[id(weight)] for name, weight in checkpoint.weights.items()}
    with torch.inference_mode(False):  # the model may be built on demand inside the caller's inference_mode
        model = PostNormForConditionalGeneration.from_pretrained(
            None, config=config, state_dict=state_dict, generation_config=generation_config, dtype=dtype or "auto"
        )
    model.name_or_path = model.config.name_or_path = checkpoint.name
    return model.to(device)


def build_tokenizer(checkpoint: Checkpoint) -> PostNormTokenizer:
    source, target = checkpoint.source_codec, checkpoint.target_codec
    settings = deepcopy(checkpoint.tokenizer_settings)
    for name in ("added_tokens_decoder", "tokenizer_class"):  # tokenizer.json holds the added tokens
        settings.pop(name, None)
    with wrap_file_errors(checkpoint.directory / "tokenizer_config.json"):
        return PostNormTokenizer(
            tokenizer_object=deepcopy(source.backend),
            target_tokenizer_object=None if target is source else deepcopy(target.backend),
            **PostNormTokenizer.convert_added_tokens(settings | {"name_or_path": checkpoint.name}),
        )


def resolve_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    if isinstance(dtype, str) and dtype not in DTYPES:
        raise PostNormError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    return DTYPES[dtype] if isinstance(dtype, str) else dtype


def resolve_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError) as error:
        raise PostNormError(f"device {str(device)!r} cannot be used here: {str(error).splitlines()[0]}") from error


def hash_weights(model: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().numpy().tobytes())
    return digest.hexdigest()
