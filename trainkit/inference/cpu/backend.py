"""The decoder and GPT-2 as programs for the compiled kernels. Tests compare both with transformers."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.base.errors import TrainkitError
from trainkit.inference.cpu import kernels
from trainkit.inference.cpu.kernels import Row
from trainkit.inference.cpu.matrix import PANEL, Arena, Matrix, padded
from trainkit.inference.cpu.program import Builder, Columns, Part, Program
from trainkit.inference.cpu.threads import Threads
from trainkit.inference.kv_cache import Chunk
from trainkit.models.lm import decoder, gpt2
from trainkit.models.lm.rotary import Rotary
from trainkit.models.lm.transformer import Transformer

HIDDEN = 0  # the column of the residual stream
QUERIES_AT_ONCE = 24  # that share a pass over the keys and values


class PanelCache:
    """One sequence's KV cache, laid out so that attention is two of the same matmuls as a layer's."""

    def __init__(self, capacity: int, layers: int, kv_heads: int, head_size: int) -> None:
        self.capacity = capacity
        self.length = 0
        self._sizes = layers, kv_heads, head_size
        room = padded(capacity)
        self.keys = torch.empty(layers, kv_heads, room // PANEL, head_size, PANEL, dtype=torch.float32)
        self.values = torch.empty(layers, kv_heads, padded(head_size) // PANEL, room, PANEL, dtype=torch.float32)
        self.place = self.keys.data_ptr(), self.values.data_ptr(), room

    def prefix(self, length: int, capacity: int, move: bool) -> "PanelCache":
        copy = PanelCache(capacity, *self._sizes)
        panels = padded(length) // PANEL
        copy.keys[:, :, :panels] = self.keys[:, :, :panels]
        copy.values[:, :, :, :length] = self.values[:, :, :, :length]
        copy.length = length
        return copy


class CompiledBackend:
    """It takes the sizes from `model`, which may be on the meta device, and keeps its own copy of the weights."""

    def __init__(self, model: Transformer, adapters: int) -> None:
        self._threads = Threads()
        self._model = model
        self._adapters = adapters
        self._width = model.lm_head.in_features
        self._columns = self._new_columns()
        self._arena = Arena()
        self._layers: dict[int, Part] = {}
        self._programs: dict[range, Program] = {}
        self._heads, self._kv_heads, self._head_size = model.attention_sizes

    def load_layer(self, layer: int, tensors: Mapping[str, Tensor]) -> None:
        builder = Builder(self._columns, self._arena, tensors, self._adapters)
        block = self._model.blocks[layer]
        if isinstance(block, decoder.Block):
            self._decoder_block(builder, block)
        else:
            assert isinstance(block, gpt2.Block)
            self._gpt2_block(builder, block)
        self._layers[layer] = builder.finish()

    def update_adapters(self, read: Callable[[int, str], Tensor]) -> None:
        """`read` gives the new values of a layer's tensor."""
        for layer, part in self._layers.items():
            for name, copy in part.adapters.items():
                copy.copy_(read(layer, name))

    def drop_layer(self, layer: int) -> None:
        del self._layers[layer]
        self._programs = {}

    def load_ends(self, tensors: Mapping[str, Tensor]) -> None:
        model = self._model
        self._embedding = Matrix.of(tensors[f"{model.EMBEDDING}.weight"], self._arena)
        positions = tensors.get("transformer.wpe.weight")
        self._positions = None if positions is None else positions.detach().float().numpy().copy()
        output = Matrix.of(tensors["lm_head.weight"], self._arena) if "lm_head.weight" in tensors else self._embedding
        builder = Builder(self._new_columns(), self._arena, tensors)
        norm: Any = model.get_submodule(model.FINAL_NORM)
        code = kernels.LAYER_NORM if isinstance(norm, nn.LayerNorm) else kernels.RMS_NORM
        [head] = builder.products(builder.norm(code, model.FINAL_NORM, norm.eps, HIDDEN), {"lm_head": output})
        self._output = Program([builder.finish()], builder.columns, self._threads)
        self._logits = slice(head.target, head.target + head.outputs)

    def new_cache(self, capacity: int, span: range) -> PanelCache:
        return PanelCache(capacity, len(span), self._kv_heads, self._head_size)

    def embed(self, tokens: list[int], positions: list[int]) -> Tensor:
        x = self._embedding.rows(tokens)
        return torch.from_numpy(x if self._positions is None else x + self._positions[positions])

    def forward(self, x: Tensor, chunks: Sequence[Chunk[PanelCache]], span: range) -> Tensor:
        group = self._heads // self._kv_heads
        tokens_at_once = max(1, QUERIES_AT_ONCE // group)
        rows: list[Row] = []
        blocks: list[int] = []
        for cache, start, length, adapter in chunks:
            blocks += range(len(rows), len(rows) + length, tokens_at_once)
            rows += [Row(adapter, position, *cache.place) for position in range(start, start + length)]
        longest = max(chunk.start + chunk.length for chunk in chunks)
        scratch = kernels.attention_scratch(self._head_size, tokens_at_once * group, longest)
        if x.shape != (len(rows), self._width) or not all(map(self._is_in_bounds, chunks)):
            raise TrainkitError("The hidden states do not fit their chunks.")  # the kernels check no bounds
        activations = self._program(span).run(x.numpy(), rows, [*blocks, len(rows)], scratch)
        return torch.from_numpy(activations[:, : self._width].copy())

    def logits(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        arrays = [part.numpy() for part in parts]
        bounds = [0, *itertools.accumulate(map(len, arrays))]
        logits = self._output.run(np.concatenate(arrays), [Row(0)] * bounds[-1])[:, self._logits]
        return [torch.from_numpy(logits[start:end]) for start, end in itertools.pairwise(bounds)]

    def _is_in_bounds(self, chunk: Chunk[PanelCache]) -> bool:
        fits_cache = 0 <= chunk.start < chunk.start + chunk.length <= chunk.cache.capacity
        return fits_cache and 0 <= chunk.adapter < self._adapters

    def _new_columns(self) -> Columns:
        columns = Columns()
        columns.of("hidden", self._width)
        return columns

    def _program(self, span: range) -> Program:
        if span not in self._programs:
            parts = [self._layers[layer] for layer in span]
            if isinstance(self._model, decoder.Decoder):
                parts[0] = self._with_angles(parts[0], self._model.model.rotary)
            self._programs[span] = Program(parts, self._columns, self._threads)
        return self._programs[span]

    def _with_angles(self, first: Part, rotary: Rotary) -> Part:
        """RoPE's angles are computed once, before the first layer."""
        builder = Builder(self._columns, self._arena, {})
        builder.add(
            kernels.ANGLES,
            target=self._columns.of("angles", self._head_size),
            inputs=self._head_size // 2,
            weights=builder.address(rotary.inv_freq),
            constant=rotary.attention_factor,
        )
        return Part([*builder.ops, *first.ops], [*builder.kept, *first.kept], first.adapters)

    def _decoder_block(self, builder: Builder, block: decoder.Block) -> None:
        eps = block.input_layernorm.eps
        normed = builder.norm(kernels.RMS_NORM, "input_layernorm", eps, HIDDEN)
        q, k, v = builder.linears(normed, "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        if isinstance(block.self_attn.q_norm, decoder.RMSNorm):
            builder.norm(kernels.RMS_NORM, "self_attn.q_norm", eps, q.target, self._heads)
            builder.norm(kernels.RMS_NORM, "self_attn.k_norm", eps, k.target, self._kv_heads)
        rotation = {"second": builder.columns.of("angles", self._head_size), "inputs": self._head_size}
        builder.add(kernels.ROTATE, target=q.target, heads=self._heads, **rotation)
        builder.add(kernels.ROTATE, target=k.target, heads=self._kv_heads, waits=False, **rotation)
        attended = builder.attention(q.target, k.target, v.target, self._heads, self._kv_heads, self._head_size)
        builder.linears(attended, "self_attn.o_proj", residual=HIDDEN)
        normed = builder.norm(kernels.RMS_NORM, "post_attention_layernorm", eps, HIDDEN)
        gate, up = builder.linears(normed, "mlp.gate_proj", "mlp.up_proj")
        builder.add(kernels.SWIGLU, target=gate.target, second=up.target, inputs=gate.outputs)
        builder.linears(gate.target, "mlp.down_proj", residual=HIDDEN)

    def _gpt2_block(self, builder: Builder, block: gpt2.Block) -> None:
        eps = block.ln_1.eps
        [qkv] = builder.linears(builder.norm(kernels.LAYER_NORM, "ln_1", eps, HIDDEN), "attn.c_attn")
        q, k, v = (qkv.target + part * self._width for part in range(3))
        attended = builder.attention(q, k, v, self._heads, self._kv_heads, self._head_size)
        builder.linears(attended, "attn.c_proj", residual=HIDDEN)
        [inner] = builder.linears(builder.norm(kernels.LAYER_NORM, "ln_2", eps, HIDDEN), "mlp.c_fc")
        gelu = kernels.GELU_TANH if block.mlp.approximation == "tanh" else kernels.GELU_ERF
        builder.add(gelu, target=inner.target, inputs=inner.outputs)
        builder.linears(inner.target, "mlp.c_proj", residual=HIDDEN)
