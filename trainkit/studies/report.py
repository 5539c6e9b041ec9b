"""A comparison as rows, as an image, or as one self-contained page."""

import html
import io
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from trainkit.base import files
from trainkit.base.errors import InputError
from trainkit.studies.compare import Comparison, Group, mean_curve, shown

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUFFIXES = (".png", ".svg", ".pdf", ".html")
MAX_GROUPS = 10  # groups drawn
MAX_POINTS = 400  # of one curve

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
:root {{ color-scheme: light dark; }}
body {{ font: 15px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem; }}
h1 {{ font-size: 1.25rem; }}
.rows {{ overflow-x: auto; }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap; }}
th, td {{ text-align: left; padding: .3rem 1.2rem .3rem 0; border-bottom: 1px solid #8884; }}
.warning {{ border-left: 3px solid #d90; padding-left: .7rem; }}
.charts {{ display: grid; grid-template-columns: repeat(auto-fit, minmax(min(24rem, 100%), 1fr));
  gap: 1rem; margin-top: 1.5rem; }}
svg {{ width: 100%; height: auto; border-radius: 6px; }}
</style>
<h1>{title}</h1>
{warnings}
<div class="rows"><table>
{rows}
</table></div>
<div class="charts">{charts}</div>
</html>
"""


def rows(comparison: Comparison) -> list[list[str]]:
    """A heading, and a row for each group."""
    keys = comparison.keys or ["name"]
    table = [["#", *keys, comparison.metric, "std", "seeds", "verdict"]]
    for rank, group in enumerate(comparison.groups, start=1):
        settings = [shown(group.settings[key]) for key in comparison.keys] or [group.label]
        numbers = ["-" if value is None else f"{value:.4f}" for value in (group.mean, group.spread)]
        left_out = ", ".join(f"{count} {state}" for state, count in Counter(group.left_out).items())
        verdict = _verdict_text(group, comparison.groups[0]) + (f" ({left_out})" if left_out else "")
        table.append([str(rank), *settings, *numbers, str(len(group.values)), verdict])
    return table


def _verdict_text(group: Group, best: Group) -> str:
    if group.p_value is None:
        return group.verdict
    p_value = "p < 0.001" if group.p_value < 0.001 else f"p = {group.p_value:.2g}"
    if group.verdict == "worse":
        return f"worse ({p_value})"
    return f"not significant with {min(len(group.values), len(best.values))} seeds ({p_value})"


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"--plot {path} should end in one of: {', '.join(SUFFIXES)}.")


def write_plot(comparison: Comparison, path: Path) -> None:
    metrics = list(dict.fromkeys([comparison.metric, "loss"]))
    if path.suffix.lower() != ".html":
        return files.copy(_rendered(_figure(comparison, metrics), path.suffix[1:].lower()), path)
    heading, *body = rows(comparison)
    lines = [("th", heading), *(("td", row) for row in body)]
    charts = [_rendered(_figure(comparison, [metric]), "svg").decode() for metric in metrics]
    page = _PAGE.format(
        title=html.escape(f"{sum(len(group.runs) for group in comparison.groups):,} runs by {comparison.metric}"),
        warnings="\n".join(f'<p class="warning">{html.escape(warning)}</p>' for warning in comparison.warnings),
        rows="\n".join(
            f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in row)}</tr>" for tag, row in lines
        ),
        charts="".join(chart[chart.index("<svg") :] for chart in charts),
    )
    return files.copy(page.encode(), path)


def _figure(comparison: Comparison, metrics: list[str]) -> "Figure":
    """For each metric, the groups' means, in a band from their lowest seed to their highest."""
    import numpy as np
    from matplotlib.figure import Figure

    groups = comparison.groups[:MAX_GROUPS]
    figure = Figure(figsize=(5.2 * len(metrics), 3.8 + 0.2 * len(groups)), dpi=150, layout="constrained")
    panels = figure.subplots(1, len(metrics), squeeze=False)[0]
    for axes, metric in zip(panels, metrics, strict=True):
        for rank, group in enumerate(groups, start=1):
            curve = np.array(mean_curve(group.curves(metric))).reshape(-1, 4)
            if len(curve) > MAX_POINTS:
                curve = np.array([part.mean(axis=0) for part in np.array_split(curve, MAX_POINTS)])
            label = f"{rank}. {group.label}"[:70].replace("$", r"\$")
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
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower left", frameon=False, fontsize=9)
    return figure


def _rendered(figure: "Figure", kind: str) -> bytes:
    figure.savefig(image := io.BytesIO(), format=kind)
    return image.getvalue()
