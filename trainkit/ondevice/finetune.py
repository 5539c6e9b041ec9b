"""`trainkit learn`: fine-tune a candidate on new and replayed samples, and promote it only if it passes the checks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainkit.base import units
from trainkit.base.console import Progress
from trainkit.base.errors import InputError
from trainkit.base.permissions import restrict_like
from trainkit.base.seeding import derive_seed
from trainkit.config.fixed_keys import config_for_other_data
from trainkit.data import order
from trainkit.experiment.load import load
from trainkit.hub.weights import Weights
from trainkit.ondevice import checks, replay
from trainkit.ondevice.learner import Learner
from trainkit.ondevice.outcome import DATA_NAMES, declined_classes
from trainkit.ondevice.replay import Split
from trainkit.ondevice.samples import Samples, read_samples, sample_files
from trainkit.runs.checkpoint import WEIGHTS
from trainkit.runs.folder import RunFolder
from trainkit.tasks.heads.base import MainMetric, sort_keys
from trainkit.tasks.predictor import Predictor

HOLD_OUT_EVERY = 10  # one new sample in so many is held out and never trained on, starting with the fifth
NEW_PER_BATCH, REPLAYED_PER_BATCH = 32, 48  # examples of each in a batch
NOISE = 0.6  # the noise's standard deviation, relative to that of the new images
MIN_STEPS = 60
LOSS_TOLERANCE = 5  # the loss on the original data may rise by this times --tolerance: 0.1 for 0.02
MAX_UNLIKELY_SHARE = 0.6  # the largest share of new labels that the model may find very unlikely
EVAL_BATCH = 500

Score = dict[str, Any]  # the metrics without their `val_`; `examples`; and for a classifier, `by_class`


@dataclass(frozen=True)
class LearnOptions:
    epochs: float = 60.0
    tolerance: float = 0.02  # of accuracy; for a regressor, a share of the target's standard deviation
    lr: float | None = None
    threads: int = 1
    trainable: list[str] | None = None
    checkpoint: str = "default"
    runs: Path | None = None
    trust_labels: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.epochs <= 10_000:
            raise InputError(f"--epochs should be above 0 and at most 10,000, not {self.epochs}.")
        if not 0 <= self.tolerance <= 1:
            raise InputError(f"--tolerance is a share, from 0 to 1: 0.02 is two points. {self.tolerance} is not.")
        checks.checked_threads(self.threads)
        if self.lr is not None:
            checks.checked_lr(self.lr)

    def for_learner_run(self) -> "LearnOptions":
        """The options for reopening the learner's own run, whose trainable patterns and start are fixed."""
        return replace(self, trainable=None, checkpoint="current")

    def open(self, run: RunFolder) -> "SampleLearner":
        options = {name: getattr(self, name) for name in ("trainable", "lr", "threads", "checkpoint", "runs")}
        return SampleLearner(run.path, **options)


def learn(run: RunFolder, path: Path, options: LearnOptions, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The samples are read first, so a bad file starts no run."""
    encoding = config_for_other_data(run.config, overrides).data.encoding
    given, unreviewed = read_samples(path, load(run.path, options.checkpoint, device="cpu"), encoding)
    with options.open(run) as learner:
        restrict_like(learner.run_dir, sample_files(path, encoding))
        return learner.learn(given, unreviewed, options, overrides)


def rejection_reasons(
    before: dict[str, Score], after: dict[str, Score], deployed: Score, tolerance: float, metric: MainMetric
) -> list[str]:
    """Why a candidate is rejected. It is also compared with `deployed`, so that small declines cannot add up."""
    found = []
    for name, score in after.items():
        reference = deployed if name == "old" and metric.worsening(deployed, before[name]) > 0 else before[name]
        slack = max(tolerance, 1 / score["examples"]) if name != "old" and tolerance else tolerance  # allow one example
        if not metric.worsening(reference, score) <= slack + 1e-9:
            now, then = (metric.format(one[metric.key]) for one in (score, reference))
            whose = "for the deployed model" if reference is deployed else "before"
            found.append(f"its {metric.name} on the {DATA_NAMES[name]} is {now}, against {then} {whose}")
    for name, label, reference in declined_classes(before, after, deployed, tolerance):
        (now, count), then = after[name]["by_class"][label], reference["by_class"][label][0]
        whose = "for the deployed model" if reference is deployed else "before"
        found.append(
            f"its recall of the class {label!r} on the {DATA_NAMES[name]} is {now}/{count}, "
            f"against {then}/{count} {whose}"
        )
    loss, lowest = after["old"]["loss"], min(before["old"]["loss"], deployed["loss"])
    if not loss <= lowest + LOSS_TOLERANCE * tolerance:  # wrong labels show here before predictions change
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
        with self._exclusive():
            earlier = replay.learnt(RunFolder(self.run_dir), given)
            new = _unseen(given.last_of_each(), earlier.all)
            counts = {"new": len(new), "unreviewed": unreviewed, "already_learnt": len(given) - len(new)}
            outcome: dict[str, Any] = {"promoted": False, "reasons": [], "before": {}, "after": {}}
            parent = self.generation
            if len(new):
                outcome = self._train_candidate(
                    new, self.original_data(overrides), earlier.without(set(new.hashes())), options
                )
        return self._report(parent, options.tolerance, outcome) | {"samples": counts}

    def _report(self, parent: str, tolerance: float, outcome: dict[str, Any]) -> dict[str, Any]:
        place = {"run_id": self.run_dir.name, "run_dir": str(self.run_dir), "state": "completed"}
        ended = {"generation": self.generation, "parent": parent, "tolerance": tolerance}
        return place | self._checkpoint.result() | ended | outcome

    def original_data(self, overrides: Sequence[str]) -> Split:
        for_new_files = ("data.encoding", "data.decimal", "data.date_order", "data.columns")
        places = [one for one in overrides if not one.startswith(for_new_files)]
        return replay.original(self._writer, self._predictor, places)

    def _train_candidate(self, new: Samples, old: Split, earlier: Split, options: LearnOptions) -> dict[str, Any]:
        new = new[np.argsort(sort_keys(new.targets), kind="stable")]  # so that the held-out part is stratified
        # Samples from the original validation set are never trained on. A review of one corrects its label.
        scored, reviewed = set(old.held.hashes()), earlier.all + new
        is_held_out = (np.arange(len(new)) % HOLD_OUT_EVERY == 4) | new.among(scored)
        if is_held_out.all():
            raise InputError(
                "All the new samples are in the model's validation set, which is never trained on. Add others."
            )
        own, old = Split(new[~is_held_out], new[is_held_out]), old.without(set(reviewed.hashes()))
        held = {"old": old.held + reviewed[reviewed.among(scored)], "earlier": earlier.held, "new": own.held}
        held = {name: samples for name, samples in held.items() if len(samples)}
        label_problems = [] if options.trust_labels else self._label_problems(new)
        replayed = [one for one in (old.trained, earlier.trained) if len(one)]
        outcome = self._judge(held, lambda: self._fit(own.trained, replayed, options), options.tolerance)
        if reasons := label_problems + outcome["reasons"]:
            self._rewind(self._checkpoint)
        else:
            self._count(len(new), new.inputs.tobytes(), new.targets.tobytes())
            self._save(self._revision, self._metrics(outcome), lambda folder: own.write(folder / replay.LEARNT))
        return outcome | {"promoted": not reasons, "reasons": reasons, "doubts_labels": bool(label_problems)}

    def _judge(self, held: dict[str, Samples], make_candidate: Callable[[], None], tolerance: float) -> dict[str, Any]:
        """Score the model before and after it is changed."""
        deployed, before = self._deployed_score(held["old"]), {name: self._score(one) for name, one in held.items()}
        make_candidate()
        after = {name: self._score(one) for name, one in held.items()}
        reasons = rejection_reasons(before, after, deployed, tolerance, self._predictor.head.main_metric())
        return {"promoted": not reasons, "reasons": reasons, "before": before, "after": after, "deployed": deployed}

    @staticmethod
    def _metrics(outcome: dict[str, Any]) -> dict[str, Any]:
        return {f"val_{name}": value for name, value in outcome["after"]["old"].items() if name != "by_class"}

    def _fit(self, new: Samples, replayed: list[Samples], options: LearnOptions) -> None:
        """The learning rate decays linearly, so that the candidate does not end on the noise of its last batches."""
        steps, config = max(MIN_STEPS, math.ceil(options.epochs * len(new) / NEW_PER_BATCH)), self._trainer.config
        peak, seed = self._lr or config.optim.lr, derive_seed(config.seed, "learn", self._step)
        shares = list(
            zip(
                [new, *replayed],
                [min(NEW_PER_BATCH, 2 * len(new)), REPLAYED_PER_BATCH, NEW_PER_BATCH // 2],
                strict=False,
            )
        )
        with Progress("step", steps) as progress:
            for step in range(steps):
                parts = [one[order.batch_indices(seed, step, count, len(one))[0]] for one, count in shares]
                batch = sum(parts[1:], _augmented(parts[0], np.random.default_rng([seed, step])))
                lr = max(checks.LR_RANGE[0], peak * min((step + 1) / 10, 1 - step / steps))
                self._update((torch.from_numpy(batch.inputs), torch.from_numpy(batch.targets)), lr)
                progress.advance(1)

    def _label_problems(self, new: Samples) -> list[str]:
        """Catch systematically wrong labels, such as swapped classes, which would score well on their held-out part."""
        unlikely = int(self._predictor.head.unlikely(self._outputs(new), torch.from_numpy(new.targets)).sum())
        if len(new) < 10 or unlikely <= MAX_UNLIKELY_SHARE * len(new):
            return []
        return [f"the model finds {unlikely:,} of the {len(new):,} labels very unlikely, so they may be wrong"]

    def _score(self, samples: Samples, weights: Weights | None = None) -> Score:
        head = self._predictor.head
        sums = head.measure(self._outputs(samples, weights), torch.from_numpy(samples.targets))
        sums = {name: value if isinstance(value, list) else float(value) for name, value in sums.items()}
        score = {name.removeprefix("val_"): value for name, value in head.figures(sums).items()}
        by_class = head.recalls(sums)
        return score | {"examples": len(samples)} | ({"by_class": by_class} if by_class else {})

    @torch.no_grad()
    def _outputs(self, samples: Samples, weights: Weights | None = None) -> torch.Tensor:
        """The candidate's outputs, or those of the model with other `weights`."""
        parts, others = [], dict(weights or {})
        for inputs in torch.from_numpy(samples.inputs).split(EVAL_BATCH):
            with self._keeping_buffers() as model:
                parts.append(torch.func.functional_call(model, others, inputs))
        return torch.cat(parts)

    def _deployed_score(self, samples: Samples) -> Score:
        store = RunFolder(self.run_dir).store
        (first := store.lineage()[-1]).check(store.binding)
        return self._score(samples, Weights.in_files(first.path / WEIGHTS))


def _unseen(given: Samples, known: Samples) -> Samples:
    """A sample that comes again with another label is new."""
    labels = dict(zip(known.hashes(), known.targets.tolist(), strict=True))
    pairs = zip(given.hashes(), given.targets.tolist(), strict=True)
    return given[np.array([labels.get(key) != target for key, target in pairs], bool)]


def _augmented(samples: Samples, rng: np.random.Generator) -> Samples:
    """Shift images by up to a pixel and add noise, so that a few hundred of them generalise better."""
    inputs = samples.inputs
    if inputs.ndim != 4 or min(inputs.shape[2:]) < 16:
        return samples
    padded, (height, width) = np.pad(inputs, [(0, 0), (0, 0), (1, 1), (1, 1)], "edge"), inputs.shape[2:]
    corners = rng.integers(3, size=(len(inputs), 2))
    moved = np.stack([one[:, y : y + height, x : x + width] for one, (y, x) in zip(padded, corners, strict=True)])
    return Samples(moved + NOISE * inputs.std() * rng.standard_normal(moved.shape, np.float32), samples.targets)
