"""The corruption of the denoising objective: span masking and local shuffling."""

import torch
from torch import Tensor

SHUFFLE_WINDOW = 3  # a token moves by fewer than this many positions


def add_noise(
    ids: Tensor, mask_rate: float, mask_id: int, pad_id: int, generator: torch.Generator | None = None
) -> dict[str, Tensor]:
    """Mask `mask_rate` of each row's tokens, with one mask token for each span, and shuffle locally. <eos> stays last.

    A mask token does not reveal its span's length, and the order is unreliable, so copying is not enough.
    """
    draws, jitter = torch.rand((2, *ids.shape), generator=generator).to(ids.device)
    positions, lengths = torch.arange(ids.shape[1], device=ids.device), (ids != pad_id).sum(1, keepdim=True)
    is_text = positions < lengths - 1

    is_start = draws < 1 - (1 - mask_rate) ** 0.5  # each start masks two tokens, and adjacent spans merge
    is_masked = (is_start | is_start.roll(1, 1)) & is_text
    is_kept = (positions < lengths) & ~(is_masked & is_masked.roll(1, 1))
    sort_keys = (positions + SHUFFLE_WINDOW * jitter.where(is_text, 1.0)).where(is_kept, torch.inf)
    ids = ids.masked_fill(is_masked, mask_id).masked_fill(~is_kept, pad_id)
    ids = ids.gather(1, sort_keys.argsort(dim=1, stable=True))[:, : int(is_kept.sum(1).max())]
    return {"input_ids": ids, "attention_mask": ids != pad_id}
