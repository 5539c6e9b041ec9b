"""Reading CSV and TSV as people save them, into cells of text. Nothing here decides what a cell means."""

import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from trainkit.base.console import say
from trainkit.base.errors import InputError, suggestion
from trainkit.data.text import open_bytes, open_text, refuse_nul

DELIMITERS = ",;\t|"
HEADER_WITHIN = 100  # lines
MAX_LINE = 10_000_000  # characters
MAX_CELLS = 100_000_000  # a table is held in memory
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, or a byte that could not be decoded


def tidy(cell: str) -> str:
    """Without the spaces and invisible marks around it, and with accents composed."""
    return cell.strip() if cell.isascii() else unicodedata.normalize("NFC", cell.strip().strip("\ufeff\u200b").strip())


def column_key(name: str) -> str:
    """What two spellings of one column's name have in common."""
    return "_".join(tidy(name).casefold().split())


@dataclass
class Table:
    origin: str
    delimiter: str
    names: dict[str, str]  # by key, as the header spells them
    cells: dict[str, list[str]]  # by key
    places: list[str] = field(default_factory=list)  # each row's file and line


def read_table(paths: list[Path], encoding: str | None, wanted: Collection[str]) -> Table:
    """The rows of the files, one after another. The header is the first line that names a column in `wanted`."""
    table = _read_file(paths[0], encoding, wanted)
    for path in paths[1:]:
        more = _read_file(path, encoding, wanted)
        if differing := table.names.keys() ^ more.names.keys():
            raise InputError(f"{path} and {paths[0]} have different columns: only one has {min(differing)}.")
        table.places += more.places
        for key, cells in more.cells.items():
            table.cells[key] += cells
    return table


def read_good_rows(path: Path, encoding: str | None, wanted: Collection[str]) -> tuple[Table, list[str]]:
    """For a file that is still being appended to: the rows that can be read, and what is wrong with each other one."""
    _refuse_archive(path)
    with open_text(path, encoding) as text:
        assert isinstance(text, io.TextIOWrapper)
        text.reconfigure(errors="surrogateescape")
        lines = list(_lines(text.readline, path, allow_nul=True))
    if lines and _NOT_TEXT.search(lines[0]):
        raise InputError(_not_text(f"{path}:1"))
    skipped, delimiter = _find_header(lines[:HEADER_WITHIN], wanted, path)
    start, header = next(_rows(lines[skipped:], delimiter, skipped, path))
    problems: list[str] = []
    rows = _good_rows(lines, start + "".join(header).count("\n"), delimiter, _width(header), path, problems)
    return _columns(header, rows, delimiter, path, is_growing=True), problems


def _read_file(path: Path, encoding: str | None, wanted: Collection[str]) -> Table:
    _refuse_archive(path)
    with open_text(path, encoding) as text:
        lines = _lines(text.readline, path)
        top = list(itertools.islice(lines, HEADER_WITHIN))
        skipped, delimiter = _find_header(top, wanted, path)
        if any(line.strip(DELIMITERS + ' \n"') and not line.lower().startswith("sep=") for line in top[:skipped]):
            say(f"{path.name}: the header is on line {skipped + 1}, and what stands above it is skipped.")
        rows = _rows(itertools.chain(top[skipped:], lines), delimiter, skipped, path)
        return _columns(next(rows)[1], rows, delimiter, path)


def _refuse_archive(path: Path) -> None:
    with open_bytes(path) as file:
        if file.read(4) in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise InputError(f"{path} is a spreadsheet or an archive. Save the sheet as CSV (UTF-8).")


def _lines(readline: Callable[[int], str], path: Path, allow_nul: bool = False) -> Iterator[str]:
    while line := readline(MAX_LINE):
        if len(line) == MAX_LINE:
            raise InputError(f"{path} has a line of more than {MAX_LINE:,} characters. Is it a table?")
        if not allow_nul:
            refuse_nul(line, path)
        yield line.removesuffix("\x1a")  # old Windows programs end a file with Ctrl-Z


def _find_header(lines: list[str], wanted: Collection[str], path: Path) -> tuple[int, str]:
    """The header's index and the delimiter. A title may hold the label's name too, so the widest candidate wins."""
    keys, candidates, widest = {column_key(name) for name in wanted}, [], list[str]()
    for (number, line), delimiter in itertools.product(enumerate(lines), DELIMITERS):
        try:
            cells = [tidy(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
        except csv.Error:
            continue
        cells = [cell for cell in cells if cell]
        widest = max(widest, cells, key=len)
        if keys & set(map(column_key, cells)):
            candidates.append((-len(cells), number, DELIMITERS.index(delimiter)))
    if not widest:
        raise InputError(f"{path} is empty.")
    if not candidates:
        name, columns = min(wanted), ", ".join(widest[:30])[:400]
        raise InputError(f"{path} has no column {name!r}.{suggestion(name, widest)} Its header seems to be: {columns}")
    _, number, delimiter_number = min(candidates)
    return number, DELIMITERS[delimiter_number]


def _rows(lines: Iterable[str], delimiter: str, skipped: int, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Rows that hold anything, each with the line on which it starts."""
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), skipped + 1
    try:
        for row in reader:
            if any(cells := [tidy(cell) for cell in row]):
                yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}:{line} cannot be read ({error}). Is a quote left open?") from None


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
        elif any(row) and (problem := _width_problem(row, width, delimiter, place)):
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


def _width(header: list[str]) -> int:
    return max(number for number, name in enumerate(header, start=1) if column_key(name))


def _width_problem(row: list[str], width: int, delimiter: str, place: str) -> str | None:
    if len(row) >= width and not any(row[width:]):
        return None
    return (
        f"{place} has {len(row)} cells, and the header has {width}. Complete or remove the row; "
        f"a cell that holds {delimiter!r} needs quotes around it."
    )


def _columns(
    header: list[str], rows: Iterator[tuple[int, list[str]]], delimiter: str, path: Path, is_growing: bool = False
) -> Table:
    """A file that `is_growing` may have no rows yet, and its unnamed columns are skipped whatever they hold."""
    keys, width = [column_key(name) for name in header], _width(header)
    uses = Counter(keys)
    if twice := [name for name, key in zip(header, keys, strict=True) if key and uses[key] > 1]:
        raise InputError(f"{path} has two columns called {twice[0]!r}. Rename one.")
    columns: list[list[str]] = [[] for _ in range(width)]
    places: list[str] = []
    for line, row in rows:
        if problem := _width_problem(row, width, delimiter, f"{path}:{line}"):
            raise InputError(problem)
        if column_key(row[0]) == keys[0] and [column_key(cell) for cell in row[:width]] == keys[:width]:
            say(f"{path.name}: line {line} repeats the header, and is skipped.")
            continue
        if len(places) * width > MAX_CELLS:
            raise InputError(f"{path} has more than {MAX_CELLS:,} cells. Use fewer rows or columns.")
        places.append(f"{path}:{line}")
        for column, cell in zip(columns, row, strict=False):
            column.append(cell)
    if not places and not is_growing:
        raise InputError(f"{path} has a header and no rows.")
    for number in (number for number in range(width) if not is_growing and not keys[number] and any(columns[number])):
        if not all(cell.isdecimal() for cell in columns[number]) or len(set(columns[number])) < len(places):
            raise InputError(f"{path}: column {number + 1} has values but no name. Name it in the header.")
        say(f"{path.name}: column {number + 1} has no name and numbers the rows, so it is skipped.")
    named = [number for number in range(width) if keys[number]]
    return Table(
        str(path), delimiter, {keys[n]: header[n] for n in named}, {keys[n]: columns[n] for n in named}, places
    )
