"""The model's hooks into generate(): the default output limit, and less overhead in each step."""

from typing import Any

import torch
from torch import Tensor
from transformers import EncoderDecoderCache, GenerationMixin, LogitsProcessorList, SuppressTokensLogitsProcessor

DEFAULT_MAX_LENGTH = 1 + 1024  # the start token and the output; transformers' own default is 20
MIN_LENGTH_RATIO, LENGTH_MARGIN = 5, 64


class InPlaceSuppression(LogitsProcessorList):
    """For a list that only suppresses <pad> and <bos>. transformers' processor scans and copies all the scores."""

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        if len(self) != 1:  # some searches append their own processors
            return super().__call__(input_ids, scores, **kwargs)
        return scores.index_fill_(-1, self[0].suppress_tokens.to(scores.device), -torch.inf)


class PostNormGenerationMixin(GenerationMixin):
    def generate(self, inputs: Tensor | None = None, generation_config: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Unless the caller or the generation config sets a limit, the output limit follows the source's length."""
        configs = [config for config in (generation_config, self.generation_config) if config is not None]
        has_limit = any(kwargs.get(name) is not None for name in ("max_length", "max_new_tokens")) or any(
            config.max_new_tokens is not None or config.max_length not in (None, DEFAULT_MAX_LENGTH)
            for config in configs
        )
        if not has_limit and (source_length := get_source_length(inputs, kwargs)):
            ratio = max(self.config.output_length_ratio or 0, MIN_LENGTH_RATIO)
            minimum = max(get_setting(name, kwargs, configs) or 0 for name in ("min_length", "min_new_tokens"))
            prefix_length = 0 if kwargs.get("decoder_input_ids") is None else kwargs["decoder_input_ids"].shape[1]
            limit = prefix_length + max(int(ratio * source_length), minimum) + LENGTH_MARGIN
            kwargs["max_length"] = min(limit, DEFAULT_MAX_LENGTH)
        return super().generate(inputs, generation_config, *args, **kwargs)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, next_sequence_length: int | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        """The decoder derives its own positions and masks, with any kind of cache."""
        for name in ("is_first_iteration", "inputs_embeds", "labels"):
            kwargs.pop(name, None)
        new_ids = input_ids[:, -next_sequence_length:] if next_sequence_length else input_ids
        kwargs["decoder_input_ids"] = new_ids.clone(memory_format=torch.contiguous_format)  # one stride, if compiled
        if kwargs.get("decoder_position_ids") is not None:
            kwargs["decoder_position_ids"] = kwargs["decoder_position_ids"][..., -new_ids.shape[1] :]
        device = self.device
        return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in kwargs.items()}

    def _get_logits_processor(self, generation_config: Any, *args: Any, **kwargs: Any) -> LogitsProcessorList:
        processors = super()._get_logits_processor(generation_config, *args, **kwargs)
        may_overwrite = not generation_config.output_logits
        if may_overwrite and [type(processor) for processor in processors] == [SuppressTokensLogitsProcessor]:
            tokens = processors[0].suppress_tokens.tolist()
            if tokens and all(0 <= token < self.config.vocab_size for token in tokens):
                return InPlaceSuppression(processors)
        return processors

    @staticmethod
    def _reorder_cache(cache: EncoderDecoderCache, beam_indices: Tensor) -> EncoderDecoderCache:
        """The beams of one source share their cross-attention keys and values, so those need no reordering."""
        cache.self_attention_cache.reorder_cache(beam_indices)
        return cache


def get_setting(name: str, kwargs: dict[str, Any], configs: list[Any]) -> Any:
    """The first value that is set: the keyword's, the given generation config's, or the model's."""
    values = (kwargs.get(name), *(getattr(config, name) for config in configs))
    return next((value for value in values if value is not None), None)


def get_source_length(inputs: Tensor | None, kwargs: dict[str, Any]) -> int | None:
    encoded = kwargs["encoder_outputs"][0] if kwargs.get("encoder_outputs") is not None else None
    sources = (inputs, kwargs.get("input_ids"), kwargs.get("inputs_embeds"), encoded)
    return next((source.shape[1] for source in sources if source is not None), None)
