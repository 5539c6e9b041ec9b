"""From a table's cells to a model's inputs: numbers scaled, categories one-hot, all as the training rows teach."""

import re
import unicodedata
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainkit.base import units
from trainkit.base.console import join_names, say
from trainkit.base.errors import InputError, suggestion
from trainkit.config.schema import DataConfig
from trainkit.data.csv_text import Table, column_key
from trainkit.data.numbers import is_missing, is_number, read_numbers
from trainkit.data.order import Indices

MAX_CATEGORIES = 10_000  # in one column
MAX_VALUES = 2_000_000_000  # rows times inputs

Column = dict[str, Any]  # `name`, and either `mean`, `std` and `flags_missing`, or `categories`

_NO_NAME = {"", "na", "n/a", "#n/a", "nan", "null", "?"}  # "None" and "-" are fair names for a class or a category
_SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average"}
_WITH_UNIT = re.compile(
    r"[-+(']?[$€£¥]?\s?-?\d[\d.,\s]*\s?(%|[$€£¥]|\))?-?|[-+]?\d[\d.,]*\s\w{1,3}|\d+[.,]\d+[a-zA-Z]{1,3}"
)


def labels_of(table: Table, label: str) -> list[str]:
    cells = table.cells[_key_of(table, label, "data.label")]
    if lacking := [place for place, cell in zip(table.places, cells, strict=True) if cell.casefold() in _NO_NAME]:
        others = f", and neither have {len(lacking) - 1:,} more rows" * (len(lacking) > 1)
        raise InputError(f"{lacking[0]} has no {label}{others}. Fill it in or remove the row: none is dropped unasked.")
    last = [column[-1] for column in table.cells.values() if column[-1] not in column[:-1]]
    if summary := next((cell for cell in last if cell.casefold().rstrip(":") in _SUMMARIES), None):
        raise InputError(
            f"{table.places[-1]} holds {summary!r}, so it looks like a summary and not an example. Remove it."
        )
    return cells


def learn_columns(table: Table, train_rows: Indices, data: DataConfig) -> list[Column]:
    """A column's type shows in all its cells. Its scale and its categories come from the training rows alone."""
    left_out = {_key_of(table, name, "data.ignore") for name in data.ignore or []} | {column_key(data.label or "")}
    categorical = {_key_of(table, name, "data.categorical") for name in data.categorical or []}
    empty = [key for key, cells in table.cells.items() if key not in left_out and all(map(is_missing, set(cells)))]
    if empty:
        say(f"These columns are empty, and are skipped: {', '.join(table.names[key] for key in empty)}.")
    keys = sorted(table.cells.keys() - left_out - set(empty))  # so the order of the columns does not matter
    if not keys:
        raise InputError(f"{table.origin} has no column to learn from besides {data.label}.")
    numbers = read_numbers(
        table, [key for key in keys if key not in categorical and _is_numeric(table, key)], data.decimal
    )
    columns: list[Column] = []
    for key in keys:
        if key in numbers:
            values = np.array(numbers[key])[train_rows]
            known = values[~np.isnan(values)] if not np.isnan(values).all() else np.zeros(1)
            scale = {"mean": float(known.mean()), "std": float(known.std()) if np.ptp(known) else 1.0}
            columns.append({"name": key, **scale, "flags_missing": bool(np.isnan(values).any())})
        else:
            categories = sorted({category_of(table.cells[key][row]) for row in train_rows})
            if len(categories) > MAX_CATEGORIES:
                raise InputError(
                    f"{table.names[key]} has more than {MAX_CATEGORIES:,} categories. Add it to data.ignore."
                )
            note_near_twins(categories, f"The column {table.names[key]}")
            columns.append({"name": key, "categories": categories})
    return columns


def encode(table: Table, columns: list[Column], decimal: str | None) -> NDArray[np.float32]:
    """Rows as inputs. A missing number is the mean, and a category that training never saw is no category."""
    keys = [_key_of(table, column["name"], "The model's inputs") for column in columns]
    numbers = read_numbers(table, [column["name"] for column in columns if "mean" in column], decimal)
    if len(table.places) * sum(len(column.get("categories", "1")) for column in columns) > MAX_VALUES:
        raise InputError(
            f"{table.origin} comes to more than {MAX_VALUES:,} inputs. Ignore the columns with most categories."
        )
    parts = []
    for key, column in zip(keys, columns, strict=True):
        if key in numbers:
            values = np.array(numbers[key])[:, None]
            parts.append(np.nan_to_num((values - column["mean"]) / column["std"]).clip(-1e6, 1e6))
            parts += [np.isnan(values)] * column["flags_missing"]
        else:
            parts.append(_one_hot(table, key, column["categories"]))
    return np.concatenate(parts, axis=1, dtype=np.float32)


def describe(columns: list[Column]) -> str:
    """How each column was read, so that no choice of type goes unseen."""
    numeric = [column["name"] for column in columns if "mean" in column]
    categorical = [f"{column['name']} ({len(column['categories'])})" for column in columns if "mean" not in column]
    kinds = {"numbers": numeric, "categories": categorical}
    return "; ".join(f"{kind}: {join_names(names, 12)}" for kind, names in kinds.items() if names)


def note_near_twins(values: list[str], what: str) -> None:
    seen: dict[str, str] = {}
    for value in values:
        loosely = "".join(unicodedata.normalize("NFKC", value).casefold().rstrip(".,;").split())
        if (twin := seen.setdefault(loosely, value)) != value:
            say(f"{what} has both {twin!r} and {value!r}, which count as different. If not, spell them alike.")


def _key_of(table: Table, name: str, wanted_by: str) -> str:
    if column_key(name) not in table.cells:
        near = suggestion(name, table.names.values(), "Is it")
        raise InputError(f"{wanted_by}: {table.origin} has no column {name!r}.{near}")
    return column_key(name)


def _is_numeric(table: Table, key: str) -> bool:
    """Mostly numbers: the exceptions are then refused. So are columns that would make senseless categories."""
    counts = Counter(cell for cell in table.cells[key] if not is_missing(cell))
    total = counts.total()

    def refusal(cell: str, problem: str, fix: str) -> InputError:
        place, name = table.places[table.cells[key].index(cell)], table.names[key]
        return InputError(
            f"{place}: {name} is {cell[:40]!r}, {problem}. {fix} data.categorical=[{name}] or data.ignore=[{name}]."
        )

    if sum(count for cell, count in counts.items() if is_number(cell)) * 2 >= total:
        if code := next((cell for cell in counts if re.fullmatch(r"0\d+", cell)), None):
            raise refusal(code, "which looks like a code and not an amount", "Drop the leading zeros, or set")
        return True
    with_units = [cell for cell in counts if _WITH_UNIT.fullmatch(cell) and not is_number(cell)]
    if sum(counts[cell] for cell in with_units) * 2 >= total:
        raise refusal(with_units[0], "which looks like a number with a unit or a sign", "Write plain numbers, or set")
    if len(counts) > max(20, total // 2):
        problem = f"one of {len(counts):,} different values in {total:,} rows, like an id, a date or free text"
        raise refusal(next(iter(counts)), problem, "Set")
    return False


def category_of(cell: str) -> str:
    return "" if cell.casefold() in _NO_NAME else cell


def _one_hot(table: Table, key: str, categories: list[str]) -> NDArray[np.bool_]:
    index = {category: number for number, category in enumerate(categories)}
    numbers = np.array([index.get(category_of(cell), -1) for cell in table.cells[key]])
    if (unseen := np.flatnonzero(numbers < 0)).size:
        cell = table.cells[key][unseen[0]]
        say(
            f"{table.names[key]} has a value that training never saw in {units.plural(unseen.size, 'row')}, first "
            f"{cell!r} at {table.places[unseen[0]]}. It counts as none of the categories.{suggestion(cell, categories)}"
        )
    return np.asarray(numbers[:, None] == np.arange(len(categories)))
