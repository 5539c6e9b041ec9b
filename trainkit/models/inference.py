"""Speed-ups for a model that only writes, applied from outside. Writing a token is bound by reading the weights."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.base.devices import cpu_features
from trainkit.models import decoder, kernels
from trainkit.models.gpt2 import Projection
from trainkit.models.kv_cache import KVCache
from trainkit.models.rotary import rotate

Step = Callable[[Tensor], Tensor]

# FBGEMM multiplies float32 inputs by float16 weights, in float32.
_HAS_HALF_KERNEL = (
    "fbgemm" in torch.backends.quantized.supported_engines
    and bool(cpu_features().get("avx2"))
    and hasattr(torch.ops.quantized, "linear_dynamic_fp16")
)
# MKL gives a product with one row a single core on CPUs that are not Intel's.
_SPLIT_IS_FASTER = "AMD" in str(cpu_features().get("cpu_name"))


def optimize_for_inference(module: nn.Module) -> nn.Module:
    """What gives the same result sooner, and cannot train. `module` has no adapters, and may be changed in place."""
    if isinstance(module, decoder.Block):
        return InferenceBlock(module)
    if isinstance(module, nn.Linear | Projection):
        weight = module.weight.T if isinstance(module, Projection) else module.weight
        return _quick(weight.detach(), module.bias)
    for name, child in module.named_children():
        setattr(module, name, optimize_for_inference(child))
    return module


class InferenceBlock(nn.Module):
    """`decoder.Block` in as few calls as may be: for one token, each costs as much as reading a hundred kilobytes."""

    def __init__(self, block: decoder.Block) -> None:
        super().__init__()
        attention, mlp = block.self_attn, block.mlp
        self._layer, self._size = attention.layer, attention.head_size
        self._heads = [one.out_features // self._size for one in (attention.q_proj, attention.k_proj)]
        self._qkv, self._o = _fused(attention.q_proj, attention.k_proj, attention.v_proj), _fused(attention.o_proj)
        self._gate_up, self._down = _fused(mlp.gate_proj, mlp.up_proj), _fused(mlp.down_proj)
        self._before_attention, self._before_mlp = _norm(block.input_layernorm), _norm(block.post_attention_layernorm)
        self._gains, self._eps = None, block.input_layernorm.eps
        if isinstance(attention.q_norm, decoder.RMSNorm) and isinstance(attention.k_norm, decoder.RMSNorm):
            gains = zip((attention.q_norm.weight, attention.k_norm.weight), self._heads, strict=True)
            self._gains = torch.cat([gain.detach().expand(count, -1) for gain, count in gains])

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: KVCache) -> Tensor:
        (batch, time, _), (queries, keys), size = x.shape, self._heads, self._size
        qk, v = (
            self._qkv(self._before_attention(x)).view(batch, time, -1, size).split_with_sizes([queries + keys, keys], 2)
        )
        if self._gains is not None:
            qk = F.rms_norm(qk, [size], eps=self._eps) * self._gains
        q, k = rotate(qk, cos, sin).transpose(1, 2).split_with_sizes([queries, keys], 1)
        k, v = cache.extend(self._layer, k, v.transpose(1, 2))
        if time == 1:  # it sees every key, so the heads that share some can stand as the queries of one
            mixed = F.scaled_dot_product_attention(q.view(batch, keys, -1, size), k, v)
        else:
            mixed = kernels.attention(q, k, v, 0.0).transpose(1, 2)
        x = self._o(mixed.reshape(batch, time, -1)).add_(x)
        gate, up = self._gate_up(self._before_mlp(x)).chunk(2, -1)
        return self._down(F.silu(gate).mul_(up)).add_(x)


def _norm(norm: decoder.RMSNorm) -> Step:
    weight, eps, width = norm.weight.detach(), norm.eps, len(norm.weight)
    zeros, is_plain = torch.zeros_like(weight), weight.is_cpu and weight.dtype == torch.float32

    def normed(x: Tensor) -> Tensor:
        if is_plain and x.numel() == width:
            return torch.addcmul(
                zeros, x, weight, value=(torch.linalg.vector_norm(x).item() ** 2 / width + eps) ** -0.5
            )
        return kernels.rms_norm(x, weight, eps)

    return normed


def _fused(*layers: nn.Linear) -> Step:
    """One product for several projections of one input. Its `forward` alone, since calling a module takes time."""
    biases = [layer.bias.detach() for layer in layers if layer.bias is not None]
    return _quick(torch.cat([layer.weight.detach() for layer in layers]), torch.cat(biases) if biases else None).forward


def _quick(weight: Tensor, bias: Tensor | None) -> nn.Module:
    bias = bias if bias is None else bias.detach()
    return Fp16Linear(weight, bias) if _fits_in_half(weight) else ShardedLinear(weight, bias)


def _fits_in_half(weight: Tensor) -> bool:
    """Whether it was stored in 16 bits. From bfloat16, only weights under 8e-6 are rounded, and by less than 3e-8."""
    if not (_HAS_HALF_KERNEL and weight.is_cpu and weight.dtype == torch.float32):
        return False
    parts = weight.split(256)  # so that no second copy is made
    return any(
        all(torch.equal(part.to(kind).float(), part) for part in parts) for kind in (torch.bfloat16, torch.half)
    ) and all(part.abs().max() <= 65504 for part in parts)


class Fp16Linear(nn.Module):
    """Weights that were stored in 16 bits are kept so, and read in half the time."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.contiguous(), bias)
        multiply = torch.ops.quantized.linear_dynamic_fp16.default
        self._multiply = getattr(multiply, "_op", multiply)  # the wrapper searches its arguments, in Python, each time

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply(x, self._packed)


class ShardedLinear(nn.Module):
    """One row is multiplied by parts of the matrix as a batch, which gives each part a core."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._weight, self._bias = weight.contiguous(), bias
        parts = torch.get_num_threads() if _SPLIT_IS_FASTER and weight.is_cpu and weight.dtype == torch.float32 else 1
        even = len(weight) // parts * parts
        self._parts = self._weight[:even].unflatten(0, (parts, -1)).transpose(1, 2) if parts > 1 and even else None
        self._rest = self._weight[even:]

    def forward(self, x: Tensor) -> Tensor:
        if self._parts is None or x.numel() != x.shape[-1]:
            return F.linear(x, self._weight, self._bias)
        y = torch.bmm(x.expand(len(self._parts), 1, -1), self._parts).view(1, 1, -1)
        y = torch.cat([y, F.linear(x, self._rest)], dim=-1) if len(self._rest) else y
        return y if self._bias is None else y.add_(self._bias)
