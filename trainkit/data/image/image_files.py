"""Image files as arrays of one shape: EXIF rotation applied, transparency on white, in greyscale or RGB."""

import base64
import io
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from trainkit.base.console import join_names
from trainkit.base.errors import InputError
from trainkit.base.extras import import_extra
from trainkit.data.image.pixel_ranges import Ranges, to_bytes

FORMATS = ["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000"]
_HEIF_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1")
MAX_PIXELS = 120_000_000
DEFAULT_SIDE = 64
SAMPLE_SIZE = 500  # evenly spaced images that decide the set's image size and whether it has colour

Shape = Sequence[int]  # channels, height, width


def common_shape(images: Iterable[Image.Image], size: list[int] | None) -> Shape:
    sizes: Counter[tuple[int, int]] = Counter()
    has_colour = False
    for image in images:
        sizes[image.height, image.width] += 1
        pixels = np.asarray(image.resize((32, 32)))
        has_colour |= bool(np.ptp(pixels, axis=2).max() > 2)  # JPEG leaves a tint of a level or two
    height, width = sizes.most_common(1)[0][0]
    shrink = min(1.0, DEFAULT_SIDE / max(height, width))
    size = size or [max(1, round(height * shrink)), max(1, round(width * shrink))]
    return [3 if has_colour else 1, size[0], size[-1]]


def read_image(path: Path | IO[bytes], shape: Shape, ranges: Ranges) -> NDArray[np.uint8]:
    return stretched(open_image(path, ranges), shape)


def stretched(image: Image.Image, shape: Shape) -> NDArray[np.uint8]:
    """So that nothing is cropped away."""
    channels, height, width = shape
    fitted = image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(fitted).reshape(height, width, channels).transpose(2, 0, 1)


def thumbnail(pixels: NDArray[Any], white: float) -> str:
    """An array (channels, height, width) as a small PNG, in a data URL."""
    levels = (pixels * (255 / white)).clip(0, 255).astype(np.uint8)
    return data_url(Image.fromarray(levels.transpose(1, 2, 0) if len(levels) == 3 else levels[0]), DEFAULT_SIDE)


def data_url(image: Image.Image, side: int) -> str:
    image.thumbnail((side, side))
    file = io.BytesIO()
    form = "png" if max(image.size) <= 2 * DEFAULT_SIDE else "jpeg"
    image.save(file, form, quality=85)
    return f"data:image/{form};base64," + base64.b64encode(file.getvalue()).decode()


def open_image(path: Path | IO[bytes], ranges: Ranges, least_side: int | None = None) -> Image.Image:
    """The image as a viewer shows it, in RGB. With `least_side`, a JPEG is decoded faster, at a smaller size."""
    with opened(path) as stored:
        if least_side:
            stored.draft(None, (least_side, least_side))
        has_16_bit_colour = stored.mode in ("RGB", "RGBA") and ";16" in str(stored.tile)
        image = ImageOps.exif_transpose(stored)
        if _is_deep(image):
            image = Image.fromarray(to_bytes(np.asarray(image), ranges, _name_of(path)))
        elif has_16_bit_colour and 0 < np.asarray(image)[..., :3].max() < 16:
            raise InputError(
                f"{_name_of(path)} has 16-bit colour in which no value is above 4,095. Only the upper 8 bits are read, "
                "so it would be black. Scale it to the full range, or save it with 8 bits."
            )
        if image.has_transparency_data:
            image = _without_transparency(image.convert("RGBA"))
        return image.convert("RGB")


def deep_pixels(path: Path) -> NDArray[Any] | None:
    """The values of an image with float, 16-bit or 32-bit pixels. Of any other, only the header is read."""
    with opened(path) as stored:
        return np.asarray(stored) if _is_deep(stored) else None


def has_frames(path: Path) -> bool:
    """Whether it is an animation, or has pages. A phone's JPEG or HEIC may hold further versions of one photo."""
    if path.suffix.lower() not in (".gif", ".tif", ".tiff", ".webp"):
        return False
    with opened(path) as stored:
        return getattr(stored, "is_animated", False)


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _without_transparency(image: Image.Image) -> Image.Image:
    """On white; or on black, if all that it shows is white."""
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if np.asarray(on_white).min() >= 250 and np.ptp(np.asarray(image)[..., 3]):
        return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
    return on_white


def _name_of(path: Path | IO[bytes]) -> object:
    return path if isinstance(path, Path) else "The input"


def _formats_for(path: Path | IO[bytes]) -> list[str]:
    """HEIC needs a plugin, and is told by its content: a phone may call it .jpg."""
    with path.open("rb") if isinstance(path, Path) else nullcontext(path) as file:
        file.seek(0)
        start = file.read(12)
        file.seek(0)
    if not start[4:].startswith(_HEIF_BRANDS):
        return FORMATS
    import_extra("pillow_heif", "heic", f"{_name_of(path)} is a HEIC photo, and reading it").register_heif_opener()
    return ["HEIF", "AVIF"]


@contextmanager
def opened(path: Path | IO[bytes]) -> Iterator[ImageFile.ImageFile]:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_formats_for(path)) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield stored
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{_name_of(path)} has more than {MAX_PIXELS:,} pixels. Scale it down.") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        cause = str(error)
        if isinstance(error, UnidentifiedImageError):
            cause = f"its format is none of {join_names([*FORMATS, 'HEIC'], 12)}, or it has float colour"
        advice = "Replace or remove it." if isinstance(path, Path) else "Give another file."
        raise InputError(f"{_name_of(path)} cannot be read as an image ({cause}). {advice}") from None
