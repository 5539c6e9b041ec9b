"""Several sources in one data set: which of them each example of a batch is from."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from trainkit.base.seeding import derive_seed
from trainkit.data.order import Indices, examples_at


@dataclass(frozen=True)
class Mixture:
    """In each split, a source's examples are numbered after those of the sources before it."""

    names: Sequence[str]
    train_sizes: Sequence[int]
    val_sizes: Sequence[int]
    weights: Sequence[float] | None  # None: the sizes

    def batch_indices(self, seed: int, step: int, batch: int) -> tuple[Indices, Indices]:
        """As `order.batch_indices`. Each source has epochs of its own.

        Nothing is drawn at random: of the examples so far, each source in turn takes its share of what is left.
        """
        weights = list(map(Fraction, self.weights or self.train_sizes))
        start, stop = step * batch, (step + 1) * batch
        parts = []
        for number, (size, offset) in enumerate(zip(self.train_sizes, _starts(self.train_sizes), strict=False)):
            share = weights[number] and weights[number] / sum(weights[number:])
            first, last = int(start * share), int(stop * share)
            start, stop = start - first, stop - last
            if last > first:
                indices, epochs = examples_at(derive_seed(seed, "source", number), first, last, size)
                parts.append((indices + offset, epochs))
        indices, epochs = map(np.concatenate, zip(*parts, strict=True))
        return indices, epochs

    def train_source(self, indices: Sequence[int]) -> tuple[Indices, Indices]:
        """Each example's source, and its index there."""
        return _located(indices, self.train_sizes)

    def val_source(self, indices: Sequence[int]) -> tuple[Indices, Indices]:
        return _located(indices, self.val_sizes)

    def val_subset(self, count: int) -> Indices:
        """About `count` evenly spaced examples. However small a source is, it has a quarter of an equal share."""
        fewest = -(-count // (4 * len(self.names)))
        parts = []
        for size, offset in zip(self.val_sizes, _starts(self.val_sizes), strict=False):
            own = min(size, max(fewest, count * size // sum(self.val_sizes)))
            parts.append(offset + np.arange(own) * size // own)
        return np.concatenate(parts)

    def describe(self) -> str:
        weights = self.weights or self.train_sizes
        return ", ".join(
            f"{name} {weight / sum(weights):.1%} (it is {size / sum(self.train_sizes):.1%} of the data)"
            for name, weight, size in zip(self.names, weights, self.train_sizes, strict=True)
        )


def _starts(sizes: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(sizes)]


def _located(indices: Sequence[int], sizes: Sequence[int]) -> tuple[Indices, Indices]:
    starts = np.array(_starts(sizes))
    sources = np.searchsorted(starts, indices, "right") - 1
    return sources, np.asarray(indices) - starts[sources]
