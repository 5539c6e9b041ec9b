"""Results, on stdout."""

import json
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import typer

from trainkit.base import units
from trainkit.base.console import escape_controls
from trainkit.base.csv_out import csv_text

_COLOURS = {
    "running": "cyan",
    "completed": "green",
    "paused": "yellow",
    "interrupted": "yellow",
    "failed": "red",
    "damaged": "red",
}
_FORMATS: dict[str, Callable[[float], str]] = {
    "val_acc": "accuracy {:.2%}".format,
    "val_wer": "WER {:.2%}".format,
    "val_cer": "CER {:.2%}".format,
    "val_perplexity": lambda value: f"perplexity {units.number(value, 2)}",
    "val_bits_per_byte": lambda value: f"{units.number(value, 3)} bits per byte",
}
_BASELINE = "val_baseline_"
_NOT_METRICS = ("val_loss", "val_step", "val_tokens", "val_examples")


def print_json(value: Mapping[str, Any]) -> None:
    from trainkit.runs.metrics_log import plain

    print(json.dumps(plain(value), allow_nan=False))


def print_text(text: str) -> None:
    """Print text unchanged to a pipe or a file, and with control characters escaped to a terminal."""
    print(escape_controls(text.replace("\r\n", "\n"), keep="\n\t") if sys.stdout.isatty() else text, end="", flush=True)


def print_csv(rows: Iterable[Sequence[Any]]) -> None:
    print_text(csv_text(rows))


def table(rows: Sequence[Sequence[str]], right: Collection[int] = (), heading: bool = True) -> str:
    """Aligned columns; those in `right` hold numbers. Nothing is cut short, so an id can always be copied."""
    rows = [list(map(escape_controls, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for number, row in enumerate(rows):
        cells = [cell.rjust(widths[n]) if n in right else cell.ljust(widths[n]) for n, cell in enumerate(row)]
        cells = [typer.style(cell, fg=_COLOURS[cell.strip()]) if cell.strip() in _COLOURS else cell for cell in cells]
        line = "  ".join(cells).rstrip()
        lines.append(typer.style(line, bold=True) if heading and number == 0 else line)
    return "\n".join(lines)


def number(value: Any) -> str:
    return units.number(value) if isinstance(value, float | int) else "-"


def _metric(name: str, value: float) -> str:
    return _FORMATS[name](value) if name in _FORMATS else f"{name[4:]} {units.significant(value)}"


def before_and_after(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    """Both are on the evaluation subset, which may be smaller than the validation set."""
    unit = "tokens" if "val_tokens" in after else "examples"
    amount = f", on the same {after[f'val_{unit}']:,} {unit}" if f"val_{unit}" in after else ""
    lines = (
        metrics({name: value for name, value in values.items() if not name.startswith(_BASELINE)}, f"  {label}")
        for label, values in (("before", before), ("after ", after))
    )
    return "\n".join([f"Before and after fine-tuning{amount}:", *lines])


def metrics(values: Mapping[str, Any], label: str = "validation") -> str:
    shown, baseline = list[str](), list[str]()
    for name, value in values.items():
        if not name.startswith("val_") or name in _NOT_METRICS or value is None:
            continue
        if name.startswith(_BASELINE):
            baseline.append(_metric(f"val_{name.removeprefix(_BASELINE)}", value))
        else:
            shown.append(_metric(name, value))
    guess = "the commonest class" if f"{_BASELINE}acc" in values else "the mean"
    details = ", ".join(shown) + (f"; always guessing {guess}: {', '.join(baseline)}" if baseline else "")
    return f"{label} loss {number(values['val_loss'])}" + (f"  ({details})" if details else "")
