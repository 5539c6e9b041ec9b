"""A sweep's grid: from `KEY=A,B` arguments to one list of overrides for each trial."""

import itertools
import math
import re
from collections.abc import Sequence

from trainkit.base.errors import InputError

MAX_TRIALS = 10_000

Axes = dict[str, list[str]]  # for each key its values, as they were typed


def axes(arguments: Sequence[str]) -> Axes:
    found: Axes = {}
    for argument in arguments:
        key, equals, text = (part.strip() for part in argument.partition("="))
        if not equals or not key:
            raise InputError(f"{argument!r} is not an axis. Write KEY=A,B with no spaces, as in optim.lr=1e-3,3e-3.")
        if key in found:
            raise InputError(f"{key} is given twice. Put its values together: {key}=A,B")
        found[key] = _seeds(text) if key == "seed" else _values(text)
        if len(found[key]) > 1 and "" in found[key]:
            raise InputError(f"{argument!r} has an empty value. Write null for a key's default.")
    return found


def trials(grid: Axes) -> list[dict[str, str]]:
    """Seeds change slowest, so a sweep that is stopped early has tried every setting."""
    if math.prod(map(len, grid.values())) > MAX_TRIALS:
        raise InputError(
            f"The grid has more than {MAX_TRIALS:,} trials. Sweep fewer keys, or search it with --trials N."
        )
    keys = sorted(grid, key=lambda key: key != "seed")
    combinations = [dict(zip(keys, values, strict=True)) for values in itertools.product(*(grid[key] for key in keys))]
    return [{key: combination[key] for key in grid} for combination in combinations]


def _seeds(text: str) -> list[str]:
    """A seed is never searched for, so a range of them means each one."""
    if not (ends := re.fullmatch(r"(\d{1,9})\.\.(\d{1,9})", text)):
        return _values(text)
    if not 0 < len(seeds := range(int(ends[1]), int(ends[2]) + 1)) <= MAX_TRIALS:
        raise InputError(f"seed={text} should hold 1 to {MAX_TRIALS:,} seeds, the lowest first, as in seed=0..2.")
    return list(map(str, seeds))


def _values(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    values, depth, quote = [""], 0, ""
    for character in text:
        if quote:
            quote = "" if character == quote else quote
        elif character in "'\"" and (depth or not values[-1]):
            quote = character
        elif character == "," and not depth:
            values.append("")
            continue
        else:
            depth += (character in "[{") - (character in "]}")
        values[-1] += character
    return [value.strip() for value in values]
