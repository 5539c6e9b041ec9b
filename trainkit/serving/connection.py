"""The head's end of a worker's WebSocket: calls and their answers, and noticing that the worker is gone."""

import asyncio
import itertools
import time
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, Field
from starlette.websockets import WebSocket, WebSocketDisconnect

from trainkit.base.errors import TrainkitError
from trainkit.serving.messages import BadMessage, Header, pack, unpack
from trainkit.serving.stage import CacheEvicted

PING_EVERY = 1.0  # seconds
SLOWEST_LINE = 50_000  # bytes a second. A ping's answer waits behind a tensor, so that much more silence is allowed.
STUCK = 600.0  # seconds on one piece of work, after which a worker that still answers pings has failed


class WorkerLost(TrainkitError):
    """The worker has died, frozen or failed, and is no longer in the cluster."""


class Handshake(BaseModel):
    name: str = Field(pattern=r"^[^\x00-\x1f\x7f-\x9f]{1,200}$")
    process: str = Field(max_length=100)  # the same when it dials again, and another for a namesake
    memory: int = Field(ge=1, le=2**60)
    device: str = Field(max_length=200)
    url: str | None = Field(None, max_length=2000)


class WorkerConnection:
    def __init__(self, socket: WebSocket, handshake: Handshake, timeout: float) -> None:
        self.handshake, self.name, self._socket, self.timeout = handshake, handshake.name, socket, timeout
        self.joined_at = self.last_seen = time.time()
        self.latency: float | None = None  # seconds there and back
        self.report: dict[str, Any] = {}  # what the worker last said of itself
        self.loaded = 1.0  # the share of its span that it has
        self.cause, self.has_failed = "", False  # why it is gone; and whether its work failed, rather than its line
        self._ended, self._numbers, self._unanswered = asyncio.Event(), itertools.count(), 0
        self._waiting: dict[int, asyncio.Future[tuple[Header, bytes]]] = {}
        self._owed = 0  # bytes of tensors that are on their way there and back
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()

    async def run(self) -> None:
        """Until the link ends. Sending is a task of its own, since a frozen worker blocks whoever sends to it."""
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
        number = next(self._numbers)
        self._waiting[number] = asyncio.get_running_loop().create_future()
        self.tell(what, payload, id=number, **fields)
        self._owed += (owed := len(payload) * (what == "forward"))
        try:
            answer, content = await self._waiting[number]
        finally:
            del self._waiting[number]
            self._owed -= owed
        if answer.get("cache_gone"):
            raise CacheEvicted(f"{self.name}: {answer.get('error')}")
        if "error" in answer:
            self.fail(f"{answer['error']!s:.300}")
            raise self._lost()
        return answer, content

    def tell(self, what: str, payload: bytes = b"", **fields: Any) -> None:
        self._outbox.put_nowait(pack({"do": what, **fields}, payload))

    def _lost(self) -> WorkerLost:
        return WorkerLost(f"The worker {self.name} is gone: {self.cause}.")

    async def _listen(self) -> None:
        try:
            while (message := await self._socket.receive())["type"] == "websocket.receive":
                answer, content = unpack(message.get("bytes"))
                self.last_seen, self._unanswered = time.time(), 0
                future = self._waiting.get(answer["id"]) if isinstance(answer.get("id"), int) else None
                if future and not future.done():
                    future.set_result((answer, content))
                elif isinstance(sent := answer.get("pinged_at"), float):
                    if isinstance(busy := answer.get("busy_for"), float) and busy > STUCK:
                        self.fail(f"it has been at one piece of work for {busy:.0f} s")
                    self.latency = time.monotonic() - sent
                    self.report = {
                        key: answer[key] for key in ("resident", "cached_tokens") if type(answer.get(key)) is int
                    }
        except BadMessage as error:
            self.end(str(error))
        self.end("its connection closed")

    async def _send(self) -> None:
        with suppress(WebSocketDisconnect, RuntimeError, OSError):
            while True:
                await self._socket.send_bytes(await self._outbox.get())
        self.end("its connection closed")

    async def _watch(self) -> None:
        """Pings are counted, not seconds: a head that was itself held up must not blame its workers."""
        while self._unanswered * PING_EVERY < self.timeout + self._owed / SLOWEST_LINE:
            self._unanswered += 1
            self.tell("ping", at=time.monotonic(), timeout=self.timeout)
            await asyncio.sleep(PING_EVERY)
        self.end(f"it was silent for {self._unanswered * PING_EVERY:g} s (--timeout)")
