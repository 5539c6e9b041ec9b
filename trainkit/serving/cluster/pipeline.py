"""Passes the engine's tokens through the layers on each node."""

import asyncio
from collections.abc import Sequence
from concurrent import futures
from contextlib import suppress
from typing import Any

from torch import Tensor

from trainkit.base.errors import TrainkitError
from trainkit.inference.pipeline_runner import PipelineRunner
from trainkit.inference.stage import CacheEvicted, ChunkSpec
from trainkit.serving.cluster import messages
from trainkit.serving.cluster.balancer import Balancer, Route
from trainkit.serving.cluster.connection import WorkerConnection, WorkerLost
from trainkit.serving.cluster.placement import HEAD
from trainkit.serving.engine import AsyncEngine


class ClusterEngine(AsyncEngine):
    """An engine whose layers may move between one step and the next."""

    def __init__(self, balancer: Balancer) -> None:
        cache_tokens = balancer.model.spec.cache_tokens
        self._balancer = balancer
        self._pipeline = ClusterPipeline(balancer)
        self._runner = PipelineRunner(self._pipeline, cache_tokens)
        super().__init__(self._runner, cache_tokens, balancer.thread)
        self.metrics.cache_kept.set_function(lambda: self._runner.prefixes.kept_tokens)
        balancer.is_in_use = lambda: self.scheduler.has_work

    @property
    def problem(self) -> str:
        return self._balancer.problem

    async def before_step(self) -> None:
        route = await self._balancer.working_route()
        if route is not self._pipeline.route:
            self._pipeline.follow(route)
            await asyncio.wrap_future(self._balancer.thread.submit(self._runner.forget_caches))


class ClusterPipeline:
    """The engine calls it in the compute thread. The workers' sockets belong to the event loop, so it waits on that."""

    _loop: asyncio.AbstractEventLoop

    def __init__(self, balancer: Balancer) -> None:
        self.route = Route((), {})
        self._balancer = balancer
        self._stage = balancer.stage

    def follow(self, route: Route) -> None:
        """Call this on the event loop, between steps."""
        self.route = route
        self._loop = asyncio.get_running_loop()

    def forward(self, tokens: list[int], chunks: Sequence[ChunkSpec]) -> Tensor:
        self._check_route()
        x = self._stage.embed(tokens, chunks)
        if self.route.workers:
            passing = asyncio.run_coroutine_threadsafe(self._through_workers(x.cpu(), chunks), self._loop)
            while not futures.wait([passing], timeout=1).done:
                if self._loop.is_closed():  # the process could not exit while this thread waits
                    raise TrainkitError("The head is stopping.")
            x = passing.result()
        return self._stage.forward(x, chunks) if HEAD in self.route.spans else x

    def logits(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._stage.logits(parts)

    def copy_cache(self, source: str, sequence: str, length: int, capacity: int, move: bool) -> None:
        self._notify_workers("copy_cache", source, sequence, length, capacity, move)
        with suppress(RuntimeError, MemoryError):  # out of memory: the reply will find no cache, and be replayed
            self._stage.copy_cache(source, sequence, length, capacity, move)

    def drop_cache(self, sequence: str) -> None:
        self._notify_workers("drop_cache", sequence)
        self._stage.drop_cache(sequence)

    def warn(self, text: str) -> None:
        self._balancer.members.announce(text, is_warning=True)

    async def _through_workers(self, x: Tensor, chunks: Sequence[ChunkSpec]) -> Tensor:
        for worker in self.route.workers:
            self._check_route()
            x = await _forward_on_worker(worker, x, chunks)
        return x

    def _check_route(self) -> None:
        if self.route is not self._balancer.route:  # a node may hold other layers by now
            raise CacheEvicted("The layers have moved.")
        if self.route.is_broken:
            raise CacheEvicted("A worker is gone.")

    def _notify_workers(self, what: str, *arguments: Any) -> None:
        """Each gets it after all earlier calls. Nothing waits for it."""

        def notify(worker: WorkerConnection) -> None:
            worker.notify(what, arguments=arguments)

        for worker in self.route.workers:
            if not worker.cause:
                self._loop.call_soon_threadsafe(notify, worker)


async def _forward_on_worker(worker: WorkerConnection, x: Tensor, chunks: Sequence[ChunkSpec]) -> Tensor:
    with suppress(messages.BadMessage):
        _, content = await worker.call("forward", messages.to_bytes(x), chunks=chunks)
        y = messages.to_tensor(content)
        if y.shape == x.shape and y.dtype == x.dtype:
            return y
    worker.fail("its output is not a tensor of the expected shape and dtype")
    raise WorkerLost(f"The worker {worker.name} returned an invalid tensor.")
