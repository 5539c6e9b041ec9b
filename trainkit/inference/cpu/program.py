"""Building a list of operations from a model's tensors, and running it on all cores."""

import array
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainkit.inference.cpu import kernels
from trainkit.inference.cpu.kernels import NONE, Op, Row
from trainkit.inference.cpu.matmul import GROUP_WORDS
from trainkit.inference.cpu.matrix import INT4, INT8, Arena, Floats, Matrix, aligned_floats, padded
from trainkit.inference.cpu.threads import Pass, Threads
from trainkit.inference.stage_weights import adapters_of
from trainkit.models.lm.quantize import GROUP
from trainkit.models.lora import DOWN, UP

_BYTES_FOR_A_THREAD = 1 << 21  # of weights times rows. With less to do, waking a thread takes longer than it saves.


class Columns:
    """Where each kind of activation lies in a token's row."""

    def __init__(self) -> None:
        self._starts: dict[tuple[str, int], int] = {}
        self._end = 0

    def of(self, name: str, width: int) -> int:
        if (name, width) not in self._starts:
            self._starts[name, width] = self._end
            self._end += padded(width)
        return self._starts[name, width]

    @property
    def stride(self) -> int:
        """An odd number of cache lines, so that the rows of a tile do not compete for one set of the cache."""
        return self._end + 16


class Part(NamedTuple):
    """The operations of one layer, and the tensors that their addresses point into."""

    ops: list[Op]
    kept: list[Tensor]
    adapters: dict[str, Tensor]  # those of `kept` that are an adapter's A or B, as views in their own shapes


class Builder:
    """Each method adds operations, and returns the columns of their results. `tensors` are read by name."""

    def __init__(self, columns: Columns, arena: Arena, tensors: Mapping[str, Tensor], adapters: int = 0) -> None:
        self._arena = arena
        self.columns = columns
        self.ops: list[Op] = []
        self.kept: list[Tensor] = []
        self._adapter_copies: dict[str, Tensor] = {}
        self._tensors = tensors
        self._adapters = adapters

    def add(self, code: int, **fields: Any) -> None:
        self.ops.append(Op(code, **fields))

    def address(self, tensor: Tensor | None) -> int:
        """Of a copy in float32."""
        if tensor is None:
            return 0
        return self._keep(self._arena.copy(tensor.float()))

    def norm(self, code: int, name: str, eps: float, source: int, heads: int | None = None) -> int:
        """With `heads`, each is normalised by itself, in place."""
        weight = self._tensors[f"{name}.weight"]
        target = source if heads else self.columns.of("normed", len(weight))
        self.add(
            code,
            source=source,
            target=target,
            inputs=len(weight),
            heads=heads or 1,
            weights=self.address(weight),
            bias=self.address(self._tensors.get(f"{name}.bias")),
            constant=eps,
        )
        return target

    def linears(self, source: int, *names: str, residual: int = NONE) -> list[Op]:
        """Projections of one input, which run side by side. Their results are also added to `residual`."""
        matrices = {name: Matrix.of(self._tensors[f"{name}.weight"], self._arena) for name in names}
        return self.products(source, matrices, residual)

    def products(self, source: int, matrices: Mapping[str, Matrix], residual: int = NONE) -> list[Op]:
        before: dict[str, Op] = {}
        linear = []
        for name, matrix in matrices.items():
            op = self._matmul(name, matrix, source)._replace(residual=residual)
            if adapters := adapters_of(self._tensors, name, self._adapters):
                table = torch.zeros(self._adapters, 3, dtype=torch.int64)
                for number, (down, up) in adapters.items():
                    table[number] = torch.tensor([len(down), self.address(down), self.address(up.T)])
                    self._adapter_copies[f"{name}.{DOWN}.{number}"] = self.kept[-2]
                    self._adapter_copies[f"{name}.{UP}.{number}"] = self.kept[-1].T
                rank = int(table[:, 0].max())
                op = op._replace(adapters=self._keep(table), second=self.columns.of(f"{name}.low_rank", rank))
                before[name] = op._replace(code=kernels.LOW_RANK, target=op.second, outputs=rank, panel_bytes=0)
            if matrix.kind in (INT8, INT4):
                op = op._replace(source=self.columns.of("rounded", op.inputs // GROUP * GROUP_WORDS))
                before["rounded"] = Op(kernels.ROUND, source=source, target=op.source, inputs=op.inputs)
            linear.append(op)
        for together in (before.values(), linear):
            self.ops += [op._replace(waits=not number) for number, op in enumerate(together)]
        return linear

    def _matmul(self, name: str, matrix: Matrix, source: int) -> Op:
        return Op(
            kernels.LINEAR,
            source=source,
            target=self.columns.of(name, matrix.outputs),
            inputs=matrix.inputs,
            outputs=matrix.outputs,
            kind=matrix.kind,
            panel_bytes=matrix.panels[0].nbytes,
            weights=self._keep(matrix.panels),
            scales=self.address(matrix.scales),
            bias=self.address(self._tensors.get(f"{name}.bias")),
        )

    def attention(self, q: int, k: int, v: int, heads: int, kv_heads: int, size: int) -> int:
        target = self.columns.of("attended", heads * size)
        self.add(kernels.STORE, source=k, second=v, inputs=size, kv_heads=kv_heads)
        self.add(
            kernels.ATTEND, source=q, target=target, inputs=size, heads=heads, kv_heads=kv_heads, constant=size**-0.5
        )
        return target

    def finish(self) -> Part:
        return Part(self.ops, self.kept, self._adapter_copies)

    def _keep(self, tensor: Tensor) -> int:
        self.kept.append(tensor)
        return tensor.data_ptr()


class Program:
    """The n-th part uses the n-th layer of a KV cache."""

    def __init__(self, parts: Sequence[Part], columns: Columns, threads: Threads) -> None:
        self._parts = parts
        self._columns = columns
        self._threads = threads
        ops = [op._replace(layer=layer) for layer, part in enumerate(parts) for op in part.ops]
        self._ops = np.array(ops, kernels.OP)
        self._bytes = sum(tensor.nbytes for part in parts for tensor in part.kept)

    def run(self, x: Floats, rows: list[Row], blocks: Sequence[int] = (0,), scratch_size: int = 0) -> Floats:
        """All activations, for the hidden states `x` (rows, width), which are the first columns."""
        threads = min(torch.get_num_threads(), 1 + self._bytes * len(rows) // _BYTES_FOR_A_THREAD)
        stride = self._columns.stride
        size = len(rows) * stride
        memory, address = aligned_floats(size + threads * scratch_size)
        activations = memory[:size].reshape(-1, stride)
        activations[:, : x.shape[1]] = x
        table = array.array("q", itertools.chain(*rows, blocks))
        table_address = table.buffer_info()[0]
        self._threads.run(
            Pass(
                ops=self._ops.ctypes.data,
                op_count=len(self._ops),
                rows=table_address,
                row_count=len(rows),
                blocks=table_address + len(rows) * kernels.ROW.itemsize,
                block_count=len(blocks) - 1,
                activations=address,
                stride=stride,
                scratch=address + activations.nbytes,
                scratch_size=scratch_size,
                threads=threads,
            )
        )
        return activations
