"""Multi-layer perceptrons, for tables, images and short windows of text."""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.config.model import ModelConfig
from trainkit.models.shapes import Shapes, output_size


def mlp(config: ModelConfig, input_shape: Sequence[int], outputs: int) -> nn.Sequential:
    widths = [math.prod(input_shape), *config.hidden]
    layers: list[nn.Module] = [nn.Flatten()]
    for fan_in, fan_out in itertools.pairwise(widths):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU(), nn.Dropout(config.dropout)]
    model = nn.Sequential(*layers, nn.Linear(widths[-1], outputs))
    for layer in model:
        if config.he_init and isinstance(layer, nn.Linear):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            nn.init.zeros_(layer.bias)
    return model


class WindowMLP(nn.Module):
    """A language model that sees the last few tokens, as concatenated one-hot vectors."""

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.context = config.context
        self.vocab_size = vocab_size
        self.mlp = mlp(config, (config.context, vocab_size), vocab_size)

    def forward(self, tokens: Tensor) -> Tensor:
        """Logits (B, 1, vocabulary), for the token after (B, T). Positions before the text's start are all zeros."""
        window = F.pad(tokens, (self.context - tokens.shape[1], 0), value=-1)
        return self.mlp((window[..., None] == torch.arange(self.vocab_size, device=tokens.device)).float())[:, None]


def build_mlp(config: ModelConfig, shapes: Shapes) -> nn.Module:
    if "vocab_size" in shapes:
        return WindowMLP(config, shapes["vocab_size"])
    return mlp(config, shapes["input_shape"], output_size(shapes))


def mlp_widths(config: ModelConfig, shapes: Shapes) -> list[int]:
    """The width of every layer, from the input to the output."""
    if "vocab_size" in shapes:
        return [config.context * shapes["vocab_size"], *config.hidden, shapes["vocab_size"]]
    return [math.prod(shapes["input_shape"]), *config.hidden, output_size(shapes)]
