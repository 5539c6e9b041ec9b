"""A table's rows as examples: what the preprocessors of tables and of texts share."""

import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

from trainkit.base import units
from trainkit.base.console import join_names, say, silenced
from trainkit.base.errors import InputError, suggestion
from trainkit.config.changes import flatten
from trainkit.config.data import DataConfig
from trainkit.config.load import absolute
from trainkit.data.io.sources import SourceFile, gather, is_image_file
from trainkit.data.order import Indices
from trainkit.data.preprocessor import Preprocessor, RawExamples, SplitFiles
from trainkit.data.relations import Relations
from trainkit.data.splits import Hashes, content_hashes
from trainkit.data.table import dates, numbers
from trainkit.data.table.column_kinds import Guesses, guess_columns
from trainkit.data.table.columns import AnyColumn, DateColumn, NumberColumn, Values
from trainkit.data.table.leaks import leak_warnings
from trainkit.data.table.relations import table_relations
from trainkit.data.table.spellings import NO_NAME, note_spellings, usual_spellings
from trainkit.data.table.summary_rows import without_words_for_totals
from trainkit.data.table.table import Table, cell_of, column_key
from trainkit.data.table.table_files import ReadFile, read_in_parts, read_table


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
        usual = usual_spellings(self.labels)
        return [usual[cell] for cell in self.labels]

    def missing_labels(self, known: Sequence[str] = ()) -> list[int]:
        cells = self.labels
        classes = {*(self.data.not_missing or []), *known, *(["NA"] if _are_codes(set(cells)) else [])} - {""}
        markers = NO_NAME | {marker.casefold() for marker in self.data.missing or []}
        missing = {cell for cell in set(cells) - classes if cell.casefold() in markers}
        return [row for row, cell in enumerate(cells) if cell in missing] if missing else []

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

    def read_inputs(self, location: str, data: DataConfig) -> Iterator[tuple[Self, RawRows]]:
        is_there = os.path.exists(Path(location).expanduser())  # noqa: PTH110 (Path raises on a long name)
        is_glob_or_url = re.search(r"[*[]|\?.*\.\w+$|://", location)
        if not (is_there or is_glob_or_url):
            names = join_names(self.keys, 12)
            raise InputError(f"There is no file at {location!r:.200}. Give a table with the columns: {names}.")
        files = gather(absolute(location, Path.cwd()), "path")
        _refuse_images(files)
        typed = [column.name for column in self.columns if isinstance(column, NumberColumn | DateColumn)]
        for file in files:
            parts = read_in_parts(file.path, data, self.keys)
            ahead = list(itertools.islice(parts, 2))
            own = self if len(ahead) < 2 else self._with_notation_of(file.path, data)
            for table in itertools.chain((ahead.pop(0) for _ in range(len(ahead))), parts):
                yield own, RawRows(without_words_for_totals(table, typed), data)

    def _with_notation_of(self, path: Path, data: DataConfig) -> Self:
        """One part of a file may show the decimal mark, or the order of day and month, that the others leave open."""
        numeric = [column.name for column in self.columns if isinstance(column, NumberColumn)]
        columns = {column.name: column for column in self.columns}
        dated = [column for column in self.columns if isinstance(column, DateColumn)]
        undecided = {column.name for column in dated if column.order != dates.YEAR_FIRST}
        notation = None
        with silenced():
            for table in read_in_parts(path, data, self.keys):
                if not columns.keys() <= table.cells.keys():
                    break
                if notation is None and (mark := numbers.proven_mark(table, numeric)):
                    notation = numbers.Notation(mark, table.delimiter)
                for key in list(undecided):
                    if order := dates.proven_order(table.cells[key]):
                        columns[key] = replace(cast(DateColumn, columns[key]), order=order)
                        undecided.remove(key)
                    elif not any(map(dates.has_order, table.cells[key][:100])):
                        undecided.remove(key)
                if not undecided and (
                    notation or not any(map(numbers.has_mark, (table.cells[key] for key in numeric)))
                ):
                    break
        return replace(self, columns=list(columns.values()), notation=notation or self.notation)

    def from_values(self, values: Sequence[Any], places: list[str]) -> RawRows:
        """Each is an object with a value for every column."""
        keys = self.keys
        rows = [_cells(row, keys, place) for row, place in zip(values, places, strict=True)]
        cells = {key: [row[key] for row in rows] for key in keys}
        return RawRows(Table("the inputs", "", {key: key for key in keys}, cells, places), DataConfig())

    def read_numbers(self, table: Table, columns: Sequence[NumberColumn], decimal: str | None) -> dict[str, Values]:
        """Each column in the unit that it had in training."""
        simple = {column.name: numbers.simple_values(table.cells[column.name]) for column in columns if not column.unit}
        found = {key: values for key, values in simple.items() if values is not None and decimal != "comma"}
        if len(found) == len(columns):
            return found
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
    _refuse_images(files)
    return read_table([file.path for file in files], data, wanted, read)


def _refuse_images(files: list[SourceFile]) -> None:
    if image := next((file.path for file in files if is_image_file(file.path.name)), None):
        raise InputError(f"{image} is an image, and with data.kind table a model reads rows. Give it a table.")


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
