"""One node's part of a model: some of its layers, and their KV cache for each sequence.

One thread at a time may use it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainkit.base.devices import to_device
from trainkit.base.errors import TrainkitError
from trainkit.base.process import release_memory
from trainkit.config.load import load_config
from trainkit.hub.weights import load_parameters
from trainkit.inference.blocks import fast_linear, is_batch_invariant, optimize_for_inference, padding_rows
from trainkit.inference.kv_cache import Chunk, Chunks, KVCache
from trainkit.inference.quantize import QuantizedEmbedding, QuantizedLinear, quantize
from trainkit.models.families import meta_model
from trainkit.models.lm.linear import Projection
from trainkit.models.lm.transformer import Transformer

_OUTPUT = "lm_head.weight"


class CacheEvicted(TrainkitError):
    """A sequence's KV cache is gone. Computing its tokens again brings it back."""


class ChunkSpec(NamedTuple):
    """A `Chunk` that names its sequence, so it can be sent to any node. A `start` of 0 begins its KV cache."""

    sequence: str
    start: int
    length: int
    capacity: int

    @property
    def end(self) -> int:
        return self.start + self.length


@dataclass(frozen=True)
class ModelSpec:
    """All that a node needs to know of the model, beside its weights."""

    network: dict[str, Any]  # the keys under `model`
    shapes: dict[str, Any]
    dtype: str
    cache_tokens: int  # for all sequences together
    quantize: str | None = None
    batch: bool = False  # whether to batch even where that changes the rounding

    def skeleton(self) -> Transformer:
        model = meta_model(load_config({"model": self.network}).model, self.shapes).eval()
        assert isinstance(model, Transformer)
        return model

    def layer_tensor(self, skeleton: Transformer, weights: Mapping[str, Tensor], name: str) -> Tensor:
        """One of a block's tensors, as a node gets it."""
        tensor = weights[name]
        if tensor.ndim != 2 or not self.quantize:
            return tensor
        is_transposed = isinstance(skeleton.get_submodule(name.rpartition(".")[0]), Projection)
        return quantize(tensor.T, self.quantize).T.contiguous() if is_transposed else quantize(tensor, self.quantize)


class Stage:
    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self.spec = spec
        self.device = device
        self.dtype = getattr(torch, spec.dtype)
        self.model = spec.skeleton()
        self.span = range(0)  # the layers that it is assigned
        self.batches = False  # whether chunks share a pass through the layers
        self._pads = False
        self._loaded_layers: set[int] = set()
        self._caches: dict[str, KVCache] = {}
        for name, buffer in self.model.named_buffers():
            torch.utils.swap_tensors(self.model.get_buffer(name), buffer.to(device, copy=True))

    @property
    def cached_tokens(self) -> int:
        """Any thread may read this."""
        return sum(cache.capacity for cache in list(self._caches.values()))

    def keep_only(self, span: range) -> list[int]:
        """Drop the other layers and all KV caches. Returns the layers of `span` that still need loading."""
        self._caches = {}
        self.span = span
        empty_blocks = self.spec.skeleton().blocks
        for layer in self._loaded_layers - set(span):
            self.model.blocks[layer] = empty_blocks[layer]
        self._loaded_layers &= set(span)
        self._choose_batching()
        release_memory()
        return self._missing_layers()

    def load_layer(self, layer: int, tensors: Iterable[tuple[str, Tensor]]) -> None:
        load_parameters(self.model, tensors, self.device, self.dtype)
        self.model.blocks[layer] = optimize_for_inference(self.model.blocks[layer])
        self._loaded_layers.add(layer)
        self._choose_batching()
        release_memory()

    def load_embedding_and_output(self, weights: Mapping[str, Tensor]) -> None:
        """The embedding stays as it was stored. Quantised, both take 8 bits: 4 would cost too much accuracy."""
        model = self.model
        embedding = f"{model.EMBEDDING}.weight"
        names = [name for name, _ in model.named_parameters() if not name.startswith(model.BLOCKS)]
        small = [name for name in names if name not in (embedding, _OUTPUT)]
        load_parameters(model, ((name, weights[name]) for name in small), self.device, self.dtype)

        def read(name: str) -> Tensor:
            return (quantize(weights[name], "int8") if self.spec.quantize else weights[name]).to(self.device)

        is_tied = _OUTPUT not in names
        table = read(embedding)
        output = table if is_tied else read(_OUTPUT)
        head = fast_linear(output.to(self.dtype) if output.is_floating_point() else output, None)
        if isinstance(head, QuantizedLinear):
            model.set_submodule(model.EMBEDDING, QuantizedEmbedding(head if is_tied else QuantizedLinear(table, None)))
        else:
            load_parameters(model, [(embedding, table)], self.device, self.dtype if table.itemsize > 2 else None)
        model.set_submodule("lm_head", head)
        del table, output
        release_memory()

    @torch.inference_mode()
    def embed(self, tokens: list[int], chunks: Sequence[ChunkSpec]) -> Tensor:
        positions = [position for chunk in chunks for position in range(chunk.start, chunk.end)]
        both = to_device(torch.tensor([tokens, positions]), self.device)  # in one copy
        return self.model.embed(both[:1], both[1]).to(self.dtype)

    @torch.inference_mode()
    def forward(self, x: Tensor, specs: Sequence[ChunkSpec]) -> Tensor:
        """Pass (1, tokens, width) through this node's layers."""
        if missing := self._missing_layers():
            raise TrainkitError(f"This node is assigned layer {missing[0]}, but has not loaded it.")
        x = x.to(self.device)
        chunks = self._chunks(specs)
        if self.batches:
            return self._run(x, chunks)
        parts = x.split([chunk.length for chunk in chunks], dim=1)
        return torch.cat([self._run(part.clone(), [chunk]) for part, chunk in zip(parts, chunks, strict=True)], dim=1)

    @torch.inference_mode()
    def logits(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        """For each (tokens, width), its (tokens, vocabulary)."""
        if not (self.spec.batch or is_batch_invariant(self.model.lm_head)):
            return [self.model.logits(part[None].to(self.device, copy=True))[0] for part in parts]
        x = torch.cat(list(parts)).to(self.device)
        pads = hasattr(self.model.lm_head, "needs_padding") and not self.spec.batch
        padded = F.pad(x, (0, 0, 0, padding_rows(len(x)) if pads else 0))
        return torch.split(self.model.logits(padded)[: len(x)], list(map(len, parts)))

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

    def _choose_batching(self) -> None:
        blocks = [self.model.blocks[layer] for layer in self._loaded_layers]
        self.batches = self.spec.batch or all(map(is_batch_invariant, blocks))
        self._pads = not self.spec.batch and any(getattr(block, "needs_padding", False) for block in blocks)

    def _chunks(self, specs: Sequence[ChunkSpec]) -> list[Chunk]:
        """A chunk may be given again after a failure, so a cache may be ahead of it."""
        ends: dict[str, int] = {}
        for spec in specs:
            if spec.start == 0:
                self.drop_cache(spec.sequence)
                if self.cached_tokens + spec.capacity > self.spec.cache_tokens:
                    raise CacheEvicted(f"This node's KV cache of {self.spec.cache_tokens:,} tokens is full.")
                self._caches[spec.sequence] = KVCache(spec.capacity)
            cache = self._caches.get(spec.sequence)
            if cache is None or spec.start > ends.get(spec.sequence, cache.length):
                raise CacheEvicted("This node no longer has the request's KV cache.")
            ends[spec.sequence] = spec.end
        return [Chunk(self._caches[spec.sequence], spec.start, spec.length) for spec in specs]

    def _run(self, x: Tensor, chunks: list[Chunk]) -> Tensor:
        rows = x.shape[1]
        padding = padding_rows(rows) if self._pads else 0
        context = Chunks(chunks, self.device, padding)
        return self.model.run_blocks(F.pad(x, (0, 0, 0, padding)), self.span, context.positions, context)[:, :rows]


def tensor_names(skeleton: Transformer, layer: int) -> list[str]:
    return [name for name, _ in skeleton.blocks[layer].named_parameters(f"{skeleton.BLOCKS}.{layer}")]
