"""Sequences of differing lengths laid end to end, so that no layer computes on padding."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainkit.base.devices import to_device
from trainkit.models.lm import kernels
from trainkit.models.lm.kv_cache import Chunks, KVCache


class Packed:
    """Where the sequences lie in a row of tokens (1, time).

    A sequence's first `shared` tokens are those of the one before it, as a system prompt is. The row holds them once.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device, shared: Sequence[int]) -> None:
        self.lengths, self._shared = list(lengths), list(shared)
        positions = torch.cat([torch.arange(start, end) for start, end in zip(shared, lengths, strict=True)])
        self.positions = to_device(positions, device)
        self.places: list[Tensor] = []  # for each sequence, where in the row its tokens are
        for own, count in zip(torch.arange(len(positions)).split(self._own_lengths), self._shared, strict=True):
            self.places.append(torch.cat([self.places[-1][:count], own]) if count else own)
        self._padding: tuple[Tensor, Tensor] | None = None
        if device.type != "cpu":  # on a GPU, a kernel for each sequence costs more than padding does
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
        attended = [attend(layer, q, k, v, None, dropout) for q, k, v in zip(qs, ks, vs, strict=True)]
        return torch.cat([one[:, count:] for one, count in zip(attended, self._shared, strict=True)], dim=1)

    def _sequences(self, x: Tensor) -> Sequence[Tensor]:
        return (x.index_select(1, torch.cat(self.places)) if any(self._shared) else x).split(self.lengths, dim=1)


Context = KVCache | Chunks | Packed | None  # what a block's attention looks at, beside the tokens that it is given


def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, context: Context, dropout: float) -> Tensor:
    """Causal attention. All tensors are (batch, time, heads, head size)."""
    if isinstance(context, Packed):
        return context.attend(layer, q, k, v, dropout)
    if context:
        return attend_cached(layer, q, torch.cat([k, v], dim=2), context)
    return kernels.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), dropout).transpose(1, 2)


def attend_cached(layer: int, q: Tensor, kv: Tensor, cache: KVCache | Chunks) -> Tensor:
    return cache.attend(layer, q, kv) if isinstance(cache, Chunks) else cache.attend(layer, q, kv, cache.length)
