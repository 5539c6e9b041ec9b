"""The result of `learn`, as sentences and as a table, for both the terminal and the review page.

The table holds every score that the sentences cite.
"""

from typing import Any

from trainkit.base import units
from trainkit.ondevice.promotion import DATA_NAMES, declined_classes
from trainkit.tasks.heads.base import MainMetric


def score_table(outcome: dict[str, Any], metric: MainMetric) -> list[list[str]]:
    """The first row is the heading."""
    before = outcome["before"]
    after = outcome["after"]
    deployed = outcome["deployed"]
    rows = [_row(DATA_NAMES[name], before[name], after[name], metric) for name in before]
    if deployed != before["old"]:
        rows.insert(1, _row("original data, against the deployed model", deployed, after["old"], metric))
    for name, label, reference in declined_classes(before, after, deployed, outcome["tolerance"]):
        right_before, count = reference["by_class"][label]
        right_after, _ = after[name]["by_class"][label]
        shares = [metric.format(right_before / count), metric.format(right_after / count)]
        rows.append([f"{DATA_NAMES[name]}, class {label}", f"{count:,}", *shares, "", ""])
    columns = [f"{name} {when}" for name in (metric.name, "loss") for when in ("before", "after")]
    if outcome.get("trained_on_original"):
        rows = [[row[0].replace("original data", "original data (trained on)"), *row[1:]] for row in rows]
    return [["held-out data", "examples", *columns], *rows]


def explanation(outcome: dict[str, Any], metric: MainMetric, rerun: str) -> list[str]:
    """Sentences on why the candidate was promoted or not. `rerun` says where flags go: "run it again with"."""
    sentences = _why_promoted(outcome, metric) if outcome["promoted"] else _why_not_promoted(outcome, rerun)
    if "new" not in outcome["before"] and "device" not in outcome:
        sentences.append("With fewer than five new samples, none of them was held out.")
    return sentences


def _row(name: str, before: dict[str, float], after: dict[str, float], metric: MainMetric) -> list[str]:
    main = [metric.format(score[metric.key]) for score in (before, after)]
    losses = [units.number(score["loss"], 3) for score in (before, after)]
    return [name, f"{before['examples']:,}", *main, *losses]


def _why_promoted(outcome: dict[str, Any], metric: MainMetric) -> list[str]:
    tolerance = outcome["tolerance"]
    subject = metric.name[0].upper() + metric.name[1:]  # `capitalize` would turn F1 into f1
    verb, past = ("fall", "fell") if metric.metric.higher_is_better else ("rise", "rose")
    sentences = []
    for name, before in outcome["before"].items():
        after = outcome["after"][name]
        worsening = metric.worsening(before, after)
        if worsening <= 0:
            continue
        if worsening <= tolerance + 1e-9:
            allowance = f"which is within the tolerance of {metric.format_change(tolerance * metric.scale)}"
        else:
            allowance = f"which is one example of {before['examples']:,}, and one is allowed"
        was = metric.format(before[metric.key])
        now = metric.format(after[metric.key])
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
