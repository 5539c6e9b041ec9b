"""GPT-2: learnt positions, LayerNorm and a GELU MLP.

Parameters have Hugging Face's names and shapes. B is the batch, T the time, W the width and D the head size.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.config.model import ModelConfig
from trainkit.models import kernels
from trainkit.models.kv_cache import KVCache
from trainkit.models.transformer import Transformer


class Projection(nn.Module):
    """A linear layer whose weight is (inputs, outputs), as GPT-2's checkpoints store it."""

    def __init__(self, inputs: int, outputs: int, config: ModelConfig, is_residual_output: bool = False) -> None:
        super().__init__()
        # Scaled so that the residual stream's variance does not grow with depth.
        std = 0.02 / math.sqrt(2 * config.layers) if is_residual_output else 0.02
        self.weight = nn.Parameter(nn.init.normal_(torch.empty(inputs, outputs), std=std))
        self.bias = nn.Parameter(torch.zeros(outputs)) if config.bias else None

    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear(x, self.weight.T, self.bias)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.layer, self.heads, self.dropout = layer, config.heads, config.dropout
        self.c_attn = Projection(config.width, 3 * config.width, config)
        self.c_proj = Projection(config.width, config.width, config, is_residual_output=True)

    def forward(self, x: Tensor, cache: KVCache | None) -> Tensor:
        projected = self.c_attn(x).unflatten(2, (3, self.heads, -1))
        q, k, v = (part.transpose(1, 2) for part in projected.unbind(2))  # each (B, heads, T, D)
        if cache:
            k, v = cache.extend(self.layer, k, v)
        attended = kernels.attention(q, k, v, self.dropout if self.training else 0.0)
        return self.c_proj(attended.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.c_fc = Projection(config.width, config.mlp_width, config)
        self.c_proj = Projection(config.mlp_width, config.width, config, is_residual_output=True)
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

    def forward(self, x: Tensor, cache: KVCache | None) -> Tensor:
        x = x + F.dropout(self.attn(self.ln_1(x), cache), self.dropout, self.training)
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

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.transformer, self.dropout = Trunk(config, vocab_size), config.dropout
        self.lm_head = nn.Linear(config.width, vocab_size, bias=False)
        if config.tie_embeddings:
            self.lm_head.weight = self.transformer.wte.weight
        for table in (self.transformer.wte, self.transformer.wpe, self.lm_head):
            nn.init.normal_(table.weight, std=0.02)

    def embed(self, tokens: Tensor, start: int) -> Tensor:
        x = self.transformer.wte(tokens) + self.transformer.wpe.weight[start : start + tokens.shape[1]]
        return F.dropout(x, self.dropout, self.training)

    def logits(self, x: Tensor) -> Tensor:
        return self.lm_head(self.transformer.ln_f(x))
