"""Weight-only quantisation, for inference and for a frozen base under LoRA adapters.

A quantised matrix is one tensor, in which each row ends with its own scales, so rows can be joined, sent and looked up.
As torch.int8, a row has 8-bit values and one scale. As torch.uint8, it has 4-bit values, with a scale and an offset for
each group of them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

KINDS = ("int8", "int4")
GROUP = 32  # weights. A matrix whose rows do not divide into groups is not quantised.
_INT4_GROUP_BYTES = GROUP // 2 + 4  # the values, and a scale and an offset in bfloat16
_ROWS_AT_ONCE = 1024
_TABLES = ("embed_tokens.weight", "wte.weight", "lm_head.weight")  # they have a row for each token


def kind_for(name: str, kind: str | None) -> str | None:
    """For one tensor. 8 bits for the value projection add 2% to SmolLM2's size in int4, and cut its error by 30%."""
    is_sensitive = name.endswith((*_TABLES, "v_proj.weight"))
    return None if kind is None or name.endswith("wpe.weight") else "int8" if is_sensitive else kind


def quantize(weight: Tensor, kind: str) -> Tensor:
    if weight.shape[1] % GROUP:
        return weight
    pack = _int8 if kind == "int8" else _int4
    return torch.cat([pack(rows.float()) for rows in weight.split(_ROWS_AT_ONCE)])


def quantized(name: str, tensor: Tensor, kind: str | None, is_transposed: bool) -> Tensor:
    """One of a model's tensors. `is_transposed` says that the blocks' matrices are (inputs, outputs), and stay so."""
    if tensor.ndim != 2 or not (own := kind_for(name, kind)):
        return tensor
    return quantize(tensor.T, own).T if is_transposed and not name.endswith(_TABLES) else quantize(tensor, own)


def restored(name: str, tensor: Tensor, is_transposed: bool) -> Tensor:
    """In float32, what `quantized` returned."""
    if tensor.is_floating_point():
        return tensor
    if is_transposed and not name.endswith(_TABLES):
        return dequantize(tensor.T, torch.float32).T.contiguous()
    return dequantize(tensor, torch.float32)


def quantized_bytes(shape: Sequence[int], kind: str | None) -> int | None:
    """None for a tensor that is not quantised."""
    if kind is None or len(shape) != 2 or shape[1] % GROUP:
        return None
    rows, columns = shape
    return rows * (columns + 2 if kind == "int8" else columns // GROUP * _INT4_GROUP_BYTES)


def dequantize(packed: Tensor, dtype: torch.dtype) -> Tensor:
    """A matrix that is not quantised is only cast."""
    if packed.is_floating_point():
        return packed.to(dtype)
    values, scales = unpacked(packed)
    if packed.dtype == torch.int8:
        return values.to(dtype).mul_(scales)
    scale, offset = scales.to(dtype).unflatten(-1, (-1, 1, 2)).unbind(-1)
    return values.to(dtype).sub_(8).unflatten(-1, (-1, GROUP)).mul_(scale).add_(offset).flatten(-2)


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


def unpacked(packed: Tensor) -> tuple[Tensor, Tensor]:
    """The values, one to an element, and the scales in bfloat16."""
    is_int8 = packed.dtype == torch.int8
    value_bytes = packed.shape[-1] - 2 if is_int8 else packed.shape[-1] // _INT4_GROUP_BYTES * (GROUP // 2)
    values = packed[..., :value_bytes]
    scales = packed[..., value_bytes:].clone(memory_format=torch.contiguous_format)
    if not is_int8:
        values = torch.cat([values & 15, values >> 4], -1)
    return values, scales.view(torch.bfloat16)
