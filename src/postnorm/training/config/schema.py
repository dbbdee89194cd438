"""The settings of a run. Each is declared once; its flag, keyword, recipe key and help text come from here.

This module imports only the standard library, so that `postnorm train --help` starts at once.
"""

from collections.abc import Iterator, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any, Literal, Self

Settings = dict[str, Any]
TokenKind = Literal["words", "characters", "subwords"]

READING, VOCABULARY, CORPUS = "reading the data", "vocabulary", "corpus"
MODEL, DURATION, OPTIMIZER = "model", "batch size and duration", "optimiser"
VALIDATION, OUTPUT = "validation and decoding", "output"
GROUPS = (READING, CORPUS, VOCABULARY, MODEL, DURATION, OPTIMIZER, VALIDATION, OUTPUT)
DEFAULT_SEED = 42
FROM_DATA = "from the data"


def declare_setting(
    group: str | None, help: str, default: Any = MISSING, shown: str | None = None, **limits: float
) -> Any:
    """A dataclass field. Without a `default`, the rules of defaults.py supply the value.

    `shown` describes the default in --help. `limits` are pydantic's ge, gt and lt. A setting with no `group` is written
    by runs, and is not in --help.
    """
    if shown is None and default is not None:
        shown = FROM_DATA if default is MISSING else str(default).lower()
    return field(default=default, metadata={"group": group, "help": help, "shown": shown, "limits": limits})


class Config:
    """Conversion between a schema class and a flat dictionary of settings, in which None means unset."""

    @classmethod
    def get_fields(cls) -> dict[str, Field[Any]]:
        return {declared.name: declared for declared in fields(cls) if declared.metadata}  # type: ignore[arg-type]

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        return cls(**{name: settings[name] for name in cls.get_fields() if settings.get(name) is not None})

    def to_settings(self) -> Settings:
        return {name: value for name in self.get_fields() if (value := getattr(self, name)) is not None}


@dataclass(frozen=True, kw_only=True)
class DataConfig(Config):
    """Stage 1, resolved from the text: how the corpus is read and tokenized."""

    source_column: str | None = declare_setting(READING, "a name or a number from 1; 1,3 joins two", None, FROM_DATA)
    target_column: str | None = declare_setting(READING, "a name, or a number from 1", None, FROM_DATA)
    header: int | None = declare_setting(READING, "the header's line number, or 0 for none", None, FROM_DATA, ge=0)
    dataset_config: str | None = declare_setting(READING, "a Hub data set's config, or a spreadsheet's sheet", None)
    list_values: Literal["tokens", "alternatives"] | None = declare_setting(
        READING, "what a list in a JSON or Parquet field holds", None
    )
    infer_layout: bool = declare_setting(READING, "find the header and the columns from their content", True)
    clean_lexicons: bool = declare_setting(
        READING, "strip slashes, variant markers and probabilities from pronunciations", True
    )
    source_lang: str | None = declare_setting(READING, "the source's language", None, FROM_DATA)
    target_lang: str | None = declare_setting(READING, "the target's language", None, FROM_DATA)
    denoising: bool | None = declare_setting(READING, "pre-train on files of plain text", None, "false")

    segment_type: Literal["sentences", "words"] = declare_setting(
        CORPUS, "what a pair holds, which other defaults depend on"
    )
    split_sentences: bool = declare_setting(CORPUS, "whether the model translates a line sentence by sentence")
    filter_pairs: bool = declare_setting(CORPUS, "drop misaligned, untranslated and leaked sentence pairs", True)
    holdout_unit: Literal["rows", "sources"] = declare_setting(CORPUS, "the unit of a held-out split's size", "rows")
    augment_data: bool = declare_setting(
        CORPUS, "edit a few of the sentence pairs, to teach copying names, numbers and placeholders", True
    )
    sampling_temperature: float | None = declare_setting(
        CORPUS, "above 1, the smaller of several languages are repeated", None, "2", ge=1
    )
    synthetic_fraction: float | None = declare_setting(
        CORPUS, "for words: the share of training tokens that are in synthetic pairs", None, FROM_DATA, ge=0, lt=1
    )
    replay_fraction: float | None = declare_setting(
        CORPUS, "with --init_from: the share of training tokens that are replayed", None, FROM_DATA, ge=0, lt=1
    )
    ensemble_size: int = declare_setting(CORPUS, "train this many models, and distil them into one", 1, gt=0, lt=101)

    source_tokens: TokenKind | None = declare_setting(VOCABULARY, "the source's kind of token", None, FROM_DATA)
    target_tokens: TokenKind | None = declare_setting(VOCABULARY, "the target's kind of token", None, FROM_DATA)
    joint_vocabulary: bool | None = declare_setting(VOCABULARY, "one vocabulary for both sides", None, FROM_DATA)
    source_vocab_size: int | None = declare_setting(
        VOCABULARY, "the maximum size of a separate source vocabulary", None, FROM_DATA, gt=0
    )
    vocab_size: int | None = declare_setting(
        VOCABULARY, "the maximum size of the joint or target vocabulary", None, FROM_DATA, gt=0
    )
    split_digits: bool = declare_setting(VOCABULARY, "keep each digit a separate subword", True)
    max_length: int = declare_setting(VOCABULARY, "pairs with more tokens on a side are skipped", 1024, gt=0)

    @property
    def is_sentences(self) -> bool:
        return self.segment_type == "sentences"


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Config):
    """Stage 2, resolved from the token counts and the hardware: the model and how it is trained."""

    # The shape is None when fine-tuning, since it is that of the initial model.
    encoder_layers: int | None = declare_setting(MODEL, "the encoder's depth", None, FROM_DATA, gt=0)
    decoder_layers: int | None = declare_setting(MODEL, "the decoder's depth", None, FROM_DATA, gt=0)
    d_model: int | None = declare_setting(MODEL, "the width of the hidden states", None, FROM_DATA, gt=0)
    d_ff: int | None = declare_setting(MODEL, "the width of the feed-forward layers", None, FROM_DATA, gt=0)
    num_heads: int | None = declare_setting(MODEL, "the number of attention heads", None, FROM_DATA, gt=0)
    d_k: int | None = declare_setting(MODEL, "the size of a head's keys", None, "d_model / num_heads", gt=0)
    d_v: int | None = declare_setting(MODEL, "the size of a head's values", None, "d_model / num_heads", gt=0)
    activation_function: str | None = declare_setting(MODEL, "of the feed-forward layers", None, "relu")
    layer_norm_eps: float | None = declare_setting(MODEL, "LayerNorm's epsilon", None, "1e-5", gt=0)
    scale_embedding: bool | None = declare_setting(MODEL, "multiply embeddings by sqrt(d_model)", None, "true")
    tie_word_embeddings: bool | None = declare_setting(MODEL, "tie the embeddings and the output layer", None, "true")
    output_bias: bool | None = declare_setting(MODEL, "add a bias to the logits", None, "false")
    dropout: float = declare_setting(MODEL, "on embeddings and sublayer outputs", ge=0, lt=1)
    attention_dropout: float = declare_setting(MODEL, "on attention weights", ge=0, lt=1)
    activation_dropout: float = declare_setting(MODEL, "inside the feed-forward layers", ge=0, lt=1)

    batch_tokens: int | None = declare_setting(
        DURATION, "source plus target tokens in a batch, padding included", None, FROM_DATA, gt=0
    )
    per_device_train_batch_size: int | None = declare_setting(
        DURATION, "pairs in a batch, instead of --batch_tokens", None, FROM_DATA, gt=0
    )
    gradient_accumulation_steps: int | None = declare_setting(DURATION, "batches in an update", None, "1", gt=0)
    max_steps: int = declare_setting(DURATION, "the number of updates", gt=0)
    activation_checkpointing: bool | None = declare_setting(
        DURATION, "recompute activations in the backward pass, to save memory", None, "false"
    )
    bf16: bool = declare_setting(DURATION, "bfloat16 mixed precision", shown="if the device has it")
    fp16: bool = declare_setting(DURATION, "float16 mixed precision", shown="on a GPU without bfloat16")
    cpu_kernels: bool = declare_setting(DURATION, "on a CPU, train with compiled kernels where they apply", True)
    schedule_revisions: list[tuple[int, int, int, int]] | None = declare_setting(
        None, "from max_minutes: each is [first step, max_steps, warmup_steps, eval_steps]", None
    )

    optim: str = declare_setting(OPTIMIZER, "soap, or one of Trainer's optimisers")
    learning_rate: float = declare_setting(OPTIMIZER, "the peak learning rate", shown="from d_model", ge=0)
    lr_scheduler_type: str = declare_setting(OPTIMIZER, "one of Trainer's schedules", "linear")
    warmup_steps: int | float = declare_setting(OPTIMIZER, "steps, or a fraction", shown="a tenth of the run", ge=0)
    adam_beta1: float = declare_setting(OPTIMIZER, "first moment's decay", shown="0.9; 0.85 for soap", ge=0, lt=1)
    adam_beta2: float = declare_setting(OPTIMIZER, "second moment's decay", 0.98, ge=0, lt=1)
    adam_epsilon: float = declare_setting(OPTIMIZER, "Adam's epsilon", 1e-9, ge=0)
    weight_decay: float = declare_setting(OPTIMIZER, "decoupled weight decay", ge=0)
    max_grad_norm: float = declare_setting(OPTIMIZER, "the gradient clipping threshold; 0 for none", 1.0, ge=0)
    label_smoothing_factor: float = declare_setting(OPTIMIZER, "label smoothing", 0.1, ge=0, lt=1)
    r_drop: float | None = declare_setting(OPTIMIZER, "the weight of R-Drop's KL term", None, "0", ge=0)
    noise: float | None = declare_setting(
        OPTIMIZER, "the fraction of source tokens to mask", None, "0.35 with --denoising", ge=0, lt=1
    )
    seed: int = declare_setting(OPTIMIZER, "for initialisation, batch order and dropout", DEFAULT_SEED, ge=0, lt=2**32)

    eval_steps: int | float = declare_setting(VALIDATION, "steps between validations, or a fraction", gt=0)
    per_device_eval_batch_size: int = declare_setting(VALIDATION, "pairs in a batch, for the validation loss", gt=0)
    metric_for_best_model: str = declare_setting(
        VALIDATION, "loss or a metric's name", shown="chrf for sentences, token_error_rate for words"
    )
    patience: int = declare_setting(VALIDATION, "stop after this many validations with no gain; 0 for never", 15, ge=0)
    average_window: float = declare_setting(
        VALIDATION, "average the weights over this most recent fraction of the steps; 0 for none", 0.05, ge=0, lt=1
    )
    num_beams: int = declare_setting(VALIDATION, "the saved model's beam width", 4, gt=0)
    length_penalty: float | None = declare_setting(VALIDATION, "the saved model's length penalty", None, "1")
    output_length_ratio: float = declare_setting(VALIDATION, "limits output length, per source token", gt=0)

    trainer_arguments: Mapping[str, Any] = field(default_factory=dict)  # Trainer's other arguments, passed through


@dataclass(frozen=True, kw_only=True)
class RunOptions(Config):
    """Options that are never in a saved recipe: they resolve to the settings above, or do not affect the model."""

    preset: Literal["tiny", "small", "base", "big"] | None = declare_setting(
        MODEL, "sets the depths, the widths and the number of heads", None, FROM_DATA
    )
    num_train_epochs: float | None = declare_setting(DURATION, "passes over the corpus", None, FROM_DATA, gt=0)
    max_minutes: float | None = declare_setting(DURATION, "fit the run into this wall-clock time", None, gt=0)
    dtype: Literal["float32", "bfloat16", "float16"] | None = declare_setting(
        DURATION, "the precision of matrix products; sets --bf16 and --fp16", None, "the device's fastest"
    )
    gradient_checkpointing: bool | None = declare_setting(None, "an alias of activation_checkpointing", None)

    dry_run: bool = declare_setting(OUTPUT, "show the data, the settings and the expected time; train nothing", False)
    resume_from_checkpoint: str | bool | None = declare_setting(
        OUTPUT, "a checkpoint's directory", None, "the latest in --output_dir"
    )
    push_to_hub: bool = declare_setting(OUTPUT, "upload the finished model", False)
    hub_model_id: str | None = declare_setting(OUTPUT, "the repository", None, "the name of --output_dir")
    hub_private_repo: bool | None = declare_setting(OUTPUT, "create it private, and refuse a public one", None, "false")
    license: str | None = declare_setting(
        OUTPUT, "the licence of the weights, such as apache-2.0 or cc-by-4.0", None, "that of --init_from"
    )


SCHEMA = RunOptions.get_fields() | DataConfig.get_fields() | TrainConfig.get_fields()


def iter_group(group: str) -> Iterator[Field[Any]]:
    return (declared for declared in SCHEMA.values() if declared.metadata["group"] == group)
