"""`trainkit learn`: train a candidate on new samples among old ones, and promote it only if it passes the checks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainkit.base import units
from trainkit.base.console import Progress
from trainkit.base.errors import InputError
from trainkit.base.seeding import derive_seed
from trainkit.config.fixed_keys import config_for_other_data
from trainkit.data import order
from trainkit.experiment.load import load
from trainkit.hub.weights import Weights
from trainkit.ondevice import checks, replay
from trainkit.ondevice.learner import Learner
from trainkit.ondevice.outcome import DATA_NAMES
from trainkit.ondevice.replay import Split
from trainkit.ondevice.samples import Samples, read_samples
from trainkit.runs.checkpoint import WEIGHTS
from trainkit.runs.folder import RunFolder
from trainkit.tasks.supervised import MainMetric, Predictor

HELD_BACK = 10  # one new sample in so many is held back, and never trains; the first is the fifth
NEW, REPLAYED = 32, 48  # examples of each in a batch
NOISE = 0.6  # of the new pictures' own deviation
FEWEST_STEPS = 60
LOSS_TOLERANCE = 5  # nats of loss on old data for each unit of accuracy: 0.1 for two points
DOUBTED = 0.6  # the share of new labels that the model may find very unlikely
SCORED_AT_ONCE = 500

Score = dict[str, float]  # the metrics without their `val_`, and `examples`


@dataclass(frozen=True)
class LearnOptions:
    epochs: float = 60.0
    tolerance: float = 0.02  # of accuracy
    lr: float | None = None
    threads: int = 1
    trainable: list[str] | None = None
    checkpoint: str = "current"
    runs: Path | None = None
    trust_labels: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.epochs <= 10_000:
            raise InputError(f"--epochs should be above 0 and at most 10,000, not {self.epochs}.")
        if not 0 <= self.tolerance <= 1:
            raise InputError(f"--tolerance is a share, from 0 to 1: 0.02 is two points. {self.tolerance} is not.")
        checks.checked_threads(self.threads)
        if self.lr is not None:
            checks.checked_rate(self.lr)

    def going_on(self) -> "LearnOptions":
        """For the learner's own run, which has its contract and its start."""
        return replace(self, trainable=None, checkpoint="current")

    def open(self, run: RunFolder) -> "SampleLearner":
        options = {name: getattr(self, name) for name in ("trainable", "lr", "threads", "checkpoint", "runs")}
        return SampleLearner(run.path, **options)


def learn(run: RunFolder, path: Path, options: LearnOptions, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The samples are read first, so a bad file starts no run."""
    encoding = config_for_other_data(run.config, overrides).data.encoding
    given, unreviewed = read_samples(path, load(run.path, options.checkpoint, device="cpu"), encoding)
    with options.open(run) as learner:
        return learner.learn(given, unreviewed, options, overrides)


def objections(
    before: dict[str, Score], after: dict[str, Score], first: Score, tolerance: float, metric: MainMetric
) -> list[str]:
    """Why a candidate is worse. `first` is the deployed model's score on old data, so small losses cannot add up."""
    found = []
    for name, score in after.items():
        was = first if name == "old" and metric.worsening(first, before[name]) > 0 else before[name]
        slack = max(tolerance, 1 / score["examples"]) if name != "old" and tolerance else tolerance  # one of a handful
        if not metric.worsening(was, score) <= slack + 1e-9:
            now, then = (metric.format(one[metric.key]) for one in (score, was))
            whose = "for the deployed model" if was is first else "before"
            found.append(f"its {metric.name} on the {DATA_NAMES[name]} is {now}, against {then} {whose}")
    loss, lowest = after["old"]["loss"], min(before["old"]["loss"], first["loss"])
    if not loss <= lowest + LOSS_TOLERANCE * tolerance:  # wrong labels show here before they flip answers
        whose = "before" if lowest == before["old"]["loss"] else "for the deployed model"
        found.append(f"its loss on the {DATA_NAMES['old']} is {units.number(loss, 3)}, against {lowest:.3f} {whose}")
    return found


class SampleLearner(Learner):
    """A learner that takes a whole file of rows or images with their labels."""

    @property
    def _predictor(self) -> Predictor:
        assert isinstance(self._loaded, Predictor)
        return self._loaded

    def learn(self, given: Samples, unreviewed: int, options: LearnOptions, overrides: Sequence[str]) -> dict[str, Any]:
        with self._turn():
            earlier = replay.learnt(RunFolder(self.run_dir), given)
            new = _unseen(given.last_of_each(), earlier.all)
            counts = {"new": len(new), "unreviewed": unreviewed, "already_learnt": len(given) - len(new)}
            outcome: dict[str, Any] = {"promoted": False, "reasons": [], "before": {}, "after": {}}
            parent = self.generation
            if len(new):
                outcome = self._try(new, self.remember(overrides), earlier.without(set(new.hashes())), options)
        place = {"run_id": self.run_dir.name, "run_dir": str(self.run_dir), "state": "completed"}
        ended = {"generation": self.generation, "parent": parent, "tolerance": options.tolerance, "samples": counts}
        return place | self._checkpoint.result() | ended | outcome

    def remember(self, overrides: Sequence[str]) -> Split:
        places = [one for one in overrides if not one.startswith(("data.encoding", "data.decimal"))]  # of new files
        return replay.original(self._writer, self._predictor, places)

    def _try(self, new: Samples, old: Split, earlier: Split, options: LearnOptions) -> dict[str, Any]:
        new = new[np.argsort(new.targets, kind="stable")]  # so that every class gives its share
        # The old validation set never trains, though the inbox may hold some of it. A review corrects its labels.
        scored, reviewed = set(old.held.hashes()), earlier.all + new
        is_held = (np.arange(len(new)) % HELD_BACK == 4) | new.among(scored)
        if is_held.all():
            raise InputError("All the new samples are in the model's validation set, which never trains. Add others.")
        own, old = Split(new[~is_held], new[is_held]), old.without(set(reviewed.hashes()))
        held = {"old": old.held + reviewed[reviewed.among(scored)], "earlier": earlier.held, "new": own.held}
        held = {name: samples for name, samples in held.items() if len(samples)}
        first, before = self._first_score(held["old"]), {name: self._score(samples) for name, samples in held.items()}
        doubts = [] if options.trust_labels else self._doubts(new)
        self._fit(own.trained, [one for one in (old.trained, earlier.trained) if len(one)], options)
        after = {name: self._score(samples) for name, samples in held.items()}
        if reasons := doubts + objections(
            before, after, first, options.tolerance, self._predictor.objective.describe().main_metric
        ):
            self._rewind(self._checkpoint)
        else:
            self._count(len(new), new.inputs.tobytes(), new.targets.tobytes())
            metrics = {f"val_{name}": value for name, value in after["old"].items()}
            self._save(self._revision, metrics, lambda folder: own.write(folder / replay.LEARNT))
        scores = {"before": before, "after": after, "deployed": first}
        return {"promoted": not reasons, "reasons": reasons, "doubts_labels": bool(doubts), **scores}

    def _fit(self, new: Samples, replayed: list[Samples], options: LearnOptions) -> None:
        """The rate falls to nothing, so that the candidate does not end on the noise of its last batches."""
        steps, config = max(FEWEST_STEPS, math.ceil(options.epochs * len(new) / NEW)), self._trainer.config
        peak, seed = self._lr or config.optim.lr, derive_seed(config.seed, "learn", self._step)
        shares = list(zip([new, *replayed], [min(NEW, 2 * len(new)), REPLAYED, NEW // 2], strict=False))
        with Progress("step", steps) as progress:
            for step in range(steps):
                parts = [one[order.draw(seed, step, count, len(one))[0]] for one, count in shares]
                batch = sum(parts[1:], _varied(parts[0], np.random.default_rng([seed, step])))
                rate = max(checks.RATES[0], peak * min((step + 1) / 10, 1 - step / steps))
                self._update((torch.from_numpy(batch.inputs), torch.from_numpy(batch.targets)), rate)
                progress.advance(1)

    def _doubts(self, new: Samples) -> list[str]:
        """Labels that are wrong by a rule can be learnt, and then score well on their own held-out part."""
        unlikely = int(self._predictor.objective.unlikely(self._outputs(new), torch.from_numpy(new.targets)).sum())
        if len(new) < 10 or unlikely <= DOUBTED * len(new):
            return []
        return [f"the model finds {unlikely:,} of the {len(new):,} labels very unlikely, as it would wrong ones"]

    def _score(self, samples: Samples, weights: Weights | None = None) -> Score:
        objective = self._predictor.objective
        sums = objective.measure(self._outputs(samples, weights), torch.from_numpy(samples.targets))
        metrics = objective.metrics({name: float(value) for name, value in sums.items()})
        return {name.removeprefix("val_"): value for name, value in metrics.items()} | {"examples": len(samples)}

    @torch.no_grad()
    def _outputs(self, samples: Samples, weights: Weights | None = None) -> torch.Tensor:
        """By the candidate, or by other `weights`."""
        parts, others = [], dict(weights or {})
        for inputs in torch.from_numpy(samples.inputs).split(SCORED_AT_ONCE):
            with self._keeping_buffers() as model:
                parts.append(torch.func.functional_call(model, others, inputs))
        return torch.cat(parts)

    def _first_score(self, samples: Samples) -> Score:
        store = RunFolder(self.run_dir).store
        (first := store.lineage()[-1]).check(store.binding)
        return self._score(samples, Weights.in_files(first.path / WEIGHTS))


def _unseen(given: Samples, known: Samples) -> Samples:
    """A sample that comes again with another label is new."""
    labels = dict(zip(known.hashes(), known.targets.tolist(), strict=True))
    pairs = zip(given.hashes(), given.targets.tolist(), strict=True)
    return given[np.array([labels.get(key) != target for key, target in pairs], bool)]


def _varied(samples: Samples, draws: np.random.Generator) -> Samples:
    """Pictures are moved by up to a pixel and made noisy, so that a few hundred teach more than themselves."""
    inputs = samples.inputs
    if inputs.ndim != 4 or min(inputs.shape[2:]) < 16:
        return samples
    padded, (height, width) = np.pad(inputs, [(0, 0), (0, 0), (1, 1), (1, 1)], "edge"), inputs.shape[2:]
    corners = draws.integers(3, size=(len(inputs), 2))
    moved = np.stack([one[:, y : y + height, x : x + width] for one, (y, x) in zip(padded, corners, strict=True)])
    return Samples(moved + NOISE * inputs.std() * draws.standard_normal(moved.shape, np.float32), samples.targets)
