"""A job with `local_data`, trained by sites in this process. They mask and add noise as real ones do."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from trainkit.base import files
from trainkit.base.console import Progress, show, unrecorded
from trainkit.base.errors import InputError
from trainkit.base.extras import require_extra
from trainkit.config.federated import DEFAULT_LABEL_SKEW
from trainkit.data.layout import with_layout
from trainkit.experiment.build import Experiment
from trainkit.federated.protocol.site_reports import Scores
from trainkit.federated.protocol.tickets import TaskTicket
from trainkit.federated.protocol.weights import Arrays
from trainkit.federated.rounds.job import Job
from trainkit.federated.simulation.volunteers import Simulation
from trainkit.federated.sites.data import private_task, read_site, split_into_private_sites, split_into_sites
from trainkit.federated.sites.dp_sgd import refuse_batch_statistics
from trainkit.federated.sites.site import Site, SiteTurn
from trainkit.federated.sites.state import SiteState
from trainkit.runs.checkpoints.checkpoint import WEIGHTS
from trainkit.runs.folder import RunFolder
from trainkit.runs.sites import pooled
from trainkit.tasks.base import PreparedTask
from trainkit.training.step import fresh_model
from trainkit.training.task import Task

BUDGETS = "budgets.json"  # in a checkpoint


@dataclass(frozen=True)
class SiteData:
    tasks: dict[str, Task]  # by the site's name
    revisions: list[str]  # of the files in federated.site_paths


def read_sites(experiment: Experiment) -> SiteData:
    config = experiment.config
    rules = experiment.config.job
    if rules.site_paths == []:
        raise InputError("This job's data is at its sites. To continue it, start `trainkit serve coordinator`.")
    if rules.privacy:
        require_extra("privacy", "A job with differential privacy")
        refuse_batch_statistics(experiment.task.build_model())
    read = [_read(experiment, path) for path in rules.site_paths or []]
    whole = read[0] if read else experiment.prepared
    skew = DEFAULT_LABEL_SKEW if rules.label_skew is None else rules.label_skew
    held_back = config.data.val_fraction
    if len(read) > 1:
        tasks = [private_task(site, held_back) if rules.privacy else site.task for site in read]
    elif rules.privacy:
        tasks = split_into_private_sites(whole, experiment.prepared, rules.volunteers, skew, held_back)
    else:
        tasks = split_into_sites(whole, rules.volunteers, skew)
    return SiteData(dict(zip(rules.site_names, tasks, strict=True)), [site.revision for site in read])


def _read(experiment: Experiment, path: str) -> PreparedTask:
    config = experiment.config
    own = dict.fromkeys(["sha256", "labels", "val_path", "val_labels", "val_size"]) | {"path": path}
    data = with_layout(config.data.model_copy(update=own))
    config = config.model_copy(update={"data": data, "federated": config.job.model_copy(update={"site_paths": None})})
    with unrecorded():  # a note may quote a cell, and the log is the coordinator's
        return read_site(config, experiment.prepared.assets, experiment.task.build_model)


class SiteSimulation(Simulation):
    def __init__(self, job: Job, data: SiteData) -> None:
        config = job.setup.config
        runtime = job.setup.runtime
        if job.run.manifest["job"].get("site_revisions", data.revisions) != data.revisions:
            raise InputError(
                "The files in federated.site_paths have changed, and a run's data cannot. Start a new run."
            )
        budgets = files.read_json(job.state.checkpoint.path / BUDGETS).get("sites", {})
        self._sites = [
            Site(name, task, fresh_model(task, config.seed), config, runtime, SiteState(history=budgets.get(name, [])))
            for name, task in data.tasks.items()
        ]
        super().__init__(job, [site.volunteer for site in self._sites])
        self._turns = min(job.rules.k, len(self._sites))
        if job.rules.secure_aggregation:
            for site in self._sites:
                job.roster.sites.update(site.name, **site.claims)
        job.regroup()
        self._report_scores()

    def run_round(self, progress: Progress, after_step: Callable[[], None]) -> None:
        super().run_round(progress, after_step)
        self._report_scores()

    def describe(self) -> None:
        """Print what each site would see of the model that is used. It is not logged, as it would not leave them."""
        checkpoint = RunFolder(self._job.run.dir).store.find("default")
        weights = self._job.validator.weights(checkpoint.path / WEIGHTS)
        for site in self._sites:
            values = {"epsilon": site.epsilon} | pooled([site.score(weights)[1]])
            shown = "".join(f"  {name} {value:.4f}" for name, value in values.items() if value is not None)
            show(f"site   {site.name}  {site.task.train_size:,} examples{shown}")

    def _report_scores(self) -> None:
        current = self._job.state
        for site in self._sites:
            sums = {} if self._job.rules.protects_records else site.score(current.weights)[1]
            report = {"weights_sha256": current.sha256, "examples": site.task.train_size, "epsilon": site.epsilon}
            self._job.roster.record_scores(current, site.name, Scores.model_validate(report | {"sums": sums}))

    def _train(self, number: int, shard: int, repeat: int, after_step: Callable[[], None]) -> tuple[Arrays, float]:
        current = self._job.state
        site = self._sites[number]
        turn = SiteTurn(current.round, current.weights, self._job.roster.group, {})
        update, loss = site.train(turn, after_step)
        return site.masked(update, turn), loss

    def _ticket(self, slot: int, number: int, shard: int) -> TaskTicket:
        ticket = super()._ticket(slot, number, shard)
        site = self._sites[number]
        group = self._job.roster.group
        assert ticket.dealt
        claim = {"site": site.name, "examples": site.task.train_size, "group": group and group.id}
        task_id = f"{ticket.task_id}-{group.id[:16]}" if group else ticket.task_id
        return TaskTicket(task_id=task_id, user=site.name, dealt=ticket.dealt.model_copy(update=claim))

    def _save(self, folder: Path) -> None:
        super()._save(folder)
        if self._job.rules.privacy:
            budgets = {site.name: site.state.history for site in self._sites}
            (folder / BUDGETS).write_bytes(files.json_bytes({"schema": 1, "sites": budgets}))
