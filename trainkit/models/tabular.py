"""A single network for tables, as jobs use by default: an MLP beside a linear model.

Numbers get the piecewise-linear encoding of Gorishniy et al. (2022), categories an embedding each, and a text the
sum of its n-grams' embeddings. A number with few distinct values is also one-hot encoded, so that one particular value
can have an effect of its own. The inputs are laid out as `TablePreprocessor.model_shapes` says.
"""

import itertools
import math
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.config.model import ModelConfig
from trainkit.models.mlp import mlp
from trainkit.models.shapes import Shapes, initial_bias, output_size

EMBEDDING_WIDTH = 16
MAX_DEVIATIONS = 8.0  # an outlier beyond it counts as this many standard deviations
EMBEDDING_GAIN = 4.0  # a category's embedding is updated seldom, and this raises its effective learning rate
NGRAM_DROPOUT = 0.3
# Binary outputs each need a direction of their own in a text's embedding, and each has few examples of "yes".
MAX_TEXT_WIDTH = 128
BINARY_TEXT_GAIN = 32.0


class TabularModel(nn.Module):
    bin_columns: Tensor  # for each bin, the number that it belongs to
    bin_starts: Tensor  # and its index among that number's bins
    bin_scales: Tensor  # so that a number with many bins weighs no more than one with few
    discrete_bins: Tensor  # the bins whose edges are a number's distinct values
    category_offsets: Tensor  # of each column's rows in the one embedding table

    def __init__(self, config: ModelConfig, shapes: Shapes) -> None:
        super().__init__()
        layout = shapes["layout"]
        bins = layout["bins"]
        counts = layout["categories"]
        texts = layout["texts"]
        self.widths = [layout["numbers"], len(bins), len(counts), *(length for length, _ in texts)]
        is_discrete = [flag for flag, count in zip(layout["discrete"], bins, strict=True) for _ in range(count)]
        with torch.device("cpu"):  # no file holds these, so even a model on the meta device has them
            buffers = {
                "bin_columns": torch.tensor([column for column, count in enumerate(bins) for _ in range(count)]).long(),
                "bin_starts": torch.tensor([start for count in bins for start in range(count)]).float(),
                "bin_scales": torch.tensor([1 / math.sqrt(count) for count in bins for _ in range(count)]),
                "discrete_bins": torch.tensor([index for index, flag in enumerate(is_discrete) if flag]).long(),
                "category_offsets": torch.tensor([0, *itertools.accumulate(counts)][:-1]).long(),
            }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)
        # Row 0 stands for an unknown category or for padding. It stays zero, as does any row that is never trained.
        self.categories = nn.Embedding(sum(counts) + 1, EMBEDDING_WIDTH, padding_idx=0) if counts else None
        text_width = EMBEDDING_WIDTH
        self.text_gain = 1.0
        if shapes.get("are_binary"):
            text_width = min(EMBEDDING_WIDTH + 2 * output_size(shapes), MAX_TEXT_WIDTH)
            self.text_gain = BINARY_TEXT_GAIN
        self.texts = nn.ModuleList(nn.Embedding(buckets + 1, text_width, padding_idx=0) for _, buckets in texts)
        features = layout["numbers"] + sum(bins) + sum(is_discrete) + EMBEDDING_WIDTH * len(counts)
        features += text_width * len(texts)
        self.linear = nn.Linear(features, output_size(shapes))
        self.linear.bias.data += initial_bias(shapes)
        self.mlp = mlp(config, [features], output_size(shapes))
        for module in self.modules():
            if isinstance(module, nn.Embedding):
                nn.init.zeros_(module.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        values, positions, categories, *texts = inputs.split(self.widths, dim=1)
        offsets = positions[:, self.bin_columns] - self.bin_starts
        features = [
            values.clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS),
            (offsets.clamp(0, 1) - 0.5) * self.bin_scales,
            (1 - (offsets[:, self.discrete_bins] - 1).abs()).clamp(min=0),  # interpolated between values
        ]
        if self.categories is not None:
            rows = (categories.long() + self.category_offsets) * (categories > 0)
            features.append(EMBEDDING_GAIN * self.categories(rows).flatten(1))
        for embedding, ids in zip(self.texts, texts, strict=True):
            features.append(embed_ngrams(cast(Tensor, embedding.weight), ids, self.text_gain, self.training))
        x = torch.cat(features, dim=1)
        return self.linear(x) + self.mlp(x)


def embed_ngrams(table: Tensor, ids: Tensor, gain: float, is_training: bool) -> Tensor:
    """The weighted sum of each text's rows of the table. `ids` is (batch, n-grams), padded with 0."""
    weights = F.normalize((ids > 0).float(), dim=1)  # a long text weighs no more than a short one
    weights = gain * F.dropout(weights, NGRAM_DROPOUT, is_training)
    # ONNX has embedding_bag only as a loop, and an Apple GPU has it only from torch 2.10.
    if torch.compiler.is_exporting() or table.is_mps:
        return (table[ids.long()] * weights[..., None]).sum(1)
    return F.embedding_bag(ids.long(), table, mode="sum", per_sample_weights=weights, padding_idx=0)
