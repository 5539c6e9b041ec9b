"""A job's state, and how it is evaluated and saved as a checkpoint, and loaded again."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainkit.config.schema import Config
from trainkit.federated.protocol.weights import Arrays, Vector
from trainkit.federated.rounds.calibration import Calibration, calibrated, replaced_values, uncalibrated
from trainkit.federated.rounds.ledger import Entry, intact_entries
from trainkit.federated.rounds.setup import JobSetup
from trainkit.federated.rounds.validator import Validator
from trainkit.runs import rounds
from trainkit.runs.checkpoints.checkpoint import OPTIMIZER, WEIGHTS, Checkpoint
from trainkit.runs.folder import RunFolder
from trainkit.runs.mirrors.mirror import Mirror
from trainkit.runs.run import RunWriter
from trainkit.training import save_restore
from trainkit.training.logger import Diverged
from trainkit.training.state import State
from trainkit.training.tensor_files import read_arrays, write_arrays

WriteExtra = Callable[[Path], None]  # adds files to a checkpoint's folder


@dataclass(frozen=True)
class JobState:
    """A snapshot of a job. It is immutable and replaced whole, so another thread may read it at any time."""

    checkpoint: Checkpoint
    progress: State  # its step is the open round
    weights: Vector
    sha256: str
    previous_sha256: str | None  # the weights to which `last_step` is to be added
    outer: Arrays  # the outer optimizer's state
    calibration: Calibration | None  # what turns `weights` into the checkpoint's
    entries: tuple[Entry, ...] = ()  # of the open round

    @property
    def round(self) -> int:
        return self.progress.step

    @property
    def val_loss(self) -> float:
        return float(self.progress.metrics["val_loss"])

    @property
    def accepted(self) -> list[Entry]:
        return [entry for entry in self.entries if "file" in entry]

    @property
    def last_step(self) -> Arrays | None:
        """The compressed step that led to `weights`, if the job compresses."""
        if "levels" not in self.outer:
            return None
        return {name: self.outer[name] for name in ("scales", "buffers", "levels")}


def is_finished(config: Config, progress: State) -> bool:
    return progress.step >= config.job.rounds or progress.is_out_of_patience(config.train)


class JobCheckpoints:
    def __init__(self, run: RunWriter, setup: JobSetup, validator: Validator) -> None:
        self._run = run
        self._setup = setup
        self._validator = validator
        self._store = RunFolder(run.dir).store

    def load(self) -> JobState | None:
        """None if the job has no checkpoint yet."""
        checkpoint = self._store.recover()
        if checkpoint is None:
            return None
        rounds.align(self._run.dir, checkpoint)
        info = checkpoint.info()
        record = info["round"] or {}
        outer = read_arrays(checkpoint.path / OPTIMIZER)
        return JobState(
            checkpoint=checkpoint,
            progress=State.from_info(info),
            weights=uncalibrated(self._validator.weights(checkpoint.path / WEIGHTS), outer),
            sha256=info["weights_sha256"],
            previous_sha256=record["start"]["weights_sha256"] if record else None,
            outer=outer,
            calibration=record.get("calibration"),
            entries=intact_entries(rounds.RoundFolder.of(self._run.dir, checkpoint.step)),
        )

    def save_initial(self) -> JobState:
        self._run.update_manifest({"layout": self._validator.spec.to_json()})
        return self.save(State(), self._validator.weights(), outer={}, record=None, row={})

    def save(
        self,
        progress: State,
        weights: Vector,
        outer: Arrays,
        record: dict[str, Any] | None,
        row: dict[str, Any],
        write_extra: WriteExtra | None = None,
    ) -> JobState:
        """Evaluate the weights, and save them. `record` is of the round that made them, and `row` is logged."""
        run = self._run
        config = self._setup.config
        calibration = self._validator.calibrate(weights) if record else None
        if record and calibration:
            record = record | {"calibration": calibration}
        progress = self._evaluated(progress, weights, calibration, record)

        def write(folder: Path) -> None:
            self._validator.write(folder / WEIGHTS)
            write_arrays(folder / OPTIMIZER, outer | replaced_values(weights, calibration))
            if write_extra:
                write_extra(folder)

        run.append([{"step": progress.step, "t": round(run.seconds, 3), **row, **progress.metrics}])
        self._validator.store_predictions(run.dir, progress.step, is_last=is_finished(config, progress))
        checkpoint = save_restore.save(run, config, progress, self._setup.assets, write, {"round": record})
        return JobState(
            checkpoint=checkpoint,
            progress=progress,
            weights=weights,
            sha256=checkpoint.info()["weights_sha256"],
            previous_sha256=record["start"]["weights_sha256"] if record else None,
            outer=outer,
            calibration=calibration,
        )

    def prune(self, mirror: Mirror | None) -> None:
        """Delete the checkpoints that train.keep does not keep, except those that the mirror still lacks."""
        self._store.prune(self._setup.config.train.keep, mirror.lacks if mirror else lambda _: False)

    def _evaluated(
        self, progress: State, weights: Vector, calibration: Calibration | None, record: dict[str, Any] | None
    ) -> State:
        config = self._setup.config
        task = self._setup.task
        sums, metrics = self._validator.evaluate(calibrated(weights, calibration))
        if record and not (np.isfinite(weights).all() and metrics["val_loss"] <= min(task.loss_ceiling, 1e300)):
            raise Diverged(
                f"Round {record['round']} diverged: its validation loss would be {metrics['val_loss']:.4g}, so it was "
                "not saved. Resume with a lower federated.outer_lr, or a robust federated.aggregator."
            )
        progress = progress.scored(task, sums, config.train.metric, covers_all=False)
        if config.model.pretrained and not record:
            progress = replace(progress, before=progress.metrics)
        if is_finished(config, progress):
            progress = progress.measured(task, self._validator.full_sums(sums), covers_all=True)
        return progress
