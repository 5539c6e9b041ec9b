"""The charts in a model's report."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray

from trainkit.studies.charts import as_text, tidy

MAX_POINTS = 600


def by_threshold(rows: Sequence[Mapping[str, Any]]) -> Figure:
    figure, axes = _figure("Threshold", "")
    thresholds = [row["threshold"] for row in rows]
    for name, label in (("recall", "found (recall)"), ("precision", "flags that are right (precision)")):
        axes.plot(thresholds, [row[name] for row in rows], "o-", markersize=3, label=label)
    axes.set(xlim=(0, 1), ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper center", ncols=2, frameon=False, fontsize=9)
    return figure


def calibration(curve: Mapping[str, Any]) -> Figure:
    figure, axes = _figure("The probability that the model gave", "How often it came true")
    predicted, observed, examples = (np.array(curve[name]) for name in ("predicted", "observed", "examples"))
    top = min(1.02, 1.25 * max(predicted.max(), observed.max(), 0.01))
    axes.plot([0, top], [0, top], "--", color="grey", linewidth=1, label="perfect")
    noise = 2 * np.sqrt(predicted * (1 - predicted) / examples)
    axes.errorbar(predicted, observed, noise, fmt="o", markersize=4, linewidth=1, label="the model, ± chance")
    axes.set(xlim=(0, top), ylim=(0, top))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0 if top > 0.1 else 1))
    figure.legend(loc="outside upper center", ncols=2, frameon=False, fontsize=9)
    return figure


def against_truth(predicted: NDArray[np.float64], true: NDArray[np.float64], name: str) -> list[Figure]:
    """The predictions, and their errors."""
    rows = slice(None, None, 1 + len(true) // MAX_POINTS)
    ends = np.array([true.min(), true.max()])
    figures = []
    for label, values, perfect in (
        ("Predicted", predicted, ends),
        ("Predicted minus true", predicted - true, 0 * ends),
    ):
        figure, axes = _figure(as_text(f"True {name}", 44), label)
        axes.plot(true[rows], values[rows], "o", markersize=3, alpha=0.45, markeredgewidth=0)
        axes.plot(ends, perfect, "--", color="grey", linewidth=1)
        axes.locator_params("x", nbins=5)
        figures.append(figure)
    return figures


def _figure(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.4, 3.3), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    tidy(axes)
    return figure, axes
