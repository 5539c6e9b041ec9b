"""Sequences of differing lengths laid end to end, so that no layer computes on padding."""

from collections.abc import Sequence
from itertools import zip_longest

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainkit.base.devices import to_device
from trainkit.models import kernels
from trainkit.models.kv_cache import KVCache


class Packed:
    """Where the sequences lie in a row of tokens (1, time). With `caches`, each continues the sequence in its own.

    A sequence's first `shared` tokens are those of the one before it, as a system prompt is. The row holds them once.
    """

    def __init__(
        self, lengths: Sequence[int], device: torch.device, caches: Sequence[KVCache] = (), shared: Sequence[int] = ()
    ) -> None:
        self.lengths, self.caches = list(lengths), caches
        starts = [cache.length for cache in caches] or list(shared) or [0] * len(lengths)
        ends = [start + length for start, length in zip(starts, lengths, strict=True)] if caches else lengths
        positions = torch.cat([torch.arange(start, end) for start, end in zip(starts, ends, strict=True)])
        self.positions, self._shared = to_device(positions, device), list(shared) or [0] * len(lengths)
        self.places: list[Tensor] = []  # for each sequence, where in the row its tokens are
        for own, count in zip(torch.arange(len(positions)).split(self._own_lengths), self._shared, strict=True):
            self.places.append(torch.cat([self.places[-1][:count], own]) if count else own)
        self._padding: tuple[Tensor, Tensor] | None = None
        if device.type != "cpu" and not caches:  # on a GPU, a kernel for each sequence costs more than padding does
            self.pad_attention()

    @property
    def _own_lengths(self) -> list[int]:
        return [length - count for length, count in zip(self.lengths, self._shared, strict=True)]

    def pad_attention(self) -> None:
        """Attend as one padded batch."""
        device, time = self.positions.device, torch.arange(max(self.lengths))
        is_own = (time >= torch.tensor(self._shared)[:, None]) & (time < torch.tensor(self.lengths)[:, None])
        places, own = pad_sequence(self.places, batch_first=True), is_own.flatten().nonzero()[:, 0]
        self._padding = to_device(places, device), to_device(own, device)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        """Causal attention within each sequence. All tensors are (1, time, heads, head size)."""
        if self._padding:
            places, own = self._padding
            q, k, v = (one[0].index_select(0, places.flatten()).unflatten(0, places.shape) for one in (q, k, v))
            return attend(layer, q, k, v, None, dropout).flatten(0, 1).index_select(0, own)[None]
        qs, ks, vs = (self._sequences(one) for one in (q, k, v))
        attended = [attend(layer, q, k, v, cache, dropout) for q, k, v, cache in zip_longest(qs, ks, vs, self.caches)]
        return torch.cat([one[:, count:] for one, count in zip(attended, self._shared, strict=True)], dim=1)

    def _sequences(self, x: Tensor) -> Sequence[Tensor]:
        return (x.index_select(1, torch.cat(self.places)) if any(self._shared) else x).split(self.lengths, dim=1)


Context = KVCache | Packed | None  # what a block's attention looks at, beside the tokens that it is given


def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, context: Context, dropout: float) -> Tensor:
    """Causal attention. All tensors are (batch, time, heads, head size)."""
    if isinstance(context, Packed):
        return context.attend(layer, q, k, v, dropout)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if context:
        k, v = context.extend(layer, k, v)
    return kernels.attention(q, k, v, dropout).transpose(1, 2)
