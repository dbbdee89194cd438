"""A run's tokenizer: a new one, or that of the initial model with the corpus's unseen symbols."""

from collections.abc import Iterator
from pathlib import Path

from ..data.cache import get_or_build_entry, hash_tokenizer
from ..data.corpus import Corpus
from ..data.mixture import Mixture
from ..errors import wrap_value_errors
from ..tokenization import PostNormTokenizer, extend_tokenizer, train_tokenizer
from ..tokenization.language_tags import add_language_tags
from .config.schema import DataConfig
from .pretrained import PretrainedModel
from .trainer.callbacks import log_info

SUBWORD_SAMPLE_SIZE = 200_000  # pairs: more would change few merges
MAX_TOKEN_CHARACTERS = 30  # a text of more than max_length times this is certain to be skipped


def load_tokenizer(directory: Path) -> PostNormTokenizer:
    return PostNormTokenizer.from_pretrained(directory)


def build_tokenizer(mixture: Mixture, config: DataConfig, initial: PretrainedModel | None) -> PostNormTokenizer:
    corpus = Corpus.concatenate(mixture.train)
    tokenizer = extend_initial_tokenizer(corpus, config, initial) if initial else train_new_tokenizer(corpus, config)
    add_language_tags(tokenizer, mixture.tags)
    if mixture.tags:
        log_info(f"Target languages: {', '.join(mixture.tags)}")
    return tokenizer


def train_new_tokenizer(corpus: Corpus, config: DataConfig) -> PostNormTokenizer:
    options = {
        "kind": config.source_tokens,
        "target_kind": config.target_tokens,
        "joint": config.joint_vocabulary,
        "vocab_size": config.source_vocab_size or config.vocab_size,
        "target_vocab_size": config.vocab_size,
        "model_max_length": config.max_length,
        "split_digits": config.split_digits,
        "source_fields": corpus.source_fields,
    }

    def iter_texts(side: str, kind: str | None) -> Iterator[str]:
        # Subwords can encode any text. A closed vocabulary must see every symbol.
        sample = corpus.sample_pairs(SUBWORD_SAMPLE_SIZE) if kind == "subwords" else corpus
        return (text for text in sample.iter_texts(side) if len(text) <= MAX_TOKEN_CHARACTERS * config.max_length)

    def write_tokenizer(directory: Path) -> None:
        texts = iter_texts("source", config.source_tokens), iter_texts("target", config.target_tokens)
        with wrap_value_errors():
            tokenizer = train_tokenizer(*texts, **options)  # type: ignore[arg-type]
        tokenizer.save_pretrained(directory)

    return load_tokenizer(get_or_build_entry(("tokenizer", corpus.fingerprint, options), write_tokenizer))


def extend_initial_tokenizer(corpus: Corpus, config: DataConfig, initial: PretrainedModel) -> PostNormTokenizer:
    original = initial.tokenizer
    original.model_max_length = config.max_length

    def write_tokenizer(directory: Path) -> None:
        extend_tokenizer(original, corpus.iter_texts("source"), corpus.iter_texts("target")).save_pretrained(directory)

    key = "extended", corpus.fingerprint, hash_tokenizer(original)
    extended = load_tokenizer(get_or_build_entry(key, write_tokenizer))
    added_count = (
        len(extended) - len(original) + (0 if original.is_joint else len(extended.target) - len(original.target))
    )
    if added_count:
        log_info(f"Added {added_count:,} unseen symbol(s) to the vocabulary")
    return extended
