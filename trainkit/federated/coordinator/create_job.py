"""Making the folder of a job for a coordinator to host."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainkit.base.errors import InputError
from trainkit.config.schema import Config
from trainkit.experiment.build import new_experiment
from trainkit.experiment.create import create_run_folder
from trainkit.experiment.memory import refuse_what_cannot_fit
from trainkit.federated.rounds.setup import job_manifest, job_setup
from trainkit.federated.sites.dp_sgd import refuse_batch_statistics
from trainkit.runs.trackers.destinations import destinations
from trainkit.training.ranks import Ranks
from trainkit.training.runtime import COMPUTE, Runtime


def create_job(config: Config, root: Path, metadata: dict[str, Any], config_files: Sequence[Path] = ()) -> Path:
    """A coordinator on `root` will find the job and start it."""
    if config.federated is None:
        raise InputError(
            "This config has no federated block, so it is not a federated job. Add one, or add: federated.rounds=20"
        )
    destinations(config.train)
    metadata = metadata | {"config_sha256": config.sha256}
    if config.job.local_data:  # its sites are real, so none is simulated
        config = config.model_copy(update={"federated": config.job.model_copy(update={"site_paths": []})})
    with COMPUTE:
        experiment = new_experiment(config, root)
        if config.job.privacy:
            refuse_batch_statistics(experiment.task.build_model())
    runtime = Runtime.choose(experiment.config, Ranks())
    refuse_what_cannot_fit(experiment, runtime, copies=1)
    manifest = job_manifest(job_setup(experiment, runtime), metadata)
    manifest |= {"state": "paused", "hosted": True, "goes_on": True}
    return create_run_folder(experiment, root, manifest, config_files)
