"""The kinds of column, and how each becomes a model's inputs.

Scales, bins and categories are learnt from the training rows alone.

| Column   | Dense, for an MLP or your own model  | Indexed, for the ensemble and the tabular model      |
| number   | standardised; a flag if missing      | the same, and its position among quantile bins       |
| date     | as the numbers in `dates.PARTS`      | the same                                             |
| category | one-hot                              | its index from 1; 0 if training never saw it         |
| text     | a 1 for each hashed n-gram           | the n-grams' ids from 1, padded with 0               |

The encoding `members` is the indexed one, with a last input for the row's fold.
One-hot vectors and padding are made batch by batch, so memory grows with the file and not with the categories.
"""

import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from enum import IntEnum
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from trainkit.base import units
from trainkit.base.console import join_names
from trainkit.base.errors import InputError, suggestion
from trainkit.data.order import Indices
from trainkit.data.table import dates, numbers
from trainkit.data.table.ngrams import ngram_ids
from trainkit.data.table.spellings import NO_NAME, loose_forms, matcher, note_spellings, truth_of, usual_spellings
from trainkit.data.table.table import CellError, Table, TypedNumber

MAX_CATEGORIES = 100_000  # in one column
MAX_NGRAMS = 2048  # of one cell
FEW_VALUES = 12  # of a number, of which one may be shown as an example
COMMON_ROWS = 5  # a category with fewer rows may name a person, so it is not quoted to others
COMMON_SHARE = 0.02  # nor is one with a smaller share of the rows

Floats = NDArray[np.float32]
Values = NDArray[np.float64]  # NaN where missing


class Slot(IntEnum):
    """The parts of an indexed row, in their order."""

    NUMBERS = 0
    BIN_POSITIONS = 1
    CATEGORIES = 2
    TEXTS = 3


@dataclass(frozen=True)
class Block:
    slot: Slot
    inputs: Floats | Callable[[Indices], Floats]  # (rows, width): of all rows, or made for the rows that are asked for


@dataclass(frozen=True)
class Reading:
    """A table that is being encoded."""

    table: Table
    numbers: Mapping[str, Values]  # they are read together, since one column may show the decimal mark of all
    date_order: str | None  # if the user has said
    is_indexed: bool
    warn: Callable[[str], None]


@dataclass(frozen=True)
class ScaleOptions:
    bins: int
    fewest_rows: int  # that must share a value for it to be stored
    margin: float  # how far beyond the training range a value still counts, as a share of that range


@dataclass(frozen=True, kw_only=True)
class Scale:
    """What is learnt of a number, or of one part of a date."""

    mean: float
    std: float
    flags_missing: bool
    range: tuple[float, float] | None = None
    edges: list[float] = field(default_factory=list)  # of its bins
    is_discrete: bool = False  # the edges are its distinct values
    bounds: tuple[float, float] | None = None  # a value beyond them counts as the nearer one

    @staticmethod
    def fit(values: Values, options: ScaleOptions) -> "Scale":
        bins = options.bins
        fewest_rows = options.fewest_rows
        known = values[~np.isnan(values)].clip(-1e150, 1e150)  # beyond which a square overflows
        if len(known) >= 2 * fewest_rows - 1:
            known = known.clip(*np.sort(known)[[fewest_rows - 1, -fewest_rows]])
        else:
            known = np.zeros(1)
        edges = np.unique(known)
        has_bins = bins >= 2 and len(edges) >= 3
        # With few enough values each is an edge, so that a rare one, such as a particular sum of money, can be told.
        is_discrete = has_bins and len(edges) <= bins
        if has_bins and not is_discrete:
            edges = np.unique(np.quantile(known, np.linspace(0, 1, bins + 1)))
        margin = options.margin * np.ptp(known)
        return Scale(
            mean=float(known.mean()),
            std=float(known.std()) if np.ptp(known) else 1.0,
            flags_missing=bool(np.isnan(values).any()),
            range=(float(known.min()), float(known.max())),
            edges=edges.tolist() if has_bins else [],
            is_discrete=is_discrete,
            bounds=(float(known.min() - margin), float(known.max() + margin)),
        )

    def as_trend(self, is_used: bool) -> Self:
        """For a value that only grows with time. Every later row counts as the last, or else all rows count alike."""
        if is_used:
            return replace(self, bounds=self.range)
        return replace(self, bounds=(self.mean, self.mean), edges=[], is_discrete=False)

    @property
    def typical(self) -> float:
        """The mean, unless that may be the value of the only row that has one."""
        is_constant = self.range is not None and self.range[0] == self.range[1]
        return 0.0 if self.flags_missing and is_constant else self.mean

    def scaled(self, values: Values) -> list[Block]:
        """A missing number is the mean."""
        is_missing = np.isnan(values)
        values = values.clip(*self.bounds) if self.bounds else values
        with np.errstate(over="ignore"):
            parts = [(Slot.NUMBERS, np.nan_to_num((values - self.mean) / self.std).clip(-1e6, 1e6))]
        if self.flags_missing:
            parts.append((Slot.NUMBERS, is_missing))
        if self.edges:
            filled = np.where(is_missing, self.mean, values)
            parts.append((Slot.BIN_POSITIONS, np.interp(filled, self.edges, np.arange(len(self.edges)))))
        return [Block(slot, part[:, None].astype(np.float32)) for slot, part in parts]

    def warn_if_far_outside(self, reading: Reading, key: str, values: Values, ranges: float) -> None:
        """By more than so many times the training range."""
        low, high = self.range or (0, 0)
        far = np.flatnonzero((values < low - ranges * (high - low)) | (values > high + ranges * (high - low)))
        if high > low and far.size:
            table = reading.table
            others = f", and so are {units.plural(far.size - 1, 'more row')}" if far.size > 1 else ""
            reading.warn(
                f"{table.places[far[0]]}: {table.names[key]} is {table.cells[key][far[0]][:40]!r}, far outside the "
                f"range that training saw{others}. Check it: the prediction is unreliable."
            )


@dataclass(frozen=True, kw_only=True)
class Column(ABC):
    name: str  # its key in a table
    kind: str

    @property
    def scales(self) -> list[Scale]:
        return []

    @abstractmethod
    def blocks(self, reading: Reading) -> list[Block]: ...

    @abstractmethod
    def example(self, least_share: float = COMMON_SHARE) -> str | float:
        """A value that shows how the column is written. A category needs `least_share` of the rows."""

    def form_field(self) -> dict[str, object]:
        """For a page. What is typed into it is read as a cell of a file is."""
        example = self.example()
        text = example if isinstance(example, str) else numbers.unambiguous(example)
        return {"key": self.name, "kind": self.kind, "unit": None, "example": text, "categories": []}


@dataclass(frozen=True, kw_only=True)
class NumberColumn(Scale, Column):
    kind: Literal["number"]
    unit: str = ""

    @classmethod
    def fitted(cls, key: str, values: Values, unit: str, options: ScaleOptions) -> Self:
        return cls(name=key, kind="number", unit=unit, **vars(Scale.fit(values, options)))

    @property
    def scales(self) -> list[Scale]:
        return [self]

    def blocks(self, reading: Reading) -> list[Block]:
        values = reading.numbers[self.name]
        is_trend = self.bounds in (self.range, (self.mean, self.mean))
        self.warn_if_far_outside(reading, self.name, values, 10 if is_trend else 1)
        return self.scaled(values)

    def example(self, least_share: float = COMMON_SHARE) -> str | float:
        rounded = self._possible(float(f"{self.typical:.4g}"))
        return numbers.as_cell(rounded, self.unit) if self.unit in numbers.REQUIRED_UNITS else rounded

    def _possible(self, value: float) -> float:
        """The nearest of a few values, or else with the decimals that the others have. No rare value is given away."""
        if self.range is None or self.range[0] == self.range[1]:
            return value
        low, high = self.range
        has_two_values = math.isclose(self.std**2, (self.mean - low) * (high - self.mean), rel_tol=1e-6)
        few = self.range if has_two_values else self.edges if self.is_discrete and len(self.edges) <= FEW_VALUES else ()
        if few:
            return min(few, key=lambda possible: abs(possible - value))
        known = self.edges if self.is_discrete else [*self.range, *self.edges[1:-1:4]]
        is_whole = sum(float(number).is_integer() for number in known) > 0.7 * len(known)
        return float(round(value)) if is_whole and high - low > 1 else value

    def form_field(self) -> dict[str, object]:
        return super().form_field() | {"unit": self.unit or None}

    def plain_number(self, cell: str) -> str | None:
        """A cell without its unit. None if it is not in the column's unit, or is a bare number that may be a share."""
        plain, unit = numbers.split_unit(cell)
        if not numbers.is_number(plain):  # a column of 0 and 1 may be saved as FALSE and TRUE
            return TypedNumber(int(truth_of(cell) or 0)) if cell.casefold() in ("true", "false") else cell
        holds_shares = not self.unit and self.range is not None and self.range[0] >= 0 and self.range[1] <= 1
        if unit == "%" and holds_shares:  # as Excel stores them
            share = numbers.parse(plain, "point" if "." in plain else "comma")
            return None if share is None else TypedNumber(round(share / 100, 12))
        needs_unit = self.unit in numbers.REQUIRED_UNITS or unit in numbers.REQUIRED_UNITS
        if unit != self.unit and (needs_unit or (unit and self.unit)) and re.search("[1-9]", plain):
            return None
        return plain

    def plain_cells(self, table: Table) -> list[str]:
        cells = table.cells[self.name]
        is_spreadsheet = table.origin.lower().endswith((".xlsx", ".xls", ".ods"))  # which stores 12% as 0.12
        if self.unit == "%" and is_spreadsheet and all(map(_is_typed_share, filter(None, cells))):
            return [cell and TypedNumber(round(100 * float(cell), 10)) for cell in cells]
        plain = {cell: self.plain_number(cell) for cell in dict.fromkeys(cells)}
        if odd := next((cell for cell in plain if plain[cell] is None), None):
            had = f"numbers in {self.unit}" if self.unit else "plain numbers"
            raise CellError(table, self.name, odd, f"and training had {had} there", "Write it as those were.")
        return [plain[cell] or "" for cell in cells]


@dataclass(frozen=True, kw_only=True)
class DateColumn(Column):
    kind: Literal["date"]
    order: str | None  # day_first or month_first, if the training data showed it
    parts: dict[str, Scale]  # those of `dates.PARTS` that varied, and always `days`

    @classmethod
    def fitted(cls, table: Table, key: str, rows: Indices, declared: str | None, options: ScaleOptions) -> Self:
        found, order = dates.read_dates(table, key, declared, None)
        parts = {}
        for name in dates.PARTS:
            values = date_part(table.cells[key], found, name)[rows]
            if name == "days" or len(np.unique(values[~np.isnan(values)])) > 1:
                parts[name] = Scale.fit(values, options)
        return cls(name=key, kind="date", order=order, parts=parts)

    @property
    def scales(self) -> list[Scale]:
        return list(self.parts.values())

    def blocks(self, reading: Reading) -> list[Block]:
        middle = dates.EPOCH + timedelta(days=sum(self.parts["days"].range or (0, 0)) / 2)
        found, _ = dates.read_dates(reading.table, self.name, reading.date_order, self.order, middle.year)
        values = {name: date_part(reading.table.cells[self.name], found, name) for name in self.parts}
        self.parts["days"].warn_if_far_outside(reading, self.name, values["days"], 10)
        return [block for name, scale in self.parts.items() for block in scale.scaled(values[name])]

    def example(self, least_share: float = COMMON_SHARE) -> str:
        return (dates.EPOCH + timedelta(days=self.parts["days"].typical)).date().isoformat()


@dataclass(frozen=True, kw_only=True)
class CategoryColumn(Column):
    kind: Literal["category", "boolean"]
    categories: list[str]  # "" stands for a missing value
    common: dict[str, float] = field(default_factory=dict)  # those that may be quoted to others, with their shares
    suggests_rare: bool = True  # whether a warning may quote the others too

    @classmethod
    def fitted(cls, table: Table, key: str, rows: Indices, is_boolean: bool, fewest_rows: int) -> Self:
        cells = [category_of(table.cells[key][row]) for row in rows]
        usual = usual_spellings(cells)
        counts = Counter(usual[cell] for cell in cells)
        categories = sorted(category for category in counts if counts[category] >= fewest_rows)
        if len(categories) > MAX_CATEGORIES:
            raise InputError(
                f"{table.names[key]} has more than {MAX_CATEGORIES:,} categories. Add it to data.text or data.ignore."
            )
        note_spellings(usual, f"The column {table.names[key]}")
        common_rows = max(COMMON_ROWS, COMMON_SHARE * len(cells))
        common = [category for category in categories if category and counts[category] >= common_rows]
        shares = {category: (100 * counts[category] // len(cells)) / 100 for category in common}
        return cls(name=key, kind="boolean" if is_boolean else "category", categories=categories, common=shares)

    def matcher(self) -> Callable[[str], int | None]:
        return matcher(self.categories)

    def loose_forms(self) -> dict[str, int]:
        """The normal forms that `matcher` knows, each with its category's index."""
        return loose_forms(self.categories)

    def blocks(self, reading: Reading) -> list[Block]:
        find = self.matcher()
        cells = reading.table.cells[self.name]
        found = {cell: find(category_of(cell)) for cell in set(cells)}
        indices = np.array([0 if (index := found[cell]) is None else index + 1 for cell in cells])
        if not indices.all():
            reading.warn(self._unseen_warning(reading.table, np.flatnonzero(indices == 0)))
        if reading.is_indexed:
            return [Block(Slot.CATEGORIES, indices[:, None].astype(np.float32))]
        known = np.arange(1, len(self.categories) + 1)
        return [Block(Slot.CATEGORIES, lambda rows: (indices[rows, None] == known).astype(np.float32))]

    def example(self, least_share: float = COMMON_SHARE) -> str:
        return next((category for category, share in self.common.items() if share >= least_share), "")

    def form_field(self) -> dict[str, object]:
        return super().form_field() | {"categories": list(self.common)}

    def _unseen_warning(self, table: Table, rows: Indices) -> str:
        cells = table.cells[self.name]
        first = cells[rows[0]]
        rest = [repr(cell[:100]) for cell in sorted({cells[row] for row in rows} - {first})]
        which = f", such as {join_names(rest, 5)}" if rest else ""
        others = f" (nor its values in {units.plural(len(rows) - 1, 'more row')}{which})" if len(rows) > 1 else ""
        suggested = self.categories if self.suggests_rare else list(self.common)
        listed = join_names([*suggested, "..."] if len(suggested) < len(self.categories) else suggested, 8)
        is_whole_column = 1 < len(rows) == len(cells)
        known = f" No row has one of them: {listed}." if is_whole_column and suggested else ""
        shown = repr(first[:100]) if first else "missing"
        return (
            f"{table.place_of(self.name, first)} is {shown}, which training never saw{others}. "
            f"It counts as none of the categories.{suggestion(first, suggested[:10_000]) or known}"
        )


@dataclass(frozen=True, kw_only=True)
class TextColumn(Column):
    """For a pretrained text encoder it has only its name."""

    kind: Literal["text"]
    buckets: int = 0  # into which n-grams are hashed
    ngrams: int = 0  # the most that a cell gives

    @classmethod
    def fitted(cls, table: Table, key: str, rows: Indices, most_buckets: int) -> Self:
        sample = rows[:: 1 + len(rows) // 2000]
        lengths = [len(ngram_ids(table.cells[key][row], most_buckets, MAX_NGRAMS)) for row in sample]
        # A column with little text gets fewer buckets, which keeps the model small and its steps fast.
        buckets = min(most_buckets, 2 ** max(10, math.ceil(math.log2(1 + len(rows) * np.mean(lengths) / 4))))
        return cls(name=key, kind="text", buckets=buckets, ngrams=min(MAX_NGRAMS, 16 + int(np.quantile(lengths, 0.99))))

    def blocks(self, reading: Reading) -> list[Block]:
        cells = reading.table.cells[self.name]
        is_indexed = reading.is_indexed
        by_cell = {cell: ngram_ids(cell, self.buckets, self.ngrams) for cell in set(cells)}

        def inputs_of(rows: Indices) -> Floats:
            inputs = np.zeros((len(rows), self.ngrams if is_indexed else self.buckets), np.float32)
            for line, row in zip(inputs, rows, strict=True):
                ids = by_cell[cells[row]]
                if is_indexed:
                    line[: len(ids)] = ids
                else:
                    line[ids - 1] = 1
            return inputs

        return [Block(Slot.TEXTS, inputs_of)]

    def example(self, least_share: float = COMMON_SHARE) -> str:
        return "some text"


AnyColumn = Annotated[NumberColumn | DateColumn | CategoryColumn | TextColumn, Field(discriminator="kind")]


def category_of(cell: str) -> str:
    return "" if cell.casefold() in NO_NAME else cell


def _is_typed_share(cell: str) -> bool:
    return isinstance(cell, TypedNumber) and abs(float(cell)) <= 1


def date_part(cells: list[str], found: Mapping[str, datetime], name: str) -> Values:
    by_cell = {cell: dates.PARTS[name](when) for cell, when in found.items()}
    return np.array([by_cell.get(cell, math.nan) for cell in cells], np.float64)
