"""Inference-only optimisations, applied to a built model. Generating a token is bound by memory bandwidth."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.base.devices import cpu_features
from trainkit.models import decoder, kernels
from trainkit.models.kv_cache import KVCache
from trainkit.models.linear import Projection
from trainkit.models.rotary import rotate

Layer = Callable[[Tensor], Tensor]

# FBGEMM multiplies float32 inputs by float16 weights, in float32.
_HAS_FP16_KERNEL = (
    "fbgemm" in torch.backends.quantized.supported_engines
    and bool(cpu_features().get("avx2"))
    and hasattr(torch.ops.quantized, "linear_dynamic_fp16")
)
# On CPUs that are not Intel's, MKL runs a matmul with one input row on a single core.
_SHARDING_IS_FASTER = "AMD" in str(cpu_features().get("cpu_name"))


def optimize_for_inference(module: nn.Module) -> nn.Module:
    """A faster equivalent of `module` that cannot be trained. `module` must have no adapters, and may be modified."""
    if isinstance(module, decoder.Block):
        return InferenceBlock(module)
    if isinstance(module, nn.Linear | Projection):
        weight = module.weight.T if isinstance(module, Projection) else module.weight
        return _fast_linear(weight.detach(), module.bias)
    for name, child in module.named_children():
        setattr(module, name, optimize_for_inference(child))
    return module


class InferenceBlock(nn.Module):
    """`decoder.Block` with the fewest torch calls: for one token, each call costs as much as reading 100 KB."""

    def __init__(self, block: decoder.Block) -> None:
        super().__init__()
        attention, mlp = block.self_attn, block.mlp
        self._layer, self._size = attention.layer, attention.head_size
        self._heads = [one.out_features // self._size for one in (attention.q_proj, attention.k_proj)]
        self._qkv, self._o = (
            _fused_linear(attention.q_proj, attention.k_proj, attention.v_proj),
            _fused_linear(attention.o_proj),
        )
        self._gate_up, self._down = _fused_linear(mlp.gate_proj, mlp.up_proj), _fused_linear(mlp.down_proj)
        self._before_attention, self._before_mlp = (
            _fast_rms_norm(block.input_layernorm),
            _fast_rms_norm(block.post_attention_layernorm),
        )
        self._qk_norm_weights, self._eps = None, block.input_layernorm.eps
        if isinstance(attention.q_norm, decoder.RMSNorm) and isinstance(attention.k_norm, decoder.RMSNorm):
            norm_weights = zip((attention.q_norm.weight, attention.k_norm.weight), self._heads, strict=True)
            self._qk_norm_weights = torch.cat([weight.detach().expand(count, -1) for weight, count in norm_weights])

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: KVCache) -> Tensor:
        (batch, time, _), (queries, keys), size = x.shape, self._heads, self._size
        qk, v = (
            self._qkv(self._before_attention(x)).view(batch, time, -1, size).split_with_sizes([queries + keys, keys], 2)
        )
        if self._qk_norm_weights is not None:
            qk = F.rms_norm(qk, [size], eps=self._eps) * self._qk_norm_weights
        q, k = rotate(qk, cos, sin).transpose(1, 2).split_with_sizes([queries, keys], 1)
        k, v = cache.extend(self._layer, k, v.transpose(1, 2))
        if time == 1:  # no mask is needed, so query heads that share a KV head can be passed as its positions
            attended = F.scaled_dot_product_attention(q.view(batch, keys, -1, size), k, v)
        else:
            attended = kernels.attention(q, k, v, 0.0).transpose(1, 2)
        x = self._o(attended.reshape(batch, time, -1)).add_(x)
        gate, up = self._gate_up(self._before_mlp(x)).chunk(2, -1)
        return self._down(F.silu(gate).mul_(up)).add_(x)


def _fast_rms_norm(norm: decoder.RMSNorm) -> Layer:
    weight, eps, width = norm.weight.detach(), norm.eps, len(norm.weight)
    zeros, is_cpu_float32 = torch.zeros_like(weight), weight.is_cpu and weight.dtype == torch.float32

    def normed(x: Tensor) -> Tensor:
        if is_cpu_float32 and x.numel() == width:
            return torch.addcmul(
                zeros, x, weight, value=(torch.linalg.vector_norm(x).item() ** 2 / width + eps) ** -0.5
            )
        return kernels.rms_norm(x, weight, eps)

    return normed


def _fused_linear(*layers: nn.Linear) -> Layer:
    """One matmul for several projections of one input. Returns the bare `forward`, to skip `Module.__call__`."""
    biases = [layer.bias.detach() for layer in layers if layer.bias is not None]
    return _fast_linear(
        torch.cat([layer.weight.detach() for layer in layers]), torch.cat(biases) if biases else None
    ).forward


def _fast_linear(weight: Tensor, bias: Tensor | None) -> nn.Module:
    bias = bias if bias is None else bias.detach()
    return Fp16Linear(weight, bias) if _fits_in_fp16(weight) else ShardedLinear(weight, bias)


def _fits_in_fp16(weight: Tensor) -> bool:
    """Whether it was stored in 16 bits. From bfloat16, only weights under 8e-6 are rounded, and by less than 3e-8."""
    if not (_HAS_FP16_KERNEL and weight.is_cpu and weight.dtype == torch.float32):
        return False
    parts = weight.split(256)  # so that no second copy is made
    return any(
        all(torch.equal(part.to(kind).float(), part) for part in parts) for kind in (torch.bfloat16, torch.half)
    ) and all(part.abs().max() <= 65504 for part in parts)


class Fp16Linear(nn.Module):
    """Keeps weights that were stored in 16 bits as float16, so they are read in half the time."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.contiguous(), bias)
        multiply = torch.ops.quantized.linear_dynamic_fp16.default
        self._multiply = getattr(
            multiply, "_op", multiply
        )  # skips a Python wrapper that scans the arguments on each call

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply(x, self._packed)


class ShardedLinear(nn.Module):
    """For one input row, splits the weight into shards and runs a batched matmul, so each shard gets a core."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._weight, self._bias = weight.contiguous(), bias
        parts = (
            torch.get_num_threads() if _SHARDING_IS_FASTER and weight.is_cpu and weight.dtype == torch.float32 else 1
        )
        even = len(weight) // parts * parts
        self._shards = self._weight[:even].unflatten(0, (parts, -1)).transpose(1, 2) if parts > 1 and even else None
        self._rest = self._weight[even:]

    def forward(self, x: Tensor) -> Tensor:
        if self._shards is None or x.numel() != x.shape[-1]:
            return F.linear(x, self._weight, self._bias)
        y = torch.bmm(x.expand(len(self._shards), 1, -1), self._shards).view(1, 1, -1)
        y = torch.cat([y, F.linear(x, self._rest)], dim=-1) if len(self._rest) else y
        return y if self._bias is None else y.add_(self._bias)
