"""Reading tables from CSV, Parquet, spreadsheets and JSON Lines."""

from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from trainkit.base.console import say
from trainkit.base.errors import InputError
from trainkit.base.extras import import_extra
from trainkit.config.changes import flatten
from trainkit.config.data import DataConfig
from trainkit.data.io.text_files import json_lines, open_bytes
from trainkit.data.table.csv_table import read_csv
from trainkit.data.table.summary_rows import without_summary_rows
from trainkit.data.table.table import (
    HEADER_WITHIN,
    MAX_CELLS,
    Table,
    cell_of,
    column_key,
    missing_column,
    names_for,
    table_from_rows,
    tidy,
)

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".csv", ".tsv", ".txt", ".gz", ".parquet", ".xlsx", ".xls", ".ods", *_JSON_SUFFIXES)


ReadFile = Callable[[Path, DataConfig, Collection[str]], Table]


def read_table(paths: list[Path], data: DataConfig, wanted: Collection[str], read: ReadFile | None = None) -> Table:
    """The rows of the files, one after another. Their headers name at least one column in `wanted`."""
    tables = [(read or _read_file)(path, data, wanted) for path in paths]
    for more in tables[1:]:
        if differing := tables[0].names.keys() ^ more.names.keys():
            raise InputError(f"{more.origin} and {paths[0]} have different columns: only one has {min(differing)}.")
        tables[0].places += more.places
        for key, cells in more.cells.items():
            tables[0].cells[key] += cells
    return tables[0]


def reader_of(path: Path) -> ReadFile | None:
    """None for CSV."""
    with open_bytes(path) as file:
        start = file.read(4)
    if start == b"PAR1":
        return _read_parquet
    if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        return _read_spreadsheet
    return _read_json if path.name.lower().removesuffix(".gz").endswith(_JSON_SUFFIXES) else None


def _read_file(path: Path, data: DataConfig, wanted: Collection[str]) -> Table:
    return without_summary_rows((reader_of(path) or read_csv)(path, data, wanted))


def _read_parquet(path: Path, data: DataConfig, wanted: Collection[str]) -> Table:
    parquet = import_extra("pyarrow.parquet", "tables", "Reading Parquet")
    try:
        with open_bytes(path) as file:
            stored = parquet.ParquetFile(file)
            if stored.metadata.num_rows * stored.metadata.num_columns > MAX_CELLS:
                raise InputError(f"{path} has more than {MAX_CELLS:,} cells. Use fewer rows or columns.")
            records = (record for batch in stored.iter_batches(4096) for record in _shortest_floats(batch).to_pylist())
            return _from_records(enumerate(records, start=1), path, wanted)
    except (import_extra("pyarrow", "tables", "Reading Parquet").ArrowException, OSError) as error:
        raise InputError(f"{path} is a damaged or incomplete Parquet file ({error}). Fetch it again.") from None


def _shortest_floats(batch: Any) -> Any:
    """A float32 of 0.1 would otherwise be read as 0.10000000149."""
    for number, column in enumerate(batch.columns):
        if column.type == "float32":
            batch = batch.set_column(number, batch.schema.names[number], column.cast("string").cast("float64"))
    return batch


def _read_json(path: Path, data: DataConfig, wanted: Collection[str]) -> Table:
    lines = json_lines(path, data.encoding, f'{{"{next(iter(wanted))}": ..., "another column": ...}}')
    return _from_records(((int(place.rpartition(":")[2]), record) for place, record in lines), path, wanted)


def _from_records(records: Iterable[tuple[int, Mapping[str, Any]]], path: Path, wanted: Collection[str]) -> Table:
    """Nested fields get dotted names, and a field that a record lacks is missing."""
    positions: dict[str, int] = {}
    rows = []
    for number, record in records:
        cells = {
            positions.setdefault(name, len(positions)): cell_of(value)
            for name, value in flatten(record).items()
            if not name.startswith("__index_level_")  # pandas' own index
        }
        rows.append((number, [cells.get(position, "") for position in range(len(positions))]))
        if len(rows) * len(positions) > MAX_CELLS:
            raise InputError(f"{path} has more than {MAX_CELLS:,} cells. Use fewer rows or columns.")
    header = list(map(tidy, positions))
    if not {column_key(name) for name in wanted} & set(map(column_key, header)):
        raise missing_column(path, wanted, [header])
    return table_from_rows(header, ((number, row + [""] * (len(header) - len(row))) for number, row in rows), "", path)


def _read_spreadsheet(path: Path, data: DataConfig, wanted: Collection[str]) -> Table:
    """The first sheet that has a wanted column."""
    keys, sheets = {column_key(name) for name in wanted}, _sheets(path)
    for name, rows in sheets.items():
        headers = [(number, row) for number, row in rows[:HEADER_WITHIN] if keys & set(map(column_key, row))]
        if headers:
            start, header = max(headers, key=lambda one: sum(map(bool, one[1])))
            if len(sheets) > 1 or start > rows[0][0]:
                say(f"{path.name}: reading the sheet {name!r}, from its header in row {start}.")
            return table_from_rows(header, ((number, row) for number, row in rows if number > start), "", path)
    rows = next(iter(sheets.values()), [])
    if not (data.columns and rows):
        raise missing_column(path, wanted, [row for _, row in rows[:HEADER_WITHIN]])
    return table_from_rows(names_for(len(rows[0][1]), data.columns, data.label, path), iter(rows), "", path)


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
