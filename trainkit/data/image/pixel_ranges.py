"""Images whose pixels are floats, or integers of more than 8 bits. Such a file does not say which value is white.

So the training images' lowest and highest values become black and white, and that range is stored with the model.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainkit.base.errors import InputError

Ranges = Mapping[str, list[float]]  # [black, white], for "float" and for "integer" pixels

_FEWEST_LEVELS = 4  # of 256, that an image must span to keep its contrast


def fit_ranges(images: Iterable[tuple[str, NDArray[Any]]]) -> dict[str, list[float]]:
    """From each image's name and pixels."""
    found: dict[str, list[tuple[str, float, float, float]]] = {}
    for name, pixels in images:
        values = pixels[np.isfinite(pixels)].astype(np.float64)
        if len(values):
            low, high = values.min(), values.max()
            inner = values[(values > low) & (values < high)]  # without a value that marks missing data
            spread = np.ptp(inner) if len(inner) and np.ptp(inner) else high - low
            found.setdefault(_kind(pixels), []).append((name, low, high, spread))
    return {kind: _range_of(*map(np.array, zip(*rows, strict=True))) for kind, rows in found.items()}


def _range_of(names: NDArray[Any], lows: NDArray[Any], highs: NDArray[Any], spreads: NDArray[Any]) -> list[float]:
    low, high = float(lows.min()), float(highs.max())
    if np.mean((spreads > 0) & (spreads < (high - low) * _FEWEST_LEVELS / 256)) > 0.9:
        raise InputError(
            f"The pixel values run from {low:g} (in {names[lows.argmin()]}) to {high:g} (in {names[highs.argmax()]}), "
            f"and a typical image spans only {np.median(spreads):g} of that, so it would lose its contrast. "
            "Put all images on one scale, and set missing pixels to NaN."
        )
    return [low, high if high > low else low + 1]


def to_bytes(pixels: NDArray[Any], ranges: Ranges, name: object) -> NDArray[np.uint8]:
    """NaN is black. An image on another scale than the training images is refused."""
    values = pixels.astype(np.float64)
    kind = _kind(pixels)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if len(finite) else (0, 0)
    float_white = 1 if high <= 1 else 255
    black, white = ranges.get(kind, [0, 65535 if kind == "integer" else float_white])
    margin = (white - black) / 4
    is_clipped = len(finite) and np.mean((finite < black - margin) | (finite > white + margin)) > 0.25
    is_dark = low < high <= 1 < white / 16 if kind in ranges else low < high < white / 16
    if is_clipped or is_dark:
        raise InputError(
            f"{name} has pixel values from {low:g} to {high:g}, and this model takes {black:g} as black and {white:g} "
            "as white. Save it on that scale."
        )
    levels: NDArray[np.uint8] = np.nan_to_num((values - black) * (255 / (white - black))).clip(0, 255).round()
    return levels.astype(np.uint8)


def _kind(pixels: NDArray[Any]) -> str:
    return "float" if pixels.dtype.kind == "f" else "integer"
