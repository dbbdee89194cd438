"""Which batches a process trains on, and the data loader that can resume in the middle of an epoch."""

from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from ...data.batching import BatchSampler, is_arrow_dataset
from ...data.packing import PackingPlan, plan_packing
from .arguments import PostNormTrainingArguments


class ResumableDataLoader(DataLoader):
    """Skips the batches before a checkpoint in the sampler, without loading them."""

    batch_sampler: BatchSampler  # type: ignore[assignment]
    resume_batch_index = 0

    def set_epoch(self, epoch: int) -> None:
        self.batch_sampler.epoch, self.batch_sampler.start_index = epoch, self.resume_batch_index
        self.resume_batch_index = 0


def plan_batches(
    args: PostNormTrainingArguments, lengths: np.ndarray, max_tokens: int | None, batch_size: int, can_pack: bool = True
) -> tuple[BatchSampler, PackingPlan | None]:
    """The sampler, and the packing plan if its indices are packed rows and not pairs."""
    should_pack = args.sequence_packing
    if should_pack is None:
        should_pack = args.device.type == "cuda" and not args.noise
    packing = plan_packing(lengths, max_tokens, batch_size) if should_pack and can_pack else None
    order = args.seed if args.data_seed is None else args.data_seed, args.world_size, args.process_index
    return packing.build_sampler(*order) if packing else BatchSampler(lengths, max_tokens, batch_size, *order), packing


def has_fixed_examples(dataset: Any) -> bool:
    """Whether an example is the same at every access. Packing reads each one only once."""
    return isinstance(dataset, list) or is_arrow_dataset(dataset)
