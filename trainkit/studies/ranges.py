"""`KEY=A..B` arguments: the ranges of numbers that a search draws from."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainkit.base.errors import InputError
from trainkit.config.changes import value_at
from trainkit.config.load import load_config
from trainkit.studies.grid import Axes

LOG_SPAN = 100  # a positive range that spans this factor is searched on a logarithmic scale

_NUMBER = r"[+-]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][+-]?\d+)?"
_RANGE = re.compile(rf"({_NUMBER})\.\.({_NUMBER})")


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    is_whole: bool

    @property
    def is_log(self) -> bool:
        return self.low > 0 and self.high / self.low > LOG_SPAN - 1e-9

    def text(self, value: float) -> str:
        """As an override. It is rounded to three digits, or in a narrow range to as many as tell its values apart."""
        if self.is_whole:
            return str(int(value))
        rounded = (float(f"{value:.{digits}g}") for digits in range(3, 18))
        close = next(one for one in rounded if abs(one - value) <= (self.high - self.low) / 100)
        return repr(min(max(close, self.low), self.high))

    def near(self, value: float, shift: float) -> float:
        """The value moved by that fraction of the range, and kept within it."""
        moved = value * (self.high / self.low) ** shift if self.is_log else value + (self.high - self.low) * shift
        moved = min(max(moved, self.low), self.high)
        return round(moved) if self.is_whole else moved

    def __str__(self) -> str:
        kind = ", whole numbers" if self.is_whole else ""
        return f"{self.low:g} to {self.high:g}{kind}{', on a log scale' if self.is_log else ''}"


def ranges_in(axes: Axes, config: Path) -> dict[str, Range]:
    """Both ends have to be valid values. Under a key that takes text, `A..B` is that text."""
    ends = {key: match.groups() for key, values in axes.items() for one in values if (match := _RANGE.fullmatch(one))}
    others = [f"{key}={values[0]}" for key, values in axes.items() if key not in ends]
    lows, highs = (
        load_config(config, [*others, *(f"{key}={pair[end]}" for key, pair in ends.items())]).to_dict()
        for end in (0, 1)
    )
    found = {}
    for key in ends:
        low, high = number_at(lows, key), number_at(highs, key)
        if low is None or high is None:
            continue
        if len(axes[key]) > 1:
            raise InputError(f"{key} has a range among other values. Give it one range, or a list of single values.")
        if low >= high:
            raise InputError(f"{key}={axes[key][0]} should go from a lower number to a higher one.")
        found[key] = Range(low, high, isinstance(low, int) and isinstance(high, int))
    return found


def number_at(config: dict[str, Any], key: str) -> float | None:
    """None if the key holds anything else. A list of one, such as `model.hidden: [64]`, counts as its number."""
    value = value_at(config, key)
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return value if type(value) in (int, float) else None
