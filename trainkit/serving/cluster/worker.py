"""A worker. It connects to the head, runs the layers that it is assigned, and reconnects when the connection drops."""

import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
import torch
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from trainkit.base.console import printable, say
from trainkit.base.devices import device_name
from trainkit.base.errors import InputError, TrainkitError, explain
from trainkit.serving.cluster import messages
from trainkit.serving.cluster.messages import Header, pack, unpack
from trainkit.serving.cluster.placement import describe_span
from trainkit.serving.stage import CacheEvicted, Feed, ModelSpec, Stage
from trainkit.serving.weight_cache import WeightCache
from trainkit.web.address import is_loopback
from trainkit.web.server import MAX_MESSAGE

DEAD_CONNECTION_TIMEOUT = 120.0  # seconds of silence, after which the socket is shut down
MAX_RETRY_DELAY = 5.0  # seconds between tries to reach the head


class Worker:
    def __init__(
        self,
        head: str,
        token: str,
        name: str | None,
        memory: int,
        device: torch.device,
        weight_cache: Path,
        url: str | None,
    ) -> None:
        self.head, self.name, self.memory = head, name or f"{socket.gethostname()}-{os.getpid()}", memory
        self.stage: Stage | None = None
        self.is_connected = False
        self._token, self._device, self._weight_cache, self._model = token, device, WeightCache(weight_cache), ""
        self._handshake = {"name": self.name, "process": secrets.token_hex(8), "memory": memory, "url": url}
        self._handshake["device"] = device_name(device)
        self._compute = ThreadPoolExecutor(1, "trainkit-compute")  # so that pings are answered while it works
        self._stopped, self._busy_since, self._heard_at = threading.Event(), 0.0, 0.0

    def run(self) -> None:
        """Runs until `stop` is called. Raises if the token is wrong or the head refuses this worker."""
        delay, reported = 0.25, ""
        while not self._stopped.is_set():
            try:
                with self._connect() as connection:
                    delay, reported = 0.25, ""
                    self._serve(connection)
            except (OSError, WebSocketException) as error:
                if reported != (cause := self._cause(error)) and not self._stopped.is_set():
                    reported = cause
                    say(f"Cannot connect to the head at {self.head}: {cause} Trying again until it answers.")
            finally:
                self.is_connected = False
            self._stopped.wait(delay)
            delay = min(2 * delay, MAX_RETRY_DELAY)

    def stop(self) -> None:
        self._stopped.set()

    def status(self) -> dict[str, Any]:
        span = self.stage.span if self.stage else range(0)
        facts = {
            "head": self.head,
            "connected": self.is_connected,
            "memory": self.memory,
            "device": self._handshake["device"],
        }
        return facts | {"span": [span.start, span.stop] if span else None, **self._report()}

    def _connect(self) -> ClientConnection:
        return connect(
            "ws" + self.head.removeprefix("http") + messages.PATH,
            additional_headers={"authorization": f"Bearer {self._token}"},
            compression=None,
            max_size=MAX_MESSAGE,
            ping_interval=None,
            close_timeout=1,
            proxy=None if is_loopback(urlsplit(self.head).hostname or "") else True,
        )

    def _cause(self, error: Exception) -> str:
        if isinstance(error, InvalidStatus) and error.response.status_code == 401:
            raise InputError(
                f"The head at {self.head} refuses this token. A worker needs the cluster's token, not an API key. "
                f"Use the whole command that the head printed after 'Workers:', or set {messages.TOKEN}."
            )
        if isinstance(error, ConnectionClosed) and error.rcvd and error.rcvd.code == messages.REFUSED:
            raise TrainkitError(f"The head refuses this worker: {printable(error.rcvd.reason)}")
        if isinstance(error, InvalidStatus):
            return f"it answers {error.response.status_code}. Is it a head, and does its proxy pass WebSockets?"
        return "the connection closed." if isinstance(error, ConnectionClosed) else explain(error).rstrip(".") + "."

    def _serve(self, connection: ClientConnection) -> None:
        connection.send(pack({"do": "hello", **self._handshake}))
        timeout, self._heard_at = 30.0, time.monotonic()
        threading.Thread(target=self._shut_down_if_dead, args=(connection.socket,), daemon=True).start()
        while not self._stopped.is_set():
            header, payload = unpack(connection.recv(timeout))
            self._heard_at = time.monotonic()
            if not self.is_connected:
                self.is_connected = True
                say(f"Joined {self.head} as {self.name}.")
            if header["do"] == "ping":
                timeout = max(5.0, header["timeout"])
                busy_for = time.monotonic() - (self._busy_since or time.monotonic())
                connection.send(
                    pack({"id": header.get("id"), "pinged_at": header["at"], "busy_for": busy_for, **self._report()})
                )
            else:
                self._compute.submit(self._answer, header, payload, connection.send)

    def _shut_down_if_dead(self, sock: socket.socket) -> None:
        """A send on a dead connection blocks all other use of it for as long as TCP retries, so shut it down."""
        while sock.fileno() >= 0 and time.monotonic() - self._heard_at < DEAD_CONNECTION_TIMEOUT:
            time.sleep(1)
        with suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)

    def _report(self) -> dict[str, int]:
        return {
            "resident": psutil.Process().memory_info().rss,
            "cached_tokens": self.stage.cached_tokens if self.stage else 0,
        }

    def _answer(self, header: Header, payload: bytes, send: Callable[[bytes], None]) -> None:
        self._busy_since = time.monotonic()
        try:
            answer, content = self._execute(header, payload)
        except Exception as error:  # report any error to the head, which can continue without this worker
            answer, content = {"error": explain(error), "cache_gone": isinstance(error, CacheEvicted)}, b""
            if not isinstance(error, CacheEvicted):
                say(f"error: {explain(error)}")
        self._busy_since = 0.0
        if "id" in header:
            with suppress(ConnectionClosed):
                send(pack({"id": header["id"], **answer}, content))

    def _execute(self, header: Header, payload: bytes) -> tuple[Header, bytes]:
        if header["do"] == "assign":
            if self.stage is None or self._model != header["model"]:
                self.stage, self._model = Stage(ModelSpec(**header["spec"]), self._device), header["model"]
            say(f"Taking {describe_span(span := range(*header['span']))}.")
            return {"lacks": self.stage.keep_only(span)}, b""
        if (stage := self.stage) is None:
            raise CacheEvicted("This worker holds no layers.")
        if header["do"] == "forward":
            x = stage.forward(messages.to_tensor(payload), [Feed(*one) for one in header["feeds"]])
            return {}, messages.to_bytes(x)
        if header["do"] == "load":
            hashes = header["hashes"]
            if not (lacks := [name for name in hashes if not self._weight_cache.has(hashes[name])]):
                stage.load_layer(header["layer"], ((name, self._weight_cache.read(hashes[name])) for name in hashes))
            elif header.get("is_last_try"):
                raise TrainkitError(f"{lacks[0]} was sent, but is missing from this worker's disk cache.")
            return {"lacks": lacks}, b""
        if header["do"] == "chunk":
            self._weight_cache.add(header["sha256"], header["start"], header["size"], payload)
        elif header["do"] == "drop":
            stage.drop(*header["arguments"])
        elif header["do"] == "copy":
            stage.copy(*header["arguments"])
        return {}, b""
