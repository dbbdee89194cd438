"""Converting a Marian checkpoint to a postnorm model."""

import json
import pickle
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from transformers import GenerationConfig, MarianMTModel, TokenizersBackend

from ..cards.rendering import BaseModel, build_card
from ..errors import PostNormError, require_modules
from ..files import create_directory_atomically
from ..hub import CARD_FILE, LICENSE_FILES, wrap_hub_errors
from ..loading import delay_progress_bars, load_model
from ..modeling import PostNormConfig, PostNormForConditionalGeneration
from ..tokenization import PostNormTokenizer
from ..tokenization.tokenization_postnorm import SPECIAL_TOKENS
from .export_support import copy_license_files, omit_if_equal, suppress_warnings
from .marian_weights import (
    LAYER_NORM_EPS,
    SHARED_CONFIG_FIELDS,
    SOURCE_SUBDIRECTORY,
    TARGET_SUBDIRECTORY,
    convert_weights_from_marian,
)
from .verification import ConversionResult, build_probe_batch, compare_scores, compute_logits

MARIAN_LENGTH_RATIO = 3.0  # the default limit of Marian's own decoder
POSITION_TOLERANCE = 0.01  # above the rounding error of sinusoids that were stored in half precision


@delay_progress_bars()
def convert(
    model: str | Path, output_dir: str | Path, *, revision: str | None = None, token: str | None = None
) -> ConversionResult:
    """Write a Marian model, from a directory or the Hub, as a postnorm model with the same logits and token ids."""
    with create_directory_atomically(Path(output_dir).expanduser()) as staging_directory:
        directory = resolve_marian_directory(model, revision, token)
        marian = read_model(directory)
        tokenizer, languages = read_tokenizer(directory, marian.get_encoder().embed_tokens.num_embeddings)
        converted = convert_model(marian, tokenizer, languages)
        check_token_ids(converted.config, tokenizer)
        tokenizer.model_max_length = min(tokenizer.model_max_length, marian.config.max_position_embeddings)
        converted.save_pretrained(staging_directory)
        tokenizer.save_pretrained(staging_directory)

        base_model = BaseModel.load(model, revision, token)
        provenance = f"It was converted from {base_model.format_credit('a Marian model')}, and gives the same scores."
        unchanged = "As for the original model."
        card = build_card(
            converted, tokenizer, provenance=provenance, data=unchanged, recipe=unchanged, base_model=base_model
        )
        card.save(staging_directory / CARD_FILE)
        copy_license_files(directory, staging_directory)

        batch, reloaded = build_probe_batch(converted.config), load_model(staging_directory, "cpu")[0]
        difference = compare_scores(compute_logits(reloaded, batch), compute_logits(marian, batch))
    return ConversionResult(Path(output_dir), difference)


def resolve_marian_directory(name: str | Path, revision: str | None, token: str | None) -> Path:
    """For a Hub id, download one copy of the weights. OPUS-MT's repositories hold them in up to four formats."""

    def download_files(*patterns: str) -> Path:
        with wrap_hub_errors(f"{name} is not a local directory"):
            return Path(snapshot_download(str(name), revision=revision, token=token, allow_patterns=list(patterns)))

    is_local = Path(name).expanduser().exists()
    directory = Path(name).expanduser() if is_local else download_files("config.json")
    try:
        model_type = json.loads((directory / "config.json").read_bytes())["model_type"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise PostNormError(f"{name} is not a Marian model: its config.json is missing or invalid") from error
    if model_type != "marian":
        raise PostNormError(f"{name} is not a Marian model: its model_type is {model_type!r}")
    if not is_local:
        download_files("*.json", "*.spm", "model*.safetensors", *LICENSE_FILES)
        if not any(directory.glob("model*.safetensors")):
            download_files("pytorch_model*.bin")
    return directory


def read_tokenizer(directory: Path, embedding_count: int) -> tuple[PostNormTokenizer, dict[str, str | None]]:
    """Return the tokenizer, and the languages if it names them."""
    source_directory, target_directory = (
        directory / name if (directory / name / "tokenizer.json").exists() else directory
        for name in (SOURCE_SUBDIRECTORY, TARGET_SUBDIRECTORY)
    )
    if (source_directory / "source.spm").exists():
        require_modules("sentencepiece", "google.protobuf", purpose="a SentencePiece tokenizer")
        from .from_sentencepiece import convert_tokenizer

        return convert_tokenizer(directory, embedding_count)
    if not (source_directory / "tokenizer.json").exists():
        raise PostNormError(f"{directory} has no tokenizer: neither source.spm nor tokenizer.json")
    source, target = read_plain_tokenizer(source_directory), read_plain_tokenizer(target_directory)
    tokenizer = PostNormTokenizer(
        tokenizer_object=source.backend_tokenizer,
        target_tokenizer_object=omit_if_equal(target.backend_tokenizer, source.backend_tokenizer),
        **{name: getattr(source, name) for name in (*SPECIAL_TOKENS, "model_max_length")},
    )
    return tokenizer, {}


def read_plain_tokenizer(directory: Path) -> TokenizersBackend:
    try:
        tokenizer = TokenizersBackend.from_pretrained(directory)
    except ValueError as error:
        raise PostNormError(f"{directory} has a corrupt tokenizer: {error}") from error
    # tokenizer.json stores the options of its last call, which would silently truncate or pad training texts.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def read_model(directory: Path) -> MarianMTModel:
    try:
        with suppress_warnings():  # transformers advises untying the weights that are tied below
            marian, report = MarianMTModel.from_pretrained(directory, dtype=torch.float32, output_loading_info=True)
    except (ValueError, RuntimeError, EOFError, SafetensorError, pickle.UnpicklingError) as error:
        reason = str(error).partition("\n")[0]
        raise PostNormError(f"{directory} has corrupt weights, or ones that do not fit its config: {reason}") from error
    if missing := sorted(report["missing_keys"]):  # transformers would initialise them at random
        raise PostNormError(f"{directory} lacks {len(missing)} weight(s), such as {missing[0]}")
    # Some OPUS-MT files hold a stale lm_head.weight although the config ties it. from_pretrained keeps the stale one.
    marian.tie_weights()
    for stack in (marian.model.encoder, marian.model.decoder):
        table, exact = stack.embed_positions.weight, stack.embed_positions.create_weight()
        if not torch.allclose(table, exact, rtol=0, atol=POSITION_TOLERANCE):
            raise PostNormError(f"{directory} has learned positions, and postnorm has only the fixed sinusoids")
        table.data = exact
    return marian


def convert_model(
    marian: MarianMTModel, tokenizer: PostNormTokenizer, languages: dict[str, str | None]
) -> PostNormForConditionalGeneration:
    marian_config, weights = marian.config, marian.state_dict()
    for size in ("attention_heads", "ffn_dim"):
        if getattr(marian_config, f"encoder_{size}") != getattr(marian_config, f"decoder_{size}"):
            raise PostNormError(f"encoder_{size} and decoder_{size} differ, and postnorm has one setting for both")

    source, target = (weights[f"model.{stack}.embed_tokens.weight"] for stack in ("encoder", "decoder"))
    try:
        config = PostNormConfig(
            **{name: getattr(marian_config, name) for name in SHARED_CONFIG_FIELDS},
            **languages,
            split_sentences=tokenizer.is_subwords,
            output_length_ratio=MARIAN_LENGTH_RATIO if tokenizer.is_subwords else None,
            vocab_size=len(target),
            source_vocab_size=None if torch.equal(source, target) else len(source),
            d_ff=marian_config.encoder_ffn_dim,
            num_heads=marian_config.encoder_attention_heads,
            layer_norm_eps=LAYER_NORM_EPS,
            tie_word_embeddings=marian_config.tie_word_embeddings,
            output_bias=bool(weights["final_logits_bias"].any()),
            bos_token_id=tokenizer.target.bos_token_id,
        )
    except ValueError as error:
        raise PostNormError(f"postnorm cannot represent this model: {error}") from error
    model = PostNormForConditionalGeneration(config)
    model.load_state_dict(convert_weights_from_marian(weights, list(model.state_dict()), config.d_model))
    model.generation_config = merge_generation_configs(model.generation_config, marian.generation_config)
    return model


def merge_generation_configs(defaults: GenerationConfig, marian: GenerationConfig) -> GenerationConfig:
    """Marian's settings for generate() over the defaults, with every banned token in `suppress_tokens`."""
    settings = defaults.to_diff_dict() | marian.to_diff_dict()
    banned = settings.pop("bad_words_ids", [])
    single_tokens = {word[0] for word in banned if len(word) == 1} - {defaults.eos_token_id}
    settings |= {
        "suppress_tokens": sorted({*defaults.suppress_tokens, *settings["suppress_tokens"], *single_tokens}),
        "bad_words_ids": [word for word in banned if len(word) > 1] or None,
        "bos_token_id": defaults.bos_token_id,
        "use_cache": True,
        "_from_model_config": False,
    }
    return GenerationConfig(**settings)


def check_token_ids(config: PostNormConfig, tokenizer: PostNormTokenizer) -> None:
    """Refuse a tokenizer that does not belong to the model."""
    sides = {
        "source": (tokenizer.source, config.source_vocab_size or config.vocab_size),
        "target": (tokenizer.target, config.vocab_size),
    }
    for side, (vocabulary, size) in sides.items():
        if (token_count := max(vocabulary.get_vocab().values()) + 1) > size:
            raise PostNormError(f"the {side} vocabulary has {token_count} tokens, but the model has only {size}")
        for name in ("pad_token_id", "eos_token_id"):
            if (actual := getattr(vocabulary, name)) != (expected := getattr(config, name)):
                raise PostNormError(f"{name} is {actual} in the {side} vocabulary, but {expected} in the model")
        if vocabulary("")["input_ids"] != [config.eos_token_id]:
            raise PostNormError(f"the {side} tokenizer must add an end token to a text, and nothing else")
