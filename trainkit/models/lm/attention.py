"""Causal attention, and the interface through which packing and KV caches change what it looks at."""

from abc import ABC, abstractmethod

from torch import Tensor

from trainkit.models.lm import kernels


class AttentionContext(ABC):
    """Where the tokens of a forward pass lie in their sequences, and what each of them attends to."""

    is_cache = False  # whether it keeps keys and values from one pass to the next

    @abstractmethod
    def positions_of(self, tokens: Tensor) -> Tensor:
        """The positions (time,) of tokens (batch, time)."""

    @abstractmethod
    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        """All tensors are (batch, time, heads, head size)."""

    @abstractmethod
    def advance(self, time: int) -> None:
        """Called once `time` positions have passed through the blocks."""


def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, context: AttentionContext | None, dropout: float) -> Tensor:
    """Causal attention. All tensors are (batch, time, heads, head size)."""
    if context:
        return context.attend(layer, q, k, v, dropout)
    return kernels.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), dropout).transpose(1, 2)
