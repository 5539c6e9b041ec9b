"""A comparison as a page that needs no other file: the result in words, its evidence, and the runs' origin."""

from collections import Counter
from collections.abc import Iterable
from pathlib import PurePath
from statistics import fmean

from trainkit.base import units
from trainkit.base.credentials import masked_arguments
from trainkit.config.load import is_url
from trainkit.runs.folder import RunFolder
from trainkit.studies import charts, html, table
from trainkit.studies.compare import Comparison, settings_of
from trainkit.studies.group import Group, data_key, final_metric, folds_of, shown
from trainkit.studies.html import tag

MAX_LISTED = 10  # verdicts in words, commands, data sets, and keys with a chart


def page(comparison: Comparison) -> str:
    runs, metric = comparison.runs, comparison.metric
    names = {_file_name(str(path)) for run in runs if (path := data_key(run, "path"))}
    title = f"{units.plural(len(runs), 'run')} by {metric}" + (f", on {names.pop()}" if len(names) == 1 else "")
    has_points = any(group.values or group.paused_at for group in comparison.groups)
    by_key = [charts.key_against_metric(comparison, key) for key in comparison.chosen_keys[:MAX_LISTED] if has_points]
    commands = _first(map(_command, runs))
    parts = [
        *map(html.warning, comparison.warnings),
        *(tag("p", sentence) for sentence in verdicts(comparison)),
        html.table(
            [[row[0], *row[-4:], *row[1:-4]] for row in table.rows(comparison)]
        ),  # on a phone, the result comes first
        tag("p", f"{'Higher' if comparison.higher_is_better else 'Lower'} is better. {table.method(comparison)}"),
        tag("h2", "What differs"),
        html.table(_differences(comparison)) if comparison.keys else tag("p", "No setting differs between the runs."),
        html.charts(by_key),
        f"<details>{tag('summary', 'The settings that all runs share')}{html.table(_shared(comparison))}</details>",
        tag("h2", "Curves"),
        html.charts(charts.curves(comparison, [name]) for name in dict.fromkeys([metric, "loss"])),
        tag("h2", "Data"),
        *(tag("p", words) for words in _first(_data(group.runs[0]) for group in comparison.groups)),
        tag("h2", "Command"),
        tag("pre", "\n".join(commands)),
        *(tag("p", words) for words in _first(map(_environment, runs))),
    ]
    return html.document(title, parts)


def verdicts(comparison: Comparison) -> list[str]:
    """What may be concluded, each time with its evidence."""
    if not (best := comparison.best):
        return ["No run has finished, so there is no result yet."]
    finished = [group for group in comparison.groups[1:] if group.values]
    opening = "The best is " if len(comparison.groups) > 1 else ""
    sentences = [f"{opening}{best.label}{', with' if opening else ' has'} {comparison.metric} {_evidence(best)}."]
    for name in {"val_acc", "val_wer", "val_mae"} - {comparison.metric}:
        if others := [value for run in best.counted.values() if (value := final_metric(run, name)) is not None]:
            sentences[0] += f" Its {name} is {fmean(others):.4f}."
    sentences += [_against(group, best) for group in finished[:MAX_LISTED]]
    if paused := sum(bool(group.paused_at) for group in comparison.groups):
        sentences.append(
            f"{paused:,} of the {len(comparison.groups):,} settings were paused early, and have no final result."
        )
    if len(comparison.groups) > 2:
        sentences.append(
            f"The best of {len(comparison.groups):,} settings was chosen on this validation data, so its "
            f"{comparison.metric} is somewhat optimistic. New seeds, or a test set, give a fairer figure."
        )
    return sentences


def _evidence(group: Group) -> str:
    if group.spread is None:
        interval = next(iter(group.counted.values())).scores.get("intervals", {}).get(group.metric)
        return f"{group.mean:.4f} on one {group.unit}" + (
            f" (95% interval {interval[0]:.4f} to {interval[1]:.4f})" if interval else ""
        )
    extent = f"{min(group.values):.4f} to {max(group.values):.4f}"
    return f"{group.mean:.4f} (the mean of {len(group.values)} {group.unit}s, from {extent})"


def _against(group: Group, best: Group) -> str:
    found, gap = f"{group.label} has {_evidence(group)}.", abs((group.mean or 0) - (best.mean or 0))
    if group.verdict == "not comparable":
        return f"{found} It cannot be compared with the best, because the data or the tokenizer differs."
    if group.p_value is None:
        return f"{found} That is {gap:.4f} behind, but one {group.unit} cannot show whether this is chance."
    p_value = table.p_value_text(group.p_value)
    if group.verdict == "worse":
        return f"{found} It is worse by {gap:.4f}, which chance is unlikely to explain ({p_value})."
    return f"{found} That is {gap:.4f} behind, which chance could explain ({p_value}), so it may be as good."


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
    sources = [
        f"{_file_name(config.get(key) or 'The built-in corpus')} ({source['bytes']:,} bytes, "
        f"SHA-256 {source['sha256'][:16]})"
        for key, source in record.get("sources", {}).items()
    ]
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
