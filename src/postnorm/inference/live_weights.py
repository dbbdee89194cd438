"""Reading the weights of a torch model that its owner may go on changing."""

from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn
from transformers.activations import ACT2FN

from .weight_shapes import get_weight_shapes

TORCH_MODULE_TYPES = {nn.Embedding, nn.LayerNorm, nn.Linear, nn.ModuleList}


def is_standard_module(module: nn.Module, package: str, activation_type: type) -> bool:
    """Whether `module` computes what modeling/ defines. transformers' own hooks only record outputs."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    module_type = type(module)
    return (
        (
            module_type in TORCH_MODULE_TYPES
            or module_type is activation_type
            or module_type.__module__.startswith(package)
        )
        and "forward" not in vars(module)
        and all(getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)
    )


def get_standard_weights(model: Any, allow_cast: bool) -> dict[str, torch.Tensor] | None:
    """The state_dict, or None if a model built from it and the config could compute something else than `model`.

    That is so for hooks, replaced modules, quantized or offloaded weights and, unless `allow_cast`, other dtypes.
    """
    package, activation_type = (
        type(model.model).__module__.rpartition(".")[0],
        type(ACT2FN[model.config.activation_function]),
    )
    weights: dict[str, torch.Tensor] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        if prefix and not is_standard_module(module, package, activation_type):
            return None
        weights |= {f"{prefix}.{name}": weight for name, weight in module._parameters.items() if weight is not None}
    is_plain = all(
        type(weight) is nn.Parameter and weight.is_cpu and (allow_cast or weight.dtype == torch.float32)
        for weight in weights.values()
    )
    shapes = {name: weight.shape for name, weight in weights.items()}
    return weights if is_plain and shapes == get_weight_shapes(model.config) else None


def hash_weights(weights: dict[str, torch.Tensor]) -> bytes:
    """Hashes the contents, since writes through `.data`, NumPy or shared memory leave no other trace. The
    addresses are included because an engine keeps views of some weights.
    """
    digests: dict[int, bytes] = {}
    for weight in weights.values():
        if id(weight) not in digests:
            contents = weight.detach().contiguous().view(torch.uint8).numpy()
            digests[id(weight)] = xxhash.xxh3_64_digest(contents) + weight.data_ptr().to_bytes(8)
    return b"".join(digests[id(weight)] for weight in weights.values())


def convert_to_numpy(weights: dict[str, torch.Tensor]) -> dict[str, np.ndarray]:
    return {name: weight.detach().float().numpy() for name, weight in weights.items()}
