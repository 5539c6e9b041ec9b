"""One node's part of a model: some of its layers, and their KV cache for each sequence.

One thread at a time may use it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from trainkit.base.errors import TrainkitError
from trainkit.base.process import release_memory
from trainkit.config.load import load_config
from trainkit.inference.kv_cache import Chunk
from trainkit.inference.torch_backend import TorchBackend
from trainkit.models.families import meta_model
from trainkit.models.lm.transformer import Transformer


class CacheEvicted(TrainkitError):
    """A sequence's KV cache is gone. Computing its tokens again brings it back."""


class ChunkSpec(NamedTuple):
    """A `Chunk` that names its sequence, so it can be sent to any node. A `start` of 0 begins its KV cache."""

    sequence: str
    start: int
    length: int
    capacity: int
    adapter: int = 0

    @property
    def end(self) -> int:
        return self.start + self.length


class Backend(Protocol):
    """Holds the weights, as `StageWeights` gives them, and computes. Hidden states are (tokens, width) in float32."""

    def load_layer(self, layer: int, tensors: Mapping[str, Tensor]) -> None: ...

    def drop_layer(self, layer: int) -> None: ...

    def load_ends(self, tensors: Mapping[str, Tensor]) -> None: ...

    def new_cache(self, capacity: int, span: range) -> Any:
        """It has `capacity`, `length` and `prefix`, as `KVCache` has."""

    def embed(self, tokens: list[int], positions: list[int]) -> Tensor: ...

    def forward(self, x: Tensor, chunks: Sequence[Chunk[Any]], span: range) -> Tensor: ...

    def logits(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        """For each (tokens, width), its (tokens, vocabulary)."""


@dataclass(frozen=True)
class ModelSpec:
    """All that a node needs to know of the model, beside its weights."""

    network: dict[str, Any]  # the keys under `model`
    shapes: dict[str, Any]
    dtype: str
    cache_tokens: int  # for all sequences together
    adapters: int = 1  # the number of models that are served
    batch: bool = True  # on a GPU. A CPU always batches.

    def skeleton(self) -> Transformer:
        model = meta_model(load_config({"model": self.network}).model, self.shapes).eval()
        assert isinstance(model, Transformer)
        return model

    def stage(self, device: torch.device) -> "Stage":
        return Stage(self.backend(device), self.cache_tokens)

    def backend(self, device: torch.device) -> Backend:
        if device.type != "cpu":
            return TorchBackend(self.skeleton(), self.adapters, device, getattr(torch, self.dtype), self.batch)
        from trainkit.inference.cpu.backend import CompiledBackend  # numba is slow to import

        return CompiledBackend(self.skeleton(), self.adapters)


class Stage:
    def __init__(self, backend: Backend, cache_tokens: int) -> None:
        self.backend = backend
        self.span = range(0)  # the layers that it is assigned
        self._cache_tokens = cache_tokens
        self._loaded_layers: set[int] = set()
        self._caches: dict[str, Any] = {}

    @property
    def cached_tokens(self) -> int:
        """Any thread may read this."""
        return sum(cache.capacity for cache in list(self._caches.values()))

    def keep_only(self, span: range) -> list[int]:
        """Drop the other layers and all KV caches. Returns the layers of `span` that still need loading."""
        self._caches = {}
        self.span = span
        for layer in self._loaded_layers - set(span):
            self.backend.drop_layer(layer)
        self._loaded_layers &= set(span)
        release_memory()
        return self._missing_layers()

    def load_layer(self, layer: int, tensors: Mapping[str, Tensor]) -> None:
        self.backend.load_layer(layer, tensors)
        self._loaded_layers.add(layer)

    @torch.inference_mode()
    def embed(self, tokens: list[int], chunks: Sequence[ChunkSpec]) -> Tensor:
        return self.backend.embed(tokens, [position for chunk in chunks for position in range(chunk.start, chunk.end)])

    @torch.inference_mode()
    def forward(self, x: Tensor, specs: Sequence[ChunkSpec]) -> Tensor:
        """Pass (tokens, width) through this node's layers."""
        if missing := self._missing_layers():
            raise TrainkitError(f"This node is assigned layer {missing[0]}, but has not loaded it.")
        chunks = self._chunks(specs)
        y = self.backend.forward(x, chunks, self.span)
        for chunk in chunks:
            chunk.cache.length = chunk.start + chunk.length
        return y

    @torch.inference_mode()
    def logits(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.backend.logits(parts)

    @torch.inference_mode()
    def copy_cache(self, source: str, sequence: str, length: int, capacity: int, move: bool) -> None:
        """Begin a sequence's KV cache with the first `length` positions of another's, or shrink its own."""
        cache = self._caches.pop(source, None) if move else self._caches.get(source)
        if cache and cache.length >= length:
            self._caches[sequence] = cache.prefix(length, capacity, move)

    def drop_cache(self, sequence: str) -> None:
        self._caches.pop(sequence, None)

    def _missing_layers(self) -> list[int]:
        return [layer for layer in self.span if layer not in self._loaded_layers]

    def _chunks(self, specs: Sequence[ChunkSpec]) -> list[Chunk[Any]]:
        """A chunk may be given again after a failure, so a cache may be ahead of it."""
        ends: dict[str, int] = {}
        for spec in specs:
            if spec.start == 0:
                self.drop_cache(spec.sequence)
                if self.cached_tokens + spec.capacity > self._cache_tokens:
                    raise CacheEvicted(f"This node's KV cache of {self._cache_tokens:,} tokens is full.")
                self._caches[spec.sequence] = self.backend.new_cache(spec.capacity, self.span)
            cache = self._caches.get(spec.sequence)
            if cache is None or spec.start > ends.get(spec.sequence, cache.length):
                raise CacheEvicted("This node no longer has the request's KV cache.")
            ends[spec.sequence] = spec.end
        return [Chunk(self._caches[spec.sequence], spec.start, spec.length, spec.adapter) for spec in specs]
