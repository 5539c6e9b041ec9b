"""A worker. It dials the head, holds the layers that it is given, and dials again whenever the line drops."""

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
from trainkit.serving import messages
from trainkit.serving.messages import Header, pack, unpack
from trainkit.serving.placement import words
from trainkit.serving.stage import CacheEvicted, ModelSpec, Stage
from trainkit.serving.weight_cache import WeightCache
from trainkit.web.address import is_loopback
from trainkit.web.server import MAX_MESSAGE

DEAD_LINE = 120.0  # seconds
LONGEST_PAUSE = 5.0  # seconds between tries to reach the head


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
        self._hello = {"name": self.name, "process": secrets.token_hex(8), "memory": memory, "url": url}
        self._hello["device"] = device_name(device)
        self._compute = ThreadPoolExecutor(1, "trainkit-compute")  # so that pings are answered while it works
        self._stopped, self._busy_since, self._heard_at = threading.Event(), 0.0, 0.0

    def run(self) -> None:
        """Until `stop`. A wrong token, or a head that will not have it, is an error."""
        pause, said = 0.25, ""
        while not self._stopped.is_set():
            try:
                with self._dial() as connection:
                    pause, said = 0.25, ""
                    self._attend(connection)
            except (OSError, WebSocketException) as error:
                if said != (cause := self._cause(error)) and not self._stopped.is_set():
                    say(f"No line to the head at {self.head}: {(said := cause)} Trying again until it answers.")
            finally:
                self.is_connected = False
            self._stopped.wait(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def stop(self) -> None:
        self._stopped.set()

    def status(self) -> dict[str, Any]:
        span = self.stage.span if self.stage else range(0)
        facts = {
            "head": self.head,
            "connected": self.is_connected,
            "memory": self.memory,
            "device": self._hello["device"],
        }
        return facts | {"span": [span.start, span.stop] if span else None, **self._report()}

    def _dial(self) -> ClientConnection:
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
                f"The head at {self.head} refuses this token. Give the whole address that it printed, with its "
                f"?token= part, or set {messages.TOKEN}."
            )
        if isinstance(error, ConnectionClosed) and error.rcvd and error.rcvd.code == messages.REFUSED:
            raise TrainkitError(f"The head refuses this worker: {printable(error.rcvd.reason)}")
        if isinstance(error, InvalidStatus):
            return f"it answers {error.response.status_code}. Is it a head, and does its proxy pass WebSockets?"
        return "the connection closed." if isinstance(error, ConnectionClosed) else explain(error).rstrip(".") + "."

    def _attend(self, connection: ClientConnection) -> None:
        connection.send(pack({"do": "hello", **self._hello}))
        silence, self._heard_at = 30.0, time.monotonic()
        threading.Thread(target=self._cut_if_dead, args=(connection.socket,), daemon=True).start()
        while not self._stopped.is_set():
            header, payload = unpack(connection.recv(silence))
            self._heard_at = time.monotonic()
            if not self.is_connected:
                self.is_connected = True
                say(f"Joined {self.head} as {self.name}.")
            if header["do"] == "ping":
                silence = max(5.0, header["timeout"])
                busy_for = time.monotonic() - (self._busy_since or time.monotonic())
                connection.send(
                    pack({"id": header.get("id"), "pinged_at": header["at"], "busy_for": busy_for, **self._report()})
                )
                self._compute.submit(self._expire)
            else:
                self._compute.submit(self._answer, header, payload, connection.send)

    def _cut_if_dead(self, line: socket.socket) -> None:
        """A send into a line that has died blocks all else on it, for as long as TCP keeps trying."""
        while line.fileno() >= 0 and time.monotonic() - self._heard_at < DEAD_LINE:
            time.sleep(1)
        with suppress(OSError):
            line.shutdown(socket.SHUT_RDWR)

    def _report(self) -> dict[str, int]:
        return {
            "resident": psutil.Process().memory_info().rss,
            "cached_tokens": self.stage.cached_tokens if self.stage else 0,
        }

    def _expire(self) -> None:
        if self.stage:
            self.stage.expire()

    def _answer(self, header: Header, payload: bytes, send: Callable[[bytes], None]) -> None:
        self._busy_since = time.monotonic()
        try:
            answer, content = self._do(header, payload)
        except Exception as error:  # whatever it is, the head must hear of it, and can go on without this worker
            answer, content = {"error": explain(error), "cache_gone": isinstance(error, CacheEvicted)}, b""
            if not isinstance(error, CacheEvicted):
                say(f"error: {explain(error)}")
        self._busy_since = 0.0
        if "id" in header:
            with suppress(ConnectionClosed):
                send(pack({"id": header["id"], **answer}, content))

    def _do(self, header: Header, payload: bytes) -> tuple[Header, bytes]:
        if header["do"] == "assign":
            if self.stage is None or self._model != header["model"]:
                self.stage, self._model = Stage(ModelSpec(**header["spec"]), self._device), header["model"]
            say(f"Taking {words(span := range(*header['span']))}.")
            return {"lacks": self.stage.keep_only(span)}, b""
        if (stage := self.stage) is None:
            raise CacheEvicted("This worker holds no layers.")
        if header["do"] == "forward":
            x = stage.forward(
                header["request"], messages.to_tensor(payload), header["start"], header["lengths"], header["capacity"]
            )
            return {}, messages.to_bytes(x)
        if header["do"] == "load":
            hashes = header["hashes"]
            if not (lacks := [name for name in hashes if not self._weight_cache.has(hashes[name])]):
                stage.load_layer(header["layer"], lambda name: self._weight_cache.read(hashes[name]))
            elif header.get("is_last_try"):
                raise TrainkitError(f"{lacks[0]} did not stay on this worker's disk.")
            return {"lacks": lacks}, b""
        if header["do"] == "chunk":
            self._weight_cache.add(header["sha256"], header["start"], header["size"], payload)
        elif header["do"] == "drop":
            stage.drop(header["request"])
        return {}, b""
