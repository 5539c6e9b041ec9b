"""A job with `local_data`, trained by sites in this process. They mask and add noise as real ones do."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from trainkit.base import files
from trainkit.base.console import Progress, say
from trainkit.base.errors import InputError
from trainkit.base.extras import require_extra
from trainkit.config.federated import DEFAULT_LABEL_SKEW
from trainkit.experiment.build import Experiment
from trainkit.federated.job import Job
from trainkit.federated.scores import Scores, record_scores
from trainkit.federated.simulate import Simulation
from trainkit.federated.sites.data import read_site, split_into_sites
from trainkit.federated.sites.dp_sgd import refuse_batch_statistics
from trainkit.federated.sites.site import Site, SiteTurn, terms_of
from trainkit.federated.sites.state import SiteState
from trainkit.federated.tickets import TaskTicket
from trainkit.federated.weights import Arrays
from trainkit.tasks.kind import PreparedTask
from trainkit.training.step import fresh_model
from trainkit.training.task import Task

BUDGETS = "budgets.json"  # in a checkpoint


@dataclass(frozen=True)
class SiteData:
    tasks: dict[str, Task]  # by the site's name
    revisions: list[str]  # of the files in federated.site_paths


def read_sites(experiment: Experiment) -> SiteData:
    config, rules = experiment.config, experiment.config.job
    if rules.site_paths == []:
        raise InputError("This job's data is at its sites. To continue it, start `trainkit serve coordinator`.")
    if terms_of(config):
        require_extra("privacy", "A job with secure aggregation or differential privacy")
    if rules.privacy:
        refuse_batch_statistics(experiment.task.build_model())
    paths = rules.site_paths or []
    read = [_read(experiment, path) for path in paths]
    if len(read) > 1:
        tasks, stems = [one.task for one in read], [Path(path).name.partition(".")[0][:60] for path in paths]
    else:
        skew = DEFAULT_LABEL_SKEW if rules.label_skew is None else rules.label_skew
        tasks, stems = split_into_sites(read[0] if read else experiment.prepared, rules.volunteers, skew), []
    numbered = [f"site-{number + 1}" for number in range(len(tasks))]
    names = rules.sites or (stems if len(set(stems) - {""}) == len(tasks) else numbered)
    return SiteData(dict(zip(names, tasks, strict=True)), [one.revision for one in read])


def _read(experiment: Experiment, path: str) -> PreparedTask:
    config = experiment.config
    own = dict.fromkeys(["sha256", "labels", "val_path", "val_labels", "val_size"]) | {"path": path}
    data, rules = config.data.model_copy(update=own), config.job.model_copy(update={"site_paths": None})
    config = config.model_copy(update={"data": data, "federated": rules})
    return read_site(config, experiment.prepared.assets, experiment.task.build_model)


class SiteSimulation(Simulation):
    def __init__(self, job: Job, data: SiteData) -> None:
        config, runtime = job.setup.config, job.setup.runtime
        if job.run.manifest["job"].get("site_revisions", data.revisions) != data.revisions:
            raise InputError(
                "The files in federated.site_paths have changed, and a run's data cannot. Start a new run."
            )
        budgets = files.read_json(job.job_state.checkpoint.path / BUDGETS).get("sites", {})
        self._sites = [
            Site(name, task, fresh_model(task, config.seed), config, runtime, SiteState(history=budgets.get(name, [])))
            for name, task in data.tasks.items()
        ]
        super().__init__(job, [site.volunteer for site in self._sites])
        self._turns = min(job.rules.k, len(self._sites))
        for site in self._sites:
            if site.key:
                job.sites.update(site.name, key=site.key, examples=site.task.train_size)
        job.regroup()
        self._report_scores()

    def run_round(self, progress: Progress, after_step: Callable[[], None]) -> None:
        super().run_round(progress, after_step)
        self._report_scores()

    def describe(self) -> None:
        """Print the sites' latest scores."""
        for row in self._job.sites.table():
            values = {name: value for name, value in row.items() if isinstance(value, float)}
            shown = "".join(f"  {name} {value:.4f}" for name, value in values.items())
            say(f"site   {row['site']}  {row['examples']:,} examples{shown}")

    def _report_scores(self) -> None:
        current = self._job.job_state
        for site in self._sites:
            sums = site.score(current.weights)[1]
            report = {"weights_sha256": current.sha256, "examples": site.task.train_size, "epsilon": site.epsilon}
            record_scores(self._job, site.name, Scores.model_validate(report | {"sums": sums}))

    def _train(self, number: int, shard: int, repeat: int, after_step: Callable[[], None]) -> tuple[Arrays, float]:
        current = self._job.job_state
        return self._sites[number].train(SiteTurn(current.round, current.weights, self._job.group), after_step)

    def _ticket(self, slot: int, number: int, shard: int) -> TaskTicket:
        ticket, site, group = super()._ticket(slot, number, shard), self._sites[number], self._job.group
        assert ticket.dealt
        claim = {"site": site.name, "examples": site.task.train_size, "group": group and group.id}
        task_id = f"{ticket.task_id}-{group.id[:16]}" if group else ticket.task_id
        return TaskTicket(task_id=task_id, user=site.name, dealt=ticket.dealt.model_copy(update=claim))

    def _save(self, folder: Path) -> None:
        super()._save(folder)
        if self._job.rules.privacy:
            budgets = {site.name: site.state.history for site in self._sites}
            (folder / BUDGETS).write_bytes(files.json_bytes({"schema": 1, "sites": budgets}))
