"""The Llama and Qwen3 layout: RMSNorm, rotary embeddings, a gated MLP, grouped-query attention, and optional QK-norm.

Parameters have Hugging Face's names and shapes. B is the batch, T the time, W the width and D the head size.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.config.model import ModelConfig
from trainkit.models.lm import kernels
from trainkit.models.lm.attention import AttentionContext, attend
from trainkit.models.lm.linear import Linear, fused_projections
from trainkit.models.lm.quantize import dequantize
from trainkit.models.lm.rotary import Rotary, rotate
from trainkit.models.lm.transformer import Transformer


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight, self.eps)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.dropout = config.dropout
        self.head_size = config.head_width
        queries = config.heads * self.head_size
        keys = config.kv_heads * self.head_size
        self.q_proj = Linear(config.width, queries, config.has_bias("qkv"))
        self.k_proj = Linear(config.width, keys, config.has_bias("qkv"))
        self.v_proj = Linear(config.width, keys, config.has_bias("qkv"))
        self.o_proj = Linear(queries, config.width, config.has_bias("attention"))
        self.q_norm = RMSNorm(self.head_size, config.epsilon) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(self.head_size, config.epsilon) if config.qk_norm else nn.Identity()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, context: AttentionContext | None) -> Tensor:
        projected = fused_projections(x, self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (part.view(*x.shape[:2], -1, self.head_size) for part in projected)  # each (B, T, heads, D)
        q = rotate(self.q_norm(q), cos, sin)
        k = rotate(self.k_norm(k), cos, sin)
        dropout = self.dropout if self.training else 0.0
        return self.o_proj(attend(self.layer, q, k, v, context, dropout).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_proj = Linear(config.width, config.mlp_width, config.has_bias("mlp"))
        self.up_proj = Linear(config.width, config.mlp_width, config.has_bias("mlp"))
        self.down_proj = Linear(config.mlp_width, config.width, config.has_bias("mlp"))

    def forward(self, x: Tensor) -> Tensor:
        gate, up = fused_projections(x, self.gate_proj, self.up_proj)
        return self.down_proj(F.silu(gate) * up if self.gate_proj.weight.requires_grad else kernels.swiglu(gate, up))


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.width, config.epsilon)
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = RMSNorm(config.width, config.epsilon)
        self.mlp = MLP(config)
        self.dropout = config.dropout

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, context: AttentionContext | None) -> Tensor:
        x = x + self._dropout(self.self_attn(self.input_layernorm(x), cos, sin, context))
        return x + self._dropout(self.mlp(self.post_attention_layernorm(x)))

    def _dropout(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.dropout) if self.training else x


class Trunk(nn.Module):
    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(vocab_size, config.width)
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.norm = RMSNorm(config.width, config.epsilon)
        self.rotary = Rotary(config)


class Decoder(Transformer):
    BLOCKS = "model.layers"
    EMBEDDING = "model.embed_tokens"
    FINAL_NORM = "model.norm"

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.attention_sizes = config.heads, config.kv_heads, config.head_width
        self.model = Trunk(config, vocab_size)
        self.lm_head = Linear(config.width, vocab_size, bias=False)
        if config.tie_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=_initial_std(name, parameter.shape[1], config))
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        weight = getattr(self.model.norm, "weight", None)  # a user's norm may have none
        return dequantize(self.model.embed_tokens(tokens), torch.float32 if weight is None else weight.dtype)

    def position_inputs(self, positions: Tensor) -> tuple[Tensor, ...]:
        return self.model.rotary(positions)


def _initial_std(name: str, inputs: int, config: ModelConfig) -> float:
    is_residual_output = "o_proj" in name or "down_proj" in name
    if not config.zero_init:  # GPT-2's rule: the residual stream's variance should not grow with depth
        return 0.02 / math.sqrt(2 * config.layers) if is_residual_output else 0.02
    if is_residual_output or "lm_head" in name:
        return 0.0
    return 0.5 if "embed_tokens" in name else 1 / math.sqrt(inputs)
