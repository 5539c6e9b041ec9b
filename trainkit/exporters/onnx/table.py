"""A table's columns as a graph's inputs. It computes what `data/table/columns.py` does."""

import inspect
from collections.abc import Mapping
from datetime import date, timedelta
from typing import Any

import numpy as np

from trainkit.data import single_inputs
from trainkit.data.labelled import Processor
from trainkit.data.table import dates, ngrams
from trainkit.data.table.columns import Column, category_of, example_number, example_value, kind_of, notation_of
from trainkit.data.table.spellings import NO_NAME, matcher
from trainkit.data.table.table import column_key, tidy
from trainkit.exporters.model_card import as_code
from trainkit.exporters.onnx.graph import OUTPUTS, Arrays, Front, Graph, text

SAMPLES = 32
CARD_SHARE = 0.1  # of the rows, that a category needs to be the example in a card, which may be published
YEARS = range(1600, 2400)
Blocks = list[tuple[int, str]]  # each (batch, width), with its place in the indexed layout

_HOW = {
    "number": "float32; NaN if missing",
    "category": 'string; "" if missing',
    "date": 'string, as 2024-05-31 or 2024-05-31 14:30:00; "" if missing',
    "text": "int64, from `encode(texts, buckets={buckets}, most={ngrams})` in ngrams.py",
}
_ENCODE = '''

def encode(texts, buckets, most):
    """A text column as the model's input."""
    ids = np.zeros((len(texts), most), np.int64)
    for row, text in zip(ids, texts):
        found = ngram_ids(text, buckets, most)
        row[: len(found)] = found
    return ids
'''


def table_front(graph: Graph, processor: Processor) -> Front:
    how, draws = processor.preprocessing, np.random.default_rng(0)
    spelt = {column_key(name): name for name in how.get("header", [])}
    blocks, cells, samples, lines, rows = Blocks(), dict[str, list[Any]](), Arrays(), [], []
    for column in processor.columns:
        name, kind = str(spelt.get(column["name"], column["name"])), kind_of(column)
        name += "_input" if name in OUTPUTS else ""  # ONNX has one namespace for inputs and outputs
        cells[column["name"]] = made_up = _made_up(column, draws)
        if kind == "number":
            blocks += _number(graph, graph.cast(graph.input(name, np.float32), np.float64), column)
            samples[name] = np.array(made_up, np.float32)
            example = f"np.array([{example_number(column):.4g}], np.float32)"
        elif kind == "text":
            blocks.append((3, _text(graph, name, column, how)))
            found = [ngrams.ngram_ids(one, column["buckets"], column["ngrams"]) for one in made_up]
            samples[name] = np.array([np.pad(ids, (0, column["ngrams"] - len(ids))) for ids in found], np.int64)
            example = f'encode(["some text"], {column["buckets"]}, {column["ngrams"]})'
        else:
            given = graph.input(name, object)
            blocks += _date(graph, given, column) if kind == "date" else [(2, _category(graph, given, column, how))]
            samples[name] = text(made_up)
            example = f"np.array([{example_value(column, CARD_SHARE)!r}], object)"
        lines.append(f"    {name!r}: {example},\n")
        rows.append(f"| {as_code(name)} | {_HOW[kind].format(**column)}{_unit(column)} |\n")
    if how.get("encoding") == "indexed":
        blocks.sort(key=lambda block: block[0])
    features = graph.op("Concat", *(graph.cast(block, np.float32) for _, block in blocks), axis=1)
    records = [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]
    records = [{key: None if cell != cell else cell for key, cell in record.items()} for record in records]
    expected = single_inputs.encoded(records, ["a sample"] * SAMPLES, processor, warn=lambda _: None)
    has_text = any(kind_of(column) == "text" for column in processor.columns)
    usage = 'import runpy\n\nencode = runpy.run_path(f"{folder}/ngrams.py")["encode"]\n' if has_text else ""
    notes = (
        "There is an input for each column, with a value for each row.\n\n"
        f"| Input | Type |\n|---|---|\n{''.join(rows)}\n"
        "Give the raw values."
    )
    if any(kind_of(column) == "category" for column in processor.columns):
        notes += " A category may be in lower, upper or title case, with a space around it. Any other is unknown."
    files = {"ngrams.py": (inspect.getsource(ngrams) + _ENCODE).encode()} if has_text else {}
    return Front([features], samples, expected, f"{usage}inputs = {{\n{''.join(lines)}}}", notes, files)


def _unit(column: Column) -> str:
    return f"; the number without its {as_code(column['unit'])}" if column.get("unit") else ""


def _made_up(column: Column, draws: np.random.Generator) -> list[Any]:
    """The first is missing."""
    if (kind := kind_of(column)) == "number":
        values = draws.normal(column["mean"], column["std"], SAMPLES - 1).clip(-1e38, 1e38).astype(np.float32)
        return [np.nan, *values.tolist()]
    if kind == "date":
        days = draws.normal(column["parts"]["days"]["mean"], min(column["parts"]["days"]["std"], 3000), SAMPLES - 1)
        return ["", *((dates.EPOCH + timedelta(days=one)).isoformat(" ", "seconds") for one in days)]
    known = (
        ["Call 0800 123 now!", "see you at lunch"] if kind == "text" else [*filter(None, column["categories"])] or [""]
    )
    return ["", *(known[number] for number in draws.integers(len(known), size=SAMPLES - 2)), "something else"]


def _number(graph: Graph, values: str, learnt: Mapping[str, Any]) -> Blocks:
    op = graph.op
    is_missing = op("IsNaN", x := op("Unsqueeze", values, [1]))
    x = op("Where", is_missing, float(learnt["mean"]), x)
    blocks = [(0, op("Clip", op("Div", op("Sub", x, float(learnt["mean"])), float(learnt["std"])), -1e6, 1e6))]
    blocks += [(0, is_missing)] if learnt["flags_missing"] else []
    if edges := learnt.get("edges"):  # its position is the sum of how far it is through each bin
        shares = op(
            "Clip", op("Div", op("Sub", x, np.array(edges[:-1], float)), np.diff(edges).astype(float)), 0.0, 1.0
        )
        blocks.append((1, op("ReduceSum", shares, [1])))
    return blocks


def _category(graph: Graph, cells: str, column: Column, how: Mapping[str, Any]) -> str:
    """ONNX cannot normalise a string, so the usual spellings are listed."""
    known, markers = column["categories"], {marker.casefold() for marker in how.get("missing", [])}
    find = matcher(known) if notation_of(how) else {value: number for number, value in enumerate(known)}.get
    words = {*known, *(f"{one}.0" for one in known if one.isdecimal()), *NO_NAME, *markers, "NaN"}
    words |= {"true", "false", "yes", "no", "1", "0"}
    cased = {spelling for word in words for spelling in (word, word.lower(), word.upper(), word.title())}
    found = {word: find(category_of("" if word.casefold() in markers else tidy(word))) for word in sorted(cased)}
    indices = {
        padded: index + 1
        for word, index in found.items()
        for padded in (word, f" {word}", f"{word} ", f" {word} ")
        if index is not None
    }
    lookup = {"keys_strings": list(indices), "values_int64s": list(indices.values()), "default_int64": 0}
    index = graph.op("Unsqueeze", graph.op("LabelEncoder", cells, domain="ai.onnx.ml", **lookup), [1])  # type: ignore[arg-type]
    return index if how.get("encoding") == "indexed" else graph.op("Equal", index, np.arange(1, len(known) + 1))


def _date(graph: Graph, cells: str, column: Column) -> Blocks:
    op = graph.op

    def fields(strings: str, padding: str, delimiter: str, count: int) -> list[str]:
        parts = op("StringSplit", op("StringConcat", strings, text(padding)), delimiter=delimiter)
        return [op("Gather", parts, number, axis=1) for number in range(count)]

    is_missing = op("Equal", cells, text(""))
    left, right = fields(op("Where", is_missing, text("2000-01-01"), cells), "T", "T", 2)
    day_text, time_text = fields(op("StringConcat", op("StringConcat", left, text(" ")), right), " 0:0", "", 2)
    numbers = [*fields(day_text, "", "-", 3), *fields(time_text, ":0", ":", 3)]
    year, month, day, hour, minute, second = (graph.cast(one, np.float64) for one in numbers)
    firsts = [(date(one, number, 1) - dates.EPOCH.date()).days for one in YEARS for number in range(1, 13)]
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
    known = {name: op("Where", is_missing, np.nan, parts[name]) for name in column["parts"]}
    return [block for name, learnt in column["parts"].items() for block in _number(graph, known[name], learnt)]


def _text(graph: Graph, name: str, column: Column, how: Mapping[str, Any]) -> str:
    op, ids = graph.op, graph.input(name, np.int64, column["ngrams"])
    if how.get("encoding") == "indexed":
        return ids
    zeros = op("Expand", np.float32(0), op("Concat", op("Shape", ids, end=1), [column["buckets"] + 1], axis=0))
    marked = op("ScatterElements", zeros, ids, op("Expand", np.float32(1), op("Shape", ids)), axis=1)
    return op("Slice", marked, [1], [column["buckets"] + 1], [1])
