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
    hashes: Callable[[], Hashes]  # computed only if a split asks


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
class GroupSplit(Split):
    """Examples with the same hash stay on one side. There must be two such groups or more."""

    training_groups: int

    def divide(self, examples: Unsplit) -> Sides:
        hashes = examples.hashes()
        groups = np.unique(hashes)
        is_train = np.isin(hashes, groups[np.argsort(scramble(groups, 0))[: self.training_groups]])
        return np.flatnonzero(is_train), np.flatnonzero(~is_train)


def split_of(data: DataConfig, sources: Sources) -> Split:
    """The one that a config asks for."""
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
