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
from trainkit.serving.cluster.members import MAX_WORKERS, Members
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


class ModelSize(BaseModel):
    layers: int = Field(4, ge=1, le=12)
    width: int = Field(128, ge=32, le=512)


class Text(BaseModel):
    text: str = Field(max_length=100_000)


@dataclass
class RosterEntry:
    url: str | None
    info: Any
    registered_at: float
    last_seen: float
    is_polled: bool = False
    refusal: str | None = None


class HttpWorkers:
    def __init__(self, members: Members, token: str) -> None:
        self.test_size: ModelSize | None = None  # None until the test model is loaded
        self._members = members
        self._token = token
        self._entries: dict[str, RosterEntry] = {}
        self._spans: list[tuple[str | None, range]] = []  # of the test model. None is the head.
        self._busy = asyncio.Lock()
        self._pollers: dict[str, asyncio.Task[None]] = {}

    def roster(self) -> list[dict[str, Any]]:
        """The workers that registered an address, and those connected by WebSocket."""
        spans = {name: [span.start, span.stop] for name, span in self._spans}
        return [
            {
                "worker_id": name,
                "url": entry.url,
                "info": entry.info,
                "registered_at": entry.registered_at,
                "last_seen": entry.last_seen,
                "status": "refused" if entry.refusal else "online",
                "refusal": entry.refusal,
                "test_span": spans.get(name),
            }
            for name, entry in self._live_entries().items()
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
        if name not in self._members.connections:
            name = self._connected_by_url().get(url or "", name)
        if name in self._members.connections:
            present[name].url = url or present[name].url
            present[name].refusal = None
            return name
        if name not in present and len(present) >= MAX_WORKERS:
            raise InputError(f"The limit of {MAX_WORKERS} workers is reached.")
        self._entries[name] = RosterEntry(url, plain(request.info) or {}, time.time(), time.time(), request.check)
        if request.check and (name not in self._pollers or self._pollers[name].done()):
            self._pollers[name] = asyncio.create_task(self._poll(name))
        return name

    def heartbeat(self, name: str) -> bool:
        if entry := self._live_entries().get(name):
            entry.last_seen = time.time()
        return entry is not None

    async def load_test_model(self, size: ModelSize) -> None:
        async with self._busy:
            await self._load(size)

    async def run_test_model(self, text: str) -> dict[str, Any]:
        """If a worker fails, or its output differs from the head's own, the layers are reassigned."""
        async with self._busy:
            if self.test_size is None:
                raise InputError("The test model is not loaded. Load it first.")
            while True:
                x = testmodel.from_text(text, self.test_size.width)
                stages = []
                try:
                    for name, span in self._spans:
                        start = time.perf_counter()
                        x = await self._forward(name, span, x)
                        seconds = time.perf_counter() - start
                        stages.append({"node": name, "span": [span.start, span.stop], "seconds": seconds})
                    return testmodel.as_json(x) | {"stages": stages}
                except TrainkitError as error:
                    self._refuse(name, error)
                    await self._load(self.test_size)

    def _live_entries(self) -> dict[str, RosterEntry]:
        for name, worker in self._members.connections.items():
            entry = self._entries.get(name)
            if entry is None or entry.registered_at < worker.joined_at:
                info = worker.handshake.model_dump(include={"memory", "device"}) | {"dialled_in": True}
                entry = self._entries[name] = RosterEntry(worker.handshake.url, info, worker.joined_at, 0)
            entry.last_seen = worker.last_seen
        connected_urls = self._connected_by_url()

        def is_live(name: str, entry: RosterEntry) -> bool:
            if name in self._members.connections:
                return True
            is_recent = time.time() - entry.last_seen < HEARTBEAT_TIMEOUT
            return is_recent and not _is_websocket_worker(entry) and entry.url not in connected_urls

        self._entries = {name: entry for name, entry in self._entries.items() if is_live(name, entry)}
        return self._entries

    def _connected_by_url(self) -> dict[str, str]:
        return {
            worker.handshake.url: name for name, worker in self._members.connections.items() if worker.handshake.url
        }

    async def _load(self, size: ModelSize) -> None:
        self.test_size = size
        while True:
            # An address gets one span, because a second would replace the first there.
            by_url = {
                entry.url: name for name, entry in self._live_entries().items() if entry.url and not entry.refusal
            }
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
            assert self.test_size
            probe = np.random.default_rng(0).standard_normal((2, self.test_size.width), np.float32)
            await self._forward(name, span, probe)

    async def _forward(self, name: str | None, span: range, x: Array) -> Array:
        expected = await asyncio.to_thread(self._reference_shards(span).forward, x)
        if name is None:
            return expected
        answer = await self._post(self._url(name), "forward", {"data": x.tolist(), "shape": x.shape})
        found = Numbers(data=answer.get("output")).array()
        tolerance = 1e-4 * (1 + np.abs(expected).max())
        if found.shape != expected.shape or not np.allclose(found, expected, rtol=1e-3, atol=tolerance):
            raise TrainkitError("Its answer differs from relu(x W + b) over its layers. Upgrade it, or restart it.")
        return found

    def _reference_shards(self, span: range) -> Shards:
        assert self.test_size
        shards = Shards()
        for number in span:
            shards.held |= testmodel.layer(number, self.test_size.width)
        return shards

    def _url(self, name: str) -> str:
        entry = self._live_entries().get(name)
        if not entry or not entry.url:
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


def _is_websocket_worker(entry: RosterEntry) -> bool:
    return isinstance(entry.info, dict) and bool(entry.info.get("dialled_in"))


def add_http_worker_routes(app: FastAPI, workers: HttpWorkers) -> None:
    @app.post("/api/register_worker")
    async def register_worker(request: Registration) -> Response:
        return reply({"success": True, "message": f"Worker {await workers.register(request)} is registered."})

    @app.post("/api/heartbeat")
    async def heartbeat(named: Named) -> Response:
        return reply({"success": workers.heartbeat(named.worker_id)})

    @app.post("/api/get_workers")
    async def get_workers() -> Response:
        return reply({"workers": workers.roster()})

    @app.post("/api/load_test_model")
    async def load_test_model(size: ModelSize) -> Response:
        await workers.load_test_model(size)
        return reply({"success": True, "workers": workers.roster()})

    @app.post("/api/run_test_model")
    async def run_test_model(request: Text) -> Response:
        return reply(await workers.run_test_model(request.text))
