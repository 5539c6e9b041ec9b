"""The rows of an inbox's CSV file. A bad row is named and left out, and the others stay."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainkit.base.errors import InputError
from trainkit.config.schema import DataConfig
from trainkit.data.csv_text import Table, read_good_rows
from trainkit.data.numbers import is_missing, parse, read_numbers


def read_rows(
    path: Path, columns: list[dict[str, Any]], data: DataConfig, unfinished_line: int | None
) -> tuple[dict[str, dict[str, str]], list[str]]:
    """The rows by their file and line, and what is wrong with the others. `columns` are the model's.

    Numbers are rewritten with a decimal point: a reviewed row is later read alone, with no others to show the mark.
    """
    table, problems = read_good_rows(path, data.encoding, [column["name"] for column in columns])
    numeric = [column["name"] for column in columns if "mean" in column and column["name"] in table.cells]
    bad = _non_numbers(table, numeric, data.decimal)
    if (last := f"{path}:{unfinished_line}") in table.places:
        bad[last] = "may be half written: it has no line break at its end. If it is complete, add one."
    table = _without(table, bad)
    try:
        numbers = read_numbers(table, numeric, data.decimal)
    except InputError:  # nothing in the file settles the decimal mark
        bad |= _ambiguous_numbers(table, numeric)
        table = _without(table, bad)
        numbers = read_numbers(table, numeric, data.decimal)
    for key, values in numbers.items():
        table.cells[key] = ["" if math.isnan(value) else repr(value).removesuffix(".0") for value in values]
    rows = {
        place: {table.names[key]: cells[row] for key, cells in table.cells.items()}
        for row, place in enumerate(table.places)
    }
    return rows, problems + [f"{place} {problem}" for place, problem in bad.items()]


def _non_numbers(table: Table, keys: list[str], declared: str | None) -> dict[str, str]:
    """By place, the cells that are not numbers under the decimal mark that fits most of their column."""
    found = {}
    for key in keys:
        cells = {cell for cell in table.cells[key] if not is_missing(cell)}
        marks = [declared] if declared else ["point", "comma"]
        invalid = min(({cell for cell in cells if parse(cell, mark) is None} for mark in marks), key=len)
        for place, cell in zip(table.places, table.cells[key], strict=True):
            if cell in invalid:
                found[place] = (
                    f"has {cell[:40]!r} in {table.names[key]}, a column of numbers. Correct or empty the cell."
                )
    return found


def _ambiguous_numbers(table: Table, keys: list[str]) -> dict[str, str]:
    found = {}
    for key in keys:
        for place, cell in zip(table.places, table.cells[key], strict=True):
            point, comma = parse(cell, "point"), parse(cell, "comma")
            if point is not None and comma is not None and point != comma:
                found[place] = (
                    f"has {cell!r} in {table.names[key]}, which could be {point:g} or {comma:g}. Start "
                    "`trainkit serve review` with data.decimal=point or data.decimal=comma at the end."
                )
    return found


def _without(table: Table, places: dict[str, str]) -> Table:
    kept = [row for row, place in enumerate(table.places) if place not in places]
    cells = {key: [column[row] for row in kept] for key, column in table.cells.items()}
    return replace(table, cells=cells, places=[table.places[row] for row in kept])
