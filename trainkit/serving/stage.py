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
from trainkit.models.families import meta_model
from trainkit.models.inference import optimize_for_inference
from trainkit.models.kv_cache import KVCache
from trainkit.models.transformer import Transformer
from trainkit.serving.placement import words

IDLE = 300.0  # seconds after which a request's cache is dropped. If the request comes back, the head replays it.

Read = Callable[[str], Tensor]  # a tensor, by its name


class CacheEvicted(TrainkitError):
    pass


@dataclass(frozen=True)
class ModelSpec:
    """All that a node needs to know of the model, beside its weights."""

    network: dict[str, Any]  # the keys under `model`
    shapes: dict[str, Any]
    dtype: str
    cache_tokens: int  # for all requests together

    def blank(self) -> Transformer:
        model = meta_model(load_config({"model": self.network}).model, self.shapes).eval()
        assert isinstance(model, Transformer)
        return model


class Stage:
    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self.spec, self.device, self.dtype = spec, device, getattr(torch, spec.dtype)
        self.model, self.span = spec.blank(), range(0)
        self._held: set[int] = set()
        self._caches: dict[str, tuple[KVCache, float]] = {}  # by request, with the time of its last use
        for name, buffer in self.model.named_buffers():
            torch.utils.swap_tensors(self.model.get_buffer(name), buffer.to(device, copy=True))

    @property
    def cached_tokens(self) -> int:
        return sum(cache.capacity for cache, _ in list(self._caches.values()))

    def keep_only(self, span: range) -> list[int]:
        """Drop all else, and give the layers of `span` that are still to be loaded."""
        self._caches, self.span, blanks = {}, span, self.spec.blank().blocks
        for layer in self._held - set(span):
            self.model.blocks[layer] = blanks[layer]
        self._held &= set(span)
        release_memory()
        return [layer for layer in span if layer not in self._held]

    def load_layer(self, layer: int, read: Read) -> None:
        self._load(names_in(self.model, layer), read)
        self.model.blocks[layer] = optimize_for_inference(self.model.blocks[layer])
        self._held.add(layer)
        release_memory()

    def load_ends(self, read: Read) -> None:
        self._load((name for name, _ in self.model.named_parameters() if not name.startswith(self.model.BLOCKS)), read)
        self.model.lm_head = optimize_for_inference(self.model.get_submodule("lm_head"))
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
            if self.cached_tokens + capacity > self.spec.cache_tokens:
                raise CacheEvicted(f"This node's cache of {self.spec.cache_tokens:,} tokens is full.")
        cache = KVCache(capacity) if start == 0 else self._caches.get(request, (None,))[0]
        if cache is None or cache.length != start:
            raise CacheEvicted("This node no longer has the request's cache.")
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
