"""Reading tables from CSV, Parquet, spreadsheets and JSON."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from trainkit.base.console import say
from trainkit.base.errors import InputError
from trainkit.base.extras import import_extra
from trainkit.config.changes import flatten
from trainkit.config.data import DataConfig
from trainkit.data.io.csv_files import DELIMITERS, HEADER_WITHIN, QUOTE_ADVICE, CsvFile, GrowingCsvFile, Start
from trainkit.data.io.json_files import json_objects
from trainkit.data.io.parquet_files import parquet_rows
from trainkit.data.io.records import CSV_SUFFIXES, JSON_SUFFIXES, file_format
from trainkit.data.io.text_files import open_bytes, open_text
from trainkit.data.table.summary_rows import without_summary_rows
from trainkit.data.table.table import (
    Table,
    cell_of,
    column_key,
    header_width,
    missing_column,
    names_for,
    refuse_too_many_cells,
    table_from_rows,
    tidy,
)

SUFFIXES = (*CSV_SUFFIXES, ".txt", ".gz", ".parquet", ".xlsx", ".xls", ".ods", *JSON_SUFFIXES)

ReadFile = Callable[[Path, DataConfig, Collection[str]], Table]
_Row = TypeVar("_Row")


def read_table(paths: list[Path], data: DataConfig, wanted: Collection[str], read: ReadFile | None = None) -> Table:
    """The rows of the files, one after another. Their headers name at least one column in `wanted`."""
    read = read or _read_file
    table, *others = [read(path, data, wanted) for path in paths]
    for other in others:
        if differing := table.names.keys() ^ other.names.keys():
            raise InputError(f"{other.origin} and {paths[0]} have different columns: only one has {min(differing)}.")
        table.places += other.places
        for key, cells in other.cells.items():
            table.cells[key] += cells
    return table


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
    readers = {"parquet": _read_parquet, "spreadsheet": _read_spreadsheet, "json": _read_json}
    return readers.get(file_format(path))


def _read_file(path: Path, data: DataConfig, wanted: Collection[str]) -> Table:
    read = reader_of(path) or _read_csv
    return without_summary_rows(read(path, data, wanted))


def _read_csv(path: Path, data: DataConfig, wanted: Collection[str]) -> Table:
    with open_text(path, data.encoding) as text:
        file = CsvFile(path, text, tidy)
        table = table_from_csv(file, data, wanted)
    _refuse_swallowed_rows(table, file.multiline)
    return table


def table_from_csv(file: CsvFile, data: DataConfig, wanted: Collection[str]) -> Table:
    start, header = _find_start(file, data, wanted)
    above = file.top[: start.lines_above]
    if any(line.strip(DELIMITERS + ' \n"') and not line.lower().startswith("sep=") for line in above):
        say(f"{file.path.name}: the table starts on line {len(above) + 1}, and what stands above it is skipped.")
    rows = file.rows(start)
    if header is None:
        _, header = next(rows)
    return table_from_rows(header, _with_places(rows, file.path), start.delimiter, file.path)


def _find_start(file: CsvFile, data: DataConfig, wanted: Collection[str]) -> tuple[Start, list[str] | None]:
    """Where the table starts and, if it has no header, the names that data.columns gives its columns."""
    if start := file.find_header(lambda cells: _names_any(cells, wanted)):
        return start, None
    delimiter, width = file.usual_row()
    rows = file.top_rows(delimiter)
    if not data.columns or not any(map(any, rows)):
        raise missing_column(file.path, wanted, rows)
    lines_above = [len(row) for row in rows].index(width)
    return Start(lines_above, delimiter), names_for(width, data.columns, data.label, file.path)


def _names_any(cells: Iterable[str], wanted: Collection[str]) -> bool:
    return not set(map(column_key, wanted)).isdisjoint(map(column_key, cells))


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


def _read_parquet(path: Path, data: DataConfig, wanted: Collection[str]) -> Table:
    rows = parquet_rows(path, shortest_floats=True, check_cells=lambda count: refuse_too_many_cells(count, path))
    return _from_records(_with_places(rows, path), path, wanted)


def _read_json(path: Path, data: DataConfig, wanted: Collection[str]) -> Table:
    example = f'{{"{next(iter(wanted))}": ..., "another column": ...}}'
    return _from_records(json_objects(path, data.encoding, example), path, wanted)


def _from_records(records: Iterable[tuple[str, Mapping[str, Any]]], path: Path, wanted: Collection[str]) -> Table:
    """Nested fields get dotted names, and a field that a record lacks is missing."""
    positions: dict[str, int] = {}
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
    if not _names_any(header, wanted):
        raise missing_column(path, wanted, [header])
    padded = ((place, row + [""] * (len(header) - len(row))) for place, row in rows)
    return table_from_rows(header, padded, "", path)


def _read_spreadsheet(path: Path, data: DataConfig, wanted: Collection[str]) -> Table:
    """The first sheet that has a wanted column."""
    sheets = _sheets(path)
    for name, rows in sheets.items():
        headers = {number: row for number, row in rows[:HEADER_WITHIN] if _names_any(row, wanted)}
        if headers:
            start = max(headers, key=lambda number: sum(map(bool, headers[number])))
            if len(sheets) > 1 or start > rows[0][0]:
                say(f"{path.name}: reading the sheet {name!r}, from its header in row {start}.")
            below = ((number, row) for number, row in rows if number > start)
            return table_from_rows(headers[start], _with_places(below, path), "", path)
    rows = next(iter(sheets.values()), [])
    if not (data.columns and rows):
        raise missing_column(path, wanted, [row for _, row in rows[:HEADER_WITHIN]])
    header = names_for(len(rows[0][1]), data.columns, data.label, path)
    return table_from_rows(header, _with_places(rows, path), "", path)


def _sheets(path: Path) -> dict[str, list[tuple[int, list[str]]]]:
    """By name, those that hold anything: their rows, each with its number."""
    calamine = import_extra("python_calamine", "tables", "Reading a spreadsheet")
    try:
        with open_bytes(path) as file:
            workbook = calamine.CalamineWorkbook.from_filelike(file)
        sheets = {}
        for name in workbook.sheet_names:
            sheet = workbook.get_sheet_by_name(name)
            numbered = enumerate(sheet.to_python(), start=1 + (sheet.start or [0])[0])
            sheets[name] = [(number, cells) for number, row in numbered if any(cells := list(map(cell_of, row)))]
    except calamine.CalamineError as error:
        raise InputError(
            f"{path} is an archive, or a spreadsheet that cannot be read ({error}). "
            "Unpack it, or save the sheet as CSV."
        ) from None
    return {name: rows for name, rows in sheets.items() if rows}
