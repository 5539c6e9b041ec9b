"""Running a set of experiments, each as an ordinary run in a process of its own.

A sweep keeps no state. It recognises a trial's run by its config, data and code.
"""

import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainkit.base import console, units
from trainkit.base.credentials import masked_value
from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_json
from trainkit.base.signals import StopSignals
from trainkit.config.data import DataConfig
from trainkit.config.load import load_config
from trainkit.config.objectives import NEEDED_REPLIES, is_reference_score
from trainkit.config.schema import Config
from trainkit.runs import sweeps
from trainkit.runs.folder import UNTRUSTED, RunFolder
from trainkit.runs.locate import command
from trainkit.runs.metrics import LOSS, Metric, ranking_metric
from trainkit.runs.mirrors.notice import mirror_notice
from trainkit.studies import grid
from trainkit.studies.group import criterion_in
from trainkit.studies.trials.runner import Job, Runner
from trainkit.studies.trials.trial import Trial
from trainkit.studies.trials.trust import own_code

LOOK_EVERY = 1.0  # seconds


@dataclass(frozen=True)
class Sweep:
    """What each trial's run records of it, so that the dashboard can show them as one thing."""

    id: str
    title: str
    is_search: bool
    rank_by: str

    @staticmethod
    def of(title: str, first: Trial, rank_by: str, is_search: bool = False) -> "Sweep":
        """The same command on the same data and code has the same id."""
        return Sweep(sha256_json([title, first.identity, is_search])[:16], title, is_search, rank_by)

    def remember(self, trials: Iterable[Trial]) -> None:
        for trial in trials:
            if trial.run:
                membership = sweeps.Membership(self.title, self.is_search, self.rank_by, trial.dropped)
                sweeps.remember(trial.run.path, self.id, membership)


def title_of(config: Path, axes: grid.Axes, folds: int | None) -> str:
    arguments = (f"{key}={','.join(str(masked_value(key, value)) for value in values)}" for key, values in axes.items())
    return " ".join([config.name, *arguments, *([f"--folds {folds}"] if folds else [])])


def configs_of(
    config: Path, axes: grid.Axes, rank_by: str | None, named: Collection[str] = ()
) -> list[tuple[str, Config]]:
    """Each combination's label and config. The label has the keys that vary, and those in `named`."""
    found = []
    for values in grid.trials(axes):
        one = load_config(config, [f"{key}={value}" for key, value in values.items()])
        varied = {key: masked_value(key, value) for key, value in values.items() if len(axes[key]) > 1 or key in named}
        label = " ".join(f"{key}={value}" for key, value in varied.items()) or one.name
        suffix = [
            f"{key.rpartition('.')[2]}-{Path(value).name}"
            for key, value in varied.items()
            if key not in ("seed", "name")
        ]
        one.name = "_".join([one.name, *suffix])[:200]
        if one.task_kind == "chat" and one.train.eval_replies is None and is_reference_score(rank_by):
            one.train.eval_replies = NEEDED_REPLIES  # so that every trial has the score, on the same prompts
        found.append((label, one))
    return found


def configs_of_runs(runs: list[RunFolder]) -> list[tuple[str, Config]]:
    """To train them again on folds."""
    for run in runs:
        if not run.can_resume or run.parent:
            raise InputError(
                f"{run.id} is a refit, or was not trained from a config, so it cannot have folds. Name other runs."
            )
        if (run.path / UNTRUSTED).exists():
            raise InputError(
                f"{run.id} came from a mirror. If you trust it: {command('eval', run.path, '--trust-code')}"
            )
    return [(f"{run.manifest['name']} seed={run.manifest['seed']}", load_config(run.config)) for run in runs]


def plan(
    configs: list[tuple[str, Config]],
    runner: Runner,
    folds: int | None = None,
    config_files: Sequence[Path] = (),
    printed: set[str] | None = None,
) -> list[Trial]:
    """Check every trial as `run` would, data and model included, before any of them starts."""
    if len(configs) * (folds or 1) > grid.MAX_TRIALS:
        raise InputError(f"With its folds, that is more than {grid.MAX_TRIALS:,} trials. Use fewer.")
    trials: dict[str, Trial] = {}
    with console.once_each(printed), console.Progress("checking", len(configs)) as progress:
        for label, config in configs:
            try:
                checked = _on_folds(label, config, runner, folds) if folds else [_checked(label, config, runner)]
            except InputError as error:
                raise InputError(f"{label}: {error}") from None
            for trial in checked:
                trial.config_files = config_files
                trials.setdefault(trial.identity, trial)
            progress.advance(1)
    return list(trials.values())


def criterion_of(trials: list[Trial], rank_by: str) -> Metric:
    return ranking_metric(rank_by, [metric for trial in trials for metric in trial.declared_metrics])


def shared_metric(trials: list[Trial]) -> str:
    """What a sweep ranks by without --metric: the train.metric of its trials, if they agree."""
    names = {criterion_in(trial.config) for trial in trials}
    return names.pop() if len(names) == 1 else LOSS.name


def run_all(trials: list[Trial], runner: Runner, sweep: Sweep, purpose: str = "") -> int:
    """Run every trial to its end or its `stop_at`. Returns the signal that stopped it, or 0."""
    metric = criterion_of(trials, sweep.rank_by).name
    runner.finder.find(trials)
    sweep.remember(trials)
    waiting = [trial for trial in trials if not trial.is_finished]
    running: list[Job] = []
    room = runner.prepare(waiting)
    looked_at = time.monotonic()
    console.say(f"{units.plural(len(trials), 'trial')}{purpose}, {len(trials) - len(waiting):,} already done")
    with StopSignals() as signals, console.Progress("trials", len(trials), len(trials) - len(waiting)) as progress:
        while running or (waiting and not signals.received):
            for job in running if signals.received else ():
                job.ask_to_pause()
            for job in [job for job in running if job.has_ended()]:
                running.remove(job)
                goes_on = job.collect()
                sweep.remember([job.trial])
                if goes_on:
                    waiting.insert(0, job.trial)
                    continue
                progress.advance(1)
                console.say(f"[{progress.done}/{len(trials)}] {job.trial.label}: {job.trial.outcome(metric)}")
            ready = (trial for trial in waiting if not trial.is_held)
            if len(running) < room and not signals.received and (trial := next(ready, None)):
                waiting.remove(trial)
                running.append(runner.launch(trial, sweep.remember))
                continue
            if time.monotonic() - looked_at > LOOK_EVERY:
                if waiting and not (running or signals.received) and (held := waiting[0].run):
                    runner.say_once(f"Waiting for the process that has {held.id}.")
                looked_at = time.monotonic()
                room = runner.look_around()
            progress.update(progress.done, f"{len(running)} {runner.running_word}")
            time.sleep(0.05)
    return signals.received


def _checked(label: str, config: Config, runner: Runner) -> Trial:
    from trainkit.experiment import run_data
    from trainkit.experiment.build import new_experiment

    experiment = new_experiment(config, runner.root)
    on_gpu = runner.check(experiment)
    inputs = experiment.inputs
    if config.mirror:  # a trial's own output is not shown
        is_copied = run_data.is_copied(inputs.sources)
        console.say(
            mirror_notice(config.mirror, run_data.summary(inputs.sources), is_copied, experiment.prepared.assets)
        )
    return Trial(
        label,
        experiment.config.to_dict(),
        experiment.assets.dataset_revision,
        [inputs.code.sha256 if inputs.code else None, *sorted(own.sha256 for own in inputs.functions.values())],
        own_code(experiment),
        on_gpu,
        experiment.task.declared_metrics,
    )


def _on_folds(label: str, config: Config, runner: Runner, folds: int) -> list[Trial]:
    """The first fold fixes the keys that follow from the data, such as the steps, so that all folds share them."""
    if "folds" not in DataConfig.KINDS[config.data.kind]:
        raise InputError("--folds is not for a language model. Leave it out, and compare seeds: seed=0,1,2")
    if config.federated:
        raise InputError("--folds is not for a federated job. Sweep its config with federated=false.")
    config.data.folds, config.data.fold = folds, 0
    first = _checked(f"{label} fold=0", config, runner)
    others = (load_config(first.config, {"data.fold": fold}) for fold in range(1, folds))
    return [first, *(_checked(f"{label} fold={one.data.fold}", one, runner) for one in others)]
