"""Builds a job's data, model and runtime from a config or a run folder."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainkit.base.errors import InputError
from trainkit.config.changes import overridden
from trainkit.config.load import Overrides
from trainkit.config.schema import Config
from trainkit.experiment.build import Experiment, new_experiment, reopened_experiment
from trainkit.experiment.create import create_run_folder
from trainkit.experiment.inputs import inputs_of
from trainkit.experiment.memory import refuse_what_cannot_fit
from trainkit.experiment.reopen import config_for, refuse_going_back
from trainkit.federated.protocol import shards
from trainkit.federated.protocol.recipe import facts_of
from trainkit.federated.rounds.job import Job
from trainkit.federated.rounds.validator import JobSetup
from trainkit.federated.sites.dp_sgd import refuse_batch_statistics
from trainkit.runs import requests
from trainkit.runs.folder import RunFolder
from trainkit.runs.manifest import Manifest
from trainkit.runs.run import RunWriter
from trainkit.training.ranks import Ranks
from trainkit.training.runtime import COMPUTE, Runtime


def create_job(config: Config, root: Path, facts: dict[str, Any], config_files: Sequence[Path] = ()) -> Path:
    """Make the folder of a job that a coordinator on `root` will find and start."""
    if config.federated is None:
        raise InputError(
            "This config has no federated block, so it is not a federated job. Add one, or add: federated.rounds=20"
        )
    facts = facts | {"config_sha256": config.sha256}
    if config.job.local_data:  # its sites are real, so none is simulated
        config = config.model_copy(update={"federated": config.job.model_copy(update={"site_paths": []})})
    with COMPUTE:
        experiment = new_experiment(config, root)
        if config.job.privacy:
            refuse_batch_statistics(experiment.task.build_model())
    runtime = Runtime.choose(experiment.config, Ranks())
    refuse_what_cannot_fit(experiment, runtime, copies=1)
    manifest = job_manifest(job_setup(experiment, runtime), facts)
    manifest |= {"state": "paused", "hosted": True, "goes_on": True}
    return create_run_folder(experiment, root, manifest, config_files)


def set_up(run: RunFolder, overrides: Overrides) -> JobSetup:
    with COMPUTE:
        inputs = inputs_of(run, config_for(run, overrides), overridden(overrides, {}), refuse_edits=False)
        experiment = reopened_experiment(run, inputs)
    refuse_going_back(experiment.config, run.store.current())
    return job_setup(experiment, Runtime.choose(experiment.config, Ranks()))


def close_round(run: RunFolder, number: int) -> None:
    """Close the open round with the updates received, here or in the process that holds the job's lock."""
    if requests.ask(run, {"do": "close", "round": number}):
        return
    with RunWriter(run.path) as writer:
        job = Job(writer, set_up(RunFolder(run.path), ()))
        if job.job_state.round == number:
            job.close("command")
            ended = {"state": "completed", "goes_on": False} if job.is_done else {}
            writer.write_manifest(**job.job_state.checkpoint.result() | ended)
            writer.write_status()


def job_setup(experiment: Experiment, runtime: Runtime) -> JobSetup:
    if not experiment.config.job.local_data:
        with COMPUTE:
            shards.check_sizes(experiment.prepared, experiment.config)
    return JobSetup(experiment.config, experiment.prepared, experiment.assets, runtime)


def job_manifest(setup: JobSetup, more: dict[str, Any]) -> Manifest:
    return {"kind": "federated", "job": facts_of(setup) | more | {"created": round(time.time(), 3)}}
