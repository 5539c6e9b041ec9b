"""Training a federated job with simulated volunteers, for `run` and `resume`."""

from contextlib import suppress

from trainkit.base import units
from trainkit.base.console import Progress, say
from trainkit.base.errors import InputError
from trainkit.base.signals import StopSignals
from trainkit.experiment.build import Experiment
from trainkit.federated.rounds.job import Job
from trainkit.federated.rounds.setup import job_manifest, job_setup
from trainkit.federated.simulation.sites import SiteSimulation, read_sites
from trainkit.federated.simulation.volunteers import Simulation
from trainkit.launch.attempt import Attempt
from trainkit.runs import requests
from trainkit.runs.checkpoints.checkpoint import Checkpoint
from trainkit.runs.manifest import Manifest
from trainkit.runs.run import RunWriter
from trainkit.training.evaluate import Interrupted
from trainkit.training.ranks import Ranks


class LocalJobAttempt(Attempt):
    """An attempt whose steps are rounds, trained by simulated volunteers in this process."""

    def __init__(
        self, experiment: Experiment, ranks: Ranks, checkpoint: Checkpoint | None, stop_at: int | None
    ) -> None:
        if ranks.size > 1:
            raise InputError("A job's local volunteers take turns in one process. Run it without --nproc or torchrun.")
        super().__init__(experiment, ranks, checkpoint, stop_at)
        self._setup = job_setup(experiment, self.runtime)
        self._sites = read_sites(experiment) if self.config.job.local_data else None

    def manifest_entries(self) -> Manifest:
        return job_manifest(self._setup, {"site_revisions": self._sites.revisions} if self._sites else {})

    def train(self, run: RunWriter | None, signals: StopSignals) -> tuple[bool, int]:
        assert run, "a job has one rank"
        job = Job(run, self._setup, self.mirror)
        simulation = SiteSimulation(job, self._sites) if self._sites else Simulation(job)

        def answer(request: requests.Message) -> requests.Message:
            if request["do"] != "close":
                raise InputError(f"{job.run.run_id} is running. Stop it first: trainkit pause {job.run.run_id}")
            if request["round"] == job.state.round:
                job.close("command")
            return {"status": "running"}

        def check_in() -> None:
            requests.answer_all(job.run.dir, answer)
            if signals.received or job.run.take_pause():
                raise Interrupted

        with Progress("round", job.rules.rounds, job.state.round) as progress, suppress(Interrupted):
            while not job.is_done and job.state.round != self.stop_at:
                simulation.run_round(progress, check_in)
                state = job.state.progress
                progress.update(state.step)
                job.run.set_status(seconds_left=progress.seconds_left)
                loss, mark = units.number(state.metrics["val_loss"]), "  (best)" if state.is_best else ""
                say(f"round {state.step - 1:,}  val_loss {loss}{mark}")
        if isinstance(simulation, SiteSimulation):
            simulation.describe()
        return job.is_done, signals.received

    def describe(self) -> str:
        rules = self.config.job
        who = f"local volunteers, on {rules.shards} shards"
        if self._sites:
            who = f"simulated sites, with {sum(task.train_size for task in self._sites.tasks.values()):,} examples"
        return (
            f"{super().describe()}\n"
            f"job    {rules.rounds:,} rounds of {rules.local_steps:,} steps by {rules.k} of {rules.volunteers} {who}, "
            f"combined by {'secure aggregation' if rules.secure_aggregation else rules.aggregator}"
        )
