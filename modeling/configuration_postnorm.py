"""The model's settings, named as in "Attention Is All You Need" (Vaswani et al., 2017)."""

import copy
from typing import Any

from transformers import PreTrainedConfig
from transformers.activations import ACT2FN

from .compatibility import check_transformers_version
from .presets import PRESETS
from .pushing import PrivatePushMixin

check_transformers_version()

FORMAT_VERSION = 1
TASK = "postnorm-translation"


class PostNormConfig(PrivatePushMixin, PreTrainedConfig):
    """Settings of the post-norm Transformer. The defaults are the paper's base model; docs/model.md lists them."""

    model_type = "postnorm"
    _auto_class = "AutoConfig"
    keys_to_ignore_at_inference = ["cache"]
    attribute_map = {
        "hidden_size": "d_model",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "encoder_layers",
    }

    # generate() reads vocab_size as the width of the logits, so with two vocabularies it is the target's.
    vocab_size: int = 32000
    source_vocab_size: int | None = None  # None: one joint vocabulary
    encoder_layers: int = 6
    decoder_layers: int = 6
    d_model: int = 512
    d_ff: int = 2048
    num_heads: int = 8
    d_k: int | None = None  # None: d_model / num_heads
    d_v: int | None = None
    activation_function: str = "relu"
    layer_norm_eps: float = 1e-5

    dropout: float = 0.1  # on the embeddings and on each sublayer's output
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0

    scale_embedding: bool = True
    tie_word_embeddings: bool = True  # the output layer, the target embedding and, if joint, the source embedding
    output_bias: bool = False

    pad_token_id: int = 0
    bos_token_id: int | None = 1
    eos_token_id: int = 2
    decoder_start_token_id: int = 1

    # Facts about the training data, for the tools around the model. None: not recorded.
    source_lang: str | None = None
    target_lang: str | None = None
    output_length_ratio: float | None = None
    split_sentences: bool | None = None  # whether its sources were single sentences
    source_fields: list[str] | None = None  # the kind of each tab-separated field of a source
    data_columns: list[str] | None = None  # the table columns that the pairs were read from
    text_policy: dict[str, Any] | None = None  # letter case and copied spans: see postnorm.text.policy

    use_cache: bool = True
    is_encoder_decoder: bool = True
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        self.check_fields()
        self.d_k = self.d_k or self.d_model // self.num_heads
        self.d_v = self.d_v or self.d_model // self.num_heads
        super().__post_init__(**kwargs)
        # Whichever model class saves this config, both must load where the package is not installed.
        self.auto_map = {
            "AutoConfig": "configuration_postnorm.PostNormConfig",
            "AutoModel": "modeling_postnorm.PostNormModel",
            "AutoModelForSeq2SeqLM": "modeling_postnorm.PostNormForConditionalGeneration",
        }

    def to_dict(self) -> dict[str, Any]:
        """Add custom_pipelines only when serialising: pipeline() mutates the entry of a loaded config."""
        pipeline = {"impl": "pipeline_postnorm.PostNormPipeline", "pt": ["AutoModelForSeq2SeqLM"]}
        return super().to_dict() | {"custom_pipelines": {TASK: pipeline}}

    def get_text_config(self, decoder: bool | None = None, encoder: bool | None = None) -> "PostNormConfig":
        """generate() calls this three times for the decoder's depth. The base method makes a deep copy."""
        if not decoder or encoder:
            return self
        view = copy.copy(self)
        view.num_hidden_layers = self.decoder_layers
        return view

    @classmethod
    def from_preset(cls, name: str, **overrides: Any) -> "PostNormConfig":
        if name not in PRESETS:
            raise ValueError(f"preset must be one of {', '.join(PRESETS)}, not {name!r}")
        return cls(**(PRESETS[name] | overrides))

    def check_fields(self) -> None:
        """Raise a ValueError that names the first field that no model can be built from."""

        def require_field(name: str, is_valid: bool, expected: str) -> None:
            if not is_valid:
                raise ValueError(f"{name} must be {expected}, not {getattr(self, name)!r}")

        is_supported = type(self.format_version) is int and 1 <= self.format_version <= FORMAT_VERSION
        require_field(
            "format_version", is_supported, f"at most {FORMAT_VERSION} (upgrade postnorm to load a later one)"
        )
        sizes = ["vocab_size", "encoder_layers", "decoder_layers", "d_model", "d_ff", "num_heads"]
        sizes += [name for name in ("source_vocab_size", "d_k", "d_v") if getattr(self, name) is not None]
        for name in sizes:
            size = getattr(self, name)
            require_field(name, type(size) is int and size > 0, "a positive integer")
        if self.d_k is None or self.d_v is None:
            expected = f"a multiple of num_heads ({self.num_heads}) unless d_k and d_v are set"
            require_field("d_model", self.d_model % self.num_heads == 0, expected)
        for name in ("dropout", "attention_dropout", "activation_dropout"):
            rate = getattr(self, name)
            require_field(name, isinstance(rate, int | float) and 0 <= rate < 1, "at least 0 and below 1")
        for name in ("scale_embedding", "tie_word_embeddings", "output_bias"):
            require_field(name, isinstance(getattr(self, name), bool), "True or False")
        for name in ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"):
            token = getattr(self, name)
            if name != "bos_token_id" or token is not None:
                require_field(name, type(token) is int and 0 <= token < self.vocab_size, "an id below vocab_size")
        require_field("eos_token_id", self.eos_token_id != self.pad_token_id, "different from pad_token_id")
        require_field("layer_norm_eps", isinstance(self.layer_norm_eps, float) and self.layer_norm_eps > 0, "above 0")
        require_field(
            "activation_function", self.activation_function in ACT2FN, "a name such as 'relu', 'gelu' or 'swish'"
        )

    def get_output_limit_options(self, source_length: int) -> dict[str, int]:
        """Arguments for generate() that limit the output's length, if training recorded `output_length_ratio`."""
        if self.output_length_ratio is None:
            return {}
        return {"max_length": int(self.output_length_ratio * source_length) + 20}
