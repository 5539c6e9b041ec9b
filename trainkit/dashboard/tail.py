"""The rows that have been appended to a log since it was last read: metrics.jsonl, or another script's log.csv."""

import codecs
import csv
import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

import pydantic_core

from trainkit.base.encodings import encoding_of
from trainkit.runs.metrics_log import flat

CHUNK = 1 << 20  # bytes read at once
MAX_LINE = 16 << 20  # characters; a longer one is skipped
_ANCHOR = 256  # bytes before the offset that must stay as they were, or the file has been rewritten
_NO_VALUE = {"", "none", "null", "na", "n/a", "-"}
_PRINTED = re.compile(r"(?:tensor|array)\(\[*([^][,]+)\]*(?:, *\w+=.*)?\)|\[+([^][,]+)\]+")  # of one element
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(\.\d{3})+(,|$)")  # thousands, in a line that has decimal commas


@dataclass(frozen=True)
class Chunk:
    rows: list[dict[str, Any]]  # each with a numeric `step`
    skipped: int  # lines that could not be parsed
    starts_over: bool  # the file was replaced, so all earlier rows are obsolete
    is_last: bool


class Tail:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._start()

    def _start(self) -> None:
        self.offset, self._anchor, self._inode, self.unfinished = 0, b"", 0, ""
        self._decoder: codecs.IncrementalDecoder | None = None
        self.not_numbers: dict[str, str] = {}  # for each CSV column, the first cell that was not a number
        self._parse = _CsvLines(self.not_numbers) if self.path.suffix == ".csv" else _json_rows

    def read(self) -> Chunk:
        """The next whole lines. What follows the last line end waits in `unfinished`."""
        try:
            with self.path.open("rb") as file:
                inode = os.fstat(file.fileno()).st_ino
                file.seek(self.offset - len(self._anchor))
                starts_over = self.offset > 0 and (inode, file.read(len(self._anchor))) != (self._inode, self._anchor)
                if starts_over:
                    self._start()
                    file.seek(0)
                content = file.read(CHUNK)
        except OSError:
            self._start()
            return Chunk([], 0, True, True)
        if self._decoder is None:
            if len(content) < 4:  # too little to tell a byte-order mark
                return Chunk([], 0, starts_over, True)
            self._decoder = codecs.getincrementaldecoder(encoding_of(content))("replace")
        self.offset += len(content)
        self._inode, self._anchor = inode, (self._anchor + content[-_ANCHOR:])[-_ANCHOR:]
        *lines, rest = (self.unfinished + self._decoder.decode(content)).replace("\r", "\n").split("\n")
        self.unfinished = rest if len(rest) < MAX_LINE else "?"
        rows, skipped = self._parse([line for line in lines if line])
        return Chunk(rows, skipped, starts_over, len(content) < CHUNK)


def is_number(value: Any) -> bool:
    """Whether a value is one that a chart can place."""
    return type(value) in (int, float) and abs(value) < 1e308


def _json_rows(lines: list[str]) -> tuple[list[dict[str, Any]], int]:
    text = ",".join(lines)
    values = _parsed(f"[{text}]")  # one call is several times faster than one for each line
    if not isinstance(values, list) or len(values) != len(lines):
        values = list(map(_parsed, lines))
    if _may_need_flattening(text):
        values = [flat(value) if type(value) is dict else value for value in values]
    with suppress(TypeError, KeyError):
        steps = list(map(itemgetter("step"), values))
        if set(map(type, steps)) == {int} and is_number(max(steps, key=abs)):  # as nearly always
            return values, 0
    rows = [value for value in values if type(value) is dict and is_number(value.get("step"))]
    return rows, len(lines) - len(rows)


def _may_need_flattening(text: str) -> bool:
    """Whether JSON rows may hold a dict, a list or a bool. Searching the text is faster than visiting the values."""
    return any(sign in text for sign in (":{", " {", "\t{", "[", "true", "false"))


def _parsed(text: str) -> Any:
    try:
        return pydantic_core.from_json(text)
    except ValueError:
        return None


class _CsvLines:
    """A line that names a `step` column is the header, also when a resumed script writes it again."""

    def __init__(self, not_numbers: dict[str, str]) -> None:
        self._not_numbers = not_numbers
        self._names: list[str] = []
        self._delimiter = ","

    def __call__(self, lines: list[str]) -> tuple[list[dict[str, Any]], int]:
        rows, skipped = [], 0
        for line in lines:
            if ("step" in line.lower() and self._read_header(line)) or not line.strip(' ,;\t"\x1a'):
                continue
            if row := self._row(line):
                rows.append(row)
            elif self._names:  # a title above the header does not count as skipped
                skipped += 1
        return rows, skipped

    def _read_header(self, line: str) -> bool:
        for delimiter in ",;\t|":
            names = [name.strip("\ufeff \t\xa0") for name in _cells(line, delimiter)]
            names = ["step" if name.lower() == "step" else name for name in names]
            if "step" in names:
                while not names[-1]:
                    names.pop()
                self._names, self._delimiter = names, delimiter
                return True
        return False

    def _row(self, line: str) -> dict[str, Any] | None:
        cells = _cells(line, self._delimiter)
        if any(cell.strip() for cell in cells[len(self._names) :]):  # an incomplete line with the next appended to it
            return None
        if self._delimiter == ";" and "," in line:
            cells = [cell.replace(".", "") if _GROUPED.match(cell) else cell for cell in cells]
        row = {}
        for name, cell in zip(self._names, cells, strict=False):
            if name and cell:
                try:
                    row[name] = float(cell)
                except ValueError:
                    if (value := self._parse_unusual_number(cell)) is not None:
                        row[name] = value
                    elif cell.strip().lower() not in _NO_VALUE:
                        self._not_numbers.setdefault(name, cell)
        return row if math.isfinite(row.get("step", math.nan)) else None

    def _parse_unusual_number(self, cell: str) -> float | None:
        """A decimal comma (unless commas delimit), a typeset minus, a bool, or a printed tensor or array."""
        text = cell.strip().replace("\u2212", "-")
        if text.lower() in ("true", "false"):
            return float(text.lower() == "true")
        if printed := _PRINTED.fullmatch(text):
            text = printed[1] or printed[2]
        try:
            return float(text if self._delimiter == "," else text.replace(",", "."))
        except ValueError:
            return None


def _cells(line: str, delimiter: str) -> list[str]:
    if '"' not in line:
        return line.split(delimiter)
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []
