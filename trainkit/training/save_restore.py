"""Saving training's state as a checkpoint, and restoring it. `runs/checkpoints/store.py` keeps the folders.

A local run, a federated job and a learner all use `begin_attempt` and `save`. The format is the same for any number of
ranks.
"""

import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from torch import Tensor, nn

from trainkit.base import machine
from trainkit.config.schema import Config
from trainkit.runs.checkpoints.checkpoint import OPTIMIZER, WEIGHTS, Checkpoint
from trainkit.runs.folder import RunFolder
from trainkit.runs.manifest import AttemptRecord
from trainkit.runs.run import RunWriter
from trainkit.training.calibration import as_asset, calibration_in
from trainkit.training.fsdp import full_tensor
from trainkit.training.runtime import Runtime
from trainkit.training.state import State
from trainkit.training.step import Trainer
from trainkit.training.tensor_files import all_finite, read_into, stored_tensors, write_tensors


@dataclass(frozen=True)
class Assets:
    """What every checkpoint holds beside the tensors, so that it can be used without the data."""

    dataset_revision: str
    files: dict[str, bytes]  # the tokenizer or the labels
    shapes: dict[str, Any] | None


def begin_attempt(
    run: RunWriter,
    config: Config,
    runtime: Runtime,
    start: Checkpoint | None,
    overrides: dict[str, Any],
    **flags: bool,
) -> None:
    """Record in the manifest that training starts or resumes from `start`."""
    record = {
        "first_step": start.step if start else 0,
        "generation": start.name if start else None,
        "continues": start.info().get("attempt") if start else None,
        "started_at": machine.now(),
        "host": platform.node(),
        "overrides": overrides,
        **runtime.describe(),
        "config": config.to_dict(),
        **flags,
    }
    run.begin(config.to_dict(), {"attempts": [*run.manifest["attempts"], cast(AttemptRecord, record)]})


def save(
    run: RunWriter,
    config: Config,
    state: State,
    assets: Assets,
    write_files: Callable[[Path], None],
    info: dict[str, Any],
    reviewed_samples: int = 0,
) -> Checkpoint:
    """Make a new current checkpoint. `write_files` fills its folder, and `info` is added to its checkpoint.json."""

    def write(folder: Path) -> None:
        write_files(folder)
        for name, content in assets.files.items():
            (folder / name).write_bytes(content)

    info = {
        "config": config.to_dict(),
        **state.info(),
        **info,
        **({"shapes": assets.shapes} if assets.shapes else {}),
        "attempt": len(run.manifest["attempts"]) - 1,
        "metrics_bytes": run.metrics.sync(),  # the log's length, for a rollback to this checkpoint
    }
    return RunFolder(run.dir).store.save(state.step, write, info, assets.dataset_revision, reviewed_samples)


@dataclass(frozen=True)
class Snapshot:
    weights: dict[str, Tensor]
    optimizer: dict[str, Tensor]
    info: dict[str, Any]
    buffers: set[str]  # the names in `weights` that are buffers. These may hold -inf, as a mask does.
    files: dict[str, bytes]  # the calibration

    @staticmethod
    def take(trainer: Trainer) -> "Snapshot":
        """Every rank must call this, since shards have to be gathered. Only rank 0's result has tensors."""

        def gathered(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            full = ((name, full_tensor(tensor.detach())) for name, tensor in tensors.items())
            return {name: tensor.cpu() for name, tensor in full if trainer.runtime.ranks.rank == 0}

        info = {"updates": trainer.optimizer.updates, "loss_scale": float(trainer.loss_scale)}
        weights = stored_tensors(trainer.model, trainer.config.model.is_partial)
        buffers = {name for name, tensor in weights.items() if not isinstance(tensor, nn.Parameter)}
        return Snapshot(
            gathered(weights), gathered(trainer.optimizer.state), info, buffers, as_asset(trainer.task.calibration)
        )

    @property
    def is_finite(self) -> bool:
        if any(self.weights[name].isnan().any() for name in self.buffers & self.weights.keys()):
            return False
        trained = {name: tensor for name, tensor in self.weights.items() if name not in self.buffers}
        return all_finite(trained) and all_finite(self.optimizer)

    def write(self, folder: Path) -> None:
        write_tensors(folder / WEIGHTS, self.weights)
        write_tensors(folder / OPTIMIZER, self.optimizer)
        for name, content in self.files.items():
            (folder / name).write_bytes(content)


def restore(trainer: Trainer, checkpoint: Checkpoint) -> State:
    """Load a checkpoint whose hashes have been verified."""
    info = checkpoint.info()
    read_into(stored_tensors(trainer.model, trainer.config.model.is_partial), checkpoint.path / WEIGHTS)
    trainer.optimizer.load(checkpoint.path / OPTIMIZER)
    trainer.optimizer.updates = info["updates"]
    trainer.task.calibration = calibration_in(checkpoint.assets())
    trainer.loss_scale.fill_(info["loss_scale"])
    return State.from_info(info)
