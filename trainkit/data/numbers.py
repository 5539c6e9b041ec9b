"""Numbers as people write them: 1234.5, 1,234.5, 1.234,5 or 1 234,5. What could be read two ways is never guessed."""

import math
import re
from collections.abc import Iterable

from trainkit.base.errors import InputError
from trainkit.data.csv_text import Table

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "–", "—"}  # noqa: RUF001 (dashes)
_GROUPING = "'’ \u00a0\u202f\u2009"  # noqa: RUF001 (a Swiss apostrophe)

_FORMS = {
    name: re.compile(
        rf"[-+]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other}{_GROUPING}]\d{{3}})+)([{mark}]\d*)?([eE][-+]?\d+)?"
    )
    for name, mark, other in [("point", ".", ","), ("comma", ",", ".")]
}
_PLAIN = {
    "point": str.maketrans("", "", "," + _GROUPING),
    "comma": str.maketrans(",", ".", "." + _GROUPING),
}


def is_missing(cell: str) -> bool:
    return cell.casefold() in MISSING


def parse(cell: str, decimal: str) -> float | None:
    """The cell's value if it is a finite number with that decimal mark."""
    cell = cell.replace("\u2212", "-")
    value = float(cell.translate(_PLAIN[decimal])) if _FORMS[decimal].fullmatch(cell) else math.nan
    return value if math.isfinite(value) else None


def is_number(cell: str) -> bool:
    return parse(cell, "point") is not None or parse(cell, "comma") is not None


def read_numbers(table: Table, keys: Iterable[str], declared: str | None) -> dict[str, list[float]]:
    """Columns as numbers, NaN where missing. A column that does not show its decimal mark takes that of the others."""
    readings = {key: _readings(table, key, declared) for key in keys}
    shown = {next(iter(found)) for found in readings.values() if len(found) == 1}
    columns = {}
    for key, found in readings.items():
        values = next(iter(found.values()))
        if len(found) == 2 and (doubt := next((cell for cell in values if values[cell] != found["comma"][cell]), None)):
            uses_points_only = table.delimiter != ";" and not any("," in cell for cell in values)
            if len(shown) != 1 and not uses_points_only:
                raise InputError(
                    f"{_place(table, key, doubt)} is {doubt!r}, which could be {found['point'][doubt]:g} or "
                    f"{found['comma'][doubt]:g}. Name the decimal mark: data.decimal=point or data.decimal=comma."
                )
            values = found[min(shown) if len(shown) == 1 else "point"]
        columns[key] = [values.get(cell, math.nan) for cell in table.cells[key]]
    return columns


def _readings(table: Table, key: str, declared: str | None) -> dict[str, dict[str, float]]:
    """For each decimal mark under which the whole column is numbers, the value of each distinct cell."""
    cells = [cell for cell in dict.fromkeys(table.cells[key]) if not is_missing(cell)]
    tried = {
        decimal: {cell: value for cell in cells if (value := parse(cell, decimal)) is not None}
        for decimal in ([declared] if declared else _FORMS)
    }
    if whole := {decimal: values for decimal, values in tried.items() if len(values) == len(cells)}:
        return whole
    likeliest = max(tried.values(), key=len)
    odd = next(cell for cell in cells if cell not in likeliest)
    raise InputError(
        f"{_place(table, key, odd)} is {odd[:40]!r}, in a column of numbers. Write it as the others are, leave it "
        f"empty, or name the column in data.categorical or data.ignore."
    )


def _place(table: Table, key: str, cell: str) -> str:
    return f"{table.places[table.cells[key].index(cell)]}: {table.names[key]}"
