"""What the language models share: a forward pass in three parts, which can also run on different machines."""

import torch
from torch import Tensor, nn

from trainkit.models.head_loss import head_losses
from trainkit.models.kv_cache import KVCache
from trainkit.models.packed import Context, Packed


class Transformer(nn.Module):
    """B is the batch, T the time and W the width."""

    takes_cache = True
    BLOCKS: str  # the name of the list of blocks
    lm_head: nn.Linear

    @property
    def blocks(self) -> nn.ModuleList:
        return self.get_submodule(self.BLOCKS)  # type: ignore[return-value]

    def forward(
        self, tokens: Tensor, cache: Context = None, at: Tensor | None = None, targets: Tensor | None = None
    ) -> Tensor:
        """Logits (B, T, vocabulary) for tokens (B, T). With a KV cache, only the last position's.

        For packed tokens (1, T), the logits at the indices `at`; or, given their `targets`, the loss at each.
        """
        if not isinstance(cache, Packed):
            x = self.run_blocks(self.embed(tokens, cache.length if cache else 0), range(len(self.blocks)), cache)
            return self.logits(x[:, -1:] if cache else x)
        x = self._run_blocks(self.embed_at(tokens, cache.positions), range(len(self.blocks)), cache.positions, cache)
        for own, length in zip(cache.caches, cache.lengths, strict=False):
            own.length += length
        x = x[0, at]
        return self.logits(x) if targets is None else head_losses(self.final_norm(x), self.lm_head.weight, targets)

    def embed(self, tokens: Tensor, start: int) -> Tensor:
        return self.embed_at(tokens, torch.arange(start, start + tokens.shape[1], device=tokens.device))

    def run_blocks(self, x: Tensor, span: range, cache: KVCache | None) -> Tensor:
        """Pass (B, T, W) through some of the blocks, at the positions after those in the cache."""
        start = cache.length if cache else 0
        x = self._run_blocks(x, span, torch.arange(start, start + x.shape[1], device=x.device), cache)
        if cache:
            cache.length = start + x.shape[1]
        return x

    def _run_blocks(self, x: Tensor, span: range, positions: Tensor, context: Context) -> Tensor:
        shared, blocks = [part.to(x.dtype) for part in self.position_inputs(positions)], list(self.blocks)
        for layer in span:
            x = blocks[layer](x, *shared, context)
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self.lm_head(self.final_norm(x))

    def position_inputs(self, positions: Tensor) -> tuple[Tensor, ...]:
        """The positional arguments that every block takes, such as RoPE's cos and sin."""
        return ()

    def embed_at(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """In the dtype of the norms, since a frozen embedding may be kept in 16 bits."""
        raise NotImplementedError

    def final_norm(self, x: Tensor) -> Tensor:
        raise NotImplementedError
