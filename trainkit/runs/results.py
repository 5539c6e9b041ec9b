"""A model's result in plain words, for its report and the dashboard; and results.json, which keeps the evidence.

A `report` is as `eval --json` prints it.
"""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from trainkit.base import units
from trainkit.base.files import read_json
from trainkit.runs.folder import RunFolder
from trainkit.runs.metrics import BASELINE, COUNTS, LOSS, Metric, headline_metric, metric_named

FILE = "results.json"
SCHEMA = 1
RARE = 0.2  # the share of the examples below which a class matters more than the accuracy shows

Report = Mapping[str, Any]


def stored_report(run: RunFolder) -> dict[str, Any] | None:
    """Of a completed run's checkpoint that commands use. A run without results.json has only figures and intervals."""
    figures = run.parent or run.figures
    if run.manifest.get("state") != "completed" or figures.get(LOSS.name) is None:
        return None
    evidence = read_json(run.path / FILE)
    is_current = evidence.get("schema") == SCHEMA and evidence.get("attempts") == run.scores.get("attempts")
    scores = {"intervals": run.scores.get("intervals", {}), "warnings": run.scores.get("warnings", [])}
    return scores | (evidence if is_current else {}) | figures


def measures(report: Report, declared: Sequence[Metric]) -> list[dict[str, str]]:
    """Each metric in words. The headline comes first, and the loss last."""
    headline = headline_metric(report, declared).name
    names = [name for name, value in report.items() if name.startswith("val_") and isinstance(value, int | float)]
    names = [name for name in names if name not in (*COUNTS, "val_step") and not name.startswith(BASELINE)]
    rows = []
    for name in sorted(names, key=lambda name: (name != headline, name == LOSS.name)):
        metric = metric_named(name, declared)
        baseline = report.get(name.replace("val_", BASELINE))
        rows.append(
            {
                "name": name,
                "title": metric.format().strip(),
                "value": metric.number(report[name]),
                "interval": " to ".join(map(metric.number, report.get("intervals", {}).get(name, []))),
                "baseline": "" if baseline is None else metric.number(baseline),
                "meaning": metric.meaning or metric_named(name).meaning,
            }
        )
    return rows


def lead(report: Report, declared: Sequence[Metric]) -> str:
    """A few sentences on how good the model is."""
    metric = headline_metric(report, declared)
    own = measures(report, declared)[0]
    words = [metric.headline.replace("{}", f"{own['value']} {report.get('unit', '')}".strip())]
    if own["interval"]:
        words.append(f"On more data of the same kind, expect {own['interval']}.")
    if own["baseline"]:
        words.append(f"Always guessing {metric.baseline} gives {own['baseline']}.")
    if "val_baseline_acc" in report and 1 < len(report.get("per_class", {})) <= 1 / RARE:
        label, rarest = min(report["per_class"].items(), key=lambda item: item[1]["support"])
        if 0 < rarest["support"] < RARE * report["val_examples"] and report["val_baseline_acc"] > 0.5:
            found = f"{rarest['recall']:.0%}" if rarest["recall"] else "none"
            words.append(f"What matters more: of the {rarest['support']:,} that are “{label}”, it finds {found}.")
    return " ".join(words)


def truth_and_answer(example: Mapping[str, Any]) -> tuple[str, str]:
    """Of one of a report's `worst`, in words."""

    def shown(value: Any) -> str:
        if isinstance(value, list):
            named = (item if isinstance(item, str) else f"“{item['text']}” ({item['label']})" for item in value)
            return ", ".join(named) or ("no entity" if "entities" in example else "no tag")
        return value if isinstance(value, str) else units.significant(value)

    said = shown(next(example[name] for name in ("label", "labels", "value", "entities", "text") if name in example))
    return shown(example["true"]), said + (f" ({example['confidence']:.0%})" if "confidence" in example else "")


def place_of(example: Mapping[str, Any]) -> str:
    """Its file and line, or an image's folder and file."""
    return str(example.get("file") or PurePath(example["input"]).name)
