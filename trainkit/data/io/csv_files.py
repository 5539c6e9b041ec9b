"""CSV and TSV as people save them: finding the header and the delimiter, and cutting rows into cells."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from trainkit.base.errors import InputError
from trainkit.data.io.text_files import MAX_LINE, refuse_nul

DELIMITERS = ",;\t|"
HEADER_WITHIN = 100  # lines from the top
QUOTE_ADVICE = 'Close or remove the quote. A quote that is part of a cell is written "" within quotes.'
_CTRL_Z = "\x1a"  # some Windows programs end a file with it
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, or a byte that could not be decoded

Rows = Iterator[tuple[int, list[str]]]  # each with the number of its first line


class Start(NamedTuple):
    """Where a file's header or first row is."""

    lines_above: int
    delimiter: str


class _Row(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]
    ends_in_quote: bool  # the file ended before its quote was closed
    error: str = ""  # why it could not be parsed


class CsvFile:
    """An open file, which is read once.

    A table passes each cell through `tidy`. Without it the cells are texts, such as a conversation's: they keep
    every character, and a quote that would be lost from one is refused.
    """

    def __init__(self, path: Path, text: IO[str], tidy: Callable[[str], str] | None = None) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
        self.path = path
        self.multiline: dict[int, str] = {}  # a table's rows of several lines, without quotes, by their first line
        self._tidy = tidy
        self._rest = self._lines(text)
        self.top = list(itertools.islice(self._rest, HEADER_WITHIN))

    def top_rows(self, delimiter: str) -> list[list[str]]:
        """The first lines, each cut into cells on its own."""
        return [self._cells_of(line, delimiter) for line in self.top]

    def find_header(self, is_header: Callable[[list[str]], bool]) -> Start | None:
        """Of a table, the widest line that `is_header`, since a title may name a column too.

        Of texts, the first such line, since a line inside a text may look like anything.
        """
        ranks = {}
        for delimiter in DELIMITERS:
            for number, cells in enumerate(self.top_rows(delimiter)):
                if is_header(cells):
                    filled = sum(map(bool, cells))
                    ranks[Start(number, delimiter)] = (-filled, number) if self._tidy else (number, -len(cells))
        return min(ranks, key=ranks.__getitem__, default=None)

    def usual_row(self) -> tuple[str, int]:
        """With no header to go by: the delimiter that cuts the most lines into one number of cells, and that number."""
        counts = Counter(
            (delimiter, len(row)) for delimiter in DELIMITERS for row in self.top_rows(delimiter) if len(row) > 1
        )
        return max(counts, key=lambda cut: (counts[cut], cut[0] != ","), default=(",", 1))

    def rows(self, start: Start, keeps_empty_rows: bool = False) -> Rows:
        """The rows that hold anything, from `start` on.

        With `keeps_empty_rows`, also those between them that have all their cells, and nothing in them.
        """
        width = 0
        empty: list[int] = []
        for row in self._parse(itertools.chain(self.top[start.lines_above :], self._rest), start):
            if row.ends_in_quote:
                self.refuse_open_quote(row.first_line)
            if row.error:
                raise InputError(f"{self.path}:{row.first_line} cannot be read ({row.error}). {QUOTE_ADVICE}")
            if self._tidy and row.last_line > row.first_line:
                self.multiline[row.first_line] = start.delimiter.join(row.cells)
            cells = self._tidied(row.cells)
            if any(map(str.strip, cells)):
                if empty:
                    yield from ((line, [""] * width) for line in empty)
                    empty.clear()
                width = width or len(cells)
                yield row.first_line, cells
            elif keeps_empty_rows and max(1, len(cells)) == width:
                empty.append(row.first_line)

    def refuse_open_quote(self, line: int) -> None:
        raise InputError(f"{self.path}:{line} has a quote that is never closed. {QUOTE_ADVICE}")

    def _lines(self, text: IO[str]) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), start=1):
            if len(line) > MAX_LINE:
                raise InputError(f"{self.path}:{number} is longer than {MAX_LINE:,} characters. Is it a CSV file?")
            self._check_line(line, number)
            is_text = not self._tidy and line != _CTRL_Z
            yield line if is_text else line.removesuffix(_CTRL_Z)

    def _check_line(self, line: str, number: int) -> None:
        if self._tidy or number == 1:
            refuse_nul(line, self.path)

    def _parse(self, lines: Iterable[str], start: Start) -> Iterator[_Row]:
        """`lines` begin at `start`. A row that cannot be parsed is the last."""
        has_ended = False

        def until_end() -> Iterator[str]:
            nonlocal has_ended
            yield from lines
            has_ended = True  # the parser asks for another line in the middle of a row only within quotes

        # A text keeps the spaces that it starts with, unless the header too has a space after its delimiter.
        skips_spaces = bool(self._tidy) or f"{start.delimiter} " in self.top[start.lines_above]
        reader = csv.reader(
            until_end(), delimiter=start.delimiter, skipinitialspace=skips_spaces, strict=not self._tidy
        )
        first_line = start.lines_above + 1
        try:
            for cells in reader:
                last_line = start.lines_above + reader.line_num
                yield _Row(first_line, last_line, cells, has_ended)
                first_line = last_line + 1
        except csv.Error as error:
            yield _Row(first_line, start.lines_above + reader.line_num, [], has_ended, str(error))

    def _tidied(self, cells: list[str]) -> list[str]:
        if not self._tidy:
            return cells
        return list(map(str.strip if "".join(cells).isascii() else self._tidy, cells))  # the same, and faster

    def _cells_of(self, line: str, delimiter: str) -> list[str]:
        try:
            return self._tidied(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        except csv.Error:
            return []


class GrowingCsvFile(CsvFile):
    """A table that is still being appended to. A bad row is noted in `problems`, and hides no other row."""

    def __init__(self, path: Path, text: IO[str], tidy: Callable[[str], str]) -> None:
        assert isinstance(text, io.TextIOWrapper)
        text.reconfigure(errors="surrogateescape")
        super().__init__(path, text, tidy)
        self.problems: list[str] = []
        self._all_lines = [*self.top, *self._rest]

    def header(self, start: Start) -> tuple[list[str], Start]:
        """Its names, and where the rows below it start."""
        row = self._row_at(start)
        return self._tidied(row.cells), Start(row.last_line, start.delimiter)

    def good_rows(self, start: Start, width: int) -> Rows:
        """After a bad row it goes on at the next line, even if that was within the row's quotes."""
        while start.lines_above < len(self._all_lines):
            row = self._row_at(start)
            cells = self._tidied(row.cells)
            place = f"{self.path}:{row.first_line}"
            problem = None
            if row.ends_in_quote or row.error:
                problem = f"{place} has a quote that is never closed. Complete or remove the row."
            elif _NOT_TEXT.search("".join(cells)):
                problem = _not_text(place)
            elif any(cells):
                problem = width_problem(cells, width, start.delimiter, place)
            if problem:
                self.problems.append(problem)
            elif any(cells):
                yield row.first_line, cells
            start = Start(row.first_line if problem else row.last_line, start.delimiter)

    def _row_at(self, start: Start) -> _Row:
        numbers = range(start.lines_above, len(self._all_lines))
        return next(self._parse((self._all_lines[number] for number in numbers), start))

    def _check_line(self, line: str, number: int) -> None:
        if number == 1 and _NOT_TEXT.search(line):
            raise InputError(_not_text(f"{self.path}:1"))


def width_problem(row: list[str], width: int, delimiter: str, place: str, fewest: int | None = None) -> str | None:
    """None if the row has `width` cells, or at least `fewest` if that is given, and any further ones are blank."""
    if len(row) >= (width if fewest is None else fewest) and not any(map(str.strip, row[width:])):
        return None
    return (
        f"{place} has {len(row)} cells, and the header has {width}. Complete or remove the row; "
        f"a cell that holds {delimiter!r} or a line break needs double quotes around it."
    )


def refuse_repeated_names(names: list[str], keys: list[str], path: Path) -> None:
    """Two columns have one name if their `keys` are equal."""
    uses = Counter(keys)
    for name, key in zip(names, keys, strict=True):
        if key and uses[key] > 1:
            raise InputError(f"{path} has two columns called {name!r}. Rename one.")


def _not_text(place: str) -> str:
    return (
        f"{place} has bytes that are not text. Save the file as UTF-8, or name its encoding at the end of the "
        "command line, as in data.encoding=cp1252."
    )
