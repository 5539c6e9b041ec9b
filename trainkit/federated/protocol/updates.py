"""The forms in which weights are sent, in both directions.

| form      | arrays, in the order of the wire | holds                                                         |
| `float32` | `weights`                        | the whole vector                                              |
| `int8`    | `scales`, `buffers`, `levels`    | the parameters' difference, quantised; the buffers whole      |
| `sparse`  | the same, through zlib           | `levels` as a bit for each (first bit highest) that says if it |
|           |                                  | is not zero, and then those that are not                      |
| `masked`  | `masked`                         | a site's share of the mean difference, in masked fixed point  |
| `same`    | none                             | no change: the volunteer has built the initial weights itself |
"""

import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_bytes
from trainkit.federated.protocol.weights import Arrays, Vector, WeightSpec

BLOCK = 256  # numbers that share a scale
_ORDER = ("weights", "scales", "buffers", "levels", "masked")


def encoded(update: Arrays, compress: str) -> tuple[str, list[memoryview]]:
    """An update's form and its bytes."""
    parts = [update[name].view(np.uint8).data for name in _ORDER if name in update]
    if "levels" not in update:
        return "masked" if "masked" in update else "float32", parts
    if compress != "sparse":
        return "int8", parts
    is_kept = update["levels"] != 0
    parts[-1:] = np.packbits(is_kept).data, update["levels"][is_kept].view(np.uint8).data
    deflate = zlib.compressobj(strategy=zlib.Z_FILTERED)  # only long matches pay: repeated scales, and runs of signs
    blocks = [deflate.compress(part) + deflate.flush(zlib.Z_BLOCK) for part in parts]  # each gets a code of its own
    return "sparse", [memoryview(b"".join([*blocks, deflate.flush()]))]


def decoded(spec: WeightSpec, form: Any, payload: memoryview, forms: tuple[str, ...]) -> Arrays:
    """An update's arrays, if it has one of `forms`. Unless it is sparse, they are views of `payload`."""
    if form not in forms:
        raise InputError(f"The header's form should be {' or '.join(forms)}.")
    size = spec.size
    parameter_count = spec.parameter_count
    if form == "float32":
        fields = [("weights", "<f4", size)]
    elif form == "masked":
        fields = [("masked", "<u4", size + 1)]
    else:
        fields = [
            ("scales", "<f4", math.ceil(parameter_count / BLOCK)),
            ("buffers", "<f4", size - parameter_count),
            ("levels", "i1", parameter_count),
        ]
    expected = sum(np.dtype(dtype).itemsize * count for _, dtype, count in fields)
    if form == "sparse":
        payload = _as_int8(payload, expected - parameter_count, parameter_count)
    if len(payload) != expected:
        raise InputError(f"The weights have the wrong size: this job's weights take {expected:,} bytes as {form}.")
    arrays = {}
    offset = 0
    for name, dtype, count in fields:
        arrays[name] = np.frombuffer(payload, dtype, count, offset)
        offset += arrays[name].nbytes
    return arrays


def _as_int8(sparse: memoryview, levels_start: int, count: int) -> memoryview:
    mask_end = levels_start + math.ceil(count / 8)
    try:
        content = np.frombuffer(zlib.decompressobj().decompress(sparse, mask_end + count + 1), np.uint8)
    except zlib.error:
        raise InputError("The sparse update is not a zlib stream.") from None
    is_kept = None
    if len(content) >= mask_end:
        is_kept = np.unpackbits(content[levels_start:mask_end], count=count).view(bool)
    if is_kept is None or is_kept.sum() != len(content) - mask_end:
        raise InputError("The sparse update has the wrong size for this job's weights.")
    levels = np.zeros(count, np.uint8)
    levels[is_kept] = content[mask_end:]
    return np.concatenate([content[:levels_start], levels]).data


def applied(update: Arrays, base: Vector) -> Vector:
    """The weights that an update stands for. One float32 multiply and add, so bit-identical on any machine."""
    if "weights" in update:
        return update["weights"]
    with np.errstate(all="ignore"):  # the validator refuses values that are not finite
        return np.concatenate([base[: len(update["levels"])] + _expanded(update), update["buffers"]])


def compressed(difference: Vector, buffers: Vector, max_level: int = 127) -> tuple[Arrays, Vector]:
    """A difference in int8, and what that leaves out, which is to be added to the next (error feedback)."""
    blocks = np.pad(difference, (0, -len(difference) % BLOCK)).reshape(-1, BLOCK)
    scales = np.abs(blocks).max(axis=1) / np.float32(max_level)
    with np.errstate(all="ignore"):
        levels = np.rint(blocks / np.where(scales > 0, scales, np.float32(1))[:, None]).clip(-127, 127).astype(np.int8)
        update: Arrays = {"scales": scales, "buffers": buffers, "levels": levels.ravel()[: len(difference)]}
        return update, difference - _expanded(update)


def _expanded(update: Arrays) -> Vector:
    return np.asarray(update["levels"] * np.repeat(update["scales"], BLOCK)[: len(update["levels"])])


def vector_sha256(weights: Vector) -> str:
    return sha256_bytes(weights.tobytes())


@dataclass(frozen=True)
class WeightStep:
    """What takes a volunteer from the weights that it has to those of a round."""

    round: int
    sha256: str  # of the weights that it leads to
    form: str
    parts: list[memoryview]


def with_step(steps: dict[str, WeightStep], start: str, step: WeightStep, max_bytes: int) -> dict[str, WeightStep]:
    """The latest steps that fit in `max_bytes`, by the hash of the weights that each starts from."""
    steps = steps | {start: step}
    while len(steps) > 1 and sum(len(part) for kept in steps.values() for part in kept.parts) > max_bytes:
        del steps[next(iter(steps))]
    return steps
