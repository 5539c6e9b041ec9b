"""Dates and times in a table's cells, and the numbers that a model gets from them."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime

import dateutil.parser

from trainkit.base.errors import InputError
from trainkit.data.table.numbers import is_missing
from trainkit.data.table.table import Table

ORDERS = ("day_first", "month_first")
EPOCH = datetime(2000, 1, 1)
_TIME = r"(?:[ T,]+\d{1,2}:\d\d.*)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_LAST = re.compile(rf"(\d\d?)([/.-])(\d\d?)\2(?:\d{{4}}|\d\d){_TIME}")
_OTHER = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?:[12]\d{{3}}([/.-])\d\d?\1\d\d?|[12]\d{{3}}-\d\d|\d\d?[ -]{_MONTH}[ ,-]+(?:\d{{4}}|\d\d)|"
    rf"{_MONTH} (?:\d\d?(?:st|nd|rd|th)?,? )?\d{{4}}){_TIME}",
    re.IGNORECASE,
)

PARTS: dict[str, Callable[[datetime], float]] = {
    "days": lambda when: (when - EPOCH).total_seconds() / 86400,
    "month": lambda when: when.month,
    "day": lambda when: when.day,
    "weekday": datetime.weekday,
    "hour": lambda when: when.hour + when.minute / 60,
}


def parse_date(cell: str, order: str) -> datetime | None:
    """The time as it is written, in its own zone. `order` matters only for dates such as 01/02/2024."""
    year_last = _YEAR_LAST.fullmatch(cell)
    if not year_last and not _OTHER.fullmatch(cell):
        return None
    if year_last and int(year_last[3 if order == "day_first" else 1]) > 12:  # the library would swap them unasked
        return None
    with suppress(ValueError):
        return datetime.fromisoformat(cell).replace(tzinfo=None)  # the same result, a hundred times faster
    with suppress(ValueError, OverflowError):
        day_first = bool(year_last) and order == "day_first"
        return dateutil.parser.parse(cell, default=EPOCH, dayfirst=day_first, ignoretz=True)
    return None


def is_date(cell: str) -> bool:
    return any(parse_date(cell, order) for order in ORDERS)


def read_dates(
    table: Table, key: str, declared: str | None, learnt: str | None
) -> tuple[dict[str, datetime], str | None]:
    """The date of each distinct cell that is not missing, and the order of day and month if the column has one."""
    cells = [cell for cell in dict.fromkeys(table.cells[key]) if not is_missing(cell)]
    has_order = any(map(_YEAR_LAST.fullmatch, cells))
    possible = ORDERS if has_order else ORDERS[:1]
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
        raise InputError(
            f"{table.place_of(key, odd)} is {odd[:40]!r}, in a column of dates. Correct it, leave it empty, or add it "
            "to data.missing. In a new run, the column can also go in data.categorical or data.ignore."
        )
    if len(whole) == 1:
        if has_order and not declared and learnt not in (None, whole[0]):
            _check_other_order(table, key, tried[whole[0]], tried[str(learnt)])
        return tried[whole[0]], whole[0] if has_order else None
    doubt = next((cell for cell in cells if tried[ORDERS[0]][cell] != tried[ORDERS[1]][cell]), None)
    if doubt and not learnt:
        raise InputError(
            f"{table.place_of(key, doubt)} is {doubt!r}, and no date shows whether the day or the month comes first. "
            "Set data.date_order=day_first or data.date_order=month_first."
        )
    return tried[learnt or ORDERS[0]], learnt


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
