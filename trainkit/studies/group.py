"""A group of runs that differ only in their seed or fold, with their metric and their curves."""

import json
import statistics
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from trainkit.config.changes import value_at
from trainkit.runs.folder import RunFolder
from trainkit.runs.metrics import LOSS, metric_named
from trainkit.runs.metrics_log import Row
from trainkit.runs.sweeps import Dropped, dropped_by_search

Curve = list[tuple[int, float]]

CURVE_SEEDS = 10  # runs of a group whose curves are read
MOST_KEYS = 6  # that name a group. Runs that differ in more are no variations of one config.
_PARTS = ("model.attention", "model.mlp", "model.norm")


@dataclass
class Group:
    """Runs that differ in nothing but their seed and their fold."""

    settings: dict[str, Any]  # the keys in which it differs from other groups
    runs: list[RunFolder]  # oldest first
    metric: str
    verdict: str = ""
    p_value: float | None = None  # against the best group, if the two could be tested
    is_tested_on_examples: bool = False  # and not over seeds or folds
    is_paired: bool = False  # by seed or fold
    derived_keys: Collection[str] = ()  # among the settings: those that only follow from the others

    @cached_property
    def counted(self) -> dict[tuple[Any, Any], RunFolder]:
        """For each seed and fold, its newest finished run. Repeating a seed does not add an independent sample."""
        finished = [run for run in self.runs if run.state == "completed" and final_metric(run, self.metric) is not None]
        return {_seed_and_fold(run): run for run in finished}

    @property
    def folds(self) -> int | None:
        """Their number, if the runs are cross-validated."""
        return folds_of(self.runs[0])

    @property
    def unit(self) -> str:
        """What its values are of."""
        return "fold" if self.folds else "seed"

    @cached_property
    def samples(self) -> dict[Any, float]:
        """The metric for each seed; or under cross-validation for each fold, as the mean over its seeds."""
        found: dict[Any, list[Any]] = {}
        for (seed, fold), run in self.counted.items():
            found.setdefault(fold if self.folds else seed, []).append(final_metric(run, self.metric))
        return {key: statistics.fmean(values) for key, values in found.items()}

    @property
    def values(self) -> list[float]:
        return list(self.samples.values())

    @cached_property
    def paused_at(self) -> tuple[int, float] | None:
        """If all of its runs are paused: the last step at which they were evaluated, and the metric there."""
        is_paused = all(run.state == "paused" for run in self.runs)
        curve = mean_curve([curve_of(run, self.metric) for run in self.runs]) if is_paused else []
        if not curve:
            return None
        step = curve[-1][0]
        values = [value for run in self.runs if (value := metric_at(run, self.metric, step)) is not None]
        return (step, statistics.fmean(values)) if values else None

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None

    @property
    def spread(self) -> float | None:
        """The sample standard deviation of its values."""
        return statistics.stdev(self.values) if len(self.values) > 1 else None

    @property
    def label(self) -> str:
        settings = {key: value for key, value in self.settings.items() if value is not None or "args." not in key}
        settings |= {key: "built-in" for key in _PARTS if settings.get(key, "") is None}
        chosen = [f"{key}={shown(value)}" for key, value in settings.items() if key not in self.derived_keys]
        newest = [*self.runs, *self.counted.values()][-1]  # of those whose figure is shown, if there are any
        return newest.id if len(chosen) > MOST_KEYS else " ".join(chosen) or str(newest.manifest.get("name"))

    @property
    def run_names(self) -> str:
        runs = list(self.counted.values()) or self.runs
        return runs[-1].id + (f", and {len(runs) - 1:,} more" if len(runs) > 1 else "")

    @cached_property
    def dropped(self) -> Dropped | None:
        """Why a search paused it, if one did."""
        return dropped_by_search(self.runs[-1].path) if self.paused_at else None

    @property
    def left_out(self) -> list[str]:
        """The states of the seeds and folds that have no finished run."""
        latest = {_seed_and_fold(run): run for run in self.runs}
        uncounted = [run for key, run in latest.items() if key not in self.counted]
        return [
            "diverged" if run.manifest.get("diverged") else run.state.replace("completed", f"without {self.metric}")
            for run in uncounted
        ]

    def curves(self, metric: str) -> list[Curve]:
        runs = list(self.counted.values())[:CURVE_SEEDS] or self.runs[-1:]
        return [curve for run in runs if (curve := curve_of(run, metric))]

    def to_dict(self) -> dict[str, Any]:
        runs = [
            {
                "run_id": run.id,
                "run_dir": run.path,
                "seed": run.manifest.get("seed"),
                **({"fold": data_key(run, "fold")} if self.folds else {}),
                "state": run.state,
                self.metric: final_metric(run, self.metric),
                "intervals": run.scores.get("intervals", {}),
            }
            for run in self.runs
        ]
        summary: dict[str, Any] = {"mean": self.mean, "std": self.spread, "count": len(self.values)}
        summary |= {"dropped": asdict(self.dropped)} if self.dropped else {}
        return {"settings": self.settings, **summary, "verdict": self.verdict, "p_value": self.p_value, "runs": runs}


def final_metric(run: RunFolder, metric: str) -> float | None:
    """Of the checkpoint that commands use. For a script, the value passed to `finish`, or else the last one logged."""
    value = run.best_figures.get(metric, run.manifest.get(metric, run.status.get(metric)))
    return float(value) if isinstance(value, int | float) else None


def metric_at(run: RunFolder, metric: str, step: int) -> float | None:
    """Of the checkpoint that commands would use if the run had ended at `step`. None if it was not evaluated there."""
    rows = run.metrics()
    values = dict(_curve(rows, metric))
    if step in values and metric in run.best_figures:
        criterion = metric_named(criterion_name(run), run.declared_metrics)
        scores = [(criterion.sign * score, at) for at, score in _curve(rows, criterion.name) if 0 < at <= step]
        step = min(scores)[1] if scores else step
    return values.get(step)


def criterion_name(run: RunFolder) -> str:
    """The metric that chooses its best checkpoint."""
    return criterion_in(run.config if run.can_resume else {})


def criterion_in(config: Mapping[str, Any]) -> str:
    return value_at(config, "train.metric") or LOSS.name


def folds_of(run: RunFolder) -> int | None:
    return data_key(run, "folds") if run.kind == "train" else None


def curve_of(run: RunFolder, metric: str) -> Curve:
    return _curve(run.metrics(), metric)


def _curve(rows: list[Row], metric: str) -> Curve:
    return [(row["step"], row[metric]) for row in rows if isinstance(row.get(metric), int | float)]


def shown(value: Any) -> str:
    if isinstance(value, list):
        value = [shown(entry) if isinstance(entry, str) else entry for entry in value]
    if isinstance(value, str):
        return value.rpartition("/")[2] if value.startswith("/") else value
    return (
        "-" if value is None else f"{value:g}" if isinstance(value, float) else json.dumps(value, separators=(",", ":"))
    )


def mean_curve(curves: list[Curve]) -> list[tuple[int, float, float, float]]:
    """Step, mean, lowest and highest, at the steps that all the curves have."""
    by_step = [dict(curve) for curve in curves]
    steps = sorted(set.intersection(*map(set, by_step))) if curves else []
    columns = ([curve[step] for curve in by_step] for step in steps)
    return [
        (step, statistics.fmean(values), min(values), max(values)) for step, values in zip(steps, columns, strict=True)
    ]


def data_key(run: RunFolder, key: str) -> Any:
    """A script's config may have anything under `data`."""
    return data.get(key) if isinstance(data := run.config.get("data"), dict) else None


def _seed_and_fold(run: RunFolder) -> tuple[Any, Any]:
    return run.manifest.get("seed"), data_key(run, "fold") if folds_of(run) else None
