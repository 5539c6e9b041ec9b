"""Scoring a candidate on held-out data, and the checks that it must pass to become the current checkpoint."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from trainkit.base import units
from trainkit.hub.weights import Weights
from trainkit.ondevice.candidate import Candidate
from trainkit.ondevice.learner_run import LearnerRun
from trainkit.ondevice.samples import Samples
from trainkit.runs.checkpoints.checkpoint import WEIGHTS, Checkpoint
from trainkit.runs.folder import RunFolder
from trainkit.tasks.heads.base import MainMetric

DATA_NAMES = {"old": "original data", "earlier": "earlier samples", "new": "new samples"}
LOSS_TOLERANCE = 5  # the loss on the original data may rise by this times --tolerance: 0.1 for 0.02
RECALL_TOLERANCE = 10  # one class's recall may fall by this times --tolerance, or by one example
MAX_UNLIKELY_SHARE = 0.6  # the largest share of new labels that the model may find very unlikely
EVAL_BATCH = 500

Score = dict[str, Any]  # the metrics without their `val_`; `examples`; and for classes or tags, `by_class`
Verdict = dict[str, Any]  # `promoted`, `reasons`, and the scores `before`, `after` and `deployed`


def judge(run: LearnerRun, held: dict[str, Samples], change: Callable[[], None], tolerance: float) -> Verdict:
    """Score the candidate before and after `change` changes it. `held` has the keys of `DATA_NAMES`."""
    candidate = run.candidate
    deployed = _score(candidate, held["old"], _deployed_weights(RunFolder(run.dir)))
    before = {name: _score(candidate, samples) for name, samples in held.items()}
    change()
    after = {name: _score(candidate, samples) for name, samples in held.items()}
    reasons = rejection_reasons(before, after, deployed, tolerance, candidate.predictor.head.main_metric())
    return {"promoted": not reasons, "reasons": reasons, "before": before, "after": after, "deployed": deployed}


def nothing_to_judge() -> Verdict:
    return {"promoted": False, "reasons": [], "before": {}, "after": {}}


def checkpoint_metrics(verdict: Verdict) -> dict[str, Any]:
    """What a promoted checkpoint records: its score on the original data."""
    return {f"val_{name}": value for name, value in verdict["after"]["old"].items() if name != "by_class"}


def report(run: LearnerRun, parent: Checkpoint, tolerance: float, verdict: Verdict) -> dict[str, Any]:
    """What `learn --json` prints. `parent` was the current checkpoint before."""
    return {
        "run_id": run.dir.name,
        "run_dir": str(run.dir),
        "state": "completed",
        **run.checkpoint.result(),
        "generation": run.checkpoint.name,
        "parent": parent.name,
        "tolerance": tolerance,
        **({"trained_on_original": True} if run.candidate.config.is_refit else {}),
        **verdict,
    }


def label_problems(candidate: Candidate, new: Samples) -> list[str]:
    """Catch systematically wrong labels, such as swapped classes, which would score well on their held-out part."""
    head = candidate.predictor.head
    unlikely = int(head.unlikely(_outputs(candidate, new), torch.from_numpy(new.targets)).sum())
    if len(new) < 10 or unlikely <= MAX_UNLIKELY_SHARE * len(new):
        return []
    return [f"the model finds {unlikely:,} of the {len(new):,} labels very unlikely, so they may be wrong"]


def rejection_reasons(
    before: dict[str, Score], after: dict[str, Score], deployed: Score, tolerance: float, metric: MainMetric
) -> list[str]:
    """Why a candidate is rejected. It is also compared with `deployed`, so that small declines cannot add up."""

    def whose(reference: Score) -> str:
        return "for the deployed model" if reference is deployed else "before"

    reasons = []
    for name, score in after.items():
        reference = deployed if name == "old" and metric.worsening(deployed, before[name]) > 0 else before[name]
        slack = max(tolerance, 1 / score["examples"]) if name != "old" and tolerance else tolerance  # allow one example
        if not metric.worsening(reference, score) <= slack + 1e-9:
            reasons.append(
                f"its {metric.name} on the {DATA_NAMES[name]} is {metric.format(score[metric.key])}, "
                f"against {metric.format(reference[metric.key])} {whose(reference)}"
            )
    for name, label, reference in declined_classes(before, after, deployed, tolerance):
        right, count = after[name]["by_class"][label]
        right_before, _ = reference["by_class"][label]
        reasons.append(
            f"its recall of the class {label!r} on the {DATA_NAMES[name]} is {right}/{count}, "
            f"against {right_before}/{count} {whose(reference)}"
        )
    loss = after["old"]["loss"]
    lowest = min(before["old"], deployed, key=lambda score: score["loss"])
    if not loss <= lowest["loss"] + LOSS_TOLERANCE * tolerance:  # wrong labels show here before predictions change
        reasons.append(
            f"its loss on the {DATA_NAMES['old']} is {units.number(loss, 3)}, "
            f"against {lowest['loss']:.3f} {whose(lowest)}"
        )
    return reasons


def declined_classes(
    before: dict[str, Score], after: dict[str, Score], deployed: Score, tolerance: float
) -> Iterator[tuple[str, str, Score]]:
    """The classes whose recall fell too far, each as: the data's name, the class, and the score that was better."""
    for name, score in after.items():
        references = [before[name], deployed] if name == "old" else [before[name]]
        for label, (right, count) in score.get("by_class", {}).items():
            best = max(references, key=lambda reference: reference["by_class"][label][0])
            lost = best["by_class"][label][0] - right
            if lost > max(1, RECALL_TOLERANCE * tolerance * count) + 1e-9:
                yield name, label, best


def _score(candidate: Candidate, samples: Samples, weights: Mapping[str, Tensor] | None = None) -> Score:
    head = candidate.predictor.head
    measured = head.measure(_outputs(candidate, samples, weights), torch.from_numpy(samples.targets))
    score = {name.removeprefix("val_"): value for name, value in head.figures(measured).items()}
    score["examples"] = len(samples)
    if by_class := head.recalls(measured):
        score["by_class"] = by_class
    return score


def _outputs(candidate: Candidate, samples: Samples, weights: Mapping[str, Tensor] | None = None) -> Tensor:
    batches = torch.from_numpy(samples.inputs).split(EVAL_BATCH)
    return torch.cat([candidate.outputs((inputs,), weights) for inputs in batches])


def _deployed_weights(run: RunFolder) -> dict[str, Tensor]:
    first = run.store.lineage()[-1]
    first.check(run.store.binding)
    return dict(Weights.in_files(first.path / WEIGHTS))
