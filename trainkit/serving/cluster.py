"""The head's view of its nodes: who is there, who holds which layers, and moving layers when that changes.

Everything here runs on the server's event loop, and the head's own computing on one other thread.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil

from trainkit.base.console import say
from trainkit.base.devices import device_name
from trainkit.base.errors import TrainkitError, explain
from trainkit.serving.connection import WorkerConnection, WorkerLost
from trainkit.serving.placement import HEAD, DoesNotFit, place, words
from trainkit.serving.served import LayeredModel
from trainkit.serving.stage import Stage
from trainkit.serving.weight_source import WeightSource

T = TypeVar("T")
MAX_WORKERS = 256
MAX_EVENTS = 12  # the most recent are kept for the page
JOIN_WAIT = 60.0  # seconds that a new worker waits for a moment with no request, before those running are replayed
RETRY = 10.0  # seconds after a failure to load
SHUNNED = 60.0  # seconds for which a worker that has failed gets no layers when it comes back


@dataclass(frozen=True, eq=False)
class Route:
    """The nodes that a token passes, in order. None is the head."""

    stops: tuple[tuple[WorkerConnection | None, range], ...]

    @property
    def is_broken(self) -> bool:
        return any(link and link.cause for link, _ in self.stops)


class Cluster:
    def __init__(self, model: LayeredModel | None, memory: int, least_workers: int = 0) -> None:
        self.model, self.memory, self.links = model, memory, dict[str, WorkerConnection]()
        self.problem = ""  # why there is no route
        self.running = 0  # requests
        self._events = deque[dict[str, Any]](maxlen=MAX_EVENTS)
        self._route: Route | None = None
        self._least_workers, self._failed_at = least_workers, dict[str, float]()
        self._thread = ThreadPoolExecutor(1, "trainkit-compute")  # first come, first served: requests take turns
        self._changed, self._settled = asyncio.Event(), asyncio.Event()
        self._keeper: asyncio.Task[None] | None = None
        if model:
            self._weight_source = WeightSource(model.spec, model.weights, model.identity)
            self.stage = Stage(model.spec, model.device)
            self._thread.submit(self.stage.load_ends, model.weights.__getitem__).result()
            if spans := self._plan({}):
                self._thread.submit(self._hold, spans[HEAD]).result()
                self._route = Route(((None, spans[HEAD]),))
        self._settled.set()

    async def compute(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    async def route(self) -> Route:
        """It waits while layers are on the move."""
        while not self._settled.is_set() or (self._route and self._route.is_broken):
            if self._settled.is_set():
                self._unsettle()
            await self._settled.wait()
        if self._route is None:
            raise DoesNotFit(self.problem)
        return self._route

    def drop(self, request: str) -> None:
        self._thread.submit(self.stage.drop, request)

    def is_current(self, route: Route) -> bool:
        return route is self._route

    def announce(self, text: str, is_warning: bool = False) -> None:
        """Print an event, and keep it for the page. One that repeats, as a replay does for each reply, counts once."""
        if self._events and self._events[-1]["text"] == text:
            self._events[-1]["time"] = time.time()
        else:
            self._events.append({"time": time.time(), "text": text, "is_warning": is_warning})
            say(text)

    async def refusal_of(self, link: WorkerConnection) -> str | None:
        """A namesake may be a worker that was restarted, and whose old line has not been found dead yet."""
        if (other := self.links.get(link.name)) and other.handshake.process != link.handshake.process:
            with suppress(WorkerLost):
                await other.call("ping", at=time.monotonic(), timeout=other.timeout)
                return "Another worker has this name. Give each its own, with --name or NODE_ID."
        return f"There are {MAX_WORKERS} workers, the most." if len(self.links) >= MAX_WORKERS else None

    async def attend(self, link: WorkerConnection) -> None:
        """For as long as the worker is there."""
        if earlier := self.links.get(link.name):
            earlier.end("it connected again")
        self.links[link.name] = link
        self.announce(f"The worker {link.name} has joined.")
        self._wake()
        try:
            await link.run()
        finally:
            if self.links.get(link.name) is link:
                del self.links[link.name]
            if link.has_failed:
                self._failed_at[link.name] = time.monotonic()
                asyncio.get_running_loop().call_later(SHUNNED + 1, self._wake)
            self.announce(f"The worker {link.name} is gone: {link.cause}.", is_warning=True)
            self._wake()

    def describe(self) -> dict[str, Any]:
        spans = {link.name if link else HEAD: span for link, span in (self._route.stops if self._route else ())}

        def share(name: str) -> dict[str, Any]:
            if not self.model or not (span := spans.get(name)):
                return {"span": None, "needs": 0}
            return {"span": [span.start, span.stop], "needs": self.model.sizes.of(span)}

        head = {"name": "head", "memory": self.memory, "resident": psutil.Process().memory_info().rss, **share(HEAD)}
        if self.model:
            head |= {"device": device_name(self.model.device), "cached_tokens": self.stage.cached_tokens}
            head["needs"] += self.model.sizes.ends
        workers = [
            link.handshake.model_dump(include={"name", "memory", "device"})
            | {"latency": link.latency, "loaded": link.loaded, **link.report, **share(name)}
            for name, link in self.links.items()
        ]
        state = "loading" if not self._settled.is_set() else "waiting" if self.problem else "ready"
        events = list(self._events)
        return {"state": state, "problem": self.problem or None, "head": head, "workers": workers, "events": events}

    def _wake(self) -> None:
        if self.model:
            self._keeper = self._keeper or asyncio.create_task(self._keep())
            self._changed.set()

    def _unsettle(self) -> None:
        self._route = None
        self._settled.clear()
        self._wake()

    async def _keep(self) -> None:
        while await self._changed.wait():
            deadline = time.monotonic() + JOIN_WAIT
            while self.running and self._route and not self._route.is_broken and time.monotonic() < deadline:
                await asyncio.sleep(0.02)
            self._changed.clear()
            try:
                await self._arrange()
            except WorkerLost:
                self._changed.set()
            except Exception as error:  # no memory, or the model's files have gone: requests must not wait for ever
                self.problem = f"The layers could not be loaded. {explain(error)}"
                say(f"error: {self.problem}")
                asyncio.get_running_loop().call_later(RETRY, self._wake)
            if self._route or not self._changed.is_set():
                self._settled.set()

    async def _arrange(self) -> None:
        now = time.monotonic()
        links = {
            name: link
            for name, link in sorted(self.links.items())  # by name, so that one who dials again gets the same span
            if not link.cause and now - self._failed_at.get(name, -math.inf) >= SHUNNED
        }
        spans = self._plan(links)
        stops = tuple((links.get(name), span) for name, span in spans.items())
        if self._route and self._route.stops == stops:
            return
        self._route = None
        if not stops:
            return
        self._settled.clear()
        loading = [self._weight_source.load(link, spans.get(name, range(0))) for name, link in links.items()]
        for failure in await asyncio.gather(
            self.compute(self._hold, spans.get(HEAD, range(0))), *loading, return_exceptions=True
        ):
            if failure:
                raise failure
        self._route, self._least_workers = Route(stops), 0
        placement = ", ".join(f"{words(span)} on {name or 'the head'}" for name, span in spans.items())
        self.announce(f"Ready: {placement}.")

    def _plan(self, links: dict[str, WorkerConnection]) -> dict[str, range]:
        """Nothing, if there is a `problem`."""
        assert self.model
        try:
            if len(links) < self._least_workers:
                raise TrainkitError(f"The head is waiting for workers: it has {len(links)} of {self._least_workers}.")
            spans = place(self.model.sizes, {name: link.handshake.memory for name, link in links.items()}, self.memory)
        except TrainkitError as error:
            if self.problem != str(error):
                say(str(error))
            self.problem = str(error)
            return {}
        self.problem = ""
        return spans

    def _hold(self, span: range) -> None:
        assert self.model
        for layer in self.stage.keep_only(span):
            self.stage.load_layer(layer, self.model.weights.__getitem__)
