"""One reply as it is generated: from logits to its next token, its text and its end."""

import math
import secrets
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from trainkit.base.errors import TrainkitError
from trainkit.data.text.tokenizer import Detokenizer, Tokenizer
from trainkit.inference.grammar import Grammar
from trainkit.inference.sampling import Sampler, Sampling


class NotFinite(TrainkitError):
    def __init__(self, logits: Tensor) -> None:
        advice = " With --dtype float16, try bfloat16 or float32." if logits.dtype == torch.float16 else ""
        super().__init__(f"The model's output is not finite.{advice}")


@dataclass(frozen=True)
class Settings:
    max_tokens: int
    sampling: Sampling
    stop_tokens: Sequence[int] = ()
    suppressed: Sequence[int] = ()  # tokens that are never generated
    slides: bool = True  # whether the window slides on when the context is full. Otherwise the reply ends there.
    stop_strings: Sequence[str] = ()
    min_tokens: int = 0
    grammar: Grammar | None = None
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each token's own
    scores_prompt: bool = False
    adapter: int = 0  # which of the models on one base


class Score(NamedTuple):
    """Log-probabilities of the model itself, before any temperature, bias or penalty."""

    token: int
    logprob: float | None  # None for a prompt's first token
    top: list[tuple[int, float]]


class Piece(NamedTuple):
    text: str
    scores: list[Score]
    tokens: int  # that the reply has with this piece


class StopStrings:
    """Cuts a stream of text before the first stop string. Text that may begin one is held back."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = [string for string in strings if string]
        self.held = ""
        self.has_hit = False

    def add(self, piece: str) -> str:
        if not self._strings:
            return piece
        text = self.held + piece
        if hits := [text.index(string) for string in self._strings if string in text]:
            self.held = ""
            self.has_hit = True
            return text[: min(hits)]
        cut = next(at for at in range(len(text) + 1) if any(string.startswith(text[at:]) for string in self._strings))
        self.held = text[cut:]
        return text[:cut]


class Reply:
    """The scheduler extends it, however slowly another thread takes its text from `pieces`.

    Without a tokenizer it has tokens and no text. Replies that are given one sampler have their tokens drawn in one
    call, so they must have no grammar and no `min_tokens`.
    """

    def __init__(
        self,
        prompt: list[int],
        settings: Settings,
        context: int,
        tokenizer: Tokenizer | None = None,
        sampler: Sampler | None = None,
    ) -> None:
        self.id = secrets.token_hex(8)
        self.prompt = prompt
        self.settings = settings
        self.sampler = sampler or Sampler(settings.sampling, settings.suppressed, prompt)
        self.request: object = self.id  # the replies of one request share their room in the scheduler
        self.client: object = self.id
        self.created_at = time.monotonic()

        room = settings.max_tokens if settings.slides else max(0, context + 1 - len(prompt))
        self.max_tokens = min(settings.max_tokens, room)
        self.capacity = min(context, len(prompt) + self.max_tokens)  # of its KV cache, in tokens
        self.window = prompt[-context:]  # the tokens that the next one is conditioned on
        self.prefill = len(self.window)  # how many of them came at once, and not one by one
        self.computed = 0  # how many of them are in its KV cache
        self.cached = 0  # how many came from the prefix cache

        self.tokens: list[int] = []  # generated so far, with a stop token
        self.pieces = deque[Piece]()
        self.prompt_scores = [Score(prompt[0], None, [])] if settings.scores_prompt else []
        self.finish_reason = None if self.max_tokens or settings.scores_prompt else "length"
        self.error: Exception | None = None

        self._context = context
        self._detokenizer = Detokenizer(tokenizer, prompt) if tokenizer else None
        self._stop_strings = StopStrings(settings.stop_strings)
        self._grammar = settings.grammar.copy() if settings.grammar else None

    @property
    def is_done(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def cache_scope(self) -> object:
        """Replies share their cached prompts only if this is equal."""
        return self.client, self.settings.adapter

    def fail(self, error: Exception) -> None:
        if self.error is None:
            self.error = error

    def needs_scores(self, start: int) -> bool:
        """Whether the logits of the chunk at `start` are needed for the prompt's log-probabilities."""
        return len(self.prompt_scores) == start + 1 < len(self.prompt)

    @torch.inference_mode()
    def score_prompt(self, logits: Tensor, start: int) -> None:
        """`logits` (tokens, vocabulary) are those of the window from `start` on."""
        following = self.prompt[start + 1 : start + 1 + len(logits)]
        self.prompt_scores += self._scores(logits[: len(following)], following)

    def allowed_tokens(self, vocab_size: int) -> Tensor | None:
        """A mask of the tokens that may come next, or None if all may."""
        if self._grammar:
            return self._grammar.allowed(vocab_size)
        if len(self.tokens) >= self.settings.min_tokens:
            return None
        allowed = torch.ones(vocab_size, dtype=torch.bool)
        allowed[[token for token in self.settings.stop_tokens if token < vocab_size]] = False
        return allowed

    def append(self, token: int, logits: Tensor | None) -> None:
        """`logits` (1, vocabulary) are given if the token's log-probability is to be reported."""
        self.tokens.append(token)
        self.window.append(token)
        if len(self.window) > self._context:  # every position shifts, so the whole window is computed again
            del self.window[0]
            self.prefill = self._context
            self.computed = 0
        is_stop_token = token in self.settings.stop_tokens
        has_stopped = is_stop_token or (self._grammar is not None and self._grammar.accept(token))
        is_last = has_stopped or len(self.tokens) == self.max_tokens
        text = self._new_text(None if is_stop_token else token, is_last)
        scores = [] if logits is None else self._scores(logits, [token])
        if text or scores:
            self.pieces.append(Piece(text, scores, len(self.tokens)))
        if has_stopped or self._stop_strings.has_hit:
            self.finish_reason = "stop"
        elif is_last:
            self.finish_reason = "length"

    def _new_text(self, token: int | None, is_last: bool) -> str:
        if self._detokenizer is None:
            return ""
        text = "" if token is None else self._stop_strings.add(self._detokenizer.add(token))
        if is_last and not self._stop_strings.has_hit:
            text += self._stop_strings.add(self._detokenizer.rest())
            text += self._stop_strings.held
        return text

    def _scores(self, logits: Tensor, tokens: list[int]) -> list[Score]:
        logprobs = logits.float().log_softmax(-1)
        if not logprobs.sum().isfinite():
            raise NotFinite(logits)
        own = logprobs[range(len(tokens)), tokens].tolist()
        top = logprobs.topk(min(self.settings.logprobs or 0, logprobs.shape[-1]))
        rows = zip(top.indices.tolist(), top.values.tolist(), strict=True)
        likeliest = [list(zip(ids, values, strict=True)) for ids, values in rows]
        return list(map(Score, tokens, own, likeliest))


@torch.inference_mode()
def sample_next(replies: Sequence[Reply], logits: Tensor) -> None:
    """Give each reply its next token, from logits (replies, vocabulary). They all have the same sampler."""
    first = replies[0]
    if not first.max_tokens:  # it only scores its prompt
        first.finish_reason = "length"
        return
    # Minus infinity is a valid logit, unless every token has it. On a CPU, torch would wake its threads for this.
    highest = logits.float().numpy().max(-1) if logits.is_cpu else logits.amax(-1)
    tokens = first.sampler.sample(logits, first.allowed_tokens(logits.shape[-1])).tolist()
    for row, (reply, [token], peak) in enumerate(zip(replies, tokens, highest.tolist(), strict=True)):
        if math.isfinite(peak):
            reply.append(token, None if reply.settings.logprobs is None else logits[row : row + 1])
        else:
            reply.fail(NotFinite(logits))
