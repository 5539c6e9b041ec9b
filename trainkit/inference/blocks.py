"""Faster blocks and linear layers that cannot be trained. Generating a token is bound by memory bandwidth."""

import functools
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.base.devices import cpu_features
from trainkit.inference.kv_cache import CachedAttention
from trainkit.inference.quantize import QuantizedLinear
from trainkit.models.lm import decoder
from trainkit.models.lm.linear import Projection

Layer = Callable[[Tensor], Tensor]

# FBGEMM multiplies float32 inputs by float16 weights, in float32.
_HAS_FP16_KERNEL = (
    "fbgemm" in torch.backends.quantized.supported_engines
    and bool(cpu_features().get("avx2"))
    and hasattr(torch.ops.quantized, "linear_dynamic_fp16")
)
# On CPUs that are not Intel's, MKL runs a matmul with one input row on a single core.
_SHARDING_IS_FASTER = "AMD" in str(cpu_features().get("cpu_name"))
_GRAIN = 32768  # elements, from which torch runs an elementwise operation on several threads


def optimize_for_inference(module: nn.Module) -> nn.Module:
    """A faster equivalent of `module` that cannot be trained. `module` must have no adapters, and may be modified."""
    if isinstance(module, decoder.Block):
        return InferenceBlock(module)
    if isinstance(module, nn.Linear | Projection):
        weight = module.weight.T if isinstance(module, Projection) else module.weight
        return fast_linear(weight.detach(), module.bias)
    for name, child in module.named_children():
        setattr(module, name, optimize_for_inference(child))
    return module


def is_batch_invariant(module: nn.Module) -> bool:
    """Whether each row's result has the same bits whatever the other rows are, given `padding_rows`."""
    return bool(getattr(module, "is_batch_invariant", False))


class InferenceBlock(nn.Module):
    """`decoder.Block` with the fewest torch calls: for one token, each call costs as much as reading 100 KB.

    It uses only operations whose vectorised loop and scalar remainder round alike, which rules out `addcmul`.
    """

    def __init__(self, block: decoder.Block) -> None:
        super().__init__()
        attention = block.self_attn
        mlp = block.mlp
        self._layer = attention.layer
        self._head_size = attention.head_size
        self._heads = attention.q_proj.out_features // self._head_size
        self._kv_heads = attention.k_proj.out_features // self._head_size
        linears = [
            _fused_linear(attention.q_proj, attention.k_proj, attention.v_proj),
            _fused_linear(attention.o_proj),
            _fused_linear(mlp.gate_proj, mlp.up_proj),
            _fused_linear(mlp.down_proj),
        ]
        self.is_batch_invariant = all(map(is_batch_invariant, linears))
        self.needs_padding = any(isinstance(linear, Fp16Linear) for linear in linears)
        # Calling `forward` itself skips the cost of `Module.__call__`.
        self._qkv, self._o, self._gate_up, self._down = (linear.forward for linear in linears)
        eps = block.input_layernorm.eps
        self._before_attention = _fast_rms_norm(block.input_layernorm.weight, eps)
        self._before_mlp = _fast_rms_norm(block.post_attention_layernorm.weight, eps)
        self._qk_norm: Layer | None = None
        if isinstance(attention.q_norm, decoder.RMSNorm) and isinstance(attention.k_norm, decoder.RMSNorm):
            q_weights = attention.q_norm.weight.expand(self._heads, -1)
            k_weights = attention.k_norm.weight.expand(self._kv_heads, -1)
            self._qk_norm = _fast_rms_norm(torch.cat([q_weights, k_weights]), eps)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: CachedAttention) -> Tensor:
        batch, time, _ = x.shape
        qkv = self._qkv(self._before_attention(x)).view(batch, time, -1, self._head_size)
        qk = qkv.narrow(2, 0, self._heads + self._kv_heads)
        if self._qk_norm:
            qk.copy_(self._qk_norm(qk))
        turned = qk.roll(self._head_size // 2, -1).mul_(sin)
        qk.mul_(cos).add_(turned)
        q, kv = qkv.split_with_sizes([self._heads, 2 * self._kv_heads], 2)
        x = self._o(cache.attend_fused(self._layer, q, kv).flatten(2)).add_(x)
        gate, up = self._gate_up(self._before_mlp(x)).chunk(2, -1)
        return self._down(_silu_(gate) * up).add_(x)


def _silu_(x: Tensor) -> Tensor:
    """In pieces that torch does not split over threads: it would cut a row anywhere, and round its end differently."""
    if not x.is_cpu or x.numel() < _GRAIN:
        return F.silu(x, inplace=True)
    for rows in x.split(max(1, (_GRAIN - 1) // x.shape[-1]), dim=1):
        F.silu(rows, inplace=True)
    return x


def _fast_rms_norm(weight: Tensor, eps: float) -> Layer:
    weight = weight.detach()
    width = weight.shape[-1]
    if not (weight.is_cpu and weight.dtype == torch.float32):
        return lambda x: F.rms_norm(x, [width], eps=eps) * weight
    scaled = weight * width**0.5
    floor = np.float32((eps * width) ** 0.5)

    def normed(x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        view = length.numpy()
        np.hypot(view, floor, out=view)  # one cheap call, where torch would take three
        return (x * scaled).div_(length)

    return normed


def _fused_linear(*layers: nn.Linear) -> nn.Module:
    """One matmul for several projections of one input."""
    biases = [layer.bias.detach() for layer in layers if layer.bias is not None]
    return fast_linear(torch.cat([layer.weight.detach() for layer in layers]), torch.cat(biases) if biases else None)


def fast_linear(weight: Tensor, bias: Tensor | None) -> nn.Module:
    bias = bias if bias is None else bias.detach()
    if not weight.is_floating_point():
        return QuantizedLinear(weight, bias)
    return Fp16Linear(weight, bias) if _fits_in_fp16(weight) else ShardedLinear(weight, bias)


@functools.cache
def padding_rows(rows: int) -> int:
    """How many rows to add so that `Fp16Linear` rounds each as it does in any other batch.

    With AVX2 its kernels for a remainder of one or two rows add in another order. So this tries it on a small matrix.
    """
    draws = torch.Generator().manual_seed(0)
    layer = Fp16Linear(torch.randn(32, 64, generator=draws).half().float(), None)
    x = torch.randn(4 * (rows // 4 + 8), 64, generator=draws)
    expected = torch.cat([layer(part) for part in x.split(4)])
    return next((more for more in range(24) if torch.equal(layer(x[: rows + more]), expected[: rows + more])), 0)


def _fits_in_fp16(weight: Tensor) -> bool:
    """Whether it was stored in 16 bits. From bfloat16, only weights under 8e-6 are rounded, and by less than 3e-8."""
    if not (_HAS_FP16_KERNEL and weight.is_cpu and weight.dtype == torch.float32):
        return False
    parts = weight.split(256)  # so that no second copy is made

    def is_exact_in(dtype: torch.dtype) -> bool:
        return all(torch.equal(part.to(dtype).float(), part) for part in parts)

    is_16_bits = is_exact_in(torch.bfloat16) or is_exact_in(torch.float16)
    return is_16_bits and all(part.abs().max() <= torch.finfo(torch.float16).max for part in parts)


class Fp16Linear(nn.Module):
    """Keeps weights that were stored in 16 bits as float16, so they are read in half the time."""

    is_batch_invariant = True
    needs_padding = True

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.contiguous(), bias)
        multiply = torch.ops.quantized.linear_dynamic_fp16.default
        self._multiply = getattr(multiply, "_op", multiply)  # skips a Python wrapper that scans the arguments

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply(x, self._packed)


class ShardedLinear(nn.Module):
    """For one input row, splits the weight into shards and runs a batched matmul, so each shard gets a core."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._weight = weight.contiguous()
        self._bias = bias
        is_faster = _SHARDING_IS_FASTER and weight.is_cpu and weight.dtype == torch.float32
        parts = torch.get_num_threads() if is_faster else 1
        even = len(weight) // parts * parts
        self._shards = self._weight[:even].unflatten(0, (parts, -1)).transpose(1, 2) if parts > 1 and even else None
        self._rest = self._weight[even:]

    def forward(self, x: Tensor) -> Tensor:
        if self._shards is None or x.numel() != x.shape[-1]:
            return F.linear(x, self._weight, self._bias)
        y = torch.bmm(x.expand(len(self._shards), 1, -1), self._shards).view(1, 1, -1)
        if len(self._rest):
            y = torch.cat([y, F.linear(x, self._rest)], dim=-1)
        return y if self._bias is None else y.add_(self._bias)
