"""The operators of a backward pass that ONNX lacks, written with operators that it has."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp import get_decompositions

aten = torch.ops.aten
Pair = Sequence[int]

# torch's own decompositions. Without the one for nll_loss_forward, a mean's gradient is exported unscaled.
_FROM_TORCH = """
    _log_softmax_backward_data _softmax_backward_data addcmul elu_backward gelu_backward hardswish_backward
    hardtanh_backward leaky_relu_backward mse_loss mse_loss_backward native_batch_norm native_batch_norm_backward
    native_group_norm native_group_norm_backward native_layer_norm native_layer_norm_backward nll_loss_backward
    nll_loss_forward select_backward sigmoid_backward silu_backward slice_backward softplus_backward tanh_backward
    threshold_backward
""".split()  # noqa: SIM905


def decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(get_decompositions([getattr(aten, name) for name in _FROM_TORCH])) | {
        aten.convolution_backward.default: _convolution_backward,
        aten.max_pool2d_with_indices.default: _max_pool,
        aten.max_pool2d_with_indices_backward.default: _max_pool_backward,
        aten.embedding_dense_backward.default: _embedding_backward,
        aten._safe_softmax.default: lambda x, dim, dtype=None: x.softmax(dim),
    }


def _convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_shape: Any,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    is_transposed: bool,
    output_padding: Pair,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    if is_transposed or groups != 1:
        raise NotImplementedError("transposed and grouped convolutions have no backward pass in ONNX")
    kernel = weight.shape[2:]
    space = range(x.ndim - 2)
    grad_x = grad_weight = None
    if wanted[0]:
        unreached = [(x.shape[2 + n] + 2 * padding[n] - dilation[n] * (kernel[n] - 1) - 1) % stride[n] for n in space]
        grad_x = aten.convolution(grad, weight, None, stride, padding, dilation, True, unreached, 1)
    if wanted[1]:  # one matmul for each position in the kernel
        padded = F.pad(x.movedim(1, -1), [0, 0, *(padding[n] for n in reversed(space) for _ in range(2))])
        rows = grad.transpose(0, 1).flatten(1)
        parts = []
        for position in itertools.product(*map(range, kernel)):
            starts = [position[n] * dilation[n] for n in space]
            window = (slice(starts[n], starts[n] + stride[n] * (grad.shape[2 + n] - 1) + 1, stride[n]) for n in space)
            parts.append(rows @ padded[:, *window].flatten(0, -2))
        grad_weight = torch.stack(parts, -1).view(weight.shape)
    return grad_x, grad_weight, grad.sum([0, *(2 + n for n in space)]) if wanted[2] else None


def _max_pool(
    x: Tensor, kernel: Pair, stride: Pair = (), padding: Pair = (0,), dilation: Pair = (1,), ceil_mode: bool = False
) -> tuple[Tensor, Tensor]:
    """The maxima, and for each its index in the input's plane. Of equal values the first counts, as in torch."""
    kernel, stride, padding, dilation = map(_pair, (kernel, stride or kernel, padding, dilation))
    shape = [_pooled(x.shape[2 + n], kernel[n], stride[n], padding[n], dilation[n], ceil_mode) for n in (0, 1)]
    margins = [padding[1], padding[1] + stride[1], padding[0], padding[0] + stride[0]]
    padded = F.pad(x, margins, value=torch.finfo(x.dtype).min)
    all_indices = F.pad(torch.arange(x.shape[2] * x.shape[3]).view(x.shape[2:]).float(), margins)
    best = index = None
    for position in itertools.product(*map(range, kernel)):
        starts = [position[n] * dilation[n] for n in (0, 1)]
        window = [slice(starts[n], starts[n] + stride[n] * (shape[n] - 1) + 1, stride[n]) for n in (0, 1)]
        values = padded[..., window[0], window[1]]
        indices = all_indices[window[0], window[1]]
        if best is None or index is None:
            best = values
            index = indices.expand_as(values)
        else:
            index = indices.where(values > best, index)
            best = best.maximum(values)
    assert best is not None and index is not None
    return best.contiguous(), index.long()


def _pair(values: Pair) -> Pair:
    """One value stands for both axes."""
    return (*values, *values)[:2]


def _pooled(size: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> int:
    """The output's size along one axis. No window starts in the far padding."""
    last_start = size + 2 * padding - dilation * (kernel - 1) - 1
    return min(last_start + (stride - 1) * ceil_mode, max(last_start, size + padding - 1)) // stride + 1


def _max_pool_backward(grad: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    return torch.zeros_like(x).flatten(2).scatter_add(2, arguments[-1].flatten(2), grad.flatten(2)).view(x.shape)


def _embedding_backward(grad: Tensor, ids: Tensor, count: int, padding: int, scale_by_frequency: bool) -> Tensor:
    rows = grad.reshape(-1, grad.shape[-1])
    ids = ids.reshape(-1, 1)
    rows = rows * (ids != padding) if padding >= 0 else rows
    return rows.new_zeros(count, rows.shape[1]).scatter_add(0, ids.expand_as(rows), rows)
