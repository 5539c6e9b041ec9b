"""A comparison as a page that needs no other file: the result in words, its evidence, and the runs' origin."""

from collections import Counter
from collections.abc import Iterable
from pathlib import PurePath
from statistics import fmean

from trainkit.base import units
from trainkit.base.credentials import masked_arguments
from trainkit.config.load import is_url
from trainkit.runs.folder import RunFolder
from trainkit.runs.metrics import SOURCE_LOSS
from trainkit.studies import charts, html, table
from trainkit.studies.compare import Comparison, settings_of
from trainkit.studies.group import MOST_KEYS, data_key, final_metric, folds_of, shown
from trainkit.studies.html import tag
from trainkit.studies.verdicts import verdicts

MAX_LISTED = 10  # commands, data sets, and keys with a chart


def page(comparisons: list[Comparison]) -> str:
    """Each comparison is of runs on one data set."""
    if len(comparisons) == 1:
        return html.document(_title(comparisons[0]), _parts(comparisons[0], "h2"))
    count = units.plural(sum(len(comparison.runs) for comparison in comparisons), "run")
    parts = [tag("p", "Runs on different data cannot be ranked against each other, so each data set stands by itself.")]
    for comparison in comparisons:
        if len(comparison.groups) > 1:
            parts += [tag("h2", _title(comparison)), *_parts(comparison, "h3")]
    if alone := [run for comparison in comparisons if len(comparison.groups) == 1 for run in comparison.runs]:
        rows = [[run.id, run.headline or run.state, _data_names([run]) or "-"] for run in alone]
        parts += [tag("h2", "Runs with no other setting on their data"), html.table([["Run", "Result", "Data"], *rows])]
    return html.document(f"{count}, on {len(comparisons):,} data sets", parts)


def _title(comparison: Comparison) -> str:
    names = _data_names(comparison.runs)
    return f"{units.plural(len(comparison.runs), 'run')} by {comparison.metric}" + (f", on {names}" if names else "")


def _data_names(runs: list[RunFolder]) -> str:
    """Empty unless their files have the same names."""
    paths = (path if isinstance(path, list) else [path] for run in runs if (path := data_key(run, "path")))
    names = {", ".join(_file_name(str(path)) for path in own) for own in paths}
    return names.pop() if len(names) == 1 else ""


def _parts(comparison: Comparison, heading: str) -> list[str]:
    runs, metric = comparison.runs, comparison.metric
    has_points = any(group.values or group.paused_at for group in comparison.groups)
    keys = comparison.chosen_keys if has_points and len(comparison.chosen_keys) <= MAX_LISTED else []
    differences = (
        html.table(_differences(comparison)) if comparison.keys else tag("p", "No setting differs between the runs.")
    )
    if len(comparison.keys) > MAX_LISTED:
        differences = f"<details>{tag('summary', f'{len(comparison.keys):,} keys')}{differences}</details>"
    return [
        *map(html.warning, comparison.warnings),
        *(tag("p", sentence) for sentence in verdicts(comparison)),
        html.table(_ranking(comparison), "ranking"),
        tag("p", f"{'Higher' if comparison.higher_is_better else 'Lower'} is better. {table.method(comparison)}"),
        *_further_figures(comparison),
        tag(heading, "What differs"),
        differences,
        html.charts(charts.key_against_metric(comparison, key) for key in keys),
        f"<details>{tag('summary', 'The settings that all runs share')}{html.table(_shared(comparison))}</details>",
        tag(heading, "Curves"),
        html.charts(charts.curves(comparison, [name]) for name in dict.fromkeys([metric, "loss"])),
        tag(heading, "Data"),
        *(tag("p", words) for words in _first(_data(group.runs[0]) for group in comparison.groups)),
        tag(heading, "Command"),
        tag("pre", "\n".join(_first(map(_command, runs)))),
        *(tag("p", words) for words in _first(map(_environment, runs))),
    ]


def _ranking(comparison: Comparison) -> list[list[str]]:
    """On a phone, the result comes first. Many keys are left to the table of differences."""
    names = ["run", *(group.run_names for group in comparison.groups)]
    has_keys = 0 < len(comparison.chosen_keys) <= MOST_KEYS
    rows = zip(table.rows(comparison), names, strict=True)
    return [[row[0], *row[-4:], *(row[1:-4] if has_keys else []), name] for row, name in rows]


def _further_figures(comparison: Comparison) -> list[str]:
    """A table of each source's mean loss, and of the models' sizes if those differ."""
    groups = [group for group in comparison.groups if group.values][:MAX_LISTED]
    columns: dict[str, list[str]] = {}
    sizes = [group.runs[0].manifest.get("parameters") for group in groups]
    if len(set(sizes)) > 1:
        columns["parameters"] = [f"{size:,}" if isinstance(size, int) else "-" for size in sizes]
    for name in dict.fromkeys(
        name for group in groups for name in group.runs[-1].figures if name.startswith(SOURCE_LOSS)
    ):
        values = ([final_metric(run, name) for run in group.counted.values()] for group in groups)
        columns[name] = ["-" if None in own else f"{fmean(value or 0 for value in own):.4f}" for own in values]
    rows = [[group.label, *cells] for group, *cells in zip(groups, *columns.values(), strict=True)]
    return [html.table([["Setting", *columns], *rows])] if columns else []


def _differences(comparison: Comparison) -> list[list[str]]:
    rows = [["Key", "Best", "Values tried"]]
    for key in comparison.keys:
        values = {shown(group.settings[key]): group.settings[key] for group in comparison.groups}
        are_numbers = all(isinstance(value, int | float) for value in values.values())
        names = sorted(values, key=values.__getitem__ if are_numbers else str)
        tried = f"{len(names)} from {names[0]} to {names[-1]}" if are_numbers and len(names) > 6 else ", ".join(names)
        rows.append(
            [
                key if key in comparison.chosen_keys else f"{key} (follows from the others)",
                shown(comparison.best.settings[key]) if comparison.best else "-",
                tried,
            ]
        )
    return rows


def _shared(comparison: Comparison) -> list[list[str]]:
    settings = settings_of(comparison.runs[0], with_data_paths=False)
    return [["Key", "Value"], *([key, shown(value)] for key, value in settings.items() if key not in comparison.keys)]


def _data(run: RunFolder) -> str:
    """Files are named without their folders, which mean nothing on a colleague's machine."""
    if not (record := run.manifest.get("data")):
        return "A script of your own read the data, and did not record it."
    config = run.config.get("data", {})
    places = dict(config)
    for key in ("path", "val_path") if config.get("names") else ():
        places |= {f"{key}/{name}": place for name, place in zip(config["names"], config.get(key) or [], strict=False)}
    sources = []
    for key, source in record.get("sources", {}).items():
        place = places.get(key) or places.get(key.removeprefix("val_")) or "The built-in corpus"
        sources.append(f"{_file_name(place)} ({source['bytes']:,} bytes, SHA-256 {source['sha256'][:16]})")
    counts = Counter({key: value for key, value in record.items() if isinstance(value, int)})
    sizes = [
        f"{counts[f'train_{unit}']:,} training and {counts[f'val_{unit}']:,} validation {unit}"
        for unit in ("examples", "tokens")
        if counts[f"train_{unit}"]
    ]
    label = f", to predict {config['label']}" if config.get("label") else ""
    split = (
        f" That is the first of {folds} folds, each of which is held out in turn." if (folds := folds_of(run)) else ""
    )
    return f"{' and '.join(sources) or 'The data of a task of your own'}: {', '.join(sizes)}{label}.{split}"


def _file_name(location: str) -> str:
    return PurePath(location.partition("?")[0] if is_url(location) else location).name


def _command(run: RunFolder) -> str:
    return " ".join(masked_arguments(str(run.manifest.get("command")).split(" ")))


def _environment(run: RunFolder) -> str:
    manifest, attempts = run.manifest, run.manifest.get("attempts")
    hardware = f" on {attempts[-1].get('hardware')}" if attempts else ""
    commit = f", at commit {found[:12]}" if (found := manifest.get("code_commit")) and found != "unknown" else ""
    changes = " with uncommitted changes" if commit and manifest.get("code_dirty") else ""
    versions = ", ".join(f"{name} {manifest.get(name)}" for name in ("trainkit", "torch") if manifest.get(name))
    return f"Trained{hardware} on {str(manifest.get('started_at'))[:10]} with {versions}{commit}{changes}."


def _first(texts: Iterable[str]) -> list[str]:
    distinct = list(dict.fromkeys(texts))
    return distinct[:MAX_LISTED] + ([f"... and {more:,} more"] if (more := len(distinct[MAX_LISTED:])) else [])
