"""One trial of a sweep, and how its run is recognised."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainkit.base.hashing import sha256_json
from trainkit.config.changes import flatten
from trainkit.config.train import TRACKER_KEYS
from trainkit.runs import sweeps
from trainkit.runs.folder import RunFolder
from trainkit.runs.lock import is_locked
from trainkit.runs.manifest import AttemptRecord, Manifest
from trainkit.runs.metrics import Metric
from trainkit.studies.group import curve_of, final_metric, metric_at

# Keys that do not change what a local run computes.
_INCIDENTAL = {"name", "tags", "notes", "mirror", "train.tensorboard", "federated.deadline"}
_INCIDENTAL |= {f"train.{key}" for key in TRACKER_KEYS}


@dataclass
class Trial:
    label: str
    config: dict[str, Any]  # resolved
    data_revision: str
    code_sha256: list[str | None]  # of its task or model, and then of its functions
    own_code: list[str]  # the hash of each file of the user's that it may run
    on_gpu: bool
    declared_metrics: Sequence[Metric]
    config_files: Sequence[Path] = ()  # that the config was read from
    stop_at: int | None = None  # a step with an evaluation, at which it is to pause
    run: RunFolder | None = None
    error: str | None = None  # why it failed in this sweep
    dropped: sweeps.Dropped | None = None  # why a search leaves it paused

    @property
    def identity(self) -> str:
        return identity_of(self.config, self.data_revision, self.code_sha256)

    @property
    def mirror(self) -> str | None:
        return self.config.get("mirror")

    @property
    def saved_step(self) -> int:
        return current.step if self.run and (current := self.run.store.current()) else 0

    @property
    def next_stop(self) -> int | None:
        """A run that was paused in the evaluation at `stop_at` repeats it, and can pause only after another step."""
        return self.stop_at and max(self.stop_at, self.saved_step + 1)

    @property
    def last_attempt(self) -> AttemptRecord | None:
        """An exact resume needs its threads and its kind of device."""
        return self.run.manifest["attempts"][-1] if self.run and self.run.manifest["attempts"] else None

    @property
    def is_held(self) -> bool:
        """Whether another process has its run, such as a killed sweep's trial that is still saving."""
        if self.run is None:
            return False
        with suppress(OSError):  # such as a colleague's run, whose resume will say so
            if is_locked(self.run.path):
                return True
        return RunFolder(self.run.path).state == "running"

    @property
    def has_diverged(self) -> bool:
        return bool(self.run and self.run.manifest.get("diverged"))

    @property
    def is_finished(self) -> bool:
        """It has reached `stop_at` or its end, or has diverged, which it would only do again."""
        if self.run is None or self.run.state == "completed" or self.has_diverged:
            return self.run is not None
        if self.stop_at is None or self.saved_step < self.stop_at:
            return False
        return self.stop_at in dict(curve_of(self.run, "val_loss"))

    def score(self, metric: str) -> float | None:
        """At `stop_at` if that is set, however far the run has got since. A run may end before it, by `patience`."""
        if self.run is None:
            return None
        if self.stop_at and (found := metric_at(self.run, metric, self.stop_at)) is not None:
            return found
        return final_metric(self.run, metric) if self.run.state == "completed" else None

    def outcome(self, metric: str) -> str:
        if (score := self.score(metric)) is not None:
            return f"{metric} {score:.4f}" + (f" by step {self.stop_at:,}" if self.stop_at else "")
        error = self.error or (self.run and self.run.manifest.get("error"))
        return f"failed. {error}" if error else self.run.state if self.run else "not started"


def identity_of(config: Mapping[str, Any], data_revision: str, code_sha256: Sequence[str | None]) -> str:
    essential = {key: value for key, value in flatten(config).items() if key not in _INCIDENTAL}
    return sha256_json([essential, data_revision, *code_sha256])


def run_identity(config: Mapping[str, Any], manifest: Manifest) -> str:
    code = [manifest["code_sha256"], *sorted(manifest.get("functions", {}).values())]
    return identity_of(config, manifest["data"]["revision"], code)
