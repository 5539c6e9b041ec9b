"""The keys and values of the tokens so far, so that generating a token costs one position and not the whole text."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainkit.base.devices import to_device
from trainkit.models.lm import kernels
from trainkit.models.lm.attention import AttentionContext


class CachedAttention(AttentionContext):
    is_cache = True

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        return self.attend_fused(layer, q, torch.cat([k, v], dim=2))

    @abstractmethod
    def attend_fused(self, layer: int, q: Tensor, kv: Tensor) -> Tensor:
        """`kv` has the key heads and then the value heads. All tensors are (batch, time, heads, head size)."""


class _LayerCache(NamedTuple):
    """Views of one tensor."""

    fused: Tensor  # (batch, time, heads, head size), as it is written
    keys: Tensor  # (batch, heads, time, head size), as they are read
    values: Tensor


class KVCache(CachedAttention):
    """Holds up to `capacity` positions of one sequence, or of a batch of sequences of one length."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.state: Any = None  # in place of the layers, the cache object of a network from transformers
        self._layers: dict[int, _LayerCache] = {}

    def positions_of(self, tokens: Tensor) -> Tensor:
        return torch.arange(self.length, self.length + tokens.shape[1], device=tokens.device)

    def attend_fused(self, layer: int, q: Tensor, kv: Tensor) -> Tensor:
        return self.attend_at(self.length, layer, q, kv)

    def attend_at(self, start: int, layer: int, q: Tensor, kv: Tensor) -> Tensor:
        """Store `kv` from the position `start`, and attend to everything up to its end."""
        batch, time, _, size = q.shape
        stored = self._layers.get(layer) or self._allocate(layer, kv)
        stored.fused.narrow(1, start, time).copy_(kv)
        keys = stored.keys.narrow(2, 0, start + time)
        values = stored.values.narrow(2, 0, start + time)
        if time == 1:  # no mask is needed, so query heads that share a KV head can be passed as its positions
            grouped = q.reshape(batch, keys.shape[1], -1, size)
            return F.scaled_dot_product_attention(grouped, keys, values).reshape(q.shape)
        return kernels.attention(q.transpose(1, 2), keys, values, 0.0).transpose(1, 2)

    def advance(self, time: int) -> None:
        self.length += time

    def prefix(self, length: int, capacity: int, move: bool) -> "KVCache":
        """A new cache with the first `length` positions. With `move`, each layer here is freed once it is copied."""
        copy = KVCache(capacity)
        for layer in list(self._layers):
            source = self._layers.pop(layer) if move else self._layers[layer]
            copy._allocate(layer, source.fused).fused[:, :length] = source.fused[:, :length]
        copy.length = length
        return copy

    def _allocate(self, layer: int, like: Tensor) -> _LayerCache:
        batch, _, heads, size = like.shape
        stored = like.new_empty(batch, heads, self.capacity, size)
        self._layers[layer] = _LayerCache(stored.transpose(1, 2), stored[:, : heads // 2], stored[:, heads // 2 :])
        return self._layers[layer]


class Chunk(NamedTuple):
    """The next tokens of one sequence."""

    cache: KVCache
    start: int
    length: int


class Chunks(CachedAttention):
    """Chunks of several sequences, end to end in one row of tokens, then `padding` tokens that attend to nothing."""

    def __init__(self, chunks: Sequence[Chunk], device: torch.device, padding: int = 0) -> None:
        self._chunks = chunks
        self._lengths = [*(chunk.length for chunk in chunks), padding]
        self._is_single = len(chunks) == 1 and not padding
        positions = [position for _, start, length in chunks for position in range(start, start + length)]
        self.positions = to_device(torch.tensor(positions + [0] * padding), device)

    def positions_of(self, tokens: Tensor) -> Tensor:
        return self.positions

    def attend_fused(self, layer: int, q: Tensor, kv: Tensor) -> Tensor:
        if self._is_single:
            chunk = self._chunks[0]
            return chunk.cache.attend_at(chunk.start, layer, q, kv)
        *qs, padding = q.split_with_sizes(self._lengths, 1)
        *kvs, _ = kv.split_with_sizes(self._lengths, 1)
        attended = [
            chunk.cache.attend_at(chunk.start, layer, q, kv) for chunk, q, kv in zip(self._chunks, qs, kvs, strict=True)
        ]
        return torch.cat([*attended, padding], 1)

    def advance(self, time: int) -> None:
        for chunk in self._chunks:
            chunk.cache.length = chunk.start + chunk.length
