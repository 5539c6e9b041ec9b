"""Classifiers: inputs (batch, ...) in, logits (batch, classes) out."""

import itertools
import math
from collections.abc import Sequence

from torch import nn

from trainkit.config.schema import ModelConfig, filled


def mlp(config: ModelConfig, input_shape: Sequence[int], classes: int) -> nn.Sequential:
    widths = [math.prod(input_shape), *filled(config.hidden)]
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(config.dropout)]
    return nn.Sequential(*layers, nn.Linear(widths[-1], classes))


def cnn(config: ModelConfig, input_shape: Sequence[int], classes: int) -> nn.Sequential:
    """Stages that each halve the picture, then an MLP. With no batch statistics, splitting a batch changes nothing."""
    depth, height, width = input_shape
    layers: list[nn.Module] = []
    for channels in filled(config.channels):
        layers += [nn.Conv2d(depth, channels, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
        depth, height, width = channels, math.ceil(height / 2), math.ceil(width / 2)
    return nn.Sequential(*layers, *mlp(config, (depth, height, width), classes))
