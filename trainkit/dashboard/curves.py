"""A metric as the points that a chart needs. Downsampling keeps each bucket's min and max, so spikes stay."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainkit.dashboard.log import Array, Log

MIN_SMOOTHED = 40  # points; a shorter series is drawn as it is


@dataclass(frozen=True)
class View:
    by_time: bool = False
    start: float = -math.inf  # in steps, or in seconds
    end: float = math.inf
    buckets: int = 600
    smoothing: float = 0.0  # the moving average's window, as a fraction of the points in view


def curve(log: Log, name: str, view: View) -> dict[str, Any] | None:
    """None if the view is by time and the log has no clock."""
    series = log.series[name]
    xs = log.seconds_at(series.steps) if view.by_time else series.steps
    if xs is None:
        return None
    is_gap = np.isnan(series.values)
    gaps = xs[is_gap & (xs >= view.start) & (xs <= view.end)]
    all_xs, all_ys = (xs[~is_gap], series.values[~is_gap]) if is_gap.any() else (xs, series.values)
    # One point beyond each edge, so that the line runs off the chart and does not stop short of it.
    first = max(0, int(np.searchsorted(all_xs, view.start)) - 1)
    shown = slice(first, int(np.searchsorted(all_xs, view.end, "right")) + 1)
    xs, ys = all_xs[shown], all_ys[shown]
    places = np.searchsorted(xs, gaps) + np.arange(len(gaps))  # among the points and the gaps together
    not_finite = gaps[np.unique(places * view.buckets // max(1, len(xs) + len(gaps)), return_index=True)[1]]
    kept = extremes(ys, view.buckets)
    window = round(view.smoothing * len(ys)) if len(ys) >= MIN_SMOOTHED else 0
    centres = np.unique(np.linspace(0, len(ys) - 1, view.buckets).astype(np.int64))
    # The windows reach beyond the view, or the line would bend at the edges of a zoom.
    smooth = (
        {"x": xs[centres].tolist(), "y": listed(means(all_ys, first + centres, window // 2))} if window > 1 else None
    )
    return {
        "x": xs[kept].tolist(),
        "y": ys[kept].tolist(),
        "points": len(ys),
        "last": {"step": listed(series.steps[-1:])[0], "value": listed(series.values[-1:])[0]},
        "not_finite": not_finite.tolist(),
        "smooth": smooth,
    }


def extremes(values: Array, buckets: int) -> NDArray[np.int64]:
    """The indices of the first value, the last, and each bucket's lowest and highest, in order."""
    if len(values) <= 2 * buckets:
        return np.arange(len(values))
    width = -(-len(values) // buckets)
    table = np.pad(values, (0, -len(values) % width), "edge").reshape(-1, width)
    starts = np.arange(len(table)) * width
    return np.unique(np.concatenate([[0, len(values) - 1], starts + table.argmin(1), starts + table.argmax(1)]))


def means(values: Array, centres: NDArray[np.int64], reach: int) -> Array:
    """The mean around each centre, over all the values and not the downsampled ones.

    A window shrinks toward the ends on both sides, so a falling curve is not bent up or delayed. Each is summed by
    itself: in a running sum, one huge spike would ruin the precision of all later windows.
    """
    reaches = np.minimum(reach, np.minimum(centres, len(values) - 1 - centres))
    edges = np.stack([centres - reaches, centres + reaches + 1], axis=1).ravel()
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(np.add.reduceat(np.append(values, 0), edges)[::2] / (2 * reaches + 1))


def listed(values: Array) -> list[float | int | None]:
    """For JSON: None for what is not finite, and whole numbers without a point."""
    finite = np.isfinite(values)
    safe = np.where(finite, values, 0)
    is_whole = bool((np.abs(safe) < 2**53).all() and (safe == np.round(safe)).all())
    cells = (safe.astype(np.int64) if is_whole else safe).astype(object)
    cells[~finite] = None
    return list(cells.tolist())
