"""What the Results tab shows of a completed run, and what a sweep's page shows of its trials."""

from pathlib import Path
from typing import Any

from trainkit.base.errors import InputError
from trainkit.config.changes import value_at
from trainkit.runs import sweeps
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import command
from trainkit.runs.metrics import COUNTS, headline_metric
from trainkit.runs.results import lead, measures, place_of, stored_report, truth_and_answer
from trainkit.studies import table, verdicts
from trainkit.studies.compare import compare
from trainkit.studies.group import shown

_EVIDENCE = ("labels", "per_class", "confusion", "confusions", "thresholds", "points")


def run_results(run: RunFolder) -> dict[str, Any] | None:
    run = _unchanged_source(run) or run
    if (report := stored_report(run)) is None:
        return None
    declared = run.declared_metrics
    before = {own["name"]: own["value"] for own in measures(report.get("before", {}), declared)}
    test = run.scores.get("test", {})
    on_test = {own["name"]: own["value"] for own in measures(test.get("figures", {}), declared)}
    examples = [(own, name == "worst") for name in ("worst", "hardest") for own in report.get(name, [])]
    return {
        "lead": lead(report, declared),
        "headline": headline_metric(report, declared).name,
        "measures": [
            own | {"before": before.get(own["name"], ""), "test": on_test.get(own["name"], "")}
            for own in measures(report, declared)
        ],
        "warnings": report["warnings"],
        "step": run.figures.get("val_step"),
        "counts": {name.removeprefix("val_"): report[name] for name in COUNTS if name in report},
        "split": run.split_description,
        "target": value_at(run.config, "data.label"),
        "parent": run.parent.get("run_id"),
        "report_command": None if run.parent else command("eval", run.path, "--report", "report.html"),
        **{name: report[name] for name in _EVIDENCE if name in report},
        "examples": [
            own
            | dict(zip(("truth", "answer"), truth_and_answer(own), strict=True))
            | {"input": place_of(own), "is_wrong": is_wrong}
            for own, is_wrong in examples
        ],
    }


def _unchanged_source(run: RunFolder) -> RunFolder | None:
    """A learner that has learnt nothing yet has its source's model, and so its evidence and its warnings."""
    if run.kind != "learner":
        return None
    source = RunFolder(run.path.parent / run.manifest["learner"]["source"]["run_id"])
    in_use = (own.store.default() for own in (run, source))
    ours, theirs = (checkpoint and checkpoint.info().get("weights_sha256") for checkpoint in in_use)
    return source if ours and ours == theirs else None


def sweep_results(sweep_id: str, paths: list[Path]) -> dict[str, Any] | None:
    """None if no run is a trial of it."""
    members = {path: own for path in sorted(paths) if (own := sweeps.memberships(path).get(sweep_id))}
    if not members:
        return None
    membership = next(iter(members.values()))
    found = {"title": membership.title, "is_search": membership.is_search}
    try:
        comparison = compare(list(map(RunFolder, members)), membership.metric)
    except InputError as error:
        return found | {"problem": str(error)}
    keys = comparison.chosen_keys
    rows = [
        {
            "runs": [run.id for run in group.counted.values() or group.runs],
            "settings": [group.settings[key] for key in keys],
            "shown": [shown(group.settings[key]) for key in keys],
            "value": group.mean,
            "std": group.spread,
            "stopped_at": group.paused_at,
            "is_best": group is comparison.best,
            "is_dropped": bool(group.dropped),
            "outcome": table.verdict_text(group, comparison.groups[0]),
        }
        for group in comparison.groups
    ]
    return found | {
        "metric": comparison.metric,
        "higher_is_better": comparison.higher_is_better,
        "keys": keys,
        "rows": rows,
        "lead": " ".join(verdicts.winner(comparison) or verdicts.verdicts(comparison)),
        "notes": verdicts.unfinished(comparison),
        "warnings": comparison.warnings,
        "method": table.method(comparison),
    }
