"""Records with nested fields and whole texts, from JSON Lines, a JSON array, Parquet or CSV."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from trainkit.base.errors import InputError
from trainkit.data.io.parquet import is_parquet, parquet_records
from trainkit.data.io.text_files import MAX_LINE, json_lines, open_text, refuse_nul

HEADER_WITHIN = 20  # lines from the top of a CSV file
MAX_ARRAY = 1_000_000_000  # characters in a JSON array, which is read whole

Record = dict[str, Any]


def read_records(
    path: Path, encoding: str | None, example: str, is_header: Callable[[Record], bool]
) -> Iterator[tuple[str, Record]]:
    """Each record with its place in the file. `example` shows what a line of JSON Lines should look like."""
    if is_parquet(path):
        return parquet_records(path)
    if path.name.lower().endswith((".xlsx", ".xls", ".ods")):
        raise InputError(f"{path} is a spreadsheet. Save it as CSV.")
    with open_text(path, encoding) as file:
        start = "".join(file.read(4096).split())
    if path.name.lower().removesuffix(".gz").endswith((".csv", ".tsv")):
        return _csv_records(path, encoding, is_header)
    return _array_records(path, encoding) if start[:2] in ("[{", "[]") else json_lines(path, encoding, example)


def _array_records(path: Path, encoding: str | None) -> Iterator[tuple[str, Record]]:
    with open_text(path, encoding) as file:
        if len(text := file.read(MAX_ARRAY + 1)) > MAX_ARRAY:
            raise InputError(f"{path} is a JSON array of over 1 GB. Make it JSON Lines: jq -c '.[]' {path.name}")
    try:
        records = json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        line, problem = getattr(error, "lineno", 1), getattr(error, "msg", "too deep")
        raise InputError(f"{path}:{line} is not valid JSON ({problem}). It should be one array of objects.") from None
    for number, record in enumerate(records, start=1):
        if not isinstance(record, dict):
            raise InputError(f"{path}, record {number} is not an object. The file should be one array of objects.")
        yield f"{path}, record {number}", record


def _csv_records(path: Path, encoding: str | None, is_header: Callable[[Record], bool]) -> Iterator[tuple[str, Record]]:
    """Unlike a table's cells, these keep their spaces and line breaks."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    with open_text(path, encoding) as file:
        lines: Iterator[str] = iter(lambda: file.readline(MAX_LINE), "")
        top = list(itertools.islice(lines, HEADER_WITHIN)) or [""]
        refuse_nul(top[0], path)
        # Above the header there may be a title, or Excel's "sep=;".
        skipped = next((n for n, one in enumerate(top) if is_header(dict.fromkeys(re.split(r'[,;\t|"]', one)))), 0)
        first, lines = top[skipped], itertools.chain(top[skipped:], lines)
        delimiter = max(",;\t|", key=first.count)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=f"{delimiter} " in first, strict=True)
        line, header = 1 + skipped, list[str]()
        try:
            for row in reader:
                if not header:
                    header = [name.strip() for name in row]
                    if twice := next((name for name in header if name and header.count(name) > 1), None):
                        raise InputError(f"{path} has two columns called {twice}. Rename one.")
                elif any(row[len(header) :]) or (
                    any(map(str.strip, row)) and len(row) < len(header) - header.count("")
                ):
                    raise InputError(
                        f"{path}:{line} has {len(row)} cells, and the header has {len(header)}. "
                        f"A cell that holds {delimiter!r} or a line break needs double quotes around it."
                    )
                elif any(map(str.strip, row)):
                    yield f"{path}:{line}", {name: cell for name, cell in zip(header, row, strict=False) if name}
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f'{path}:{line} cannot be read ({error}). Close the quote; within quotes, a quote is written "".'
            ) from None
