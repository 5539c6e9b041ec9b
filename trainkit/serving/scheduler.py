"""Continuous batching: replies join the running ones when the KV cache has room, and leave as they end."""

import asyncio
import time
from collections.abc import Iterable

from trainkit.serving.cluster.balancer import Cluster
from trainkit.serving.loading import LayeredModel, TextGenerator
from trainkit.serving.metrics import Metrics
from trainkit.serving.reply import Reply
from trainkit.serving.runners import LayeredRunner, UnsplitRunner

MAX_BATCH = 64  # replies that run at once


class Scheduler:
    def __init__(self, generator: TextGenerator, cluster: Cluster) -> None:
        self._cluster, self._tokens, network = cluster, generator.cache_tokens, generator.network
        self._runner: LayeredRunner | UnsplitRunner = (
            LayeredRunner(cluster, self._tokens)
            if isinstance(network, LayeredModel)
            else UnsplitRunner(cluster, network)
        )
        self._waiting: list[Reply] = []
        self._running: list[Reply] = []
        self._loop: asyncio.Task[None] | None = None
        self.metrics = metrics = Metrics()
        metrics.running.set_function(lambda: len(self._running))
        metrics.waiting.set_function(lambda: len(self._waiting))
        metrics.cache_size.set(self._tokens)
        metrics.cache_running.set_function(lambda: sum(reply.capacity for reply in self._running))
        metrics.cache_kept.set_function(lambda: self._runner.prefixes.kept_tokens if self._runner.prefixes else 0)

    def submit(self, replies: Iterable[Reply]) -> None:
        """A reply runs until it is done. To cancel one, fail it."""
        self._waiting += replies
        if not self._loop or self._loop.done():
            self._loop = asyncio.create_task(self._run())

    async def _run(self) -> None:
        while self._waiting or self._running:
            counts = {}
            try:
                await self._runner.connect()
                self._remove_done()
                self._admit()
                if counts := {reply: reply.count for reply in self._running}:
                    await self._runner.step()
            except Exception as error:  # such as layers that fit nowhere: no reply may be left to hang
                for reply in [*self._running, *self._waiting]:
                    reply.fail(error)
            for reply in (reply for reply, count in counts.items() if reply.count > count):
                self.metrics.generated_tokens.inc()
                if reply.count == 1:
                    self.metrics.first_token.observe(time.monotonic() - reply.created_at)
                reply.changed.set()
            self._remove_done()

    def _remove_done(self) -> None:
        for reply in (reply for reply in [*self._running, *self._waiting] if reply.is_done):
            if reply in self._running:
                self._running.remove(reply)
                self._runner.finish(reply)
            else:
                self._waiting.remove(reply)
            reply.changed.set()
        self._cluster.running = len(self._running)

    def _admit(self) -> None:
        """In order of arrival. But a request's further replies take only half of the room, to leave some for others."""
        used, requests = sum(reply.capacity for reply in self._running), {reply.request for reply in self._running}
        for is_further in (False, True):
            for reply in list(self._waiting):
                if (reply.request in requests) != is_further:
                    continue
                share = 0.5 if is_further else 1
                if used + reply.capacity > share * self._tokens or len(self._running) >= share * MAX_BATCH:
                    return
                self._runner.start(reply)
                self._waiting.remove(reply)
                self._running.append(reply)
                self._cluster.running, used = len(self._running), used + reply.capacity
                requests.add(reply.request)
                self.metrics.prompt_tokens.inc(len(reply.prompt))
                self.metrics.cached_tokens.inc(reply.cached)
