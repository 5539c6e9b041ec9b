"""GPT-2: learnt positions, LayerNorm and a GELU MLP.

Parameters have Hugging Face's names and shapes. B is the batch, T the time, W the width and D the head size.
"""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.config.model import ModelConfig
from trainkit.models.lm.attention import AttentionContext, attend
from trainkit.models.lm.linear import Linear, Projection
from trainkit.models.lm.quantize import dequantize
from trainkit.models.lm.transformer import Transformer


def _projection(inputs: int, outputs: int, config: ModelConfig, is_residual_output: bool = False) -> Projection:
    # Scaled so that the residual stream's variance does not grow with depth.
    std = 0.02 / math.sqrt(2 * config.layers) if is_residual_output else 0.02
    return Projection(inputs, outputs, config.bias, std)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.heads = config.heads
        self.dropout = config.dropout
        self.c_attn = _projection(config.width, 3 * config.width, config)
        self.c_proj = _projection(config.width, config.width, config, is_residual_output=True)

    def forward(self, x: Tensor, context: AttentionContext | None) -> Tensor:
        q, k, v = self.c_attn(x).unflatten(2, (3, self.heads, -1)).unbind(2)  # each (B, T, heads, D)
        dropout = self.dropout if self.training else 0.0
        return self.c_proj(attend(self.layer, q, k, v, context, dropout).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.c_fc = _projection(config.width, config.mlp_width, config)
        self.c_proj = _projection(config.mlp_width, config.width, config, is_residual_output=True)
        self.approximation = "tanh" if config.gelu == "tanh" else "none"

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.gelu(self.c_fc(x), approximate=self.approximation))


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(config.width, config.epsilon, bias=config.bias)
        self.attn = Attention(config, layer)
        self.ln_2 = nn.LayerNorm(config.width, config.epsilon, bias=config.bias)
        self.mlp = MLP(config)
        self.dropout = config.dropout

    def forward(self, x: Tensor, context: AttentionContext | None) -> Tensor:
        x = x + F.dropout(self.attn(self.ln_1(x), context), self.dropout, self.training)
        return x + F.dropout(self.mlp(self.ln_2(x)), self.dropout, self.training)


class Trunk(nn.Module):
    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.wte = nn.Embedding(vocab_size, config.width)
        self.wpe = nn.Embedding(config.longest, config.width)
        self.h = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.ln_f = nn.LayerNorm(config.width, config.epsilon, bias=config.bias)


class GPT2(Transformer):
    BLOCKS = "transformer.h"
    EMBEDDING = "transformer.wte"
    FINAL_NORM = "transformer.ln_f"

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.attention_sizes = config.heads, config.heads, config.width // config.heads
        self.transformer = Trunk(config, vocab_size)
        self.dropout = config.dropout
        self.lm_head = Linear(config.width, vocab_size, bias=False)
        if config.tie_embeddings:
            self.lm_head.weight = self.transformer.wte.weight
        for table in (self.transformer.wte, self.transformer.wpe, self.lm_head):
            nn.init.normal_(table.weight, std=0.02)

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        dtype = self.transformer.ln_f.weight.dtype
        x = dequantize(self.transformer.wte(tokens), dtype) + self.transformer.wpe(positions).to(dtype)
        return F.dropout(x, self.dropout, self.training)
