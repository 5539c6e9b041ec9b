"""Combines a round's updates into the next weights. The arithmetic is elementwise float32 or exact, with the updates in
a fixed order, so the result is bit-identical on any machine and with any number of threads."""

import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainkit.config.federated import FederatedConfig
from trainkit.federated.old_formats import step_at_one_density
from trainkit.federated.protocol.secure_aggregation import unmasked_mean
from trainkit.federated.protocol.sparse import Densities, sparsified
from trainkit.federated.protocol.updates import applied, compressed
from trainkit.federated.protocol.weights import Arrays, Vector, norm
from trainkit.federated.rounds.outer_muon import orthogonalised

OUTLIER = 2.0  # times the median distance
CHUNK = 1 << 16  # elements per chunk, few enough to stay in the CPU cache


@dataclass(frozen=True)
class Outcome:
    weights: Vector
    outer: Arrays  # for the next round: `momentum`; with compression, the step as it is sent; for int8, `residual`


def rule_of(rules: FederatedConfig, number: int, matrices: list[list[int]], densities: Densities) -> dict[str, Any]:
    """How a round's updates are combined, as its record holds it. `matrices` are the hidden layers' spans."""
    rule = rules.model_dump(include={"aggregator", "trim", "outer_lr", "compress"})
    rule["outer_momentum"] = rules.momentum_in(number)
    if rules.outer_optimizer == "muon":
        rule["muon_matrices"] = matrices
    return rule | ({"densities": densities} if densities else {})


def weighted(stored: list[Arrays], factors: list[float], base: Vector) -> tuple[list[Vector], list[float]]:
    """The weights that a round's updates stand for, with their factors. Masked ones stand only for their mean."""
    if "masked" in stored[0]:
        return [base + unmasked_mean(stored)], [1.0]
    return [applied(update, base) for update in stored], factors


def distance(update: Vector, base: Vector, parameter_count: int) -> float:
    with np.errstate(over="ignore"):
        return norm(update[:parameter_count] - base[:parameter_count])


def shares(aggregator: str, examples: list[float], distances: list[float]) -> list[float]:
    """Each update's weight in the mean of the differences. Under any aggregator, 0 drops the update.

    With three or more updates, every aggregator but `mean` first drops those over twice the median distance away.
    """
    if aggregator == "mean":
        return [count / sum(examples) for count in examples]
    median = statistics.median(distances)
    kept = [len(distances) < 3 or length <= OUTLIER * median for length in distances]
    if aggregator != "clip":
        return [is_kept / sum(kept) for is_kept in kept]
    total = sum(count for count, is_kept in zip(examples, kept, strict=True) if is_kept)
    clipping = [median / length if length > median else 1 for length in distances]
    return [is_kept * count / total * factor for count, factor, is_kept in zip(examples, clipping, kept, strict=True)]


def combine(
    rule: dict[str, Any], base: Vector, parameter_count: int, updates: list[Vector], factors: list[float], outer: Arrays
) -> Outcome:
    """The aggregate of the differences, then a Nesterov step on the parameters. Buffers take the aggregate as it is."""
    counted = [(update, factor) for update, factor in zip(updates, factors, strict=True) if factor]
    step = np.empty_like(base)
    with np.errstate(all="ignore"):  # the caller checks that the result is finite
        for start in range(0, len(base), CHUNK):
            chunk = slice(start, start + CHUNK)
            step[chunk] = _aggregate(rule, [(update[chunk] - base[chunk], factor) for update, factor in counted])
        state: Arrays = {}
        if momentum := np.float32(rule["outer_momentum"]):
            state["momentum"] = momentum * outer.get("momentum", np.float32(0)) + step[:parameter_count]
            step[:parameter_count] += momentum * state["momentum"]
        for start, end, rows in rule.get("muon_matrices", []):
            step[start:end] = orthogonalised(step[start:end], rows)
        step[:parameter_count] *= np.float32(rule["outer_lr"])
        if rule["compress"] == "none":
            return Outcome(np.add(base, step, out=step), state)
        # The job itself moves by the quantised step, so a volunteer who adds that step has identical weights.
        difference = step[:parameter_count] + outer.get("residual", np.float32(0))
        buffers = (base + step)[parameter_count:]
        if "densities" in rule:
            sent = sparsified(difference, buffers, rule["densities"])
        elif "density" in rule:
            sent = step_at_one_density(difference, buffers, rule["density"])
        else:
            sent, state["residual"] = compressed(difference, buffers)
        return Outcome(applied(sent, base), state | sent)


def _aggregate(rule: dict[str, Any], differences: list[tuple[Vector, float]]) -> Vector:
    if rule["aggregator"] in ("median", "trimmed_mean"):
        count = len(differences)
        dropped = (count - 1) // 2 if rule["aggregator"] == "median" else int(count * rule["trim"])
        middle = np.sort([difference for difference, _ in differences], axis=0)[dropped : count - dropped]
        differences = [(row, 1 / len(middle)) for row in middle]
    total = np.zeros_like(differences[0][0])
    for difference, factor in differences:
        total += difference * np.float32(factor)
    return total
