"""`trainkit learn`: fine-tune a candidate on new and replayed samples, and promote it only if it passes the checks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainkit.base.console import Progress
from trainkit.base.errors import InputError
from trainkit.base.permissions import restrict_like
from trainkit.base.seeding import derive_seed
from trainkit.config.fixed_keys import config_for_other_data
from trainkit.data import order
from trainkit.experiment.load import load
from trainkit.ondevice import promotion, replay
from trainkit.ondevice.candidate import MIN_LR, checked_lr
from trainkit.ondevice.learner_run import LearnerRun, checked_threads
from trainkit.ondevice.origin import Origin
from trainkit.ondevice.promotion import Verdict
from trainkit.ondevice.replay import Split
from trainkit.ondevice.samples import Samples, read_samples, sample_files
from trainkit.runs.folder import RunFolder
from trainkit.tasks.heads.base import sort_keys

HOLD_OUT_EVERY = 10  # one new sample in so many is held out and never trained on, starting with the fifth
NEW_PER_BATCH = 32
REPLAYED_PER_BATCH = (48, 16)  # of the original data, and of the samples learnt earlier
NOISE = 0.6  # the noise's standard deviation, relative to that of the new images
MIN_STEPS = 60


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
        checked_threads(self.threads)
        if self.lr is not None:
            checked_lr(self.lr)

    def for_learner_run(self) -> "LearnOptions":
        """The options for reopening the learner's own run, whose trainable patterns and start are fixed."""
        return replace(self, trainable=None, checkpoint="current")

    def open(self, run: RunFolder) -> LearnerRun:
        return LearnerRun(Origin.of(run, self.checkpoint, self.trainable, self.runs), self.threads)


def learn(source: RunFolder, path: Path, options: LearnOptions, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The samples are read first, so a bad file starts no run."""
    encoding = config_for_other_data(source.config, overrides).data.encoding
    given, unreviewed = read_samples(path, load(source.path, options.checkpoint, device="cpu"), encoding)
    with options.open(source) as run, run.computing():
        restrict_like(run.dir, sample_files(path, encoding))
        parent = run.checkpoint
        earlier = replay.learnt(RunFolder(run.dir), given)
        new = _unseen(given.last_of_each(), earlier.all)
        verdict = promotion.nothing_to_judge()
        if len(new):
            old = replay.original(run.writer, run.candidate.predictor, overrides)
            verdict = _train_and_judge(run, new, old, earlier.without(set(new.hashes())), options)
        counts = {"new": len(new), "unreviewed": unreviewed, "already_learnt": len(given) - len(new)}
        return promotion.report(run, parent, options.tolerance, verdict) | {"samples": counts}


def _train_and_judge(run: LearnerRun, new: Samples, old: Split, earlier: Split, options: LearnOptions) -> Verdict:
    """The candidate is saved if it passes the checks, and dropped if not."""
    new = new[np.argsort(sort_keys(new.targets), kind="stable")]  # so that the held-out part is stratified
    validation_hashes = set(old.held.hashes())
    new, has_fold = new.in_folds_of(old.held)
    is_held_out = (np.arange(len(new)) % HOLD_OUT_EVERY == 4) | (new.among(validation_hashes) & ~has_fold)
    if is_held_out.all():
        raise InputError(
            "All the new samples are in the model's validation set, which is never trained on. Add others."
        )
    new_split = Split(trained=new[~is_held_out], held=new[is_held_out])

    # A review of an original example corrects its label.
    reviewed = earlier.all + new
    old = old.without(set(reviewed.hashes()))
    validation = old.held + reviewed[reviewed.among(validation_hashes)]
    held = {"old": validation, "earlier": earlier.held, "new": new_split.held}
    held = {name: samples for name, samples in held.items() if len(samples)}
    replayed = [samples for samples in (old.trained, earlier.trained) if len(samples)]

    label_problems = [] if options.trust_labels else promotion.label_problems(run.candidate, new)
    verdict = promotion.judge(run, held, lambda: _fit(run, new_split.trained, replayed, options), options.tolerance)
    if reasons := label_problems + verdict["reasons"]:
        run.go_back_to(run.checkpoint)
    else:
        run.candidate.count_samples(len(new), new.inputs.tobytes(), new.targets.tobytes())
        metrics = None if run.candidate.config.is_refit else promotion.checkpoint_metrics(verdict)  # it trained on them
        run.save(metrics=metrics, write_extra=lambda folder: new_split.write(folder / replay.LEARNT))
    return verdict | {"promoted": not reasons, "reasons": reasons, "doubts_labels": bool(label_problems)}


def _fit(run: LearnerRun, new: Samples, replayed: list[Samples], options: LearnOptions) -> None:
    """The learning rate decays linearly, so that the candidate does not end on the noise of its last batches."""
    config = run.candidate.config
    steps = max(MIN_STEPS, math.ceil(options.epochs * len(new) / NEW_PER_BATCH))
    peak_lr = options.lr or config.optim.lr
    seed = derive_seed(config.seed, "learn", run.candidate.step)

    def draw(samples: Samples, count: int, step: int) -> Samples:
        rows, _ = order.batch_indices(seed, step, count, len(samples))
        return samples[rows]

    with Progress("step", steps) as progress:
        for step in range(steps):
            batch = draw(new, min(NEW_PER_BATCH, 2 * len(new)), step)
            batch = _augmented(batch, np.random.default_rng([seed, step]))
            for samples, count in zip(replayed, REPLAYED_PER_BATCH, strict=False):
                batch += draw(samples, count, step)
            lr = max(MIN_LR, peak_lr * min((step + 1) / 10, 1 - step / steps))
            run.train((torch.from_numpy(batch.inputs), torch.from_numpy(batch.targets)), lr)
            progress.advance(1)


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
    height, width = inputs.shape[2:]
    padded = np.pad(inputs, [(0, 0), (0, 0), (1, 1), (1, 1)], "edge")
    corners = rng.integers(3, size=(len(inputs), 2))
    moved = np.stack([image[:, y : y + height, x : x + width] for image, (y, x) in zip(padded, corners, strict=True)])
    noise = NOISE * inputs.std() * rng.standard_normal(moved.shape, np.float32)
    return Samples(moved + noise, samples.targets)
