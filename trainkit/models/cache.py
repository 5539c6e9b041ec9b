"""The keys and values of the tokens so far, so that generating a token costs one position and not the whole text."""

from torch import Tensor


class KVCache:
    """Room for `capacity` positions. A model's forward pass extends it in each layer, then advances `length`."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self._layers: dict[int, Tensor] = {}  # each (2, batch, heads, capacity, head size)

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store a layer's new keys and values, and give them after the earlier ones."""
        batch, heads, time, head_size = keys.shape
        if layer not in self._layers:
            self._layers[layer] = keys.new_empty(2, batch, heads, self.capacity, head_size)
        stored = self._layers[layer][:, :, :, : self.length + time]
        stored[0, :, :, self.length :] = keys
        stored[1, :, :, self.length :] = values
        return stored[0], stored[1]
