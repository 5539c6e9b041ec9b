"""The workers that are connected to a head by WebSocket, and what has happened to them lately."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from trainkit.base.console import say
from trainkit.serving.cluster.connection import WorkerConnection, WorkerLost

MAX_WORKERS = 256
MAX_EVENTS = 12  # the most recent are kept for the page
FAILURE_COOLDOWN = 60.0  # seconds for which a worker that has failed gets no layers when it comes back


class Members:
    def __init__(self, on_change: Callable[[], None] = lambda: None) -> None:
        """`on_change` is called whenever `usable` may have changed."""
        self.connections: dict[str, WorkerConnection] = {}
        self.events = deque[dict[str, Any]](maxlen=MAX_EVENTS)
        self._on_change = on_change
        self._failed_at: dict[str, float] = {}

    def usable(self) -> dict[str, WorkerConnection]:
        """Those that may get layers. They are sorted by name, so that a worker that reconnects keeps its span."""
        now = time.monotonic()
        return {
            name: worker
            for name, worker in sorted(self.connections.items())
            if not worker.cause and now - self._failed_at.get(name, -math.inf) >= FAILURE_COOLDOWN
        }

    def announce(self, text: str, is_warning: bool = False) -> None:
        """Print an event, and keep it for the page. An immediate repeat only updates the event's time."""
        if self.events and self.events[-1]["text"] == text:
            self.events[-1]["time"] = time.time()
        else:
            self.events.append({"time": time.time(), "text": text, "is_warning": is_warning})
            say(text)

    async def refusal_reason(self, worker: WorkerConnection) -> str | None:
        """Why the worker may not join, if so. A name in use may belong to a dead connection, so ping that first."""
        namesake = self.connections.get(worker.name)
        if namesake and namesake.handshake.process != worker.handshake.process:
            with suppress(WorkerLost):
                await namesake.call("ping", at=time.monotonic(), timeout=namesake.timeout)
                return "Another worker has this name. Give each its own, with --name or NODE_ID."
        return f"The limit of {MAX_WORKERS} workers is reached." if len(self.connections) >= MAX_WORKERS else None

    async def keep(self, worker: WorkerConnection) -> None:
        """Keep the worker as a member until its connection ends."""
        if earlier := self.connections.get(worker.name):
            earlier.end("it connected again")
        self.connections[worker.name] = worker
        self.announce(f"The worker {worker.name} has joined.")
        self._on_change()
        try:
            await worker.run()
        finally:
            if self.connections.get(worker.name) is worker:
                del self.connections[worker.name]
            if worker.has_failed:
                self._failed_at[worker.name] = time.monotonic()
                asyncio.get_running_loop().call_later(FAILURE_COOLDOWN + 1, self._on_change)
            self.announce(f"The worker {worker.name} is gone: {worker.cause}.", is_warning=True)
            self._on_change()
