"""The keys and values of the tokens so far, so that generating a token costs one position and not the whole text."""

from typing import Any

from torch import Tensor


class KVCache:
    """Holds up to `capacity` positions. A model's forward pass extends it in each layer, then advances `length`."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.state: Any = None  # in place of the layers, the cache object of a network from transformers
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}  # each (batch, heads, capacity, head size)

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store a layer's new keys and values, and return all of that layer's so far."""
        batch, heads, time, head_size = keys.shape
        if layer not in self._layers:
            shape = batch, heads, self.capacity, head_size
            self._layers[layer] = keys.new_empty(shape), keys.new_empty(shape)
        (all_keys, all_values), end = self._layers[layer], self.length + time
        all_keys.narrow(2, self.length, time).copy_(keys)
        all_values.narrow(2, self.length, time).copy_(values)
        return all_keys.narrow(2, 0, end), all_values.narrow(2, 0, end)
