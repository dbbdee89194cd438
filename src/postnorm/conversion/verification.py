"""Verifying a converted or exported model against the original."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..errors import PostNormError
from ..modeling import PostNormConfig

TOLERANCE = 1e-3  # float32 rounding errors are far smaller than this, and those of a wrong weight far larger
SOURCE_LENGTHS, TARGET_LENGTH = (17, 2, 9), 11


@dataclass(frozen=True)
class ConversionResult:
    """A finished conversion or export."""

    output_dir: Path
    difference: float  # the largest that the verification measured, in a logit or a log-probability

    def __str__(self) -> str:
        return f"Wrote {self.output_dir}. Its scores are within {self.difference:.1e} of the original's."


def build_probe_batch(config: PostNormConfig) -> dict[str, Tensor]:
    """Arguments for a forward pass: random tokens, with sources of several lengths in one padded batch."""
    generator = torch.Generator().manual_seed(0)
    special_ids = torch.tensor([config.pad_token_id, config.eos_token_id, config.decoder_start_token_id])

    def sample_token_ids(vocab_size: int, length: int) -> Tensor:
        ids = torch.arange(vocab_size)
        ids = ids[~torch.isin(ids, special_ids)]
        return ids[torch.randint(len(ids), (len(SOURCE_LENGTHS), length), generator=generator)]

    is_token = torch.arange(max(SOURCE_LENGTHS)) < torch.tensor(SOURCE_LENGTHS)[:, None]
    source = sample_token_ids(config.source_vocab_size or config.vocab_size, max(SOURCE_LENGTHS))
    target = sample_token_ids(config.vocab_size, TARGET_LENGTH)
    target[:, 0] = config.decoder_start_token_id
    return {
        "input_ids": source.masked_fill(~is_token, config.pad_token_id),
        "attention_mask": is_token.long(),
        "decoder_input_ids": target,
    }


@torch.no_grad()
def compute_logits(model: PreTrainedModel, batch: dict[str, Tensor]) -> Tensor:
    return model(**batch, use_cache=False).logits


def compare_scores(actual: Tensor, expected: Tensor) -> float:
    """Return the largest difference between two models' scores, or raise an error if it exceeds TOLERANCE."""
    difference = float((actual - expected).where(actual != expected, 0).abs().max())  # a bias may be -inf in both
    if not torch.allclose(actual, expected, atol=TOLERANCE):
        raise PostNormError(f"the result's scores differ from the original's by {difference:.2g}. Nothing was written.")
    return difference
