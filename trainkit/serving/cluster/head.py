"""The head as a node: the routes by which workers join it, and its account of the cluster for the page."""

import asyncio
from contextlib import suppress
from typing import Any

import psutil
from fastapi import FastAPI, WebSocket, WebSocketDisconnect
from pydantic import ValidationError

from trainkit.base.devices import device_name
from trainkit.serving.cluster import messages
from trainkit.serving.cluster.balancer import Balancer
from trainkit.serving.cluster.connection import Handshake, WorkerConnection
from trainkit.serving.cluster.http_workers import HttpWorkers, add_http_worker_routes
from trainkit.serving.cluster.members import Members
from trainkit.serving.cluster.placement import HEAD
from trainkit.serving.cluster.testmodel import add_node_routes

HANDSHAKE_TIMEOUT = 30.0  # seconds


class Head:
    def __init__(self, name: str, token: str, memory: int, worker_timeout: float, balancer: Balancer | None) -> None:
        """Without a balancer, workers still join, and can run the test model."""
        self._name = name
        self._memory = memory
        self._worker_timeout = worker_timeout
        self._balancer = balancer
        self._members = balancer.members if balancer else Members()
        self._http_workers = HttpWorkers(self._members, token)

    def add_routes(self, app: FastAPI) -> None:
        add_http_worker_routes(app, self._http_workers)
        add_node_routes(app, self._status)

        @app.websocket(messages.PATH)
        async def join(socket: WebSocket) -> None:
            with suppress(WebSocketDisconnect, TimeoutError, RuntimeError):
                await socket.accept()
                if refusal := await self._admit(socket):
                    await socket.close(messages.REFUSED, refusal)

    def readiness(self) -> dict[str, Any]:
        if self._balancer is None:
            return {"state": "ready", "problem": None}
        return {"state": self._balancer.state, "problem": self._balancer.problem or None}

    def describe(self) -> dict[str, Any]:
        test_size = self._http_workers.test_size
        return self.readiness() | {
            "head": self._describe_head(),
            "workers": [self._describe_worker(worker) for worker in self._members.connections.values()],
            "events": list(self._members.events),
            "roster": self._http_workers.roster(),
            "test_model": test_size.model_dump() if test_size else None,
        }

    def _status(self) -> dict[str, Any]:
        return {"node_id": self._name, "role": "head", "workers": len(self._http_workers.roster())}

    async def _admit(self, socket: WebSocket) -> str | None:
        """Keep a worker until its connection ends, or return why it is refused."""
        message = await asyncio.wait_for(socket.receive(), HANDSHAKE_TIMEOUT)
        try:
            header, _ = messages.unpack(message.get("bytes"))
            worker = WorkerConnection(socket, Handshake.model_validate(header), self._worker_timeout)
        except messages.BadMessage as error:
            return str(error)
        except ValidationError:
            return "Its name or its address is not valid."
        if refusal := await self._members.refusal_reason(worker):
            return refusal
        await self._members.keep(worker)
        return None

    def _describe_head(self) -> dict[str, Any]:
        description = {"name": "head", "memory": self._memory, "resident": psutil.Process().memory_info().rss}
        description |= self._layers_on(HEAD)
        if self._balancer:
            description["device"] = device_name(self._balancer.model.device)
            description["cached_tokens"] = self._balancer.stage.cached_tokens
        return description

    def _describe_worker(self, worker: WorkerConnection) -> dict[str, Any]:
        return {
            **worker.handshake.model_dump(include={"name", "memory", "device"}),
            "latency": worker.latency,
            "loaded": worker.loaded,
            **worker.report,
            **self._layers_on(worker.name),
        }

    def _layers_on(self, node: str) -> dict[str, Any]:
        """The node's span of layers, and the bytes that it needs."""
        if self._balancer is None:
            return {"span": None, "needs": 0}
        span = self._balancer.span_of(node)
        sizes = self._balancer.model.sizes
        needs = sizes.of(span) + (sizes.ends if node == HEAD else 0)
        return {"span": [span.start, span.stop] if span else None, "needs": needs}
