"""Choosing a token from logits, on their device and without waiting for it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainkit.base.devices import to_device
from trainkit.base.errors import InputError

_TINY = 1e-30  # a smaller temperature or top-p would be 0 in float32


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.8  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0
    min_p: float = 0.0  # a token needs this share of the likeliest one's probability
    repetition_penalty: float = (
        1.0  # divides the logit of a token of the prompt or the reply, or multiplies a negative one
    )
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


def model_sampling(defaults: Mapping[str, Any], temperature: float) -> Sampling:
    """From a model's generation config. `temperature` is for a model that does not say whether it samples."""
    penalty = defaults.get("repetition_penalty") or 1.0
    if not defaults.get("do_sample"):
        return Sampling(0.0 if "do_sample" in defaults else temperature, repetition_penalty=penalty)
    return Sampling(
        defaults.get("temperature", 1.0),
        max(0, int(defaults.get("top_k", 0))) or None,
        defaults.get("top_p") or 1.0,
        min_p=defaults.get("min_p", 0.0),
        repetition_penalty=penalty,
    )


def probabilities(logits: Tensor, sampling: Sampling) -> Tensor:
    """The distribution to sample from, for logits (batch, vocabulary) and a temperature above 0."""
    shares = _before_top_p(logits, sampling)
    if sampling.top_p < 1:
        ordered = shares.sort(descending=True).values
        is_outside = ordered.cumsum(-1) - ordered >= max(sampling.top_p, _TINY)  # likelier tokens already reach top_p
        shares = shares * (shares >= ordered.masked_fill(is_outside, 1).amin(-1, keepdim=True))
    shares = _after_min_p(shares, sampling)
    return shares / shares.sum(-1, keepdim=True)


def _after_min_p(shares: Tensor, sampling: Sampling) -> Tensor:
    return shares * (shares >= sampling.min_p * shares.amax(-1, keepdim=True)) if sampling.min_p else shares


def _before_top_p(logits: Tensor, sampling: Sampling) -> Tensor:
    logits = (logits - logits.amax(-1, keepdim=True)).div_(max(sampling.temperature, _TINY))
    if sampling.top_k and sampling.top_k < logits.shape[-1]:
        logits.masked_fill_(logits < logits.topk(sampling.top_k).values[:, -1:], -math.inf)
    return logits.softmax(-1)


def _draw(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> Tensor:
    """Gumbel-max sampling, as argmax(p / Exp(1)). With an inverse CDF, rounding would often change the token."""
    dtype = torch.float64 if logits.is_cpu else torch.float32
    uniform = torch.rand(logits.shape, dtype=dtype, device=logits.device, generator=generator)
    if sampling.top_k and sampling.top_k < logits.shape[-1]:
        logits, ids = logits.topk(sampling.top_k)
        return ids.gather(-1, _argmax_with_noise(logits, uniform.gather(-1, ids), sampling))
    return _argmax_with_noise(logits, uniform, sampling)


def _argmax_with_noise(logits: Tensor, uniform: Tensor, sampling: Sampling) -> Tensor:
    noise = uniform.log_().float().neg_()
    if not logits.is_cpu:
        return (probabilities(logits, sampling) / noise).argmax(-1, keepdim=True)
    # A CPU sorts slowly. So draw first, and if that token is outside the nucleus, rule out all that are no likelier.
    shares = _before_top_p(logits, sampling)
    scores = _after_min_p(shares, sampling) / noise
    while True:
        tokens = _argmax(scores)
        if sampling.top_p == 1:
            return tokens
        is_likelier = (shares - shares.gather(-1, tokens)).sign_().clamp_min_(0)
        is_outside = (shares * is_likelier).sum(-1, keepdim=True) >= max(sampling.top_p, _TINY)
        if not is_outside.any():
            return tokens
        scores *= is_likelier.clamp_min_((~is_outside).float())


def _argmax(scores: Tensor) -> Tensor:
    """On a CPU, numpy's is ten times as fast."""
    return torch.from_numpy(scores.numpy().argmax(-1, keepdims=True)) if scores.is_cpu else scores.argmax(-1, True)


class Sampler:
    """Samples with its own RNG, so it affects neither training nor other requests."""

    def __init__(self, sampling: Sampling, suppressed: Sequence[int] = (), prompt: Sequence[int] = ()) -> None:
        self._prompt = prompt
        self._sampling = sampling
        self._bias = {**sampling.bias, **dict.fromkeys(suppressed, -math.inf)}
        self._generator: torch.Generator | None = None
        self._offsets: Tensor | None = None
        self._counts = torch.zeros(())
        self._is_repeat: Tensor | None = None

    def sample(self, logits: Tensor, allowed: Tensor | None = None) -> Tensor:
        """Tokens (batch, 1) for logits (batch, vocabulary). `allowed` is a mask of the vocabulary."""
        sampling = self._sampling
        logits = logits.float()
        if self._generator is None:
            self._start(logits)
        assert self._generator
        if self._offsets is not None:
            logits = logits + self._offsets
        if self._is_repeat is not None:
            penalty = sampling.repetition_penalty
            logits = torch.where(self._is_repeat, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
        if allowed is not None:
            logits = logits.where(to_device(allowed, logits.device), -math.inf)
        is_penalised = bool(sampling.frequency_penalty or sampling.presence_penalty)
        if is_penalised:
            logits = logits - sampling.frequency_penalty * self._counts - sampling.presence_penalty * (self._counts > 0)
        tokens = _draw(logits, sampling, self._generator) if sampling.temperature else _argmax(logits)
        if is_penalised:
            self._counts = self._counts + torch.zeros_like(logits).scatter_(-1, tokens, 1)
        if self._is_repeat is not None:
            self._is_repeat.scatter_(-1, tokens, True)
        return tokens

    def _start(self, logits: Tensor) -> None:
        if self._sampling.repetition_penalty != 1:
            is_repeat = torch.zeros(logits.shape, dtype=torch.bool)
            is_repeat[:, list(self._prompt)] = True
            self._is_repeat = to_device(is_repeat, logits.device)
        self._generator = torch.Generator(logits.device).manual_seed(self._sampling.seed % 2**63)
        if bias := {token: value for token, value in self._bias.items() if token < logits.shape[-1]}:
            offsets = torch.zeros(logits.shape[-1])
            offsets[list(bias)] = torch.tensor(list(bias.values()), dtype=torch.float32)
            self._offsets = to_device(offsets, logits.device)
