"""The names and shapes of a model's weights, derived from its config without torch."""

from typing import Any

SOURCE_EMBEDDINGS = "model.encoder.embed_tokens.weight"
TARGET_EMBEDDINGS = "model.decoder.embed_tokens.weight"
OUTPUT_WEIGHT = "lm_head.weight"


def get_weight_shapes(config: Any) -> dict[str, tuple[int, ...]]:
    """The state_dict of PostNormForConditionalGeneration, as shapes."""
    d_model, key_size, value_size = config.d_model, config.num_heads * config.d_k, config.num_heads * config.d_v
    attention = {
        ".q_proj": (key_size, d_model),
        ".k_proj": (key_size, d_model),
        ".v_proj": (value_size, d_model),
        ".out_proj": (d_model, value_size),
        "_norm": (d_model,),
    }
    feed_forward = {".fc1": (config.d_ff, d_model), ".fc2": (d_model, config.d_ff), "_norm": (d_model,)}
    encoder_layer = {"self_attention": attention, "feed_forward": feed_forward}
    stacks = {
        "encoder": (config.encoder_layers, encoder_layer),
        "decoder": (config.decoder_layers, encoder_layer | {"cross_attention": attention}),
    }
    shapes: dict[str, tuple[int, ...]] = {
        SOURCE_EMBEDDINGS: (config.source_vocab_size or config.vocab_size, d_model),
        TARGET_EMBEDDINGS: (config.vocab_size, d_model),
        OUTPUT_WEIGHT: (config.vocab_size, d_model),
    }
    if config.output_bias:
        shapes["lm_head.bias"] = (config.vocab_size,)
    for stack, (layer_count, sublayers) in stacks.items():
        for layer in range(layer_count):
            for sublayer, modules in sublayers.items():
                for module, shape in modules.items():
                    prefix = f"model.{stack}.layers.{layer}.{sublayer}{module}"
                    shapes[f"{prefix}.weight"], shapes[f"{prefix}.bias"] = shape, shape[:1]
    return shapes


def get_tied_weight_names(config: Any) -> list[str]:
    """The weights that are one tensor. A checkpoint stores it under one of these names."""
    if not config.tie_word_embeddings:
        return []
    return [TARGET_EMBEDDINGS, OUTPUT_WEIGHT] + ([] if config.source_vocab_size else [SOURCE_EMBEDDINGS])
