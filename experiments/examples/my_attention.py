"""A small transformer whose attention is changed: each head learns how fast its scores decay with distance.

trainkit run experiments/examples/my_attention.yaml
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class FadingAttention(nn.Module):
    """A score falls in proportion to the distance between the tokens. With `fade` off it is plain attention."""

    def __init__(self, width: int, heads: int, fade: bool) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.log_rate = nn.Parameter(torch.linspace(0, -3, heads)[:, None, None]) if fade else None

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)  # (batch, heads, time, size)
        positions = torch.arange(x.shape[1], device=x.device)
        distance = (positions[:, None] - positions).to(q.dtype)
        bias = torch.zeros_like(distance) if self.log_rate is None else -self.log_rate.exp() * distance
        attended = F.scaled_dot_product_attention(q, k, v, bias.masked_fill(distance < 0, -torch.inf).to(q.dtype))
        return self.out(attended.transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self, vocab_size: int, context: int, width: int, heads: int, fade: bool) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(context, width)
        self.attention = nn.Sequential(nn.LayerNorm(width), FadingAttention(width, heads, fade))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab_size))

    def forward(self, tokens: Tensor) -> Tensor:
        """Tokens (batch, time) in, logits (batch, time, vocabulary) out."""
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        x = x + self.attention(x)
        return self.head(x + self.mlp(x))


def build(vocab_size: int, context: int, width: int = 48, heads: int = 4, fade: bool = True) -> nn.Module:
    """trainkit passes `vocab_size` and `context`. The others come from `model.args`."""
    return Model(vocab_size, context, width, heads, fade)
