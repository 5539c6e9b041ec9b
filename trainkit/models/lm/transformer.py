"""What the language models share: a forward pass in three parts, which can also run on different machines."""

from contextlib import nullcontext
from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainkit.models.lm.attention import AttentionContext
from trainkit.models.lm.head_loss import head_losses

# cuDNN's attention makes a new plan for every length of the keys, and so for every generated token.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Transformer(nn.Module):
    """B is the batch, T the time and W the width."""

    takes_cache = True  # False once it has a part of the user's
    BLOCKS: str  # the name of the list of blocks
    EMBEDDING: str  # and of the token embedding
    FINAL_NORM: str
    lm_head: nn.Linear
    attention_sizes: tuple[int, int, int]  # the heads, the KV heads and the size of each

    @property
    def blocks(self) -> nn.ModuleList:
        return self.get_submodule(self.BLOCKS)  # type: ignore[return-value]

    def forward(
        self,
        tokens: Tensor,
        context: AttentionContext | None = None,
        at: Tensor | None = None,
        targets: Tensor | None = None,
    ) -> Tensor:
        """Logits (B, T, vocabulary) for tokens (B, T). With a KV cache, only the last position's.

        For sequences in one row (1, T), the logits at the indices `at`; or, given their `targets`, the loss at each.
        """
        positions = context.positions_of(tokens) if context else torch.arange(tokens.shape[1], device=tokens.device)
        x = self.run_blocks(self.embed(tokens, positions), range(len(self.blocks)), positions, context)
        if at is not None:
            x = x[0, at]
        elif context and context.is_cache:
            x = x[:, -1:]
        if targets is not None:
            return head_losses(self.final_norm(x), self.lm_head.weight, targets)
        return self.logits(x)

    def run_blocks(self, x: Tensor, span: range, positions: Tensor, context: AttentionContext | None) -> Tensor:
        """Pass (B, T, W) through some of the blocks."""
        position_inputs = [part.to(x.dtype) for part in self.position_inputs(positions)]
        blocks = list(self.blocks)  # indexing a ModuleList is slow
        is_decoding_on_cuda = x.is_cuda and context is not None and context.is_cache
        with sdpa_kernel(_WITHOUT_CUDNN) if is_decoding_on_cuda else nullcontext():
            for layer in span:
                x = blocks[layer](x, *position_inputs, context)
        if context:
            context.advance(x.shape[1])
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self.lm_head(self.final_norm(x))

    def position_inputs(self, positions: Tensor) -> tuple[Tensor, ...]:
        """The positional arguments that every block takes, such as RoPE's cos and sin."""
        return ()

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """In the dtype of the norms, since a frozen embedding may be kept in 16 bits."""
        raise NotImplementedError

    def final_norm(self, x: Tensor) -> Tensor:
        return self.get_submodule(self.FINAL_NORM)(x)


def is_built_in(model: nn.Module) -> TypeGuard[Transformer]:
    return isinstance(model, Transformer) and model.takes_cache
