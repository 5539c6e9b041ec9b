"""What the language models share: a forward pass in three parts, which can also run on different machines."""

from torch import Tensor, nn

from trainkit.models.kv_cache import KVCache


class Transformer(nn.Module):
    """B is the batch, T the time and W the width."""

    takes_cache = True
    BLOCKS: str  # the name of the list of blocks

    @property
    def blocks(self) -> nn.ModuleList:
        return self.get_submodule(self.BLOCKS)  # type: ignore[return-value]

    def forward(self, tokens: Tensor, cache: KVCache | None = None) -> Tensor:
        """Logits (B, T, vocabulary) for tokens (B, T). With a cache, only the last position's."""
        x = self.run_blocks(self.embed(tokens, cache.length if cache else 0), range(len(self.blocks)), cache)
        return self.logits(x[:, -1:] if cache else x)

    def run_blocks(self, x: Tensor, span: range, cache: KVCache | None) -> Tensor:
        """Pass (B, T, W) through some of the blocks, at the positions after those in the cache."""
        start, blocks = cache.length if cache else 0, list(self.blocks)
        shared = [part.to(x.dtype) for part in self.position_inputs(start, x.shape[1])]
        for layer in span:
            x = blocks[layer](x, *shared, cache)
        if cache:
            cache.length = start + x.shape[1]
        return x

    def position_inputs(self, start: int, count: int) -> tuple[Tensor, ...]:
        """The positional arguments that every block takes, such as RoPE's cos and sin."""
        return ()

    def embed(self, tokens: Tensor, start: int) -> Tensor:
        raise NotImplementedError

    def logits(self, x: Tensor) -> Tensor:
        raise NotImplementedError
