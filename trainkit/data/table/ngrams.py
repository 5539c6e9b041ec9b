"""Free text as hashed word and character n-grams. It needs no vocabulary and no download, and suits any script."""

import re
import unicodedata
import zlib

import numpy as np
from numpy.typing import NDArray

CHARACTER_LENGTHS = (2, 3, 4)
MAX_CHARACTERS = 100_000  # of one cell that are read
_PRIME = np.uint64(0x100000001B3)
_MIX = np.uint64(0x9E3779B97F4A7C15)


def ngram_ids(text: str, buckets: int, most: int) -> NDArray[np.int32]:
    """The distinct n-grams of a text, each as a number from 1 to `buckets`.

    Of more than `most`, those with the lowest numbers are kept, so two long texts keep the same ones.
    """
    text = " ".join(unicodedata.normalize("NFKC", text[:MAX_CHARACTERS]).casefold().split())
    if not text:
        return np.zeros(0, np.int32)
    words = np.array(
        [zlib.crc32(word.encode(errors="replace")) for word in re.findall(r"\w+|[^\w\s]", text)], np.uint64
    )
    # With every digit as 0, all prices or all phone numbers share their character n-grams.
    characters = np.array([f" {re.sub('[0-9]', '0', text)} "]).view(np.uint32).astype(np.uint64)
    hashes = [*(_windows(words, n, 0) for n in (1, 2)), *(_windows(characters, n, 1) for n in CHARACTER_LENGTHS)]
    ids = ((np.concatenate(hashes) * _MIX) >> np.uint64(32)) % np.uint64(buckets)
    return np.asarray(np.unique(ids)[:most] + 1, np.int32)


def _windows(symbols: NDArray[np.uint64], length: int, salt: int) -> NDArray[np.uint64]:
    """A hash of every run of `length` symbols."""
    hashes = np.full(max(0, len(symbols) - length + 1), 2 * length + salt, np.uint64)
    for offset in range(length):
        hashes = (hashes ^ symbols[offset : offset + len(hashes)]) * _PRIME
    return hashes
