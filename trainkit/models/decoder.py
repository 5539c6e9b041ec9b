"""The Llama and Qwen3 layout: RMSNorm, rotary positions, a gated MLP, grouped heads, and QK-norm as a switch.

Parameters have Hugging Face's names and shapes. B is the batch, T the time, W the width and D the head size.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.config.schema import ModelConfig, filled
from trainkit.models import kernels
from trainkit.models.cache import KVCache

NORM_EPS = 1e-6


class RMSNorm(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight, NORM_EPS)


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        return kernels.linear(input, self.weight)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair (i, i + D/2) of a head by its position's angle. `sin` is negated in its first half."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), sin)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.layer, self.dropout = layer, config.dropout
        self.head_size = config.width // config.heads
        self.q_proj = Linear(config.width, config.width)
        self.k_proj = Linear(config.width, filled(config.kv_heads) * self.head_size)
        self.v_proj = Linear(config.width, filled(config.kv_heads) * self.head_size)
        self.o_proj = Linear(config.width, config.width)
        self.q_norm = RMSNorm(self.head_size) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(self.head_size) if config.qk_norm else nn.Identity()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: KVCache | None) -> Tensor:
        projected = kernels.linears(x, self.q_proj.weight, self.k_proj.weight, self.v_proj.weight)
        q, k, v = (part.unflatten(2, (-1, self.head_size)) for part in projected)  # each (B, T, heads, D)
        q, k = rotate(self.q_norm(q), cos, sin), rotate(self.k_norm(k), cos, sin)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if cache:
            k, v = cache.extend(self.layer, k, v)
        mixed = kernels.attention(q, k, v, self.dropout if self.training else 0.0)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_proj = Linear(config.width, filled(config.mlp_width))
        self.up_proj = Linear(config.width, filled(config.mlp_width))
        self.down_proj = Linear(filled(config.mlp_width), config.width)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = kernels.linears(x, self.gate_proj.weight, self.up_proj.weight)
        return self.down_proj(F.silu(gate) * up)


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.width)
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = RMSNorm(config.width)
        self.mlp = MLP(config)
        self.dropout = config.dropout

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: KVCache | None) -> Tensor:
        x = x + F.dropout(self.self_attn(self.input_layernorm(x), cos, sin, cache), self.dropout, self.training)
        return x + F.dropout(self.mlp(self.post_attention_layernorm(x)), self.dropout, self.training)


class Trunk(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(vocab_size, config.width)
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.norm = RMSNorm(config.width)
        head_size = config.width // config.heads
        speeds = filled(config.rope_theta) ** (-torch.arange(0, head_size, 2) / head_size)
        angles = torch.outer(torch.arange(config.context), speeds)[:, None]  # (context, 1, D/2)
        self.register_buffer("cos", torch.cat([angles.cos(), angles.cos()], dim=-1), persistent=False)
        self.register_buffer("sin", torch.cat([-angles.sin(), angles.sin()], dim=-1), persistent=False)

    def forward(self, tokens: Tensor, cache: KVCache | None) -> Tensor:
        start = cache.length if cache else 0
        end = start + tokens.shape[1]
        cos, sin = self.cos[start:end], self.sin[start:end]
        x = self.embed_tokens(tokens)  # (B, T, W)
        for block in self.layers:
            x = block(x, cos, sin, cache)
        if cache:
            cache.length = end
        return self.norm(x)


class Decoder(nn.Module):
    takes_cache = True

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.model = Trunk(config, vocab_size)
        self.lm_head = Linear(config.width, vocab_size)
        if config.tie_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=_initial_std(name, parameter.shape[1], config))

    def forward(self, tokens: Tensor, cache: KVCache | None = None) -> Tensor:
        """Logits (B, T, vocabulary) for tokens (B, T). With a cache, only the last position's."""
        x = self.model(tokens, cache)
        return self.lm_head(x[:, -1:] if cache else x)


def _initial_std(name: str, inputs: int, config: ModelConfig) -> float:
    writes_to_stream = "o_proj" in name or "down_proj" in name
    if not config.zero_init:  # GPT-2's rule: the stream's variance should not grow with depth
        return 0.02 / math.sqrt(2 * config.layers) if writes_to_stream else 0.02
    if writes_to_stream or "lm_head" in name:
        return 0.0
    return 0.5 if "embed_tokens" in name else 1 / math.sqrt(inputs)
