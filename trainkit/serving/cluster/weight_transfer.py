"""Sends weights to a worker: each tensor is named by its hash, and sent only if the worker's disk lacks it."""

import asyncio
from dataclasses import asdict

from trainkit.base.hashing import sha256_bytes
from trainkit.hub.weights import Weights
from trainkit.serving.cluster.connection import WorkerConnection
from trainkit.serving.cluster.messages import to_bytes
from trainkit.serving.stage import ModelSpec, names_in

CHUNK = 256 << 10  # bytes. Each is acknowledged, so a worker on a slow connection does not time out.
IN_FLIGHT = 16


class WeightSource:
    def __init__(self, spec: ModelSpec, weights: Weights, identity: str) -> None:
        self._spec, self._weights, self._identity = spec, weights, identity
        self._skeleton, self._hashes = spec.skeleton(), dict[str, str]()

    async def load(self, worker: WorkerConnection, span: range) -> None:
        """A worker keeps the layers that it already holds of this head's model."""
        spec, ends = asdict(self._spec), [span.start, span.stop]
        answer, _ = await worker.call("assign", span=ends, model=self._identity, spec=spec)
        lacking = [layer for layer in span if layer in answer["lacks"]]
        for done, layer in enumerate(lacking):
            worker.loaded = 1 - (len(lacking) - done) / len(span)
            hashes = await asyncio.to_thread(self._hashes_of, layer)
            if missing := (await worker.call("load", layer=layer, hashes=hashes))[0]["lacks"]:
                for name in (name for name in hashes if name in missing):
                    await self._send(worker, name)
                await worker.call("load", layer=layer, hashes=hashes, is_last_try=True)
        worker.loaded = 1.0

    def _hashes_of(self, layer: int) -> dict[str, str]:
        names = names_in(self._skeleton, layer)
        self._hashes |= {name: sha256_bytes(self._content(name)) for name in names if name not in self._hashes}
        return {name: self._hashes[name] for name in names}

    def _content(self, name: str) -> bytes:
        return to_bytes(self._spec.layer_tensor(self._skeleton, self._weights, name))

    async def _send(self, worker: WorkerConnection, name: str) -> None:
        content, sha256 = await asyncio.to_thread(self._content, name), self._hashes[name]
        starts = iter(range(0, len(content), CHUNK))

        async def keep_sending() -> None:
            for start in starts:
                await worker.call(
                    "chunk", content[start : start + CHUNK], sha256=sha256, start=start, size=len(content)
                )

        await asyncio.gather(*(keep_sending() for _ in range(IN_FLIGHT)))
