"""A comparison's curves, drawn in characters."""

import bisect
import math

from trainkit.studies.compare import Comparison
from trainkit.studies.group import mean_curve

MAX_GROUPS = 6  # groups drawn
HEIGHT = 12  # lines


def terminal_plot(comparison: Comparison, width: int) -> str:
    """Each group's mean curve, drawn with the digit of its rank. With too few evaluations, the training loss."""
    for metric in (comparison.metric, "loss"):
        curves = [mean_curve(group.curves(metric)) for group in comparison.groups[:MAX_GROUPS]]
        if any(len(curve) > 2 for curve in curves):
            break
    else:
        return ""
    first, last = min(curve[0][0] for curve in curves if curve), max(curve[-1][0] for curve in curves if curve)
    steps = [first + (last - first) * column / (width - 1) for column in range(width)]
    lines = [[_at(curve, step, (last - first) / width) for step in steps] for curve in curves]
    values = sorted(value for line in lines for value in line if value is not None)
    low, high = values[0], values[-1]
    if "loss" in metric:  # the first steps would squash all that follows
        high = values[len(values) * 19 // 20]
    canvas = [[" "] * width for _ in range(HEIGHT)]
    for rank, line in reversed(list(enumerate(lines, start=1))):  # the best is drawn last, on top
        for column, value in enumerate(line):
            if value is not None and value <= high:
                canvas[round((high - value) / ((high - low) or 1) * (HEIGHT - 1))][column] = str(rank)
    marks = {0: high, HEIGHT // 2: high - (high - low) * (HEIGHT // 2) / (HEIGHT - 1), HEIGHT - 1: low}
    rows = [f"{f'{marks[n]:.4g}' if n in marks else '':>9} |{''.join(row)}".rstrip() for n, row in enumerate(canvas)]
    axis = [
        f"{'':>9} +{'-' * width}",
        f"{'step':>9}  {f'{first:,}':<{width // 2}}{f'{last:,}':>{math.ceil(width / 2)}}",
    ]
    return "\n".join(
        [f"{metric}, mean over the {comparison.unit}s; each curve is drawn with its row number", *rows, *axis]
    )


def _at(curve: list[tuple[int, float, float, float]], step: float, span: float) -> float | None:
    """The mean of the points within a column, or the line between its neighbours."""
    if not curve or not curve[0][0] - span / 2 <= step <= curve[-1][0] + span / 2:
        return None
    start, end = (
        bisect.bisect(curve, edge, key=lambda point: point[0]) for edge in (step - span / 2 - 1e-9, step + span / 2)
    )
    if start < end:
        return sum(point[1] for point in curve[start:end]) / (end - start)
    (x0, y0, *_), (x1, y1, *_) = curve[start - 1], curve[start]
    return y0 + (y1 - y0) * (step - x0) / (x1 - x0)
