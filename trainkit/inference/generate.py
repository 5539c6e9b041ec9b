"""Generating tokens from a language model."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from trainkit.inference.sampling import Sampler, Sampling
from trainkit.models.lm.kv_cache import Chunk, Chunks, KVCache
from trainkit.models.lm.transformer import Transformer


@torch.no_grad()
def generate(
    model: nn.Module, prompts: Tensor, count: int, context: int, sampling: Sampling, suppressed: Sequence[int] = ()
) -> Iterator[Tensor]:
    """Yield `count` tokens for each of `prompts` (batch, time), one column at a time, never one in `suppressed`.

    Each is conditioned on the last `context` tokens. Once the text is longer than that, every position shifts at
    every step, so the cache is rebuilt each time.
    """
    sampler, window = Sampler(sampling, suppressed), prompts[:, -context:]
    cache = KVCache(min(context, window.shape[1] + count))
    for _ in range(count):
        logits = model(window[:, cache.length :], cache) if getattr(model, "takes_cache", False) else model(window)
        tokens = sampler.sample(logits[:, -1])
        yield tokens[:, 0].cpu()
        window = torch.cat([window, tokens], dim=1)
        if window.shape[1] > context:
            window, cache.length = window[:, 1:], 0


@torch.no_grad()
def greedy_replies(
    model: Transformer,
    prompts: list[list[int]],
    count: int,
    context: int,
    stops: Sequence[int],
    suppressed: Sequence[int],
) -> list[list[int]]:
    """For prompts of differing lengths, together. A reply ends before a stop token, at `count`, or at the context."""
    device, sampler = next(model.parameters()).device, Sampler(Sampling(0), suppressed)
    replies: list[list[int]] = [[] for _ in prompts]
    caches, pending = [KVCache(len(prompt) + count) for prompt in prompts], dict(enumerate(prompts))
    while pending:
        chunks = [Chunk(caches[number], caches[number].length, len(given)) for number, given in pending.items()]
        tokens = torch.tensor([[token for given in pending.values() for token in given]], device=device)
        logits = model(tokens, Chunks(chunks, device), torch.tensor([one.length for one in chunks]).cumsum(0) - 1)
        for number, token in zip(list(pending), sampler.sample(logits)[:, 0].tolist(), strict=True):
            pending[number] = [token]
            replies[number] += [] if token in stops else [token]
            if token in stops or len(replies[number]) == count or caches[number].length == context:
                del pending[number]
    return replies
