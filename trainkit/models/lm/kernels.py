"""The operations that the models are made of, each in the form that is fastest on the hardware at hand.

The choice follows from the hardware and the shapes, never from a timing: a resumed run must compute as it did before.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainkit.base.devices import cpu_features
from trainkit.models.lm.quantize import dequantize

# torch runs float32 matmuls in MKL, which uses AVX-512 only on Intel CPUs. Convolutions run in oneDNN, which uses it
# on AMD's too.
CONVOLUTION_IS_FASTER = "AMD" in str(cpu_features().get("cpu_name")) and bool(cpu_features().get("avx512_f"))
CONVOLUTION_FROM = 1 << 26  # multiplications; below it, setting up the convolution costs more than it saves


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`."""
    if CONVOLUTION_IS_FASTER and x.numel() * len(weight) >= CONVOLUTION_FROM and _is_plain_cpu_float32(x):
        image = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)  # channels last, so nothing is copied
        return F.conv2d(image, weight[:, :, None, None], bias).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)
    return F.linear(x, weight, bias)


def linears(x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    """Several projections of one input. With many rows, one wide matmul saves more than joining the weights costs."""
    if x.numel() < x.shape[-1] ** 2:
        return tuple(linear(x, weight) for weight in weights)
    return tuple(linear(x, torch.cat(weights)).split([len(weight) for weight in weights], dim=-1))


def matmul(x: Tensor, matrix: Tensor) -> Tensor:
    return linear(x, matrix.T)


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which autocast would multiply `x`."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else x.dtype


def frozen_linear(x: Tensor, weights: Sequence[Tensor], added: Tensor | None) -> Tensor:
    """`x @ cat(weights).T + added`. The weights may be in 16 bits or quantised, and `added` may be overwritten."""
    return _FrozenLinear.apply(x.to(matmul_dtype(x)), added, *weights)  # type: ignore[no-untyped-call]


class _FrozenLinear(torch.autograd.Function):
    """The weights are cast in each pass. Autograd would keep the cast copy until the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, added: Tensor | None, *weights: Tensor) -> Tensor:
        # Not with save_for_backward, so that a checkpointed block can stop before its last matmul when it runs again.
        ctx.weights = weights
        y = linear(x, _joined(weights, x.dtype))
        return y if added is None else y.add_(added)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = matmul(grad, _joined(ctx.weights, grad.dtype)) if ctx.needs_input_grad[0] else None
        return grad_x, grad if ctx.needs_input_grad[1] else None, *(None for _ in ctx.weights)


def _joined(weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    if len(weights) == 1:
        return dequantize(weights[0], dtype)
    if not weights[0].is_floating_point():
        return torch.cat([dequantize(weight, dtype) for weight in weights])
    joined = weights[0].new_empty(sum(map(len, weights)), weights[0].shape[1], dtype=dtype)
    for part, weight in zip(joined.split(list(map(len, weights))), weights, strict=True):
        part.copy_(weight)
    return joined


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`. To save memory, `silu(gate)` is computed again in the backward pass."""
    return _SwiGLU.apply(gate, up)  # type: ignore[no-untyped-call]


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad, gate).mul_(up), F.silu(gate).mul_(grad)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Computed in the weight's dtype, whatever the dtype of `x`."""
    if x.dtype != weight.dtype:
        x = x.to(weight.dtype)
    if x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling():
        return _RMSNorm.apply(x.contiguous(), weight, eps)  # type: ignore[no-untyped-call]
    return F.rms_norm(x, weight.shape, weight, eps)


class _RMSNorm(torch.autograd.Function):
    """On the CPU torch has a fused kernel for LayerNorm's backward pass, and none for RMSNorm's. This reuses it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        grad = grad.contiguous()
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, (True, True, False)
        )
        # With a mean of zero, the two norms differ only in the term that LayerNorm subtracts for its centring.
        return grad_x.add_((grad @ weight).unsqueeze_(-1).mul_(scale), alpha=1 / len(weight)), grad_weight, None


def attention(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    """Causal attention over (batch, heads, time, head size), by a flash kernel. The queries are the last positions."""
    queries = q.shape[2]
    keys = k.shape[2]
    mask = None
    if 1 < queries < keys:
        mask = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
    if dropout and q.is_mps and not q.requires_grad:  # its kernel for frozen layers has no dropout
        q = q.detach().requires_grad_()
    grouped = q.shape[1] != k.shape[1]
    if grouped and q.is_cuda and (mask is not None or not _has_flash_attention(q)):
        # Only the flash kernel takes grouped heads. Its fallback would hold all the attention weights in memory.
        repeats = q.shape[1] // k.shape[1]
        k = k.repeat_interleave(repeats, dim=1)
        v = v.repeat_interleave(repeats, dim=1)
        grouped = False
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=queries == keys, enable_gqa=grouped)


def _has_flash_attention(q: Tensor) -> bool:
    is_built = torch.backends.cuda.is_flash_attention_available()  # it is not on Windows
    return matmul_dtype(q) != torch.float32 and is_built and torch.cuda.get_device_capability(q.device) >= (8, 0)


def _is_plain_cpu_float32(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
