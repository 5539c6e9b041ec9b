"""Results, on stdout."""

import json
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import typer

from trainkit.base import units
from trainkit.base.console import escape_controls
from trainkit.base.csv_out import csv_text
from trainkit.base.errors import TrainkitError
from trainkit.runs.metrics import BASELINE, COUNTS, LOSS, Metric, metric_named

_UNITS = ("tokens", "examples", "prompts", "documents")  # of COUNTS
REWARD = "val_reward"
_COLOURS = {
    "running": "cyan",
    "completed": "green",
    "paused": "yellow",
    "interrupted": "yellow",
    "failed": "red",
    "damaged": "red",
}


def print_json(value: Mapping[str, Any]) -> None:
    from trainkit.runs.metrics_log import plain

    print(json.dumps(plain(value), allow_nan=False))


def print_json_with_list(start: Mapping[str, Any], name: str, parts: Iterator[list[Any]]) -> None:
    """One object, whose last entry is a list that is printed as its parts come. If one fails, `error` follows it."""
    from trainkit.runs.metrics_log import plain

    def items(part: list[Any]) -> str:
        try:
            return json.dumps(part, allow_nan=False)[1:-1]
        except ValueError:  # `plain` is slow, and makes null of what is not finite
            return json.dumps(plain(part), allow_nan=False)[1:-1]

    first = next(parts)
    print(json.dumps({**plain(start), name: []})[:-2] + items(first), end="")
    try:
        for part in parts:
            print(", " + items(part), end="")
    except TrainkitError as error:
        print(f'], "error": {json.dumps(str(error))}}}')
        print("error:", escape_controls(str(error), keep="\n\t"), file=sys.stderr)
        raise typer.Exit(error.exit_status) from None
    print("]}")


def print_text(text: str) -> None:
    """Print text unchanged to a pipe or a file, and with control characters escaped to a terminal."""
    print(escape_controls(text.replace("\r\n", "\n"), keep="\n\t") if sys.stdout.isatty() else text, end="", flush=True)


def print_csv(rows: Iterable[Sequence[Any]]) -> None:
    print_text(csv_text(rows))


def table(rows: Sequence[Sequence[str]], right: Collection[int] = (), heading: bool = True) -> str:
    """Aligned columns; those in `right` hold numbers. Nothing is cut short, so an id can always be copied."""
    rows = [row if "".join(row).isprintable() else list(map(escape_controls, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for number, row in enumerate(rows):
        cells = [cell.rjust(widths[n]) if n in right else cell.ljust(widths[n]) for n, cell in enumerate(row)]
        if not _COLOURS.keys().isdisjoint(row):
            cells = [
                typer.style(cell, fg=_COLOURS[own]) if own in _COLOURS else cell
                for cell, own in zip(cells, row, strict=True)
            ]
        line = "  ".join(cells).rstrip()
        lines.append(typer.style(line, bold=True) if heading and number == 0 else line)
    return "\n".join(lines)


def number(value: Any) -> str:
    return units.number(value) if isinstance(value, float | int) else "-"


def before_and_after(before: Mapping[str, Any], after: Mapping[str, Any], declared: Sequence[Metric]) -> str:
    """Both are on the evaluation subset, which may be smaller than the validation set."""
    counts = " and ".join(f"{after[name]:,} {unit}" for name, unit in zip(COUNTS, _UNITS, strict=True) if name in after)
    lines = [f"Before and after fine-tuning{counts and f', on the same {counts}'}:"]
    for label, values in (("before", before), ("after ", after)):
        own = {name: value for name, value in values.items() if not name.startswith(BASELINE)}
        lines.append(metrics(own, declared, f"  {label}"))
    return "\n".join(lines)


def intervals(
    by_name: Mapping[str, Sequence[float]], declared: Sequence[Metric], groups: int = 0, unit: str = "examples"
) -> str:
    """`groups` and `unit` say what they are over, where that is not single examples."""
    over = f", over {groups:,} {unit}" if " of " in unit else ""
    names = [name for name in by_name if name != LOSS.name or not _is_reward_run(declared)]
    shown = [metric_named(name, declared).format(*by_name[name]) for name in names]
    return f"95% intervals{over}: {', '.join(shown)}"


def metrics(values: Mapping[str, Any], declared: Sequence[Metric] = (), label: str = "validation") -> str:
    main = REWARD if _is_reward_run(declared) and REWARD in values else LOSS.name
    shown = []
    by_guess: dict[str, list[str]] = {}
    for name, value in values.items():
        if not name.startswith("val_") or name in (LOSS.name, main, "val_step", *COUNTS) or value is None:
            continue
        metric = metric_named(name.replace(BASELINE, "val_"), declared)
        if name.startswith(BASELINE):
            by_guess.setdefault(metric.baseline or "the same", []).append(metric.format(value))
        else:
            shown.append(metric.format(value))
    baselines = [f"always guessing {guess}: {', '.join(scores)}" for guess, scores in by_guess.items()]
    details = "; ".join([", ".join(shown), *baselines])
    return f"{label} {main.removeprefix('val_')} {number(values[main])}" + (f"  ({details})" if details else "")


def _is_reward_run(declared: Sequence[Metric]) -> bool:
    """Its validation loss is only the negative of its reward."""
    return metric_named(LOSS.name, declared).denominator == "replies"


def replies_left_out(replies: int, examples: int, eval_command: str) -> str:
    return f"The replies' scores cover {replies:,} of {examples:,} prompts. For all: {eval_command}"
