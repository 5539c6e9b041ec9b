"""The result of `learn`, as sentences and as a table, for both the terminal and the review page.

The table holds every score that the sentences cite.
"""

from collections.abc import Iterator
from typing import Any

from trainkit.base import units
from trainkit.tasks.heads.base import MainMetric

DATA_NAMES = {"old": "original data", "earlier": "earlier samples", "new": "new samples"}
RECALL_TOLERANCE = 10  # one class's recall may fall by this times --tolerance, or by one example


def declined_classes(
    before: dict[str, Any], after: dict[str, Any], deployed: dict[str, Any], tolerance: float
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The classes whose recall fell too far, each as: the data's name, the class, and the score that was better."""
    for name, score in after.items():
        references = [before[name], deployed] if name == "old" else [before[name]]
        for label, (right, count) in score.get("by_class", {}).items():
            reference = max(references, key=lambda one: one["by_class"][label][0])
            if reference["by_class"][label][0] - right > max(1, RECALL_TOLERANCE * tolerance * count) + 1e-9:
                yield name, label, reference


def score_table(outcome: dict[str, Any], metric: MainMetric) -> list[list[str]]:
    """The first row is the heading."""
    before, after, deployed = outcome["before"], outcome["after"], outcome.get("deployed")
    rows = [_row(DATA_NAMES[name], before[name], after[name], metric) for name in before]
    if deployed and deployed != before["old"]:
        rows.insert(1, _row("original data, against the deployed model", deployed, after["old"], metric))
    for name, label, reference in declined_classes(before, after, deployed or before["old"], outcome["tolerance"]):
        (then, count), now = reference["by_class"][label], after[name]["by_class"][label][0]
        shares = [metric.format(right / count) for right in (then, now)]
        rows.append([f"{DATA_NAMES[name]}, class {label}", f"{count:,}", *shares, "", ""])
    columns = [f"{name} {when}" for name in (metric.name, "loss") for when in ("before", "after")]
    return [["held-out data", "examples", *columns], *rows]


def explanation(outcome: dict[str, Any], metric: MainMetric, rerun: str) -> list[str]:
    """Sentences on why the candidate was promoted or not. `rerun` says where flags go: "run it again with"."""
    sentences = _why_promoted(outcome, metric) if outcome["promoted"] else _why_not_promoted(outcome, rerun)
    if "new" not in outcome["before"] and "device" not in outcome:
        sentences.append("With fewer than five new samples, none of them was held out.")
    return sentences


def _row(name: str, before: dict[str, float], after: dict[str, float], metric: MainMetric) -> list[str]:
    main = [metric.format(one[metric.key]) for one in (before, after)]
    return [name, f"{before['examples']:,}", *main, *(units.number(one["loss"], 3) for one in (before, after))]


def _why_promoted(outcome: dict[str, Any], metric: MainMetric) -> list[str]:
    sentences, tolerance, subject = [], outcome["tolerance"], metric.name.capitalize()
    verb, past = ("fall", "fell") if metric.metric.higher_is_better else ("rise", "rose")
    for name, before in outcome["before"].items():
        if (worsening := metric.worsening(before, after := outcome["after"][name])) <= 0:
            continue
        if worsening <= tolerance + 1e-9:
            allowance = f"which is within the tolerance of {metric.format_change(tolerance * metric.scale)}"
        else:
            allowance = f"which is one example of {before['examples']:,}, and one is allowed"
        was, now = (metric.format(one[metric.key]) for one in (before, after))
        sentences.append(f"{subject} on the {DATA_NAMES[name]} {past} from {was} to {now}, {allowance}.")
    return sentences or [f"{subject} did not {verb} on any of the held-out data."]


def _why_not_promoted(outcome: dict[str, Any], rerun: str) -> list[str]:
    sentences = [f"{reason[0].upper()}{reason[1:]}." for reason in outcome["reasons"]]
    if "device" in outcome:
        advice = (
            "Check the device's labels, and mix original examples into its batches. --tolerance allows a larger loss."
        )
        return [*sentences[:3], f"The model is as it was. {advice}"]
    doubts_labels = outcome.get("doubts_labels", False)
    flags = ["--trust-labels"] if doubts_labels else []
    if len(outcome["reasons"]) > len(flags):
        flags.append(f"a --tolerance above {outcome['tolerance']:g}")
    return [*sentences, f"The model is as it was. Check the labels. If they are right, {rerun} {' and '.join(flags)}."]
