"""A search: Optuna's Gaussian-process sampler proposes settings, and successive halving pauses the weak ones early.

It keeps no state. The sampler is seeded, and is told only what the runs' folders hold. So the same command proposes
the same settings again, finds their runs, and goes on from the first that is unfinished.
"""

import itertools
import math
import os
import random
import statistics
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from trainkit.base import console, files
from trainkit.base.errors import InputError, suggestion
from trainkit.config.changes import value_at
from trainkit.config.load import config_files, load_config
from trainkit.config.schema import Config
from trainkit.config.yaml_text import dump_yaml
from trainkit.runs.sweeps import Dropped
from trainkit.studies import sweep
from trainkit.studies.compare import Comparison
from trainkit.studies.grid import Axes
from trainkit.studies.ranges import Range, number_at
from trainkit.studies.trials.runner import Runner
from trainkit.studies.trials.trial import Trial

RANDOM_SETTINGS = 5  # the first ones. The sampler needs their scores to start from.
# At this fraction of its steps, a setting goes on if it is in this top fraction of all that have got so far.
RUNGS = ((1 / 4, 1 / 2), (1 / 2, 1 / 4))
MAX_NEIGHBOURS = 500  # that are tried in place of a proposal that is invalid, or has been run


@dataclass
class Candidate:
    """One setting, with a trial for each of its seeds and folds."""

    proposal: optuna.Trial
    values: dict[str, str]  # of the searched keys, as overrides
    trials: list[Trial]
    scores: list[float] = field(default_factory=list)  # at each rung that it has reached; lower is better


class Search:
    def __init__(
        self, config: Path, axes: Axes, ranges: dict[str, Range], runner: Runner, rank_by: str | None, folds: int | None
    ) -> None:
        self.candidates: list[Candidate] = []
        self._config = config
        self._axes = axes
        self._ranges = ranges
        self._runner = runner
        self._rank_by = rank_by
        self._folds = folds
        self._printed: set[str] = set()  # what reading the data has said
        self._space = {
            key: _distribution(ranges[key]) if key in ranges else CategoricalDistribution(list(dict.fromkeys(values)))
            for key, values in axes.items()
            if key in ranges or (len(values) > 1 and key != "seed")
        }
        if not self._space:
            raise InputError("There is nothing to search. Give a key a range, as in optim.lr=1e-4..1e-1, or a list.")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with warnings.catch_warnings(action="ignore"):  # that it is experimental
            sampler = optuna.samplers.GPSampler(seed=0, n_startup_trials=RANDOM_SETTINGS)
        self._study = optuna.create_study(sampler=sampler)
        self._enqueue_configs_own_values()

    @property
    def trials(self) -> list[Trial]:
        return [trial for candidate in self.candidates for trial in candidate.trials]

    @property
    def rank_by(self) -> str:
        return self._rank_by or sweep.shared_metric(self.candidates[0].trials if self.candidates else [])

    def run(self, count: int, jobs: int) -> int:
        """Try `count` settings, `jobs` at a time. Returns the signal that stopped the search, or 0."""
        for key in self._space:
            console.say(f"search {key}: {self._ranges.get(key) or ', '.join(self._axes[key])}")
        while (first := len(self.candidates)) < count:
            last = min(count, max(RANDOM_SETTINGS, first + jobs))
            while len(self.candidates) < last and (candidate := self._propose()):
                self.candidates.append(candidate)
            if batch := self.candidates[first:]:
                numbers = f"settings {first + 1} to" if len(batch) > 1 else "setting"
                console.say(f"\n{numbers} {len(self.candidates)} of {count}")
                if signal := self._run_batch(batch):
                    return signal
            if len(self.candidates) < last:
                console.say(f"No other valid setting was found, so the search ends after {len(self.candidates)}.")
                break
        return 0

    def rank_of_own_setting(self, comparison: Comparison) -> int | None:
        """The row, from 1, that has the config's own values. None if the search does not include them."""
        own = self.trials[0].run if self._starts_from_config and self.trials else None
        return next((rank for rank, group in enumerate(comparison.groups, 1) if own in group.runs), None)

    def write_best(self, comparison: Comparison) -> Path | None:
        """Write the best setting's config, if any setting has finished."""
        if not comparison.best:
            return None
        by_run = {trial.run.path: candidate for candidate in self.candidates for trial in candidate.trials if trial.run}
        fixed = {key: values[0] for key, values in self._axes.items() if key != "seed"}
        return write_best_config(self._config, fixed | by_run[comparison.best.runs[0].path].values)

    def _enqueue_configs_own_values(self) -> None:
        """They are the first setting, as far as the search includes them. So it shows what it has gained."""
        fixed = [f"{key}={values[0]}" for key, values in self._axes.items() if key not in self._space]
        config = load_config(self._config, fixed).to_dict()
        own: dict[str, Any] = {}
        for key in self._space:
            if bounds := self._ranges.get(key):
                value = number_at(config, key)
                if value is not None and bounds.low <= value <= bounds.high:
                    own[key] = value
                continue
            for text in self._axes[key]:
                with suppress(InputError):  # it may be valid only with other keys
                    with_choice = load_config(self._config, [*fixed, f"{key}={text}"]).to_dict()
                    if value_at(with_choice, key) == value_at(config, key):
                        own[key] = text
        self._starts_from_config = own.keys() == self._space.keys()
        self._study.enqueue_trial(own)

    def _propose(self) -> Candidate | None:
        with warnings.catch_warnings(action="ignore"):  # that it takes an infinite score as the worst finite one
            proposal = self._study.ask(self._space)
        refusal = None
        for params in self._neighbours(proposal.params):
            values = {
                key: self._ranges[key].text(value) if key in self._ranges else value for key, value in params.items()
            }
            if any(values == other.values for other in self.candidates):
                continue
            try:
                chosen = {key: [value] for key, value in values.items()}
                configs = sweep.configs_of(self._config, self._axes | chosen, self._rank_by, named=values)
            except InputError as error:  # such as a width that the heads do not divide
                refusal = error
                continue
            if params != proposal.params:
                self._study.tell(proposal, state=TrialState.FAIL)
                self._study.enqueue_trial(params)
                proposal = self._study.ask(self._space)
            return Candidate(proposal, values, self._plan(configs))
        if refusal and not self.candidates:
            raise refusal
        return None

    def _neighbours(self, params: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The proposal itself, and then random settings ever further from it."""
        yield params
        draws = random.Random(len(self.candidates))
        for radius in (number / MAX_NEIGHBOURS for number in range(MAX_NEIGHBOURS)):
            yield {
                key: self._ranges[key].near(value, draws.uniform(-radius, radius))
                if key in self._ranges
                else draws.choices([value, draws.choice(self._axes[key])], [1 - radius, radius])[0]
                for key, value in params.items()
            }

    def _plan(self, configs: list[tuple[str, Config]]) -> list[Trial]:
        """Evaluating more often changes no weight, except through `patience`."""
        trials = sweep.plan(configs, self._runner, self._folds, config_files(self._config), self._printed)
        for trial in trials:
            train = trial.config["train"]
            often = max(1, train["steps"] // 4)
            if not (train.get("patience") or "train.eval_every" in self._axes or "federated" in trial.config):
                train["eval_every"] = min(train["eval_every"] or often, often)
        return trials

    def _run_batch(self, batch: list[Candidate]) -> int:
        going_on = batch
        for rung, (fraction, kept) in enumerate(RUNGS):
            if signal := self._train(going_on, fraction):
                return signal
            for candidate in going_on:
                candidate.scores.append(self._score(candidate))
            scores = sorted(candidate.scores[rung] for candidate in self.candidates if len(candidate.scores) > rung)
            worst = scores[math.ceil(len(scores) * kept) - 1] if scores else math.inf
            for candidate in going_on:
                if worst < candidate.scores[rung] < math.inf:
                    self._drop(candidate, scores, math.ceil(len(scores) * kept))
            going_on = [candidate for candidate in going_on if math.inf > candidate.scores[rung] <= worst]
        for candidate in batch:  # not the final score, which too few settings have
            self._study.tell(candidate.proposal, candidate.scores[-1])
        return self._train(going_on, 1)

    def _drop(self, candidate: Candidate, scores: list[float], kept: int) -> None:
        """`scores` are those of all settings at its last rung, the best first."""
        criterion = sweep.criterion_of(candidate.trials, self.rank_by)
        score = candidate.scores[-1]
        for trial in candidate.trials:
            rank = scores.index(score) + 1
            trial.dropped = Dropped(trial.stop_at, criterion.name, criterion.sign * score, rank, len(scores), kept)
        self._sweep.remember(candidate.trials)

    @cached_property
    def _sweep(self) -> sweep.Sweep:
        title = sweep.title_of(self._config, self._axes, self._folds)
        return sweep.Sweep.of(title, self.trials[0], self.rank_by, is_search=True)

    def _train(self, candidates: list[Candidate], fraction: float) -> int:
        trials = [trial for candidate in candidates for trial in candidate.trials]
        for trial in trials:
            trial.stop_at = _evaluation_near(fraction, trial.config)
        purpose = f" to {fraction:.0%} of the steps" if fraction < 1 else " to the end"
        return sweep.run_all(trials, self._runner, self._sweep, purpose) if trials else 0

    def _score(self, candidate: Candidate) -> float:
        """The mean over its seeds and folds. It is infinite if one has diverged or failed."""
        criterion = sweep.criterion_of(candidate.trials, self.rank_by)
        scores = []
        for trial in candidate.trials:
            if (score := trial.score(criterion.name)) is None:
                _check_has_metric(trial, criterion.name)
                return math.inf
            scores.append(score)
        return criterion.sign * statistics.fmean(scores)


def _distribution(bounds: Range) -> BaseDistribution:
    if bounds.is_whole:
        return IntDistribution(int(bounds.low), int(bounds.high), log=bounds.is_log)
    return FloatDistribution(bounds.low, bounds.high, log=bounds.is_log)


def _evaluation_near(fraction: float, config: dict[str, Any]) -> int | None:
    """The step nearest to that fraction of a run at which it is evaluated. None stands for the last step."""
    rounds = value_at(config, "federated.rounds")
    last = rounds or config["train"]["steps"]
    every = 1 if rounds else config["train"]["eval_every"]
    step: int = every and every * max(1, round(fraction * last / every))
    return step if fraction < 1 and 0 < step < last else None


def _check_has_metric(trial: Trial, metric: str) -> None:
    if trial.run and trial.is_finished and not trial.has_diverged:
        known = {name for row in trial.run.metrics() for name in row if name.startswith("val_") or name == "loss"}
        if metric not in known:
            raise InputError(
                f"These runs have no {metric}.{suggestion(metric, known)} "
                f"Choose with --metric: {', '.join(sorted(known))}."
            )


def write_best_config(config: Path, overrides: dict[str, str]) -> Path:
    """A file that extends `config`, beside it if that folder can be written to. No other file is replaced."""
    config = config.expanduser()
    folder = config.parent if os.access(config.parent, os.W_OK) else Path()
    loaded = load_config(config, [f"{key}={value}" for key, value in overrides.items()]).to_dict()
    keys = {key: value_at(loaded, key) for key in overrides if key != "name"}
    if "federated" in keys:  # in a file, null makes a job
        keys["federated"] = keys["federated"] or False
    document = {"extends": config.name if folder == config.parent else str(config.absolute()), **keys}
    content = f"# The best setting that `trainkit sweep` found.\n{dump_yaml(document)}".encode()
    paths = (folder / f"{config.stem}_best{f'_{n}' if n > 1 else ''}.yaml" for n in itertools.count(1))
    path = next(path for path in paths if not path.exists() or path.read_bytes() == content)
    files.write_bytes(path, content)
    return path
