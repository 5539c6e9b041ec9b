"""A table's columns as a graph's inputs. It computes what `data/table/columns.py` does."""

import inspect
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainkit.data.table import dates, ngrams
from trainkit.data.table.columns import CategoryColumn, DateColumn, NumberColumn, Scale, Slot, TextColumn
from trainkit.data.table.numbers import MISSING, REQUIRED_UNITS, as_cell, parse
from trainkit.data.table.preprocessor import TablePreprocessor
from trainkit.data.table.table import column_key
from trainkit.exporters.model_card import as_code
from trainkit.exporters.onnx.graph import OUTPUTS, Front, Graph, text
from trainkit.exporters.onnx.spellings import category_index, is_one_of

SAMPLES = 64
CARD_SHARE = 0.1  # of the rows, that a category needs to be the example in a card, which may be published
YEARS = range(1600, 2400)
# The most that rounding to float32 may move a number, as a share of its column's deviation and of a bin's width.
MAX_ROUNDING = 1e-5
MAX_ROUNDING_IN_A_BIN = 1e-3
Blocks = list[tuple[Slot, str]]  # each (batch, width)

_ENCODE = '''

def encode(texts, buckets, most):
    """A text column as the model's input."""
    ids = np.zeros((len(texts), most), np.int64)
    for row, text in zip(ids, texts):
        found = ngram_ids(text, buckets, most)
        row[: len(found)] = found
    return ids
'''


@dataclass(frozen=True)
class _Input:
    """One column in the graph."""

    blocks: Blocks
    values: list[Any]  # made up, as `predict` takes them. The first is missing.
    samples: NDArray[Any]  # the same, as the graph takes them
    type: str  # in words
    example: str  # Python


def table_front(graph: Graph, preprocessor: TablePreprocessor) -> Front:
    draws = np.random.default_rng(0)
    spelt = {column_key(name): name for name in preprocessor.input_names}
    inputs = {}
    for column in preprocessor.columns:
        name = spelt[column.name]
        name += "_input" if name in OUTPUTS else ""  # ONNX has one namespace for inputs and outputs
        if isinstance(column, NumberColumn):
            inputs[name] = _number(graph, name, column, preprocessor, draws)
        elif isinstance(column, DateColumn):
            inputs[name] = _date(graph, name, column, preprocessor, draws)
        elif isinstance(column, CategoryColumn):
            inputs[name] = _category(graph, name, column, preprocessor, draws)
        else:
            inputs[name] = _text(graph, name, column, preprocessor, draws)
    blocks = [block for given in inputs.values() for block in given.blocks]
    if preprocessor.is_indexed:
        blocks.sort(key=lambda block: block[0])
    if preprocessor.encoding == "members":  # the row is in no member's fold
        first = graph.op("Slice", graph.cast(blocks[0][1], np.float32), [0], [1], [1])
        blocks.append((Slot.TEXTS, graph.op("Expand", np.float32(0), graph.op("Shape", first))))
    features = graph.op("Concat", *(graph.cast(block, np.float32) for _, block in blocks), axis=1)

    columns = [given.values for given in inputs.values()]
    rows = [dict(zip(preprocessor.keys, row, strict=True)) for row in zip(*columns, strict=True)]
    samples = {name: given.samples for name, given in inputs.items()}
    usage = "inputs = {\n" + "".join(f"    {name!r}: {given.example},\n" for name, given in inputs.items()) + "}"
    files = {}
    if any(isinstance(column, TextColumn) for column in preprocessor.columns):
        usage = 'import runpy\n\nencode = runpy.run_path(f"{folder}/ngrams.py")["encode"]\n' + usage
        files["ngrams.py"] = (inspect.getsource(ngrams) + _ENCODE).encode()
    types = "".join(f"| {as_code(name)} | {given.type} |\n" for name, given in inputs.items())
    notes = (
        "There is an input for each column, with a value for each row.\n\n"
        f"| Input | Type |\n|---|---|\n{types}\nGive the raw values."
    )
    return Front([features], rows, samples, usage, notes, files)


def _number(
    graph: Graph, name: str, column: NumberColumn, preprocessor: TablePreprocessor, draws: np.random.Generator
) -> _Input:
    dtype = "float32" if _fits_float32(column) else "float64"
    given = graph.input(name, dtype)
    markers = [value for marker in preprocessor.missing if (value := parse(marker, "point")) is not None]
    for marker in markers:
        given = graph.op("Where", graph.op("Equal", given, np.array(marker, dtype)), np.array(np.nan, dtype), given)
    made_up = draws.normal(column.mean, column.std, SAMPLES - 1)
    if column.edges:  # training's own values, where a rounding error would matter most
        made_up[::2] = draws.choice(column.edges, len(made_up[::2]))
    values: list[Any] = made_up.tolist()
    if column.unit in REQUIRED_UNITS:  # a cell cannot leave these out, and holds a time only to the second
        made_up = np.abs(made_up).round()
        values = [as_cell(value, column.unit) for value in made_up.tolist()]
    unit = f"; the number without its {as_code(column.unit)}" if column.unit else ""
    unit = "; in minutes" if column.unit.startswith("h:mm") else unit
    return _Input(
        _scaled(graph, graph.cast(given, np.float64), column),
        [None, *values],
        np.array([np.nan, *made_up], dtype),
        f"{dtype}; NaN if missing{unit}",
        f"np.array([{column.typical:.4g}], np.{dtype})",
    )


def _fits_float32(scale: Scale) -> bool:
    """A Unix time does not: float32 rounds it to two minutes."""
    largest = max(map(abs, scale.range or [abs(scale.mean) + 3 * scale.std]))
    rounding = np.finfo(np.float32).eps / 2
    edges = np.abs(scale.edges)
    fits_bins = (rounding * np.maximum(edges[1:], edges[:-1]) <= MAX_ROUNDING_IN_A_BIN * np.diff(scale.edges)).all()
    is_in_range = scale.std > 1e-30 and largest < 1e30
    return bool(is_in_range and largest * rounding <= MAX_ROUNDING * scale.std and fits_bins)


def _scaled(graph: Graph, values: str, scale: Scale) -> Blocks:
    op = graph.op
    x = op("Unsqueeze", values, [1])
    is_missing = op("IsNaN", x)
    x = op("Where", is_missing, float(scale.mean), x)
    if scale.bounds:
        x = op("Clip", x, *map(float, scale.bounds))
    blocks = [(Slot.NUMBERS, op("Clip", op("Div", op("Sub", x, float(scale.mean)), float(scale.std)), -1e6, 1e6))]
    if scale.flags_missing:
        blocks.append((Slot.NUMBERS, is_missing))
    if scale.edges:  # its position is the sum of how far it is through each bin
        shares = op("Div", op("Sub", x, np.array(scale.edges[:-1])), np.diff(scale.edges))
        blocks.append((Slot.BIN_POSITIONS, op("ReduceSum", op("Clip", shares, 0.0, 1.0), [1])))
    return blocks


def _category(
    graph: Graph, name: str, column: CategoryColumn, preprocessor: TablePreprocessor, draws: np.random.Generator
) -> _Input:
    index = graph.op("Unsqueeze", category_index(graph, graph.input(name, object), column, preprocessor.missing), [1])
    if not preprocessor.is_indexed:
        index = graph.op("Equal", index, np.arange(1, len(column.categories) + 1))
    known = [*filter(None, column.categories)] or [""]
    chosen = [known[number] for number in draws.integers(len(known), size=SAMPLES - 3)]
    spellings: list[Any] = [str, str.swapcase, " {} ".format, "{}.".format]
    values = ["", "N/A", "something else", *(spellings[row % 4](value) for row, value in enumerate(chosen))]
    example = f"np.array([{column.example(CARD_SHARE)!r}], object)"
    return _Input([(Slot.CATEGORIES, index)], values, text(values), 'string; "" if missing', example)


def _date(
    graph: Graph, name: str, column: DateColumn, preprocessor: TablePreprocessor, draws: np.random.Generator
) -> _Input:
    days = column.parts["days"]
    made_up = draws.normal(days.mean, min(days.std, 3000), SAMPLES - 1)
    values = ["", *((dates.EPOCH + timedelta(days=day)).isoformat(" ", "seconds") for day in made_up)]
    return _Input(
        _date_blocks(graph, graph.input(name, object), column, preprocessor.missing),
        values,
        text(values),
        'string, as 2024-05-31 or 2024-05-31 14:30:00; "" if missing',
        f"np.array([{column.example()!r}], object)",
    )


def _date_blocks(graph: Graph, cells: str, column: DateColumn, missing: list[str]) -> Blocks:
    op = graph.op

    def fields(strings: str, padding: str, delimiter: str, count: int) -> list[str]:
        parts = op("StringSplit", op("StringConcat", strings, text(padding)), delimiter=delimiter)
        return [op("Gather", parts, number, axis=1) for number in range(count)]

    is_missing = is_one_of(graph, cells, {*MISSING, *missing})
    left, right = fields(op("Where", is_missing, text("2000-01-01"), cells), "T", "T", 2)
    day_text, time_text = fields(op("StringConcat", op("StringConcat", left, text(" ")), right), " 0:0", "", 2)
    numbers = [*fields(day_text, "", "-", 3), *fields(time_text, ":0", ":", 3)]
    year, month, day, hour, minute, second = (graph.cast(digits, np.float64) for digits in numbers)
    firsts = [(date(year_, month_, 1) - dates.EPOCH.date()).days for year_ in YEARS for month_ in range(1, 13)]
    months = op("Add", op("Mul", op("Sub", year, float(YEARS[0])), 12.0), op("Sub", month, 1.0))
    days = op("Add", op("Gather", np.array(firsts, float), graph.cast(months, np.int64)), op("Sub", day, 1.0))
    hours = op("Add", hour, op("Div", minute, 60.0))
    parts = {
        "days": op("Add", days, op("Add", op("Div", hours, 24.0), op("Div", second, 86400.0))),
        "month": month,
        "day": day,
        "weekday": graph.cast(op("Mod", op("Add", graph.cast(days, np.int64), dates.EPOCH.weekday()), 7), np.float64),
        "hour": hours,
    }
    known = {name: op("Where", is_missing, np.nan, parts[name]) for name in column.parts}
    return [block for name, scale in column.parts.items() for block in _scaled(graph, known[name], scale)]


def _text(
    graph: Graph, name: str, column: TextColumn, preprocessor: TablePreprocessor, draws: np.random.Generator
) -> _Input:
    op = graph.op
    block = ids = graph.input(name, np.int64, column.ngrams)
    if not preprocessor.is_indexed:
        zeros = op("Expand", np.float32(0), op("Concat", op("Shape", ids, end=1), [column.buckets + 1], axis=0))
        marked = op("ScatterElements", zeros, ids, op("Expand", np.float32(1), op("Shape", ids)), axis=1)
        block = op("Slice", marked, [1], [column.buckets + 1], [1])
    values = ["", *draws.choice(["Call 0800 123 now!", "see you at lunch", "something else"], SAMPLES - 1).tolist()]
    found = [ngrams.ngram_ids(value, column.buckets, column.ngrams) for value in values]
    return _Input(
        [(Slot.TEXTS, block)],
        values,
        np.array([np.pad(row, (0, column.ngrams - len(row))) for row in found], np.int64),
        f"int64, from `encode(texts, buckets={column.buckets}, most={column.ngrams})` in ngrams.py",
        f'encode(["some text"], {column.buckets}, {column.ngrams})',
    )
