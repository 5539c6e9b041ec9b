"""One reply as it is generated: from logits to its next token, its text and its end. No network code."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from trainkit.base.errors import TrainkitError, explain
from trainkit.data.text.tokenizer import Detokenizer
from trainkit.inference.sampling import Sampler, Sampling
from trainkit.serving.grammar import Grammar
from trainkit.serving.loading import TextGenerator


@dataclass(frozen=True)
class Settings:
    max_tokens: int
    sampling: Sampling
    stop_strings: Sequence[str] = ()
    stop_tokens: Sequence[int] = ()
    min_tokens: int = 0
    grammar: Grammar | None = None
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each token's own
    scores_prompt: bool = False


class Score(NamedTuple):
    """Log-probabilities of the model itself, before any temperature, bias or penalty."""

    token: int
    logprob: float | None  # None for a prompt's first token
    top: list[tuple[int, float]]


class Piece(NamedTuple):
    text: str
    scores: list[Score]


class StopStrings:
    """Cuts a stream of text before the first stop string. Text that may begin one is buffered."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings, self.held, self.has_hit = [one for one in strings if one], "", False

    def add(self, piece: str) -> str:
        text = self.held + piece
        if found := [at for one in self._strings if (at := text.find(one)) >= 0]:
            self.held, self.has_hit = "", True
            return text[: min(found)]
        cut = next(
            at
            for at in range(len(text) + 1)
            if not text[at:] or any(one.startswith(text[at:]) for one in self._strings)
        )
        self.held = text[cut:]
        return text[:cut]


class Reply:
    """The scheduler fills it in the compute thread, however slowly the client reads `pieces`."""

    def __init__(self, generator: TextGenerator, prompt: list[int], settings: Settings, request: object) -> None:
        self.id, self.prompt, self.settings, self.request = secrets.token_hex(8), prompt, settings, request
        self.client = request  # it shares cached prompts only with replies whose client is equal
        self.capacity = min(generator.context, len(prompt) + settings.max_tokens)  # of its KV cache
        self.window = list(prompt)  # the tokens that the next one is conditioned on
        self.prefill = len(prompt)  # how many of them came at once, and not one by one
        self.fed = 0  # how many of them are in its KV cache
        self.cached = 0  # how many came from the prefix cache
        self.count = 0  # tokens generated so far
        self.prompt_scores = [Score(prompt[0], None, [])] if settings.scores_prompt else []
        self.finish_reason: str | None = None
        self.error: TrainkitError | None = None
        self.created_at, self.changed = time.monotonic(), asyncio.Event()
        self._context, self._pieces = generator.context, deque[Piece]()
        self._sampler = Sampler(settings.sampling, generator.prompting.never)
        self._detokenizer, self._stops = Detokenizer(generator.tokenizer, prompt), StopStrings(settings.stop_strings)
        self._grammar = settings.grammar and settings.grammar.copy()
        if not (settings.max_tokens or settings.scores_prompt):
            self.finish_reason = "length"

    @property
    def is_done(self) -> bool:
        return bool(self.finish_reason or self.error)

    def needs_scores(self, start: int) -> bool:
        """Whether the logits of the chunk at `start` are needed for the prompt's log-probabilities."""
        return start < len(self.prompt) and len(self.prompt_scores) == start + 1 < len(self.prompt)

    async def pieces(self) -> AsyncIterator[Piece]:
        while True:
            self.changed.clear()
            was_done = self.is_done
            while self._pieces:
                yield self._pieces.popleft()
                await asyncio.sleep(0)  # a backlog must not hold up the other clients
            if self.error:
                raise self.error
            if was_done:
                return
            await self.changed.wait()

    def fail(self, error: Exception) -> None:
        self.error = self.error or (error if isinstance(error, TrainkitError) else TrainkitError(explain(error)))

    @torch.inference_mode()
    def take(self, logits: Tensor, start: int, end: int) -> None:
        """Use the logits (tokens, vocabulary) of the window from `start` to `end`, or only the last of them."""
        try:
            if self.needs_scores(start):
                following = self.prompt[start + 1 : end + 1]
                self.prompt_scores += self._scores(logits[: len(following)], following)
            if end == len(self.window):
                self._generate(logits[-1:])
        except Exception as error:  # it ends this reply, and no other in its batch
            self.fail(error)

    def _generate(self, logits: Tensor) -> None:
        settings = self.settings
        if not settings.max_tokens:
            self.finish_reason = "length"
            return
        sampled = self._sampler.sample(logits, self._allowed(logits.shape[-1]))
        token = int(sampled.where(logits.sum(dtype=torch.float32).isfinite(), -1))  # the one wait for the device
        if token < 0:
            raise _not_finite()
        self.count += 1
        self.window.append(token)
        if len(self.window) > self._context:  # every position shifts, so the whole window is computed again
            self.window, self.prefill, self.fed = self.window[-self._context :], self._context, 0
        is_stop = token in settings.stop_tokens
        text = "" if is_stop else self._stops.add(self._detokenizer.add(token))
        is_complete = not is_stop and self._grammar is not None and self._grammar.accept(token)
        is_last = is_stop or is_complete or self.count == settings.max_tokens
        if is_last and not self._stops.has_hit:
            text += self._stops.add(self._detokenizer.rest()) + self._stops.held
        if text or settings.logprobs is not None:
            self._pieces.append(Piece(text, [] if settings.logprobs is None else self._scores(logits, [token])))
        if is_last or self._stops.has_hit:
            self.finish_reason = "stop" if is_stop or is_complete or self._stops.has_hit else "length"

    def _allowed(self, size: int) -> Tensor | None:
        if self._grammar:
            return self._grammar.allowed(size)
        if self.count >= self.settings.min_tokens:
            return None
        stops = torch.tensor([one for one in self.settings.stop_tokens if one < size], dtype=torch.int64)
        return torch.ones(size, dtype=torch.bool).index_fill_(0, stops, False)

    def _scores(self, logits: Tensor, tokens: list[int]) -> list[Score]:
        if not (logprobs := logits.float().log_softmax(-1)).sum().isfinite():
            raise _not_finite()
        own = logprobs[range(len(tokens)), tokens].tolist()
        values, ids = (part.tolist() for part in logprobs.topk(min(self.settings.logprobs or 0, logprobs.shape[-1])))
        tops = [list(zip(*pair, strict=True)) for pair in zip(ids, values, strict=True)]
        return list(map(Score, tokens, own, tops))


def _not_finite() -> TrainkitError:
    return TrainkitError("The model's output is not finite. With --dtype float16, try bfloat16 or float32.")
