"""Keeps a model's layers loaded on the nodes that are there, and moves them as workers come and go.

It runs on the server's event loop. The head's own layers are loaded and run in one other thread.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from trainkit.base.console import say
from trainkit.base.errors import TrainkitError, explain
from trainkit.base.process import release_memory
from trainkit.inference.stage import ModelSpec
from trainkit.inference.stage_weights import StageWeights
from trainkit.serving.cluster.connection import WorkerConnection, WorkerLost
from trainkit.serving.cluster.members import Members
from trainkit.serving.cluster.placement import HEAD, DoesNotFit, Sizes, describe_span, place
from trainkit.serving.cluster.weight_transfer import WeightSender

JOIN_WAIT = 60.0  # seconds that a new worker waits for running requests to end. After that they are replayed.
RETRY = 10.0  # seconds before a failed load is tried again


@dataclass(frozen=True)
class LayeredModel:
    """A built-in transformer, whose layers can be placed on any node. Its weights stay in their files until needed."""

    spec: ModelSpec
    weights: StageWeights
    sizes: Sizes
    device: torch.device


@dataclass(frozen=True)
class Route:
    """The way of a token: through the workers in order, and then through the head's layers, if it has any."""

    workers: tuple[WorkerConnection, ...]
    spans: dict[str, range]  # by the node's name

    @property
    def is_broken(self) -> bool:
        return any(worker.cause for worker in self.workers)


class Balancer:
    def __init__(self, model: LayeredModel, head_memory: int, min_workers: int) -> None:
        self.model = model
        self.members = Members(self._request_rebalance)
        self.stage = model.spec.stage(model.device)  # the head's own
        self.thread = ThreadPoolExecutor(1, "trainkit-compute")  # the only one that uses `stage`
        self.route: Route | None = None
        self.problem = ""  # why there is no route. Clients read it, so it names no node and no file.
        self.is_in_use: Callable[[], bool] = lambda: False  # whether moving layers would interrupt a reply
        self._head_memory = head_memory
        self._min_workers = min_workers
        self._sender = WeightSender(model.spec, model.weights)
        self._changed = asyncio.Event()
        self._settled = asyncio.Event()
        self._rebalancing: asyncio.Task[None] | None = None
        self.thread.submit(self.stage.backend.load_ends, model.weights.ends()).result()
        if spans := self._plan({}):
            self.thread.submit(self._load_head_layers, spans[HEAD]).result()
            self.route = Route((), spans)
        self._settled.set()

    @property
    def state(self) -> str:
        if not self._settled.is_set():
            return "loading"
        return "waiting" if self.problem else "ready"

    def span_of(self, node: str) -> range:
        return self.route.spans.get(node, range(0)) if self.route else range(0)

    async def working_route(self) -> Route:
        """Waits while layers are being moved."""
        while not self._settled.is_set() or (self.route and self.route.is_broken):
            if self._settled.is_set():
                self.route = None
                self._settled.clear()
                self._request_rebalance()
            await self._settled.wait()
        if self.route is None:
            raise DoesNotFit(self.problem)
        return self.route

    def _request_rebalance(self) -> None:
        self._rebalancing = self._rebalancing or asyncio.create_task(self._rebalance_on_changes())
        self._changed.set()

    async def _rebalance_on_changes(self) -> None:
        while await self._changed.wait():
            deadline = time.monotonic() + JOIN_WAIT
            while self.is_in_use() and self.route and not self.route.is_broken and time.monotonic() < deadline:
                await asyncio.sleep(0.02)
            self._changed.clear()
            try:
                await self._rebalance()
            except WorkerLost:
                self._changed.set()
            except Exception as error:  # out of memory, or model files deleted: requests must not hang
                self.problem = "The layers could not be loaded. The server's own output says why."
                self.members.announce(f"The layers could not be loaded. {explain(error)}", is_warning=True)
                asyncio.get_running_loop().call_later(RETRY, self._request_rebalance)
            if self.route or not self._changed.is_set():
                self._settled.set()

    async def _rebalance(self) -> None:
        workers = self.members.usable()
        spans = self._plan(workers)
        route = Route(tuple(workers[name] for name in spans if name != HEAD), spans)
        if route == self.route:
            return
        self.route = None
        if not spans:
            return
        self._settled.clear()
        loop = asyncio.get_running_loop()
        on_head = loop.run_in_executor(self.thread, self._load_head_layers, spans.get(HEAD, range(0)))
        on_workers = [self._sender.load(worker, spans.get(name, range(0))) for name, worker in workers.items()]
        for failure in await asyncio.gather(on_head, *on_workers, return_exceptions=True):
            if failure:
                raise failure
        self.route = route
        self._min_workers = 0
        placement = ", ".join(f"{describe_span(span)} on {name or 'the head'}" for name, span in spans.items())
        self.members.announce(f"Ready: {placement}.")

    def _plan(self, workers: dict[str, WorkerConnection]) -> dict[str, range]:
        """Each node's layers. If they cannot be placed, this sets `problem` and returns an empty dict."""
        try:
            if len(workers) < self._min_workers:
                raise TrainkitError(f"The head is waiting for workers: it has {len(workers)} of {self._min_workers}.")
            memories = {name: worker.handshake.memory for name, worker in workers.items()}
            spans = place(self.model.sizes, memories, self._head_memory)
        except TrainkitError as error:
            if self.problem != str(error):
                say(str(error))
            self.problem = str(error)
            return {}
        self.problem = ""
        return spans

    def _load_head_layers(self, span: range) -> None:
        for layer in self.stage.keep_only(span):
            self.stage.load_layer(layer, self.model.weights.layer(layer))
        release_memory()
