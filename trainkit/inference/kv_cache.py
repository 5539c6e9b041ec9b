"""The keys and values of the tokens so far, so that generating a token costs one position and not the whole text."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from trainkit.base.devices import to_device
from trainkit.models.lm import kernels
from trainkit.models.lm.attention import AttentionContext

Cache = TypeVar("Cache")


class _LayerCache(NamedTuple):
    """Views of one tensor."""

    fused: Tensor  # (batch, time, heads, head size), as it is written
    keys: Tensor  # (batch, heads, time, head size), as they are read
    values: Tensor


class KVCache(AttentionContext):
    """Holds up to `capacity` positions of one sequence, or of a batch of sequences of one length."""

    is_cache = True

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.state: Any = None  # in place of the layers, the cache object of a network from transformers
        self._layers: dict[int, _LayerCache] = {}

    def positions_of(self, tokens: Tensor) -> Tensor:
        return torch.arange(self.length, self.length + tokens.shape[1], device=tokens.device)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        return self.attend_at(self.length, layer, q, torch.cat([k, v], dim=2))

    def attend_at(self, start: int, layer: int, q: Tensor, kv: Tensor) -> Tensor:
        """Store `kv`, the key heads and then the value heads, from `start` on, and attend up to its end."""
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


class Chunk(NamedTuple, Generic[Cache]):
    """The next tokens of one sequence."""

    cache: Cache
    start: int
    length: int
    adapter: int = 0


class Chunks(AttentionContext):
    """Chunks of several sequences, end to end in one row of tokens."""

    is_cache = True

    def __init__(self, chunks: Sequence[Chunk[KVCache]], device: torch.device) -> None:
        self._chunks = chunks
        self._lengths = [chunk.length for chunk in chunks]
        positions = [position for chunk in chunks for position in range(chunk.start, chunk.start + chunk.length)]
        self.positions = to_device(torch.tensor(positions), device)

    def positions_of(self, tokens: Tensor) -> Tensor:
        return self.positions

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        kv = torch.cat([k, v], dim=2)
        parts = zip(self._chunks, q.split(self._lengths, 1), kv.split(self._lengths, 1), strict=True)
        return torch.cat([chunk.cache.attend_at(chunk.start, layer, q, kv) for chunk, q, kv in parts], 1)

    def advance(self, time: int) -> None:
        for chunk in self._chunks:
            chunk.cache.length = chunk.start + chunk.length
