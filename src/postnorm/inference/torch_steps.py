"""A search's steps through the model's own layers, on any device and in any of torch's precisions."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.batching import pad_rows
from ..modeling import PostNormForConditionalGeneration
from ..modeling.cache import KeysValues
from ..modeling.masks import build_segment_mask
from ..modeling.metadata import AttentionMetadata, attend_with_sdpa
from .batch import TOKEN, WRITER, Batch
from .search_config import SearchConfig

CPU_ENCODER_TOKENS, GPU_ENCODER_TOKENS = 2048, 16384  # in one call
CPU_LOGIT_COUNT = 2**21  # held at once, so that they stay in the processor's cache
TOPK_GROUP_SIZE = 32
MIN_EAGER_SENTENCES = 16  # from this batch size, a CPU is faster with eager attention than with sdpa


@dataclass
class SlotCache:
    """One layer's keys and values: [sentences, heads, keys, d]. A sentence's beams are its queries."""

    keys: Tensor
    values: Tensor
    write_indices: tuple[Tensor | slice, Tensor] | None = None  # each beam's slot and key; None: read-only

    def read_if_complete(self) -> KeysValues | None:
        return (self.keys, self.values) if self.write_indices is None else None

    def append(self, k: Tensor, v: Tensor) -> KeysValues:
        self.keys.transpose(1, 2)[self.write_indices] = k.transpose(1, 2)
        self.values.transpose(1, 2)[self.write_indices] = v.transpose(1, 2)
        return self.keys, self.values


class TorchBackend:
    worker_count = 1  # torch spreads each product over the cores

    def __init__(self, model: PostNormForConditionalGeneration) -> None:
        self.model, config = model, model.config
        self.device, self.dtype, self.head_count = model.device, model.dtype, config.num_heads
        assert config.d_k and config.d_v
        self.head_widths = config.d_k, config.d_v
        self.is_cpu = self.device.type == "cpu"
        self.max_rows = 512 if self.is_cpu else 4096
        position_bytes = config.decoder_layers * 2 * self.head_count * max(self.head_widths) * self.dtype.itemsize
        self.max_cached_positions = (2**28 if self.is_cpu else 2**31) // position_bytes

    def allocate_cache(self, slots: int, positions: int) -> Tensor:
        """[slots, layers, positions, key or value, heads, d], but with each head's positions contiguous, as attention
        reads them. Zeros, since a NaN would pass through any mask.
        """
        shape = 2, self.model.config.decoder_layers, slots, self.head_count, positions, max(self.head_widths)
        if self.is_cpu:  # NumPy uses huge pages, and commits them on first use
            zeros = torch.from_numpy(np.zeros(shape, f"i{self.dtype.itemsize}")).view(self.dtype)
        else:
            zeros = torch.zeros(shape, device=self.device, dtype=self.dtype)
        return zeros.permute(2, 1, 4, 0, 3, 5)

    def split_cache(self, cache: Tensor, write_indices: Any = None) -> list[SlotCache]:
        keys, values = cache.permute(3, 1, 0, 4, 2, 5)
        layers = zip(keys[..., : self.head_widths[0]], values[..., : self.head_widths[1]], strict=True)
        return [SlotCache(*layer, write_indices) for layer in layers]

    @torch.inference_mode()
    def encode_sources(self, sources: list[list[int]], memory: Tensor) -> None:
        start, token_budget = 0, CPU_ENCODER_TOKENS if self.is_cpu else GPU_ENCODER_TOKENS
        while start < len(sources):
            end = min(start + max(token_budget // len(sources[start]), 1), len(sources))
            ids = pad_rows(sources[start:end], self.model.config.pad_token_id).to(self.device)
            self.encode_ids(ids, memory[start:end, :, : ids.shape[1]])
            start = end

    def encode_ids(self, ids: Tensor, memory: Tensor) -> None:
        """Run the encoder, and write each decoder layer's cross-attention keys and values into `memory`."""
        encoded = self.model.model.encoder(ids).last_hidden_state
        layer: Any
        for layer, cache in zip(self.model.model.decoder.layers, self.split_cache(memory), strict=True):
            attention = layer.cross_attention
            cache.keys.copy_(attention.split_heads(attention.k_proj(encoded)))
            cache.values.copy_(attention.split_heads(attention.v_proj(encoded)))

    def run_decoder(
        self,
        tokens: Tensor,
        positions: Tensor,
        metadata: tuple[AttentionMetadata, AttentionMetadata],
        self_caches: list[SlotCache],
        cross_caches: list[SlotCache],
    ) -> Tensor:
        """[sentences, beams] -> [sentences * beams, d_model]"""
        decoder = self.model.model.decoder
        x = decoder.positional_encoding(decoder.embed_tokens(tokens), positions)
        for layer, *caches in zip(decoder.layers, self_caches, cross_caches, strict=True):
            x = layer(x, None, *metadata, *caches)
        return x.flatten(0, 1)

    @torch.inference_mode()
    def decode_step(self, batch: Batch, config: SearchConfig) -> tuple[np.ndarray, np.ndarray]:
        size, num_beams = len(batch.sentences), config.num_beams
        slots, positions, lengths = np.arange(size), batch.positions[:size], batch.source_lengths[:size]
        position_count, source_length = positions.max() + 1, lengths.max()
        is_on_path = batch.paths[:size, :, :position_count, WRITER, None] == np.arange(num_beams)
        is_on_path &= (np.arange(position_count) <= positions[:, None])[:, None, :, None]

        def to_device(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(self.device)

        is_eager = self.is_cpu and size >= MIN_EAGER_SENTENCES and self.dtype == torch.float32
        kernel = None if is_eager else attend_with_sdpa
        self_visible = to_device(is_on_path).view(size, 1, num_beams, -1)
        cross_visible = build_segment_mask(None, to_device(np.arange(source_length) < lengths[:, None]))
        write_indices = to_device(slots[:, None]), to_device(positions[:, None] * num_beams + np.arange(num_beams))
        x = self.run_decoder(
            to_device(batch.paths[slots, :, positions, TOKEN]),
            to_device(positions[:, None]),
            (AttentionMetadata(self_visible, kernel), AttentionMetadata(cross_visible, kernel)),
            self.split_cache(batch.cache[:size, :, : position_count * num_beams], write_indices),
            self.split_cache(batch.memory[:size, :, :source_length]),
        )

        chunk_rows = max(CPU_LOGIT_COUNT // self.model.config.vocab_size, 128) if self.is_cpu else len(x)
        suppressed, candidates = to_device(config.suppress_tokens), []
        for start in range(0, len(x), chunk_rows):
            rows = slice(start, start + chunk_rows)
            log_probs = compute_log_probs(self.model.lm_head(x[rows]).float(), suppressed, config)
            candidates.append(select_top_tokens(log_probs, config.num_candidates))
            if batch.requested_tokens is not None and batch.requested_log_probs is not None:
                ids = to_device(batch.requested_tokens.reshape(len(x), -1)[rows])
                batch.requested_log_probs.reshape(len(x), -1)[rows] = log_probs.gather(1, ids).cpu().numpy()
        scores, tokens = (torch.cat(parts).view(size, num_beams, -1) for parts in zip(*candidates, strict=True))
        return scores.cpu().numpy(), tokens.cpu().numpy()


def compute_log_probs(logits: Tensor, suppressed: Tensor, config: SearchConfig) -> Tensor:
    """In place. If the search needs no scores, the result is not normalised."""
    if config.renormalize_logits:
        logits.index_fill_(1, suppressed, -torch.inf)
    log_probs = torch.log_softmax(logits, 1, out=logits) if config.needs_log_probs else logits
    return log_probs.index_fill_(1, suppressed, -torch.inf)


def select_top_tokens(log_probs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`log_probs.topk(count)`. topk is slow and amax is not: the best tokens are in the groups with the best maxima."""
    row_count, vocab_size = log_probs.shape
    group_count, device = vocab_size // TOPK_GROUP_SIZE, log_probs.device
    if count == 1 and not log_probs.is_cpu:
        return log_probs.max(1, keepdim=True)
    if group_count < 2 * count or row_count * vocab_size < (2**15 if log_probs.is_cpu else 2**21):
        return log_probs.topk(count)
    grouped_size = group_count * TOPK_GROUP_SIZE
    groups = log_probs[:, :grouped_size].view(row_count, TOPK_GROUP_SIZE, group_count).amax(1).topk(count).indices
    ids = (groups[:, :, None] + group_count * torch.arange(TOPK_GROUP_SIZE, device=device)).flatten(1)
    ids = torch.cat([ids, torch.arange(grouped_size, vocab_size, device=device).expand(row_count, -1)], 1)
    best, indices = log_probs.gather(1, ids).topk(count)
    return best, ids.gather(1, indices)
