"""A worker. It connects to the head, runs the layers that it is assigned, and reconnects when the connection drops."""

import os
import platform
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
from trainkit.base.process import release_memory
from trainkit.inference.stage import CacheEvicted, ChunkSpec, ModelSpec, Stage
from trainkit.serving.cluster import messages
from trainkit.serving.cluster.messages import Header, pack, unpack
from trainkit.serving.cluster.placement import describe_span
from trainkit.serving.cluster.weight_transfer import WeightCache
from trainkit.web.address import is_loopback
from trainkit.web.server import MAX_MESSAGE

DEAD_CONNECTION_TIMEOUT = 120.0  # seconds of silence, after which the socket is shut down
FIRST_RETRY_DELAY = 0.25  # seconds between tries to reach the head
MAX_RETRY_DELAY = 5.0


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
        self.head = head
        self.name = name or f"{platform.node()}-{os.getpid()}"
        self.memory = memory
        self.stage: Stage | None = None
        self.is_connected = False
        self._token = token
        self._device = device
        self._weight_cache = WeightCache(weight_cache)
        self._model_id = ""  # of the model that `stage` holds
        self._handshake = {
            "name": self.name,
            "process": secrets.token_hex(8),
            "memory": memory,
            "url": url,
            "device": device_name(device),
        }
        self._compute = ThreadPoolExecutor(1, "trainkit-compute")  # so that pings are answered while it works
        self._stopped = threading.Event()
        self._busy_since = 0.0  # 0 while it is idle
        self._heard_at = 0.0

    def run(self) -> None:
        """Runs until `stop` is called. Raises if the token is wrong or the head refuses this worker."""
        delay = FIRST_RETRY_DELAY
        reported = ""
        while not self._stopped.is_set():
            try:
                with self._connect() as connection:
                    delay = FIRST_RETRY_DELAY
                    reported = ""
                    self._serve(connection)
            except (OSError, WebSocketException) as error:
                cause = self._cause(error)
                if cause != reported and not self._stopped.is_set():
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
        return {
            "head": self.head,
            "connected": self.is_connected,
            "memory": self.memory,
            "device": self._handshake["device"],
            "span": [span.start, span.stop] if span else None,
            **self._report(),
        }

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
        timeout = 30.0  # seconds, until the head's first ping gives its own
        self._heard_at = time.monotonic()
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
                pong = {"id": header.get("id"), "pinged_at": header["at"], "busy_for": busy_for, **self._report()}
                connection.send(pack(pong))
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
            answer = {"error": explain(error), "cache_gone": isinstance(error, CacheEvicted)}
            content = b""
            if not isinstance(error, CacheEvicted):
                say(f"error: {explain(error)}")
        self._busy_since = 0.0
        if "id" in header:
            with suppress(ConnectionClosed):
                send(pack({"id": header["id"], **answer}, content))

    def _execute(self, header: Header, payload: bytes) -> tuple[Header, bytes]:
        if header["do"] == "assign":
            return {"lacks": self._assign(header)}, b""
        if self.stage is None:
            raise CacheEvicted("This worker holds no layers.")
        match header["do"]:
            case "forward":
                chunks = [ChunkSpec(*fields) for fields in header["chunks"]]
                return {}, messages.to_bytes(self.stage.forward(messages.to_tensor(payload), chunks))
            case "load":
                return {"lacks": self._load_layer(self.stage, header)}, b""
            case "store":
                self._weight_cache.add(header["sha256"], header["start"], header["size"], payload)
            case "copy_cache":
                self.stage.copy_cache(*header["arguments"])
            case "drop_cache":
                self.stage.drop_cache(*header["arguments"])
        return {}, b""

    def _assign(self, header: Header) -> list[int]:
        """Returns the layers that still need loading."""
        if self.stage is None or self._model_id != header["model"]:
            self.stage = ModelSpec(**header["spec"]).stage(self._device)
            self._model_id = header["model"]
        span = range(*header["span"])
        say(f"Taking {describe_span(span)}.")
        return self.stage.keep_only(span)

    def _load_layer(self, stage: Stage, header: Header) -> list[str]:
        """Load it from the disk, or return the tensors that the disk lacks."""
        hashes = header["hashes"]
        lacking = [name for name in hashes if not self._weight_cache.has(hashes[name])]
        if not lacking:
            stage.load_layer(header["layer"], {name: self._weight_cache.read(hashes[name]) for name in hashes})
            release_memory()
        elif header.get("is_last_try"):
            raise TrainkitError(f"{lacking[0]} was sent, but is missing from this worker's disk cache.")
        return lacking
