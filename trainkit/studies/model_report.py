"""One model's result as a page that needs no other file, for a reader who knows no machine learning."""

from collections.abc import Mapping, Sequence
from html import escape
from pathlib import PurePath
from typing import Any

from trainkit.base import units
from trainkit.base.console import command_line
from trainkit.experiment.evaluate import Scored
from trainkit.runs.metrics import COUNTS
from trainkit.runs.results import Report, lead, measures, place_of, truth_and_answer
from trainkit.studies import model_charts
from trainkit.studies.html import charts, document, marked, table, tag, warning
from trainkit.tasks.heads.classes import THRESHOLD_ADVICE
from trainkit.tasks.predictor import Predictor

MAX_MATRIX = 12  # classes. With more, the commonest confusions are listed.
MAX_LISTED = 15  # columns
SHOWN_CHARACTERS = 400  # of a text with entities
SHOWN_COLUMNS = 3  # of a row that the model got wrong
_MEASURE_COLUMNS = {
    "title": "Measure",
    "value": "Model",
    "interval": "95% interval",
    "baseline": "Constant guess",
    "meaning": "Meaning",
}


def page(scored: Scored, report: Report, data_name: str | None) -> str:
    """`data_name` is the file that was scored, unless that is the validation set."""
    loaded = scored.loaded
    name = loaded.run.manifest["name"] if loaded.run else PurePath(loaded.name).name
    label = scored.config.data.label
    parts = [
        *(warning(text.replace(THRESHOLD_ADVICE, "Choose one below.")) for text in report["warnings"]),
        *_result(scored, report),
        *_thresholds(report, name),
        *_classes(report),
        *_calibration(report),
        *_number(scored, report),
        *_importance(report),
        *_mistakes(report),
        tag("h2", "How it was tested"),
        *(tag("p", words) for words in _method(scored, report, data_name)),
    ]
    return document(f"How well {name} predicts {label}" if label else f"How well {name} does", parts)


def _result(scored: Scored, report: Report) -> list[str]:
    declared = scored.task.declared_metrics
    found = measures(report, declared)
    columns = {key: title for key, title in _MEASURE_COLUMNS.items() if any(own[key] for own in found)}
    rows = [[own[key] for key in columns] for own in found]
    rule = scored.loaded.head.decision_rule() if isinstance(scored.loaded, Predictor) else ""
    return [
        tag("p", f"{lead(report, declared)} {rule}".strip(), "lead"),
        table([[*columns.values()], *rows], "stacked"),
    ]


def _thresholds(report: Report, model_name: str) -> list[str]:
    if not (curves := report.get("thresholds")):
        return []
    parts = [
        tag("h2", "Choosing a threshold"),
        tag(
            "p",
            "The model gives each example a probability, and flags those above a threshold. A lower threshold finds "
            "more, and raises more false alarms. Pick the row whose misses and false alarms you can best afford.",
        ),
    ]
    for number, (label, rows) in enumerate(curves.items()):
        support = (
            report["per_class"][label]["support"]
            if label
            else sum(own["support"] for own in report["per_class"].values())
        )
        title = f"Flagging “{label}”" if label else "All tags together"
        title += f": {support:,} to find in {units.plural(report['val_examples'], 'example')}"
        lines = [
            [
                f"{row['threshold']:g}",
                f"{row['right']:,}\N{NO-BREAK SPACE}({_share(row['recall'])})",
                f"{row['flagged'] - row['right']:,}",
                _share(row["precision"]),
            ]
            for row in rows
            if row["flagged"] or row["threshold"] <= 0.5
        ]
        body = table([["Threshold", "Found", "False alarms", "Flags that are right"], *lines])
        best = max(rows, key=lambda row: row["right"] / max(1, row["flagged"] + support))["threshold"]
        doubt = f" With only {support} to find, the rows near it may be as good." if support < 100 else ""
        option = f"{label}={best:g}" if label else f"{best:g}"
        usage = tag("p", f"{best:g} balances the two best (by F1).{doubt} To use it:")
        usage += tag("pre", command_line("trainkit", "predict", model_name, "FILE", "--threshold", option))
        if number:
            parts.append(f"<details>{tag('summary', title)}{body}{usage}</details>")
        else:
            chart = charts([model_charts.by_threshold(rows)])
            parts += [tag("h3", title), f'<div class="beside">{body}{chart}</div>', usage]
    return parts


def _classes(report: Report) -> list[str]:
    if "per_class" not in report:
        return []
    rows = [
        [label, f"{own['support']:,}", _share(own["recall"]), _share(own["precision"]), _share(own["f1"])]
        for label, own in report["per_class"].items()
    ]
    heading = ["Label", "Examples", "Found (recall)", "Right (precision)", "F1"]
    parts = [tag("h2", "Each label"), table([heading, *rows])]
    if "confusions" not in report:
        return parts
    parts.append(tag("h2", "What it confuses"))
    if len(report["labels"]) <= MAX_MATRIX:
        words = "Each row is the truth, and each column is the model's answer. Green cells are right."
        return [*parts, tag("p", words), _matrix(report["labels"], report["confusion"])]
    mixed = [[true, said, f"{count:,}"] for true, said, count in report["confusions"]]
    return [*parts, table([["Truth", "The model's answer", "Examples"], *mixed]) if mixed else tag("p", "Nothing.")]


def _matrix(labels: Sequence[str], confusion: list[list[int]]) -> str:
    lines = ["".join(tag("th", label) for label in ("", *labels))]
    for true, (label, counts) in enumerate(zip(labels, confusion, strict=True)):
        shades = [
            f"rgb({'40 160 90' if said == true else '220 70 50'} / {0.55 * count / max(1, sum(counts)):.2f})"
            for said, count in enumerate(counts)
        ]
        cells = (f'<td style="background: {shade}">{count:,}</td>' for shade, count in zip(shades, counts, strict=True))
        lines.append(tag("th", label) + "".join(cells))
    rows = "".join(f"<tr>{line}</tr>" for line in lines)
    return f'<div class="rows" tabindex="0"><table class="matrix">{rows}</table></div>'


def _calibration(report: Report) -> list[str]:
    if not (curve := report.get("calibration")):
        return []
    of = f"of “{curve['label']}”" if "label" in curve else "that it gives"
    words = (
        f"Of the examples for which the probability {of} is 30%, about 30% should come true. Each point is a set of "
        "examples with similar probabilities. If its bar reaches the dashed line, they can be taken at face value."
    )
    return [tag("h2", "Can its probabilities be trusted?"), tag("p", words), charts([model_charts.calibration(curve)])]


def _number(scored: Scored, report: Report) -> list[str]:
    if not (values := scored.loaded.against_truth(scored.sums)):
        return []
    words = "Each point is an example. On the dashed line, the model is exactly right. Above it, it is too high."
    if "range_coverage" in report and scored.split != "val":  # the ranges are fitted on the validation set
        words += (
            " Each prediction comes with a range that should hold the true value nine times in ten. "
            f"Here it does for {_share(report['range_coverage'])} of the examples."
        )
    figures = model_charts.against_truth(*values, scored.config.data.label)
    return [tag("h2", "Predictions against the truth"), tag("p", words), charts(figures)]


def _importance(report: Report) -> list[str]:
    if not (importance := report.get("importance")):
        return []
    largest = max(*importance.values(), 0.05)
    lines = [
        f'<tr>{tag("td", name)}<td>{max(0, growth):+.1%}</td><td><div style="width: {max(0, growth) / largest:.1%}">'
        "</div></td></tr>"
        for name, growth in list(importance.items())[:MAX_LISTED]
    ]
    words = (
        "How much the model's error grows when a column's values are shuffled among the examples. This shows what the "
        "model relies on, and not what causes what. Columns that say the same thing can each seem unimportant."
    )
    if len(importance) > MAX_LISTED:
        words += f" These are the first {MAX_LISTED} of {len(importance):,}."
    return [tag("h2", "Which columns matter"), tag("p", words), f'<table class="bars">{"".join(lines)}</table>']


def _mistakes(report: Report) -> list[str]:
    if not (mistakes := report.get("worst")):
        return []
    ranked = list(report.get("importance", {}))
    cards = []
    for mistake in mistakes:
        true, said = truth_and_answer(mistake)
        row = mistake.get("row", {})
        names = sorted(row, key=lambda name: ranked.index(name) if name in ranked else 0)[:SHOWN_COLUMNS]
        place = place_of(mistake)
        picture = f'<img src="{escape(mistake["image"])}" alt="">' if "image" in mistake else ""
        lines = [tag("b", f"Truth: {true}"), tag("span", f"Model: {said}")]
        lines += [tag("span", f"Before fine-tuning: {mistake['base']}")] if "base" in mistake else []
        if "entities" in mistake:
            lines = _marked_texts(mistake)
        lines += [tag("small", f"Prompt: {mistake['prompt'][-600:]}")] if "prompt" in mistake else []
        lines += [tag("small", words[:300]) for words in (*(f"{name}: {row[name]}" for name in names), place)]
        cards.append(f"<li>{picture}<div>{''.join(lines)}</div></li>")
    words = "Look at these first: a wrong label in the data often shows up here."
    return [tag("h2", "Where it is furthest off"), tag("p", words), f'<ol class="cards">{"".join(cards)}</ol>']


def _marked_texts(mistake: Mapping[str, Any]) -> list[str]:
    """The text with its true entities, and with the model's. A long one is shown around their first difference."""
    true, said = ({(e["start"], e["end"], e["label"]) for e in mistake[side]} for side in ("true", "entities"))
    start = max(0, min(true ^ said)[0] - SHOWN_CHARACTERS // 2)
    shown = slice(start, start + SHOWN_CHARACTERS)
    sides = {"Truth": true, "Model": said}
    return [
        f"<p>{tag('b', name)} {marked(mistake['text'], own, true & said, shown)}</p>" for name, own in sides.items()
    ]


def _method(scored: Scored, report: Report, data_name: str | None) -> list[str]:
    run = scored.loaded.run
    amount = next((f"{report[name]:,} {name.removeprefix('val_')}" for name in COUNTS if name in report), "examples")
    amount = units.plural(report["val_replies"], "prompt") if "val_replies" in report else amount
    amount += f", each looked for among {report['val_documents']:,} documents," if "val_documents" in report else ""
    if data_name:
        sentences = [f"The model was scored on {amount} from {PurePath(data_name).name}."]
    else:
        how = run.split_description if run else ""
        sentences = [
            f"The model was scored on {amount} that it was not trained on{f', split off {how}' if how else ''}. "
            "They also serve to choose the model and any calibration, so the figures are slightly optimistic."
        ]
    sentences.append(
        f"The intervals show how much chance matters with {scored.spread.groups:,} {scored.spread.unit}. "
        "They do not cover data that differs from this, such as that of another season or another site."
    )
    origin = f"step {report['step']:,} of the run {run.id}" if run else PurePath(scored.loaded.name).name
    return [
        *sentences,
        f"The model is {origin}. The SHA-256 of its weights starts with {report['weights_sha256'][:16]}.",
    ]


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"
