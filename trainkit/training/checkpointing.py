"""Beginning an attempt and saving a checkpoint: the same for a local run, a federated job and a learner.

All three recover with `Store.recover`.
"""

import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from trainkit.base import machine
from trainkit.config.schema import Config
from trainkit.runs.checkpoint import Checkpoint
from trainkit.runs.folder import RunFolder
from trainkit.runs.manifest import AttemptRecord
from trainkit.runs.run import RunWriter
from trainkit.training.runtime import Runtime
from trainkit.training.state import State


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
        "host": socket.gethostname(),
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
    write_tensors: Callable[[Path], None],
    info: dict[str, Any],
    reviewed_samples: int = 0,
) -> Checkpoint:
    """Make a new current checkpoint. `write_tensors` fills its folder, and `info` is added to its checkpoint.json."""

    def write(folder: Path) -> None:
        write_tensors(folder)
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
