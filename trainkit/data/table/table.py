"""A table in memory, as cells of text, whatever file it came from. Nothing here decides what a cell means."""

import decimal
import itertools
import json
import re
import sys
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from trainkit.base.console import join_names, say
from trainkit.base.errors import InputError, suggestion
from trainkit.data.io.csv_files import refuse_repeated_names, width_problem

MAX_CELLS = 100_000_000  # a table is held in memory
CELLS_AT_ONCE = 20_000
MANY_CELLS = 200_000  # from which a repeated text is held once
CORRECT_THE_CELL = (
    "Correct it, leave it empty, or add it to data.missing. "
    "In a new run, the column can also go in data.categorical or data.ignore."
)


class TypedNumber(str):
    """A cell that its file stores as a number, so that its decimal mark is beyond doubt."""


class CellError(InputError):
    """One cell cannot be read. Its message speaks of files, and `for_a_form` of the value alone."""

    def __init__(self, table: "Table", key: str, cell: str, problem: str, fix: str, fix_in_a_form: str = "") -> None:
        start = f"{table.place_of(key, cell)} is {cell[:40]!r}, {problem}."
        super().__init__(f"{start} {fix}")
        self.key = key
        self.for_a_form = f"{start} {fix_in_a_form or fix}"


@dataclass
class Table:
    origin: str
    delimiter: str  # "" if it is not from a CSV file
    names: dict[str, str]  # by key, as the header spells them
    cells: dict[str, list[str]]  # by key
    places: list[str] = field(default_factory=list)  # each row's file and line
    sheet: str = ""  # of a workbook

    def select(self, rows: Sequence[int]) -> "Table":
        cells = {key: [column[row] for row in rows] for key, column in self.cells.items()}
        return replace(self, cells=cells, places=[self.places[row] for row in rows])

    def joined(self, *others: "Table") -> "Table":
        for other in others:
            if differing := self.names.keys() ^ other.names.keys():
                raise InputError(
                    f"{other.origin} and {self.origin} have different columns: only one has {min(differing)}."
                )
        tables = (self, *others)
        cells = {key: list(itertools.chain.from_iterable(table.cells[key] for table in tables)) for key in self.cells}
        return (
            replace(self, cells=cells, places=[place for table in tables for place in table.places]) if others else self
        )

    def with_missing(self, markers: Collection[str]) -> "Table":
        """With these cells emptied."""
        folded = {marker.casefold() for marker in markers}
        if not folded:
            return self
        cells = {key: ["" if cell.casefold() in folded else cell for cell in self.cells[key]] for key in self.cells}
        return replace(self, cells=cells)

    def key_of(self, name: str, wanted_by: str) -> str:
        if column_key(name) not in self.cells:
            near = suggestion(name, self.names.values(), "Is it")
            raise InputError(f"{wanted_by}: {self.origin} has no column {name!r}.{near}")
        return column_key(name)

    def place_of(self, key: str, cell: str) -> str:
        """Where a value first stands, and in which column."""
        return f"{self.places[self.cells[key].index(cell)]}: {self.names[key]}"


def tidy(cell: str) -> str:
    """Without the spaces and invisible marks around it, and with accents composed."""
    return cell.strip() if cell.isascii() else unicodedata.normalize("NFC", cell.strip().strip("\ufeff\u200b").strip())


def column_key(name: str) -> str:
    """What two spellings of one column's name have in common."""
    return "_".join(tidy(name).casefold().split())


def cell_of(value: Any) -> str:
    """A value from JSON, Parquet or a spreadsheet, as a cell."""
    if value is None or type(value).__name__ == "NAType" or value != value:  # pandas' NA, and NaN
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | decimal.Decimal):
        return TypedNumber(str(value).removesuffix(".0"))
    if isinstance(value, timedelta):  # `str` would count the days apart
        minutes, seconds = divmod(round(abs(value.total_seconds()), 6), 60)
        clock = f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}".rstrip("0").removesuffix(".")
        return "-" * (value < timedelta(0)) + clock
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return tidy(str(value))


def names_any(cells: Iterable[str], wanted: Collection[str]) -> bool:
    return not set(map(column_key, wanted)).isdisjoint(map(column_key, cells))


def names_for(width: int, columns: list[str], label: str, origin: Path) -> list[str]:
    """The header that data.columns gives a file. One that is only to be predicted may lack the label's column."""
    unlabelled = [name for name in columns if column_key(name) != column_key(label)]
    if width not in (len(columns), len(unlabelled)):
        raise InputError(f"data.columns names {len(columns)} columns, and {origin} has {width}. Name each, in order.")
    return columns if width == len(columns) else unlabelled


def missing_column(path: Path, wanted: Collection[str], top_rows: list[list[str]]) -> InputError:
    """For a file none of whose first rows names a wanted column."""
    first = max(top_rows, key=lambda row: sum(map(bool, row)), default=[])
    if not any(first):
        return InputError(f"{path} is empty.")
    name = next(iter(wanted))
    shown = join_names(first, 30)[:400]
    below = [row for row in top_rows if row is not first and len(row) == len(first)]
    has_number = any(re.fullmatch(r"-?[\d.,]+", cell) for cell in first)
    recurs_below = any(cell and cell == other for row in below for cell, other in zip(first, row, strict=True))
    if (has_number or recurs_below) and not suggestion(name, first):
        return InputError(
            f"{path} has no column {name!r}, and seems to have no header: its first row is {shown}. "
            f"Name its {len(first)} columns in order, as in data.columns=[a,b,{name}]."
        )
    return InputError(f"{path} has no column {name!r}.{suggestion(name, first)} Its header seems to be: {shown}")


def header_width(header: list[str]) -> int:
    return max(number for number, name in enumerate(header, start=1) if column_key(name))


def refuse_too_many_cells(count: int, path: Path) -> None:
    if count > MAX_CELLS:
        raise InputError(f"{path} has more than {MAX_CELLS:,} cells. Use fewer rows or columns.")


def table_from_rows(
    header: list[str],
    rows: Iterable[tuple[str, list[str]]],
    delimiter: str,
    path: Path,
    is_growing: bool = False,
    skips_headers: bool = True,
) -> Table:
    """Each row comes with its place.

    A file that `is_growing` may have no rows yet, and its unnamed columns are skipped whatever they hold.
    """
    keys = [column_key(name) for name in header]
    refuse_repeated_names(header, keys, path)
    width = header_width(header)
    columns: list[list[str]] = [[] for _ in range(width)]
    places: list[str] = []
    rows = iter(rows)
    while part := list(itertools.islice(rows, max(1, CELLS_AT_ONCE // width))):
        kept = []
        starts = {row[0] for _, row in part if skips_headers and (keys[0][:1].isdigit() or not row[0][:1].isdigit())}
        first_cells = {cell for cell in starts if column_key(cell) == keys[0]}
        for place, row in part:
            if len(row) != width and (problem := width_problem(row, width, delimiter, place)):
                raise InputError(problem)
            if row[0] in first_cells and [column_key(cell) for cell in row[:width]] == keys[:width]:
                say(f"{path.name}{place.removeprefix(str(path))} repeats the header, and is skipped.")
                continue
            places.append(place)
            kept.append(row)
        refuse_too_many_cells((len(places) - 1) * width, path)
        for column, cells in zip(columns, zip(*kept, strict=False), strict=False):
            column += map(_interned, cells) if len(places) * width > MANY_CELLS else cells
    if not is_growing:
        if not places:
            raise InputError(f"{path} has a header and no rows.")
        for index, column in enumerate(columns):
            if not keys[index] and any(column):
                _check_unnamed_column(column, index + 1, path)
    names = {key: name for key, name in zip(keys, header, strict=True) if key}
    return Table(
        str(path), delimiter, names, {key: column for key, column in zip(keys, columns, strict=False) if key}, places
    )


def _interned(cell: str) -> str:
    return sys.intern(cell) if type(cell) is str else cell


def _check_unnamed_column(cells: list[str], number: int, path: Path) -> None:
    if not all(cell.isdecimal() for cell in cells) or len(set(cells)) < len(cells):
        raise InputError(f"{path}: column {number} has values but no name. Name it in the header.")
    say(f"{path.name}: column {number} has no name and numbers the rows, so it is skipped.")
