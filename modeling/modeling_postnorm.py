"""The whole Transformer, as transformers models. The maths is in layers.py, and the two stacks are in stacks.py."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput, Seq2SeqModelOutput
from transformers.utils import can_return_tuple

from .compatibility import accept_legacy_cache_name
from .configuration_postnorm import PostNormConfig
from .cpu import Linear, plan_token_layout
from .generation import DEFAULT_MAX_LENGTH, PostNormGenerationMixin
from .loss import IGNORE_INDEX, compute_chunked_loss
from .masks import find_segment_starts, mark_from_first, mark_up_to_last, resolve_segment_ids
from .pretrained import PostNormPreTrainedModel
from .stacks import CACHE_NAME, PostNormDecoder, PostNormEncoder

if TYPE_CHECKING:  # transformers copies the files that these lines name. Older releases do not follow indirect imports.
    from .cache import LayerCache  # noqa: F401
    from .layers import EncoderLayer  # noqa: F401
    from .metadata import AttentionMetadata  # noqa: F401
    from .pipeline_postnorm import PostNormPipeline  # noqa: F401
    from .presets import PRESETS  # noqa: F401
    from .pushing import PrivatePushMixin  # noqa: F401


class PostNormModel(PostNormPreTrainedModel):
    """The encoder and the decoder, without the output layer."""

    _auto_class = "AutoModel"

    def __init__(self, config: PostNormConfig) -> None:
        super().__init__(config)
        self.encoder = PostNormEncoder(config)
        self.decoder = PostNormDecoder(config)
        if config.source_vocab_size is None:
            self._tied_weights_keys = {"encoder.embed_tokens.weight": "decoder.embed_tokens.weight"}
        self.post_init()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.encoder.embed_tokens

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.encoder.embed_tokens = value
        if self.config.source_vocab_size is None and self.config.tie_word_embeddings:
            self.decoder.embed_tokens = value

    @accept_legacy_cache_name
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        encoder_outputs: BaseModelOutput | tuple[Tensor, ...] | None = None,
        cache: EncoderDecoderCache | None = None,
        inputs_embeds: Tensor | None = None,
        decoder_inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        segment_ids: Tensor | None = None,
        decoder_segment_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        decoder_position_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> Seq2SeqModelOutput:
        if "past_key_values" in kwargs:
            raise TypeError("pass the cache as `cache`, not `past_key_values`")
        segment_ids = resolve_segment_ids(segment_ids, attention_mask, input_ids, self.config.pad_token_id)
        if encoder_outputs is None:
            encoder_outputs = self.encoder(
                input_ids, None, inputs_embeds, segment_ids, position_ids, return_dict=True, **kwargs
            )
        encoded = BaseModelOutput(*encoder_outputs) if isinstance(encoder_outputs, tuple) else encoder_outputs
        decoded = self.decoder(
            decoder_input_ids,
            decoder_attention_mask,
            encoder_hidden_states=encoded.last_hidden_state,
            cache=cache,
            inputs_embeds=decoder_inputs_embeds,
            use_cache=use_cache,
            segment_ids=decoder_segment_ids,
            encoder_segment_ids=segment_ids,
            position_ids=decoder_position_ids,
            return_dict=True,
            **kwargs,
        )
        return Seq2SeqModelOutput(
            last_hidden_state=decoded.last_hidden_state,
            decoder_hidden_states=decoded.hidden_states,
            decoder_attentions=decoded.attentions,
            cross_attentions=decoded.cross_attentions,
            encoder_last_hidden_state=encoded.last_hidden_state,
            encoder_hidden_states=encoded.hidden_states,
            encoder_attentions=encoded.attentions,
            **{CACHE_NAME: decoded.get(CACHE_NAME)},
        )


class PostNormForConditionalGeneration(PostNormPreTrainedModel, PostNormGenerationMixin):
    """The whole Transformer: source and target ids in, logits over the target vocabulary out."""

    _auto_class = "AutoModelForSeq2SeqLM"
    _tied_weights_keys = {"lm_head.weight": "model.decoder.embed_tokens.weight"}

    def __init__(self, config: PostNormConfig) -> None:
        super().__init__(config)
        self.model = PostNormModel(config)
        self.lm_head = Linear(config.d_model, config.vocab_size, bias=config.output_bias)
        self.post_init()

        suppressed_ids = {config.pad_token_id, config.bos_token_id} - {config.eos_token_id}
        self.generation_config.update(
            max_length=DEFAULT_MAX_LENGTH,
            suppress_tokens=sorted(token for token in suppressed_ids if token is not None),
            use_cache=True,  # Trainer turns it off in the config
            _from_model_config=False,
        )

    @accept_legacy_cache_name
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        encoder_outputs: BaseModelOutput | tuple[Tensor, ...] | None = None,
        cache: EncoderDecoderCache | None = None,
        inputs_embeds: Tensor | None = None,
        decoder_inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        smoothing: float = 0.0,  # Trainer would take any argument with "label" in its name for labels
        loss_only: bool = False,
        num_items_in_batch: Tensor | int | None = None,
        r_drop: float = 0.0,
        segment_ids: Tensor | None = None,
        decoder_segment_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        decoder_position_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> Seq2SeqLMOutput:
        """`labels` are the target and <eos>, padded with -100 or <pad>. The loss is their mean, or their sum over
        `num_items_in_batch`. With `loss_only` it is computed in chunks, and no logits are returned. That also allows
        `r_drop`, for a batch whose second half repeats its first. masks.py describes the segment ids.
        """
        if labels is not None:
            labels = labels.masked_fill(labels == self.config.pad_token_id, IGNORE_INDEX)
            use_cache = use_cache or False
            if decoder_input_ids is None and decoder_inputs_embeds is None:
                decoder_input_ids = self.prepare_decoder_input_ids_from_labels(labels, decoder_segment_ids)
        if decoder_attention_mask is None and decoder_segment_ids is None and cache is None:
            decoder_attention_mask = self.infer_decoder_attention_mask(decoder_input_ids, labels)
        outputs = self.model(
            input_ids,
            attention_mask,
            decoder_input_ids,
            decoder_attention_mask,
            encoder_outputs,
            cache,
            inputs_embeds,
            decoder_inputs_embeds,
            use_cache,
            segment_ids,
            decoder_segment_ids,
            position_ids,
            decoder_position_ids,
            return_dict=True,
            **kwargs,
        )
        hidden = outputs.last_hidden_state  # [batch, length, d_model]
        other_outputs = {name: value for name, value in outputs.items() if name != "last_hidden_state"}
        if labels is None:
            return Seq2SeqLMOutput(logits=self.lm_head(hidden), **other_outputs)

        if loss_only and self.has_plain_output_layer():
            logits, total = None, self.sum_loss_without_logits(hidden, labels, smoothing, r_drop)
        elif r_drop:
            raise ValueError("r_drop needs loss_only=True, and an lm_head with no adapter")
        else:
            logits = self.lm_head(hidden)  # [batch, length, vocab_size]
            total = nn.functional.cross_entropy(
                logits.flatten(0, 1).float(), labels.flatten(), reduction="sum", label_smoothing=smoothing
            )
        if num_items_in_batch is None:
            num_items_in_batch = (labels != IGNORE_INDEX).sum()
        loss = total / torch.as_tensor(num_items_in_batch, device=total.device).clamp(min=1)
        return Seq2SeqLMOutput(loss=loss, logits=logits, **other_outputs)

    def has_plain_output_layer(self) -> bool:
        """False if lm_head must be called: it has an adapter, or a hook that loads its offloaded weights."""
        return type(self.lm_head) in (Linear, nn.Linear) and not hasattr(self.lm_head, "_hf_hook")

    def sum_loss_without_logits(self, hidden: Tensor, labels: Tensor, smoothing: float, r_drop: float) -> Tensor:
        copy_count = 2 if r_drop else 1
        labels = labels.chunk(copy_count)[0]
        layout = plan_token_layout(labels != IGNORE_INDEX)
        rows = torch.stack([layout.remove_padding(copy) for copy in hidden.chunk(copy_count)], -2).flatten(0, -2)
        row_labels = layout.remove_padding(labels, IGNORE_INDEX).flatten().repeat_interleave(copy_count)
        return compute_chunked_loss(rows, self.lm_head, row_labels, smoothing, r_drop)

    def prepare_decoder_input_ids_from_labels(self, labels: Tensor, segment_ids: Tensor | None = None) -> Tensor:
        """The decoder reads <bos> and the target, one step behind what it predicts."""
        pad_token_id = self.config.pad_token_id
        labels = labels.masked_fill(labels == IGNORE_INDEX, pad_token_id)
        if segment_ids is None:
            segment_ids = mark_from_first(labels != pad_token_id)  # labels may be padded on the left
        shifted = labels.roll(1, 1).masked_fill(find_segment_starts(segment_ids), self.config.decoder_start_token_id)
        return shifted.masked_fill(segment_ids == 0, pad_token_id)

    def infer_decoder_attention_mask(self, decoder_input_ids: Tensor | None, labels: Tensor | None) -> Tensor | None:
        """False for padding on the left and, in training, for padding on the right, which no loss depends on."""
        if decoder_input_ids is None:
            return None
        is_token = decoder_input_ids != self.config.pad_token_id
        if self.config.decoder_start_token_id == self.config.pad_token_id:  # as in Marian's checkpoints
            is_token = is_token | nn.functional.pad(is_token[:, 1:], (0, 1))
            is_token[:, 0] |= ~is_token.any(1)
        mask = mark_from_first(is_token)
        if self.training:
            mask = mask & mark_up_to_last(is_token if labels is None else labels != IGNORE_INDEX)
        return mask
