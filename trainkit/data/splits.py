"""`Split`: which examples train, and which are held out for validation.

No split depends on the seed, so all seeds are scored on the same examples.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_json
from trainkit.base.seeding import derive_seed
from trainkit.config.data import DataConfig
from trainkit.data.io.sources import Sources, fingerprint
from trainkit.data.order import Indices, scramble

Hashes = NDArray[np.uint64]  # one for each example, of its content alone
Sides = tuple[Indices, Indices]  # the training rows and the validation rows


@dataclass(frozen=True)
class Unsplit:
    """What a split may go by."""

    strata: Sequence[str]  # for each example, its class or the like. Each should give the same share.
    hashes: Callable[[], Hashes] = lambda: np.empty(0, np.uint64)  # computed only if a split asks


@dataclass(frozen=True)
class Share:
    """How much is held out: a fraction, or one of some folds."""

    fraction: float
    folds: int | None = None
    fold: int = 0


class CannotSplit(Exception):
    """Its message can follow "since"."""


class Split(ABC):
    @abstractmethod
    def divide(self, examples: Unsplit) -> Sides: ...


class GivenSplit(Split):
    """The validation set has files of its own."""

    def divide(self, examples: Unsplit) -> Sides:
        return np.arange(len(examples.strata)), np.arange(0)


@dataclass(frozen=True)
class FractionSplit(Split):
    fraction: float

    def divide(self, examples: Unsplit) -> Sides:
        held = []
        for rows in _shuffled_strata(examples.strata):
            count = min(max(1, round(len(rows) * self.fraction)), len(rows) - 1)
            held += rows[:count]
        return _holding_out(held, len(examples.strata))


@dataclass(frozen=True)
class CountSplit(Split):
    count: int

    def divide(self, examples: Unsplit) -> Sides:
        """Each example gets its position within its stratum, as a share. The first by that come evenly from all."""
        strata = examples.strata
        if self.count >= len(strata):
            raise InputError(
                f"data.val_size holds out {self.count:,} examples, and there are only {len(strata):,}. Lower it."
            )
        sizes = Counter(strata)
        seen = Counter[str]()
        shares = np.empty(len(strata))
        for row in _shuffled(len(strata)):
            seen[strata[row]] += 1
            shares[row] = seen[strata[row]] / sizes[strata[row]]
        order = np.argsort(shares, kind="stable")
        return np.sort(order[self.count :]), np.sort(order[: self.count])


@dataclass(frozen=True)
class FoldSplit(Split):
    folds: int
    fold: int

    def divide(self, examples: Unsplit) -> Sides:
        rows = [row for stratum in _shuffled_strata(examples.strata) for row in stratum]
        if len(rows) < self.folds:
            raise InputError(f"There are {len(rows)} examples to split into {self.folds} folds. Use fewer folds.")
        return _holding_out(rows[self.fold :: self.folds], len(examples.strata))


@dataclass(frozen=True)
class HashSplit(Split):
    """Adding or removing an example moves no other."""

    fraction: float

    def divide(self, examples: Unsplit) -> Sides:
        return self.of_hashes(examples.hashes())

    def of_hashes(self, hashes: Hashes) -> Sides:
        is_held_out = uniform(hashes, "validation") < self.fraction
        if is_held_out.all() or not is_held_out.any():
            raise InputError(
                f"Split by their hashes, {is_held_out.sum()} of the {len(hashes)} examples are held out, and each "
                "side needs some. Add data, or bring data.val_fraction nearer to 0.5."
            )
        return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)


@dataclass(frozen=True)
class ConversationSplit(Split):
    """Examples with the same hash stay on one side. There must be two such groups or more."""

    training_groups: int

    def divide(self, examples: Unsplit) -> Sides:
        hashes = examples.hashes()
        groups = np.unique(hashes)
        is_train = np.isin(hashes, groups[np.argsort(scramble(groups, 0))[: self.training_groups]])
        return np.flatnonzero(is_train), np.flatnonzero(~is_train)


@dataclass(frozen=True)
class GroupSplit(Split):
    """Whole groups, with about the same share of each stratum. A stratum's last group in training stays there."""

    share: Share
    groups: Indices
    name: str  # of one group

    def divide(self, examples: Unsplit) -> Sides:
        sizes = Counter(examples.strata)
        members: dict[int, list[int]] = {}
        for row, group in enumerate(self.groups.tolist()):
            members.setdefault(group, []).append(row)
        in_order = list(members.values())
        shuffled = [in_order[number] for number in _shuffled(len(in_order))]
        # By each group's rarest stratum. What one stratum gives too much or too little, the next makes up for.
        shuffled.sort(key=lambda rows: min((sizes[examples.strata[row]], examples.strata[row]) for row in rows))
        held = self._fold(shuffled, self.share.folds) if self.share.folds else self._part(shuffled, examples.strata)
        return _holding_out(held, len(self.groups))

    def _part(self, groups: list[list[int]], strata: Sequence[str]) -> list[int]:
        left = Counter(strata)
        held: list[int] = []
        possible = []
        seen = 0
        for rows in groups:
            seen += len(rows)
            own = Counter(strata[row] for row in rows)
            if len(rows) > 0.6 * len(strata) or any(left[stratum] == count for stratum, count in own.items()):
                continue
            possible.append(rows)
            if len(held) + len(rows) / 2 <= self.share.fraction * seen:
                held += rows
                left -= own
        if not possible:
            raise CannotSplit(f"holding out any one {self.name} would leave a class, or most data, out of training")
        return held or min(possible, key=len)

    def _fold(self, groups: list[list[int]], folds: int) -> list[int]:
        if len(groups) < folds:
            raise CannotSplit(f"there are only {len(groups)} groups by {self.name} for {folds} folds")
        parts: list[list[int]] = [[] for _ in range(folds)]
        for rows in groups:
            min(parts, key=len).extend(rows)
        return parts[self.share.fold]


@dataclass(frozen=True)
class TimeSplit(Split):
    """The latest examples. Folds divide the later half, and each trains on all that is before it."""

    share: Share
    times: NDArray[np.float64]  # a row with none trains
    name: str  # of their column

    def divide(self, examples: Unsplit) -> Sides:
        times = np.nan_to_num(self.times, nan=-np.inf)
        folds = self.share.folds
        edges = np.linspace(0.5, 1, folds + 1) if folds else np.array([1 - self.share.fraction, 1])
        distinct, counts = np.unique(times, return_counts=True)
        shares_before = np.append(0, counts.cumsum()) / len(times)
        cuts = np.abs(shares_before - edges[:, None]).argmin(1)  # rows of one time stay together
        sizes = np.diff(shares_before[cuts]) / np.diff(edges)
        if not cuts[0] or sizes.min() < 1 / 3 or sizes.max() > 3:
            raise CannotSplit(f"too many examples have the same {self.name} to hold out the latest")
        first, last = np.append(distinct, np.inf)[cuts[self.share.fold :][:2]]
        return np.flatnonzero(times < first), np.flatnonzero((times >= first) & (times < last))


def without_shared_groups(train: Indices, val: Indices, groups: Indices) -> Sides:
    """A group that has rows on both sides loses those of one side.

    Those with the fewest training rows for their validation rows validate, until they have half of the validation
    rows, or have cost a quarter of the training rows.
    """
    in_train, in_val = (np.bincount(groups[rows], minlength=groups.max() + 1) for rows in (train, val))
    present = np.flatnonzero(in_val)[_shuffled(int(np.count_nonzero(in_val)))]
    ranked = present[np.argsort(in_train[present] / in_val[present], kind="stable")]
    is_needed = in_val[ranked].cumsum() - in_val[ranked] < len(val) / 2
    is_affordable = in_train[ranked].cumsum() <= len(train) / 4
    validating = ranked[(in_train[ranked] == 0) | (is_needed & is_affordable)]
    if not len(validating):
        raise CannotSplit("each group has too many of the training rows")
    return train[~np.isin(groups[train], validating)], val[np.isin(groups[val], validating)]


def plain_split(data: DataConfig, sources: Sources) -> Split:
    """One that follows from the config alone."""
    if "val_path" in sources:
        if data.folds:
            raise InputError(
                "Cross-validation splits data.path, and this data has a validation set of its own. "
                "Remove data.val_path, or name only the training folder."
            )
        return GivenSplit()
    if data.split == "hash":
        return HashSplit(data.val_fraction)
    if data.folds:
        return FoldSplit(data.folds, data.fold or 0)
    return CountSplit(data.val_size) if data.val_size else FractionSplit(data.val_fraction)


def split_revision(sources: Sources, data: DataConfig) -> str:
    """A hash of the files, and of how they are split."""
    return sha256_json([{key: fingerprint(files) for key, files in sources.items()}, data.held_out])


def content_hashes(contents: Iterable[str]) -> Hashes:
    """Copies are numbered, so that a table with few distinct rows has each of them on both sides of a split."""
    copies = Counter[int]()
    hashes = []
    for content in map(derive_seed, contents):
        hashes.append(derive_seed(content, copies[content]))
        copies[content] += 1
    return np.array(hashes, np.uint64)


def uniform(hashes: Hashes, purpose: str) -> NDArray[np.float64]:
    """A number from 0 to 1 for each hash. Those for different purposes are independent."""
    return (scramble(hashes, derive_seed(purpose)) >> np.uint64(11)) / 2**53


def _shuffled_strata(strata: Sequence[str]) -> list[list[int]]:
    """The rows of each stratum. One with a single example is left out, and so always trains."""
    by_stratum: dict[str, list[int]] = {}
    for row in _shuffled(len(strata)):
        by_stratum.setdefault(strata[row], []).append(row)
    if not (divisible := [rows for rows in by_stratum.values() if len(rows) > 1]):
        raise InputError(
            "No class has two examples, so none can be held out for validation. Is the label an id? "
            "To predict a number, set objective=regression."
        )
    return divisible


def _shuffled(count: int) -> list[int]:
    return list(np.argsort(scramble(np.arange(count, dtype=np.uint64), 0)).tolist())


def _holding_out(rows: list[int], count: int) -> Sides:
    return np.setdiff1d(np.arange(count), rows), np.array(sorted(rows))
