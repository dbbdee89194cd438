"""The pairs that a run trains on besides the user's: replayed, synthetic, or labelled by an ensemble."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from random import Random

from ..data.blending import Example, Examples, blend_examples
from ..data.synthesis.generation import PairGenerator, build_pair_generator
from ..errors import PostNormError
from ..text.fields import TAG_FIELD, parse_source_line
from ..text.lines import normalize_text, read_lines
from ..tokenization.source_fields import BOUNDARIES
from .config.schema import DataConfig
from .corpora import TextData, TokenizedData
from .labelling import label_sources
from .pretrained import PretrainedModel
from .replay import Replay, generate_replay, load_replay
from .trainer.callbacks import log_info

MAX_SYNTHETIC_COUNT = 90_000
SYNTHETIC_PER_PAIR = 120
MAX_ALIGNED_PAIRS = 20_000
LABELLED_FRACTION = 0.5  # of a student's tokens, if there are no synthetic pairs to replace
MAX_UNLABELLED_LINES = 1_000_000


@dataclass(frozen=True)
class ExtraPairs:
    text: TextData
    data: TokenizedData  # with no extra pairs
    config: DataConfig
    initial: PretrainedModel | None
    seed: int
    device: str | None

    @cached_property
    def replay(self) -> Replay | None:
        if self.initial is None or not self.config.replay_fraction:
            return None
        if self.text.replay:
            return load_replay(self.text, self.data.tokenizer)
        return generate_replay(self.initial, self.data.train, self.seed, self.device)

    @cached_property
    def pair_generator(self) -> PairGenerator | None:
        tokenizer, has_tags = self.data.tokenizer, TAG_FIELD in (self.text.train.source_fields or ())
        if not self.config.synthetic_fraction or self.text.mixture.tags or (has_tags and not tokenizer.is_joint):
            return None
        tag_ids = {index for token, index in tokenizer.get_vocab().items() if token[0] in BOUNDARIES or len(token) > 1}
        step = len(self.data.train) // MAX_ALIGNED_PAIRS + 1
        examples = self.data.train.select(range(0, len(self.data.train), step)).to_list()
        return build_pair_generator(examples, tag_ids if has_tags else None, tokenizer.bos_token_id)

    def generate_examples(self, seed: int) -> list[Example]:
        assert self.pair_generator
        rng, tokenizer = Random(seed), self.data.tokenizer
        pairs = (
            self.pair_generator(rng) for _ in range(min(SYNTHETIC_PER_PAIR * len(self.data.train), MAX_SYNTHETIC_COUNT))
        )
        eos_id, limit = tokenizer.eos_token_id, tokenizer.model_max_length
        examples = ({"input_ids": [*source, eos_id], "labels": [*target, eos_id]} for source, target in pairs)
        return [example for example in examples if max(map(len, example.values())) <= limit]

    def blend_for_training(self) -> TokenizedData:
        if self.replay:
            origin = "the initial model's own outputs" if self.replay.is_synthetic else "--replay_data"
            return self.blend(self.replay.examples, self.config.replay_fraction, f"replayed from {origin}")
        if self.pair_generator:
            examples = self.generate_examples(self.seed)
            return self.blend(examples, self.config.synthetic_fraction, "synthetic, made from pieces of the real pairs")
        return self.data

    def blend_for_student(self, members: Sequence[PretrainedModel], unlabelled: list[list[int]]) -> TokenizedData:
        """The members label the user's unlabelled sources, and synthetic ones or else the training sources."""
        if self.pair_generator:
            marker_id, examples = self.data.tokenizer.bos_token_id, self.generate_examples(self.seed + 1)
            distinct = dict.fromkeys(tuple(i for i in example["input_ids"] if i != marker_id) for example in examples)
            sources, fraction = list(map(list, distinct)), self.config.synthetic_fraction
        else:
            sources, fraction = self.data.train[:]["input_ids"], LABELLED_FRACTION
        examples = label_sources(members, unlabelled + sources, self.device)
        return self.blend(examples, fraction, f"labelled by the {len(members)} members") if examples else self.data

    def blend(self, examples: Examples, fraction: float | None, description: str) -> TokenizedData:
        assert fraction
        log_info(f"Extra pairs, {fraction:.0%} of the training tokens: {len(examples):,} {description}")
        return replace(self.data, blend=blend_examples(self.data.train, examples, fraction))

    def read_unlabelled_sources(self, path: str | Path | None) -> list[list[int]]:
        """One source on each line, as for translating. Blank lines and those over the length limit are skipped."""
        if path is None:
            return []
        if self.config.ensemble_size == 1:
            raise PostNormError("--unlabelled_data is labelled by an ensemble, so it needs --ensemble_size 2 or more")
        texts = []
        for number, line in enumerate(read_lines(Path(path).expanduser()), 1):
            if number > MAX_UNLABELLED_LINES:
                raise PostNormError(f"{path} is over the limit of {MAX_UNLABELLED_LINES:,} unlabelled lines")
            try:
                texts.append(normalize_text(parse_source_line(line, self.text.train.source_fields)))
            except PostNormError as error:
                raise PostNormError(f"{path}, line {number}: {error}") from None
        encodings = self.data.tokenizer.backend_tokenizer.encode_batch_fast(list(filter(None, texts)))
        return [encoding.ids for encoding in encodings if len(encoding) <= self.config.max_length]
