"""A comparison's charts, drawn with matplotlib."""

import io
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trainkit.studies.compare import Comparison
from trainkit.studies.group import mean_curve, shown
from trainkit.studies.ranges import LOG_SPAN

MAX_GROUPS = 10  # groups whose curves are drawn
MAX_POINTS = 400  # of one curve


def curves(comparison: Comparison, metrics: list[str]) -> Figure:
    """For each metric, the groups' means, in a band from their lowest seed to their highest."""
    groups = comparison.groups[:MAX_GROUPS]
    figure = Figure(figsize=(4.6 * len(metrics), 3.4 + 0.2 * len(groups)), dpi=150, layout="constrained")
    panels = figure.subplots(1, len(metrics), squeeze=False)[0]
    for axes, metric in zip(panels, metrics, strict=True):
        for rank, group in enumerate(groups, start=1):
            curve = np.array(mean_curve(group.curves(metric))).reshape(-1, 4)
            if len(curve) > MAX_POINTS:
                curve = np.array([part.mean(axis=0) for part in np.array_split(curve, MAX_POINTS)])
            label = as_text(f"{rank}. {group.label}", 62)
            [line] = axes.plot(
                curve[:, 0],
                curve[:, 1],
                label=label,
                linewidth=1.4,
                marker="o" if len(curve) < 30 else "",
                markersize=3,
            )
            axes.fill_between(curve[:, 0], curve[:, 2], curve[:, 3], color=line.get_color(), alpha=0.15, linewidth=0)
        axes.set(xlabel="step", ylabel="training loss" if metric == "loss" else metric)
        low, high = axes.dataLim.intervaly
        if "loss" in metric and 0 < 30 * low < high:
            axes.set_yscale("log")
        tidy(axes)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower left", frameon=False, fontsize=9)
    return figure


def key_against_metric(comparison: Comparison, key: str) -> Figure:
    """A point for each group, with a bar from its lowest value to its highest. A paused one is hollow."""
    groups = [group for group in comparison.groups if group.values or group.paused_at]
    settings: list[Any] = [group.settings[key] for group in groups]
    figure = Figure(figsize=(4.4, 3.0), layout="constrained")
    axes = figure.subplots()
    if not all(type(value) in (int, float) for value in settings):
        names = sorted({shown(value) for value in settings})
        settings = [names.index(shown(value)) for value in settings]
        axes.set_xticks(range(len(names)), [as_text(name, 24) for name in names], rotation=30 if len(names) > 3 else 0)
        axes.margins(x=0.2)
    elif 0 < LOG_SPAN / 5 * min(settings) <= max(settings):
        axes.set_xscale("log")
    for group, setting in zip(groups, settings, strict=True):
        if group.paused_at:
            axes.plot(setting, group.paused_at[1], "o", color="grey", fillstyle="none", label="stopped early")
        else:
            colour, label = ("C1", "best") if group is comparison.best else ("C0", "finished")
            axes.vlines(setting, min(group.values), max(group.values), color=colour, linewidth=1)
            axes.plot(setting, np.mean(group.values), "o", color=colour, label=label)
    by_label = {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(by_label.values(), by_label, loc="outside upper center", ncols=3, frameon=False, fontsize=9)
    axes.set(xlabel=as_text(key, 60), ylabel=as_text(comparison.metric, 40))
    tidy(axes)
    return figure


def rendered(figure: Figure, kind: str) -> bytes:
    figure.savefig(image := io.BytesIO(), format=kind)
    return image.getvalue()


def tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)


def as_text(text: str, longest: int) -> str:
    """matplotlib reads what is between two dollar signs as a formula."""
    return (text if len(text) <= longest else f"{text[: longest - 1]}…").replace("$", r"\$")
