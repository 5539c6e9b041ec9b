"""Pairs as numbers of distinct texts: which are copies, which match, and how they are kept on one side of a split."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trainkit.config.data import DataConfig
from trainkit.data.encoder.dataset import spelling_of
from trainkit.data.encoder.pair_files import Pair
from trainkit.data.order import Indices
from trainkit.data.relations import Relations, connected, first_of, repeating

FEWEST_GROUPS = 20  # in the validation set, if the groups' sizes allow it


class PairTable:
    """Texts that differ only in case or spacing have one number, and each pair keeps its own spelling."""

    def __init__(self, pairs: Sequence[Pair]) -> None:
        self.pairs = pairs
        self._numbers: dict[str, int] = {}
        self.queries = np.array([self.number(pair.query) for pair in pairs])
        self.documents = np.array([self.number(pair.document) for pair in pairs])
        self.negatives = [{self.number(text): text for text in pair.negatives} for pair in pairs]

    def number(self, text: str) -> int:
        return self._numbers.setdefault(spelling_of(text), len(self._numbers))

    def linked(self, rows: Indices) -> Indices:
        """For each of these pairs, a number that it shares with all that a chain of shared texts ties it to."""
        roots = connected(len(self._numbers), np.column_stack([self.queries[rows], self.documents[rows]]))
        return first_of(roots[self.queries[rows]].tolist())

    def relations(self, rows: Indices, group_name: str | None) -> Relations:
        groups = first_of(self.pairs[row].group for row in rows.tolist()) if group_name else None
        return Relations(
            group_name, groups, repeating(self.linked(rows).tolist()), copies_are="pairs that share a text"
        )

    def strata(self, rows: Indices, data: DataConfig) -> list[str]:
        """A large set of linked pairs is a stratum of its own, and so trains: a few would fill the validation set."""
        linked = self.linked(rows)
        held_out = data.val_size or data.val_fraction * len(rows)
        is_large = np.bincount(linked)[linked] > max(1, held_out / FEWEST_GROUPS)
        if data.split not in ("auto", "group") or data.group or data.folds or np.sum(~is_large) < held_out:
            return [""] * len(rows)
        return list(np.where(is_large, linked.astype(str), "").tolist())

    def texts_of(self, rows: Indices) -> set[int]:
        return {*self.queries[rows].tolist(), *self.documents[rows].tolist()}

    def separate_negatives(self, train: Indices, val: Indices) -> None:
        """Mined negatives tie all pairs together, so one that belongs to the other side is not used."""
        self._drop_negatives(train, self.texts_of(val))
        trained = itertools.chain.from_iterable(self.negatives[row] for row in train.tolist())
        self._drop_negatives(val, {*self.texts_of(train), *trained})

    def _drop_negatives(self, rows: Indices, numbers: set[int]) -> None:
        for row in rows.tolist():
            self.negatives[row] = {
                number: text for number, text in self.negatives[row].items() if number not in numbers
            }


class Matches:
    """Which texts are no negatives of each other: a text and itself, and the two of any of these pairs."""

    def __init__(self, table: PairTable, rows: Indices) -> None:
        queries, documents = table.queries[rows], table.documents[rows]
        self._keys = np.unique(np.concatenate([queries << 32 | documents, documents << 32 | queries]))

    def between(self, queries: Indices, documents: Indices) -> NDArray[np.bool_]:
        """(queries, documents), from the numbers of texts."""
        keys = queries[:, None] << 32 | documents
        found = self._keys[np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)]
        return np.asarray((found == keys) | (queries[:, None] == documents))
