"""`JobSetup`: a job's config, data and runtime, from an experiment or from a run folder."""

import time
from dataclasses import dataclass
from typing import Any

from trainkit.config.changes import overridden
from trainkit.config.load import Overrides
from trainkit.config.schema import Config
from trainkit.experiment.build import Experiment, reopened_experiment
from trainkit.experiment.inputs import inputs_of
from trainkit.experiment.reopen import config_for, refuse_going_back
from trainkit.federated.protocol import shards
from trainkit.models.families import family_of
from trainkit.runs.folder import RunFolder
from trainkit.runs.manifest import Manifest
from trainkit.tasks.base import BuiltInTask, PreparedTask
from trainkit.training.ranks import Ranks
from trainkit.training.runtime import COMPUTE, Runtime
from trainkit.training.save_restore import Assets
from trainkit.training.task import Task


@dataclass(frozen=True)
class JobSetup:
    """All that a job is made from."""

    config: Config
    prepared: PreparedTask
    assets: Assets
    runtime: Runtime

    @property
    def task(self) -> Task:
        return self.prepared.task


def reopened_setup(run: RunFolder, overrides: Overrides) -> JobSetup:
    with COMPUTE:
        inputs = inputs_of(run, config_for(run, overrides), overridden(overrides, {}), refuse_edits=False)
        experiment = reopened_experiment(run, inputs)
    refuse_going_back(experiment.config, run.store.current())
    return job_setup(experiment, Runtime.choose(experiment.config, Ranks()))


def job_setup(experiment: Experiment, runtime: Runtime) -> JobSetup:
    if not experiment.config.job.local_data:
        with COMPUTE:
            shards.check_sizes(experiment.prepared, experiment.config)
    return JobSetup(experiment.config, experiment.prepared, experiment.assets, runtime)


def job_manifest(setup: JobSetup, metadata: dict[str, Any]) -> Manifest:
    """It holds the job's fixed properties, so that a job can be listed without opening its data."""
    shard_format = shards.format_of(setup.task)
    shapes = setup.assets.shapes or {}
    widths = family_of(setup.config).mlp_widths
    # Clients take `layers` to mean an MLP that they can train with cross-entropy.
    has_their_loss = isinstance(setup.task, BuiltInTask) and setup.task.has_plain_cross_entropy
    properties = {
        "encoding": shard_format.encoding,
        "ctx": shapes.get("context", 1),
        "vocab": shapes.get("vocab_size", 0),
        "layers": widths(setup.config.model, shapes) if widths and has_their_loss else [],
        "chars": None,
        **shard_format.job,
    }
    return {"kind": "federated", "job": properties | metadata | {"created": round(time.time(), 3)}}
