"""PEFT adapters. They are merged into a copy of the weights, so that every backend and exporter sees a plain model."""

import copy
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .errors import PostNormError, require_modules
from .hub import find_file, wrap_hub_errors

ADAPTER_CONFIG_FILE = "adapter_config.json"


def find_adapter_base(name: str | Path, revision: str | None = None, token: str | None = None) -> str | None:
    """Return the base model's directory or Hub id if `name` holds an adapter, and otherwise None."""
    if (path := find_file(name, ADAPTER_CONFIG_FILE, revision, token)) is None:
        return None
    try:
        base_name = json.loads(path.read_bytes())["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError) as error:
        raise PostNormError(f"{path} is not a valid adapter config: {error!r}") from error
    if not base_name:
        raise PostNormError(f"{path} names no base model. Set base_model_name_or_path to its directory or Hub id.")
    # PEFT stores the path as it was typed, so a relative one is also tried from the adapter's parent directory.
    sibling = Path(name).expanduser().absolute().parent / base_name
    return str(sibling) if Path(name).is_dir() and not Path(base_name).exists() and sibling.is_dir() else base_name


def load_adapter(
    name: str | Path,
    load_base: Callable[[str], tuple[Any, Any]],
    *,
    revision: str | None = None,
    token: str | None = None,
) -> tuple[Any, Any]:
    """Return the merged model, and the adapter's own tokenizer or else that of the base model."""
    require_modules("peft", purpose=f"the adapter {name}")
    from peft import PeftModel
    from safetensors import SafetensorError

    name, base_name = str(Path(name).expanduser()), find_adapter_base(name, revision, token)
    if base_name is None or find_adapter_base(base_name, None, token) is not None:
        raise PostNormError(f"{name} must be an adapter whose base_model_name_or_path is a complete model")
    if not any(find_file(name, f"adapter_model.{suffix}", revision, token) for suffix in ("safetensors", "bin")):
        raise PostNormError(f"{name} has no adapter_model.safetensors")
    model, tokenizer = load_base(base_name)
    if find_file(name, "tokenizer.json", revision, token):
        tokenizer = type(tokenizer).from_pretrained(name, revision=revision, token=token)
        if len(tokenizer) > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        if len(tokenizer.target) > model.config.vocab_size:
            model.resize_decoder_token_embeddings(len(tokenizer.target), mean_resizing=False)
    try:
        with wrap_hub_errors(name):
            adapted = PeftModel.from_pretrained(model, name, revision=revision, token=token, torch_device="cpu")
    except (RuntimeError, SafetensorError) as error:
        reason = " ".join(str(error).split())[:300]
        raise PostNormError(f"the adapter {name} is corrupt, or does not match {base_name}: {reason}") from error
    return merge_adapters(adapted), tokenizer


def merge_adapters(model: Any) -> Any:
    """Return a plain copy of `model` with its active adapters merged, or `model` itself if it has no adapters."""
    if "peft" not in sys.modules or not getattr(model, "peft_config", None):
        return model
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    for adapter_config in model.peft_config.values():
        if adapter_config.is_prompt_learning:
            raise PostNormError(f"a {adapter_config.peft_type.value} adapter has no weights to merge. Use LoRA.")
    merged = copy.deepcopy(model.get_base_model() if isinstance(model, PeftModel) else model)
    untie_parameters(merged)
    for name, module in reversed(list(merged.named_modules())):
        if isinstance(module, BaseTunerLayer):
            if not module.disable_adapters and not module.merged:
                module.merge()
            merged.set_submodule(name, module.get_base_layer())
        elif isinstance(module, AuxiliaryTrainingWrapper):
            unwrapped = module.original_module
            if not module.disable_adapters:
                unwrapped = module.unload_and_optionally_merge_module(True, False, None)
            merged.set_submodule(name, unwrapped)
    for attribute in ("peft_config", "_hf_peft_config_loaded"):
        vars(merged).pop(attribute, None)
    retie_equal_parameters(merged)
    return merged.requires_grad_().eval()


def load_saved_tokenizer(model: Any, token: str | None = None) -> Any:
    """Load the tokenizer that was saved with a loaded model or, for a PEFT model, with its base model."""
    from .tokenization import PostNormTokenizer

    if not (name := getattr(model, "name_or_path", None)):
        raise PostNormError(
            f"this {type(model).__name__} was not loaded from a directory or the Hub, so its tokenizer is unknown. "
            "Pass Translator(model, tokenizer) instead."
        )
    return PostNormTokenizer.from_pretrained(name, token=token)


def untie_parameters(model: Any) -> None:
    """An adapter on the output layer must not change the embeddings that share its weight, nor the reverse."""
    seen_ids = set()
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if id(parameter) in seen_ids:
                setattr(module, name, copy.deepcopy(parameter))
            seen_ids.add(id(parameter))


def retie_equal_parameters(model: Any) -> None:
    tied_names = model.all_tied_weights_keys.items()
    if all(model.get_parameter(first).equal(model.get_parameter(second)) for first, second in tied_names):
        model.tie_weights()
    else:
        model.config.tie_word_embeddings = False
        model.all_tied_weights_keys = {}
