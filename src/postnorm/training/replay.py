"""Fine-tuning that does not forget: earlier pairs to train on again, and a report of how far the model has moved.

Without earlier pairs, the initial model translates random sequences of its own vocabulary's words.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..data.blending import Example, Examples
from ..data.encoding import encode_corpus
from ..evaluation.scores import compute_scores
from ..inference.translator import Translator
from ..text.policy import BloomFilter
from ..text.tags import prepend_language_tag
from ..tokenization import PostNormTokenizer
from .corpora import TextData
from .labelling import label_sources
from .pretrained import PretrainedModel
from .trainer.callbacks import log_info

MAX_SYNTHETIC_COUNT = 10_000
SYNTHETIC_PER_PAIR = 2
PROBE_COUNT = 200  # pairs that are kept out of training, for the report
SOURCE_LENGTHS = 4, 16  # words
RANK_OFFSET = 20  # a word's probability is proportional to 1 / (its rank in the vocabulary + this)
COMMON_WORD_COUNT = 30
MIN_SHARED_FRACTION = 0.3
MAX_COPIED_FRACTION = 0.5


@dataclass(frozen=True)
class Replay:
    examples: Examples
    probes: list[Example]
    is_synthetic: bool


def load_replay(text: TextData, tokenizer: PostNormTokenizer) -> Replay:
    assert text.replay
    examples = encode_corpus(text.replay.build_training_corpus(1), tokenizer).dataset
    probes = encode_corpus(text.replay.build_validation_corpus().sample_pairs(PROBE_COUNT), tokenizer).dataset
    return Replay(examples, probes.to_list(), is_synthetic=False)


def generate_replay(initial: PretrainedModel, new_pairs: Any, seed: int, device: str | None) -> Replay | None:
    """None if the initial model's outputs would contradict `new_pairs`, because its task is another one."""
    count = min(SYNTHETIC_PER_PAIR * len(new_pairs), MAX_SYNTHETIC_COUNT)
    sources = generate_sources(initial, PROBE_COUNT + count, seed)
    probes = label_sources([initial], sources[:PROBE_COUNT], device)
    if not probes or not is_same_task(probes, new_pairs[:MAX_SYNTHETIC_COUNT]["labels"], initial.tokenizer):
        return None
    examples = label_sources([initial], sources[PROBE_COUNT:], device)
    return Replay(examples, probes, is_synthetic=True) if examples else None


def generate_sources(initial: PretrainedModel, count: int, seed: int) -> list[list[int]]:
    """Ids are in order of falling frequency. A joint vocabulary's target words are left out where they are known."""
    backend, rng = initial.tokenizer.backend_tokenizer, np.random.RandomState(seed)
    texts = backend.decode_batch([[index] for index in range(backend.get_vocab_size())])
    encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
    words = [text for index, text in enumerate(texts) if text.isalpha() and encodings[index].ids == [index]]
    if known_words := (initial.model.config.text_policy or {}).get("known_words"):
        source_words = BloomFilter.from_base64(known_words)
        words = [word for word in words if word.lower() in source_words and word.islower()]
    if not words:
        return []
    weights, lengths = 1 / (np.arange(len(words)) + RANK_OFFSET), rng.randint(*SOURCE_LENGTHS, count)
    groups = np.split(rng.choice(words, lengths.sum(), p=weights / weights.sum()), lengths.cumsum()[:-1])
    sentences = [" ".join(group) for group in groups]
    if any(map(str.isupper, texts)):
        sentences = [f"{sentence[0].upper()}{sentence[1:]}." for sentence in sentences]
    if languages := initial.languages:
        sentences = [prepend_language_tag(str(rng.choice(languages)), sentence) for sentence in sentences]
    return [encoding.ids for encoding in backend.encode_batch_fast(sentences)]


def is_same_task(probes: list[Example], new_targets: Iterable[list[int]], tokenizer: PostNormTokenizer) -> bool:
    """False for a model that copies, as after denoising, or whose commonest words are not in the new targets."""
    outputs = [tokenizer.target.decode(probe["labels"], skip_special_tokens=True).split() for probe in probes]
    sources = [tokenizer.decode(probe["input_ids"], skip_special_tokens=True).split() for probe in probes]
    copied_count = sum(word in source for source, output in zip(sources, outputs, strict=True) for word in output)
    common_words = Counter(word for output in outputs for word in output).most_common(COMMON_WORD_COUNT)
    new_words = {word for text in tokenizer.target.backend_tokenizer.decode_batch(new_targets) for word in text.split()}
    shared_count = sum(word in new_words for word, _ in common_words)
    is_copying = copied_count > MAX_COPIED_FRACTION * sum(map(len, outputs))
    return not is_copying and shared_count >= MIN_SHARED_FRACTION * len(common_words)


def report_drift(initial: PretrainedModel, model: Any, tokenizer: PostNormTokenizer, replay: Replay | None) -> None:
    log_info(f"The weights are {measure_weight_change(initial.model, model):.0%} of their norm from the initial ones.")
    if replay is None:
        return
    sources, decode = [probe["input_ids"] for probe in replay.probes], tokenizer.target.backend_tokenizer.decode_batch

    def compute_chrf(scored_model: Any, its_tokenizer: PostNormTokenizer) -> float:
        size = len(its_tokenizer)  # a later id is a symbol that fine-tuning added
        known = [[one if one < size else its_tokenizer.unk_token_id for one in source] for source in sources]
        outputs = decode(Translator(scored_model, its_tokenizer).search_ids(known, 1))
        references = decode([probe["labels"] for probe in replay.probes])
        return compute_scores(list(map(str, sources)), outputs, references, ["chrf"])["chrf"]

    score = compute_chrf(model, tokenizer)
    if replay.is_synthetic:
        log_info(
            f"On {len(sources)} random word sequences, its outputs have {score:.1f} chrF against the initial model's. "
            "--replay_data with earlier training pairs keeps more of the initial model's ability."
        )
    else:
        initial_score = compute_chrf(initial.model, initial.tokenizer)
        log_info(
            f"On {len(sources)} held-out pairs of --replay_data, chrF went from {initial_score:.1f} to {score:.1f}."
        )


@torch.no_grad()
def measure_weight_change(initial: torch.nn.Module, model: torch.nn.Module) -> float:
    """The norm of the change over the norm of the initial weights. Rows that were added to embeddings are left out."""
    pairs = list(zip(initial.parameters(), model.parameters(), strict=True))
    change = torch.nn.utils.get_total_norm([new[: len(old)].cpu() - old for old, new in pairs])
    return float(change / torch.nn.utils.get_total_norm([old for old, _ in pairs]))
