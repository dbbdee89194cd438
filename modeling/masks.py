"""Attention masks and positions, derived from segment ids.

Segment ids are [batch, length]: 0 is padding, and the tokens of one sequence share a positive id. A padded batch has
one sequence in each row, so its segment ids are its boolean attention mask. A packed batch has several, numbered with
integers. None means that there is no padding.

A mask is boolean and is named `visible`: True means that the query may attend to the key.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad


def resolve_segment_ids(
    segment_ids: Tensor | None, attention_mask: Tensor | None, input_ids: Tensor | None = None, pad_token_id: int = 0
) -> Tensor | None:
    """The segment ids from whichever argument is given. `input_ids` has its padding masked even without a mask."""
    if segment_ids is not None:
        return segment_ids
    if attention_mask is not None:
        return attention_mask.bool()
    return None if input_ids is None else input_ids != pad_token_id


def is_packed(segment_ids: Tensor | None) -> bool:
    return segment_ids is not None and segment_ids.dtype != torch.bool


def find_segment_starts(segment_ids: Tensor) -> Tensor:
    """True at the first token of each run of equal ids, and at the start of each row."""
    return pad(segment_ids[:, 1:] != segment_ids[:, :-1], (1, 0), value=True)


def compute_position_ids(segment_ids: Tensor) -> Tensor:
    """[batch, length]: each token's index within its own sequence."""
    if not is_packed(segment_ids):
        return (segment_ids.cumsum(-1) - 1).clamp(min=0)
    indices = torch.arange(segment_ids.shape[1], device=segment_ids.device)
    return indices - (indices * find_segment_starts(segment_ids)).cummax(-1).values


def build_segment_mask(query_ids: Tensor | None, key_ids: Tensor | None) -> Tensor | None:
    """[batch, 1, queries or 1, keys]: a query sees the keys of its own sequence."""
    if key_ids is None:
        return None
    if query_ids is None or not (is_packed(query_ids) or is_packed(key_ids)):
        return key_ids[:, None, None, :] != 0
    return match_segments(query_ids, key_ids)


def match_segments(query_ids: Tensor, key_ids: Tensor) -> Tensor:
    queries, keys = query_ids[:, None, :, None], key_ids[:, None, None, :]
    return (queries == keys) | (queries == 0)  # fused kernels can return NaN for a query that sees no key


def build_causal_mask(query_indices: Tensor, key_count: int, segment_ids: Tensor | None) -> Tensor:
    """[batch or 1, 1, queries, keys]: a query sees itself and the earlier tokens of its own sequence."""
    key_indices = torch.arange(key_count, device=query_indices.device)
    visible = (key_indices <= query_indices[:, None])[None, None]
    if segment_ids is None:
        return visible
    segment_ids = pad(segment_ids, (0, key_count - segment_ids.shape[1]))  # a static cache has unused keys
    return visible & match_segments(segment_ids[:, query_indices], segment_ids)


def mark_from_first(flags: Tensor) -> Tensor:
    """True from each row's first True to its end."""
    return flags.cumsum(-1) > 0


def mark_up_to_last(flags: Tensor) -> Tensor:
    """True from the start of each row to its last True."""
    return mark_from_first(flags.flip(-1)).flip(-1)
