"""The trainer of `postnorm train`. Validation takes its loss from Trainer, and its text from Translator's search."""

import sys
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import datasets
import numpy as np
import torch

from ...data.batching import get_pair_lengths, pad_rows
from ...data.corpus import Corpus
from ...data.encoding import EncodedCorpus
from ...evaluation.scores import METRIC_NAMES, compute_scores
from ...inference.translator import Translator
from ...text.lines import normalize_text
from .callbacks import CheckpointCallback, ValidationInterrupt
from .distributed import all_gather_objects
from .trainer import PostNormTrainer

PENDING_VALIDATION_FILE = "validation_pending"  # in a checkpoint: its step's validation was interrupted
COLLAPSE_THRESHOLD = 0.9


@dataclass(frozen=True)
class ValidationSet:
    """The validation pairs, sorted by source length."""

    dataset: datasets.Dataset
    lengths: np.ndarray
    sources: Sequence[str]
    targets: Sequence[str]

    @classmethod
    def from_corpus(cls, corpus: Corpus, encoded: EncodedCorpus) -> Self:
        lengths = get_pair_lengths(encoded.dataset)
        pairs = [
            pair for pair, is_encoded in zip(corpus.iter_pairs(), encoded.is_within_limit, strict=True) if is_encoded
        ]
        order = np.argsort(lengths[:, 0], kind="stable")
        sources, targets = zip(*(pairs[index] for index in order), strict=True)
        return cls(encoded.dataset.select(order, keep_in_memory=True), lengths[order], sources, targets)

    def is_collapsed(self, outputs: Sequence[str]) -> bool:
        """Whether nearly all of `outputs` are one text, although the targets are not."""
        output_share, target_share = (max(Counter(texts).values()) / len(texts) for texts in (outputs, self.targets))
        return len(set(self.sources)) >= 5 and output_share >= COLLAPSE_THRESHOLD > 2 * target_share


class ValidatingTrainer(PostNormTrainer):
    """A stop signal interrupts a validation at once. The resumed run repeats that validation, so it stays exact."""

    def __init__(
        self, *args: Any, validation_set: ValidationSet, saves_periodically: bool, epochs_per_pass: int, **options: Any
    ) -> None:
        super().__init__(*args, eval_dataset=validation_set.dataset, **options)
        self.validation_set = validation_set
        self.epochs_per_pass = epochs_per_pass  # how many times its training set holds each real pair
        self.checkpoint_callback = CheckpointCallback(saves_periodically)
        metric = self.args.metric_for_best_model.removeprefix("eval_")
        self.metric_names: Collection[str] = sorted({metric, "exact_match"} - {"loss"})
        self.num_beams = self.args.generation_num_beams or 1
        self.validation_outputs: list[str] = []  # of the latest validation

    def train(self, resume_from_checkpoint: Any = None, *others: Any, **options: Any) -> Any:
        if resume_from_checkpoint:
            self.args.eval_on_start = Path(resume_from_checkpoint, PENDING_VALIDATION_FILE).exists()
        return super().train(resume_from_checkpoint, *others, **options)

    def set_initial_training_values(self, *args: Any, **options: Any) -> Any:
        """Only `state.max_steps` ends the loop, since a timed run can raise it past the planned number of epochs."""
        _, *others = super().set_initial_training_values(*args, **options)
        return sys.maxsize, *others

    def evaluate(self, *args: Any, **options: Any) -> dict[str, float]:
        try:
            return super().evaluate(*args, **options)
        except ValidationInterrupt:
            if self.is_in_train and self.state.global_step > self.checkpoint_callback.saved_step:
                self.checkpoint_writers.append(lambda checkpoint: (checkpoint / PENDING_VALIDATION_FILE).touch())
                self._save_checkpoint(self.model_wrapped, None)
            raise

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **options: Any) -> Any:
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **options)
        self.validation_outputs = outputs = self.translate_validation_set()
        scores = compute_scores(self.validation_set.sources, outputs, self.validation_set.targets, self.metric_names)
        output.metrics.update({f"{metric_key_prefix}_{name}": scores[name] for name in METRIC_NAMES if name in scores})
        return output

    def translate_validation_set(self) -> list[str]:
        """Each process translates every `world_size`-th source."""
        args, sources = self.args, self.load_validation_sources()
        options = {"max_new_tokens": args.generation_max_length - 1} if args.generation_max_length else {}
        rows: list[list[int]] = []
        with self.checkpoint_callback.allow_interrupt(args):
            if own_sources := sources[args.process_index :: args.world_size]:
                rows = Translator(self.model, self.processing_class).search_ids(own_sources, self.num_beams, **options)
        shards = all_gather_objects(rows, args)
        rows = [shards[index % args.world_size][index // args.world_size] for index in range(len(sources))]
        texts = self.processing_class.target.backend_tokenizer.decode_batch(rows, skip_special_tokens=True)
        return [normalize_text(text) for text in texts]

    def load_validation_sources(self) -> list[list[int]]:
        sources = self.validation_set.dataset[:]["input_ids"]
        if not self.args.noise:
            return sources
        inputs = {"input_ids": pad_rows(sources, self.model.config.pad_token_id)}
        noised = self.apply_noise(inputs, torch.Generator().manual_seed(0))  # the same at every validation
        return [ids[mask].tolist() for ids, mask in zip(noised["input_ids"], noised["attention_mask"], strict=True)]
