"""A transformer's size, computed before it is built, so that one that cannot fit is refused at once."""

from typing import NamedTuple

from trainkit.config.model import ModelConfig
from trainkit.models.shapes import Shapes


class ModelSize(NamedTuple):
    parameters: int
    activations: int  # roughly how many values one example saves for the backward pass
    logits: int = 0  # how many of those are the logits, their softmax and their gradient


def gpt2_size(config: ModelConfig, shapes: Shapes) -> ModelSize:
    width = config.width
    hidden = config.mlp_width
    norm = width * (2 if config.bias else 1)
    block = 4 * width**2 + 2 * width * hidden + 2 * norm + (5 * width + hidden if config.bias else 0)
    return _size(config, shapes, config.longest * width + config.layers * block + norm, 2 * hidden)


def decoder_size(config: ModelConfig, shapes: Shapes) -> ModelSize:
    width = config.width
    hidden = config.mlp_width
    queries = config.heads * config.head_width
    keys = config.kv_heads * config.head_width
    attention = 2 * width * (queries + keys) + (2 * config.head_width if config.qk_norm else 0)
    biases = queries + 2 * keys if config.has_bias("qkv") else 0
    biases += width if config.has_bias("attention") else 0
    biases += 2 * hidden + width if config.has_bias("mlp") else 0
    block = attention + 3 * width * hidden + 2 * width + biases
    return _size(config, shapes, config.layers * block + width, 4 * hidden)


def _size(config: ModelConfig, shapes: Shapes, trunk_parameters: int, mlp_activations: int) -> ModelSize:
    embeddings = shapes["vocab_size"] * config.width * (1 if config.tie_embeddings else 2)
    blocks = config.layers * (10 * config.width + mlp_activations)
    logits = 3 * shapes["vocab_size"]
    return ModelSize(embeddings + trunk_parameters, config.context * (blocks + logits), config.context * logits)
