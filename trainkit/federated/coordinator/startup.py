"""Starting a coordinator: it restores missing jobs from mirrors, and finds or creates the job of its config."""

from collections.abc import Sequence
from pathlib import Path

from trainkit.base.console import say
from trainkit.base.errors import InputError, TrainkitError
from trainkit.config.load import absolute, config_files, load_config
from trainkit.experiment.run_code import trust
from trainkit.federated.coordinator.create_job import create_job
from trainkit.federated.coordinator.job_info import id_of
from trainkit.federated.coordinator.registry import Coordinator
from trainkit.federated.coordinator.templates import template_data_of
from trainkit.federated.old_formats import stored_config_sha256
from trainkit.runs.folder import MANIFEST, RunFolder
from trainkit.runs.locate import choose_run, list_runs
from trainkit.runs.mirrors.mirror import check_place, mirrored_jobs, restore
from trainkit.runs.run import RunWriter


def open_coordinator(
    root: Path,
    job: str | None,
    overrides: Sequence[str],
    data: list[str],
    mirror: str | None,
    trust_code: bool,
    is_data_public: bool = False,
) -> tuple[Coordinator, str | None]:
    """A coordinator that is not started yet, and the id of `job`, which is a config or a run."""
    template_data = template_data_of(data)
    mirror = mirror and absolute(mirror, Path.cwd())
    is_config = job is not None and (job.endswith((".yaml", ".yml")) or Path(job).is_file())
    config = load_config(str(job), overrides) if is_config else None
    if is_data_public and not template_data:
        raise InputError("--public-data is for a template's data, and there is none. Name it: --data TEMPLATE=PATH")
    if overrides and not config:
        raise InputError("Overrides are for a CONFIG. To change a job that exists, give them to `trainkit resume`.")
    for url in filter(None, {mirror, config.mirror if config else None}):
        check_place(url, root)
        _restore_missing(url, root)
    run = None
    if config:
        same = [hosted for hosted in _hosted(root) if stored_config_sha256(hosted, config) == config.sha256]
        run = next((hosted for hosted in reversed(same) if hosted.state != "cancelled"), None)
        if run and run.state == "completed":
            say(f"{run.id} has this config, and is done. `trainkit job create {job}` makes another.")
        run = run or RunFolder(create_job(config, root, {}, config_files(str(job))))
    elif job is not None:
        run = _mark_as_hosted(choose_run(job, root), root)
    if trust_code:
        for hosted in _hosted(root):
            trust(hosted)
    return Coordinator(root, template_data, mirror, is_data_public), id_of(run) if run else None


def _hosted(root: Path) -> list[RunFolder]:
    return [run for run in list_runs(root) if run.kind == "federated" and run.manifest.get("hosted")]


def _restore_missing(url: str, root: Path) -> None:
    """If the mirror cannot be listed, the start fails: a job that it holds would otherwise be made a second time."""
    for name in mirrored_jobs(url, lambda name: not (root / name / MANIFEST).exists()):
        try:
            restore(f"{url.rstrip('/')}/{name}", root)
        except TrainkitError as error:
            say(f"error: {error}")


def _mark_as_hosted(run: RunFolder, root: Path) -> RunFolder:
    if run.kind != "federated":
        raise InputError(f"{run.id} is not a federated job. Give a config with a federated block.")
    if run.path.parent.resolve() != root.resolve():
        raise InputError(f"A coordinator hosts the jobs of one folder. Add: --runs {run.path.parent}")
    with RunWriter(run.path) as writer:
        writer.update_manifest({"hosted": True, "goes_on": run.state != "completed"})
    return run
