"""Mapping weights to and from Marian's, which have other names and another order of features.

Marian's positions hold all the sines and then all the cosines, where postnorm's alternate. Nothing else in the network
depends on the order of its features, so reordering whatever reads or writes them gives the same function.
"""

import torch
from torch import Tensor

Weights = dict[str, Tensor]

MARIAN_NAME_PARTS = {  # postnorm's: Marian's
    ".self_attention.": ".self_attn.",
    ".self_attention_norm.": ".self_attn_layer_norm.",
    ".cross_attention.": ".encoder_attn.",
    ".cross_attention_norm.": ".encoder_attn_layer_norm.",
    ".feed_forward.": ".",
    ".feed_forward_norm.": ".final_layer_norm.",
    "lm_head.bias": "final_logits_bias",
}
SHARED_CONFIG_FIELDS = (
    *("d_model", "encoder_layers", "decoder_layers", "activation_function", "scale_embedding"),
    *("dropout", "attention_dropout", "activation_dropout"),
    *("pad_token_id", "eos_token_id", "decoder_start_token_id"),
)
LAYER_NORM_EPS = 1e-5  # Marian has no setting for it
SOURCE_SUBDIRECTORY, TARGET_SUBDIRECTORY = "source", "target"  # an export's exact tokenizer.json for each side


def get_marian_feature_order(d_model: int) -> Tensor:
    """For each of Marian's features, the index of postnorm's."""
    return torch.cat([torch.arange(0, d_model, 2), torch.arange(1, d_model, 2)])


def get_marian_name(name: str) -> str:
    for part, marian_part in MARIAN_NAME_PARTS.items():
        name = name.replace(part, marian_part)
    return name


def reorder_features(name: str, weight: Tensor, order: Tensor) -> Tensor:
    """A weight, named as in postnorm, with the model's features in the given order."""
    module, kind = name.split(".")[-2:]
    if module in ("out_proj", "fc2") or module.endswith("_norm"):  # these write the features
        return weight[order]
    return weight[:, order] if kind == "weight" else weight


def convert_weights_from_marian(marian_weights: Weights, names: list[str], d_model: int) -> Weights:
    order = get_marian_feature_order(d_model).argsort()
    marian_weights = marian_weights | {"final_logits_bias": marian_weights["final_logits_bias"][0]}
    return {name: reorder_features(name, marian_weights[get_marian_name(name)], order) for name in names}


def convert_weights_to_marian(weights: Weights, d_model: int) -> Weights:
    order = get_marian_feature_order(d_model)
    marian_weights = {get_marian_name(name): reorder_features(name, weight, order) for name, weight in weights.items()}
    bias = marian_weights.get("final_logits_bias", torch.zeros(len(weights["lm_head.weight"])))
    return marian_weights | {"final_logits_bias": bias[None]}
