"""Image files as arrays of one shape: EXIF rotation applied, transparency on white, in greyscale or RGB."""

import base64
import io
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from trainkit.base.console import join_names
from trainkit.base.errors import InputError

SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
FORMATS = ["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM"]
MAX_PIXELS = 120_000_000
DEFAULT_SIDE = 64
SAMPLE_SIZE = 500  # evenly spaced images that decide the set's image size and whether it has colour

Shape = Sequence[int]  # channels, height, width


def is_image_file(name: str) -> bool:
    return Path(name).suffix.lower() in SUFFIXES


def common_shape(paths: list[Path], size: list[int] | None) -> Shape:
    sizes: Counter[tuple[int, int]] = Counter()
    has_colour = False
    for path in paths[:: max(1, len(paths) // SAMPLE_SIZE)]:
        image = open_image(path)
        sizes[image.height, image.width] += 1
        pixels = np.asarray(image.resize((32, 32)))
        has_colour |= bool(np.ptp(pixels, axis=2).max() > 2)  # JPEG leaves a tint of a level or two
    height, width = sizes.most_common(1)[0][0]
    shrink = min(1.0, DEFAULT_SIDE / max(height, width))
    size = size or [max(1, round(height * shrink)), max(1, round(width * shrink))]
    return [3 if has_colour else 1, size[0], size[-1]]


def read_image(path: Path | IO[bytes], shape: Shape) -> NDArray[np.uint8]:
    """Stretched to the shape, so that nothing is cropped away."""
    channels, height, width = shape
    fitted = (
        open_image(path).convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
    )
    return np.asarray(fitted).reshape(height, width, channels).transpose(2, 0, 1)


def thumbnail(pixels: NDArray[Any], white: float) -> str:
    """An array (channels, height, width) as a small PNG, in a data URL."""
    levels = (pixels * (255 / white)).clip(0, 255).astype(np.uint8)
    image = Image.fromarray(levels.transpose(1, 2, 0) if len(levels) == 3 else levels[0])
    image.thumbnail((DEFAULT_SIDE, DEFAULT_SIDE))
    image.save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def open_image(path: Path | IO[bytes]) -> Image.Image:
    """The image as a viewer shows it, in RGB."""
    name = path if isinstance(path, Path) else "The input"
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):  # 16 bits, which `convert` would clip and not scale
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = image.convert("RGB")
    except Image.DecompressionBombError:
        raise InputError(f"{name} has more than {MAX_PIXELS:,} pixels. Scale it down.") from None
    except (OSError, SyntaxError, ValueError) as error:
        cause = (
            f"its format is none of {join_names(FORMATS, 9)}" if isinstance(error, UnidentifiedImageError) else error
        )
        advice = "Replace or remove it." if isinstance(path, Path) else "Give another file."
        raise InputError(f"{name} cannot be read as an image ({cause}). {advice}") from None
    return image
