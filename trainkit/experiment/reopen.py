"""Opening a run that exists: which one a command means, and its config."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

from trainkit.base.console import say
from trainkit.base.errors import InputError, TrainkitError
from trainkit.base.units import with_article
from trainkit.config.fixed_keys import refuse_fixed_changes
from trainkit.config.load import Overrides, load_config
from trainkit.config.objectives import OBJECTIVES
from trainkit.config.schema import Config, task_kind_of
from trainkit.experiment.run_code import trust
from trainkit.runs.checkpoints.checkpoint import Checkpoint
from trainkit.runs.folder import CONFIG, MANIFEST, RunFolder
from trainkit.runs.locate import NoSuchRun, PathLike, choose_run, list_runs
from trainkit.runs.run_ids import matching_ids


def names_run(model: PathLike | None, runs: PathLike | None) -> bool:
    """Whether a MODEL is meant as a run. Otherwise it is another folder, or a Hub name: `owner/name`."""
    if model is None:
        return True
    if (folder := Path(model).expanduser()).is_dir():
        if (folder / MANIFEST).is_file() or (folder / "config.json").is_file():
            return (folder / MANIFEST).is_file()
        ids = [run.id for run in list_runs(runs)]
        return bool(matching_ids(os.fspath(model), ids))  # a run may be named after its data's folder
    return not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", os.fspath(model))


def open_run(
    name: PathLike | None, runs: PathLike | None, trust_code: bool, fits: Callable[[RunFolder], bool], wanted: str
) -> RunFolder:
    run = choose_run(name, runs, lambda run: run.kind != "script" and fits(run), wanted)
    if run.checked_manifest()["kind"] == "script":
        raise InputError(
            f"{run.id} was written by a script of your own, whose model trainkit does not know. "
            "Run that script again with resume_id, or read the weights with trainkit.load_checkpoint."
        )
    if trust_code:
        trust(run)
    return run


def open_trained(
    name: PathLike | None, runs: PathLike | None, trust_code: bool, command: str | None = None
) -> RunFolder:
    """A run that has a checkpoint, and to which `command` applies if one is given."""

    def fits(run: RunFolder) -> bool:
        return (not command or command in OBJECTIVES[task_kind_of(run.config)].commands) and bool(run.store.lineage())

    def may_fit(run: RunFolder) -> bool:
        return command in OBJECTIVES[task_kind_of(run.config)].optional_commands and bool(run.store.lineage())

    has_definite_match = name is not None or any(
        run.kind != "script" and fits(run) for run in reversed(list_runs(runs))
    )
    wanted = f"run that `{command}` applies to" if command else "run with a checkpoint"
    run = open_run(name, runs, trust_code, fits if has_definite_match else may_fit, wanted)
    if command:
        check_applies(command, task_kind_of(run.config), run.id)
    return run


def check_applies(command: str, kind: str, name: str) -> None:
    entry = OBJECTIVES[kind]
    if command not in (*entry.commands, *entry.optional_commands):
        raise InputError(
            f"{name} holds {with_article(entry.noun)}, and `{command}` does not apply to that. "
            f"Use `trainkit {entry.commands[0]}`."
        )


def open_if_run(
    model: PathLike | None, runs: PathLike | None, trust_code: bool, command: str | None = None
) -> RunFolder | None:
    """The run that a MODEL names, or None if it is a Hub name or another folder."""
    try:
        return open_trained(model, runs, trust_code, command) if names_run(model, runs) else None
    except NoSuchRun as error:
        raise InputError(f"{error} A Hub name starts with its owner, as in openai-community/gpt2.") from None


def config_for(run: RunFolder, overrides: Overrides, free: Collection[str] = ()) -> Config:
    """The run's config.yaml, which the user may have edited, with `overrides`. Neither may change a fixed key."""
    if problem := run.config_problem():
        if not run.manifest.get("attempts"):
            raise TrainkitError(f"{run.path / CONFIG} {problem}, and the run never started. Start a new one.")
        say(f"note   {run.path / CONFIG} {problem}. Using the config that the run recorded when it last trained.")
    config = load_config(run.config if problem else run.path / CONFIG, overrides)
    if bool(config.federated) != (run.kind == "federated"):
        raise InputError(f"{run.id} was started without a federated block, and cannot become a job. Start a new run.")
    if config.is_refit != bool(run.config.get("train", {}).get("refit_steps")):
        raise InputError(f"A run's validation set cannot change. To train on it too: trainkit refit {run.id}")
    refuse_fixed_changes(run.config, config, overrides, free)
    return config


def refuse_going_back(config: Config, checkpoint: Checkpoint | None) -> None:
    if checkpoint and config.last_step < checkpoint.step:
        raise InputError(
            f"{'federated.rounds' if config.federated else 'train.steps'} is {config.last_step:,}, and the run is "
            f"already at step {checkpoint.step:,}. Raise it, or roll back first with `trainkit rollback --to STEP`."
        )
