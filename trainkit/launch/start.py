"""Starting a run. All validation happens before its folder is made.

Imports are inside functions here so that a bad config, and then bad data, is refused before torch is imported.
"""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainkit.base import console
from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_json
from trainkit.base.signals import StopSignals
from trainkit.config.changes import overridden
from trainkit.config.load import ConfigSource, Overrides, config_files, load_config
from trainkit.launch.rendezvous import Rendezvous
from trainkit.launch.result import Result
from trainkit.launch.roles import leave_if_follower, new_attempt
from trainkit.runs.folder import LOG, RunFolder
from trainkit.runs.locate import PathLike, list_runs, runs_root
from trainkit.runs.manifest import Manifest
from trainkit.runs.run import RunWriter

if TYPE_CHECKING:
    from trainkit.experiment.inputs import Inputs


def train(
    config: ConfigSource | Any,
    overrides: Overrides = (),
    *,
    data: Any = None,
    label: str | None = None,
    runs: PathLike | None = None,
    stop_at: int | None = None,
    nproc: int = 1,
    trust_code: bool = False,
) -> Result:
    """What `trainkit run` does. `config` is a YAML file or a dict; `overrides` is ["optim.lr=3e-4"] or a dict.

    `data` and `label` stand for data.path and data.label. Any data path may be a DataFrame, and a DataFrame in place of
    `config` gets the default model for tables.

    Under torchrun only rank 0 returns: the others exit when their part is done.
    """
    leave_if_follower()
    with Rendezvous(nproc) as rendezvous, console.transcript() as transcript:
        root = runs_root(runs)
        config, overrides = _with_frames_as_files(config, overrides, data, label)
        checked = load_config(config, overrides)
        read_from = config_files(config)
        launch = _torchrun_launch(checked.sha256)
        if earlier := launch and _restarted_run(launch, root):
            from trainkit.launch.resume import continue_run

            return continue_run(earlier, (), rendezvous, stop_at)

        from trainkit.experiment.inputs import new_inputs

        inputs = new_inputs(checked, root, trust_code=trust_code)
        entries: Manifest = {"torchrun_launch": launch} if launch else {}
        return start(inputs, rendezvous, transcript, root, stop_at, overrides, entries, read_from)


def start(
    inputs: "Inputs",
    rendezvous: Rendezvous,
    transcript: console.Transcript,
    root: Path,
    stop_at: int | None,
    overrides: Overrides = (),
    entries: Manifest | None = None,
    read_from: Sequence[Path] = (),
) -> Result:
    """`entries` go into the manifest. `read_from` are the config's files."""
    from trainkit.experiment.build import build_experiment, check_new_experiment
    from trainkit.experiment.create import create_run_folder

    experiment = build_experiment(inputs)
    attempt = new_attempt(experiment, rendezvous.ranks, None, stop_at)
    if "reproduces" not in (entries or {}):
        check_new_experiment(experiment)
    with StopSignals() as signals:
        path = create_run_folder(experiment, root, attempt.manifest_entries() | (entries or {}), read_from)
        transcript.attach(path / LOG)
        console.say(f"run    {path.name}")
        with RunWriter(path) as run:
            return attempt.lead(run, rendezvous, signals, overridden(overrides, experiment.config.to_dict()))


def dry_run(
    config: ConfigSource,
    overrides: Overrides = (),
    nproc: int = 1,
    runs: PathLike | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """What a run would be: its resolved config, the sizes of its data and model, and the memory to expect."""
    root = runs_root(runs)
    checked = load_config(config, overrides)

    from trainkit.experiment.build import new_experiment
    from trainkit.experiment.memory import expected_memory
    from trainkit.training.runtime import Runtime

    experiment = new_experiment(checked, root, trust_code)
    runtime = Runtime.choose(experiment.config, Rendezvous(nproc).ranks)
    train = experiment.config.train
    return {
        "config": experiment.config.to_dict(),
        "data": experiment.prepared.sizes,
        "description": experiment.prepared.description,
        "epochs": round(train.steps * train.batch / experiment.task.train_size, 2),
        "parameters": experiment.size.parameters,
        "trained_parameters": experiment.trainable,
        "memory": expected_memory(experiment, runtime),
        **runtime.describe(),
    }


def _with_frames_as_files(
    config: Any, overrides: Overrides, data: Any, label: str | None
) -> tuple[ConfigSource, Overrides]:
    if isinstance(config, str | os.PathLike) and not isinstance(overrides, Mapping) and data is None and label is None:
        return config, overrides
    from trainkit.data.table.frames import frame_as_file, is_frame

    def as_files(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: as_files(inner) for name, inner in value.items()}
        return frame_as_file(value) if is_frame(value) else value

    if isinstance(config, list) or isinstance(data, list) or not isinstance(label, str | int | None):
        raise InputError("train takes a path or a DataFrame as its data, and the name of a column as its label.")
    if is_frame(config):
        config, data = {"name": "table"}, config
    named = {"data.kind": "table" if is_frame(data) else None, "data.path": as_files(data), "data.label": label}
    named = {key: str(value) for key, value in named.items() if value is not None}
    if isinstance(overrides, Mapping):
        return as_files(config), named | as_files(overrides)
    return as_files(config), [*(f"{key}={json.dumps(value)}" for key, value in named.items()), *overrides]


def _torchrun_launch(config_sha256: str) -> str | None:
    """A hash of torchrun's id and the config. None outside torchrun."""
    run_id = os.environ.get("TORCHELASTIC_RUN_ID")
    return None if run_id is None else sha256_json([run_id, config_sha256])


def _restarted_run(launch: str, root: Path) -> RunFolder | None:
    """The run that this launch has already started, if any: `torchrun --max-restarts` repeats the command `run`.

    Only the machine on which a rank failed counts a restart. So with an id of its own, an unfinished run is enough.
    """
    has_restarted = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) > 0
    may_have = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0 and os.environ["TORCHELASTIC_RUN_ID"] != "none"
    if not (has_restarted or may_have):
        return None
    run = next((run for run in reversed(list_runs(root)) if run.manifest.get("torchrun_launch") == launch), None)
    return run if run and (has_restarted or run.state != "completed") else None
