"""Whether a model of events in time should see how late a row is.

A later row lies beyond every training row, so the model takes it for the last of them. That is right if the label
drifts, as a share price does. It is far off if the label has seasons, since the last season is then taken to go on.
A linear model on the training rows tells the two apart.
"""

from collections.abc import Sequence

import numpy as np

from trainkit.data.table.columns import Values

ORIGINS = (0.4, 0.55, 0.7, 0.85)  # of the forecasts, as shares of the rows
PERIODS = 12
TWO_YEARS = 730  # days. In less, a model cannot tell a trend from a season.
UNEXPLAINED = 0.25  # the share of the drift that other columns leave, below which it is theirs to show
GAIN = 0.95  # the share of the error that must be left, at most
MAX_ROWS = 5000
MAX_INPUTS = 200


def follows_time(values: Values, times: Values) -> bool:
    """Whether a column only rises, or only falls, as time goes on."""
    is_known = ~np.isnan(values) & ~np.isnan(times)
    values, times = values[is_known], times[is_known]
    if len(values) < 2 or not np.ptp(values) or not np.ptp(times):
        return False
    steps = np.diff(values[np.argsort(times, kind="stable")])
    ranks = np.array([np.searchsorted(np.sort(column), column) for column in (values, times)], np.float64)
    return bool((steps >= 0).all() or (steps <= 0).all() or np.abs(np.corrcoef(ranks)).min() > 0.98)


def trend_helps(
    times: Values, inputs: Sequence[Values], calendar: Sequence[Values], targets: Values, days: float
) -> bool:
    """Whether it improves forecasts of later rows from earlier ones, and is not a season that `inputs` show anyway.

    `inputs` and `calendar` are the other numbers, and the months and the like. `targets` is (rows, outputs).
    """
    known = np.flatnonzero(~np.isnan(times))
    rows = known[np.argsort(times[known], kind="stable")][:: 1 + len(known) // MAX_ROWS]
    targets = targets[rows]
    others = np.column_stack([np.zeros(len(rows)), *(values[rows] for values in inputs[:MAX_INPUTS])])
    if days < TWO_YEARS and _drift(targets - _fitted(others, targets, len(rows))) < UNEXPLAINED * _drift(targets):
        return False
    others = np.column_stack([others, *(values[rows] for values in calendar)])
    errors = np.zeros(2)
    for origin in ORIGINS:
        count = max(1, int(origin * len(rows)))
        level = (np.arange(len(rows))[:, None] * PERIODS / count - np.arange(PERIODS)).clip(0, 1)
        for number, features in enumerate([others, np.column_stack([others, level])]):
            errors[number] += np.abs(_fitted(features, targets, count) - targets)[count:].mean()
    return bool(errors[1] < GAIN * errors[0])


def _drift(values: Values) -> float:
    """The variance between periods."""
    return float(np.var([part.mean(0) for part in np.array_split(values, min(PERIODS, len(values)))], axis=0).sum())


def _fitted(features: Values, targets: Values, count: int) -> Values:
    """For all rows, the predictions of ridge regression on the first `count`."""
    past = np.ma.masked_invalid(features[:count])
    scaled = np.nan_to_num((features - past.mean(0).filled(0)) / past.std(0).filled(1).clip(1e-9)).clip(-4, 4)
    mean = targets[:count].mean(0)
    x = scaled[:count]
    weights = np.linalg.solve(x.T @ x + (1 + 0.01 * count) * np.eye(x.shape[1]), x.T @ (targets[:count] - mean))
    return np.asarray(scaled @ weights + mean)
