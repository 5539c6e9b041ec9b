"""Finding a category in a graph, in the spellings that `data/table/spellings.py` reads as one.

ONNX cannot change a string's case without a locale that the user's machine may lack. So each category gets a regular
expression that matches its spellings.
"""

import functools
import math
import re
import unicodedata
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from trainkit.data.table.columns import CategoryColumn
from trainkit.data.table.spellings import NO_NAME, normal_form
from trainkit.exporters.onnx.graph import Graph

_SPACE = r"[\s\v\p{Z}\x{85}\x{1c}-\x{1f}]"
_PADDING = rf"(?:{_SPACE}|[\x{{feff}}\x{{200b}}])*"
_DOTTED_I = "İ".casefold()
_LIGATURES = {"ss": "ß", _DOTTED_I: "İ"}  # one letter whose case folds to two


def is_one_of(graph: Graph, cells: str, words: Collection[str]) -> str:
    """In any case, and with any spaces around it."""
    return _matches(graph, cells, map(_literal, sorted(words)))


def category_index(graph: Graph, cells: str, column: CategoryColumn, missing: Collection[str]) -> str:
    """From 1, and 0 for a value that training never saw."""
    op = graph.op
    categories = column.categories
    forms = column.loose_forms()
    # The expressions cannot tell categories apart that differ only in case, so those are listed with spaces too.
    exact = {"": 0}
    for index, category in enumerate(categories):
        is_found_loosely = forms.get(normal_form(category)) == index
        paddings = ["{}"] if is_found_loosely else ["{}", " {}", "{} ", " {} "]
        exact |= {padding.format(category): index + 1 for padding in paddings}
    lookup: dict[str, Any] = {"keys_strings": list(exact), "values_int64s": list(exact.values()), "default_int64": 0}
    found = op("LabelEncoder", cells, domain="ai.onnx.ml", **lookup)
    if forms:
        by_position = np.array([0, *(index + 1 for index in forms.values())])
        loose = op("Gather", by_position, _position_of_match(graph, cells, list(map(_spellings_of, forms))))
        found = op("Where", op("Greater", found, 0), found, loose)
    return op("Where", is_one_of(graph, cells, {*NO_NAME, *missing}), exact[""], found)


def _position_of_match(graph: Graph, cells: str, patterns: list[str]) -> str:
    """From 1, and 0 for none. No two patterns may match one string.

    They are laid out as a square, with an expression for each row and each column, so that few need to be run.
    """
    side = math.isqrt(len(patterns) - 1) + 1
    groups = [(start, patterns[start : start + side]) for start in range(side, len(patterns), side)]
    groups += [(column + 1, patterns[column::side]) for column in range(side)]
    terms = [graph.op("Where", _matches(graph, cells, group), offset, 0) for offset, group in groups]
    return functools.reduce(functools.partial(graph.op, "Add"), terms)


def _matches(graph: Graph, cells: str, patterns: Iterable[str]) -> str:
    return graph.op("RegexFullMatch", cells, pattern=f"(?i){_PADDING}(?:{'|'.join(patterns)}){_PADDING}")


def _spellings_of(form: str) -> str:
    """A pattern for the strings whose `normal_form` this is."""
    if not form:
        return ""
    pattern = "".join(map(_letter, re.findall(f"{'|'.join(_LIGATURES)}|.", form, re.DOTALL)))
    if re.fullmatch(r"-?\d+", form):
        pattern += r"(?:\.0+)?"
    needs_full_stop = normal_form(form) != form
    return pattern + (r"\." if needs_full_stop else r"\.?")


def _letter(letter: str) -> str:
    if letter == " ":
        return f"{_SPACE}+"
    if letter in _LIGATURES:
        return f"(?:{''.join(map(_letter, letter))}|{_literal(_LIGATURES[letter])})"
    variants = dict.fromkeys([letter, unicodedata.normalize("NFD", letter), _other_widths().get(letter, letter)])
    return f"(?:{'|'.join(map(_literal, variants))})"


@functools.cache
def _other_widths() -> dict[str, str]:
    """Each character's full-width or half-width form."""
    return {unicodedata.normalize("NFKC", chr(code)): chr(code) for code in range(0xFF01, 0xFFEF)}


def _literal(text: str) -> str:
    return "".join(letter if letter.isalnum() else rf"\x{{{ord(letter):x}}}" for letter in text)
