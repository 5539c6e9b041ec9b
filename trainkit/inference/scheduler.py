"""The decoding step, with continuous batching: replies start when the KV cache has room, and leave as they end."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from trainkit.inference.reply import Reply

MAX_BATCH = 64  # replies that run at once


class Runner(Protocol):
    """Computes a model's logits, and owns the replies' KV caches."""

    def start(self, reply: Reply) -> None: ...

    def step(self, replies: Sequence[Reply]) -> None:
        """Bring the running replies one token further, or some of the way through their prompts."""

    def finish(self, reply: Reply) -> None: ...


class Progress(NamedTuple):
    """What one step did."""

    started: list[Reply]
    extended: list[Reply]  # by one token


class Scheduler:
    """One thread at a time may call `step`. Any thread may submit a reply, or cancel one by failing it."""

    def __init__(self, runner: Runner, cache_tokens: int) -> None:
        self._runner = runner
        self._cache_tokens = cache_tokens
        self.waiting: list[Reply] = []
        self.running: list[Reply] = []

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running)

    @property
    def reserved_tokens(self) -> int:
        """Of the KV cache, by the running replies."""
        return sum(reply.capacity for reply in self.running)

    def submit(self, replies: Iterable[Reply]) -> None:
        self.waiting.extend(replies)

    def step(self) -> Progress:
        self._remove_done()
        started = self._admit() if self.waiting else []
        lengths = {reply: len(reply.tokens) for reply in self.running}
        if self.running:
            self._runner.step(self.running)
        self._remove_done()
        return Progress(started, [reply for reply, length in lengths.items() if len(reply.tokens) > length])

    def fail_all(self, error: Exception) -> None:
        for reply in [*self.running, *self.waiting]:
            reply.fail(error)
        self._remove_done()

    def _remove_done(self) -> None:
        for reply in [reply for reply in self.waiting if reply.is_done]:
            self.waiting.remove(reply)
        for reply in [reply for reply in self.running if reply.is_done]:
            self.running.remove(reply)
            self._runner.finish(reply)

    def _admit(self) -> list[Reply]:
        """In order of arrival. But a request's further replies take only half of the room, to leave some for others."""
        started: list[Reply] = []
        reserved = self.reserved_tokens
        requests = {reply.request for reply in self.running}
        for is_further in (False, True):
            share = 0.5 if is_further else 1
            for reply in list(self.waiting):
                if (reply.request in requests) != is_further:
                    continue
                if reserved + reply.capacity > share * self._cache_tokens or len(self.running) >= share * MAX_BATCH:
                    return started
                self._runner.start(reply)
                self.waiting.remove(reply)
                self.running.append(reply)
                started.append(reply)
                reserved += reply.capacity
                requests.add(reply.request)
        return started
