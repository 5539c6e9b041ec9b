"""One node's part of a model: some of its layers, and their keys and values for each request. No socket.

One thread at a time may use it. Its results are on the CPU, so that no other thread touches the device.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainkit.base.errors import TrainkitError
from trainkit.base.process import release_memory
from trainkit.config.load import load_config
from trainkit.hub.weights import fill
from trainkit.models.cache import KVCache
from trainkit.models.decoding import for_decoding
from trainkit.models.families import blank_model
from trainkit.models.transformer import Transformer
from trainkit.serving.placement import words

IDLE = 300.0  # seconds after which a request's cache is dropped. If the request comes back, the head replays it.

Read = Callable[[str], Tensor]  # a tensor, by its name


class CacheGone(TrainkitError):
    pass


@dataclass(frozen=True)
class Blueprint:
    """All that a node needs to know of the model, beside its weights."""

    network: dict[str, Any]  # the keys under `model`
    shapes: dict[str, Any]
    dtype: str
    cache_tokens: int  # for all requests together

    def blank(self) -> Transformer:
        model = blank_model(load_config({"model": self.network}).model, self.shapes).eval()
        assert isinstance(model, Transformer)
        return model


class Stage:
    def __init__(self, blueprint: Blueprint, device: torch.device) -> None:
        self.blueprint, self.device, self.dtype = blueprint, device, getattr(torch, blueprint.dtype)
        self.model, self.span = blueprint.blank(), range(0)
        self._held: set[int] = set()
        self._caches: dict[str, tuple[KVCache, float]] = {}  # by request, with the time of its last use
        for name, buffer in self.model.named_buffers():
            torch.utils.swap_tensors(self.model.get_buffer(name), buffer.to(device, copy=True))

    @property
    def cached_tokens(self) -> int:
        return sum(cache.capacity for cache, _ in list(self._caches.values()))

    def keep_only(self, span: range) -> list[int]:
        """Drop all else, and give the layers of `span` that are still to be loaded."""
        self._caches, self.span, blanks = {}, span, self.blueprint.blank().blocks
        for layer in self._held - set(span):
            self.model.blocks[layer] = blanks[layer]
        self._held &= set(span)
        release_memory()
        return [layer for layer in span if layer not in self._held]

    def load_layer(self, layer: int, read: Read) -> None:
        self._load(names_in(self.model, layer), read)
        self.model.blocks[layer] = for_decoding(self.model.blocks[layer])
        self._held.add(layer)
        release_memory()

    def load_ends(self, read: Read) -> None:
        self._load((name for name, _ in self.model.named_parameters() if not name.startswith(self.model.BLOCKS)), read)
        self.model.lm_head = for_decoding(self.model.get_submodule("lm_head"))
        release_memory()

    @torch.inference_mode()
    def embed(self, pieces: list[list[int]], start: int) -> Tensor:
        tokens = torch.tensor([[token for piece in pieces for token in piece]], device=self.device)
        return self.model.embed(tokens, start).to(self.dtype).cpu()

    @torch.inference_mode()
    def logits(self, x: Tensor) -> Tensor:
        return self.model.logits(x[:, -1:].to(self.device))[:, 0].cpu()

    @torch.inference_mode()
    def forward(self, request: str, x: Tensor, start: int, lengths: list[int], capacity: int) -> Tensor:
        """Pass (1, time, width) through the span, in pieces of those `lengths`. Position 0 opens the cache."""
        if missing := [layer for layer in self.span if layer not in self._held]:
            raise TrainkitError(f"This node is to hold {words(self.span)}, and lacks layer {missing[0]}.")
        if start == 0:
            self.drop(request)
            self.expire()
            if self.cached_tokens + capacity > self.blueprint.cache_tokens:
                raise CacheGone(f"This node's cache of {self.blueprint.cache_tokens:,} tokens is full.")
        cache = KVCache(capacity) if start == 0 else self._caches.get(request, (None,))[0]
        if cache is None or cache.length != start:
            raise CacheGone("This node no longer has the request's cache.")
        self._caches[request] = cache, time.monotonic()
        pieces = x.to(self.device, copy=True).split(lengths, dim=1)
        return torch.cat([self.model.through(piece, self.span, cache) for piece in pieces], dim=1).cpu()

    def drop(self, request: str) -> None:
        self._caches.pop(request, None)

    def expire(self) -> None:
        self._caches = {name: kept for name, kept in self._caches.items() if time.monotonic() - kept[1] < IDLE}

    def _load(self, names: Iterable[str], read: Read) -> None:
        fill(self.model, ((name, read(name)) for name in list(names)), self.device, self.dtype)


def names_in(blank: Transformer, layer: int) -> list[str]:
    return [name for name, _ in blank.blocks[layer].named_parameters(f"{blank.BLOCKS}.{layer}")]
