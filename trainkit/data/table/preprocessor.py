"""From a table's rows to the inputs of the tabular model, an MLP or a model of the user's own."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from trainkit.base.console import join_names, say
from trainkit.base.errors import InputError
from trainkit.data.examples import Examples
from trainkit.data.order import Indices
from trainkit.data.preprocessor import FitOptions, Warn
from trainkit.data.table import dates, numbers, trend
from trainkit.data.table.column_kinds import INPUT_KINDS, decide_columns, decisions_table, without_units
from trainkit.data.table.columns import (
    AnyColumn,
    Block,
    CategoryColumn,
    DateColumn,
    Floats,
    NumberColumn,
    Reading,
    ScaleOptions,
    Slot,
    TextColumn,
    Values,
    date_part,
)
from trainkit.data.table.rows import RawRows, RowPreprocessor
from trainkit.data.table.table import Table

MAX_BINS = 128  # of one number
MAX_BINS_IN_ALL = 4096
ROWS_A_BIN = 100
ROWS_A_SAMPLED_ROW = 10  # that a job's sample is taken to stand for
MARGIN = 0.25  # how far beyond the training range a number still counts, as a share of that range
SAMPLE_MARGIN = 2.0  # a job's sample shows less of the range
MAX_BUCKETS = {"dense": 2**12, "indexed": 2**16, "members": 2**14}  # into which a text's n-grams are hashed


@dataclass(frozen=True, kw_only=True)
class TablePreprocessor(RowPreprocessor):
    @property
    def is_indexed(self) -> bool:
        return self.encoding in ("indexed", "members")

    @classmethod
    def fit(cls, raw: RawRows, options: FitOptions) -> Self:
        """A column's kind shows in all its cells. All else is learnt from the training rows."""
        data = raw.data
        table = raw.table.with_missing(data.missing or [])
        decisions = decide_columns(table, data, raw.guesses)
        say(decisions_table(table, decisions))
        # Sorted, so that the order of the file's columns does not matter.
        inputs = sorted(key for key, decision in decisions.items() if decision.kind in INPUT_KINDS)
        if not inputs:
            raise InputError(f"{table.origin} has no column to learn from besides {data.label}.")
        numeric = [key for key in inputs if decisions[key].kind == "number"]
        plain = without_units(table, numeric)
        notation = numbers.Notation(numbers.shown_mark(plain, numeric, data.decimal), table.delimiter)
        values = numbers.read_numbers(plain, numeric, data.decimal, notation)
        rows = options.rows
        margin = SAMPLE_MARGIN if options.is_sample else MARGIN
        scaling = ScaleOptions(_bins(options, len(numeric)), options.fewest_rows, margin)

        def fitted(key: str) -> AnyColumn:
            kind = decisions[key].kind
            if kind == "number":
                return NumberColumn.fitted(key, values[key][rows], decisions[key].unit, scaling)
            if kind == "date":
                return DateColumn.fitted(table, key, rows, data.date_order, scaling)
            if kind == "text":
                return TextColumn.fitted(table, key, rows, MAX_BUCKETS[options.table_encoding])
            return CategoryColumn.fitted(table, key, rows, kind == "boolean", options.fewest_rows)

        columns = list(map(fitted, inputs))
        if data.split != "random" and raw.relations.times is not None:
            columns = _with_trend_settled(columns, raw, table, values, rows)
        return cls(
            columns=columns,
            ids=[key for key, decision in decisions.items() if decision.kind == "id"],
            header=[name for key, name in table.names.items() if key in inputs],
            encoding=options.table_encoding,
            notation=notation,
            missing=data.missing or [],
        )

    def encode(self, raw: RawRows, warn: Warn = say) -> Examples:
        blocks = [block for _, block in self._blocks(raw, warn)]
        if self.encoding == "members":  # see `Examples.with_folds`
            blocks.append(Block(Slot.TEXTS, np.zeros((len(raw.places), 1), np.float32)))
        return Examples(np.arange(len(raw.places)), _joined(blocks), lambda row: self.show(raw.table, row))

    def input_positions(self, raw: RawRows) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        start = 0
        for key, block in self._blocks(raw, warn=lambda _: None):
            width = _joined([block])(np.zeros(1, np.int64)).shape[1]
            positions.setdefault(raw.table.names[key], []).extend(range(start, start + width))
            start += width
        return positions

    def _blocks(self, raw: RawRows, warn: Warn) -> list[tuple[str, Block]]:
        """In the order of the model's inputs, each with its column's key."""
        for key in self.keys:
            raw.table.key_of(key, "The model's inputs")
        table = raw.table.with_missing([*self.missing, *(raw.data.missing or [])])
        numeric = [column for column in self.columns if isinstance(column, NumberColumn)]
        values = self.read_numbers(table, numeric, raw.data.decimal)
        reading = Reading(table, values, raw.data.date_order, self.is_indexed, warn)
        blocks = [(column.name, block) for column in self.columns for block in column.blocks(reading)]
        return sorted(blocks, key=lambda pair: pair[1].slot) if self.is_indexed else blocks

    def for_strangers(self) -> Self:
        columns = [
            replace(column, suggests_rare=False) if isinstance(column, CategoryColumn) else column
            for column in self.columns
        ]
        return replace(self, columns=columns)

    def model_shapes(self) -> dict[str, Any]:
        """Where the model finds what in an indexed row."""
        if not self.is_indexed:
            return {}
        scales = [scale for column in self.columns for scale in column.scales]
        layout = {
            "numbers": sum(1 + scale.flags_missing for scale in scales),
            "bins": [len(scale.edges) - 1 for scale in scales if scale.edges],
            "discrete": [scale.is_discrete for scale in scales if scale.edges],
            "categories": [len(column.categories) for column in self.columns if isinstance(column, CategoryColumn)],
            "texts": [[column.ngrams, column.buckets] for column in self.columns if isinstance(column, TextColumn)],
        }
        return {"layout": layout}

    def learnt_from_data(self, is_whole: bool) -> list[str]:
        parts = super().learnt_from_data(is_whole)
        categorical = [column for column in self.columns if isinstance(column, CategoryColumn)]
        if count := sum(bool(category) for column in categorical for category in column.categories):
            has_shares = is_whole and any(column.common for column in categorical)
            shares = ", and the shares of the common ones" if has_shares else ""
            parts.append(f"every category's name, however rare ({count:,} in all){shares}")
        if scales := [scale for column in self.columns for scale in column.scales]:
            figures = ["mean", "deviation"]
            if any(scale.bounds or (is_whole and scale.range) for scale in scales):
                figures.append("lowest and highest value")
            if any(scale.edges for scale in scales):
                figures.append("bin edges, which can be single rows' values")
            has_dates = any(isinstance(column, DateColumn) for column in self.columns)
            parts.append(f"each {'number and date' if has_dates else 'number'} column's {', '.join(figures)}")
        return parts


def _with_trend_settled(
    columns: list[AnyColumn], raw: RawRows, table: Table, numeric: Mapping[str, Values], rows: Indices
) -> list[AnyColumn]:
    """For events in time: see `trend`."""
    assert raw.relations.times is not None
    times = raw.relations.times[rows]
    inputs = {(key, ""): values[rows] for key, values in numeric.items()}
    for column in columns:
        if isinstance(column, DateColumn):
            found, _ = dates.read_dates(table, column.name, raw.data.date_order, None)
            inputs |= {
                (column.name, part): date_part(table.cells[column.name], found, part)[rows] for part in column.parts
            }
    named = {key for key, decision in raw.guesses.decisions.items() if decision.key == "numeric"}
    trends = [place for place, values in inputs.items() if place[0] not in named and trend.follows_time(values, times)]
    others = [values for (key, part), values in inputs.items() if (key, part) not in trends and not part]
    calendar = [values for (key, part), values in inputs.items() if (key, part) not in trends and part]
    days = max(
        (float(np.nanmax(inputs[place]) - np.nanmin(inputs[place])) for place in trends if place[1] == "days"),
        default=0,
    )
    is_alone = len(trends) == len(inputs) and all(column.scales for column in columns)
    is_used = is_alone or trend.trend_helps(
        times, others, calendar, _as_targets([raw.labels[row] for row in rows]), days
    )
    if trends and not is_used:
        names = join_names(list(dict.fromkeys(table.names[key] for key, _ in trends)), 5)
        say(
            f"note   The model does not see how late a row is ({names}), since the training rows show no lasting "
            "trend. It still sees a date's month and weekday. data.split=random changes that."
        )

    def settled(column: AnyColumn) -> AnyColumn:
        if isinstance(column, DateColumn):
            own = {part: column.parts[part].as_trend(is_used) for key, part in trends if key == column.name}
            return replace(column, parts=column.parts | own)
        return column.as_trend(is_used) if isinstance(column, NumberColumn) and (column.name, "") in trends else column

    return list(map(settled, columns))


def _as_targets(labels: list[str]) -> Values:
    """(rows, outputs): the label as a number, or else whether it is each of the commonest."""
    counts = Counter(labels)
    if len(counts) > 10 and (values := numbers.as_numbers(labels)) is not None:
        return values[:, None]
    commonest = [label for label, _ in counts.most_common(10)]
    return np.array([[label == common for common in commonest] for label in labels], np.float64)


def _bins(options: FitOptions, numeric_columns: int) -> int:
    if options.table_encoding == "dense":
        return 0
    rows = len(options.rows) * (ROWS_A_SAMPLED_ROW if options.is_sample else 1)
    if options.table_encoding == "members":
        return min(MAX_BINS, max(4, min(48, rows // 40), rows // 200), max(4, MAX_BINS_IN_ALL // (numeric_columns + 1)))
    return min(MAX_BINS, rows // ROWS_A_BIN, MAX_BINS_IN_ALL // (numeric_columns + 1))


def _joined(blocks: list[Block]) -> Callable[[Indices], Floats]:
    """Neighbouring arrays become one, so that a batch of a wide table takes few calls."""
    readers: list[Any] = []
    for are_functions, group in itertools.groupby((block.inputs for block in blocks), callable):
        neighbours: list[Any] = list(group)
        readers += neighbours if are_functions else [np.concatenate(neighbours, axis=1).__getitem__]
    return lambda rows: np.concatenate([read(rows) for read in readers], axis=1)
