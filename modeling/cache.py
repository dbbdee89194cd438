"""The keys and values that decoding keeps between steps, as one attention sublayer sees them."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor
from transformers import EncoderDecoderCache

KeysValues = tuple[Tensor, Tensor]  # each [batch, heads, keys, d]


class LayerCache(Protocol):
    def read_if_complete(self) -> KeysValues | None:
        """The stored keys and values, or None if this step adds to them."""

    def append(self, k: Tensor, v: Tensor) -> KeysValues:
        """Store this step's keys and values, and return those of all positions."""


@dataclass
class SelfAttentionCache:
    cache: EncoderDecoderCache
    layer_index: int

    def read_if_complete(self) -> None:
        return None

    def append(self, k: Tensor, v: Tensor) -> KeysValues:
        return self.cache.self_attention_cache.update(k, v, self.layer_index)


@dataclass
class CrossAttentionCache:
    """The source never changes, so it is projected once."""

    cache: EncoderDecoderCache
    layer_index: int

    def read_if_complete(self) -> KeysValues | None:
        if not self.cache.is_updated.get(self.layer_index):
            return None
        layer = self.cache.cross_attention_cache.layers[self.layer_index]
        return layer.keys, layer.values

    def append(self, k: Tensor, v: Tensor) -> KeysValues:
        self.cache.is_updated[self.layer_index] = True
        return self.cache.cross_attention_cache.update(k, v, self.layer_index)


def get_layer_caches(cache: EncoderDecoderCache | None, layer_index: int) -> tuple[LayerCache | None, ...]:
    """One decoder layer's views of transformers' cache: for self-attention and for cross-attention."""
    if cache is None:
        return None, None
    return SelfAttentionCache(cache, layer_index), CrossAttentionCache(cache, layer_index)
