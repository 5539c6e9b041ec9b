"""Generates a reply's text: admission by KV cache space, the decode loop and stop strings. No network code."""

import asyncio
import collections
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from trainkit.data.tokenizer import Detokenizer
from trainkit.models.generate import Sampler, Sampling
from trainkit.serving.cluster import Cluster
from trainkit.serving.served import LayeredModel, TextGenerator
from trainkit.serving.session import Session, UnsplitSession


class KVBudget:
    """Requests start in arrival order, each once the KV cache has room for its prompt and its longest reply."""

    def __init__(self, tokens: int) -> None:
        self.free = tokens
        self._queue: collections.deque[tuple[int, asyncio.Event]] = collections.deque()

    @asynccontextmanager
    async def reserve(self, tokens: int) -> AsyncIterator[None]:
        self._queue.append(turn := (tokens, asyncio.Event()))
        try:
            self._admit()
            await turn[1].wait()
            yield
        finally:
            if turn[1].is_set():
                self.free += tokens
            else:
                self._queue.remove(turn)
            self._admit()

    def _admit(self) -> None:
        while self._queue and self._queue[0][0] <= self.free:
            tokens, may_start = self._queue.popleft()
            self.free -= tokens
            may_start.set()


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


@dataclass
class Reply:
    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    stops: Sequence[str]
    count: int = 0  # tokens generated so far
    finish_reason: str = "length"

    async def pieces(
        self, generator: TextGenerator, cluster: Cluster, kv_budget: KVBudget
    ) -> AsyncGenerator[str, None]:
        capacity, sampler = (
            min(generator.context, len(self.prompt) + self.max_tokens),
            Sampler(self.sampling, generator.prompting.never),
        )
        if isinstance(generator.network, LayeredModel):
            session: Session | UnsplitSession = Session(cluster, capacity, sampler)
        else:
            session = UnsplitSession(cluster, generator.network, sampler)
        detokenizer, stops, tokens = (
            Detokenizer(generator.tokenizer, self.prompt),
            StopStrings(self.stops),
            list(self.prompt),
        )
        async with kv_budget.reserve(capacity):
            cluster.running += 1
            try:
                while self.count < self.max_tokens and not stops.has_hit:
                    reset = not self.count or len(tokens) > generator.context
                    tokens.append(await session.next_token(tokens[-generator.context if reset else -1 :], reset))
                    self.count += 1
                    if tokens[-1] in generator.prompting.stop_tokens:
                        self.finish_reason = "stop"
                        break
                    if text := stops.add(detokenizer.add(tokens[-1])):
                        yield text
            finally:
                cluster.running -= 1
                session.close()
        if not stops.has_hit and (text := stops.add(detokenizer.rest()) + stops.held):
            yield text
        if stops.has_hit:
            self.finish_reason = "stop"
