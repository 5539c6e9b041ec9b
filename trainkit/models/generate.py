"""Drawing tokens from a language model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from trainkit.base.errors import InputError
from trainkit.models.kv_cache import KVCache


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.8  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0
    frequency_penalty: float = 0.0  # taken off a token's logit for each time that it has been drawn
    presence_penalty: float = 0.0  # and once, if it has been
    bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"The temperature should be 0 (greedy) or more, not {self.temperature}.")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top-k should be 1 or more, not {self.top_k}.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top-p should be above 0 and at most 1, not {self.top_p}.")


def probabilities(logits: Tensor, sampling: Sampling) -> Tensor:
    """The distribution to draw from, for logits (batch, vocabulary) and a temperature above 0."""
    logits = logits.double()
    logits = (logits - logits.amax(-1, keepdim=True)) / sampling.temperature
    if sampling.top_k and sampling.top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -math.inf)
    if sampling.top_p < 1:
        ordered, order = logits.softmax(-1).sort(descending=True, stable=True)
        beyond = ordered.cumsum(-1) - ordered >= sampling.top_p  # the likelier tokens already reach top_p
        logits = logits.masked_fill(beyond.scatter(-1, order, beyond), -math.inf)
    return logits.softmax(-1)


class Sampler:
    """It has a generator of its own, so sampling disturbs no training, and no other request."""

    def __init__(self, sampling: Sampling, never: Sequence[int] = ()) -> None:
        self._sampling, self._bias = sampling, {**sampling.bias, **dict.fromkeys(never, -math.inf)}
        self._generator = torch.Generator().manual_seed(sampling.seed % 2**63)
        self._counts = torch.zeros(())

    def draw(self, logits: Tensor) -> Tensor:
        """Tokens (batch, 1) on the CPU, for logits (batch, vocabulary)."""
        logits, sampling = logits.float().cpu(), self._sampling
        for token, bias in self._bias.items():
            logits[:, token : token + 1] += bias
        if is_penalised := bool(sampling.frequency_penalty or sampling.presence_penalty):
            logits = logits - sampling.frequency_penalty * self._counts - sampling.presence_penalty * (self._counts > 0)
        if sampling.temperature:
            # A race between exponential clocks. With one lot on the running sum, rounding would often change the token.
            times = torch.rand(logits.shape, dtype=torch.float64, generator=self._generator).log_().neg_()
            tokens = (probabilities(logits, sampling) / times).argmax(-1, keepdim=True)
        else:
            tokens = logits.argmax(-1, keepdim=True)
        if is_penalised:
            self._counts = self._counts + torch.zeros_like(logits).scatter_(-1, tokens, 1)
        return tokens


@torch.no_grad()
def generate(
    model: nn.Module, prompts: Tensor, count: int, context: int, sampling: Sampling, never: Sequence[int] = ()
) -> Iterator[Tensor]:
    """Yield `count` tokens for each of `prompts` (batch, time), one column at a time, none of them in `never`.

    Each is drawn given the last `context` tokens. Once the text outgrows the context, every position shifts at
    every step, so the cache is filled afresh each time.
    """
    sampler, window = Sampler(sampling, never), prompts[:, -context:]
    cache = KVCache(min(context, window.shape[1] + count))
    for _ in range(count):
        logits = model(window[:, cache.length :], cache) if getattr(model, "takes_cache", False) else model(window)
        tokens = sampler.draw(logits[:, -1])
        yield tokens[:, 0]
        window = torch.cat([window, tokens.to(window.device)], dim=1)
        if window.shape[1] > context:
            window, cache.length = window[:, 1:], 0
