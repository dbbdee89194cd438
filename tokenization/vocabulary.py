"""Learning vocabularies from text, and adding symbols to finished ones."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from .source_fields import BOUNDARIES, build_field_normalizers, build_tag_pattern
from .tokenization_postnorm import SPECIAL_TOKENS, PostNormTokenizer

KINDS = ("words", "characters", "subwords")
SPECIALS = list(SPECIAL_TOKENS.values())
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]

# A subword stays within a run of letters, of digits or of other symbols, so no merge can spell "<eos>" or "<0x41>".
LETTER_SPAN = r" ?[\p{L}\p{M}\x{200C}\x{200D}]+"
NON_SYMBOLS = r"\s\p{L}\p{M}\p{N}"
WORD_JOINER = "\u2060"


def train_tokenizer(
    sources: Iterable[str],
    targets: Iterable[str] | None = None,
    *,
    kind: str = "subwords",
    target_kind: str | None = None,
    joint: bool | None = None,
    vocab_size: int = 8000,
    target_vocab_size: int | None = None,
    model_max_length: int = 1024,
    split_digits: bool = True,
    source_fields: Sequence[str] | None = None,
) -> PostNormTokenizer:
    """Learn "words" (whole tokens between spaces), "characters" or "subwords" from texts.

    The vocabulary is joint unless `joint=False` or the target has its own kind or size. A size is a ceiling, and
    includes <pad>, <bos>, <eos> and <unk>, which are 0 to 3. With `split_digits`, no subword has two digits.
    `source_fields` gives the kind ("text" or "tags") of each tab-separated field of a source; a tag is one token.
    """
    if isinstance(sources, str) or isinstance(targets, str):
        raise TypeError("train_tokenizer takes lists or other iterables of texts, not one string")
    source_spec, target_spec = (kind, vocab_size), (target_kind or kind, target_vocab_size or vocab_size)
    if joint is None:
        joint = source_spec == target_spec
    if joint and source_spec != target_spec:
        raise ValueError("a joint vocabulary has one kind and one size: drop the target's, or make it separate")
    if joint:
        texts = chain(sources, () if targets is None else targets)
        backend = _train_backend(texts, *source_spec, split_digits, source_fields)
        return PostNormTokenizer(tokenizer_object=backend, model_max_length=model_max_length)
    if targets is None:
        raise ValueError("separate vocabularies need targets")
    return PostNormTokenizer(
        tokenizer_object=_train_backend(sources, *source_spec, split_digits, source_fields),
        target_tokenizer_object=_train_backend(targets, *target_spec, split_digits, None),
        model_max_length=model_max_length,
    )


def extend_tokenizer(tokenizer: PostNormTokenizer, sources: Iterable[str], targets: Iterable[str]) -> PostNormTokenizer:
    """A copy that also knows the texts' unseen words or characters. Every existing id stays as it is."""
    source, target = tokenizer.backend_tokenizer, tokenizer.target.backend_tokenizer
    source_symbols, target_symbols = _count_symbols(source, sources), _count_symbols(target, targets)
    if tokenizer.is_joint:
        return tokenizer.replace_backends(_extend_backend(source, source_symbols + target_symbols))
    if source.get_vocab() == target.get_vocab():  # OPUS-MT's sides split text differently, but share their embeddings
        source_symbols = target_symbols = source_symbols + target_symbols
    return tokenizer.replace_backends(_extend_backend(source, source_symbols), _extend_backend(target, target_symbols))


def _train_backend(
    texts: Iterable[str], kind: str, size: int, split_digits: bool, source_fields: Sequence[str] | None
) -> Tokenizer:
    if kind not in KINDS:
        raise ValueError(f"the kind of token must be one of {', '.join(KINDS)}, not {kind!r}")
    reserved_count = len(SPECIALS) + (len(BYTES) if kind == "subwords" else 0)
    if size <= reserved_count:
        raise ValueError(
            f"vocab_size must be above {reserved_count} for {kind}, as that many ids are reserved, not {size}"
        )
    if kind == "subwords":
        backend = _train_subword_backend(list(texts), size - reserved_count, split_digits, source_fields)
    else:
        backend = _train_closed_backend(texts, kind, size, source_fields)
    backend.add_special_tokens(SPECIALS)
    backend.post_processor = processors.TemplateProcessing(
        single="$A <eos>", pair="$A $B <eos>", special_tokens=[("<eos>", SPECIALS.index("<eos>"))]
    )
    return backend


def _train_closed_backend(texts: Iterable[str], kind: str, size: int, source_fields: Sequence[str] | None) -> Tokenizer:
    backend = Tokenizer(models.WordLevel(unk_token="<unk>"))
    if kind == "words":
        # The word "<eos>" would be looked up as the control token, so an invisible mark sets it apart.
        escape = normalizers.Replace(Regex("<(?=(?:pad|bos|eos|unk)>)"), "<" + WORD_JOINER)
        backend.normalizer = normalizers.Sequence([normalizers.NFC(), escape])
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        backend.decoder = decoders.Sequence(
            [
                decoders.Replace(Regex(r"\A(?=.)"), " "),
                decoders.Replace("<" + WORD_JOINER, "<"),
                decoders.Fuse(),
                decoders.Strip(" ", 1, 0),
            ]
        )
    else:
        # Decomposed, Hangul is some 70 letters and not thousands of syllables, and a tone mark is learnt once.
        backend.normalizer = normalizers.NFD()
        backend.pre_tokenizer = pre_tokenizers.FixedLength(1)
        backend.decoder = decoders.Fuse()
    if source_fields:
        token_pattern = rf"[^\s{BOUNDARIES}]+" if kind == "words" else r"[\s\S]"
        pattern = Regex(f"{build_tag_pattern(source_fields)}|{token_pattern}")
        backend.normalizer = normalizers.Sequence([backend.normalizer, *build_field_normalizers(source_fields)])
        backend.pre_tokenizer = pre_tokenizers.Split(pattern, "removed", invert=True)
    trainer = trainers.WordLevelTrainer(vocab_size=size, special_tokens=SPECIALS, show_progress=False)
    backend.train_from_iterator(texts, trainer)
    return backend


def _train_subword_backend(
    texts: list[str], size: int, split_digits: bool, source_fields: Sequence[str] | None
) -> Tokenizer:
    """Byte-pair encoding over characters. A character outside the vocabulary is spelt in UTF-8 bytes."""
    backend = Tokenizer(models.BPE())
    field_normalizers = build_field_normalizers(source_fields)
    backend.normalizer = normalizers.Sequence([normalizers.NFC(), *field_normalizers, normalizers.Prepend(" ")])
    digit_span = r" ?\p{N}" if split_digits else r" ?\p{N}+"
    spans = [LETTER_SPAN, digit_span, f" ?[^{NON_SYMBOLS}{BOUNDARIES if source_fields else ''}]+", r"\s"]
    if source_fields:
        spans.insert(0, build_tag_pattern(source_fields))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(spans)), "isolated")
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)])

    # The trainer would break ties between rare characters at random, and a recipe must repeat its run.
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(" " + unicodedata.normalize("NFC", text))
    tags = _find_tags(backend, texts, source_fields)[: size // 2] if source_fields else []
    size -= len(tags)
    alphabet = _sort_by_frequency(counts)[:size]
    trainer = trainers.BpeTrainer(
        vocab_size=size, min_frequency=2, initial_alphabet=alphabet, limit_alphabet=len(alphabet), show_progress=False
    )
    backend.train_from_iterator(texts, trainer)

    trained_model = json.loads(backend.to_str())["model"]
    tokens = dict.fromkeys([*SPECIALS, *BYTES, *sorted(trained_model["vocab"], key=trained_model["vocab"].get), *tags])
    vocab = {token: index for index, token in enumerate(tokens)}
    merges = list(map(tuple, trained_model["merges"]))
    # ignore_merges looks a whole span up first, which keeps a tag in one piece.
    backend.model = models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True, ignore_merges=bool(tags))
    return backend


def _find_tags(backend: Tokenizer, texts: list[str], source_fields: Sequence[str]) -> list[str]:
    pattern = re.compile(build_tag_pattern(source_fields))
    counts = Counter(tag for text in texts for tag in pattern.findall(backend.normalizer.normalize_str(text)))
    return _sort_by_frequency(counts)


def _count_symbols(backend: Tokenizer, texts: Iterable[str]) -> Counter[str]:
    """The words or characters of the texts, as the vocabulary would spell them."""

    def split_text(text: str) -> list[str]:
        return [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(text)] if backend.pre_tokenizer else [text]

    normalized = map(backend.normalizer.normalize_str, texts) if backend.normalizer else texts
    if isinstance(backend.model, models.WordLevel):
        return Counter(chain.from_iterable(map(split_text, normalized)))
    counts: Counter[str] = Counter()
    for character, count in Counter(chain.from_iterable(normalized)).items():
        counts.update(dict.fromkeys("".join(split_text(character)), count))  # a space may become "▁"
    return counts


def _extend_backend(backend: Tokenizer, symbols: Counter[str]) -> Tokenizer:
    spec, vocab = json.loads(backend.to_str()), backend.get_vocab()
    unseen = [symbol for symbol in _sort_by_frequency(symbols) if symbol not in vocab]
    vocab |= {symbol: index for index, symbol in enumerate(unseen, max(vocab.values()) + 1)}
    if isinstance(backend.model, models.Unigram):  # a list of tokens and scores, in the order of their ids
        scored = spec["model"]["vocab"]
        min_score = min(score for _, score in scored)
        scored += [(token, min_score) for token in sorted(vocab, key=vocab.__getitem__) if vocab[token] >= len(scored)]
    else:
        spec["model"]["vocab"] = vocab
    return Tokenizer.from_str(json.dumps(spec))


def _sort_by_frequency(counts: Counter[str]) -> list[str]:
    return sorted(counts, key=lambda symbol: (-counts[symbol], symbol))
