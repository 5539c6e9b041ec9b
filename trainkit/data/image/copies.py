"""Finding near-copies of a photo: resized, compressed, brightened, mirrored or slightly cropped.

An image's signature is its lowest spatial frequencies, as in a perceptual hash, with the finer ones weighted up so that
photos with only a layout in common differ.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trainkit.data.order import Indices

SIDE = 32  # pixels
FREQUENCIES = 10  # along each side
CROPS = (0.0, 0.04, 0.08)  # the share that is cut from each edge
SMALLEST_SIDE = 48  # smaller images, such as digits, resemble each other by chance
ALIKE = 0.85  # the cosine similarity that a near-copy has at least
SAME = 0.995
NEIGHBOUR = 30  # a near-copy is far closer than the neighbour of this rank
CLOSER = 0.25  # by this factor
BUCKET = 4096  # images that are all compared with each other
TABLES = 4  # of buckets, for a larger set

Signatures = NDArray[np.float32]  # (images, crops, channels, vertical frequency, horizontal frequency)

_DCT = np.cos(np.pi * np.arange(FREQUENCIES)[:, None] * (np.arange(SIDE) + 0.5) / SIDE)
_WEIGHTS = np.hypot(*np.mgrid[:FREQUENCIES, :FREQUENCIES])
_MIRROR = np.float32(-1) ** np.arange(FREQUENCIES, dtype=np.float32)


def signature(image: Image.Image) -> Signatures:
    """Of length 1 for each crop, or 0 for an image of one colour."""
    image = image.reduce(max(1, min(image.size) // (4 * SIDE))).convert("YCbCr")
    width, height = image.size
    boxes = [(cut * width, cut * height, (1 - cut) * width, (1 - cut) * height) for cut in CROPS]
    crops = np.stack([np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box)) for box in boxes])
    found = _DCT @ crops.transpose(0, 3, 1, 2) @ _DCT.T * _WEIGHTS
    lengths = np.sqrt(np.square(found).sum((1, 2, 3), keepdims=True))
    return np.asarray(found / np.where(lengths > 1, lengths, np.inf), np.float32)


def near_copies(signatures: Signatures, is_small: NDArray[np.bool_]) -> Indices:
    """The pairs of images, as (pairs, 2)."""
    pairs = [rows[_pairs(signatures[rows], is_small[rows])] for rows in _buckets(signatures) if len(rows) > 1]
    return np.concatenate([np.empty((0, 2), np.int64), *pairs])


def _pairs(signatures: Signatures, is_small: NDArray[np.bool_]) -> Indices:
    count = len(signatures)
    whole = signatures[:, 0].reshape(count, -1)
    similarity = np.zeros((count, count), np.float32)
    for crop in range(len(CROPS)):
        for variant in (signatures[:, crop], signatures[:, crop] * _MIRROR):
            np.maximum(similarity, variant.reshape(count, -1) @ whole.T, out=similarity)
    similarity = np.maximum(similarity, similarity.T)
    rank = min(NEIGHBOUR, count * 3 // 4)
    usual = np.partition(similarity, -1 - rank, axis=1)[:, -1 - rank]
    needed = np.where(is_small, SAME, (1 - CLOSER * (1 - usual)).clip(ALIKE, SAME))
    return np.argwhere(np.triu(similarity >= np.maximum(needed, needed[:, None]), 1))


def _buckets(signatures: Signatures) -> Iterator[Indices]:
    """Locality-sensitive hashing, on the frequencies that mirroring leaves as they are."""
    count = len(signatures)
    if count <= BUCKET:
        yield np.arange(count)
        return
    even = signatures[:, 0, :, :, ::2].reshape(count, -1)
    bits = math.ceil(math.log2(count / BUCKET)) + 1
    draws = np.random.default_rng(0)
    for _ in range(TABLES):
        sides = even @ draws.standard_normal((even.shape[1], bits), np.float32)
        keys = (sides > np.median(sides, axis=0)) @ (1 << np.arange(bits))
        for key in np.unique(keys):
            rows = np.flatnonzero(keys == key)
            yield from np.array_split(rows[np.argsort(sides[rows, 0])], math.ceil(len(rows) / BUCKET))
