"""A table's rows as examples: what the preprocessors of tables and of texts share."""

import json
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from trainkit.base import units
from trainkit.base.console import join_names, say
from trainkit.base.errors import InputError, suggestion
from trainkit.config.changes import flatten
from trainkit.config.data import DataConfig
from trainkit.config.load import absolute
from trainkit.data.io.sources import SourceFile, gather, is_image_file
from trainkit.data.order import Indices
from trainkit.data.preprocessor import Preprocessor, RawExamples, SplitFiles
from trainkit.data.relations import Relations
from trainkit.data.splits import Hashes, content_hashes
from trainkit.data.table import numbers
from trainkit.data.table.column_kinds import Guesses, guess_columns
from trainkit.data.table.columns import AnyColumn, NumberColumn, Values
from trainkit.data.table.leaks import leak_warnings
from trainkit.data.table.relations import table_relations
from trainkit.data.table.spellings import NO_NAME, note_spellings, usual_spellings
from trainkit.data.table.table import Table, cell_of, column_key
from trainkit.data.table.table_files import ReadFile, read_table


@dataclass(frozen=True)
class RawRows(RawExamples):
    table: Table
    data: DataConfig  # it names the label, and says how this file writes numbers and dates if the user has said

    @property
    def origin(self) -> str:
        return self.table.origin

    @property
    def places(self) -> list[str]:
        return self.table.places

    @property
    def label_key(self) -> str:
        return self.table.key_of(self.data.label, "data.label")

    @property
    def labels(self) -> list[str]:
        return self.table.cells[self.label_key]

    def single_labels(self, known: Sequence[str] = ()) -> list[str]:
        """Each in its commonest spelling."""
        self.refuse_missing_labels(known)
        usual = usual_spellings(self.labels)
        return [usual[cell] for cell in self.labels]

    def refuse_missing_labels(self, known: Sequence[str]) -> None:
        cells = self.labels
        classes = {*(self.data.not_missing or []), *known, *(["NA"] if _are_codes(set(cells)) else [])} - {""}
        markers = NO_NAME | {marker.casefold() for marker in self.data.missing or []}
        if not (missing := {cell for cell in set(cells) - classes if cell.casefold() in markers}):
            return
        rows = [row for row, cell in enumerate(cells) if cell in missing]
        first = cells[rows[0]]
        others = f", and neither have {len(rows) - 1:,} more rows" if len(rows) > 1 else ""
        as_class = f" If {first!r} is a class, add data.not_missing=[{first}]." if first else ""
        raise InputError(
            f"{self.places[rows[0]]} has no {self.data.label}{others}. Fill it in or remove the row.{as_class}"
        )

    def note_label_spellings(self) -> None:
        usual = usual_spellings(self.labels)
        if len(usual) < len(self.labels) / 2:
            note_spellings(usual, "The label")
            if "NA" in usual and _are_codes(usual):
                say(f"The label NA is read as a class, like the other codes in {self.data.label}.")

    def hashes(self) -> Hashes:
        columns = (self.table.cells[key] for key in sorted(self.table.cells))
        return content_hashes(map(json.dumps, zip(*columns, strict=True)))

    def part(self, rows: Sequence[int]) -> Self:
        return replace(self, table=self.table.select(rows))

    def joined(self, other: Self) -> Self:
        return replace(self, table=self.table.joined(other.table))

    @cached_property
    def guesses(self) -> Guesses:
        return guess_columns(self.table.with_missing(self.data.missing or []), self.data)

    @cached_property
    def relations(self) -> Relations:
        return table_relations(self.table.with_missing(self.data.missing or []), self.guesses.decisions, self.data)

    def check_named_columns(self) -> None:
        for key in ("group", "time"):
            if name := getattr(self.data, key):
                self.table.key_of(name, f"data.{key}")


@dataclass(frozen=True, kw_only=True)
class RowPreprocessor(Preprocessor[RawRows]):
    unit = "row"

    columns: list[AnyColumn]  # the inputs
    ids: list[str]  # the keys of the columns that `predict` copies
    encoding: str
    notation: numbers.Notation
    header: list[str] = field(default_factory=list)  # the inputs' names, as the training file spells and orders them
    missing: list[str] = field(default_factory=list)  # the cells that data.missing named

    @property
    def keys(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def input_names(self) -> list[str]:
        return self.header or self.keys

    @classmethod
    def read_to_fit(cls, files: SplitFiles, data: DataConfig) -> RawRows:
        return RawRows(read_rows(files.inputs, data, [data.label]), data)

    def read(self, files: SplitFiles, data: DataConfig) -> RawRows:
        return self.read_to_fit(files, data)

    def read_inputs(self, location: str, data: DataConfig) -> RawRows:
        is_there = os.path.exists(Path(location).expanduser())  # noqa: PTH110 (Path raises on a long name)
        is_glob_or_url = re.search(r"[*[]|\?.*\.\w+$|://", location)
        if not (is_there or is_glob_or_url):
            names = join_names(self.keys, 12)
            raise InputError(f"There is no file at {location!r:.200}. Give a table with the columns: {names}.")
        return RawRows(read_rows(gather(absolute(location, Path.cwd()), "path"), data, self.keys), data)

    def from_values(self, values: Sequence[Any], places: list[str]) -> RawRows:
        """Each is an object with a value for every column."""
        keys = self.keys
        rows = [_cells(row, keys, place) for row, place in zip(values, places, strict=True)]
        cells = {key: [row[key] for row in rows] for key in keys}
        return RawRows(Table("the inputs", "", {key: key for key in keys}, cells, places), DataConfig())

    def read_numbers(self, table: Table, columns: Sequence[NumberColumn], decimal: str | None) -> dict[str, Values]:
        """Each column in the unit that it had in training."""
        plain = replace(table, cells=table.cells | {column.name: column.plain_cells(table) for column in columns})
        return numbers.read_numbers(plain, [column.name for column in columns], decimal, self.notation)

    def read_target(self, table: Table, key: str, unit: str, decimal: str | None) -> Values:
        """Together with the table's numeric inputs, which may show the decimal mark if the target does not."""
        inputs = [column for column in self.columns if isinstance(column, NumberColumn) and column.name in table.cells]
        target = NumberColumn(name=key, kind="number", unit=unit, mean=0, std=1, flags_missing=False)
        return self.read_numbers(table, [*inputs, target], decimal)[key]

    def show(self, table: Table, row: int) -> dict[str, Any]:
        return {"row": {table.names[key]: table.cells[key][row] for key in self.keys}}

    def describe(self) -> str:
        kinds = Counter(column.kind for column in self.columns)
        counts = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
        return f"{units.plural(kinds.total(), 'input column')}: {counts}"

    def form(self) -> dict[str, Any]:
        by_key = {column.name: column for column in self.columns}
        fields = [{"name": name, **by_key[column_key(name)].form_field()} for name in self.input_names]
        return {"row": {column.name: column.example() for column in self.columns}, "columns": fields, "image": None}

    def learnt_from_data(self, is_whole: bool) -> list[str]:
        return ["the column names"]

    def id_columns(self, raw: RawRows) -> dict[str, list[str]]:
        return {raw.table.names[key]: raw.table.cells[key] for key in self.ids if key in raw.table.cells}

    def leak_warnings(self, train: RawRows, train_rows: Indices, val: RawRows, val_rows: Indices) -> list[str]:
        train_table = train.table.select(train_rows.tolist())
        val_table = val.table.select(val_rows.tolist())
        return leak_warnings(train_table, val_table, train.label_key, self.columns, self.ids)


def read_rows(files: list[SourceFile], data: DataConfig, wanted: list[str], read: ReadFile | None = None) -> Table:
    if image := next((file.path for file in files if is_image_file(file.path.name)), None):
        raise InputError(f"{image} is an image, and with data.kind table a model reads rows. Give it a table.")
    return read_table([file.path for file in files], data, wanted, read)


def _are_codes(labels: Collection[str]) -> bool:
    """As in EU, NA, SA."""
    return len(labels) > 2 and all(re.fullmatch("[A-Z]{2,5}", label) for label in labels)


def _cells(row: Any, keys: list[str], place: str) -> dict[str, str]:
    if not isinstance(row, Mapping):
        raise InputError(
            f"{place}: this model reads rows, so the input should be an object with {join_names(keys, 30)}."
        )
    by_key = {column_key(name): value for name, value in flatten(row).items()}
    if missing := [key for key in keys if key not in by_key]:
        near = suggestion(missing[0], map(str, row), "Is it")
        raise InputError(f"{place} has no column {missing[0]}.{near} For a missing value, write null.")
    return {key: cell_of(by_key[key]) for key in keys}
