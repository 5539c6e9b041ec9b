"""One request's way through the nodes. If the way changes, all that it has fed is replayed along the new one."""

import secrets
from collections.abc import Iterator

import torch
from torch import Tensor

from trainkit.base.errors import TrainkitError
from trainkit.models.generate import Sampler
from trainkit.serving import messages
from trainkit.serving.cluster import Cluster, Route
from trainkit.serving.connection import WorkerConnection, WorkerLost
from trainkit.serving.stage import CacheEvicted

PIECE = 128  # tokens that pass at once. A long prompt goes in several, and other requests get their turns between.
MAX_REPLAYS = 8  # in a row, with no token gained


class Session:
    """A replay feeds the same pieces as the first time, so on the same hardware it gives the same bits."""

    def __init__(self, cluster: Cluster, capacity: int, sampler: Sampler) -> None:
        self._cluster, self._capacity, self._sampler, self._id = cluster, capacity, sampler, secrets.token_hex(8)
        self._pieces: list[list[int]] = []
        self._route: Route | None = None
        self._fed = self._position = 0  # the pieces, and the tokens, that the nodes of the route have seen
        self._has_started = False

    async def next_token(self, tokens: list[int], afresh: bool = False) -> int:
        """The token drawn after `tokens`, which follow all earlier ones unless `afresh`."""
        if afresh:
            self._pieces, self._fed, self._position = [], 0, 0
        self._pieces += (tokens[start : start + PIECE] for start in range(0, len(tokens), PIECE))
        for _ in range(MAX_REPLAYS):
            if (route := await self._cluster.route()) is not self._route:
                if self._has_started:
                    self._cluster.announce("Running replies are replayed, and then go on.", is_warning=True)
                self.close()
                self._route, self._has_started = route, True
            try:
                for pieces in self._unfed():
                    x = await self._pass(route, pieces)
                return await self._cluster.compute(self._draw, x)
            except (WorkerLost, CacheEvicted) as error:
                self.close()
                cause = error
        raise TrainkitError(f"The reply was replayed {MAX_REPLAYS} times, and got no further. {cause}")

    def close(self) -> None:
        for link, _ in self._route.stops if self._route else ():
            link.tell("drop", request=self._id) if link else self._cluster.drop(self._id)
        self._route, self._fed, self._position = None, 0, 0

    def _unfed(self) -> Iterator[list[list[int]]]:
        """In groups that fit one message."""
        group, size = list[list[int]](), 0
        for piece in self._pieces[self._fed :]:
            if size + len(piece) > PIECE:
                yield group
                group, size = [], 0
            group, size = [*group, piece], size + len(piece)
        yield group

    async def _pass(self, route: Route, pieces: list[list[int]]) -> Tensor:
        cluster, start, lengths = self._cluster, self._position, list(map(len, pieces))
        x = await cluster.compute(cluster.stage.embed, pieces, start)
        for link, _ in route.stops:
            if not cluster.is_current(route):  # a node may hold other layers by now
                raise CacheEvicted("The layers have moved.")
            if link:
                x = await self._through(link, x, start, lengths)
            else:
                x = await cluster.compute(cluster.stage.forward, self._id, x, start, lengths, self._capacity)
        self._fed, self._position = self._fed + len(pieces), start + sum(lengths)
        return x

    async def _through(self, link: WorkerConnection, x: Tensor, start: int, lengths: list[int]) -> Tensor:
        place = {"request": self._id, "start": start, "lengths": lengths, "capacity": self._capacity}
        try:
            y = messages.to_tensor((await link.call("forward", messages.to_bytes(x), **place))[1])
            if (y.shape, y.dtype) == (x.shape, x.dtype):
                return y
        except messages.BadMessage:
            pass
        link.fail("its answer is not the tensor that was due")
        raise WorkerLost(f"The worker {link.name} answers nonsense.")

    def _draw(self, x: Tensor) -> int:
        return drawn(self._sampler, self._cluster.stage.logits(x))


class UnsplitSession:
    """For a model that has no layers to place: an MLP, or one of your own. It sees its whole window each time."""

    def __init__(self, cluster: Cluster, model: torch.nn.Module, sampler: Sampler) -> None:
        self._cluster, self._model, self._sampler, self._tokens = cluster, model, sampler, list[int]()

    async def next_token(self, tokens: list[int], afresh: bool = False) -> int:
        self._tokens = tokens if afresh else self._tokens + tokens
        return await self._cluster.compute(self._draw)

    def close(self) -> None:
        pass

    @torch.no_grad()
    def _draw(self) -> int:
        window = torch.tensor([self._tokens], device=next(self._model.parameters()).device)
        return drawn(self._sampler, self._model(window)[:, -1])


@torch.inference_mode()
def drawn(sampler: Sampler, logits: Tensor) -> int:
    if not logits.float().sum().isfinite():
        raise TrainkitError("The model's output is not finite. With --dtype float16, try bfloat16 or float32.")
    return int(sampler.draw(logits))
