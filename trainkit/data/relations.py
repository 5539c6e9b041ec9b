"""What ties examples together: a shared person or id, being copies, or their times. A split respects these."""

import re
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trainkit.data.order import Indices

PERIODS = 10  # that events in time are divided into for an interval, since neighbours have like errors
MANY_PEOPLE = 10  # with fewer values, a column such as `customer` may hold `new` and `returning`

_PEOPLE = (
    "patient|subject|participant|person|individual|respondent|customer|cust|client|user|member|speaker|student|pupil|"
    "employee|household|family|account|author|reviewer|donor|visitor|borrower|applicant|child|player|driver|animal"
)
_PERSON_ID = re.compile(rf"(.* )?({_PEOPLE}) ?(id|uuid|guid|no|nr|nbr|num|number|code|key|ref|hash|name|#)")
_PERSON = re.compile(rf"{_PEOPLE}|pid|uid|mrn|ssn|u?subjid|login|e ?mail( address)?|(tele)?phone( number)?")


@dataclass(frozen=True)
class Relations:
    group_name: str | None = None  # the column or field that says who or what an example is of
    groups: Indices | None = None  # for each example, a number that those of one group share
    copies: Indices | None = None  # the same, for copies
    time_name: str | None = None
    times: NDArray[np.float64] | None = None  # NaN where missing
    time_cells: Sequence[str] = ()  # the same, as they are written
    copies_are: str = ""  # what copies are called, if they only have a part in common

    def together(self, count: int) -> Indices:
        """For each example, a number that it shares with all that must be on its side of a split."""
        found = [numbers for numbers in (self.groups, self.copies) if numbers is not None]
        if len(found) < 2:
            return found[0] if found else np.arange(count)
        pairs = [np.column_stack([np.arange(count), first_of(numbers.tolist())]) for numbers in found]
        joined = connected(count, np.concatenate(pairs))
        # A text such as "thanks" is in every group, and would join them all.
        return joined if np.bincount(joined).max() <= max(count / 10, 2 * np.bincount(found[0]).max()) else found[0]

    def clusters(self, rows: Indices, count: int) -> tuple[Indices, str]:
        """The sets of these rows whose errors are independent of each other's, and what they are called."""
        if self.groups is None and self.times is not None:
            times = np.nan_to_num(self.times[rows], nan=-np.inf)
            periods = np.searchsorted(np.sort(times), times) * PERIODS // len(rows)
            if len(np.unique(periods)) > 2:
                return periods, f"periods of {self.time_name}"
        numbers = self.together(count)[rows]
        if self.groups is not None and len(np.unique(numbers)) < len(rows):
            return numbers, f"values of {self.group_name}"
        return numbers, "distinct examples"


def names_person(name: str, values: Collection[str]) -> bool:
    """Whether a column with this name and these distinct values says who an example is of."""
    words = " ".join(re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    if _PERSON_ID.fullmatch(words):
        return True
    if not _PERSON.fullmatch(words) or any(len(value.split()) > 3 for value in values):
        return False
    are_codes = all(re.search(r"\d", value) for value in values)
    return len(values) >= MANY_PEOPLE and (are_codes or words not in ("subject", "family", "animal", "account"))


def first_of(values: Iterable[Hashable]) -> Indices:
    """For each value, the index of its first occurrence. An empty one equals no other."""
    firsts: dict[Hashable, int] = {}
    return np.array([row if value == "" else firsts.setdefault(value, row) for row, value in enumerate(values)])


def repeating(values: Iterable[Hashable]) -> Indices | None:
    """As `first_of`, or None if no value repeats."""
    firsts = first_of(values)
    return firsts if (firsts != np.arange(len(firsts))).any() else None


def connected(count: int, pairs: Indices) -> Indices:
    """For each of `count` examples, the lowest that a chain of `pairs` (pairs, 2) links it to."""
    parents = list(range(count))

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    for first, second in pairs[pairs[:, 0] != pairs[:, 1]].tolist():
        low, high = sorted((root(first), root(second)))
        parents[high] = low
    return np.array([root(row) for row in range(count)])
