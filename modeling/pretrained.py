"""What transformers needs from every model class: initialisation, capability flags and embedding resizing."""

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers import initialization as init

from .configuration_postnorm import PostNormConfig
from .pushing import PrivatePushMixin


class PostNormPreTrainedModel(PrivatePushMixin, PreTrainedModel):
    config: PostNormConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["EncoderLayer", "DecoderLayer"]
    _skip_keys_device_placement = ["cache"]
    _supports_sdpa = True
    _supports_attention_backend = True
    _can_compile_fullgraph = True

    def __init__(self, config: PostNormConfig) -> None:
        config.check_fields()  # from_pretrained(..., field=value) changes a config after its own check
        super().__init__(config)

    @property
    def device(self) -> torch.device:
        """The device for inputs. Weights that a device_map has offloaded to disk are on "meta" between calls."""
        execution_device = getattr(getattr(self, "_hf_hook", None), "execution_device", None)
        return super().device if execution_device is None else torch.device(execution_device)

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear):
            init.xavier_uniform_(module.weight, gain=getattr(module, "xavier_gain", 1.0))
            if module.bias is not None:
                init.zeros_(module.bias)
        elif isinstance(module, nn.Embedding):  # either way, features enter the first layer with variance 1
            init.normal_(module.weight, std=self.config.d_model**-0.5 if self.config.scale_embedding else 1.0)
        else:
            super()._init_weights(module)

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> nn.Embedding:
        """Resize the joint vocabulary or, where there are two, the source's."""
        embeddings = self.get_input_embeddings()
        old_size = embeddings.num_embeddings
        size = self._get_resized_embeddings(
            embeddings, new_num_tokens, pad_to_multiple_of, mean_resizing
        ).num_embeddings
        if self.config.source_vocab_size is not None:
            self.config.source_vocab_size = size
        elif size != old_size:
            self.resize_decoder_token_embeddings(size, mean_resizing)
        return embeddings

    def resize_decoder_token_embeddings(self, new_num_tokens: int, mean_resizing: bool = True) -> nn.Embedding:
        """Resize the target vocabulary: the decoder's embeddings and the output layer."""
        if self.config.source_vocab_size is None:
            self._get_resized_embeddings(self.get_input_embeddings(), new_num_tokens, None, mean_resizing)
        embeddings = self._get_resized_embeddings(self.get_decoder().embed_tokens, new_num_tokens, None, mean_resizing)
        if (head := self.get_output_embeddings()) is not None:
            self.set_output_embeddings(self._get_resized_lm_head(head, new_num_tokens, mean_resizing=mean_resizing))
            self.get_output_embeddings().out_features = new_num_tokens
        self.config.vocab_size = new_num_tokens
        self.tie_weights()
        return embeddings
