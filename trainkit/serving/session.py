"""One request's passes through the nodes. If the route changes, all its tokens are replayed along the new route."""

import secrets
from collections.abc import Iterator

import torch
from torch import Tensor

from trainkit.base.errors import TrainkitError
from trainkit.models.generate import Sampler
from trainkit.models.kv_cache import KVCache
from trainkit.models.transformers.causal import CausalModel
from trainkit.serving import messages
from trainkit.serving.cluster import Cluster, Route
from trainkit.serving.connection import WorkerConnection, WorkerLost
from trainkit.serving.stage import CacheEvicted

CHUNK_TOKENS = 128  # tokens per forward pass. A long prompt is prefilled in chunks, and other requests run in between.
MAX_REPLAYS = 8  # in a row, with no token gained


class Session:
    """A replay feeds the same chunks as the first time, so on the same hardware its results are bit-identical."""

    def __init__(self, cluster: Cluster, capacity: int, sampler: Sampler) -> None:
        self._cluster, self._capacity, self._sampler, self._id = cluster, capacity, sampler, secrets.token_hex(8)
        self._chunks: list[list[int]] = []
        self._route: Route | None = None
        self._fed = self._position = 0  # the chunks, and the tokens, that the nodes of the route have seen
        self._has_started = False

    async def next_token(self, tokens: list[int], reset: bool = False) -> int:
        """Sample the token after `tokens`. They continue the earlier tokens, unless `reset` is true."""
        if reset:
            self._chunks, self._fed, self._position = [], 0, 0
        self._chunks += (tokens[start : start + CHUNK_TOKENS] for start in range(0, len(tokens), CHUNK_TOKENS))
        for _ in range(MAX_REPLAYS):
            if (route := await self._cluster.route()) is not self._route:
                if self._has_started:
                    self._cluster.announce("Running replies are replayed, and then continue.", is_warning=True)
                self.close()
                self._route, self._has_started = route, True
            try:
                for chunks in self._pending_chunks():
                    x = await self._forward(route, chunks)
                return await self._cluster.compute(self._sample, x)
            except (WorkerLost, CacheEvicted) as error:
                self.close()
                cause = error
        raise TrainkitError(f"The reply was replayed {MAX_REPLAYS} times without producing a token. {cause}")

    def close(self) -> None:
        for worker, _ in self._route.hops if self._route else ():
            worker.notify("drop", request=self._id) if worker else self._cluster.drop(self._id)
        self._route, self._fed, self._position = None, 0, 0

    def _pending_chunks(self) -> Iterator[list[list[int]]]:
        """The chunks that the nodes have not seen, in groups that fit one message."""
        group, size = list[list[int]](), 0
        for chunk in self._chunks[self._fed :]:
            if size + len(chunk) > CHUNK_TOKENS:
                yield group
                group, size = [], 0
            group, size = [*group, chunk], size + len(chunk)
        yield group

    async def _forward(self, route: Route, chunks: list[list[int]]) -> Tensor:
        cluster, start, lengths = self._cluster, self._position, list(map(len, chunks))
        x = await cluster.compute(cluster.stage.embed, chunks, start)
        for worker, _ in route.hops:
            if not cluster.is_current(route):  # a node may hold other layers by now
                raise CacheEvicted("The layers have moved.")
            if worker:
                x = await self._forward_on_worker(worker, x, start, lengths)
            else:
                x = await cluster.compute(cluster.stage.forward, self._id, x, start, lengths, self._capacity)
        self._fed, self._position = self._fed + len(chunks), start + sum(lengths)
        return x

    async def _forward_on_worker(self, worker: WorkerConnection, x: Tensor, start: int, lengths: list[int]) -> Tensor:
        place = {"request": self._id, "start": start, "lengths": lengths, "capacity": self._capacity}
        try:
            y = messages.to_tensor((await worker.call("forward", messages.to_bytes(x), **place))[1])
            if (y.shape, y.dtype) == (x.shape, x.dtype):
                return y
        except messages.BadMessage:
            pass
        worker.fail("its output is not a tensor of the expected shape and dtype")
        raise WorkerLost(f"The worker {worker.name} returned an invalid tensor.")

    def _sample(self, x: Tensor) -> int:
        return sample_token(self._sampler, self._cluster.stage.logits(x))


class UnsplitSession:
    """For a model that cannot be split: an MLP, a custom one, or one that transformers builds."""

    def __init__(self, cluster: Cluster, model: torch.nn.Module, sampler: Sampler) -> None:
        self._cluster, self._model, self._sampler, self._tokens = cluster, model, sampler, list[int]()
        self._cache = KVCache(0)  # a model that takes none reads its whole window for each token

    async def next_token(self, tokens: list[int], reset: bool = False) -> int:
        self._tokens = tokens if reset else self._tokens + tokens
        self._cache = KVCache(0) if reset else self._cache
        return await self._cluster.compute(self._sample)

    def close(self) -> None:
        self._cache = KVCache(0)

    @torch.no_grad()
    def _sample(self) -> int:
        window = torch.tensor([self._tokens], device=next(self._model.parameters()).device)
        if isinstance(self._model, CausalModel):
            return sample_token(self._sampler, self._model(window[:, self._cache.length :], self._cache)[:, -1])
        return sample_token(self._sampler, self._model(window)[:, -1])


@torch.inference_mode()
def sample_token(sampler: Sampler, logits: Tensor) -> int:
    if not logits.float().sum().isfinite():
        raise TrainkitError("The model's output is not finite. With --dtype float16, try bfloat16 or float32.")
    return int(sampler.sample(logits))
