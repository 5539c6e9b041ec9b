"""A weight matrix as the compiled matmul reads it: in panels of 32 outputs, each laid out as [input][32]."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from llvmlite import binding
from numba import config
from numpy.typing import NDArray
from torch import Tensor

from trainkit.models.lm.quantize import GROUP, unpacked

PANEL = 32
CACHE_LINE = 64
_BLOCK_BYTES = 64 << 20  # of which only what is used becomes resident
FLOAT32, BFLOAT16, FLOAT16, INT8, INT4 = range(5)

# Those of the CPU that numba compiles for.
FEATURES = (binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(
    ","
)
HAS_FLOAT16 = "+f16c" in FEATURES or not binding.get_process_triple().startswith("x86")

_KINDS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16} | ({torch.float16: FLOAT16} if HAS_FLOAT16 else {})


Floats = NDArray[np.float32]


def aligned_floats(count: int) -> tuple[Floats, int]:
    """Memory that starts at a cache line, and its address."""
    memory = np.empty(count + CACHE_LINE // 4, np.float32)
    address = memory.ctypes.data
    skipped = -address % CACHE_LINE
    return memory[skipped // 4 :][:count], address + skipped


class Arena:
    """Weights lie side by side in large blocks, for which numpy asks Linux for huge pages, which read faster."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def copy(self, tensor: Tensor) -> Tensor:
        size = tensor.nbytes + -tensor.nbytes % CACHE_LINE
        if size > len(self._free):
            self._free = torch.from_numpy(aligned_floats(max(size, _BLOCK_BYTES) // 4)[0]).view(torch.uint8)
        place = self._free[: tensor.nbytes]
        self._free = self._free[size:]
        return place.view(tensor.dtype).view(tensor.shape).copy_(tensor)


@dataclass(frozen=True)
class Matrix:
    """Quantised, each output has two neighbouring inputs side by side.

    In an int4 panel, each group of inputs has 32 scales, 32 offsets, and then words that hold eight inputs each: the
    even ones in the lower half, and the odd ones in the upper.
    """

    kind: int
    outputs: int
    inputs: int
    panels: Tensor
    scales: Tensor | None = None  # of int8, one for each output

    @staticmethod
    def of(weight: Tensor, arena: Arena) -> "Matrix":
        """`weight` is (outputs, inputs), in floats or as `quantize` returns it."""
        if weight.is_floating_point():
            weight = weight.to(_smallest_exact_dtype(weight))
            return Matrix(_KINDS[weight.dtype], len(weight), weight.shape[1], arena.copy(_in_panels(weight)))
        values, scales = unpacked(weight)
        if weight.dtype == torch.int8:
            pairs = _in_panels(values.contiguous().view(torch.int16))
            return Matrix(INT8, len(values), values.shape[1], arena.copy(pairs), scales.float().flatten())
        nibbles = values.unflatten(1, (-1, 2, 2, 2)).permute(
            3, 0, 1, 4, 2
        )  # the half of a byte, ..., of a word, its byte
        words = (nibbles[0] | nibbles[1] << 4).flatten(1).view(torch.int32)
        parts = [_in_panels(scales).unflatten(1, (-1, 2)), _in_panels(words).unflatten(1, (-1, GROUP // 8))]
        panels = torch.cat([part.flatten(2).contiguous().view(torch.uint8) for part in parts], 2)
        return Matrix(INT4, len(values), values.shape[1], arena.copy(panels))

    def rows(self, indices: list[int]) -> Floats:
        """In float32, so that one copy of the weights serves the embedding and the output layer. Not for int4."""
        panels, scales = self._arrays
        rows = np.array([panels[index // PANEL, :, index % PANEL] for index in indices])
        if self.kind == BFLOAT16:
            return (rows.astype(np.int32) << 16).view(np.float32)
        return rows.view(np.int8) * scales[indices, None] if self.kind == INT8 else rows.astype(np.float32)

    @cached_property
    def _arrays(self) -> tuple[NDArray[Any], Any]:
        """A pass empties the CPU's caches, and a call of torch then takes four times as long as one of numpy."""
        panels = self.panels.view(torch.int16) if self.kind == BFLOAT16 else self.panels
        return panels.numpy(), None if self.scales is None else self.scales.numpy()


def padded(count: int) -> int:
    return count + -count % PANEL


def _in_panels(weight: Tensor) -> Tensor:
    whole = F.pad(weight, (0, 0, 0, -len(weight) % PANEL)) if len(weight) % PANEL else weight
    return whole.unflatten(0, (-1, PANEL)).transpose(1, 2)


def _smallest_exact_dtype(weight: Tensor) -> torch.dtype:
    """A pretrained model that was loaded in float32 still fits in 16 bits, and is then read in half the time."""
    for dtype in reversed(_KINDS):
        if weight.dtype == dtype or all(torch.equal(part.to(dtype).to(part), part) for part in weight.split(256)):
            return dtype
    return torch.float32
