"""Numbers as people write them: 1234.5, 1,234.5, 1.234,5, 1 234,5, $5 or 12%. A doubtful one is never guessed."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trainkit.data.table.table import CORRECT_THE_CELL, CellError, Table, TypedNumber

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "–", "—"}  # noqa: RUF001 (dashes)
MISSING |= {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}  # a spreadsheet's formula that failed
_GROUPING = "'’ \u00a0\u202f\u2009"  # noqa: RUF001 (a Swiss apostrophe)

REQUIRED_UNITS = ("%", "h:mm", "h:mm:ss")  # a bare number is not in these
MARKS = ("point", "comma")
_FORMS = {
    name: re.compile(
        rf"[-+]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other}{_GROUPING}]\d{{3}})+|{indian})([{mark}]\d*)?([eE][-+]?\d+)?"
    )
    for name, mark, other, indian in [("point", ".", ",", r"[1-9]\d?(,\d\d)+,\d{3}"), ("comma", ",", ".", "")]
}
_PLAIN = {
    "point": str.maketrans("", "", "," + _GROUPING),
    "comma": str.maketrans(",", ".", "." + _GROUPING),
}

_SIMPLE = str.maketrans("", "", "0123456789.-+eE\n")
_DECIMAL_POINT = re.compile(r"\.(\d{1,2}|\d{4,})(?![\d.])|(?<!\d)0\.")  # and not one that groups thousands
MAX_LENGTH = 400  # characters of a number

_CODES = "USD|EUR|GBP|CHF|JPY|CNY|RMB|INR|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|HUF|BRL|MXN|ZAR|AED|SAR|SGD|HKD|KRW|TRY|RUB"
_CURRENCY = rf"(?:[A-Z]{{0,2}}\$|[€£¥₹₩₽₺₪₦₱₫฿₴]|(?:{_CODES}|Rs\.?|Rp|kr\.?)(?=\s))"
_PERIOD = r"(?:second|minute|hour|day|week|month|year)"
_CLOCK = re.compile(
    r"(?:(?P<days>-?\d{1,6}) days?,? \+?|(?P<minus>-))?"  # the days as pandas and Python write them
    r"(?P<hours>\d{1,7}):(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d(?:\.\d+)?))?(?:\s?(?P<half>[AaPp])[Mm])?"
)
_MULTIPLIERS = {"k": 1e3, "K": 1e3, "M": 1e6}
_DIGITS = rf"[.,]?\d(?:[\d.,{_GROUPING}]*\d)?"
_WITH_UNIT = re.compile(
    rf"(?P<open>\()?(?P<sign>[-+\u2212]?)(?P<before>{_CURRENCY}?)\s?(?P<inner>[-\u2212]|(?P<late>\())?"
    rf"(?P<digits>{_DIGITS})(?P<times>[kKM]?)(?(late)\))"
    rf"(?:\s?(?P<symbol>%|°[CF]?|{_CURRENCY})|\s(?P<period>{_PERIOD})s?|\s(?P<word>[^\W\d]{{1,4}}))?(?(open)\))"
)


@dataclass(frozen=True)
class Notation:
    """What a model's training data showed of how numbers are written."""

    decimal: str | None
    delimiter: str

    def usual_mark(self, table: Table, cells: Collection[str]) -> str | None:
        """The decimal mark of a table that does not show it. None if that would be a guess."""
        if self.decimal and table.delimiter in ("", self.delimiter):
            return self.decimal
        if self.decimal == "comma" or any("," in cell for cell in cells) or table.delimiter == ";":
            return None
        # A spreadsheet that writes decimal commas does not part its cells with commas. With tabs it may be either.
        has_hundreds = any(re.fullmatch(r"\d{3}", cell) for cell in cells)
        is_point = table.delimiter in ("", ",") or self.decimal or (len(cells) > 10 and not has_hundreds)
        return "point" if is_point else None


def is_missing(cell: str) -> bool:
    return cell.casefold() in MISSING


def parse(cell: str, decimal: str) -> float | None:
    """The cell's value if it is a finite number with that decimal mark."""
    if isinstance(cell, TypedNumber):
        number = float(cell)
        return number if math.isfinite(number) else None
    if len(cell) > MAX_LENGTH:
        return None
    cell = cell.replace("\u2212", "-")
    value = float(cell.translate(_PLAIN[decimal])) if _FORMS[decimal].fullmatch(cell) else math.nan
    return value if math.isfinite(value) else None


def is_number(cell: str) -> bool:
    return parse(cell, "point") is not None or parse(cell, "comma") is not None


def split_unit(cell: str) -> tuple[str, str]:
    """A number's text, and its unit or "". Brackets mean minus, as in accounts. Any other cell is returned as it is."""
    if clock := _CLOCK.fullmatch(cell):
        hours = int(clock["hours"]) % 12 + 12 * (clock["half"] in "Pp") if clock["half"] else int(clock["hours"])
        hours += 24 * int(clock["days"] or 0)
        minutes = 60 * hours + int(clock["minutes"]) + float(clock["seconds"] or 0) / 60
        # Two units, since 59:10 beside 1:02:03 is minutes and seconds.
        return TypedNumber(-minutes if clock["minus"] else minutes), "h:mm:ss" if clock["seconds"] else "h:mm"
    found = None if isinstance(cell, TypedNumber) or len(cell) > MAX_LENGTH else _WITH_UNIT.fullmatch(cell)
    if not found:
        return cell, ""
    sign = "-" if found["open"] or found["late"] else found["sign"] or found["inner"] or ""
    plain = sign + found["digits"]
    if found["times"]:
        values = {parse(plain, mark) for mark in MARKS} - {None}
        if len(values) != 1:
            return cell, ""
        plain = TypedNumber((values.pop() or 0) * _MULTIPLIERS[found["times"]])
    return plain, found["before"] + (found["symbol"] or found["period"] or found["word"] or "")


def as_numbers(cells: list[str]) -> NDArray[np.float64] | None:
    """None unless every cell is one."""
    if (simple := simple_values(cells)) is not None:
        return None if np.isnan(simple).any() else simple.clip(-1e100, 1e100)
    for mark in MARKS:
        found = {cell: parse(split_unit(cell)[0], mark) for cell in set(cells)}
        if None not in found.values():
            return np.array([found[cell] for cell in cells], np.float64).clip(-1e100, 1e100)
    return None


def simple_values(cells: list[str]) -> NDArray[np.float64] | None:
    """A fast way for a column of numbers such as -12.5, and empty cells. None for any other, or if it is ambiguous."""
    text = "\n".join(cells)
    if text.translate(_SIMPLE) or ("." in text and not _DECIMAL_POINT.search(text)):
        return None
    try:
        values = np.fromiter(map(float, [cell or "nan" for cell in cells] if "" in cells else cells), np.float64)
    except ValueError:
        return None
    return None if np.isinf(values).any() else values


def has_mark(cells: list[str]) -> bool:
    return bool(re.search("[.,]", "".join(cells)))


def proven_mark(table: Table, keys: Iterable[str]) -> str | None:
    """The decimal mark of the first cell that is a number with only one of them."""
    for key in keys:
        for cell in table.cells[key] if has_mark(table.cells[key]) else ():
            if len(marks := [mark for mark in MARKS if parse(split_unit(cell)[0], mark) is not None]) == 1:
                return marks[0]
    return None


def unambiguous(value: float) -> str:
    """A cell that reads as this value with no other cell to show the decimal mark."""
    text = repr(value).removesuffix(".0")
    return text if parse(text, "comma") in (None, value) else f"{text}0"


def as_cell(value: float, unit: str) -> str:
    """With its unit, if that is one that a cell may not leave out."""
    if unit.startswith("h:mm"):
        minutes, seconds = divmod(round(60 * value), 60)
        return f"{minutes // 60}:{minutes % 60:02}" + (f":{seconds:02}" if unit == "h:mm:ss" else "")
    return unambiguous(value) + ("%" if unit == "%" else "")


def shown_mark(table: Table, keys: Iterable[str], declared: str | None) -> str | None:
    """The decimal mark, if the columns show it and agree on it."""
    shown = {next(iter(found)) for key in keys if len(found := _readings(table, key, declared)) == 1}
    return shown.pop() if len(shown) == 1 else None


def read_numbers(
    table: Table, keys: Iterable[str], declared: str | None, learnt: Notation
) -> dict[str, NDArray[np.float64]]:
    """Columns as numbers, NaN where missing.

    A column that does not show its decimal mark takes that of the others, or else that of the training data.
    """
    readings = {key: _readings(table, key, declared) for key in keys}
    shown = {next(iter(found)) for found in readings.values() if len(found) == 1}
    columns = {}
    for key, found in readings.items():
        values = next(iter(found.values()))
        doubt = next((cell for cell in values if len(found) == 2 and values[cell] != found["comma"][cell]), None)
        if doubt:
            mark = min(shown) if len(shown) == 1 else learnt.usual_mark(table, values)
            if not mark:
                problem = f"which could be {found['point'][doubt]:g} or {found['comma'][doubt]:g}"
                fix = "Name the decimal mark: data.decimal=point or data.decimal=comma."
                raise CellError(
                    table, key, doubt, problem, fix, "Leave out a mark for thousands, or add a 0 to the decimals."
                )
            values = found[mark]
        columns[key] = np.array([values.get(cell, math.nan) for cell in table.cells[key]])
    return columns


def _readings(table: Table, key: str, declared: str | None) -> dict[str, dict[str, float]]:
    """For each decimal mark under which the whole column is numbers, the value of each distinct cell."""
    cells = [cell for cell in dict.fromkeys(table.cells[key]) if not is_missing(cell)]
    if (
        declared != "comma"
        and (simple := simple_values(cells)) is not None
        and not any(isinstance(cell, TypedNumber) for cell in cells)
    ):
        values = dict(zip(cells, simple.tolist(), strict=True))
        return dict.fromkeys(["point"] if declared or has_mark(cells) else MARKS, values)
    tried = {
        decimal: {cell: value for cell in cells if (value := parse(cell, decimal)) is not None}
        for decimal in ([declared] if declared else _FORMS)
    }
    if whole := {decimal: values for decimal, values in tried.items() if len(values) == len(cells)}:
        return whole
    likeliest = max(tried.values(), key=len)
    odd = next(cell for cell in cells if cell not in likeliest)
    raise CellError(table, key, odd, "in a column of numbers", CORRECT_THE_CELL, "Write a number, or leave it empty.")
