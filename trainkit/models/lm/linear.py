"""The linear layers of the language models, with and without LoRA adapters. A frozen weight may have fewer bits."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.config.model import Lora
from trainkit.models.lm import kernels

FUSE_FROM = 32  # rows; with fewer, joining frozen weights costs more than it saves


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _apply(input, self.weight, self.bias)


class Projection(nn.Module):
    """A linear layer whose weight is (inputs, outputs), as GPT-2's checkpoints store it."""

    is_transposed = True

    def __init__(self, inputs: int, outputs: int, has_bias: bool, std: float) -> None:
        super().__init__()
        self.in_features = inputs
        self.out_features = outputs
        self.weight = nn.Parameter(nn.init.normal_(torch.empty(inputs, outputs), std=std))
        self.bias = nn.Parameter(torch.zeros(outputs)) if has_bias else None

    def forward(self, x: Tensor) -> Tensor:
        return _apply(x, self.weight.T, self.bias)


class LoRALinear(nn.Module):
    """A linear layer plus a low-rank update, which starts at zero. Its tensors keep their names."""

    def __init__(self, layer: nn.Linear | Projection, lora: Lora) -> None:
        super().__init__()
        self.weight = layer.weight
        self.bias = layer.bias
        self.is_transposed = isinstance(layer, Projection)
        self.lora_A = nn.Linear(layer.in_features, lora.rank, bias=False, device=layer.weight.device)
        self.lora_B = nn.Linear(lora.rank, layer.out_features, bias=False, device=layer.weight.device)
        nn.init.zeros_(self.lora_B.weight)
        self.scale = lora.scale
        self.dropout = lora.dropout

    @property
    def matrix(self) -> Tensor:
        """The weight as (outputs, inputs)."""
        return self.weight.T if self.is_transposed else self.weight

    def forward(self, x: Tensor) -> Tensor:
        if not self.scale:  # the adapter is switched off
            return _apply(x, self.matrix, self.bias)
        change = self.lora_B(self.lora_A(F.dropout(x, self.dropout, self.training)) * self.scale)
        if self.weight.requires_grad:
            return kernels.linear(x, self.matrix, self.bias) + change
        y = kernels.frozen_linear(x, [self.matrix], change)
        return y if self.bias is None else y.add_(self.bias)


def fused_projections(x: Tensor, *layers: Any) -> Sequence[Tensor]:
    """Several projections of one input, in one matmul if the layers are alike."""
    if not all(isinstance(layer, nn.Linear | LoRALinear) for layer in layers):
        return [layer(x) for layer in layers]
    weights = [layer.weight for layer in layers]
    has_bias = any(layer.bias is not None for layer in layers)
    adapted = [layer for layer in layers if isinstance(layer, LoRALinear) and layer.scale]
    if all(weight.requires_grad for weight in weights) and not (adapted or has_bias):
        return kernels.linears(x, *weights)
    is_alike = not adapted or (len(adapted) == len(layers) and not (adapted[0].training and adapted[0].dropout))
    if any(weight.requires_grad for weight in weights) or not is_alike or x.numel() < FUSE_FROM * x.shape[-1]:
        return [layer(x) for layer in layers]
    change = None
    if adapted:
        down = torch.cat([layer.lora_A.weight for layer in adapted])
        up = torch.block_diag(*(layer.lora_B.weight for layer in adapted))
        change = F.linear(F.linear(x, down) * adapted[0].scale, up)
    y = kernels.frozen_linear(x, weights, change)
    if has_bias:
        y.add_(torch.cat([layer.bias for layer in layers]))
    return y.split(list(map(len, weights)), -1)


def _apply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.dtype == kernels.matmul_dtype(x) or weight.requires_grad:
        return kernels.linear(x, weight, bias)
    y = kernels.frozen_linear(x, [weight], None)
    return y if bias is None else y.add_(bias)
