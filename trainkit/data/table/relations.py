"""Finding what ties a table's rows together: a repeating id, copies, or the time of an event."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from trainkit.base.errors import InputError
from trainkit.config.data import DataConfig
from trainkit.data.order import Indices
from trainkit.data.relations import Relations, names_person, repeating
from trainkit.data.table import dates, numbers
from trainkit.data.table.column_kinds import FEW_VALUES, INPUT_KINDS, Decision, is_id_name
from trainkit.data.table.columns import Values, date_part
from trainkit.data.table.table import Table, column_key

FEWEST_TIMES = 5  # distinct values of a column that orders events
LONGEST_UNSORTED_DAYS = 15 * 365  # dates of birth span more

_ATTRIBUTE = re.compile(  # dates that describe a person or a thing
    r"hire|sign.?up|join|since|regist|enrol|found|buil[dt]|expir|due|valid|death|died|\blast|\bfirst|updated|modified"
)
_EVENT = re.compile(r"date|time|day|created|\b(ts|dt|ds|at|on|when|week|month|period|epoch)\b")
_MONTHS = {name: number for number, name in enumerate(dates.MONTHS.split("|"), start=1)}
_UNIX_TIMES = [(5e8 * unit, 5e9 * unit) for unit in (1, 1e3, 1e6, 1e9)]


def table_relations(table: Table, decisions: Mapping[str, Decision], data: DataConfig) -> Relations:
    group = _group_column(table, decisions, data)
    groups = group_numbers(table.cells[group]) if group else None
    time, times = _event_times(table, decisions, data)
    time_cells = table.cells[time] if time else []
    inputs = [key for key, decision in decisions.items() if decision.kind in INPUT_KINDS]
    names = table.names
    found = Relations(group and names[group], groups, copies_of(table, inputs), time and names[time], times, time_cells)
    if (time or "year") == "year" and (in_parts := _times_in_parts(table, data)) is not None:
        return replace(found, time_name="year and month", times=in_parts, time_cells=[])
    return found


def group_numbers(cells: Sequence[str]) -> Indices | None:
    return repeating("" if numbers.is_missing(cell) else cell.casefold() for cell in cells)


def copies_of(table: Table, keys: Sequence[str]) -> Indices | None:
    """Of rows with the same inputs. None if there are none, or if the columns have so few values that rows recur."""
    columns = [_as_compared(table.cells[key]) for key in keys]
    firsts = repeating(zip(*columns, strict=True))
    if firsts is None:
        return None
    distinct = np.unique(firsts).tolist()
    size = len(firsts)
    agreeing = math.prod(_agreement([cells[row] for row in distinct]) for cells in columns)
    varied = [cells for cells in columns if len(set(cells)) > FEW_VALUES] or columns
    is_one_short_value = len(varied) == 1 and max(map(len, varied[0])) < 30
    return None if size * agreeing > 0.01 or len(distinct) < size / 20 or is_one_short_value else firsts


def _as_compared(cells: list[str]) -> list[str]:
    forms = {cell: " ".join(cell.casefold().split()) for cell in set(cells)}
    return [forms[cell] for cell in cells]


def _agreement(cells: list[str]) -> float:
    """The chance that two rows have the same value."""
    return sum(count * (count - 1) for count in Counter(cells).values()) / max(1, len(cells) * (len(cells) - 1))


def _group_column(table: Table, decisions: Mapping[str, Decision], data: DataConfig) -> str | None:
    """Of several ids that repeat, a person's; and of those, the one with the largest groups."""
    if data.group:
        return key if (key := column_key(data.group)) in table.cells else None
    found = []
    for key, decision in decisions.items():
        if decision.kind not in ("id", "ignored"):
            continue
        values = {cell for cell in table.cells[key] if not numbers.is_missing(cell)}
        is_person = names_person(table.names[key], values)
        is_id = decision.kind == "id" or is_person or is_id_name(table.names[key])
        # A row number repeats in files that were joined, and ties nothing together.
        if is_id and len(values) > 1 and group_numbers(table.cells[key]) is not None and not _restarts(table, key):
            found.append((not is_person, len(values), key))
    return min(found)[-1] if found else None


def _restarts(table: Table, key: str) -> bool:
    return bool(re.fullmatch(r"index|idx|unnamed:.0|row.*|#|no\.", key))


def _event_times(table: Table, decisions: Mapping[str, Decision], data: DataConfig) -> tuple[str | None, Values | None]:
    """Of several such columns, one by which the file is sorted."""
    if data.time:
        key = column_key(data.time)
        return (key, _named_times(table, key, data)) if key in table.cells else (None, None)
    found = []
    for key, decision in decisions.items():
        name = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", table.names[key]).lower()
        times = None if dates.is_birth(name) else _times(table, key, decision, name, data)
        if times is None:
            continue
        known = times[~np.isnan(times)]
        if len(known) < 0.8 * len(times) or len(np.unique(known)) < FEWEST_TIMES:
            continue
        steps = np.sign(np.diff(known))
        is_sorted = abs(steps.sum()) >= 0.9 * np.abs(steps).sum()
        is_named = bool(_EVENT.search(name))
        is_recent = decision.kind == "date" and np.ptp(known) < LONGEST_UNSORTED_DAYS
        if is_sorted or (not _ATTRIBUTE.search(name) and (is_named or is_recent)):
            found.append(((not is_sorted, decision.kind != "date", not is_named), key, times))
    _, time, values = min(found, key=lambda candidate: candidate[0], default=(None, None, None))
    return time, values


def _times_in_parts(table: Table, data: DataConfig) -> Values | None:
    """From columns `year` and `month`, and any `day`."""
    keys = [key for key in ("year", "month", "day") if key in table.cells and key != column_key(data.label)]
    if keys[:2] != ["year", "month"]:
        return None
    parts = [
        [numbers.parse(cell, "point") or _MONTHS.get(cell[:3].lower()) for cell in table.cells[key]] for key in keys
    ]
    year, month, *day = np.array(parts, np.float64)
    times = 372 * year + 31 * month + (np.nan_to_num(day[0]) if day else 0)
    return times if len(np.unique(times[~np.isnan(times)])) >= FEWEST_TIMES else None


def _times(table: Table, key: str, decision: Decision, name: str, data: DataConfig) -> Values | None:
    """Dates; or under a name that says so, Unix times or years."""
    if decision.kind == "date" or (decision.kind in ("ignored", "id") and dates.is_date(table.cells[key][0])):
        try:
            return _days(table, key, data)
        except InputError:
            return None
    if decision.kind != "number" or not (name == "year" or _EVENT.search(name)):
        return None
    values = np.array([numbers.parse(cell, "point") for cell in table.cells[key]], np.float64)
    known = values[~np.isnan(values)]
    spans = [(1800.0, 2200.0)] if name == "year" else _UNIX_TIMES
    return values if known.size and any(low < known.min() and known.max() < high for low, high in spans) else None


def _named_times(table: Table, key: str, data: DataConfig) -> Values:
    first = next((cell for cell in table.cells[key] if not numbers.is_missing(cell)), "")
    if dates.is_date(first):
        return _days(table, key, data)
    if not numbers.is_number(first):
        raise InputError(f"data.time names {table.names[key]}, which should hold dates or numbers, and has {first!r}.")
    return numbers.read_numbers(table, [key], data.decimal, numbers.Notation(None, table.delimiter))[key]


def _days(table: Table, key: str, data: DataConfig) -> Values:
    return date_part(table.cells[key], dates.read_dates(table, key, data.date_order, None)[0], "days")
