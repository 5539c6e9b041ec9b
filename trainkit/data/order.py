"""Which examples a step trains on: every one once in each epoch, in an order that is computed and never stored."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trainkit.base.seeding import derive_seed
from trainkit.config.data import MAX_SOURCES

BLOCK = 4096  # positions in the endless sequence of examples that are computed at once

Indices = NDArray[np.int64]


def batch_indices(seed: int, step: int, batch: int, examples: int) -> tuple[Indices, Indices]:
    """The indices of a step's examples, and the epoch that each belongs to. Steps count from 0."""
    return examples_at(seed, step * batch, (step + 1) * batch, examples)


def examples_at(seed: int, first: int, last: int, examples: int) -> tuple[Indices, Indices]:
    """From one position in the endless sequence of epochs up to another."""
    blocks = [_block(seed, examples, number) for number in range(first // BLOCK, (last - 1) // BLOCK + 1)]
    indices = np.concatenate(blocks)[first % BLOCK :][: last - first]
    epochs = np.arange(first, last) // examples
    return indices, epochs


@functools.lru_cache(maxsize=2 * MAX_SOURCES)
def _block(seed: int, examples: int, number: int) -> Indices:
    epochs, positions = np.divmod(np.arange(number * BLOCK, (number + 1) * BLOCK, dtype=np.uint64), np.uint64(examples))
    keys = scramble(epochs, derive_seed(seed, "order"))
    half_bits = max(2, ((examples - 1).bit_length() + 1) // 2)
    pending = np.ones(BLOCK, dtype=bool)
    # Cycle walking: the Feistel network permutes a power of four, so repeat it until each value is in range.
    while pending.any():
        positions[pending] = _feistel(positions[pending], keys[pending], half_bits)
        pending = positions >= examples
    return positions.astype(np.int64)


def _feistel(values: NDArray[np.uint64], keys: NDArray[np.uint64], half_bits: int) -> NDArray[np.uint64]:
    """A different permutation of the numbers below 4**half_bits for each key."""
    shift = np.uint64(half_bits)
    mask = np.uint64((1 << half_bits) - 1)
    left, right = values >> shift, values & mask
    for round_number in range(6):
        left, right = right, left ^ (scramble(right ^ keys, round_number) & mask)
    return np.asarray(left << shift | right, dtype=np.uint64)


def scramble(values: NDArray[np.uint64], salt: int) -> NDArray[np.uint64]:
    """Random-looking bits for each value, by the SplitMix64 finaliser."""
    bits: NDArray[np.uint64] = values + np.uint64((salt + 1) * 0x9E3779B97F4A7C15 % 2**64)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


def window_starts(indices: Sequence[int], epochs: Sequence[int], tokens: int, context: int, seed: int) -> Indices:
    """Each epoch tiles the text with windows from its own random offset."""
    offsets = scramble(np.array(epochs, np.uint64), derive_seed(seed, "offset"))
    starts: Indices = np.array(indices) * context + (offsets % np.uint64(context)).astype(np.int64)
    return starts % (tokens - context)
