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
from trainkit.runs.metrics import plain
from trainkit.serving import testmodel
from trainkit.serving.cluster import MAX_WORKERS, Cluster
from trainkit.serving.testmodel import Array, Numbers, Shards
from trainkit.web.address import checked_url
from trainkit.web.app import reply

SILENCE = 90.0  # seconds without a heartbeat: three that were due


class Named(BaseModel):
    worker_id: str = Field(min_length=1, max_length=200)


class Registration(Named):
    worker_url: str | None = Field(None, max_length=2000)
    info: JsonValue = None
    check: bool = False  # ask the worker first. One that the page adds sends no heartbeat, so the head goes on asking.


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
    is_asked: bool = False
    refusal: str | None = None


class WorkerRegistry:
    def __init__(self, cluster: Cluster, token: str) -> None:
        self._cluster, self._token, self._entries = cluster, token, dict[str, Entry]()
        self._spans: list[tuple[str | None, range]] = []  # of the test model. None is the head.
        self.size: Size | None = None
        self._busy, self._request = asyncio.Lock(), dict[str, asyncio.Task[None]]()

    def workers(self) -> list[dict[str, Any]]:
        """Those that registered, and those that dialled in."""
        spans = {name: [span.start, span.stop] for name, span in self._spans}
        return [
            {"worker_id": name, "url": one.url, "info": one.info, "registered_at": one.registered_at}
            | {"last_seen": one.last_seen, "status": "refused" if one.refusal else "online"}
            | {"refusal": one.refusal, "test_span": spans.get(name)}
            for name, one in self._present().items()
        ]

    async def register(self, asked: Registration) -> str:
        """Gives the name under which the worker is listed. One that is already connected keeps its one entry."""
        url = asked.worker_url and checked_url(asked.worker_url, "worker_url")
        if len(json.dumps(asked.info)) > 65_536:
            raise InputError("info should be 64 kB at most.")
        name = asked.worker_id
        if asked.check:  # its own name, since one worker can have several addresses
            name = str((await self._post(url or "", "status")).get("node_id") or name)[:200]
        present = self._present()
        if name not in self._cluster.links:
            name = self._connected_by_url().get(url or "", name)
        if name in self._cluster.links:
            present[name].url, present[name].refusal = url or present[name].url, None
            return name
        if name not in present and len(present) >= MAX_WORKERS:
            raise InputError(f"There are {MAX_WORKERS} workers, the most that a head takes.")
        self._entries[name] = Entry(url, plain(asked.info) or {}, time.time(), time.time(), asked.check)
        if asked.check and (name not in self._request or self._request[name].done()):
            self._request[name] = asyncio.create_task(self._keep_asking(name))
        return name

    def heard(self, name: str) -> bool:
        if entry := self._present().get(name):
            entry.last_seen = time.time()
        return entry is not None

    async def load(self, size: Size) -> None:
        async with self._busy:
            await self._load(size)

    async def run(self, text: str) -> dict[str, Any]:
        """If a worker fails, or answers what the head's own copy does not, the layers are dealt out again."""
        async with self._busy:
            if self.size is None:
                raise InputError("The test model is not loaded. Load it first.")
            while True:
                x, stages = testmodel.from_text(text, self.size.width), []
                try:
                    for name, span in self._spans:
                        start, x = time.perf_counter(), await self._through(name, span, x)
                        stages.append(
                            {"node": name, "span": [span.start, span.stop], "seconds": time.perf_counter() - start}
                        )
                    return testmodel.as_json(x) | {"stages": stages}
                except TrainkitError as error:
                    self._refuse(name, error)
                    await self._load(self.size)

    def _present(self) -> dict[str, Entry]:
        for name, link in self._cluster.links.items():
            entry = self._entries.get(name)
            if entry is None or entry.registered_at < link.joined_at:
                info = link.handshake.model_dump(include={"memory", "device"}) | {"dialled_in": True}
                entry = self._entries[name] = Entry(link.handshake.url, info, link.joined_at, 0)
            entry.last_seen = link.last_seen
        connected = self._connected_by_url()
        self._entries = {
            name: one
            for name, one in self._entries.items()
            if name in self._cluster.links
            or (time.time() - one.last_seen < SILENCE and not _dialled_in(one) and one.url not in connected)
        }
        return self._entries

    def _connected_by_url(self) -> dict[str, str]:
        return {link.handshake.url: name for name, link in self._cluster.links.items() if link.handshake.url}

    async def _load(self, size: Size) -> None:
        self.size = size
        while True:
            # An address gets one span, because a second would replace the first there.
            by_url = {one.url: name for name, one in self._present().items() if one.url and not one.refusal}
            names: list[str | None] = [*by_url.values()]
            names = names[: size.layers] or [None]
            cuts = [size.layers * number // len(names) for number in range(len(names) + 1)]
            self._spans = list(zip(names, itertools.starmap(range, itertools.pairwise(cuts)), strict=True))
            try:
                for name, span in self._spans:
                    await self._hand_over(name, span)
                return
            except TrainkitError as error:
                self._refuse(name, error)

    async def _hand_over(self, name: str | None, span: range) -> None:
        """Then a probe, since older workers compute something else."""
        if name is not None:
            await self._post(self._url(name), "clear_shards", may_lack=True)
            for shard, array in self._own(span).held.items():
                body = {"name": shard, "data": array.tolist(), "shape": array.shape, "dtype": "float32"}
                await self._post(self._url(name), "store_shard", body)
            assert self.size
            await self._through(name, span, np.random.default_rng(0).standard_normal((2, self.size.width), np.float32))

    async def _through(self, name: str | None, span: range, x: Array) -> Array:
        due = await asyncio.to_thread(self._own(span).forward, x)
        if name is None:
            return due
        answer = await self._post(self._url(name), "forward", {"data": x.tolist(), "shape": x.shape})
        found = Numbers(data=answer.get("output")).array()
        if found.shape != due.shape or not np.allclose(found, due, rtol=1e-3, atol=1e-4 * (1 + np.abs(due).max())):
            raise TrainkitError("Its answer differs from relu(x W + b) over its layers. Upgrade it, or restart it.")
        return found

    def _own(self, span: range) -> Shards:
        assert self.size
        shards = Shards()
        shards.held = {name: one for number in span for name, one in testmodel.layer(number, self.size.width).items()}
        return shards

    def _url(self, name: str) -> str:
        if not (entry := self._present().get(name)) or not entry.url:
            raise TrainkitError(f"{name} is gone.")
        return entry.url

    def _refuse(self, name: str | None, error: TrainkitError) -> None:
        if name is None:
            raise error
        if name in self._entries:
            self._entries[name].refusal = str(error)

    async def _keep_asking(self, name: str) -> None:
        while (entry := self._present().get(name)) and entry.is_asked:
            await asyncio.sleep(SILENCE / 3)
            try:
                await self._post(entry.url or "", "status")
                entry.last_seen = time.time()
            except TrainkitError:
                continue

    async def _post(self, url: str, route: str, body: Any = None, may_lack: bool = False) -> dict[str, Any]:
        try:
            async with httpx.AsyncClient(headers={"authorization": f"Bearer {self._token}"}, timeout=20) as client:
                response = await client.post(f"{url}/api/{route}", json=body or {})
            if may_lack and response.status_code in (404, 405):
                return {}
            return dict(response.raise_for_status().json())
        except httpx.HTTPStatusError as error:
            advice = " Give it this head's SECRET_TOKEN." * (error.response.status_code == 401)
            raise InputError(f"{url} answers {route} with {error.response.status_code}.{advice}") from None
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, TypeError) as error:
            raise InputError(f"{url} does not answer as a worker ({type(error).__name__}).") from None


def _dialled_in(entry: Entry) -> bool:
    return isinstance(entry.info, dict) and bool(entry.info.get("dialled_in"))


def add_registry_routes(app: FastAPI, registry: WorkerRegistry) -> None:
    @app.post("/api/register_worker")
    async def register_worker(asked: Registration) -> Response:
        return reply({"success": True, "message": f"Worker {await registry.register(asked)} is registered."})

    @app.post("/api/heartbeat")
    async def heartbeat(named: Named) -> Response:
        return reply({"success": registry.heard(named.worker_id)})

    @app.post("/api/get_workers")
    async def get_workers() -> Response:
        return reply({"workers": registry.workers()})

    @app.post("/api/load_test_model")
    async def load_test_model(size: Size) -> Response:
        await registry.load(size)
        return reply({"success": True, "workers": registry.workers()})

    @app.post("/api/run_test_model")
    async def run_test_model(asked: Text) -> Response:
        return reply(await registry.run(asked.text))
