"""Two vocabularies as the files of a MarianTokenizer, the one stock tokenizer class that has a model for each side."""

import base64
import json
import sys
import unicodedata
from collections.abc import Collection
from pathlib import Path

from sentencepiece import SentencePieceNormalizer
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]  # generated at import
from tokenizers import models

from ..errors import PostNormError
from ..tokenization import PostNormTokenizer
from .from_sentencepiece import SPACE_MARKER

FILE_NAMES = (("source.spm", "vocab.json"), ("target.spm", "target_vocab.json"))


def write_marian_tokenizer(tokenizer: PostNormTokenizer, directory: Path) -> None:
    for side, (model_file, vocab_file) in zip((tokenizer.source, tokenizer.target), FILE_NAMES, strict=True):
        spm, vocab = build_sentencepiece_model(side)
        (directory / model_file).write_bytes(spm.SerializeToString())
        (directory / vocab_file).write_text(json.dumps(vocab), encoding="utf-8")
    settings = {name: str(getattr(tokenizer, name)) for name in ("pad_token", "eos_token", "unk_token")}
    settings |= {"tokenizer_class": "MarianTokenizer"}
    options = {"separate_vocabs": True, "split_special_tokens": True, "model_max_length": tokenizer.model_max_length}
    if tokenizer.bos_token is not None:
        settings["bos_token"] = str(tokenizer.bos_token)
    (directory / "tokenizer_config.json").write_text(json.dumps(settings | options, indent=2), encoding="utf-8")


def build_sentencepiece_model(tokenizer: PostNormTokenizer) -> tuple[ModelProto, dict[str, int]]:
    """Return one side's model, and its vocabulary with the tokens in SentencePiece's spelling."""
    backend, spm = tokenizer.backend_tokenizer, ModelProto()
    specification, added_tokens = json.loads(backend.to_str()), tokenizer.get_added_vocab()
    tokens = [token for token in backend.get_vocab() if token not in added_tokens]
    if isinstance(backend.model, models.Unigram):
        spellings, scores = dict(zip(tokens, tokens, strict=True)), dict(specification["model"]["vocab"])
        spm.normalizer_spec.add_dummy_prefix = backend.pre_tokenizer.pre_tokenize_str("a")[0][0] != "a"
        for step in specification["normalizer"].get("normalizers", []):
            if step["type"] == "Precompiled":
                spm.normalizer_spec.precompiled_charsmap = base64.b64decode(step["precompiled_charsmap"])
    elif isinstance(backend.model, models.WordLevel):
        is_characters = len(backend.pre_tokenizer.pre_tokenize_str("ab")) == 2
        prefix, scores = "" if is_characters else SPACE_MARKER, {}
        spellings = {token: prefix + token.replace(" ", SPACE_MARKER) for token in tokens}
        spm.trainer_spec.model_type = spm.trainer_spec.CHAR if is_characters else spm.trainer_spec.WORD
        spm.normalizer_spec.add_dummy_prefix = not is_characters
        set_unicode_normalization(spm, set("".join(tokens)), decomposes=is_characters)
    else:
        raise PostNormError(
            "Marian's tokenizer cannot represent two separate BPE vocabularies. Export this model to ctranslate2 or "
            "onnx, or train it with --joint_vocabulary true."
        )
    spm.pieces.add(piece=str(tokenizer.unk_token), type=ModelProto.SentencePiece.UNKNOWN)
    for token, piece in spellings.items():
        spm.pieces.add(piece=piece, score=scores.get(token, 0.0))
    return spm, {spellings.get(token, token): index for token, index in backend.get_vocab().items()}


def set_unicode_normalization(spm: ModelProto, alphabet: Collection[str], decomposes: bool) -> None:
    """Encode as NFD if `decomposes`, else as NFC, and decode as NFC. Only rules that involve `alphabet` are kept."""
    decompositions = []
    for character in map(chr, range(0x80, sys.maxunicode + 1)):
        if not unicodedata.is_normalized("NFD", character) and unicodedata.is_normalized("NFC", character):
            decomposed = unicodedata.normalize("NFD", character)
            if character in alphabet or any(part in alphabet for part in decomposed):
                decompositions.append((character, decomposed))
    if not decompositions:
        return
    compositions = [(decomposed, character) for character, decomposed in decompositions]
    spm.normalizer_spec.precompiled_charsmap = compile_rules(decompositions if decomposes else compositions)
    denormalizer = spm.denormalizer_spec
    denormalizer.precompiled_charsmap = compile_rules(compositions)
    denormalizer.add_dummy_prefix = denormalizer.remove_extra_whitespaces = denormalizer.escape_whitespaces = False


def compile_rules(replacements: list[tuple[str, str]]) -> bytes:
    normalizer = SentencePieceNormalizer(norm_map=replacements)
    return ModelProto.FromString(normalizer.serialized_model_proto()).normalizer_spec.precompiled_charsmap
