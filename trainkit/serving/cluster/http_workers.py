"""Workers that have an address: registering them, and running the test model over them by the JSON routes."""

import asyncio
import itertools
import json
import time
from dataclasses import dataclass
from typing import Any

import httpx
import numpy as np
from fastapi import FastAPI
from pydantic import BaseModel, Field, JsonValue
from starlette.responses import Response

from trainkit.base.errors import InputError, TrainkitError
from trainkit.runs.metrics_log import plain
from trainkit.serving.cluster import testmodel
from trainkit.serving.cluster.balancer import MAX_WORKERS, Cluster
from trainkit.serving.cluster.testmodel import Array, Numbers, Shards
from trainkit.web.address import checked_url
from trainkit.web.app import reply

HEARTBEAT_TIMEOUT = 90.0  # seconds without a heartbeat: three missed in a row


class Named(BaseModel):
    worker_id: str = Field(min_length=1, max_length=200)


class Registration(Named):
    worker_url: str | None = Field(None, max_length=2000)
    info: JsonValue = None
    check: bool = False  # poll its status, now and periodically: a worker added on the page sends no heartbeat


class Size(BaseModel):
    layers: int = Field(4, ge=1, le=12)
    width: int = Field(128, ge=32, le=512)


class Text(BaseModel):
    text: str = Field(max_length=100_000)


@dataclass
class Entry:
    url: str | None
    info: Any
    registered_at: float
    last_seen: float
    is_polled: bool = False
    refusal: str | None = None


class WorkerRegistry:
    def __init__(self, cluster: Cluster, token: str) -> None:
        self._cluster, self._token, self._entries = cluster, token, dict[str, Entry]()
        self._spans: list[tuple[str | None, range]] = []  # of the test model. None is the head.
        self.size: Size | None = None
        self._busy, self._pollers = asyncio.Lock(), dict[str, asyncio.Task[None]]()

    def workers(self) -> list[dict[str, Any]]:
        """The workers that registered an address, and those connected by WebSocket."""
        spans = {name: [span.start, span.stop] for name, span in self._spans}
        return [
            {"worker_id": name, "url": one.url, "info": one.info, "registered_at": one.registered_at}
            | {"last_seen": one.last_seen, "status": "refused" if one.refusal else "online"}
            | {"refusal": one.refusal, "test_span": spans.get(name)}
            for name, one in self._live_entries().items()
        ]

    async def register(self, request: Registration) -> str:
        """Returns the name under which the worker is listed. One that is already connected keeps its one entry."""
        url = request.worker_url and checked_url(request.worker_url, "worker_url")
        if len(json.dumps(request.info)) > 65_536:
            raise InputError("info should be 64 kB at most.")
        name = request.worker_id
        if request.check:  # its own name, since one worker can have several addresses
            name = str((await self._post(url or "", "status")).get("node_id") or name)[:200]
        present = self._live_entries()
        if name not in self._cluster.connections:
            name = self._connected_by_url().get(url or "", name)
        if name in self._cluster.connections:
            present[name].url, present[name].refusal = url or present[name].url, None
            return name
        if name not in present and len(present) >= MAX_WORKERS:
            raise InputError(f"The limit of {MAX_WORKERS} workers is reached.")
        self._entries[name] = Entry(url, plain(request.info) or {}, time.time(), time.time(), request.check)
        if request.check and (name not in self._pollers or self._pollers[name].done()):
            self._pollers[name] = asyncio.create_task(self._poll(name))
        return name

    def heartbeat(self, name: str) -> bool:
        if entry := self._live_entries().get(name):
            entry.last_seen = time.time()
        return entry is not None

    async def load(self, size: Size) -> None:
        async with self._busy:
            await self._load(size)

    async def run(self, text: str) -> dict[str, Any]:
        """If a worker fails, or its output differs from the head's own, the layers are reassigned."""
        async with self._busy:
            if self.size is None:
                raise InputError("The test model is not loaded. Load it first.")
            while True:
                x, stages = testmodel.from_text(text, self.size.width), []
                try:
                    for name, span in self._spans:
                        start, x = time.perf_counter(), await self._forward(name, span, x)
                        stages.append(
                            {"node": name, "span": [span.start, span.stop], "seconds": time.perf_counter() - start}
                        )
                    return testmodel.as_json(x) | {"stages": stages}
                except TrainkitError as error:
                    self._refuse(name, error)
                    await self._load(self.size)

    def _live_entries(self) -> dict[str, Entry]:
        for name, worker in self._cluster.connections.items():
            entry = self._entries.get(name)
            if entry is None or entry.registered_at < worker.joined_at:
                info = worker.handshake.model_dump(include={"memory", "device"}) | {"dialled_in": True}
                entry = self._entries[name] = Entry(worker.handshake.url, info, worker.joined_at, 0)
            entry.last_seen = worker.last_seen
        connected = self._connected_by_url()
        self._entries = {
            name: one
            for name, one in self._entries.items()
            if name in self._cluster.connections
            or (
                time.time() - one.last_seen < HEARTBEAT_TIMEOUT
                and not _is_websocket_worker(one)
                and one.url not in connected
            )
        }
        return self._entries

    def _connected_by_url(self) -> dict[str, str]:
        return {
            worker.handshake.url: name for name, worker in self._cluster.connections.items() if worker.handshake.url
        }

    async def _load(self, size: Size) -> None:
        self.size = size
        while True:
            # An address gets one span, because a second would replace the first there.
            by_url = {one.url: name for name, one in self._live_entries().items() if one.url and not one.refusal}
            names: list[str | None] = [*by_url.values()]
            names = names[: size.layers] or [None]
            cuts = [size.layers * number // len(names) for number in range(len(names) + 1)]
            self._spans = list(zip(names, itertools.starmap(range, itertools.pairwise(cuts)), strict=True))
            try:
                for name, span in self._spans:
                    await self._send_layers(name, span)
                return
            except TrainkitError as error:
                self._refuse(name, error)

    async def _send_layers(self, name: str | None, span: range) -> None:
        """Send a worker its layers, then check it with a probe, since older workers compute something else."""
        if name is not None:
            await self._post(self._url(name), "clear_shards", optional=True)
            for shard, array in self._reference_shards(span).held.items():
                body = {"name": shard, "data": array.tolist(), "shape": array.shape, "dtype": "float32"}
                await self._post(self._url(name), "store_shard", body)
            assert self.size
            await self._forward(name, span, np.random.default_rng(0).standard_normal((2, self.size.width), np.float32))

    async def _forward(self, name: str | None, span: range, x: Array) -> Array:
        expected = await asyncio.to_thread(self._reference_shards(span).forward, x)
        if name is None:
            return expected
        answer = await self._post(self._url(name), "forward", {"data": x.tolist(), "shape": x.shape})
        found = Numbers(data=answer.get("output")).array()
        if found.shape != expected.shape or not np.allclose(
            found, expected, rtol=1e-3, atol=1e-4 * (1 + np.abs(expected).max())
        ):
            raise TrainkitError("Its answer differs from relu(x W + b) over its layers. Upgrade it, or restart it.")
        return found

    def _reference_shards(self, span: range) -> Shards:
        assert self.size
        shards = Shards()
        shards.held = {name: one for number in span for name, one in testmodel.layer(number, self.size.width).items()}
        return shards

    def _url(self, name: str) -> str:
        if not (entry := self._live_entries().get(name)) or not entry.url:
            raise TrainkitError(f"{name} is gone.")
        return entry.url

    def _refuse(self, name: str | None, error: TrainkitError) -> None:
        if name is None:
            raise error
        if name in self._entries:
            self._entries[name].refusal = str(error)

    async def _poll(self, name: str) -> None:
        while (entry := self._live_entries().get(name)) and entry.is_polled:
            await asyncio.sleep(HEARTBEAT_TIMEOUT / 3)
            try:
                await self._post(entry.url or "", "status")
                entry.last_seen = time.time()
            except TrainkitError:
                continue

    async def _post(self, url: str, route: str, body: Any = None, optional: bool = False) -> dict[str, Any]:
        try:
            async with httpx.AsyncClient(headers={"authorization": f"Bearer {self._token}"}, timeout=20) as client:
                response = await client.post(f"{url}/api/{route}", json=body or {})
            if optional and response.status_code in (404, 405):
                return {}
            return dict(response.raise_for_status().json())
        except httpx.HTTPStatusError as error:
            advice = " Give it this head's SECRET_TOKEN." if error.response.status_code == 401 else ""
            raise InputError(f"{url} answers {route} with {error.response.status_code}.{advice}") from None
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, TypeError) as error:
            raise InputError(f"{url} does not answer as a worker ({type(error).__name__}).") from None


def _is_websocket_worker(entry: Entry) -> bool:
    return isinstance(entry.info, dict) and bool(entry.info.get("dialled_in"))


def add_registry_routes(app: FastAPI, registry: WorkerRegistry) -> None:
    @app.post("/api/register_worker")
    async def register_worker(request: Registration) -> Response:
        return reply({"success": True, "message": f"Worker {await registry.register(request)} is registered."})

    @app.post("/api/heartbeat")
    async def heartbeat(named: Named) -> Response:
        return reply({"success": registry.heartbeat(named.worker_id)})

    @app.post("/api/get_workers")
    async def get_workers() -> Response:
        return reply({"workers": registry.workers()})

    @app.post("/api/load_test_model")
    async def load_test_model(size: Size) -> Response:
        await registry.load(size)
        return reply({"success": True, "workers": registry.workers()})

    @app.post("/api/run_test_model")
    async def run_test_model(request: Text) -> Response:
        return reply(await registry.run(request.text))
