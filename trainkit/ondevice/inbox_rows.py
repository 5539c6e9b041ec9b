"""The rows of an inbox's CSV file. A bad row is named and left out, and the others stay."""

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from trainkit.base.errors import InputError
from trainkit.config.data import DataConfig
from trainkit.data.table import dates
from trainkit.data.table.columns import DateColumn, NumberColumn
from trainkit.data.table.numbers import MARKS, as_cell, is_missing, parse, read_numbers
from trainkit.data.table.rows import RowPreprocessor
from trainkit.data.table.table import Table
from trainkit.data.table.table_files import read_good_rows


def read_rows(
    path: Path, preprocessor: RowPreprocessor, data: DataConfig, unfinished_line: int | None
) -> tuple[dict[str, dict[str, str]], list[str]]:
    """The rows by their file and line, and what is wrong with the others.

    Numbers and dates are rewritten: a reviewed row is later read alone, with no others to show how they are written.
    """
    table, problems = read_good_rows(path, data, preprocessor.keys)
    table = table.with_missing(preprocessor.missing)
    notation = preprocessor.notation
    numeric = {}
    bad: dict[str, str] = {}
    for column in (column for column in preprocessor.columns if column.name in table.cells):
        if isinstance(column, DateColumn):
            table, odd = _with_iso_dates(table, column, data.date_order)
            bad |= odd
        elif isinstance(column, NumberColumn):
            numeric[column.name] = column
            table, odd = _without_unit(table, column)
            bad |= odd
    bad |= _non_numbers(table, numeric, data.decimal)
    if (last := f"{path}:{unfinished_line}") in table.places:
        bad[last] = "may be half written: it has no line break at its end. If it is complete, add one."
    table = _without(table, bad)
    try:
        numbers = read_numbers(table, numeric, data.decimal, notation)
    except InputError:  # nothing in the file settles the decimal mark
        bad |= _ambiguous_numbers(table, numeric)
        table = _without(table, bad)
        numbers = read_numbers(table, numeric, data.decimal, notation)
    for key, values in numbers.items():
        unit = numeric[key].unit
        table.cells[key] = ["" if math.isnan(value) else as_cell(value, unit) for value in values.tolist()]
    rows = {
        place: {table.names[key]: cells[row] for key, cells in table.cells.items()}
        for row, place in enumerate(table.places)
    }
    return rows, problems + [f"{place} {problem}" for place, problem in bad.items()]


def _without_unit(table: Table, column: NumberColumn) -> tuple[Table, dict[str, str]]:
    """The table with the column's unit removed; and by place, the cells that are in another unit."""
    key = column.name
    cells = list(map(column.plain_number, table.cells[key]))
    bad = {
        place: f"has {cell[:40]!r} in {table.names[key]}, which is not in the unit of the training data. Convert it."
        for place, cell, plain in zip(table.places, table.cells[key], cells, strict=True)
        if plain is None
    }
    return replace(table, cells=table.cells | {key: [cell or "" for cell in cells]}), bad


def _with_iso_dates(table: Table, column: DateColumn, declared: str | None) -> tuple[Table, dict[str, str]]:
    """The table with the column's dates rewritten; and by place, the cells that are no dates, or are ambiguous."""
    key = column.name
    order = declared or column.order
    orders = [order] if order else dates.ORDERS
    cells = list(table.cells[key])
    bad = {}
    for row, cell in enumerate(table.cells[key]):
        found = {dates.parse_date(cell, possible) for possible in orders} - {None}
        if len(found) == 1:
            cells[row] = str(found.pop()).removesuffix(" 00:00:00")
        elif not is_missing(cell):
            bad[table.places[row]] = f"has {cell[:40]!r} in {table.names[key]}. Write the date as in 2024-12-31."
    return replace(table, cells=table.cells | {key: cells}), bad


def _non_numbers(table: Table, keys: Iterable[str], declared: str | None) -> dict[str, str]:
    """By place, the cells that are not numbers under the decimal mark that fits most of their column."""
    found = {}
    for key in keys:
        cells = {cell for cell in table.cells[key] if not is_missing(cell)}
        marks = [declared] if declared else MARKS
        invalid = min(({cell for cell in cells if parse(cell, mark) is None} for mark in marks), key=len)
        for place, cell in zip(table.places, table.cells[key], strict=True):
            if cell in invalid:
                found[place] = (
                    f"has {cell[:40]!r} in {table.names[key]}, a column of numbers. Correct or empty the cell."
                )
    return found


def _ambiguous_numbers(table: Table, keys: Iterable[str]) -> dict[str, str]:
    found = {}
    for key in keys:
        for place, cell in zip(table.places, table.cells[key], strict=True):
            point = parse(cell, "point")
            comma = parse(cell, "comma")
            if point is not None and comma is not None and point != comma:
                found[place] = (
                    f"has {cell!r} in {table.names[key]}, which could be {point:g} or {comma:g}. Start "
                    "`trainkit serve review` with data.decimal=point or data.decimal=comma at the end."
                )
    return found


def _without(table: Table, places: dict[str, str]) -> Table:
    return table.select([row for row, place in enumerate(table.places) if place not in places])
