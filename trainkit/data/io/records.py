"""Telling a file's format, and reading its records, with their nested fields and whole texts."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from trainkit.base.errors import InputError
from trainkit.data.io.csv_files import DELIMITERS, CsvFile, Start, refuse_repeated_names, width_problem
from trainkit.data.io.json_files import json_objects
from trainkit.data.io.parquet_files import parquet_rows
from trainkit.data.io.text_files import open_bytes, open_text

CSV_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

Format = Literal["parquet", "spreadsheet", "csv", "json", "other"]
Record = dict[str, Any]


def file_format(path: Path) -> Format:
    """A binary format is told by its first bytes, and one of text by its name. Any may be gzipped."""
    name = path.name.lower().removesuffix(".gz")
    with open_bytes(path) as file:
        magic = file.read(4)
        # A text too may start with these four letters.
        if magic == b"PAR1" and (name.endswith((".parquet", ".pq")) or b"\0" in file.read(4096)):
            return "parquet"
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        return "spreadsheet"
    if name.endswith(CSV_SUFFIXES):
        return "csv"
    return "json" if name.endswith(JSON_SUFFIXES) else "other"


def is_named_as_records(path: Path, name: str) -> bool:
    """All of the name's suffixes count, as in chats.jsonl.1."""
    return file_format(path) != "other" or not set(Path(name.lower()).suffixes).isdisjoint(CSV_SUFFIXES + JSON_SUFFIXES)


def first_record_in(path: Path, encoding: str | None, is_header: Callable[[Record], bool]) -> Record:
    """Empty if there is none, or if the file cannot be read as records."""
    try:
        return next(read_records(path, encoding, "", is_header), ("", Record()))[1]
    except InputError:
        return {}


def read_records(
    path: Path, encoding: str | None, example: str, is_header: Callable[[Record], bool]
) -> Iterator[tuple[str, Record]]:
    """Each record with its place in the file. `example` shows what a line of JSON Lines should look like."""
    match file_format(path):
        case "parquet":
            return parquet_records(path)
        case "spreadsheet":
            raise InputError(f"{path} is a spreadsheet or an archive. Save it as CSV, or unpack it.")
        case "csv":
            return _csv_records(path, encoding, is_header)
        case _:
            return json_objects(path, encoding, example)


def parquet_records(path: Path) -> Iterator[tuple[str, Record]]:
    for number, row in parquet_rows(path):
        yield f"{path}, row {number}", {name: _without_nulls(value) for name, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """In Parquet every object of a column has every field, with null for those that it was saved without."""
    if isinstance(value, dict):
        return {name: _without_nulls(field) for name, field in value.items() if field is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _csv_records(path: Path, encoding: str | None, is_header: Callable[[Record], bool]) -> Iterator[tuple[str, Record]]:
    with open_text(path, encoding) as text:
        file = CsvFile(path, text)
        if not file.top:
            return
        start = file.find_header(lambda names: is_header(dict.fromkeys(names)))
        if start is None:  # the caller says which fields it misses
            start = Start(0, max(DELIMITERS, key=file.top[0].count))
        rows = file.rows(start)
        _, first_row = next(rows, (0, list[str]()))
        header = [name.strip() for name in first_row]
        refuse_repeated_names(header, header, path)
        named = sum(map(bool, header))
        for line, row in rows:
            place = f"{path}:{line}"
            if problem := width_problem(row, len(header), start.delimiter, place, fewest=named):
                raise InputError(problem)
            yield place, {name: cell for name, cell in zip(header, row, strict=False) if name}
