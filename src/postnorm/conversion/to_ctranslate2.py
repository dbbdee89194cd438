"""Export to CTranslate2, through its TransformerSpec. Its Marian loader assumes other special token ids."""

from pathlib import Path

import ctranslate2
import torch
from ctranslate2.specs import Activation, LayerSpec, TransformerSpec
from torch import Tensor, nn

from ..errors import PostNormError
from ..modeling import PostNormForConditionalGeneration
from ..modeling.layers import DecoderLayer, EncoderLayer, compute_sinusoids
from ..tokenization import PostNormTokenizer
from .export_support import get_position_count, get_suppressed_ids, require_default_head_size, save_tokenizers
from .verification import build_probe_batch, compare_scores, compute_logits

ACTIVATIONS = {
    "relu": Activation.RELU,
    "swish": Activation.SWISH,
    "silu": Activation.SWISH,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELUTanh,
    "gelu_pytorch_tanh": Activation.GELUTanh,
}
SUPPRESSED_BIAS = -1e4  # the format has no list of suppressed tokens. This value is finite in float16.


@torch.no_grad()
def write_model(model: PostNormForConditionalGeneration, tokenizer: PostNormTokenizer, directory: Path) -> None:
    config = model.config
    require_default_head_size(config, "CTranslate2")
    if config.activation_function not in ACTIVATIONS:
        raise PostNormError(
            f"CTranslate2 cannot represent this model: its activation is {config.activation_function}, "
            f"not one of {', '.join(ACTIVATIONS)}. Export it to onnx."
        )
    depths, activation = (config.encoder_layers, config.decoder_layers), ACTIVATIONS[config.activation_function]
    spec = TransformerSpec.from_config(depths, config.num_heads, pre_norm=False, activation=activation)

    encoder, decoder = model.model.encoder, model.model.decoder
    table = compute_sinusoids(torch.arange(get_position_count(model, tokenizer)), config.d_model).float().contiguous()
    for stack_spec, stack in ((spec.encoder, encoder), (spec.decoder, decoder)):
        stack_spec.scale_embeddings = config.d_model**0.5 if config.scale_embedding else 1.0
        stack_spec.position_encodings.encodings = table
        for layer_spec, layer in zip(stack_spec.layer, stack.layers, strict=True):
            assert isinstance(layer, EncoderLayer | DecoderLayer)
            set_layer(layer_spec, layer)
    spec.encoder.embeddings[0].weight = encoder.embed_tokens.weight
    spec.decoder.embeddings.weight = decoder.embed_tokens.weight
    spec.decoder.projection.weight = model.lm_head.weight
    bias = model.lm_head.bias if config.output_bias else torch.zeros(config.vocab_size)
    spec.decoder.projection.bias = suppress_tokens(bias, model)

    source, target = list_vocabularies(model, tokenizer)
    spec.register_source_vocabulary(source)
    spec.register_target_vocabulary(target)
    spec.config.layer_norm_epsilon = config.layer_norm_eps
    spec.config.unk_token = tokenizer.unk_token or tokenizer.pad_token
    spec.config.eos_token = target[config.eos_token_id]
    spec.config.bos_token = spec.config.decoder_start_token = target[config.decoder_start_token_id]
    spec.validate()
    spec.optimize()
    spec.save(str(directory))
    save_tokenizers(tokenizer, directory)


def set_layer(spec: LayerSpec, layer: EncoderLayer | DecoderLayer) -> None:
    def set_linear(spec: LayerSpec, *parts: nn.Linear) -> None:
        spec.weight, spec.bias = torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts])

    def set_norm(spec: LayerSpec, module: nn.LayerNorm) -> None:
        spec.layer_norm.gamma, spec.layer_norm.beta = module.weight, module.bias

    self_attention = layer.self_attention
    set_linear(spec.self_attention.linear[0], self_attention.q_proj, self_attention.k_proj, self_attention.v_proj)
    set_linear(spec.self_attention.linear[1], self_attention.out_proj)
    set_norm(spec.self_attention, layer.self_attention_norm)
    if isinstance(layer, DecoderLayer):
        cross_attention = layer.cross_attention
        set_linear(spec.attention.linear[0], cross_attention.q_proj)
        set_linear(spec.attention.linear[1], cross_attention.k_proj, cross_attention.v_proj)
        set_linear(spec.attention.linear[2], cross_attention.out_proj)
        set_norm(spec.attention, layer.cross_attention_norm)
    set_linear(spec.ffn.linear_0, layer.feed_forward.fc1)
    set_linear(spec.ffn.linear_1, layer.feed_forward.fc2)
    set_norm(spec.ffn, layer.feed_forward_norm)


def suppress_tokens(scores: Tensor, model: PostNormForConditionalGeneration) -> Tensor:
    return scores.index_fill(-1, torch.tensor(get_suppressed_ids(model), dtype=torch.long), SUPPRESSED_BIAS)


def list_vocabularies(model: PostNormForConditionalGeneration, tokenizer: PostNormTokenizer) -> list[list[str]]:
    """A token for each embedding of the source and of the target. A model may have more than its tokenizer uses."""
    sides = ((tokenizer, model.model.encoder), (tokenizer.target, model.model.decoder))
    return [
        [side.backend_tokenizer.id_to_token(index) or f"<unused {index}>" for index in range(size)]
        for side, size in ((side, stack.embed_tokens.num_embeddings) for side, stack in sides)
    ]


def verify_export(model: PostNormForConditionalGeneration, tokenizer: PostNormTokenizer, directory: Path) -> float:
    """CTranslate2 gives no logits, so compare the log-probability of each token of some targets."""
    translator = ctranslate2.Translator(str(directory), compute_type="float32", intra_threads=1)
    source_tokens, target_tokens = list_vocabularies(model, tokenizer)
    batch = build_probe_batch(model.config)
    decoder_input_ids = batch["decoder_input_ids"]
    labels = nn.functional.pad(decoder_input_ids[:, 1:], (0, 1), value=model.config.eos_token_id)
    rows = zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True)
    results = translator.score_batch(
        [[source_tokens[index] for index in ids[is_token]] for ids, is_token in rows],
        [[target_tokens[index] for index in ids[1:]] for ids in decoder_input_ids],
    )
    actual = torch.tensor([result.log_probs for result in results])
    expected = (
        suppress_tokens(compute_logits(model, batch), model).log_softmax(-1).gather(-1, labels[..., None])[..., 0]
    )
    allowed = expected > SUPPRESSED_BIAS / 2
    return compare_scores(actual[allowed], expected[allowed])
