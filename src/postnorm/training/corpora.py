"""A run's text: reading it, describing it, and turning it into token ids."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import islice
from typing import Any

import datasets
import numpy as np

from ..data.augmentation import LEXICON_SAMPLE_SIZE, MIN_PAIR_COUNT, Augmenter
from ..data.batching import get_pair_lengths
from ..data.blending import Blend
from ..data.columns import ReadOptions
from ..data.corpus import Corpus
from ..data.encoding import EncodedCorpus, encode_corpus
from ..data.mixture import Mixture
from ..data.pair_stream import Pair
from ..data.readers import Data
from ..data.text_profile import TextProfile
from ..errors import PostNormError
from ..text.lines import format_excerpt
from ..text.policy import MAX_POLICY_PAIRS, TextPolicy, build_text_policy
from ..text.sentences import are_single_sentences
from ..tokenization import PostNormTokenizer
from .config.defaults import SAMPLING_TEMPERATURE, TokenStatistics
from .config.resolution import CorpusFacts
from .config.schema import DataConfig, Settings
from .distillation import distill_corpus
from .pretrained import PretrainedModel
from .trainer.callbacks import log_info
from .trainer.validation import ValidationSet

PROFILE_SAMPLE_SIZE = 20_000  # pairs


@dataclass(frozen=True)
class TextData:
    mixture: Mixture
    train: Corpus  # one epoch, with language tags and repeats, before augmentation
    validation: Corpus
    is_distilled: bool
    replay: Mixture | None  # the pairs of replay_data

    @cached_property
    def facts(self) -> CorpusFacts:
        corpus = Corpus.concatenate(self.mixture.train)
        sample = corpus.sample_pairs(PROFILE_SAMPLE_SIZE)
        source = TextProfile.from_texts(sample.iter_texts("source"), corpus.source_fields)
        target = TextProfile.from_texts(sample.iter_texts("target"))
        source_lang, target_lang = corpus.languages
        return CorpusFacts(
            source=source,
            target=target,
            pair_count=len(corpus),
            corpus_count=len(self.mixture.train),
            languages=(source_lang, None if self.mixture.tags else target_lang),
            has_source_fields=bool(corpus.source_fields),
            has_replay_data=self.replay is not None,
            has_single_sentences=source.is_sentences
            and are_single_sentences(list(corpus.sample_pairs(2000).iter_texts("source")), source_lang),
        )


@dataclass(frozen=True)
class TokenizedData:
    tokenizer: PostNormTokenizer
    train: datasets.Dataset
    lengths: np.ndarray  # [pairs, 2], of `train`
    blend: Blend  # what the trainer reads: `train` and any extra pairs
    validation: ValidationSet
    config_fields: dict[str, Any]  # the facts about the text that the model's config records

    def compute_statistics(self, min_length_ratio: float) -> TokenStatistics:
        source, target = self.lengths.T
        upper_ratio = 1.25 * float(np.quantile((target - 10) / source, 0.999))
        length_ratio = max(upper_ratio, 1.5 * float(target.sum() / source.sum()), 1.5, min_length_ratio)
        return TokenStatistics(
            pair_count=len(self.lengths),
            token_count=int(self.lengths.sum()),
            max_length=int(self.lengths.max()),
            output_length_ratio=round(length_ratio, 2),
            has_extra_pairs=len(self.blend.lengths) > len(self.lengths),
            validation_token_count=int(self.validation.lengths.sum()),
            validation_max_length=int(self.validation.lengths.max()),
        )


def load_text_data(
    train: Data,
    valid: Data,
    replay_data: Data,
    settings: Settings,
    initial: PretrainedModel | None,
    teacher: PretrainedModel | None,
    token: str | None,
) -> TextData:
    options = build_read_options(settings, initial or teacher)
    if teacher and options.denoising:
        raise PostNormError("a teacher translates the sources of pairs, so it cannot be used with denoising")
    mixture = Mixture.load(train, valid, options, initial.languages if initial else [], token)
    if teacher and not settings.get("dry_run"):
        device = "cpu" if settings.get("use_cpu") else None
        mixture = replace(mixture, train=[distill_corpus(corpus, teacher, device) for corpus in mixture.train])
    temperature = settings.get("sampling_temperature", SAMPLING_TEMPERATURE)
    corpora = mixture.build_training_corpus(temperature), mixture.build_validation_corpus()
    return TextData(mixture, *corpora, teacher is not None, load_replay_data(replay_data, options, initial, token))


def load_replay_data(
    data: Data, options: ReadOptions, initial: PretrainedModel | None, token: str | None
) -> Mixture | None:
    if data is None:
        return None
    if initial is None:
        raise PostNormError("--replay_data needs --init_from. To train a new model on two corpora, repeat --train.")
    # The options that describe the layout of the training files do not describe these.
    return Mixture.load(
        data, None, build_read_options({"filter_pairs": options.filter_pairs}, initial), initial.languages, token
    )


def build_read_options(settings: Settings, reference: PretrainedModel | None) -> ReadOptions:
    """The direction and the columns of the `reference` model apply, unless `settings` give them."""
    options = ReadOptions(**{one.name: settings[one.name] for one in fields(ReadOptions) if one.name in settings})
    if reference is None:
        return options
    config = reference.model.config.to_dict()
    # A model with tags has no one target language. OPUS-MT records a language family there.
    return options.apply_model_config(config | {"target_lang": None} if reference.languages else config)


def tokenize_data(
    text: TextData, config: DataConfig, tokenizer: PostNormTokenizer, initial: PretrainedModel | None, seed: int
) -> TokenizedData:
    policy = build_policy(text, config, tokenizer, initial)
    corpus = text.train
    if policy.is_augmented and initial is None:
        parts = [augment_corpus(part, policy, seed) for part in text.mixture.train]
        corpus = replace(text.mixture, train=parts).build_training_corpus(
            config.sampling_temperature or SAMPLING_TEMPERATURE
        )
    train, validation = encode_corpus(corpus, tokenizer), encode_corpus(text.validation, tokenizer)
    log_corpus("Training", text.train, train, config.max_length, example_count=3)
    log_corpus("Validation", text.validation, validation, config.max_length, example_count=0)

    config_fields: dict[str, Any] = {"split_sentences": config.split_sentences, "text_policy": policy.to_dict()}
    config_fields |= {"source_fields": text.train.source_fields, "data_columns": text.train.data_columns}
    languages = {"source_lang": config.source_lang, "target_lang": config.target_lang}
    replaces_direction = config.denoising or text.mixture.tags  # otherwise an unknown language is the initial model's
    config_fields |= {name: language for name, language in languages.items() if language or replaces_direction}
    validation_set = ValidationSet.from_corpus(text.validation, validation)
    lengths = get_pair_lengths(train.dataset)
    return TokenizedData(
        tokenizer, train.dataset, lengths, Blend(train.dataset, lengths), validation_set, config_fields
    )


def build_policy(
    text: TextData, config: DataConfig, tokenizer: PostNormTokenizer, initial: PretrainedModel | None
) -> TextPolicy:
    """How translation treats letter case and spans, and whether training is augmented to match."""
    facts = text.facts
    is_sentences = (
        config.is_sentences and facts.source.is_sentences and facts.target.is_sentences and not facts.has_source_fields
    )
    if initial:
        is_augmented = (initial.model.config.text_policy or {}).get("is_augmented", False)
    else:
        can_copy = is_sentences and tokenizer.is_subwords and tokenizer.target.is_subwords and not config.denoising
        is_augmented = config.augment_data and can_copy and facts.pair_count >= MIN_PAIR_COUNT
    pairs = list(Corpus.concatenate(text.mixture.train).sample_pairs(MAX_POLICY_PAIRS).iter_pairs())
    return build_text_policy(pairs, is_sentences=is_sentences, is_augmented=is_augmented, is_fine_tuning=bool(initial))


def augment_corpus(corpus: Corpus, policy: TextPolicy, seed: int) -> Corpus:
    def generate_pairs() -> Iterable[Pair]:
        augmenter = Augmenter(list(corpus.sample_pairs(LEXICON_SAMPLE_SIZE).iter_pairs()), policy, seed)
        return augmenter.augment_pairs(corpus.iter_pairs())

    return corpus.rewrite_pairs(("augmented", seed, policy.to_dict()), generate_pairs)


def log_corpus(name: str, corpus: Corpus, encoded: EncodedCorpus, max_length: int, example_count: int) -> None:
    counts = {
        f"skipped as over {max_length:,} tokens": encoded.too_long_count,
        "token(s) unknown to the vocabulary": encoded.unknown_token_count,
    }
    notes = [*corpus.format_notes(), *(f"{count:,} {description}" for description, count in counts.items() if count)]
    log_info("; ".join([f"{name} data: {len(encoded.dataset):,} pairs", *notes]))
    for source, target in islice(corpus.iter_pairs(), example_count):
        log_info(f"  {format_excerpt(source)} → {format_excerpt(target)}")
