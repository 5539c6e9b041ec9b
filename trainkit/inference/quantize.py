"""Weight-only quantisation for inference.

A quantised matrix is one tensor, in which each row ends with its own scales, so rows can be joined, sent and looked up.
As torch.int8, a row has 8-bit values and one scale. As torch.uint8, it has 4-bit values, with a scale and an offset for
each group of them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

KINDS = ("int8", "int4")
GROUP = 32  # weights. A matrix whose rows do not divide into groups is not quantised.
_INT4_GROUP_BYTES = GROUP // 2 + 4  # the values, and a scale and an offset in bfloat16
_ROWS_AT_ONCE = 1024
_ROW_MULTIPLE = 16  # which the int4 kernel needs


def quantize(weight: Tensor, kind: str) -> Tensor:
    if weight.shape[1] % GROUP:
        return weight
    pack = _int8 if kind == "int8" else _int4
    return torch.cat([pack(rows.float()) for rows in weight.split(_ROWS_AT_ONCE)])


def quantized_bytes(rows: int, columns: int, kind: str) -> int | None:
    if columns % GROUP:
        return None
    return rows * (columns + 2 if kind == "int8" else columns // GROUP * _INT4_GROUP_BYTES)


def dequantize(packed: Tensor, dtype: torch.dtype) -> Tensor:
    values, scales = _unpacked(packed)
    if packed.dtype == torch.int8:
        return values.to(dtype) * scales.to(dtype)
    scale, offset = scales.to(dtype).unflatten(-1, (-1, 1, 2)).unbind(-1)
    return ((values.to(dtype) - 8).unflatten(-1, (-1, GROUP)) * scale + offset).flatten(-2)


def _int8(rows: Tensor) -> Tensor:
    scale = (rows.abs().amax(1, keepdim=True) / 127).clamp_min(1e-30).bfloat16()
    return torch.cat([(rows / scale).round_().clamp_(-127, 127).to(torch.int8), scale.view(torch.int8)], 1)


def _int4(rows: Tensor) -> Tensor:
    """A weight is (value - 8) * scale + offset. They start from the group's range, and are refitted by regression."""
    groups = rows.unflatten(1, (-1, GROUP))
    low = groups.amin(2, keepdim=True)
    high = groups.amax(2, keepdim=True)
    mean = groups.mean(2, keepdim=True)
    scale = (high - low).clamp_min(1e-30) / 15
    levels = ((groups - low) / scale).round_().sub_(8)
    for _ in range(2):
        middle = levels.mean(2, keepdim=True)
        centred = levels - middle
        slope = torch.linalg.vecdot(centred, groups) / torch.linalg.vecdot(centred, centred).clamp_min(1)
        scale = slope[..., None].clamp_min(1e-30).bfloat16().float()
        offset = (mean - scale * middle).bfloat16().float()
        levels = (groups - offset).div_(scale).round_().clamp_(-8, 7)
    first, second = (levels.flatten(1) + 8).to(torch.uint8).chunk(2, 1)
    return torch.cat([first | second << 4, torch.cat([scale, offset], 2).bfloat16().flatten(1).view(torch.uint8)], 1)


def _unpacked(packed: Tensor) -> tuple[Tensor, Tensor]:
    """The values, one to an element, and the scales in bfloat16."""
    is_int8 = packed.dtype == torch.int8
    value_bytes = packed.shape[-1] - 2 if is_int8 else packed.shape[-1] // _INT4_GROUP_BYTES * (GROUP // 2)
    values = packed[..., :value_bytes]
    scales = packed[..., value_bytes:].clone(memory_format=torch.contiguous_format)
    if not is_int8:
        values = torch.cat([values & 15, values >> 4], -1)
    return values, scales.view(torch.bfloat16)


class QuantizedLinear(nn.Module):
    """On a CPU it runs torch's kernels, in bfloat16. On another device the weight is expanded for each call."""

    def __init__(self, packed: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.is_batch_invariant = packed.is_cpu
        self._weight = packed
        self._bias = bias
        self._outputs = len(packed)
        self._is_int8 = packed.dtype == torch.int8
        if packed.is_cpu and self._is_int8:
            values, scales = _unpacked(packed)
            self._weight = values.contiguous()
            self._scales = scales.contiguous()[:, 0]
        elif packed.is_cpu:
            values, scales = _unpacked(F.pad(packed, (0, 0, 0, -len(packed) % _ROW_MULTIPLE)))
            self._weight = torch._convert_weight_to_int4pack_for_cpu(values.int(), 1)
            self._scales = scales.unflatten(1, (-1, 2)).transpose(0, 1).contiguous()

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            return F.linear(x, dequantize(self._weight, x.dtype), self._bias)
        rows = x.reshape(-1, x.shape[-1]).bfloat16()
        if self._is_int8:
            y = torch._weight_int8pack_mm(rows, self._weight, self._scales)
        else:
            y = torch._weight_int4pack_mm_for_cpu(rows, self._weight, GROUP, self._scales)[:, : self._outputs]
        y = y.to(x.dtype).view(*x.shape[:-1], -1)
        return y if self._bias is None else y.add_(self._bias)

    def rows(self, indices: Tensor) -> Tensor:
        """Rows of an int8 weight, in float32."""
        if not indices.is_cpu:
            return dequantize(self._weight[indices], torch.float32)
        return self._weight[indices].float() * self._scales[indices, None]


class QuantizedEmbedding(nn.Module):
    """It looks up the rows of an int8 layer, which with tied weights is the output layer itself."""

    def __init__(self, table: QuantizedLinear) -> None:
        super().__init__()
        self.forward = table.rows
