"""Reading CSV and TSV as people save them, into cells of text. Nothing here decides what a cell means."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from trainkit.base.console import say
from trainkit.base.errors import InputError
from trainkit.config.data import DataConfig
from trainkit.data.io.text_files import open_text, refuse_nul
from trainkit.data.table.table import (
    HEADER_WITHIN,
    Rows,
    Table,
    column_key,
    header_width,
    missing_column,
    names_for,
    table_from_rows,
    tidy,
    width_problem,
)

DELIMITERS = ",;\t|"
MAX_LINE = 10_000_000  # characters
_END = "\0"  # a line added after the last. It ends up inside a cell only if a quote is left open.
_QUOTE_ADVICE = 'Close or remove the quote. A quote that is part of a cell is written "" within quotes.'
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, or a byte that could not be decoded


def read_good_rows(path: Path, data: DataConfig, wanted: Collection[str]) -> tuple[Table, list[str]]:
    """For a file that is still being appended to: the rows that can be read, and what is wrong with each other one."""
    with open_text(path, data.encoding) as text:
        assert isinstance(text, io.TextIOWrapper)
        text.reconfigure(errors="surrogateescape")
        lines = list(_lines(text.readline, path, allow_nul=True))
    if lines and _NOT_TEXT.search(lines[0]):
        raise InputError(_not_text(f"{path}:1"))
    start, delimiter, header = _find_header(lines[:HEADER_WITHIN], wanted, path, data)
    if header is None:
        start, header = next(_rows(lines[start:], delimiter, start, path, None))
    problems: list[str] = []
    rows = _good_rows(lines, start + "".join(header).count("\n"), delimiter, header_width(header), path, problems)
    return table_from_rows(header, rows, delimiter, path, is_growing=True), problems


def read_csv(path: Path, data: DataConfig, wanted: Collection[str], checks_quotes: bool = True) -> Table:
    """The header is the widest of the first lines that names a column in `wanted`."""
    with open_text(path, data.encoding) as text:
        lines = _lines(text.readline, path)
        top = list(itertools.islice(lines, HEADER_WITHIN))
        start, delimiter, names = _find_header(top, wanted, path, data)
        if any(line.strip(DELIMITERS + ' \n"') and not line.lower().startswith("sep=") for line in top[:start]):
            say(f"{path.name}: the table starts on line {start + 1}, and what stands above it is skipped.")
        multiline: dict[int, str] = {}
        rows = _rows(itertools.chain(top[start:], lines), delimiter, start, path, multiline if checks_quotes else None)
        table = table_from_rows(names or next(rows)[1], rows, delimiter, path)
    _refuse_swallowed_rows(table, multiline)
    return table


def _lines(readline: Callable[[int], str], path: Path, allow_nul: bool = False) -> Iterator[str]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    while line := readline(MAX_LINE):
        if len(line) == MAX_LINE:
            raise InputError(f"{path} has a line of more than {MAX_LINE:,} characters. Is it a table?")
        if not allow_nul:
            refuse_nul(line, path)
        yield line.removesuffix("\x1a")  # old Windows programs end a file with Ctrl-Z


def _find_header(
    lines: list[str], wanted: Collection[str], path: Path, data: DataConfig
) -> tuple[int, str, list[str] | None]:
    """The index of the table's first line; its delimiter; and its columns' names, if it has no header."""
    keys, candidates = {column_key(name) for name in wanted}, []
    split = {delimiter: [_cells(line, delimiter) for line in lines] for delimiter in DELIMITERS}
    for delimiter, rows in split.items():
        for number, cells in enumerate(rows):
            if keys & set(map(column_key, cells)):  # a title may hold the label's name too
                candidates.append((-sum(map(bool, cells)), number, DELIMITERS.index(delimiter)))
    if candidates:
        _, number, delimiter_number = min(candidates)
        return number, DELIMITERS[delimiter_number], None
    # With no header to go by, the delimiter is the one that cuts the most lines into the same number of cells.
    widths = Counter((len(row), delimiter) for delimiter, rows in split.items() for row in rows if len(row) > 1)
    width, delimiter = max(widths, key=lambda one: (widths[one], one[1] != ","), default=(1, ","))
    if not data.columns or not any(map(any, split[delimiter])):
        raise missing_column(path, wanted, split[delimiter])
    start = next(number for number, row in enumerate(split[delimiter]) if len(row) == width)
    return start, delimiter, names_for(width, data.columns, data.label, path)


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [tidy(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return []


def _rows(lines: Iterable[str], delimiter: str, skipped: int, path: Path, multiline: dict[int, str] | None) -> Rows:
    """Rows that hold anything. Those of several lines are also put into `multiline`, without their quotes."""
    reader, line = csv.reader(itertools.chain(lines, [_END]), delimiter=delimiter, skipinitialspace=True), skipped + 1
    try:
        for row in reader:
            if row and row[-1].endswith(_END):
                if multiline is not None and row != [_END]:
                    raise InputError(f"{path}:{line} has a quote that is never closed. {_QUOTE_ADVICE}")
                row[-1] = row[-1].removesuffix(_END)
            if multiline is not None and skipped + reader.line_num > line:
                multiline[line] = delimiter.join(row)
            if any(cells := [tidy(cell) for cell in row]):
                yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}:{line} cannot be read ({error}). Is a quote left open?") from None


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
                f"the rows between would be read as one cell. {_QUOTE_ADVICE}"
            )


def _shape(cell: str) -> str:
    """All numbers are alike."""
    return "0" if re.fullmatch(r"[-+]?[\d.,]+", cell) else cell


def _good_rows(
    lines: list[str], start: int, delimiter: str, width: int, path: Path, problems: list[str]
) -> Iterator[tuple[int, list[str]]]:
    """As `_rows`, from `lines[start]`. After a bad row it goes on at the next line, so an open quote hides no rows."""
    lines = [*lines, ""]  # only a row with an open quote reads this one
    while start < len(lines) - 1:
        rest = map(lines.__getitem__, range(start, len(lines)))
        reader, place = csv.reader(rest, delimiter=delimiter, skipinitialspace=True), f"{path}:{start + 1}"
        try:
            row = [tidy(cell) for cell in next(reader)]
        except csv.Error:
            row = None
        if row is None or start + reader.line_num == len(lines):
            problems.append(f"{place} has a quote that is never closed. Complete or remove the row.")
        elif _NOT_TEXT.search("".join(row)):
            problems.append(_not_text(place))
        elif any(row) and (problem := width_problem(row, width, delimiter, place)):
            problems.append(problem)
        else:
            if any(row):
                yield start + 1, row
            start += reader.line_num - 1
        start += 1


def _not_text(place: str) -> str:
    return (
        f"{place} has bytes that are not text. Save the file as UTF-8, or name its encoding at the end of the "
        "command line, as in data.encoding=cp1252."
    )
