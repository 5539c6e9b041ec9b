"""The keys and values of the tokens so far, so that generating a token costs one position and not the whole text."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainkit.base.devices import to_device
from trainkit.models.lm import kernels


class KVCache:
    """Holds up to `capacity` positions. A model's forward pass extends it in each layer, then advances `length`."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.state: Any = None  # in place of the layers, the cache object of a network from transformers
        self._layers: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def attend(self, layer: int, q: Tensor, kv: Tensor, start: int) -> Tensor:
        """Store `kv`, the key heads and then the value heads, at `start`. All are (batch, time, heads, head size)."""
        batch, time, _, size = q.shape
        both, keys, values = self._layers.get(layer) or self._allocate(layer, kv)
        both.narrow(1, start, time).copy_(kv)
        keys, values = keys.narrow(2, 0, start + time), values.narrow(2, 0, start + time)
        if time == 1:  # no mask is needed, so query heads that share a KV head can be passed as its positions
            grouped = q.reshape(batch, keys.shape[1], -1, size)
            return F.scaled_dot_product_attention(grouped, keys, values).reshape(q.shape)
        return kernels.attention(q.transpose(1, 2), keys, values, 0.0).transpose(1, 2)

    def prefix(self, length: int, capacity: int, move: bool) -> "KVCache":
        """A new cache with the first `length` positions. With `move`, each layer here is freed once it is copied."""
        copy = KVCache(capacity)
        for layer in list(self._layers):
            both = (self._layers.pop(layer) if move else self._layers[layer])[0]
            copy._allocate(layer, both)[0][:, :length] = both[:, :length]
        copy.length = length
        return copy

    def _allocate(self, layer: int, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One tensor as it is written, (batch, time, heads, head size), and its keys and values as they are read."""
        batch, _, heads, size = like.shape
        stored = like.new_empty(batch, heads, self.capacity, size)
        self._layers[layer] = stored.transpose(1, 2), stored[:, : heads // 2], stored[:, heads // 2 :]
        return self._layers[layer]


class Chunk(NamedTuple):
    """The next tokens of one sequence."""

    cache: KVCache
    start: int
    length: int


class Chunks:
    """Chunks of several sequences, end to end in one row of tokens, then `padding` tokens that attend to nothing."""

    def __init__(self, chunks: Sequence[Chunk], device: torch.device, padding: int = 0) -> None:
        self._chunks, self._lengths = chunks, [*(chunk.length for chunk in chunks), padding]
        positions = [position for _, start, length in chunks for position in range(start, start + length)]
        self.positions = to_device(torch.tensor(positions + [0] * padding), device)

    def attend(self, layer: int, q: Tensor, kv: Tensor) -> Tensor:
        if self._lengths[1:] == [0]:  # one chunk and no padding
            return self._chunks[0].cache.attend(layer, q, kv, self._chunks[0].start)
        *qs, padding = q.split_with_sizes(self._lengths, 1)
        parts = zip(self._chunks, qs, kv.split_with_sizes(self._lengths, 1), strict=False)
        return torch.cat([*(chunk.cache.attend(layer, q, kv, chunk.start) for chunk, q, kv in parts), padding], 1)

    def advance(self) -> None:
        for cache, start, length in self._chunks:
            cache.length = start + length
