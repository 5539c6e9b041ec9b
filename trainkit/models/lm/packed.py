"""Sequences of differing lengths laid end to end, so that no layer computes on padding."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainkit.base.devices import to_device
from trainkit.models.lm.attention import AttentionContext, attend


class Packed(AttentionContext):
    """Where the sequences lie in a row of tokens (1, time).

    A sequence's first `shared` tokens are those of the one before it, as a system prompt is. The row holds them once.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device, shared: Sequence[int]) -> None:
        self.lengths = list(lengths)
        self._shared = list(shared)
        positions = [torch.arange(start, end) for start, end in zip(shared, lengths, strict=True)]
        self._positions = to_device(torch.cat(positions), device)
        self.indices: list[Tensor] = []  # for each sequence, where in the row its tokens are
        own_indices = torch.arange(len(self._positions)).split(list(map(len, positions)))
        for own, count in zip(own_indices, shared, strict=True):
            self.indices.append(torch.cat([self.indices[-1][:count], own]) if count else own)
        self._padding: tuple[Tensor, Tensor] | None = None  # indices from the row to a padded batch, and back
        if device.type != "cpu":  # on a GPU, a kernel for each sequence costs more than padding does
            self.pad_attention()

    def pad_attention(self) -> None:
        """Attend as one padded batch."""
        time = torch.arange(max(self.lengths))
        is_own = (time >= torch.tensor(self._shared)[:, None]) & (time < torch.tensor(self.lengths)[:, None])
        to_batch = pad_sequence(self.indices, batch_first=True)
        to_row = is_own.flatten().nonzero()[:, 0]
        device = self._positions.device
        self._padding = to_device(to_batch, device), to_device(to_row, device)

    def positions_of(self, tokens: Tensor) -> Tensor:
        return self._positions

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        """Causal attention within each sequence. All tensors are (1, time, heads, head size)."""
        if self._padding:
            to_batch, to_row = self._padding
            q, k, v = (x[0].index_select(0, to_batch.flatten()).unflatten(0, to_batch.shape) for x in (q, k, v))
            return attend(layer, q, k, v, None, dropout).flatten(0, 1).index_select(0, to_row)[None]
        qs, ks, vs = (self._sequences(x) for x in (q, k, v))
        attended = [attend(layer, q, k, v, None, dropout) for q, k, v in zip(qs, ks, vs, strict=True)]
        return torch.cat([y[:, count:] for y, count in zip(attended, self._shared, strict=True)], dim=1)

    def advance(self, time: int) -> None:
        pass

    def _sequences(self, x: Tensor) -> Sequence[Tensor]:
        if any(self._shared):
            x = x.index_select(1, torch.cat(self.indices))
        return x.split(self.lengths, dim=1)
