"""Splitting examples into training and validation rows: with the same share of every class, or by their hashes.

No split depends on the seed, so all seeds are scored on the same examples.
"""

from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from trainkit.base.errors import InputError
from trainkit.base.seeding import derive_seed
from trainkit.config.data import DataConfig
from trainkit.data.io.sources import Sources
from trainkit.data.order import Indices, scramble

Hashes = NDArray[np.uint64]  # one for each example, of its content alone


def content_hashes(contents: Iterable[str]) -> Hashes:
    """Copies are numbered, so that a table with few distinct rows has each of them on both sides of a split."""
    copies, hashes = Counter[int](), []
    for content in map(derive_seed, contents):
        hashes.append(derive_seed(content, copies[content]))
        copies[content] += 1
    return np.array(hashes, np.uint64)


def uniform(hashes: Hashes, purpose: str) -> NDArray[np.float64]:
    """A number from 0 to 1 for each hash. Those for different purposes are independent."""
    return (scramble(hashes, derive_seed(purpose)) >> np.uint64(11)) / 2**53


def split_by_hash(hashes: Hashes, fraction: float) -> tuple[Indices, Indices]:
    is_held_out = uniform(hashes, "validation") < fraction
    if is_held_out.all() or not is_held_out.any():
        raise InputError(
            f"Split by their hashes, {is_held_out.sum()} of the {len(hashes)} examples are held out, and each side "
            "needs some. Add data, or bring data.val_fraction nearer to 0.5."
        )
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)


def split_rows(
    labels: list[str], data: DataConfig, sources: Sources, hashes: Callable[[], Hashes]
) -> tuple[Indices, Indices]:
    if "val_path" in sources:
        if data.folds:
            raise InputError(
                "Cross-validation splits data.path, and this data has a validation set of its own. "
                "Remove data.val_path, or name only the training folder."
            )
        return np.arange(len(labels)), np.arange(0)
    if data.split == "hash":
        return split_by_hash(hashes(), data.val_fraction)
    if data.folds:
        return _fold(labels, data.folds, data.fold or 0)
    if data.val_size is None:
        return stratified(labels, data.val_fraction)
    data.training_part(len(labels), "examples")
    # Each example gets its place within its class, as a share. The first by that share come evenly from all classes.
    counts, seen, shares = Counter(labels), Counter[str](), np.empty(len(labels))
    for row in _shuffled(len(labels)):
        seen[labels[row]] += 1
        shares[row] = seen[labels[row]] / counts[labels[row]]
    order = np.argsort(shares, kind="stable")
    return np.sort(order[data.val_size :]), np.sort(order[: data.val_size])


def stratified(labels: list[str], fraction: float) -> tuple[Indices, Indices]:
    classes = _classes_to_split(labels)
    held = [row for rows in classes for row in rows[: min(max(1, round(len(rows) * fraction)), len(rows) - 1)]]
    return _holding_out(held, len(labels))


def _fold(labels: list[str], folds: int, fold: int) -> tuple[Indices, Indices]:
    rows = [row for rows in _classes_to_split(labels) for row in rows]
    if len(rows) < folds:
        raise InputError(f"There are {len(rows)} examples to split into {folds} folds. Use fewer folds.")
    return _holding_out(rows[fold::folds], len(labels))


def _classes_to_split(labels: list[str]) -> list[list[int]]:
    """The rows of each class, shuffled. A class with one example is left out, and so always trains."""
    by_class: dict[str, list[int]] = {}
    for row in _shuffled(len(labels)):
        by_class.setdefault(labels[row], []).append(row)
    if not (classes := [rows for rows in by_class.values() if len(rows) > 1]):
        raise InputError(
            "No class has two examples, so none can be held out for validation. Is the label an id? "
            "To predict a number, set objective=regression."
        )
    return classes


def _shuffled(count: int) -> list[int]:
    return list(np.argsort(scramble(np.arange(count, dtype=np.uint64), 0)).tolist())


def _holding_out(rows: list[int], count: int) -> tuple[Indices, Indices]:
    return np.setdiff1d(np.arange(count), rows), np.array(sorted(rows))
