"""Export to transformers' own MarianMTModel, which loads with no remote code."""

import copy
import random
import warnings
from pathlib import Path

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, MarianConfig, MarianMTModel, TokenizersBackend

from ..errors import PostNormError, require_modules
from ..modeling import PostNormForConditionalGeneration
from ..text.lines import normalize_text
from ..tokenization import PostNormTokenizer
from ..tokenization.tokenization_postnorm import SPECIAL_TOKENS
from .export_support import get_position_count, require_default_head_size
from .marian_weights import (
    LAYER_NORM_EPS,
    SHARED_CONFIG_FIELDS,
    SOURCE_SUBDIRECTORY,
    TARGET_SUBDIRECTORY,
    convert_weights_to_marian,
)
from .verification import build_probe_batch, compare_scores, compute_logits

SAMPLE_TEXT_COUNT = 300


def write_model(model: PostNormForConditionalGeneration, tokenizer: PostNormTokenizer, directory: Path) -> None:
    config = model.config
    require_default_head_size(config, "Marian")
    if config.layer_norm_eps != LAYER_NORM_EPS:
        raise PostNormError(
            f"Marian cannot represent this model: its layer_norm_eps is {config.layer_norm_eps}, not {LAYER_NORM_EPS}. "
            "Export it to ctranslate2 or onnx."
        )
    if config.source_fields and not tokenizer.is_joint:
        raise PostNormError(
            "Marian's tokenizer for two vocabularies cannot split a source into tab-separated fields. "
            "Export this model to ctranslate2 or onnx, or train it with --joint_vocabulary true."
        )
    write_tokenizers(tokenizer, directory)
    marian_config = MarianConfig(
        **{name: getattr(config, name) for name in (*SHARED_CONFIG_FIELDS, "bos_token_id", "tie_word_embeddings")},
        vocab_size=config.source_vocab_size or config.vocab_size,
        decoder_vocab_size=config.vocab_size,
        share_encoder_decoder_embeddings=config.source_vocab_size is None and config.tie_word_embeddings,
        encoder_ffn_dim=config.d_ff,
        decoder_ffn_dim=config.d_ff,
        encoder_attention_heads=config.num_heads,
        decoder_attention_heads=config.num_heads,
        max_position_embeddings=get_position_count(model, tokenizer),
        forced_eos_token_id=None,  # the default is 0, OPUS-MT's end token
    )
    marian = MarianMTModel(marian_config)
    marian.load_state_dict(
        convert_weights_to_marian(model.state_dict(), config.d_model), strict=False
    )  # it has its own positions
    marian.generation_config = copy.deepcopy(model.generation_config)
    marian.save_pretrained(directory)


def write_tokenizers(tokenizer: PostNormTokenizer, directory: Path) -> None:
    """The top level gets one tokenizer for both sides. A subdirectory has a side's exact tokenizer.json."""
    if tokenizer.is_joint:
        build_plain_tokenizer(tokenizer).save_pretrained(directory)
    else:
        require_modules("sentencepiece", "google.protobuf", purpose="a Marian export with two vocabularies")
        from .to_sentencepiece import write_marian_tokenizer

        write_marian_tokenizer(tokenizer, directory)
        build_plain_tokenizer(tokenizer).save_pretrained(directory / SOURCE_SUBDIRECTORY)
    build_plain_tokenizer(tokenizer.target).save_pretrained(directory / TARGET_SUBDIRECTORY)


def build_plain_tokenizer(tokenizer: PostNormTokenizer) -> TokenizersBackend:
    setting_names = (*SPECIAL_TOKENS, "model_max_length", "model_input_names", "split_special_tokens")
    return TokenizersBackend(
        tokenizer_object=tokenizer.backend_tokenizer, **{name: getattr(tokenizer, name) for name in setting_names}
    )


def verify_export(model: PostNormForConditionalGeneration, tokenizer: PostNormTokenizer, directory: Path) -> float:
    verify_tokenizer(tokenizer, directory)
    batch = build_probe_batch(model.config)
    marian = AutoModelForSeq2SeqLM.from_pretrained(directory, trust_remote_code=False)
    return compare_scores(compute_logits(marian, batch), compute_logits(model, batch))


def verify_tokenizer(tokenizer: PostNormTokenizer, directory: Path) -> None:
    """Encode random texts of each side's tokens, and decode the target's, with the original and the export."""
    with warnings.catch_warnings(action="ignore"):  # MarianTokenizer recommends sacremoses, which it never calls
        exported = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    generator = random.Random(0)
    for keyword, side in (("text", tokenizer.source), ("text_target", tokenizer.target)):
        token_ids = sorted(set(side.get_vocab().values()) - set(side.get_added_vocab().values()))
        samples = side.decode([generator.choices(token_ids, k=4) for _ in range(SAMPLE_TEXT_COUNT)])
        for text in filter(None, map(normalize_text, samples)):
            actual, expected = (candidate(**{keyword: text})["input_ids"] for candidate in (exported, tokenizer))
            if side.unk_token_id in expected:
                continue
            is_equal = sorted(actual) == sorted(expected)  # rounding decides the order in a tie such as "0 00"
            if is_equal and keyword == "text_target":
                decoded = [candidate.decode(expected, skip_special_tokens=True) for candidate in (exported, tokenizer)]
                is_equal = normalize_text(decoded[0]) == normalize_text(decoded[1])
            if not is_equal:
                raise PostNormError(
                    f"Marian's tokenizer cannot represent this model's: they differ on {text!r}. "
                    "Export it to ctranslate2 or onnx."
                )
