"""How a command that trains has ended."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainkit.base.errors import TrainkitError
from trainkit.runs.folder import RunFolder


@dataclass(frozen=True)
class Result:
    """`step` and `weights_sha256` are where training got to. The metrics are of the checkpoint that commands use."""

    run_dir: Path
    state: str
    step: int = 0
    val_loss: float | None = None
    weights_sha256: str | None = None
    figures: dict[str, Any] = field(default_factory=dict)  # the other metrics, and their `val_step`
    signal: int = 0  # the signal that paused the run, if one did
    # For a run from a pretrained model: the metrics on the evaluation subset at step 0, and at `val_step`.
    before: dict[str, Any] = field(default_factory=dict)
    after: dict[str, Any] = field(default_factory=dict)
    before_intervals: dict[str, list[float]] = field(default_factory=dict)  # for replies and embeddings
    intervals: dict[str, list[float]] = field(default_factory=dict)  # 95%, by metric, once the run is complete
    test: dict[str, Any] = field(default_factory=dict)  # the metrics on data.test_path, as `test_loss` and so on
    parent: dict[str, Any] = field(default_factory=dict)  # for a refit, the run that it came from, with its metrics

    @staticmethod
    def of(run_dir: Path, signal: int = 0) -> "Result":
        """Read from disk, so it reports only what would survive a crash."""
        run = RunFolder(run_dir)
        current = run.store.current()
        metrics = current.result() | run.best_figures if current else {}
        main = {name: metrics.pop(name) for name in ("step", "val_loss", "weights_sha256") if name in metrics}
        used = run.store.default()
        loop = used.info().get("loop", {}) if used else {}
        change = {name: loop.get(name, {}) for name in ("before", "after", "before_intervals")}
        test = run.scores.get("test", {})
        intervals = run.scores.get("intervals", {}) | _as_test(test.get("intervals", {}))
        scores = {"intervals": intervals, "test": _as_test(test.get("figures", {})), "parent": run.parent}
        return Result(run_dir, run.state, **main, figures=metrics, signal=signal, **change, **scores)

    def __fspath__(self) -> str:
        """A result can be passed wherever a run's folder is expected."""
        return str(self.run_dir)

    def to_dict(self) -> dict[str, Any]:
        main = {
            "state": self.state,
            "step": self.step,
            "val_loss": self.val_loss,
            "weights_sha256": self.weights_sha256,
        }
        change = {"before": self.before, "after": self.after} if self.before else {}
        change |= {"before_intervals": self.before_intervals} if self.before_intervals else {}
        scores = {
            **self.figures,
            **self.test,
            "intervals": self.intervals,
            **({"parent": self.parent} if self.parent else {}),
        }
        return {"run_id": self.run_dir.name, "run_dir": str(self.run_dir), **main, **scores, **change}


def _as_test(by_name: dict[str, Any]) -> dict[str, Any]:
    return {f"test_{name.removeprefix('val_')}": value for name, value in by_name.items()}


class RunFailed(TrainkitError):
    """A run had started, and failed. `result` describes its last checkpoint."""

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message)
        self.result = result
