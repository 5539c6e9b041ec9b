"""The default model for tables: a few small networks that are computed as one, and whose outputs are averaged.

Each member has its own weights, so each can hold out a fold of the rows. A row's last input names that member, from 1.
It alone scores the row, and it does not train on it. With 0, all members count.

A member embeds each number as a piecewise-linear function of its quantile (Gorishniy et al., 2022), and has a learnt
scale for each input (Holzmüller et al., 2024). The inputs are laid out as `TablePreprocessor.model_shapes` says.
"""

import itertools
import math
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.config.model import ModelConfig
from trainkit.models.shapes import Shapes, initial_bias, output_size
from trainkit.models.tabular import embed_ngrams

# A gain multiplies a parameter, and so its learning rate.
NUMBER_GAIN = 4.0
CATEGORY_GAIN = 8.0  # over the root of the number of categories
SCALE_GAIN = 3.0
HIDDEN_GAIN = 3.0
TEXT_GAINS = (0.5, 2.0)  # for 2 outputs and for 32. A high one lets few outputs be memorised from rare n-grams.
TWEEDIE_POWER = 1.5
MAX_DEVIATIONS = 100  # above the mean, which a long-tailed prediction approaches
SOFT_LIMIT = 4.0  # standard deviations, which an outlier approaches


class StackedLinear(nn.Module):
    """A linear layer for each member: from (members, batch, inputs) to (members, batch, outputs)."""

    def __init__(self, members: int, inputs: int, outputs: int, is_hidden: bool) -> None:
        super().__init__()
        self.is_hidden = is_hidden
        self.weight = nn.Parameter(torch.zeros(members, inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))
        if is_hidden:
            nn.init.normal_(self.weight, std=0.7 / math.sqrt(inputs) / HIDDEN_GAIN)
            nn.init.normal_(self.bias, std=0.3)

    def forward(self, x: Tensor, input_scales: Tensor | None = None) -> Tensor:
        weight = self.weight if input_scales is None else self.weight * input_scales
        return torch.baddbmm(self.bias, x, weight, alpha=HIDDEN_GAIN if self.is_hidden else 1)


class NumberEmbedding(nn.Module):
    """From positions among the bins' edges (batch, numbers) to (batch, numbers, width).

    The embedding at an edge is the sum of a learnt step for each bin below it, so that neighbours learn from each
    other. Where the edges are a number's distinct values, each also has a term of its own.
    """

    bins: Tensor
    is_discrete: Tensor

    def __init__(self, bins: list[int], is_discrete: list[bool], width: int) -> None:
        super().__init__()
        self.edges = max(bins) + 1
        with torch.device("cpu"):  # no file holds these, so even a model on the meta device has them
            self.register_buffer("bins", torch.tensor(bins).float()[:, None, None], persistent=False)
            self.register_buffer("is_discrete", torch.tensor(is_discrete).float()[:, None, None], persistent=False)
        self.steps = nn.Parameter(torch.zeros(len(bins), self.edges, width))
        self.values = nn.Parameter(torch.zeros(len(bins), self.edges, width))
        self.slopes = nn.Parameter(nn.init.normal_(torch.empty(len(bins), 1, width), std=0.5))
        self.bias = nn.Parameter(nn.init.normal_(torch.empty(len(bins), 1, width), std=0.3))

    def forward(self, positions: Tensor) -> Tensor:
        edges = torch.arange(self.edges, device=positions.device)[:, None]
        steps = self.steps * ((edges > 0) & (edges <= self.bins)) * (NUMBER_GAIN * self.bins.clamp_min(16).rsqrt())
        levels = _running_sums(steps)
        table = levels - levels[:, -1:] / 2 + self.slopes * (2 * edges / self.bins - 1) + self.bias
        table = (table + self.values * self.is_discrete).flatten(0, 1)
        below = positions.floor().clamp(0, self.edges - 2)
        rows = below.long() + self.edges * torch.arange(positions.shape[1], device=positions.device)
        lower, upper = (table.index_select(0, (rows + step).flatten()) for step in (0, 1))
        return (lower + (upper - lower) * (positions - below).reshape(-1, 1)).view(
            -1, positions.shape[1], table.shape[1]
        )


def _running_sums(steps: Tensor) -> Tensor:
    """Along the second axis. torch documents `cumsum` as having no deterministic CUDA kernel."""
    if steps.is_cpu:
        return steps.cumsum(1)
    with torch.autocast(steps.device.type, enabled=False):
        return steps.new_ones(steps.shape[1], steps.shape[1]).tril() @ steps


class Ensemble(nn.Module):
    category_offsets: Tensor  # of each column's rows in the one embedding table
    category_gains: Tensor

    def __init__(self, config: ModelConfig, shapes: Shapes) -> None:
        super().__init__()
        layout = shapes["layout"]
        bins = layout["bins"]
        counts = layout["categories"]
        members = self.members = config.members
        outputs = output_size(shapes)
        self.dropout = config.dropout
        self.relative_spread: float = shapes.get("relative_spread", 0)
        self.widths = [layout["numbers"], len(bins), len(counts), *(length for length, _ in layout["texts"]), 1]
        number_width = 4 if len(bins) <= 12 else 2 if len(bins) <= 100 else 1
        category_width = 8 if len(counts) <= 12 else 4
        text_width = min(8 + outputs, 64) if outputs > 2 else 8
        lowest, highest = TEXT_GAINS
        self.text_gain = min(highest, lowest * math.sqrt(max(1, outputs / 2)))
        self.numbers = NumberEmbedding(bins, layout["discrete"], members * number_width) if bins else None
        with torch.device("cpu"):
            offsets = torch.tensor([0, *itertools.accumulate(counts)][:-1]).long()
            gains = (CATEGORY_GAIN * torch.tensor(counts).float().rsqrt()).clamp(1, 5)[:, None]
        self.register_buffer("category_offsets", offsets, persistent=False)
        self.register_buffer("category_gains", gains, persistent=False)
        # Row 0 stands for an unknown category or for padding. It stays zero, as does any row that is never trained.
        self.categories = _embedding(sum(counts), members * category_width) if counts else None
        self.texts = nn.ModuleList(_embedding(buckets, members * text_width) for _, buckets in layout["texts"])
        features = layout["numbers"] + number_width * len(bins) + category_width * len(counts)
        features += text_width * len(self.texts)
        self.scales = nn.Parameter(torch.zeros(members, features, 1))
        sizes = [features, *config.hidden]
        self.hidden = nn.ModuleList(StackedLinear(members, *pair, is_hidden=True) for pair in itertools.pairwise(sizes))
        self.output = StackedLinear(members, sizes[-1], outputs, is_hidden=False)
        self.linear = StackedLinear(members, features, outputs, is_hidden=False)
        self.output.bias.data += initial_bias(shapes)

    def forward(self, inputs: Tensor, each_member: bool = False) -> Tensor:
        """(batch, outputs); or with `each_member`, (members, batch, outputs)."""
        x = features = self._features(inputs)
        for number, layer in enumerate(self.hidden):
            x = F.silu(layer(x, None if number else 1 + SCALE_GAIN * self.scales))
            if self.training and self.dropout:  # the members share a mask, since drawing one is slow
                x = x * (torch.rand(x.shape[1:], device=x.device) >= self.dropout).to(x.dtype).div_(1 - self.dropout)
        outputs: Tensor = self.output(x) + self.linear(features)
        if self.relative_spread:
            outputs = self._as_factors(outputs.float())
        if each_member:
            return outputs
        weights = (holds_out(inputs, self.members) | (inputs[:, -1] == 0)).to(outputs.dtype)[..., None]
        return (outputs * weights).sum(0) / weights.sum(0)

    def _as_factors(self, outputs: Tensor) -> Tensor:
        """For a long-tailed number, whose causes multiply: from the log of its ratio to the mean, to its usual scale.

        In training the squared error gets the gradient of the Tweedie deviance, so a few large values do not rule.
        """
        spread = self.relative_spread
        highest = math.log1p(MAX_DEVIATIONS * spread)
        ratios = (highest - F.softplus(highest - outputs * min(spread, 1))).exp()
        standardised = (ratios - 1) / spread
        if not self.training:
            return standardised
        weights = ratios.detach().clamp_min(0.02) ** -TWEEDIE_POWER
        return standardised.detach() + (standardised - standardised.detach()) * weights

    def _features(self, inputs: Tensor) -> Tensor:
        values, positions, categories, *texts, _ = inputs.split(self.widths, dim=1)
        embedded = []  # each (batch, columns, members * width)
        if self.numbers is not None:
            embedded.append(self.numbers(positions))
        if self.categories is not None:
            rows = (categories.long() + self.category_offsets) * (categories > 0)
            embedded.append(self.categories(rows) * self.category_gains)
        for embedding, ids in zip(self.texts, texts, strict=True):
            bag = embed_ngrams(cast(Tensor, embedding.weight), ids, self.text_gain, self.training)
            embedded.append(bag[:, None])
        limited = values * (1 + (values / SOFT_LIMIT).square()).rsqrt()
        parts = [part.unflatten(2, (self.members, -1)).permute(2, 0, 1, 3).flatten(2) for part in embedded]
        return torch.cat([limited.expand(self.members, -1, -1), *parts], dim=2)


def holds_out(inputs: Tensor, members: int) -> Tensor:
    """(members, batch): whether a row is in a member's fold."""
    return inputs[:, -1] == torch.arange(1, members + 1, device=inputs.device)[:, None]


def _embedding(rows: int, width: int) -> nn.Embedding:
    return nn.Embedding(rows + 1, width, padding_idx=0, _weight=torch.zeros(rows + 1, width))
