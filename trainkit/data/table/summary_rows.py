"""Rows of totals in a table. They are told by their values, since a word like `average` may be a label."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainkit.base import units
from trainkit.base.console import say
from trainkit.data.table import numbers
from trainkit.data.table.table import Table

MAX_SUMMARIES = 6  # rows
MAX_SECTIONS = 50  # that one total may cover, unless it covers all
MIN_ROWS = 5  # above them
_WORD = re.compile(
    r"(grand |sub ?)?(total[es]?|totaal|sum(ma|me)?|gesamt(summe)?|somme|suma|mean|average|avg|mittelwert|moyenne|"
    r"promedio|median|count|anzahl|min|max|std|合计|合計|итого):?",
    re.IGNORECASE,
)
_TOTAL = re.compile(
    r"(?i)\b(sub)?(total[es]?|totaal|sum(ma|me)?|gesamt\w*|zwischensumme|somme|suma|all|итого)\b|合[计計]"
)

StandsOut = Callable[[str, list[str]], bool]


class _Match(NamedTuple):
    """A number that equals some statistics of the rows above it."""

    statistics: set[str]
    is_outside: bool  # of their range
    has_decimals: bool


def _stands_out(cell: str, above: list[str]) -> bool:
    """Of a cell that no row above has: whether ordinary data would not have it. A name or a text is always new."""
    return (
        not cell
        or bool(_WORD.fullmatch(cell))
        or (len(set(above)) <= len(above) / 5 and min(Counter(above).values()) > 1)
    )


def without_summary_rows(table: Table, stands_out: StandsOut = _stands_out) -> Table:
    size = len(table.places)
    columns = [_values(cells) for cells in table.cells.values()]
    for count in range(min(MAX_SUMMARIES, size - MIN_ROWS), 0, -1):
        end = size - count
        evidence: list[bool | None] = []
        while len(evidence) < count and None not in evidence:
            evidence.append(_summarises(table, columns, end + len(evidence), end, stands_out))
        if None not in evidence and any(evidence):
            rows = units.plural(count, "row")
            say(f"{table.places[end]}: skipping {rows} of totals, means or counts of the rows above.")
            return table.select(range(end))
    return table


def without_subtotals(table: Table) -> Table:
    """Rows with a word such as Total, whose numbers all sum the rows since an earlier such row, or all rows."""
    worded: set[int] = set()
    for cells in table.cells.values():
        words = {cell for cell in set(cells) if len(cell) < 60 and _TOTAL.search(cell)}
        worded |= {row for row, cell in enumerate(cells) if cell in words} if words else set()
    if not worded or not (columns := [one for one in map(_values, table.cells.values()) if one is not None]):
        return table
    values = np.column_stack(columns)
    running = np.nancumsum(values, axis=0) - np.nan_to_num(values)  # of the rows above each
    totals: list[int] = []
    skipped = np.zeros(len(columns))
    starts = [(0, skipped)]  # the row at which a section may start, and the sums of the ordinary rows above it
    for row in sorted(worded):
        above = running[row] - skipped
        is_given = ~np.isnan(values[row])
        given = values[row, is_given]
        is_sum = any(
            row - start >= 2
            and (np.abs((above - before)[is_given] - given) <= 0.0051 + 1e-9 * np.abs(given)).all()
            and (given > np.nan_to_num(values[row - 2 : row, is_given]).max(0)).any()
            for start, before in (starts[0], *starts[-MAX_SECTIONS:])
        )
        if is_sum and (np.abs(given).max() >= 1000 or (given % 1).any()):  # small counts may match by chance
            totals.append(row)
            skipped = skipped + np.nan_to_num(values[row])
            starts.append((row + 1, above))
    if not totals:
        return table
    say(f"{table.places[totals[0]]}: skipping {units.plural(len(totals), 'row')} of totals of the rows above.")
    return table.select(np.setdiff1d(np.arange(len(values)), totals).tolist())


def without_words_for_totals(table: Table, keys: Iterable[str]) -> Table:
    """For `predict`, which answers every row: a word such as Total at the end of these columns counts as missing."""
    cells = dict(table.cells)
    for key in cells.keys() & keys:
        if word := next(filter(_WORD.fullmatch, last := cells[key][-MAX_SUMMARIES:]), None):
            say(f"{table.place_of(key, word)} is {word!r}, which counts as missing. If the row is a total, ignore it.")
            cells[key] = cells[key][:-MAX_SUMMARIES] + ["" if _WORD.fullmatch(cell) else cell for cell in last]
    return replace(table, cells=cells)


def _values(cells: list[str]) -> NDArray[np.float64] | None:
    """NaN for what is no number. None if the column does not end in numbers."""
    last = cells[-MAX_SUMMARIES - 50 :]
    mark = max(numbers.MARKS, key=lambda mark: sum(_value(cell, mark) is not None for cell in last))
    if 2 * sum(_value(cell, mark) is not None for cell in last) < sum(map(bool, last)) or not any(last):
        return None
    if mark == "point" and (simple := numbers.simple_values(cells)) is not None:
        return simple
    by_cell = {cell: _value(cell, mark) for cell in set(cells)}
    return np.array([by_cell[cell] for cell in cells], np.float64)


def _value(cell: str, mark: str) -> float | None:
    return numbers.parse(numbers.split_unit(cell)[0], mark)


def _summarises(
    table: Table, columns: list[NDArray[np.float64] | None], row: int, end: int, stands_out: StandsOut
) -> bool | None:
    """None unless each of its numbers is a statistic of the rows before `end`. True if that cannot be chance."""
    matches: list[_Match] = []
    is_unusual = False
    for cells, values in zip(table.cells.values(), columns, strict=True):
        if values is None or np.isnan(values[row]) or np.isnan(values[:end]).all():
            is_new = cells.index(cells[row]) >= end
            is_unusual |= is_new and ((values is not None and bool(cells[row])) or stands_out(cells[row], cells[:end]))
            continue
        value = values[row]
        above = values[:end][~np.isnan(values[:end])]
        statistics = _statistics_equal_to(value, above)
        if not statistics:
            return None
        matches.append(_Match(statistics, not above.min() <= value <= above.max(), value % 1 != 0))
    if any("sum" in match.statistics and match.is_outside for match in matches):
        return True if is_unusual or len(matches) > 1 else None
    if not matches or not is_unusual:
        return None
    is_mean = all("mean" in match.statistics for match in matches) and (len(matches) > 1 or matches[0].has_decimals)
    return is_mean or all("count" in match.statistics and match.is_outside for match in matches)


def _statistics_equal_to(value: float, above: NDArray[np.float64]) -> set[str]:
    """To the digits that the value shows."""
    decimals = len(f"{value:.6f}".rstrip("0").partition(".")[2])
    with np.errstate(all="ignore"):
        statistics = {"sum": above.sum(), "mean": above.mean(), "count": len(above), "median": np.median(above)}
        statistics |= {"min": above.min(), "max": above.max(), "std": above.std(ddof=min(1, len(above) - 1))}
        return {name for name, statistic in statistics.items() if abs(statistic - value) <= 0.51 * 10**-decimals}
