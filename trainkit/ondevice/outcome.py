"""What `learn` came to, in words and as a table, for the terminal and the review page alike.

The table holds every score that the words cite.
"""

from typing import Any

from trainkit.base import units

DATA_NAMES = {"old": "original data", "earlier": "earlier samples", "new": "new samples"}
HEADING = ["held-out data", "examples", "accuracy before", "accuracy after", "loss before", "loss after"]


def score_rows(outcome: dict[str, Any]) -> list[list[str]]:
    rows = [_row(DATA_NAMES[name], before, outcome["after"][name]) for name, before in outcome["before"].items()]
    deployed = outcome.get("deployed")
    if deployed and deployed != outcome["before"]["old"]:
        rows.insert(1, _row("original data, against the deployed model", deployed, outcome["after"]["old"]))
    return rows


def explanation(outcome: dict[str, Any], rerun: str) -> list[str]:
    """Sentences on why the candidate was promoted or not. `rerun` says where flags go: "run it again with"."""
    sentences = _why_promoted(outcome) if outcome["promoted"] else _why_not_promoted(outcome, rerun)
    if "new" not in outcome["before"]:
        sentences.append("With fewer than five new samples, none of them was held out.")
    return sentences


def _row(name: str, before: dict[str, float], after: dict[str, float]) -> list[str]:
    accuracies, losses = (
        (f"{one['acc']:.1%}" for one in (before, after)),
        (f"{one['loss']:.3f}" for one in (before, after)),
    )
    return [name, f"{before['examples']:,}", *accuracies, *losses]


def _why_promoted(outcome: dict[str, Any]) -> list[str]:
    sentences, tolerance = [], outcome["tolerance"]
    for name, before in outcome["before"].items():
        was, now = before["acc"], outcome["after"][name]["acc"]
        if now >= was:
            continue
        if was - now <= tolerance + 1e-9:
            allowance = f"which is within the tolerance of {_points(tolerance)}"
        else:
            allowance = f"which is one example of {before['examples']:,}, and one is allowed"
        sentences.append(f"Accuracy on the {DATA_NAMES[name]} fell from {was:.1%} to {now:.1%}, {allowance}.")
    return sentences or ["Accuracy did not fall on any of the held-out data."]


def _why_not_promoted(outcome: dict[str, Any], rerun: str) -> list[str]:
    sentences = [f"{reason[0].upper()}{reason[1:]}." for reason in outcome["reasons"]]
    doubts_labels = outcome.get("doubts_labels", False)
    flags = ["--trust-labels"] if doubts_labels else []
    if len(outcome["reasons"]) > len(flags):
        flags.append(f"a --tolerance above {outcome['tolerance']:g}")
    return [*sentences, f"The model is as it was. Check the labels. If they are right, {rerun} {' and '.join(flags)}."]


def _points(share: float) -> str:
    points = round(100 * share, 6)
    return units.plural(int(points), "point") if points == int(points) else f"{points:g} points"
