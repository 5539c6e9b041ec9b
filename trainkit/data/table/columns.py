"""From a table's cells to a model's inputs. Scales, bins and categories are learnt from the training rows alone.

| Column   | Dense, for an MLP or your own model  | Indexed, for the tabular model                       |
| number   | standardised; a flag if missing      | the same, and its position among quantile bins       |
| date     | as the numbers in `dates.PARTS`      | the same                                             |
| category | one-hot                              | its index from 1; 0 if training never saw it         |
| text     | a 1 for each hashed n-gram           | the n-grams' ids from 1, padded with 0               |

One-hot vectors and padding are made batch by batch, so memory grows with the file and not with the categories.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from datetime import datetime, timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainkit.base import units
from trainkit.base.console import join_names, say
from trainkit.base.errors import InputError, suggestion
from trainkit.config.data import DataConfig
from trainkit.data.order import Indices
from trainkit.data.table import dates, numbers
from trainkit.data.table.column_kinds import INPUT_KINDS, decide_columns, decisions_table, without_units
from trainkit.data.table.ngrams import ngram_ids
from trainkit.data.table.spellings import NO_NAME, matcher, note_spellings, truth_of, usual_spellings
from trainkit.data.table.table import Table, TypedNumber

MAX_CATEGORIES = 100_000  # in one column
MAX_BINS, ROWS_A_BIN, BINS_IN_ALL = 128, 100, 4096  # for one number; training rows for each bin; over all numbers
MAX_NGRAMS = 2048  # of one cell
COMMON_ROWS = 5  # a category with fewer rows may name a person, so it is not quoted to others
COMMON_SHARE = 0.02  # nor is one with a smaller share of the rows
BUCKETS = {"dense": 2**12, "indexed": 2**16}  # the most into which n-grams are hashed

Column = dict[str, Any]  # as docs/formats.md describes it
Preprocessing = Mapping[str, Any]
Floats = NDArray[np.float32]
Block = Floats | Callable[[Indices], Floats]  # some of the inputs: of all rows, or made for the rows that are asked for


def kind_of(column: Column) -> str:
    """Format 1 does not name it."""
    return str(column.get("kind", "number" if "mean" in column else "category"))


def notation_of(preprocessing: Preprocessing) -> numbers.Notation | None:
    """None for format 1, whose columns are read as they were then: with no units, and each spelling a category."""
    return numbers.Notation(**preprocessing["notation"]) if "notation" in preprocessing else None


def common_shares(column: Column) -> dict[str, float]:
    """The categories that may be quoted to others, each with its share of the training rows."""
    return dict(column.get("common", {}))


def suggesting_only_common(preprocessing: Preprocessing) -> dict[str, Any]:
    """The preprocessing for other people's inputs: its warnings quote no rare category."""
    columns = [column | {"suggested": list(common_shares(column))} for column in preprocessing["columns"]]
    return {**preprocessing, "columns": columns}


def example_value(column: Column, least_share: float = COMMON_SHARE) -> str | float:
    """A value that shows how the column is written. A category needs `least_share` of the rows, or it is missing."""
    if (kind := kind_of(column)) == "number":
        mean = float(f"{example_number(column):.4g}")
        return numbers.as_cell(mean, column["unit"]) if column.get("unit") in numbers.REQUIRED_UNITS else mean
    if kind == "date":
        return (dates.EPOCH + timedelta(days=example_number(column["parts"]["days"]))).date().isoformat()
    if kind == "text":
        return "some text"
    return next((name for name, share in common_shares(column).items() if share >= least_share), "")


def example_number(learnt: Mapping[str, Any]) -> float:
    """The mean, unless that may be the value of the only row that has one."""
    low, high = learnt.get("range", (0, 1))
    return 0.0 if learnt["flags_missing"] and low == high else float(learnt["mean"])


def fit_columns(
    table: Table, train_rows: Indices, data: DataConfig, encoding: str, is_sample: bool = False, fewest: int = 1
) -> dict[str, Any]:
    """A table's preprocessing. A column's kind shows in all its cells. A sample stands for many more rows.

    No category is stored that has under `fewest` rows, and no number so extreme that under `fewest` rows reach it.
    """
    table = with_missing(table, data.missing or [])
    decisions = decide_columns(table, data)
    say(decisions_table(table, decisions))
    inputs = sorted(key for key, one in decisions.items() if one.kind in INPUT_KINDS)  # so their order does not matter
    if not inputs:
        raise InputError(f"{table.origin} has no column to learn from besides {data.label}.")
    numeric = [key for key in inputs if decisions[key].kind == "number"]
    plain = without_units(table, numeric)
    notation = numbers.Notation(numbers.shown_mark(plain, numeric, data.decimal), table.delimiter)
    values = numbers.read_numbers(plain, numeric, data.decimal, notation)
    rows = len(train_rows) * (10 if is_sample else 1)
    bins = min(MAX_BINS, rows // ROWS_A_BIN, BINS_IN_ALL // (len(numeric) + 1)) if encoding == "indexed" else 0
    columns = []
    for key in inputs:
        kind, unit = decisions[key].kind, decisions[key].unit
        if kind == "number":
            learnt = _fit_number(values[key][train_rows], bins, fewest) | ({"unit": unit} if unit else {})
        elif kind == "date":
            learnt = _fit_date(table, key, train_rows, data.date_order, bins, fewest)
        elif kind == "text":
            learnt = _fit_text([table.cells[key][row] for row in train_rows], BUCKETS[encoding])
        else:
            learnt = _fit_category([table.cells[key][row] for row in train_rows], table.names[key], fewest)
        columns.append({"name": key, "kind": kind, **learnt})
    return {
        "columns": columns,
        "ids": [key for key, one in decisions.items() if one.kind == "id"],
        "header": [name for key, name in table.names.items() if key in inputs],
        "encoding": encoding,
        "notation": asdict(notation),
        "missing": data.missing or [],
    }


def _fit_number(values: NDArray[np.float64], bins: int, fewest: int) -> dict[str, Any]:
    known = values[~np.isnan(values)].clip(-1e150, 1e150)  # beyond which a square overflows
    known = known.clip(*np.sort(known)[[fewest - 1, -fewest]]) if len(known) >= 2 * fewest - 1 else np.zeros(1)
    learnt = {
        "mean": float(known.mean()),
        "std": float(known.std()) if np.ptp(known) else 1.0,
        "flags_missing": bool(np.isnan(values).any()),
        "range": [float(known.min()), float(known.max())],
    }
    if bins < 2 or len(distinct := np.unique(known)) < 3:
        return learnt
    # With few enough values each is an edge, so that a rare one, such as a particular sum of money, can be told.
    if len(distinct) <= bins:
        return learnt | {"edges": distinct.tolist(), "is_discrete": True}
    return learnt | {"edges": np.unique(np.quantile(known, np.linspace(0, 1, bins + 1))).tolist()}


def _fit_date(
    table: Table, key: str, train_rows: Indices, declared: str | None, bins: int, fewest: int
) -> dict[str, Any]:
    found, order = dates.read_dates(table, key, declared, None)
    parts = {name: _date_part(table, key, found, name)[train_rows] for name in dates.PARTS}
    varying = [
        name for name, values in parts.items() if name == "days" or len(np.unique(values[~np.isnan(values)])) > 1
    ]
    return {"order": order, "parts": {name: _fit_number(parts[name], bins, fewest) for name in varying}}


def _fit_text(cells: list[str], buckets: int) -> dict[str, Any]:
    lengths = [len(ngram_ids(cell, buckets, MAX_NGRAMS)) for cell in cells[:: 1 + len(cells) // 2000]]
    # A column with little text gets fewer buckets, which keeps the model small and its steps fast.
    buckets = min(buckets, 2 ** max(10, math.ceil(math.log2(1 + len(cells) * np.mean(lengths) / 4))))
    return {"buckets": buckets, "ngrams": min(MAX_NGRAMS, 16 + int(np.quantile(lengths, 0.99)))}


def _fit_category(cells: list[str], name: str, fewest: int) -> dict[str, Any]:
    usual = usual_spellings(map(category_of, cells))
    counts = Counter(usual[category_of(cell)] for cell in cells)
    if len(categories := sorted(category for category in counts if counts[category] >= fewest)) > MAX_CATEGORIES:
        raise InputError(f"{name} has more than {MAX_CATEGORIES:,} categories. Add it to data.text or data.ignore.")
    note_spellings(usual, f"The column {name}")
    common_rows = max(COMMON_ROWS, COMMON_SHARE * len(cells))
    common = [category for category in categories if category and counts[category] >= common_rows]
    shares = {category: (100 * counts[category] // len(cells)) / 100 for category in common}
    return {"categories": categories, "common": shares}


def layout_of(preprocessing: Preprocessing) -> dict[str, Any]:
    """Where the tabular model finds what in an indexed row: numbers and flags, positions, categories, then texts."""
    columns = preprocessing["columns"]
    numeric = [one for column in columns for one in column.get("parts", {"": column}).values() if "mean" in one]
    return {
        "numbers": sum(1 + one["flags_missing"] for one in numeric),
        "bins": [len(one["edges"]) - 1 for one in numeric if "edges" in one],
        "discrete": [one.get("is_discrete", False) for one in numeric if "edges" in one],
        "categories": [len(column["categories"]) for column in columns if "categories" in column],
        "texts": [[column["ngrams"], column["buckets"]] for column in columns if "ngrams" in column],
    }


def encode_columns(
    table: Table, preprocessing: Preprocessing, data: DataConfig, warn: Callable[[str], None] = say
) -> Callable[[Indices], Floats]:
    """A function from rows to inputs. `data` says how this file writes numbers and dates, if the user has said."""
    columns, is_indexed = preprocessing["columns"], preprocessing.get("encoding") == "indexed"
    for column in columns:
        table.key_of(column["name"], "The model's inputs")
    table = with_missing(table, [*preprocessing.get("missing", []), *(data.missing or [])])
    values = read_numeric_columns(table, preprocessing, data.decimal)
    blocks: list[tuple[int, Block]] = []  # each with its place in the indexed layout
    for column in columns:
        key, kind = column["name"], kind_of(column)
        if kind == "number":
            blocks += _number_blocks(values[key], column)
            _warn_if_far_outside(table, key, values[key], column, warn)
        elif kind == "date":
            found = dates.read_dates(table, key, data.date_order, column["order"])[0]
            _warn_if_far_outside(table, key, _date_part(table, key, found, "days"), column["parts"]["days"], warn)
            for name, part in column["parts"].items():
                blocks += _number_blocks(_date_part(table, key, found, name), part)
        elif kind == "text":
            blocks.append((3, _text_block(table.cells[key], column, is_indexed)))
        else:
            indices = _category_indices(table, column, notation_of(preprocessing) is None, warn)
            blocks.append((2, _category_block(indices, len(column["categories"]), is_indexed)))
    ordered = [block for _, block in (sorted(blocks, key=lambda one: one[0]) if is_indexed else blocks)]
    joined: list[Any] = []  # neighbouring arrays as one, so that a batch of a wide table takes few calls
    for is_function, group in itertools.groupby(ordered, callable):
        run: list[Any] = list(group)
        joined += run if is_function else [np.concatenate(run, axis=1).__getitem__]
    return lambda rows: np.concatenate([block(rows) for block in joined], axis=1)


def read_numeric_columns(
    table: Table, preprocessing: Preprocessing, decimal: str | None
) -> dict[str, NDArray[np.float64]]:
    """Each in the unit that it had in training."""
    numeric = [one for one in preprocessing["columns"] if kind_of(one) == "number"]
    if (notation := notation_of(preprocessing)) is not None:
        table = replace(table, cells=table.cells | {one["name"]: _plain_cells(table, one) for one in numeric})
    return numbers.read_numbers(table, [one["name"] for one in numeric], decimal, notation)


def plain_number(cell: str, column: Column) -> str | None:
    """A cell without its unit. None if it is not in the column's unit, or is a bare number that may be a share."""
    (plain, unit), expected = numbers.split_unit(cell), column.get("unit", "")
    if not numbers.is_number(plain):  # a column of 0 and 1 may be saved as FALSE and TRUE
        return TypedNumber(int(truth_of(cell) or 0)) if cell.casefold() in ("true", "false") else cell
    if unit == "%" and not expected and (min(limits := column.get("range", [-1])) >= 0 and max(limits) <= 1):
        share = numbers.parse(plain, "point" if "." in plain else "comma")  # training had shares, as Excel stores them
        return None if share is None else TypedNumber(round(share / 100, 12))
    needs_unit = expected in numbers.REQUIRED_UNITS or unit in numbers.REQUIRED_UNITS
    if unit != expected and (needs_unit or (unit and expected)) and re.search("[1-9]", plain):
        return None
    return plain


def _plain_cells(table: Table, column: Column) -> list[str]:
    key = column["name"]
    if column.get("unit") == "%" and table.origin.lower().endswith((".xlsx", ".xls", ".ods")):
        cells = table.cells[key]  # a spreadsheet stores 12% as 0.12
        if all(isinstance(cell, TypedNumber) and abs(float(cell)) <= 1 for cell in cells if cell):
            return [cell and TypedNumber(round(100 * float(cell), 10)) for cell in cells]
    plain = {cell: plain_number(cell, column) for cell in dict.fromkeys(table.cells[key])}
    if odd := next((cell for cell in plain if plain[cell] is None), None):
        had = f"numbers in {column['unit']}" if "unit" in column else "plain numbers"
        raise InputError(
            f"{table.place_of(key, odd)} is {odd!r}, and training had {had} there. Write it as those were."
        )
    return [plain[cell] or "" for cell in table.cells[key]]


def _number_blocks(values: NDArray[np.float64], learnt: Mapping[str, Any]) -> list[tuple[int, Block]]:
    """A missing number is the mean."""
    is_missing = np.isnan(values)
    with np.errstate(over="ignore"):
        found = [(0, np.nan_to_num((values - learnt["mean"]) / learnt["std"]).clip(-1e6, 1e6))]
    if learnt["flags_missing"]:
        found.append((0, is_missing))
    if edges := learnt.get("edges"):
        found.append((1, np.interp(np.where(is_missing, learnt["mean"], values), edges, np.arange(len(edges)))))
    return [(place, block[:, None].astype(np.float32)) for place, block in found]


def _warn_if_far_outside(
    table: Table, key: str, values: NDArray[np.float64], learnt: Mapping[str, Any], warn: Callable[[str], None]
) -> None:
    """By more than ten times the training range, as a value in another unit would be. Format 1 stores no range."""
    low, high = learnt.get("range", (0, 0))
    far = np.flatnonzero((values < low - 10 * (high - low)) | (values > high + 10 * (high - low)))
    if high > low and far.size:
        others = f", and so are {units.plural(far.size - 1, 'more row')}" if far.size > 1 else ""
        warn(
            f"{table.places[far[0]]}: {table.names[key]} is {table.cells[key][far[0]][:40]!r}, far outside the range "
            f"that training saw{others}. Check it: the prediction is unreliable."
        )


def _date_part(table: Table, key: str, found: Mapping[str, datetime], name: str) -> NDArray[np.float64]:
    by_cell = {cell: dates.PARTS[name](when) for cell, when in found.items()}
    return np.array([by_cell.get(cell, math.nan) for cell in table.cells[key]], np.float64)


def _text_block(cells: list[str], column: Column, is_indexed: bool) -> Block:
    by_cell = {cell: ngram_ids(cell, column["buckets"], column["ngrams"]) for cell in set(cells)}

    def block(rows: Indices) -> Floats:
        inputs = np.zeros((len(rows), column["ngrams" if is_indexed else "buckets"]), np.float32)
        for row, ids in zip(inputs, (by_cell[cells[row]] for row in rows), strict=True):
            if is_indexed:
                row[: len(ids)] = ids
            else:
                row[ids - 1] = 1
        return inputs

    return block


def category_of(cell: str) -> str:
    return "" if cell.casefold() in NO_NAME else cell


def _category_indices(table: Table, column: Column, is_exact: bool, warn: Callable[[str], None]) -> Indices:
    """From 1, and 0 for a value that training never saw."""
    key = column["name"]
    categories: list[str] = column["categories"]
    find = {value: number for number, value in enumerate(categories)}.get if is_exact else matcher(categories)
    found = {cell: find(category_of(cell)) for cell in set(table.cells[key])}
    indices = np.array([0 if (index := found[cell]) is None else index + 1 for cell in table.cells[key]])
    if (unseen := np.flatnonzero(indices == 0)).size:
        cell = table.cells[key][unseen[0]]
        rest = [repr(one[:100]) for one in sorted(found) if found[one] is None and one != cell]
        which = f", such as {join_names(rest, 5)}" if rest else ""
        others = f" (nor its values in {units.plural(unseen.size - 1, 'more row')}{which})" if unseen.size > 1 else ""
        is_whole_column = 1 < unseen.size == len(indices)
        suggested = column.get("suggested", categories)
        listed = join_names([*suggested, "..."] if len(suggested) < len(categories) else suggested, 8)
        known = f" No row has one of them: {listed}." if is_whole_column and suggested else ""
        shown = repr(cell[:100]) if cell else "missing"
        warn(
            f"{table.place_of(key, cell)} is {shown}, which training never saw{others}. "
            f"It counts as none of the categories.{suggestion(cell, suggested[:10_000]) or known}"
        )
    return indices


def _category_block(indices: Indices, count: int, is_indexed: bool) -> Block:
    if is_indexed:
        return indices[:, None].astype(np.float32)
    return lambda rows: (indices[rows, None] == np.arange(1, count + 1)).astype(np.float32)


def with_missing(table: Table, markers: list[str]) -> Table:
    if not (folded := {marker.casefold() for marker in markers}):
        return table
    cells = {key: ["" if cell.casefold() in folded else cell for cell in column] for key, column in table.cells.items()}
    return replace(table, cells=cells)
