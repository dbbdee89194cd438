"""The encoder and the decoder: the left and right halves of the paper's figure 1."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPastAndCrossAttentions
from transformers.utils.output_capturing import OutputRecorder, capture_outputs

from .cache import get_layer_caches
from .compatibility import call_with_supported_options, get_cache_name
from .configuration_postnorm import PostNormConfig
from .cpu import Dropout, cast_to_autocast_dtype
from .layers import DecoderLayer, EncoderLayer, PositionalEncoding, ScaledDotProductAttention
from .masks import resolve_segment_ids
from .metadata import AttentionPlanner, get_default_position_ids
from .pretrained import PostNormPreTrainedModel

CACHE_NAME = get_cache_name()


class PostNormStack(PostNormPreTrainedModel):
    """What the encoder and the decoder share: embeddings, positions, dropout and a list of layers."""

    def __init__(self, config: PostNormConfig, vocab_size: int, layers: list[nn.Module]) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(vocab_size, config.d_model)
        self.positional_encoding = PositionalEncoding(config)
        self.dropout = Dropout(config.dropout)
        self.layers = nn.ModuleList(layers)
        self.gradient_checkpointing = False
        # Each norm scales down its residual input, so at full gain little of the embeddings and positions would reach
        # the last layer. The output projections start with a total variance of one sublayer.
        output_projections = [module for name, module in self.named_modules() if name.endswith(("out_proj", "fc2"))]
        for projection in output_projections:
            projection.xavier_gain = len(output_projections) ** -0.5
        self.post_init()

    def embed_inputs(
        self,
        input_ids: Tensor | None,
        inputs_embeds: Tensor | None,
        segment_ids: Tensor | None,
        position_ids: Tensor | None,
        cache: EncoderDecoderCache | None = None,
    ) -> Tensor:
        """The first layer's input before dropout: [batch, length, d_model]."""
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError(f"{type(self).__name__} takes token ids or embeddings: pass exactly one of them")
        embeddings = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if position_ids is None:
            start = 0 if cache is None else cache.get_seq_length()
            position_ids = get_default_position_ids(embeddings, segment_ids, start)
        return cast_to_autocast_dtype(self.positional_encoding(embeddings, position_ids))


class PostNormEncoder(PostNormStack):
    _can_record_outputs = {"hidden_states": EncoderLayer, "attentions": ScaledDotProductAttention}

    def __init__(self, config: PostNormConfig) -> None:
        layers: list[nn.Module] = [EncoderLayer(config) for _ in range(config.encoder_layers)]
        super().__init__(config, config.source_vocab_size or config.vocab_size, layers)

    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        segment_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> BaseModelOutput:
        segment_ids = resolve_segment_ids(segment_ids, attention_mask, input_ids, self.config.pad_token_id)
        x = self.embed_inputs(input_ids, inputs_embeds, segment_ids, position_ids)
        metadata = AttentionPlanner(self, x, kwargs).plan_encoder(segment_ids)

        x = self.dropout(metadata.queries.remove_padding(x))
        for layer in self.layers:
            x = layer(x, metadata)
        return BaseModelOutput(last_hidden_state=metadata.queries.restore_padding(x))


class PostNormDecoder(PostNormStack):
    _can_record_outputs = {
        "hidden_states": call_with_supported_options(
            OutputRecorder, DecoderLayer, num_hidden_layers_key="decoder_layers"
        ),
        "attentions": OutputRecorder(ScaledDotProductAttention, index=1, layer_name="self_attention"),
        "cross_attentions": OutputRecorder(ScaledDotProductAttention, index=1, layer_name="cross_attention"),
    }

    def __init__(self, config: PostNormConfig) -> None:
        layers: list[nn.Module] = [DecoderLayer(config) for _ in range(config.decoder_layers)]
        super().__init__(config, config.vocab_size, layers)

    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        encoder_hidden_states: Tensor,
        encoder_attention_mask: Tensor | None = None,
        cache: EncoderDecoderCache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        segment_ids: Tensor | None = None,
        encoder_segment_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPastAndCrossAttentions:
        cache = self.resolve_cache(cache, use_cache)
        segment_ids = resolve_segment_ids(segment_ids, attention_mask)
        source_ids = resolve_segment_ids(encoder_segment_ids, encoder_attention_mask)
        x = self.embed_inputs(input_ids, inputs_embeds, segment_ids, position_ids, cache)
        planner = AttentionPlanner(self, x, kwargs)
        self_metadata, cross_metadata = planner.plan_decoder(segment_ids, source_ids, encoder_hidden_states, cache)

        x = self.dropout(self_metadata.queries.remove_padding(x))
        memory = cross_metadata.keys.remove_padding(encoder_hidden_states)
        for index, layer in enumerate(self.layers):
            x = layer(x, memory, self_metadata, cross_metadata, *get_layer_caches(cache, index))
        hidden = self_metadata.queries.restore_padding(x)
        return BaseModelOutputWithPastAndCrossAttentions(hidden, **{CACHE_NAME: cache})

    def resolve_cache(self, cache: EncoderDecoderCache | None, use_cache: bool | None) -> EncoderDecoderCache | None:
        if self.training and self.gradient_checkpointing and torch.is_grad_enabled():
            if cache is not None:
                raise ValueError(
                    "activation checkpointing would write each key to `cache` twice: decode under torch.no_grad()"
                )
            return None
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        return EncoderDecoderCache(DynamicCache(), DynamicCache()) if cache is None and use_cache else cache
