"""One step of the running replies: through the layers on each node, or through a model that cannot be split."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base.errors import InputError, TrainkitError
from trainkit.models.hf.causal import CausalModel
from trainkit.models.lm.kv_cache import KVCache
from trainkit.serving.cluster import messages
from trainkit.serving.cluster.balancer import Cluster, Route
from trainkit.serving.cluster.connection import WorkerConnection, WorkerLost
from trainkit.serving.prefix_cache import BLOCK, PrefixCache
from trainkit.serving.reply import Reply
from trainkit.serving.stage import CacheEvicted, Feed

PREFILL_TOKENS = 2 * BLOCK  # in one step, so that a long prompt does not hold up the replies that are streaming
MAX_REPLAYS = 8  # in a row, with no token gained

Batch = list[tuple[Reply, Feed]]


class LayeredRunner:
    """If a node loses a KV cache, its tokens are fed again in the same chunks, which gives the same bits."""

    def __init__(self, cluster: Cluster, cache_tokens: int) -> None:
        self._cluster, self.prefixes = cluster, PrefixCache(cache_tokens, self._tell)
        self._route: Route | None = None
        self._replays: dict[Reply, tuple[int, int]] = {}  # at which count of tokens, and how often
        self._turns: list[Reply] = []  # the running replies, with the one that has waited longest for a step first

    async def connect(self) -> None:
        """Wait for the layers to be placed. If they have moved, every KV cache is gone."""
        if (route := await self._cluster.route()) is not self._route:
            if self._turns:
                self._cluster.announce("Running replies are replayed, and then continue.", is_warning=True)
            self.prefixes.clear()
            self._route = route
            for reply in self._turns:
                reply.fed = 0

    def start(self, reply: Reply) -> None:
        self.prefixes.start(reply, self._turns)
        self._turns.append(reply)

    def finish(self, reply: Reply) -> None:
        self._turns.remove(reply)
        self._replays.pop(reply, None)
        self.prefixes.finish(reply)

    async def step(self) -> None:
        batch, room = Batch(), PREFILL_TOKENS
        for reply in self._turns:
            for feed in _feeds(reply):
                if (is_prefill := reply.fed + 1 < len(reply.window)) and feed.length > room:
                    break
                batch.append((reply, feed))
                room -= feed.length if is_prefill else 0
        served = {reply for reply, _ in batch}
        self._turns.sort(key=served.__contains__)
        await self._run(batch)

    async def _run(self, batch: Batch) -> None:
        replies = dict.fromkeys(reply for reply, _ in batch)
        try:
            await self._forward(batch)
        except (WorkerLost, CacheEvicted) as error:
            self.prefixes.clear()
            for reply in replies:
                self._replay(reply, error)
        except Exception as error:  # such as running out of memory: find out which reply it is due to
            for reply in replies:
                if len(replies) == 1:
                    reply.fail(error)
                else:
                    await self._run([(one, feed) for one, feed in batch if one is reply])

    def _replay(self, reply: Reply, cause: Exception) -> None:
        count, replays = self._replays.get(reply, (0, 0))
        reply.fed, self._replays[reply] = 0, (reply.count, replays := replays + 1 if count == reply.count else 1)
        if replays >= MAX_REPLAYS:
            text = f"A reply was replayed {MAX_REPLAYS} times without producing a token."
            self._cluster.announce(f"{text} {cause}", is_warning=True)
            reply.fail(TrainkitError(f"{text} The server's own output says why."))  # the cause names a worker

    async def _forward(self, batch: Batch) -> None:
        cluster, stage, route, feeds = self._cluster, self._cluster.stage, self._route, [feed for _, feed in batch]
        assert route
        tokens = [token for reply, feed in batch for token in reply.window[feed.start : feed.start + feed.length]]
        workers, has_own_layers = [worker for worker, _ in route.hops if worker], route.hops[-1][0] is None
        x = await cluster.compute(lambda: stage.embed(tokens, feeds).cpu()) if workers else None
        for worker in workers:
            assert x is not None
            self._check_route()
            x = await _forward_on_worker(worker, x, feeds)

        def finish() -> None:
            hidden = stage.embed(tokens, feeds) if x is None else x
            self._deliver(batch, stage.forward(hidden, feeds) if has_own_layers else hidden)

        self._check_route()
        await cluster.compute(finish)

    def _deliver(self, batch: Batch, x: Tensor) -> None:
        """Give each reply the logits that it needs."""
        wanted, parts = Batch(), list[Tensor]()
        for (reply, feed), part in zip(batch, x[0].split([feed.length for _, feed in batch]), strict=True):
            is_scored = reply.settings.scores_prompt and not reply.count
            if is_scored or feed.start + feed.length == len(reply.window):
                wanted.append((reply, feed))
                parts.append(part if is_scored else part[-1:])
        logits = self._cluster.stage.logits(parts) if parts else []
        for reply, feed in batch:
            reply.fed = feed.start + feed.length
        for (reply, feed), own in zip(wanted, logits, strict=True):
            reply.take(own, feed.start, feed.start + feed.length)

    def _check_route(self) -> None:
        if not (self._route and self._cluster.is_current(self._route)):  # a node may hold other layers by now
            raise CacheEvicted("The layers have moved.")

    def _tell(self, *call: Any) -> None:
        if self._route:
            self._cluster.tell(self._route, *call)


def _feeds(reply: Reply) -> Iterator[Feed]:
    """Its tokens that are not in the KV cache yet."""
    at = reply.fed
    while at < len(reply.window):
        length = min(BLOCK, reply.prefill - at) if at < reply.prefill else 1
        yield Feed(reply.id, at, length, reply.capacity)
        at += length


async def _forward_on_worker(worker: WorkerConnection, x: Tensor, feeds: Sequence[Feed]) -> Tensor:
    try:
        y = messages.to_tensor((await worker.call("forward", messages.to_bytes(x), feeds=feeds))[1])
        if (y.shape, y.dtype) == (x.shape, x.dtype):
            return y
    except messages.BadMessage:
        pass
    worker.fail("its output is not a tensor of the expected shape and dtype")
    raise WorkerLost(f"The worker {worker.name} returned an invalid tensor.")


class UnsplitRunner:
    """For an MLP, a custom model, or one that transformers builds. Replies take turns, and nothing is kept."""

    prefixes = None

    def __init__(self, cluster: Cluster, model: nn.Module) -> None:
        self._cluster, self._model, self._caches = cluster, model, dict[Reply, KVCache]()

    async def connect(self) -> None:
        pass

    def start(self, reply: Reply) -> None:
        self._caches[reply] = KVCache(0)

    def finish(self, reply: Reply) -> None:
        del self._caches[reply]

    async def step(self) -> None:
        for reply in self._caches:
            try:
                await self._cluster.compute(self._step, reply)
            except Exception as error:  # a custom model can raise anything
                reply.fail(error)

    @torch.no_grad()
    def _step(self, reply: Reply) -> None:
        window = torch.tensor([reply.window], device=next(self._model.parameters()).device)
        cache = self._caches[reply] = self._caches[reply] if reply.fed else KVCache(0)
        if isinstance(self._model, CausalModel) and not reply.needs_scores(0):
            logits = self._model(window[:, cache.length :], cache)[0]
        elif len(logits := self._model(window)[0]) < len(reply.window) and reply.needs_scores(0):
            raise InputError("This model predicts only the token after its window, so it cannot score a prompt.")
        reply.fed = len(reply.window)
        reply.take(logits, 0, len(reply.window))
