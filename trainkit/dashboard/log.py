"""A run's metrics as columns in memory, updated as its file grows."""

import itertools
import json
import math
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainkit.dashboard.tail import Tail, is_number

Array = NDArray[np.float64]

MAX_METRICS = 1000  # in one run; further names are left out, with a note
MAX_NAMED = 8  # of the metrics that a note lists
TIME_COLUMNS = ("t", "elapsed", "elapsed_s", "seconds", "time", "time_s", "wall_time")  # in order of preference


class Series:
    """One value for each step at which a metric was logged. NaN stands for any value that was not finite."""

    def __init__(self) -> None:
        self._data, self._size = np.empty((2, 16)), 0

    def __len__(self) -> int:
        return self._size

    @property
    def steps(self) -> Array:
        return self._data[0, : self._size]

    @property
    def values(self) -> Array:
        return self._data[1, : self._size]

    def drop_after(self, step: float) -> None:
        self._size = int(np.searchsorted(self.steps, step, "right"))

    def extend(self, steps: Array, values: Array) -> None:
        """`steps` never decrease, and start at or after the last stored step. A repeated step keeps its last value."""
        last = np.append(steps[1:] != steps[:-1], True)
        start = int(np.searchsorted(self.steps, steps[0]))
        self._size = start + int(last.sum())
        if self._size > self._data.shape[1]:
            self._data = np.concatenate([self._data[:, :start], np.empty((2, self._size * 3 // 2 - start))], axis=1)
        self._data[:, start : self._size] = steps[last], np.where(np.isfinite(values), values, np.nan)[last]


class Log:
    def __init__(self, path: Path) -> None:
        self.tail = Tail(path)
        self._clear()

    def _clear(self) -> None:
        self.series: dict[str, Series] = {}
        self.rewinds: list[tuple[float, str]] = []  # the step, and "resume" or "rollback"
        self.skipped, self.has_too_many = 0, False
        self._not_numbers: dict[str, Any] = {}  # for each metric, the first value that was text or a list
        self._last_step = -math.inf

    def catch_up(self, deadline: float = math.inf) -> bool:
        """Read what was appended. False if the deadline came first."""
        while True:
            chunk = self.tail.read()
            if chunk.starts_over:
                self._clear()
            self.skipped += chunk.skipped
            if chunk.rows:
                self._add(chunk.rows)
            if chunk.is_last or time.monotonic() > deadline:
                return chunk.is_last

    @property
    def steps(self) -> Array:
        return self.series["step"].steps if "step" in self.series else np.empty(0)

    @property
    def clock(self) -> str | None:
        return next((name for name in TIME_COLUMNS if self.series.get(name)), None)

    @property
    def metrics(self) -> list[str]:
        return [name for name, series in self.series.items() if series and name not in ("step", self.clock)]

    @property
    def size(self) -> int:
        return sum(map(len, self.series.values()))

    def best_losses(self) -> dict[str, float]:
        """The lowest value of each loss, validation losses first."""
        losses = [name for name in self.metrics if "loss" in name.lower()]
        losses.sort(key=lambda name: (name != "val_loss", "val" not in name.lower(), name != "loss"))
        lowest = {name: float(np.fmin.reduce(self.series[name].values)) for name in losses}
        return {name: value for name, value in lowest.items() if not math.isnan(value)}

    def seconds_at(self, steps: Array) -> Array | None:
        """The time of each step. A script whose clock starts again at a resume has its attempts laid end to end."""
        if self.clock is None:
            return None
        clock = self.series[self.clock]
        known = ~np.isnan(clock.values)
        if not known.any():
            return None
        times = clock.values[known]
        times = times + np.cumsum(np.where(np.diff(times, prepend=times[0]) < 0, np.roll(times, 1), 0))
        start = times[0] if times[0] > 1e9 else 0  # Unix time counts from 1970
        return np.asarray(np.interp(steps, clock.steps[known], times - start))

    def table(self) -> dict[str, Array]:
        """Every column at every step, with NaN where it has no value."""
        columns = {name: np.full(len(self.steps), np.nan) for name, series in self.series.items() if series}
        for name, column in columns.items():
            column[np.searchsorted(self.steps, self.series[name].steps)] = self.series[name].values
        return {"step": self.steps.copy()} | columns

    def notes(self) -> list[str]:
        name, notes = self.tail.path.name, []
        if self.skipped:
            notes.append(f"{self.skipped:,} of the lines in {name} could not be read, and are left out.")
        if examples := self.tail.not_numbers | self._not_numbers:
            named = [f"{metric} (such as {_excerpt(value)})" for metric, value in list(examples.items())[:MAX_NAMED]]
            rest = f" and {len(examples) - MAX_NAMED:,} more" if len(examples) > MAX_NAMED else ""
            notes.append(f"Values in {name} that are not single numbers are not charted: {', '.join(named)}{rest}.")
        if self.has_too_many:
            notes.append(f"{name} has more than {MAX_METRICS:,} metrics. The later ones are left out.")
        if self.tail.offset and not self.series and self.tail.path.suffix == ".csv":
            notes.append(f"{name} has no rows yet under a header with a column called step.")
        return notes

    def _add(self, rows: list[dict[str, Any]]) -> None:
        steps = np.array([row["step"] for row in rows], np.float64)
        goes_back = steps < np.append(self._last_step, steps[:-1])
        self._last_step = float(steps[-1])
        names = dict.fromkeys(["step", *itertools.chain.from_iterable(dict.fromkeys(map(tuple, rows)))])
        is_mark = np.array(["rewind" in row for row in rows]) if "rewind" in names else np.zeros(len(rows), bool)
        # A row supersedes earlier rows with a higher step. In log.csv, going back also supersedes those at its step.
        limits = np.where(goes_back, np.nextafter(steps, -np.inf), steps) if self.tail.path.suffix == ".csv" else steps
        lowest = np.minimum.accumulate(limits[::-1])[::-1]
        for series in self.series.values():
            series.drop_after(lowest[0])
        counts = steps <= np.append(lowest[1:], np.inf)
        self.rewinds = [mark for mark in self.rewinds if mark[0] <= lowest[0]]
        for at in np.flatnonzero(counts & (goes_back | is_mark)):
            self.rewinds.append((float(steps[at]), "rollback" if rows[at].get("rewind") == "rollback" else "resume"))
        counts &= ~is_mark
        rows, steps = list(itertools.compress(rows, counts)), steps[counts]
        if rows:
            self._extend(rows, steps, [name for name in names if name != "rewind"])

    def _extend(self, rows: list[dict[str, Any]], steps: Array, names: list[str]) -> None:
        for name in names:
            cells = list(map(dict.get, rows, itertools.repeat(name), itertools.repeat("")))
            has_value, values = _numbers(cells)
            other = len(values) < len(cells) and next(
                (cell for cell in cells if cell and type(cell) in (str, list)), ""
            )
            if other and len(self._not_numbers) < MAX_METRICS:
                self._not_numbers.setdefault(name, other)
            self.has_too_many |= bool(len(values)) and name not in self.series and len(self.series) > MAX_METRICS
            if len(values) and (name in self.series or not self.has_too_many):
                self.series.setdefault(name, Series()).extend(steps[has_value], values)


def _excerpt(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 40 else f"{text[:40]}…"


def _numbers(cells: list[Any]) -> tuple[NDArray[np.bool_] | slice, Array]:
    """Which cells hold a number or a null, and those values."""
    if set(map(type, cells)) <= {int, float}:
        with suppress(OverflowError):
            return slice(None), np.array(cells, np.float64)
    has_value = [cell is None or type(cell) in (int, float) for cell in cells]
    values = [cell if is_number(cell) else math.nan for cell in itertools.compress(cells, has_value)]
    return np.array(has_value), np.array(values, np.float64)
