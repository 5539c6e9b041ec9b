"""95% intervals for any task's metrics, by the jackknife: how much each changes when a block of examples is left out.

A group, such as a patient's rows, is never divided between blocks.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from trainkit.base import student
from trainkit.config.train import TrainConfig
from trainkit.data.order import Indices, scramble
from trainkit.runs.metrics import BASELINE, COUNTS, LOSS, MAX_EXPONENT, PERPLEXITY, UP_TO_ONE, Metric, metric_named
from trainkit.training.evaluate import Sums, add_sums, evaluate, evaluation_order
from trainkit.training.runtime import Runtime
from trainkit.training.task import Task

FEW_BLOCKS = 32  # if each takes a forward pass
MAX_BLOCKS = 2000
MAX_VALUES = 5_000_000  # blocks times examples, if the task keeps their outputs. Eight outputs count as one.

Figures = Mapping[str, Any]


@dataclass(frozen=True)
class Spread:
    groups: int
    unit: str  # what they are, in the plural
    # By metric, a number for each block. Their squares add up to its variance. Two runs' are compared in pairs.
    deviations: dict[str, list[float]]

    def intervals(self, figures: Figures, task: Task) -> dict[str, list[float]]:
        found = {
            name: self._interval(metric_named(name, task.declared_metrics), figures, deviations)
            for name, deviations in self.deviations.items()
            if figures.get(name) is not None
        }
        has_both = {LOSS.name, PERPLEXITY.name} <= found.keys() and figures[PERPLEXITY.name] > 0
        if has_both and math.isclose(figures[LOSS.name], math.log(figures[PERPLEXITY.name])):
            found[PERPLEXITY.name] = [math.exp(min(end, MAX_EXPONENT)) for end in found[LOSS.name]]
        return found

    def _interval(self, metric: Metric, figures: Figures, deviations: list[float]) -> list[float]:
        """A metric may cover only some of the examples, as one of `val_replies` does."""
        groups = min(self.groups, figures.get(f"val_{metric.denominator}") or self.groups)
        return interval(metric, figures[metric.name], deviations, groups)


def spread_of(
    task: Task,
    model: nn.Module,
    sums: Sums | None,
    config: TrainConfig,
    runtime: Runtime,
    keep: Callable[[tuple[Indices, Sums]], None] = lambda _: None,
) -> Spread:
    """`sums` are from `evaluate_all`, and are needed only if the task `keeps_outputs`.

    Otherwise it scores blocks of examples again, and gives each to `keep` with its sums.
    """
    if sums and task.keeps_outputs:
        return spread_of_outputs(task, sums, evaluation_order(task, config))
    groups, unit = _groups(task, np.arange(task.val_size))
    count = int(groups.max()) + 1
    if count < 2:
        return Spread(count, unit, {})

    def measured(examples: Indices) -> Sums:
        own = evaluate(task, model, examples, config, runtime, lambda _: None)
        keep((examples, own))
        return own

    return Spread(count, unit, _from_sample(task, groups, config.eval_examples, measured))


def spread_of_outputs(task: Task, sums: Sums, examples: Indices) -> Spread:
    """For a task that `keeps_outputs`. `examples` are in the order of the lists in `sums`."""
    groups, unit = _groups(task, examples)
    count = int(groups.max()) + 1
    if count < 2:
        return Spread(count, unit, {})
    of_part = task.figures_of_part(sums)
    outputs = max(1, np.size(sums["outputs"][0]) // 8)
    block_count = min(count, MAX_BLOCKS, max(FEW_BLOCKS, MAX_VALUES // task.val_size // outputs))
    blocks = _blocks(groups, block_count, is_shuffled=True)
    left_out = [of_part(np.flatnonzero(blocks != block)) for block in range(block_count)]
    return Spread(count, unit, _deviations(left_out, 1))


def _groups(task: Task, examples: Indices) -> tuple[Indices, str]:
    """Each example's group, numbered from 0, and what the groups are."""
    names, unit = task.val_groups()
    groups = np.unique(np.asarray(names)[examples], return_inverse=True)[1]
    return (groups, unit) if groups.any() else (np.unique(examples, return_inverse=True)[1], "examples")


def interval(metric: Metric, value: float, deviations: list[float], groups: int) -> list[float]:
    """Wilson's for a metric from 0 to 1. For one with a single bound, it is symmetric in the log of the distance."""
    t = student.critical_value(len(deviations) - 1)
    error = math.hypot(*deviations)
    low, high = metric.bounds or (None, None)
    if (low, high) == UP_TO_ONE and 0 <= value <= 1:
        size = 1 + value * (1 - value) / error**2 if error > 1e-9 and 0 < value < 1 else groups
        centre = (value + t**2 / (2 * size)) / (1 + t**2 / size)
        reach = t * math.sqrt(value * (1 - value) / size + (t / (2 * size)) ** 2) / (1 + t**2 / size)
        return [max(0.0, min(value, centre - reach)), min(1.0, max(value, centre + reach))]
    for bound, side in ((low, 1), (high, -1)):
        if bound is not None and (distance := side * (value - bound)) > 0:
            factor = math.exp(min(t * error / distance, 20))
            return sorted(bound + side * distance * by for by in (1 / factor, factor))
    return [value - t * error, value + t * error]


def _blocks(groups: Indices, count: int, is_shuffled: bool) -> Indices:
    """Each example's block."""
    numbers = np.arange(groups.max() + 1)
    ranks = np.argsort(scramble(numbers.astype(np.uint64), 0)) if is_shuffled else numbers
    return np.asarray(ranks[groups] * count // len(numbers))


def _from_sample(
    task: Task, groups: Indices, most_examples: int, measured: Callable[[Indices], Sums]
) -> dict[str, list[float]]:
    """From the first examples of each block. Neighbouring windows of a text are alike, so they share a block."""
    count = min(int(groups.max()) + 1, FEW_BLOCKS)
    blocks = _blocks(groups, count, is_shuffled=not task.tokens_per_example)
    in_order = np.argsort(groups, kind="stable")
    each = task.val_size if task.val_size <= most_examples else max(1, most_examples // count)
    samples = [in_order[blocks[in_order] == block][:each] for block in range(count)]
    parts = list(map(measured, samples))
    left_out = [task.figures(functools.reduce(add_sums, parts[:block] + parts[block + 1 :])) for block in range(count)]
    return _deviations(left_out, len(np.unique(groups[np.concatenate(samples)])) / (groups.max() + 1))


def _deviations(left_out: list[Any], sampled_share: float) -> dict[str, list[float]]:
    """A metric that is undefined without some block, as an AUC with one positive example is, gets none."""
    scale = math.sqrt(sampled_share * (len(left_out) - 1) / len(left_out))
    found = {}
    for name in left_out[0]:
        values = np.array([figures.get(name) for figures in left_out], np.float64)
        if name not in COUNTS and not name.startswith(BASELINE) and np.isfinite(values).all():
            found[name] = [float(f"{value:.5g}") for value in scale * (values - values.mean())]
    return found
