"""Deciding what each column of a table is: a number, a category, a boolean, a date, free text or an identifier."""

import re
import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from trainkit.base import units
from trainkit.base.console import join_names
from trainkit.base.errors import InputError
from trainkit.config.data import DataConfig
from trainkit.data.relations import MANY_PEOPLE, names_person
from trainkit.data.table import numbers
from trainkit.data.table.dates import are_compact_dates, is_date, read_dates
from trainkit.data.table.spellings import is_boolean, usual_spellings
from trainkit.data.table.table import Table, column_key

FEW_VALUES = 20  # a column with no more distinct values than this can always be categories
INPUT_KINDS = ("number", "category", "boolean", "date", "text")
_KEYS = {"numeric": "number", "categorical": "category", "text": "text", "id": "id", "ignore": "ignored"}
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|guid)|index|idx|key|row|unnamed:.0|(row|serial).?(no|num|number)\.?|no\.|#)|.*[a-z]I[Dd]"
)
_BY_NAME = "by its name"
_SHOWN_AS = {"id": "id, left out", "ignored": "left out", "empty": "empty, left out"}
_CHANGE_WITH = {
    "number": "data.categorical",
    "category": "data.text",
    "boolean": "data.ignore",
    "date": "data.categorical",
    "text": "data.categorical",
    "id": "data.categorical, data.numeric or data.text",
}


@dataclass(frozen=True)
class Decision:
    kind: str  # one of INPUT_KINDS, "id", "ignored" or "empty"
    reason: str = ""
    unit: str = ""
    key: str | None = None  # the config key that decided it, if one did


class Guesses(NamedTuple):
    decisions: dict[str, Decision]  # by key, for each column but the label and those that are ambiguous
    problems: list[str]  # with the ambiguous ones


def guess_columns(table: Table, data: DataConfig) -> Guesses:
    decisions = _named_in(data, table)
    problems = []
    for key in [key for key in table.cells if key not in decisions and key != column_key(data.label)]:
        try:
            decisions[key] = _decide(table, key, data)
        except InputError as problem:
            problems.append(str(problem))
    return Guesses(decisions, problems)


def decide_columns(table: Table, data: DataConfig, guesses: Guesses) -> dict[str, Decision]:
    """For each column but the label, by key. All that are ambiguous are refused together."""
    decisions = dict(guesses.decisions)
    numeric = [key for key, decision in decisions.items() if decision.kind == "number"]
    problems = guesses.problems + _number_problems(without_units(table, numeric), numeric, data.decimal)
    if len(problems) > 1:
        raise InputError(f"{len(problems)} columns need a decision:\n  " + "\n  ".join(problems))
    if problems:
        raise InputError(problems[0])
    if not any(decision.kind in INPUT_KINDS for decision in decisions.values()):
        for key in _guessed_from_cells(table, decisions, ["id"]):  # such as names, to be told apart by spelling
            if not numbers.is_number(table.cells[key][0]):
                decisions[key] = Decision("text", "the only input")
    return {key: decisions[key] for key in table.cells if key in decisions}


def text_and_id_columns(table: Table, data: DataConfig, guesses: Guesses) -> tuple[list[str], list[str]]:
    """Their keys, for a model that reads only text. What the other columns are does not matter."""
    decisions = guesses.decisions
    texts = [key for key, decision in decisions.items() if decision.kind == "text" and (decision.key or not data.text)]
    words = _guessed_from_cells(table, decisions, ["id", "category"])  # such as names or search queries
    if not texts and len(words) == 1:
        texts = words
    if not texts:
        raise InputError(
            f"This model reads text, and no column of {table.origin} looks like free text. Name one in data.text. "
            f"The columns are: {join_names(list(table.names.values()), 30)}."
        )
    return texts, [key for key, decision in decisions.items() if decision.kind == "id" and key not in texts]


def without_units(table: Table, keys: Iterable[str]) -> Table:
    """With these columns' cells as plain numbers."""
    cells = dict(table.cells)
    for key in keys:
        if numbers.simple_values(cells[key]) is None:
            plain = {cell: numbers.split_unit(cell)[0] for cell in set(cells[key])}
            cells[key] = [plain[cell] for cell in cells[key]]
    return replace(table, cells=cells)


def decisions_table(table: Table, decisions: Mapping[str, Decision]) -> str:
    """A line for each column. In a wide table, the columns that were read alike share one."""
    groups: dict[object, list[str]] = {}
    for key, decision in decisions.items():
        groups.setdefault(key if len(decisions) <= 40 else (decision.kind, decision.key), []).append(key)
    rows = [["COLUMN", "READ AS", "", "TO CHANGE THAT"]]
    for keys in groups.values():
        decision = decisions[keys[0]]
        names = [table.names[key] for key in keys]
        kind = _SHOWN_AS.get(decision.kind, decision.kind)
        reason = decision.reason if len(keys) == 1 else f"{len(keys):,} columns"
        change = ""
        if decision.key:
            change = f"remove it from data.{decision.key}"
        elif decision.kind in _CHANGE_WITH:
            change = f"add it to {_CHANGE_WITH[decision.kind]}"
        rows.append([join_names(names, 3), kind, reason, change])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("       " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def is_id_name(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(name))


def _guessed_from_cells(table: Table, decisions: Mapping[str, Decision], kinds: Collection[str]) -> list[str]:
    """The columns of these kinds that neither a config key nor a name such as `id` decided."""
    return [
        key
        for key, decision in decisions.items()
        if decision.kind in kinds
        and not decision.key
        and decision.reason != _BY_NAME
        and not is_id_name(table.names[key])
    ]


def _named_in(data: DataConfig, table: Table) -> dict[str, Decision]:
    decisions: dict[str, Decision] = {}
    for config_key, kind in _KEYS.items():
        for name in getattr(data, config_key) or []:
            key = table.key_of(name, f"data.{config_key}")
            if key in decisions and config_key != "ignore":
                raise InputError(f"{name} is in both data.{decisions[key].key} and data.{config_key}. Keep one.")
            if key != column_key(data.label):
                unit = column_unit(table, key) if kind == "number" else ""
                decisions[key] = Decision(kind, unit=unit, key=config_key)
    if data.group and (group := column_key(data.group)) in table.cells and group != column_key(data.label):
        decisions.setdefault(group, Decision("id", key="group"))
    return decisions


def _decide(table: Table, key: str, data: DataConfig) -> Decision:
    counts = Counter(table.cells[key])
    counts = Counter({cell: count for cell, count in counts.items() if not numbers.is_missing(cell)})
    total = counts.total()
    if not total:
        return Decision("empty")
    is_unique = len(counts) >= max(FEW_VALUES, 0.95 * total) and total >= 0.9 * len(table.places)
    reason = "" if is_unique else units.plural(len(set(usual_spellings(counts).values())), "value")
    category = Decision("category", reason)
    is_simple = numbers.simple_values(list(counts)) is not None
    others = [] if is_simple else [cell for cell in counts if not numbers.is_number(numbers.split_unit(cell)[0])]
    if as_id := _decide_id(table, key, counts, data):
        return as_id if as_id.kind == "id" else category
    if is_boolean(counts) and others:
        return Decision("boolean")
    if are_compact_dates(counts):
        return Decision("date")
    if 2 * sum(counts[cell] for cell in others) <= total:
        if any(re.fullmatch(r"0\d+", cell) for cell in counts):
            if is_unique:
                return Decision("id", "codes, all different")
            return Decision("category", "codes with leading zeros")
        if not others and is_unique and _counts_rows(counts) and "year" not in key:
            return Decision("id", "it numbers the rows")
        if len(counts) <= FEW_VALUES and (others or len(_units_in(counts)) > 1):  # such as 0, 1, 2 and 3+
            return category
        if len(others) <= max(10, len(counts) // 10):  # the exceptions are refused later, with their lines
            unit = "" if is_simple else column_unit(table, key)
            return Decision("number", f"in {unit}" if unit else "", unit)
    sample = list(counts)[:200]
    if 2 * sum(map(is_date, sample)) > len(sample):
        _, order = read_dates(table, key, data.date_order, None)
        return Decision("date", order.replace("_", " ") if order else "")
    return _decide_words(counts, is_unique) or category


def _decide_id(table: Table, key: str, counts: Counter[str], data: DataConfig) -> Decision | None:
    """None unless it looks like an id. One with many rows for each value, such as a shop's, is a category."""
    if any(re.fullmatch(r"-?\d+[.,]\d*[1-9]", cell) for cell in counts):
        return None
    if names_person(table.names[key], counts):
        return Decision("id", _BY_NAME)
    is_named = is_id_name(table.names[key])
    is_id = is_named or _are_serial_numbers(counts)
    if is_id and counts.total() < 10 * len(counts):
        return Decision("id", _BY_NAME if is_named else "serial numbers")
    if is_id or (counts.total() >= 3 * len(counts) and _may_identify(key, counts)):
        labels = table.cells.get(column_key(data.label), [])
        pairs = {pair for pair in zip(table.cells[key], labels, strict=False) if pair[0] in counts}
        if len(pairs) == len(counts) >= MANY_PEOPLE:  # as an input it would only be learnt by heart
            return Decision("id", "each has one label")
    return Decision("category") if is_id else None


def _may_identify(key: str, cells: Collection[str]) -> bool:
    """Names, e-mail addresses, or codes of letters and digits."""
    are_codes = all(re.fullmatch(r"\S+@\S+|(?=.*[A-Za-z])(?=.*\d)[\w-]+", cell) and not is_date(cell) for cell in cells)
    return len(cells) > FEW_VALUES and (are_codes or key in ("name", "full_name"))


def _are_serial_numbers(cells: Collection[str]) -> bool:
    """Such as P001, P002 and so on."""
    first = re.fullmatch(r"([^\W\d]+[-# ]?)\d{3,}", next(iter(cells)))
    pattern = first and re.compile(rf"{re.escape(first[1])}\d{{3,}}")
    return len(cells) > FEW_VALUES and pattern is not None and all(map(pattern.fullmatch, cells))


def _decide_words(counts: Counter[str], is_unique: bool) -> Decision | None:
    words = statistics.fmean(
        len(cell.split()) if cell.isascii() else max(len(cell.split()), len(cell) / 5) for cell in counts
    )
    if len(counts) <= FEW_VALUES and words < 6:
        return None
    if words >= 2.5 and len(counts) > counts.total() / 10:
        return Decision("text", f"{words:.0f} words on average")
    if is_unique:
        return Decision("id", "all different")
    if len(counts) > counts.total() / 2:
        return Decision("text", f"{len(counts):,} values, too many for categories")
    return None


def _counts_rows(cells: Collection[str]) -> bool:
    """Whole numbers with hardly a gap, in any order."""
    values = [int(cell) for cell in cells if re.fullmatch(r"\d{1,18}", cell)]
    return len(values) == len(cells) and max(values) - min(values) < 1.25 * len(values)


def _units_in(cells: Iterable[str]) -> dict[str, str]:
    """Each unit, with the first cell that has it. A bare number counts as a unit beside percentages only."""
    found: dict[str, str] = {}
    for cell in cells:
        plain, unit = numbers.split_unit(cell)
        if unit or numbers.parse(plain, "point") or numbers.parse(plain, "comma"):
            found.setdefault(unit, cell)
    return found if "%" in found else {unit: cell for unit, cell in found.items() if unit}


def column_unit(table: Table, key: str) -> str:
    found = _units_in(dict.fromkeys(table.cells[key]))
    if len(found) > 1:
        first, second, *_ = found.values()
        raise InputError(
            f"{table.place_of(key, second)} is {second!r}, and another row has {first!r}. Write them in one unit, or "
            "name the column in data.categorical or data.ignore."
        )
    return next(iter(found), "")


def _number_problems(table: Table, keys: list[str], decimal: str | None) -> list[str]:
    problems = []
    readable = []
    for key in keys:
        try:
            numbers.shown_mark(table, [key], decimal)
            readable.append(key)
        except InputError as problem:
            problems.append(str(problem))
    if numbers.shown_mark(table, readable, decimal) is not None:
        return problems
    for key in readable:
        try:
            numbers.read_numbers(table, [key], decimal, numbers.Notation(None, table.delimiter))
        except InputError as problem:
            problems.append(str(problem))
    return problems
