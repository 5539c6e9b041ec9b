"""Dates and times in a table's cells, and the numbers that a model gets from them."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from datetime import datetime

import dateutil.parser
from dateutil.relativedelta import relativedelta

from trainkit.base.errors import InputError
from trainkit.data.table.numbers import is_missing
from trainkit.data.table.table import CORRECT_THE_CELL, CellError, Table

ORDERS = ("day_first", "month_first")
YEAR_FIRST = "year_first"
EPOCH = datetime(2000, 1, 1)
_TIME = r"(?:[ T,]+\d{1,2}:\d\d.*)?"
MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_MONTH = rf"(?:{MONTHS})[a-z]*\.?"
_YEAR_LAST = re.compile(rf"(\d\d?)([/.-])(\d\d?)\2(?:\d{{4}}|\d\d){_TIME}")
_OTHER = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?:[12]\d{{3}}([/.-])\d\d?\1\d\d?|[12]\d{{3}}-\d\d|\d\d?[ -]{_MONTH}[ ,-]+(?:\d{{4}}|\d\d)|"
    rf"{_MONTH} (?:\d\d?(?:st|nd|rd|th)?,? )?\d{{4}}){_TIME}",
    re.IGNORECASE,
)

_COMPACT = re.compile(r"((?:19|20)\d\d)(\d\d)(\d\d)(?:\.0|[T _]?(\d\d)(\d\d)(\d\d)?Z?)?")
_SHORT = re.compile(rf"(\d\d)([/.-])(\d\d?)\2(\d\d?)({_TIME})")  # it may have the year first
_BIRTH = re.compile(r"birth|born|(\b|_)(dob|bday|bdate)(\b|_)|geb(urt|oren|oorte)|naissance|nacim|nasci|föd|fød")
_AS_ISO = "Write it as in 2025-12-31."
MAX_LENGTH = 100  # characters of a date
LATEST_YEAR = 2049  # that two digits stand for in training
LATEST_BIRTH = 2029

PARTS: dict[str, Callable[[datetime], float]] = {
    "days": lambda when: (when - EPOCH).total_seconds() / 86400,
    "month": lambda when: when.month,
    "day": lambda when: when.day,
    "weekday": datetime.weekday,
    "hour": lambda when: when.hour + when.minute / 60,
}


class _ThisCentury(dateutil.parser.parserinfo):
    """The library would choose a century by today's date."""

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        return year + 2000 if year < 100 and not century_specified else year


_PARSER = dateutil.parser.parser(_ThisCentury())


def parse_date(cell: str, order: str) -> datetime | None:
    """The time as it is written, in its own zone. `order` matters only for dates such as 01/02/2024.

    A year of two digits is one from 2000 on. `read_dates` finds its century.
    """
    if len(cell) > MAX_LENGTH:
        return None
    if compact := _COMPACT.fullmatch(cell):
        with suppress(ValueError):
            return datetime.fromisoformat("{}-{}-{}T{}:{}:{}".format(*compact.groups("00")))
        return None
    if order == YEAR_FIRST and (short := _SHORT.fullmatch(cell)):
        return parse_date("20{0}-{2}-{3}{4}".format(*short.groups()), "")
    year_last = _YEAR_LAST.fullmatch(cell)
    if not year_last and not _OTHER.fullmatch(cell):
        return None
    if year_last and int(year_last[3 if order == "day_first" else 1]) > 12:  # the library would swap them unasked
        return None
    with suppress(ValueError):
        return datetime.fromisoformat(cell).replace(tzinfo=None)  # the same result, a hundred times faster
    with suppress(ValueError, OverflowError):
        day_first = bool(year_last) and order == "day_first"
        return _PARSER.parse(cell, default=EPOCH, dayfirst=day_first, ignoretz=True)
    return None


def is_date(cell: str) -> bool:
    return any(parse_date(cell, order) for order in (*ORDERS, YEAR_FIRST))


def are_compact_dates(cells: Collection[str]) -> bool:
    """Such as 20240304. Of other numbers in that range, few are dates."""
    return len(cells) > 1 and all(_COMPACT.fullmatch(cell) and parse_date(cell, "") for cell in cells)


def is_birth(name: str) -> bool:
    return bool(_BIRTH.search(name.lower()))


def has_order(cell: str) -> bool:
    return len(cell) <= MAX_LENGTH and bool(_YEAR_LAST.fullmatch(cell))


def proven_order(cells: Iterable[str]) -> str | None:
    """The order of day and month, if several dates can only have that one and none only the other."""
    found = (_YEAR_LAST.fullmatch(cell) for cell in set(cells) if has_order(cell))
    counts = Counter(ORDERS[int(date[3]) > 12] for date in found if date and max(int(date[1]), int(date[3])) > 12)
    return next(iter(counts)) if len(counts) == 1 and counts.total() > 1 else None


def read_dates(
    table: Table, key: str, declared: str | None, learnt: str | None, middle_year: int | None = None
) -> tuple[dict[str, datetime], str | None]:
    """The date of each distinct cell that is not missing, and the order of day and month if the column has one.

    A year of two digits is the one nearest to `middle_year`, which is that of the training data.
    """
    found, order = _read_in_one_order(table, key, declared, learnt)
    short = {
        cell for cell, when in found.items() if when.year >= 2000 and not re.search(rf"(?<![\d:]){when.year}", cell)
    }
    if not short:
        return found, order
    long = [when.year for cell, when in found.items() if cell not in short]
    if middle_year is None and long:
        middle_year = (min(long) + max(long)) // 2
    last = middle_year + 50 if middle_year else _last_year({found[cell].year for cell in short}, is_birth(key))
    return found | {
        cell: found[cell] - relativedelta(years=100 * -((last - found[cell].year) // 100)) for cell in short
    }, order


def _last_year(years: set[int], are_births: bool) -> int:
    """Years of two digits lie on a circle. The longest stretch that has none is taken to come after the last."""
    ordered = sorted(years)
    latest = LATEST_BIRTH if are_births else LATEST_YEAR
    gaps = [(later - year, year) for year, later in zip(ordered, [*ordered[1:], ordered[0] + 100], strict=True)]
    gap, last = max(gaps)
    return latest if gap < 5 else last - 100 * (last > latest)


def _read_in_one_order(
    table: Table, key: str, declared: str | None, learnt: str | None
) -> tuple[dict[str, datetime], str | None]:
    cells = [cell for cell in dict.fromkeys(table.cells[key]) if not is_missing(cell)]
    if learnt == YEAR_FIRST and not any(map(_SHORT.fullmatch, cells)):
        learnt = None
    if not declared and (learnt == YEAR_FIRST or (not learnt and _have_year_first(cells))):
        declared = YEAR_FIRST
    is_ordered = declared == YEAR_FIRST or any(map(has_order, cells))
    possible = ORDERS if is_ordered else ORDERS[:1]
    orders = [declared] if declared else possible
    tried = {order: {cell: when for cell in cells if (when := parse_date(cell, order))} for order in orders}
    whole = [order for order, dates in tried.items() if len(dates) == len(cells)]
    if not whole:
        likeliest = tried[max(tried, key=lambda order: (len(tried[order]), order == learnt))]
        odd = next(cell for cell in cells if cell not in likeliest)
        if is_date(odd):
            raise InputError(
                f"{table.place_of(key, odd)} is {odd!r}, and the other dates have the day and the month the other way "
                "round. Write them all in one order."
            )
        raise CellError(table, key, odd, "in a column of dates", CORRECT_THE_CELL, f"{_AS_ISO} Or leave it empty.")
    if len(whole) == 1:
        if is_ordered and not declared and learnt not in (None, whole[0]):
            _check_other_order(table, key, tried[whole[0]], tried[str(learnt)])
        return tried[whole[0]], whole[0] if is_ordered else None
    doubt = next((cell for cell in cells if tried[ORDERS[0]][cell] != tried[ORDERS[1]][cell]), None)
    if doubt and not learnt:
        problem = "and no date shows whether the day or the month comes first"
        raise CellError(
            table, key, doubt, problem, "Set data.date_order=day_first or data.date_order=month_first.", _AS_ISO
        )
    return tried[learnt or ORDERS[0]], learnt


def _have_year_first(cells: list[str]) -> bool:
    """Whether dates such as 15-09-25 have. Days spread over the month, and a table's years rarely do."""
    found = [short for cell in cells if len(cell) <= MAX_LENGTH and (short := _SHORT.fullmatch(cell))]
    if not found or not all(parse_date(short[0], YEAR_FIRST) for short in found):
        return False
    firsts, lasts = ({int(short[part]) for short in found} for part in (1, 4))
    return not firsts <= set(range(1, 32)) or (len(lasts) >= 20 and len(firsts) < len(lasts) - 5)


def _check_other_order(table: Table, key: str, own: dict[str, datetime], as_trained: dict[str, datetime]) -> None:
    """A file may have another order than training had. One mistyped date must not swap all the others."""
    decisive = [cell for cell in own if cell not in as_trained]
    swapped = [cell for cell in as_trained if as_trained[cell] != own[cell]]
    if swapped and len(decisive) < max(2, len(swapped) / 4):
        raise InputError(
            f"{table.place_of(key, decisive[0])} is {decisive[0]!r}, with the day and the month the other way round "
            f"than in training, so {swapped[0]!r} is ambiguous. Correct it, or set data.date_order=day_first or "
            "data.date_order=month_first."
        )
