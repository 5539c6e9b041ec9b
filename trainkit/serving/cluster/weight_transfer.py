"""Getting weights from the head to a worker. A tensor is named by its hash, and sent only if the worker lacks it."""

import asyncio
import os
import re
import secrets
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from torch import Tensor

from trainkit.base import files
from trainkit.base.errors import TrainkitError
from trainkit.base.hashing import sha256_bytes, sha256_file
from trainkit.hub.weights import Weights
from trainkit.inference.stage import ModelSpec
from trainkit.inference.stage_weights import StageWeights
from trainkit.serving.cluster.connection import WorkerConnection
from trainkit.serving.cluster.messages import to_bytes

PART_BYTES = 256 << 10  # each part is acknowledged, so a worker on a slow connection does not time out
PARTS_IN_FLIGHT = 16
UNUSED_FOR = 30 * 86400  # seconds, after which a worker deletes a tensor's file
UNFINISHED_FOR = 86400  # and one that never arrived whole


class WeightSender:
    """The head's end."""

    def __init__(self, spec: ModelSpec, weights: StageWeights) -> None:
        self._spec = spec
        self._weights = weights
        self._model_id = secrets.token_hex(8)
        self._hashes: dict[int, dict[str, str]] = {}

    async def load(self, worker: WorkerConnection, span: range) -> None:
        """A worker keeps the layers that it already holds of this head's model."""
        ends = [span.start, span.stop]
        answer, _ = await worker.call("assign", span=ends, model=self._model_id, spec=asdict(self._spec))
        lacking = [layer for layer in span if layer in answer["lacks"]]
        for done, layer in enumerate(lacking):
            worker.loaded = 1 - (len(lacking) - done) / len(span)
            await self._load_layer(worker, layer)
        worker.loaded = 1.0

    async def _load_layer(self, worker: WorkerConnection, layer: int) -> None:
        hashes = await asyncio.to_thread(self._hashes_of, layer)
        answer, _ = await worker.call("load", layer=layer, hashes=hashes)
        if not answer["lacks"]:
            return
        for name in hashes:
            if name in answer["lacks"]:
                await self._send(worker, layer, name)
        await worker.call("load", layer=layer, hashes=hashes, is_last_try=True)

    def _hashes_of(self, layer: int) -> dict[str, str]:
        if layer not in self._hashes:
            self._hashes[layer] = {
                name: sha256_bytes(self._content(layer, name)) for name in self._weights.names(layer)
            }
        return self._hashes[layer]

    def _content(self, layer: int, name: str) -> bytes:
        return to_bytes(self._weights.read(layer, name))

    async def _send(self, worker: WorkerConnection, layer: int, name: str) -> None:
        content = await asyncio.to_thread(self._content, layer, name)
        sha256 = self._hashes[layer][name]
        starts = iter(range(0, len(content), PART_BYTES))

        async def keep_sending() -> None:
            for start in starts:
                part = content[start : start + PART_BYTES]
                await worker.call("store", part, sha256=sha256, start=start, size=len(content))

        await asyncio.gather(*(keep_sending() for _ in range(PARTS_IN_FLIGHT)))


class WeightCache:
    """The worker's end: a file for each tensor, which is verified on arrival and on each load."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._arriving = folder / f"{files.UNFINISHED}{secrets.token_hex(4)}"  # workers may share the folder
        files.make_folder(folder)
        for path in folder.iterdir():
            is_partial = path.name.startswith(files.UNFINISHED)
            with suppress(OSError):
                is_ours = is_partial or re.fullmatch(r"[0-9a-f]{64}\.safetensors", path.name)
                if is_ours and time.time() - path.stat().st_mtime > (UNFINISHED_FOR if is_partial else UNUSED_FOR):
                    path.unlink()

    def has(self, sha256: str) -> bool:
        path = self._path(sha256)
        if not path.is_file() or sha256_file(path) != sha256:
            return False
        os.utime(path)
        return True

    def read(self, sha256: str) -> Tensor:
        return Weights.in_files(self._path(sha256))["tensor"]

    def add(self, sha256: str, start: int, size: int, part: bytes) -> None:
        """Parts come in order, one file after another."""
        with self._arriving.open("ab" if start else "wb") as file:
            file.write(part)
        if start + len(part) == size:
            if sha256_file(self._arriving) != sha256:
                raise TrainkitError("A tensor does not match its hash. Have the model's files changed on the head?")
            # No fsync: a partly written file fails its hash check, and is sent again.
            files.rename(self._arriving, self._path(sha256), durable=False)

    def _path(self, sha256: str) -> Path:
        if not re.fullmatch(r"[0-9a-f]{64}", sha256):
            raise TrainkitError("The head names a tensor by something that is not a SHA-256 hash.")
        return self._folder / f"{sha256}.safetensors"
