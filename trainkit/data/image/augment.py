"""Random crops, flips and colour changes. Each image's are a function of a seed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SMALLEST_CROP = 0.6  # of the image's area
COLOUR_CHANGE = 0.25  # brightness, contrast and saturation are each scaled by 1 plus or minus up to this

Pixels = NDArray[np.float32]  # (channels, height, width)


@dataclass(frozen=True)
class Augmentation:
    names: Sequence[str]  # of data.augment
    seed: int

    def __call__(self, pixels: Pixels) -> Pixels:
        """A crop is smaller than the image."""
        draws = np.random.default_rng(self.seed)
        if "crop" in self.names:
            pixels = _cropped(pixels, draws)
        if "flip" in self.names and draws.random() < 0.5:
            pixels = pixels[:, :, ::-1]
        if "color" in self.names:
            brightness, contrast, saturation = draws.uniform(1 - COLOUR_CHANGE, 1 + COLOUR_CHANGE, 3).tolist()
            mean = pixels.mean()
            grey = pixels.mean(axis=0, keepdims=True)
            pixels = brightness * (mean + contrast * (grey - mean + saturation * (pixels - grey)))
        return pixels


def resized(pixels: Pixels, height: int, width: int) -> Pixels:
    if pixels.shape[1:] == (height, width):
        return pixels
    channels = (Image.fromarray(np.ascontiguousarray(channel)) for channel in pixels)
    return np.stack([np.asarray(channel.resize((width, height), Image.Resampling.BILINEAR)) for channel in channels])


def _cropped(pixels: Pixels, draws: np.random.Generator) -> Pixels:
    area = draws.uniform(SMALLEST_CROP, 1)
    stretch = np.exp(draws.uniform(-1, 1) * np.log(4 / 3))
    shares = np.sqrt([area / stretch, area * stretch]).clip(max=1)
    height, width = np.maximum(1, np.round(shares * pixels.shape[1:])).astype(int)
    top, left = draws.integers(0, np.subtract(pixels.shape[1:], (height, width)) + 1)
    return pixels[:, top : top + height, left : left + width]
