"""One node's part of a model: some of its layers, and their KV cache for each request. No network code.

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
from trainkit.hub.weights import load_parameters
from trainkit.models.families import meta_model
from trainkit.models.inference import optimize_for_inference
from trainkit.models.kv_cache import KVCache
from trainkit.models.transformer import Transformer
from trainkit.serving.placement import describe_span

CACHE_IDLE_TIMEOUT = (
    300.0  # seconds unused, after which a request's KV cache is dropped. If the request continues, it is replayed.
)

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

    def skeleton(self) -> Transformer:
        model = meta_model(load_config({"model": self.network}).model, self.shapes).eval()
        assert isinstance(model, Transformer)
        return model


class Stage:
    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self.spec, self.device, self.dtype = spec, device, getattr(torch, spec.dtype)
        self.model, self.span = spec.skeleton(), range(0)
        self._loaded_layers: set[int] = set()
        self._caches: dict[str, tuple[KVCache, float]] = {}  # by request, with the time of its last use
        for name, buffer in self.model.named_buffers():
            torch.utils.swap_tensors(self.model.get_buffer(name), buffer.to(device, copy=True))

    @property
    def cached_tokens(self) -> int:
        return sum(cache.capacity for cache, _ in list(self._caches.values()))

    def keep_only(self, span: range) -> list[int]:
        """Drop the other layers and all KV caches. Returns the layers of `span` that still need loading."""
        self._caches, self.span, skeletons = {}, span, self.spec.skeleton().blocks
        for layer in self._loaded_layers - set(span):
            self.model.blocks[layer] = skeletons[layer]
        self._loaded_layers &= set(span)
        release_memory()
        return [layer for layer in span if layer not in self._loaded_layers]

    def load_layer(self, layer: int, read: Read) -> None:
        self._load(names_in(self.model, layer), read)
        self.model.blocks[layer] = optimize_for_inference(self.model.blocks[layer])
        self._loaded_layers.add(layer)
        release_memory()

    def load_embedding_and_output(self, read: Read) -> None:
        self._load((name for name, _ in self.model.named_parameters() if not name.startswith(self.model.BLOCKS)), read)
        self.model.set_submodule("lm_head", optimize_for_inference(self.model.lm_head))
        release_memory()

    @torch.inference_mode()
    def embed(self, chunks: list[list[int]], start: int) -> Tensor:
        tokens = torch.tensor([[token for chunk in chunks for token in chunk]], device=self.device)
        return self.model.embed(tokens, start).to(self.dtype).cpu()

    @torch.inference_mode()
    def logits(self, x: Tensor) -> Tensor:
        return self.model.logits(x[:, -1:].to(self.device))[:, 0].cpu()

    @torch.inference_mode()
    def forward(self, request: str, x: Tensor, start: int, lengths: list[int], capacity: int) -> Tensor:
        """Pass (1, time, width) through this node's layers, in chunks of `lengths`. `start` 0 begins a KV cache."""
        if missing := [layer for layer in self.span if layer not in self._loaded_layers]:
            raise TrainkitError(
                f"This node is assigned {describe_span(self.span)}, but has not loaded layer {missing[0]}."
            )
        if start == 0:
            self.drop(request)
            self.expire()
            if self.cached_tokens + capacity > self.spec.cache_tokens:
                raise CacheEvicted(f"This node's KV cache of {self.spec.cache_tokens:,} tokens is full.")
        cache = KVCache(capacity) if start == 0 else self._caches.get(request, (None,))[0]
        if cache is None or cache.length != start:
            raise CacheEvicted("This node no longer has the request's KV cache.")
        self._caches[request] = cache, time.monotonic()
        chunks = x.to(self.device, copy=True).split(lengths, dim=1)
        return torch.cat([self.model.run_blocks(chunk, self.span, cache) for chunk in chunks], dim=1).cpu()

    def drop(self, request: str) -> None:
        self._caches.pop(request, None)

    def expire(self) -> None:
        self._caches = {
            name: kept for name, kept in self._caches.items() if time.monotonic() - kept[1] < CACHE_IDLE_TIMEOUT
        }

    def _load(self, names: Iterable[str], read: Read) -> None:
        load_parameters(self.model, ((name, read(name)) for name in list(names)), self.device, self.dtype)


def names_in(skeleton: Transformer, layer: int) -> list[str]:
    return [name for name, _ in skeleton.blocks[layer].named_parameters(f"{skeleton.BLOCKS}.{layer}")]
