"""The head's end of a worker's WebSocket: calls and their answers, and noticing that the worker is gone."""

import asyncio
import itertools
import time
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, Field
from starlette.websockets import WebSocket, WebSocketDisconnect

from trainkit.inference.stage import CacheEvicted
from trainkit.serving.cluster.messages import BadMessage, Header, pack, unpack

PING_EVERY = 1.0  # seconds
MIN_BANDWIDTH = 50_000  # bytes a second. A pong can queue behind a tensor, so the timeout grows by size / this.
STUCK_TIMEOUT = 600.0  # seconds on one operation, after which a worker that still answers pings has failed


class WorkerLost(CacheEvicted):
    """The worker has died, frozen or failed. It has left the cluster, and its KV caches with it."""


class Handshake(BaseModel):
    name: str = Field(pattern=r"^[^\x00-\x1f\x7f-\x9f]{1,200}$")
    process: str = Field(max_length=100)  # tells a reconnecting worker from another of the same name
    memory: int = Field(ge=1, le=2**60)
    device: str = Field(max_length=200)
    url: str | None = Field(None, max_length=2000)


class WorkerConnection:
    def __init__(self, socket: WebSocket, handshake: Handshake, timeout: float) -> None:
        self.handshake = handshake
        self.name = handshake.name
        self.timeout = timeout  # seconds of silence
        self.joined_at = self.last_seen = time.time()
        self.latency: float | None = None  # round trip, in seconds
        self.report: dict[str, Any] = {}  # the worker's latest memory and cache usage
        self.loaded = 1.0  # the fraction of its layers that is loaded
        self.cause = ""  # why it is gone
        self.has_failed = False  # whether it went by an error, and not by a disconnect
        self._socket = socket
        self._ended = asyncio.Event()
        self._call_ids = itertools.count()
        self._unanswered = 0  # pings
        self._waiting: dict[int, asyncio.Future[tuple[Header, bytes]]] = {}
        self._bytes_in_flight = 0  # of activations
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()

    async def run(self) -> None:
        """Runs until the connection ends. Sending has its own task, since a frozen worker blocks the sender."""
        tasks = [asyncio.create_task(work()) for work in (self._listen, self._send, self._watch)]
        try:
            await self._ended.wait()
        finally:
            self.end("the head is stopping")
            for task in tasks:
                task.cancel()

    def end(self, cause: str) -> None:
        self.cause = self.cause or cause
        self._ended.set()
        for future in self._waiting.values():
            if not future.done():
                future.set_exception(self._lost())

    def fail(self, cause: str) -> None:
        self.has_failed = True
        self.end(f"it failed: {cause}")

    async def call(self, what: str, payload: bytes = b"", **fields: Any) -> tuple[Header, bytes]:
        if self.cause:
            raise self._lost()
        call_id = next(self._call_ids)
        self._waiting[call_id] = asyncio.get_running_loop().create_future()
        self.notify(what, payload, id=call_id, **fields)
        size = len(payload) if what == "forward" else 0
        self._bytes_in_flight += size
        try:
            answer, content = await self._waiting[call_id]
        finally:
            del self._waiting[call_id]
            self._bytes_in_flight -= size
        if answer.get("cache_gone"):
            raise CacheEvicted(f"{self.name}: {answer.get('error')}")
        if "error" in answer:
            self.fail(f"{answer['error']!s:.300}")
            raise self._lost()
        return answer, content

    def notify(self, what: str, payload: bytes = b"", **fields: Any) -> None:
        self._outbox.put_nowait(pack({"do": what, **fields}, payload))

    def _lost(self) -> WorkerLost:
        return WorkerLost(f"The worker {self.name} is gone: {self.cause}.")

    async def _listen(self) -> None:
        try:
            while (message := await self._socket.receive())["type"] == "websocket.receive":
                answer, content = unpack(message.get("bytes"))
                self.last_seen = time.time()
                self._unanswered = 0
                future = self._waiting.get(answer["id"]) if isinstance(answer.get("id"), int) else None
                if future and not future.done():
                    future.set_result((answer, content))
                elif isinstance(answer.get("pinged_at"), float):
                    self._take_pong(answer)
        except BadMessage as error:
            self.end(str(error))
        self.end("its connection closed")

    def _take_pong(self, pong: Header) -> None:
        busy_for = pong.get("busy_for")
        if isinstance(busy_for, float) and busy_for > STUCK_TIMEOUT:
            self.fail(f"it has been stuck on one operation for {busy_for:.0f} s")
        self.latency = time.monotonic() - pong["pinged_at"]
        self.report = {key: pong[key] for key in ("resident", "cached_tokens") if type(pong.get(key)) is int}

    async def _send(self) -> None:
        with suppress(WebSocketDisconnect, RuntimeError, OSError):
            while True:
                await self._socket.send_bytes(await self._outbox.get())
        self.end("its connection closed")

    async def _watch(self) -> None:
        """Counts unanswered pings, not seconds, so that a stall on the head does not time out its workers."""
        while self._unanswered * PING_EVERY < self.timeout + self._bytes_in_flight / MIN_BANDWIDTH:
            self._unanswered += 1
            self.notify("ping", at=time.monotonic(), timeout=self.timeout)
            await asyncio.sleep(PING_EVERY)
        self.end(f"it was silent for {self._unanswered * PING_EVERY:g} s (--timeout)")
