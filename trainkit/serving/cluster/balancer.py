"""The head's view of the cluster: which workers are connected, which layers each holds, and reassigning them.

Everything here runs on the server's event loop, except the head's own model computation, which has one thread.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import psutil

from trainkit.base.console import say
from trainkit.base.devices import device_name
from trainkit.base.errors import TrainkitError, explain
from trainkit.serving.cluster.connection import WorkerConnection, WorkerLost
from trainkit.serving.cluster.placement import HEAD, DoesNotFit, describe_span, place
from trainkit.serving.cluster.weight_transfer import WeightSource
from trainkit.serving.loading import LayeredModel
from trainkit.serving.stage import Stage, names_in

T = TypeVar("T")
MAX_WORKERS = 256
MAX_EVENTS = 12  # the most recent are kept for the page
JOIN_WAIT = 60.0  # seconds that a new worker waits for running requests to end. After that they are replayed.
RETRY = 10.0  # seconds before a failed load is tried again
FAILURE_COOLDOWN = 60.0  # seconds for which a worker that has failed gets no layers when it comes back


@dataclass(frozen=True, eq=False)
class Route:
    """The nodes that a token passes through, in order, each with its layers. None is the head."""

    hops: tuple[tuple[WorkerConnection | None, range], ...]

    @property
    def is_broken(self) -> bool:
        return any(worker and worker.cause for worker, _ in self.hops)


class Cluster:
    def __init__(self, model: LayeredModel | None, memory: int, min_workers: int = 0) -> None:
        self.model, self.memory, self.connections = model, memory, dict[str, WorkerConnection]()
        self.problem = ""  # why there is no route. Clients read it, so it names no node and no file.
        self.running = 0  # sequences
        self._events = deque[dict[str, Any]](maxlen=MAX_EVENTS)
        self._route: Route | None = None
        self._min_workers, self._failed_at = min_workers, dict[str, float]()
        self._thread = ThreadPoolExecutor(1, "trainkit-compute")
        self._changed, self._settled = asyncio.Event(), asyncio.Event()
        self._rebalancer: asyncio.Task[None] | None = None
        if model:
            self._weight_source = WeightSource(model.spec, model.weights, model.identity)
            self.stage = Stage(model.spec, model.device)
            self._thread.submit(self.stage.load_embedding_and_output, model.weights).result()
            if spans := self._plan({}):
                self._thread.submit(self._load_head_layers, spans[HEAD]).result()
                self._route = Route(((None, spans[HEAD]),))
        self._settled.set()

    @property
    def state(self) -> str:
        return "loading" if not self._settled.is_set() else "waiting" if self.problem else "ready"

    async def compute(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    async def route(self) -> Route:
        """The current route. Waits while layers are being reassigned."""
        while not self._settled.is_set() or (self._route and self._route.is_broken):
            if self._settled.is_set():
                self._invalidate_route()
            await self._settled.wait()
        if self._route is None:
            raise DoesNotFit(self.problem)
        return self._route

    def tell(self, route: Route, what: Literal["copy", "drop"], *arguments: Any) -> None:
        """Call that method of each node's `Stage`, after all earlier calls, without waiting for it."""
        for worker, _ in route.hops:
            if worker:
                worker.notify(what, arguments=arguments)
            else:
                self._thread.submit(getattr(self.stage, what), *arguments)

    def is_current(self, route: Route) -> bool:
        return route is self._route

    def announce(self, text: str, is_warning: bool = False) -> None:
        """Print an event, and keep it for the page. An immediate repeat only updates the event's time."""
        if self._events and self._events[-1]["text"] == text:
            self._events[-1]["time"] = time.time()
        else:
            self._events.append({"time": time.time(), "text": text, "is_warning": is_warning})
            say(text)

    async def refusal_reason(self, worker: WorkerConnection) -> str | None:
        """Why the worker may not join, if so. A name in use may belong to a dead connection, so ping that first."""
        if (other := self.connections.get(worker.name)) and other.handshake.process != worker.handshake.process:
            with suppress(WorkerLost):
                await other.call("ping", at=time.monotonic(), timeout=other.timeout)
                return "Another worker has this name. Give each its own, with --name or NODE_ID."
        return f"The limit of {MAX_WORKERS} workers is reached." if len(self.connections) >= MAX_WORKERS else None

    async def serve_worker(self, worker: WorkerConnection) -> None:
        """Keep the worker in the cluster until its connection ends."""
        if earlier := self.connections.get(worker.name):
            earlier.end("it connected again")
        self.connections[worker.name] = worker
        self.announce(f"The worker {worker.name} has joined.")
        self._request_rebalance()
        try:
            await worker.run()
        finally:
            if self.connections.get(worker.name) is worker:
                del self.connections[worker.name]
            if worker.has_failed:
                self._failed_at[worker.name] = time.monotonic()
                asyncio.get_running_loop().call_later(FAILURE_COOLDOWN + 1, self._request_rebalance)
            self.announce(f"The worker {worker.name} is gone: {worker.cause}.", is_warning=True)
            self._request_rebalance()

    def describe(self) -> dict[str, Any]:
        spans = {worker.name if worker else HEAD: span for worker, span in (self._route.hops if self._route else ())}

        def placement_of(name: str) -> dict[str, Any]:
            if not self.model or not (span := spans.get(name)):
                return {"span": None, "needs": 0}
            return {"span": [span.start, span.stop], "needs": self.model.sizes.of(span)}

        head = {
            "name": "head",
            "memory": self.memory,
            "resident": psutil.Process().memory_info().rss,
            **placement_of(HEAD),
        }
        if self.model:
            head |= {"device": device_name(self.model.device), "cached_tokens": self.stage.cached_tokens}
            head["needs"] += self.model.sizes.ends
        workers = [
            worker.handshake.model_dump(include={"name", "memory", "device"})
            | {"latency": worker.latency, "loaded": worker.loaded, **worker.report, **placement_of(name)}
            for name, worker in self.connections.items()
        ]
        readiness = {"state": self.state, "problem": self.problem or None}
        return {**readiness, "head": head, "workers": workers, "events": list(self._events)}

    def _request_rebalance(self) -> None:
        if self.model:
            self._rebalancer = self._rebalancer or asyncio.create_task(self._rebalance_loop())
            self._changed.set()

    def _invalidate_route(self) -> None:
        self._route = None
        self._settled.clear()
        self._request_rebalance()

    async def _rebalance_loop(self) -> None:
        while await self._changed.wait():
            deadline = time.monotonic() + JOIN_WAIT
            while self.running and self._route and not self._route.is_broken and time.monotonic() < deadline:
                await asyncio.sleep(0.02)
            self._changed.clear()
            try:
                await self._rebalance()
            except WorkerLost:
                self._changed.set()
            except Exception as error:  # out of memory, or model files deleted: requests must not hang
                self.problem = "The layers could not be loaded. The server's own output says why."
                self.announce(f"The layers could not be loaded. {explain(error)}", is_warning=True)
                asyncio.get_running_loop().call_later(RETRY, self._request_rebalance)
            if self._route or not self._changed.is_set():
                self._settled.set()

    async def _rebalance(self) -> None:
        now = time.monotonic()
        connections = {
            name: worker
            for name, worker in sorted(self.connections.items())  # so that a reconnecting worker keeps its span
            if not worker.cause and now - self._failed_at.get(name, -math.inf) >= FAILURE_COOLDOWN
        }
        spans = self._plan(connections)
        hops = tuple((connections.get(name), span) for name, span in spans.items())
        if self._route and self._route.hops == hops:
            return
        self._route = None
        if not hops:
            return
        self._settled.clear()
        loading = [self._weight_source.load(worker, spans.get(name, range(0))) for name, worker in connections.items()]
        for failure in await asyncio.gather(
            self.compute(self._load_head_layers, spans.get(HEAD, range(0))), *loading, return_exceptions=True
        ):
            if failure:
                raise failure
        self._route, self._min_workers = Route(hops), 0
        placement = ", ".join(f"{describe_span(span)} on {name or 'the head'}" for name, span in spans.items())
        self.announce(f"Ready: {placement}.")

    def _plan(self, connections: dict[str, WorkerConnection]) -> dict[str, range]:
        """Each node's layers. If they cannot be placed, this sets `problem` and returns an empty dict."""
        assert self.model
        try:
            if len(connections) < self._min_workers:
                raise TrainkitError(
                    f"The head is waiting for workers: it has {len(connections)} of {self._min_workers}."
                )
            spans = place(
                self.model.sizes, {name: worker.handshake.memory for name, worker in connections.items()}, self.memory
            )
        except TrainkitError as error:
            if self.problem != str(error):
                say(str(error))
            self.problem = str(error)
            return {}
        self.problem = ""
        return spans

    def _load_head_layers(self, span: range) -> None:
        assert self.model
        spec, weights, skeleton = self.model.spec, self.model.weights, self.model.spec.skeleton()
        for layer in self.stage.keep_only(span):
            names = names_in(skeleton, layer)
            self.stage.load_layer(layer, ((name, spec.layer_tensor(skeleton, weights, name)) for name in names))
        if not self.stage.batches:
            say(
                "note   Requests take turns, since batching would change this model's rounding here. --batch is faster."
            )
