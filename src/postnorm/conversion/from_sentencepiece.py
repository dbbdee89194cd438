"""Marian's SentencePiece tokenizer as a PostNormTokenizer.

Marian splits a text with source.spm or target.spm, and then looks the pieces up in a vocabulary that is numbered
apart from both and is usually joint. Here each side becomes one tokenizer over that whole vocabulary.
"""

import random
import re
import unicodedata
import warnings
from pathlib import Path

from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]  # made at import
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import MarianTokenizer

from ..errors import PostNormError
from ..text.languages import find_matching_language, normalize_language
from ..tokenization import PostNormTokenizer, get_tag_languages
from .export_support import omit_if_equal

SPACE_MARKER = "▁"
UNKNOWN_PENALTY = 10  # SentencePiece scores an unknown character this far below its rarest piece
LANGUAGE_PREFIX = re.compile(">>.+<<")


def convert_tokenizer(directory: Path, embedding_count: int) -> tuple[PostNormTokenizer, dict[str, str | None]]:
    """The tokenizer, checked against MarianTokenizer, and its languages."""
    try:
        with warnings.catch_warnings(action="ignore"):  # it recommends sacremoses, which encoding never calls
            marian = MarianTokenizer.from_pretrained(directory)
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise PostNormError(f"{directory} has a missing or corrupt .spm file or vocabulary: {error}") from error
    special_tokens = {name: str(getattr(marian, name)) for name in ("pad_token", "eos_token", "unk_token")}
    # tokenizer_config.json can list added tokens, such as language tags, that the model has no embedding for.
    added_tokens = {token: index for token, index in marian.added_tokens_encoder.items() if index < embedding_count}
    source_vocab = marian.encoder | added_tokens
    target_vocab = marian.target_encoder if marian.separate_vocabs else source_vocab
    source_spm, target_spm = (
        ModelProto.FromString(spm.serialized_model_proto()) for spm in (marian.spm_source, marian.spm_target)
    )
    source, target = (
        build_backend(source_spm, source_vocab, special_tokens),
        build_backend(target_spm, target_vocab, special_tokens),
    )
    tokenizer = PostNormTokenizer(
        tokenizer_object=source,
        target_tokenizer_object=omit_if_equal(target, source),
        model_max_length=marian.model_max_length,
        bos_token=None,
        **special_tokens,
    )
    verify_token_ids(tokenizer, marian, "text", source_spm, source_vocab)
    verify_token_ids(tokenizer, marian, "text_target", target_spm, target_vocab)
    # For a model with tags, target_lang is the name of a language group, such as ROMANCE, for which there is no tag.
    tag_languages = get_tag_languages(tokenizer)
    is_group = len(tag_languages) > 1 and find_matching_language(marian.target_lang, tag_languages) is None
    languages = {"source_lang": marian.source_lang, "target_lang": None if is_group else marian.target_lang}
    return tokenizer, {name: normalize_language(language) or language for name, language in languages.items()}


def build_backend(spm: ModelProto, vocab: dict[str, int], special_tokens: dict[str, str]) -> Tokenizer:
    if sorted(vocab.values()) != list(range(len(vocab))) or not vocab.keys() >= set(special_tokens.values()):
        raise PostNormError(
            f"a vocabulary must have ids from 0 with no gaps, and hold {', '.join(special_tokens.values())}"
        )
    tokenizer = Tokenizer(build_subword_model(spm, vocab, special_tokens["unk_token"]))

    rules = spm.normalizer_spec
    steps: list[normalizers.Normalizer] = []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| (?= )"), ""))
    tokenizer.normalizer = normalizers.Sequence(steps)

    # "</s>" typed in a text is text, so it is split where no piece can span it.
    typed_special = "|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in special_tokens.values())
    word_splitter = pre_tokenizers.Metaspace(
        SPACE_MARKER, "always" if rules.add_dummy_prefix else "never", spm.trainer_spec.split_by_whitespace
    )
    special_splitter = pre_tokenizers.Split(Regex(typed_special), "merged_with_previous")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([word_splitter, special_splitter])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SPACE_MARKER, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )

    eos = special_tokens["eos_token"]
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {eos}", f"$A $B {eos}", [(eos, vocab[eos])])
    tokenizer.add_special_tokens(list(special_tokens.values()))
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in vocab if LANGUAGE_PREFIX.fullmatch(token)])
    return tokenizer


def build_subword_model(spm: ModelProto, vocab: dict[str, int], unk: str) -> models.Model:
    scores, byte_fallback = get_piece_scores(spm), spm.trainer_spec.byte_fallback
    if spm.trainer_spec.model_type == spm.trainer_spec.BPE:
        usable = scores.keys() & vocab.keys()
        by_rank = sorted(usable, key=lambda piece: (-scores[piece], piece))
        splits = [(piece[:index], piece[index:]) for piece in by_rank for index in range(1, len(piece))]
        merges = [pair for pair in splits if usable.issuperset(pair)]
        return models.BPE(vocab, merges, unk_token=unk, fuse_unk=True, byte_fallback=byte_fallback)

    # Marian reaches a piece of the other side only as a run of characters that this side does not know. Scored just
    # above that many unknown characters, it is chosen there and nowhere else.
    unknown_score = min(scores.values()) - UNKNOWN_PENALTY
    tokens = sorted(vocab, key=vocab.__getitem__)
    scored = [(token, scores.get(token, unknown_score * len(token) - 1)) for token in tokens]
    return models.Unigram(scored, vocab[unk], byte_fallback)


def get_piece_scores(spm: ModelProto) -> dict[str, float]:
    return {piece.piece: piece.score for piece in spm.pieces if piece.type in (piece.NORMAL, piece.USER_DEFINED)}


def verify_token_ids(
    converted: PostNormTokenizer, marian: MarianTokenizer, side: str, spm: ModelProto, vocab: dict[str, int]
) -> None:
    """Encode random runs of the side's pieces, and each character and prefix of the vocabulary, with both."""
    rng, pieces = random.Random(0), list(get_piece_scores(spm))
    texts = ["".join(rng.choices(pieces, k=4)).replace(SPACE_MARKER, " ") for _ in range(500)]
    texts += [f"{token}  {texts[0]} " for token in vocab if len(token) == 1 or LANGUAGE_PREFIX.fullmatch(token)]
    texts = [unicodedata.normalize("NFC", text) for text in texts]  # the libraries compose some scripts differently
    actual, expected = (tokenizer(**{side: texts})["input_ids"] for tokenizer in (converted, marian))
    for text, actual_ids, expected_ids in zip(texts, actual, expected, strict=True):
        # A piece that Marian's vocabulary lacks is split here. Rounding decides the order in a tie such as "0 00".
        if vocab[marian.unk_token] not in expected_ids and sorted(actual_ids) != sorted(expected_ids):
            raise PostNormError(f"this SentencePiece model cannot be converted: {text!r} would get other tokens")
