"""Signs that a table's validation metrics will flatter the model, because something gives the label away."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from trainkit.data.table import dates, numbers
from trainkit.data.table.columns import Column, DateColumn, NumberColumn
from trainkit.data.table.relations import copies_of
from trainkit.data.table.table import Table

MIN_ROWS = 50  # with fewer, any of these may be chance
MAX_ROWS = 20_000  # that are looked at for one column


def leak_warnings(train: Table, val: Table, label: str, columns: Sequence[Column], ids: Sequence[str]) -> list[str]:
    """`label` is the key of the label's column."""
    if len(train.places) < MIN_ROWS:
        return []
    found = [_repeated_rows(train, val, [column.name for column in columns])]
    found += [_shared_ids(train, val, key, label) for key in ids if key in val.cells]
    sample = train.select(range(0, len(train.places), 1 + len(train.places) // MAX_ROWS))
    found += [_telling_column(sample, column, label) for column in columns[:200]]
    return [warning for warning in found if warning]


def _repeated_rows(train: Table, val: Table, keys: list[str]) -> str | None:
    size = len(train.places)
    both = replace(train, cells={key: train.cells[key] + val.cells[key] for key in keys})
    firsts = copies_of(both, keys)
    repeated = 0 if firsts is None else int((firsts[size:] < size).sum())
    if repeated < max(3, 0.05 * len(val.places)):
        return None
    return (
        f"{repeated:,} of the {len(val.places):,} validation rows have the same inputs as a training row, so the model "
        "may only remember them. If new data will not repeat old rows, remove the duplicates."
    )


def _shared_ids(train: Table, val: Table, key: str, label: str) -> str | None:
    labels = dict(zip(train.cells[key], train.cells[label], strict=True))
    val_rows = zip(val.cells[key], val.cells[label], strict=True)
    pairs = [(labels[id_], own) for id_, own in val_rows if id_ and id_ in labels]
    agreeing = sum(first == second for first, second in pairs)
    if len(pairs) < max(3, 0.2 * len(val.places)) or agreeing < 0.95 * len(pairs):
        return None
    return (
        f"{len(pairs):,} of the {len(val.places):,} validation rows share their {train.names[key]} and their label "
        "with a training row, so the model may only recognise them. Hold out whole groups, as data.split=group does."
    )


def _telling_column(table: Table, column: Column, label: str) -> str | None:
    labels = table.cells[label]
    cells = table.cells[column.name]
    name = table.names[column.name]
    advice = f"If it is not known when predicting, leave it out with data.ignore=[{name}]."
    if _determines([numbers.is_missing(cell) for cell in cells], labels):
        return f"Whether {name} is missing gives the label away. {advice}"
    if _determines(cells, labels):
        return f"{name} alone gives the label away. {advice} If it names a person or a thing, set data.group={name}."
    if not isinstance(column, NumberColumn | DateColumn):
        return None
    values = _as_days(cells, column.order) if isinstance(column, DateColumn) else numbers.as_numbers(cells)
    if values is None:
        return None
    steps = np.diff(values)
    changes = sum(earlier != later for earlier, later in itertools.pairwise(labels))
    follows_rows = ((steps >= 0).all() or (steps <= 0).all()) and steps.any()
    is_sorted_by_label = changes < min(len(set(labels)), len(labels) / 10)
    if follows_rows and is_sorted_by_label:
        return f"The file is sorted by the label, and {name} follows the order of its rows. {advice}"
    targets = numbers.as_numbers(labels) if len(set(labels)) > 20 else None
    if targets is not None and np.ptp(values) and abs(np.corrcoef(values, targets)[0, 1]) > 0.999:
        return f"{name} is almost exactly proportional to the label. {advice}"
    return None


def _determines(values: Sequence[object], labels: list[str]) -> bool:
    """Whether each value's commonest label is right nearly always, where the commonest of all is not."""
    groups = Counter(values)
    if len(groups) < 2 or len(groups) > len(values) / 3:
        return False
    right: dict[object, int] = {}
    for (value, _), count in Counter(zip(values, labels, strict=True)).most_common():
        right.setdefault(value, count)
    errors = len(labels) - sum(right.values())
    baseline_errors = len(labels) - max(Counter(labels).values())
    return baseline_errors >= 10 and errors <= 0.02 * baseline_errors


def _as_days(cells: list[str], order: str | None) -> NDArray[np.float64] | None:
    """None unless every cell is a date."""
    days = {}
    for cell in set(cells):
        when = dates.parse_date(cell, order or "")
        if when is None:
            return None
        days[cell] = dates.PARTS["days"](when)
    return np.array([days[cell] for cell in cells], np.float64)
