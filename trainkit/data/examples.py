"""`Examples`: inputs and targets as a model takes them, made batch by batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainkit.data.order import Indices

InputArray = NDArray[np.float32]
Targets = NDArray[Any]


@dataclass(frozen=True)
class Examples:
    rows: Indices  # into the files that they came from
    read: Callable[..., InputArray]  # rows to inputs. For images it also takes a seed for each row, to augment it.
    show: Callable[[int], dict[str, Any]]  # a row as a person would see it
    targets_by_row: Targets = field(default_factory=lambda: np.empty(0))

    def __len__(self) -> int:
        return len(self.rows)

    def inputs(self, indices: Indices, seeds: Sequence[int] = ()) -> InputArray:
        return self.read(self.rows[indices], seeds) if seeds else self.read(self.rows[indices])

    def targets(self, indices: Indices) -> Targets:
        return np.asarray(self.targets_by_row[self.rows[indices]])

    def with_folds(self, folds: Sequence[int]) -> "Examples":
        """With each row's fold as its last input, which is 0 otherwise."""
        by_row = np.array(folds, np.float32)

        def read(rows: Indices) -> InputArray:
            inputs = self.read(rows)
            inputs[:, -1] = by_row[rows]
            return inputs

        return replace(self, read=read)


def padded(arrays: Sequence[NDArray[Any]], padding: float = np.nan) -> NDArray[Any]:
    """A batch of arrays whose first dimensions may differ."""
    batch = np.full((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), padding, arrays[0].dtype)
    for row, array in zip(batch, arrays, strict=True):
        row[: len(array)] = array
    return batch
