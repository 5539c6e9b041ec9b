"""Sampling tokens from a language model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from trainkit.base.errors import InputError
from trainkit.models.kv_cache import KVCache
from trainkit.models.packed import Packed
from trainkit.models.transformer import Transformer


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.8  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0
    frequency_penalty: float = 0.0  # subtracted from a token's logit for each time that it has been sampled
    presence_penalty: float = 0.0  # subtracted once, if it has been sampled at all
    bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"The temperature should be 0 (greedy) or more, not {self.temperature}.")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top-k should be 1 or more, not {self.top_k}.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top-p should be above 0 and at most 1, not {self.top_p}.")


def probabilities(logits: Tensor, sampling: Sampling) -> Tensor:
    """The distribution to sample from, for logits (batch, vocabulary) and a temperature above 0."""
    logits = logits.double()
    logits = (logits - logits.amax(-1, keepdim=True)) / sampling.temperature
    if sampling.top_k and sampling.top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -math.inf)
    if sampling.top_p < 1:
        ordered, order = logits.softmax(-1).sort(descending=True, stable=True)
        outside_nucleus = ordered.cumsum(-1) - ordered >= sampling.top_p  # the likelier tokens already reach top_p
        logits = logits.masked_fill(outside_nucleus.scatter(-1, order, outside_nucleus), -math.inf)
    return logits.softmax(-1)


class Sampler:
    """Samples with its own RNG, so it affects neither training nor other requests."""

    def __init__(self, sampling: Sampling, suppressed: Sequence[int] = ()) -> None:
        self._sampling, self._bias = sampling, {**sampling.bias, **dict.fromkeys(suppressed, -math.inf)}
        self._generator = torch.Generator().manual_seed(sampling.seed % 2**63)
        self._counts = torch.zeros(())

    def sample(self, logits: Tensor) -> Tensor:
        """Tokens (batch, 1) on the CPU, for logits (batch, vocabulary)."""
        logits, sampling = logits.float().cpu(), self._sampling
        for token, bias in self._bias.items():
            logits[:, token : token + 1] += bias
        if is_penalised := bool(sampling.frequency_penalty or sampling.presence_penalty):
            logits = logits - sampling.frequency_penalty * self._counts - sampling.presence_penalty * (self._counts > 0)
        if sampling.temperature:
            # Gumbel-max sampling, as argmax(p / Exp(1)). With an inverse CDF, rounding would often change the token.
            noise = torch.rand(logits.shape, dtype=torch.float64, generator=self._generator).log_().neg_()
            tokens = (probabilities(logits, sampling) / noise).argmax(-1, keepdim=True)
        else:
            tokens = logits.argmax(-1, keepdim=True)
        if is_penalised:
            self._counts = self._counts + torch.zeros_like(logits).scatter_(-1, tokens, 1)
        return tokens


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
        yield tokens[:, 0]
        window = torch.cat([window, tokens.to(window.device)], dim=1)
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
        packed = Packed(list(map(len, pending.values())), device, [caches[number] for number in pending])
        tokens = torch.tensor([[token for given in pending.values() for token in given]], device=device)
        logits = model(tokens, packed, torch.tensor(packed.lengths, device=device).cumsum(0) - 1)
        for number, token in zip(list(pending), sampler.sample(logits)[:, 0].tolist(), strict=True):
            pending[number] = [token]
            replies[number] += [] if token in stops else [token]
            if token in stops or len(replies[number]) == count or caches[number].length == context:
                del pending[number]
    return replies
