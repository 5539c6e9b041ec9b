"""Reading tables from CSV, Parquet, spreadsheets and JSON."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from trainkit.base.console import say
from trainkit.base.errors import InputError
from trainkit.config.changes import flatten
from trainkit.config.data import DataConfig
from trainkit.data.io.csv_files import DELIMITERS, QUOTE_ADVICE, CsvFile, GrowingCsvFile, Rows, Start
from trainkit.data.io.json_files import json_objects
from trainkit.data.io.parquet_files import parquet_rows
from trainkit.data.io.records import CSV_SUFFIXES, JSON_SUFFIXES, file_format
from trainkit.data.io.text_files import open_text
from trainkit.data.table.spreadsheets import read_workbook
from trainkit.data.table.summary_rows import without_subtotals, without_summary_rows
from trainkit.data.table.table import (
    Table,
    cell_of,
    header_width,
    missing_column,
    names_any,
    names_for,
    refuse_too_many_cells,
    table_from_rows,
    tidy,
)

SUFFIXES = (*CSV_SUFFIXES, ".txt", ".gz", ".parquet", ".xlsx", ".xls", ".ods", *JSON_SUFFIXES)

PART_CELLS = 100_000  # about, in one part of a file to predict

ReadFile = Callable[[Path, DataConfig, Collection[str]], Table]
_Row = TypeVar("_Row")


def read_table(paths: list[Path], data: DataConfig, wanted: Collection[str], read: ReadFile | None = None) -> Table:
    """The rows of the files, one after another. Their headers name at least one column in `wanted`."""
    read = read or _read_file
    table, *others = [read(path, data, wanted) for path in paths]
    return table.joined(*others)


def read_good_rows(path: Path, data: DataConfig, wanted: Collection[str]) -> tuple[Table, list[str]]:
    """For a CSV file that is still being appended to: the rows that can be read, and what is wrong with the others."""
    with open_text(path, data.encoding) as text:
        file = GrowingCsvFile(path, text, tidy)
    start, header = _find_start(file, data, wanted)
    if header is None:
        header, start = file.header(start)
    rows = _with_places(file.good_rows(start, header_width(header)), path)
    return table_from_rows(header, rows, start.delimiter, path, is_growing=True), file.problems


def reader_of(path: Path) -> ReadFile | None:
    """None for CSV, as which a file of any other name is read."""
    readers = {"parquet": _read_records, "spreadsheet": read_workbook, "json": _read_records}
    return readers.get(file_format(path))


def read_every_row(path: Path, data: DataConfig, wanted: Collection[str]) -> Table:
    return (reader_of(path) or _read_csv)(path, data, wanted)


def read_in_parts(path: Path, data: DataConfig, wanted: Collection[str]) -> Iterator[Table]:
    """Every row, in memory that does not grow with the file. A workbook or a JSON array is read whole."""
    size = max(100, PART_CELLS // (len(wanted) + 2))
    stored_as = file_format(path)
    if stored_as == "spreadsheet":
        yield read_workbook(path, data, wanted)
    elif stored_as in ("parquet", "json"):
        known: list[str] = []
        for records in _parts(_records(path, data, wanted), size):
            table = _from_records(records, path, wanted, known)
            known = list(table.names.values())
            yield table
    else:
        with open_text(path, data.encoding) as text:
            file = CsvFile(path, text, tidy)
            header, start, rows = _header_and_rows(file, data, wanted, keeps_empty_rows=True)
            for part in _parts(rows, size):
                table = table_from_rows(header, _with_places(part, path), start.delimiter, path)
                _refuse_swallowed_rows(table, file.multiline)
                file.multiline.clear()
                yield table


def _parts(rows: Iterable[_Row], size: int) -> Iterator[list[_Row]]:
    """The first may be empty."""
    rows = iter(rows)
    yield list(itertools.islice(rows, size))
    while part := list(itertools.islice(rows, size)):
        yield part


def _read_file(path: Path, data: DataConfig, wanted: Collection[str]) -> Table:
    return without_summary_rows(without_subtotals(read_every_row(path, data, wanted)))


def _read_csv(path: Path, data: DataConfig, wanted: Collection[str]) -> Table:
    with open_text(path, data.encoding) as text:
        file = CsvFile(path, text, tidy)
        table = table_from_csv(file, data, wanted)
    _refuse_swallowed_rows(table, file.multiline)
    return table


def table_from_csv(file: CsvFile, data: DataConfig, wanted: Collection[str]) -> Table:
    header, start, rows = _header_and_rows(file, data, wanted)
    return table_from_rows(header, _with_places(rows, file.path), start.delimiter, file.path)


def _header_and_rows(
    file: CsvFile, data: DataConfig, wanted: Collection[str], keeps_empty_rows: bool = False
) -> tuple[list[str], Start, Rows]:
    start, header = _find_start(file, data, wanted)
    above = file.top[: start.lines_above]
    if any(line.strip(DELIMITERS + ' \n"') and not line.lower().startswith("sep=") for line in above):
        say(f"{file.path.name}: the table starts on line {len(above) + 1}, and what stands above it is skipped.")
    rows = file.rows(start, keeps_empty_rows)
    if header is None:
        _, header = next(rows)
    return header, start, rows


def _find_start(file: CsvFile, data: DataConfig, wanted: Collection[str]) -> tuple[Start, list[str] | None]:
    """Where the table starts and, if it has no header, the names that data.columns gives its columns."""
    if start := file.find_header(lambda cells: names_any(cells, wanted)):
        return start, None
    delimiter, width = file.usual_row()
    rows = file.top_rows(delimiter)
    if not data.columns or not any(map(any, rows)):
        raise missing_column(file.path, wanted, rows)
    lines_above = [len(row) for row in rows].index(width)
    return Start(lines_above, delimiter), names_for(width, data.columns, data.label, file.path)


def _with_places(numbered: Iterable[tuple[int, _Row]], path: Path) -> Iterator[tuple[str, _Row]]:
    return ((f"{path}:{number}", row) for number, row in numbered)


def _refuse_swallowed_rows(table: Table, multiline: dict[int, str]) -> None:
    """Two stray quotes make one valid cell of all the rows between them. A text's own lines do not look like rows."""
    if not multiline:
        return
    known = [set(map(_shape, column)) for column in table.cells.values()]

    def is_row(line: str) -> bool:
        cells = [_shape(tidy(cell)) for cell in line.split(table.delimiter)]
        familiar = sum(bool(cell) and cell in values for cell, values in zip(cells, known, strict=False))
        return len(cells) >= len(known) > 1 and 2 * familiar >= len(known)

    for number, text in multiline.items():
        lines = [line for line in text.split("\n") if line.strip()]
        if len(lines) > 1 and sum(map(is_row, lines)) >= 0.8 * len(lines):
            raise InputError(
                f"{table.origin}:{number} has a quote that is not closed until line {number + text.count(chr(10))}, so "
                f"the rows between would be read as one cell. {QUOTE_ADVICE}"
            )


def _shape(cell: str) -> str:
    """All numbers are alike."""
    return "0" if re.fullmatch(r"[-+]?[\d.,]+", cell) else cell


def _read_records(path: Path, data: DataConfig, wanted: Collection[str]) -> Table:
    return _from_records(_records(path, data, wanted, lambda count: refuse_too_many_cells(count, path)), path, wanted)


def _records(
    path: Path, data: DataConfig, wanted: Collection[str], check_cells: Callable[[int], None] | None = None
) -> Iterator[tuple[str, dict[str, Any]]]:
    if file_format(path) == "parquet":
        return _with_places(parquet_rows(path, shortest_floats=True, check_cells=check_cells), path)
    return json_objects(path, data.encoding, f'{{"{next(iter(wanted))}": ..., "another column": ...}}')


def _from_records(
    records: Iterable[tuple[str, Mapping[str, Any]]], path: Path, wanted: Collection[str], known: Iterable[str] = ()
) -> Table:
    """Nested fields get dotted names, and a field that a record lacks is missing."""
    positions = {name: position for position, name in enumerate(known)}
    rows = []
    for place, record in records:
        cells = {
            positions.setdefault(name, len(positions)): cell_of(value)
            for name, value in flatten(record).items()
            if not name.startswith("__index_level_")  # pandas' own index
        }
        rows.append((place, [cells.get(position, "") for position in range(len(positions))]))
        refuse_too_many_cells(len(rows) * len(positions), path)
    header = list(map(tidy, positions))
    if not names_any(header, wanted):
        raise missing_column(path, wanted, [header])
    padded = ((place, row + [""] * (len(header) - len(row))) for place, row in rows)
    return table_from_rows(header, padded, "", path)
