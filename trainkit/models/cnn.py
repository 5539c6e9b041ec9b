"""A small convolutional network for images."""

import math

from torch import nn

from trainkit.config.model import ModelConfig
from trainkit.models.mlp import mlp
from trainkit.models.shapes import Shapes, output_size


def build_cnn(config: ModelConfig, shapes: Shapes) -> nn.Sequential:
    """Stages that each halve the image, then an MLP. With no batch statistics, splitting a batch changes nothing."""
    depth, height, width = shapes["input_shape"]
    layers: list[nn.Module] = []
    for channels in config.channels:
        layers += [nn.Conv2d(depth, channels, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
        depth = channels
        height = math.ceil(height / 2)
        width = math.ceil(width / 2)
    return nn.Sequential(*layers, *mlp(config, (depth, height, width), output_size(shapes)))
