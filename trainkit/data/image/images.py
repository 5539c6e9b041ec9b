"""A set of images, from image files or arrays: memory-mapped at one size, or decoded when a batch needs them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trainkit.base import units
from trainkit.base.console import Progress, say
from trainkit.base.errors import InputError
from trainkit.data.image import image_files
from trainkit.data.image.arrays import read_arrays
from trainkit.data.image.pixel_ranges import Ranges, fit_ranges, to_bytes
from trainkit.data.io.cache import cached
from trainkit.data.io.sources import SourceFile, fingerprint
from trainkit.data.order import Indices
from trainkit.data.table.table import tidy


@dataclass(frozen=True)
class Images:
    origin: str
    pixels: NDArray[Any]  # (count, channels, height, width)
    white: float  # the value of a white pixel: 255, or 1 in arrays that are already scaled
    labels: list[str] | None
    names: list[str]
    ranges: Ranges | None = None  # by which image files were scaled to bytes

    def select(self, rows: Sequence[int]) -> "Images":
        labels = self.labels and [self.labels[row] for row in rows]
        return replace(self, pixels=self.pixels[list(rows)], labels=labels, names=[self.names[row] for row in rows])

    def open(self, row: int, ranges: Ranges) -> Image.Image:
        if len(pixels := np.asarray(self.pixels[row])) not in (1, 3):
            raise InputError(f"{self.origin} has {len(pixels)} channels, and a pretrained model takes grey or RGB.")
        levels = pixels if pixels.dtype == np.uint8 else to_bytes(pixels, ranges, self.names[row])
        return Image.fromarray(levels.transpose(1, 2, 0) if len(levels) == 3 else levels[0]).convert("RGB")


@dataclass(frozen=True)
class ImageFiles:
    """For a pretrained backbone, whose own preprocessing starts from the whole image."""

    origin: str
    files: Sequence[Path | IO[bytes]]
    labels: list[str] | None
    names: list[str]
    ranges: Ranges

    def open(self, row: int, ranges: Ranges) -> Image.Image:
        return image_files.open_image(self.files[row], ranges)


def read_images(
    files: list[SourceFile],
    label_files: list[SourceFile] | None,
    split: str,
    preprocessing: Mapping[str, Any] | None,
    size: list[int] | None,
    for_backbone: bool,
) -> Images | ImageFiles:
    """`preprocessing` is the one that a model already has. Without it, `size` or the images themselves decide."""
    shape = preprocessing["shape"] if preprocessing and not for_backbone else None
    if len(files) == 1 and not image_files.is_image_file(files[0].name):
        return _from_arrays(files[0], label_files, split, shape, size)
    if label_files:
        raise InputError("data.labels is for an IDX file. Image files take their labels from their folders' names.")
    origin = str(files[0].path).removesuffix(str(Path(files[0].name)))
    if others := [file.name for file in files if not image_files.is_image_file(file.name)]:
        say(f"Skipping {units.plural(len(others), 'file')} without an image extension, such as {others[0]}.")
    files = [file for file in files if image_files.is_image_file(file.name)]
    if not files:
        raise InputError(f"{origin} holds no images. For IDX or .npz, name the file itself.")
    # A run of format 1 has no ranges, and its own data must give the very pixels that it gave then.
    ranges = preprocessing.get("ranges", {} if split == "test" else None) if preprocessing else _fit_ranges(files)
    labels = [tidy(file.name.partition("/")[0]) if "/" in file.name else "" for file in files]
    names = [str(file.path) for file in files]
    if not for_backbone:
        return Images(origin, _resized(files, shape, size, ranges), 255, labels, names, ranges)
    if split != "test":
        _check_readable(files, ranges or {})
    return ImageFiles(origin, [file.path for file in files], labels, names, ranges or {})


def channel_statistics(images: Images, rows: Indices) -> dict[str, list[float]]:
    """Each channel's mean and standard deviation over these rows, with white at 1."""
    sums = np.zeros((2, images.pixels.shape[1]))
    for part in np.array_split(rows, max(1, len(rows) * images.pixels[0].size // 4_000_000)):
        values = images.pixels[part] / np.float64(images.white)
        sums += [values.sum(axis=(0, 2, 3)), np.square(values).sum(axis=(0, 2, 3))]
    mean, square = sums / (len(rows) * images.pixels[0, 0].size)
    std = np.sqrt(np.maximum(square - mean**2, 0))
    return {"mean": mean.tolist(), "std": np.where(std > 1e-6, std, 1.0).tolist()}


def _from_arrays(
    file: SourceFile,
    label_files: list[SourceFile] | None,
    split: str,
    shape: image_files.Shape | None,
    size: list[int] | None,
) -> Images:
    def build(folder: Path) -> dict[str, Any]:
        pixels, labels = read_arrays(file.path, label_files[0].path if label_files else None, split)
        pixels.tofile(folder / "pixels.bin")
        white = 255 if pixels.dtype == np.uint8 or pixels.max() > 64 else 1
        return {"shape": pixels.shape, "dtype": pixels.dtype.name, "white": white, "labels": labels}

    paths = [source.path for source in (file, *(label_files or []))]
    folder, facts = cached("images", [file.sha256, label_files and fingerprint(label_files), split], build, paths)
    pixels = np.memmap(folder / "pixels.bin", facts["dtype"], "r", shape=tuple(facts["shape"]))
    wanted = list(shape) if shape else [pixels.shape[1], size[0], size[-1]] if size else None
    if wanted and list(pixels.shape[1:]) != wanted:
        raise InputError(
            f"{file.path} holds images of shape {list(pixels.shape[1:])}, not {wanted}. Arrays are never resized."
        )
    return Images(
        str(file.path), pixels, facts["white"], facts["labels"], [f"{file.name}[{n}]" for n in range(len(pixels))]
    )


def _fit_ranges(files: list[SourceFile]) -> Ranges:
    def build(_: Path) -> dict[str, Any]:
        with Progress("reading image headers", len(files)) as progress:
            found = ((str(file.path), image_files.deep_pixels(file.path)) for file in progress.over(files))
            return {"ranges": fit_ranges((name, pixels) for name, pixels in found if pixels is not None)}

    ranges: Ranges = cached("pixel-ranges", fingerprint(files), build)[1]["ranges"]
    for kind, (black, white) in ranges.items():
        say(f"note   The {kind} pixel values run from {black:g} to {white:g}. These are read as black and white.")
    return ranges


def _resized(
    files: list[SourceFile], shape: image_files.Shape | None, size: list[int] | None, ranges: Ranges | None
) -> NDArray[Any]:
    def build(folder: Path) -> dict[str, Any]:
        chosen = shape or image_files.common_shape([file.path for file in files], size, ranges)
        with (folder / "pixels.bin").open("wb") as out, Progress("images", len(files)) as progress:
            for file in progress.over(files):
                out.write(image_files.read_image(file.path, chosen, ranges).tobytes())
        return {"shape": [len(files), *chosen]}

    folder, facts = cached("images", [fingerprint(files), shape, size, ranges], build, [file.path for file in files])
    return np.memmap(folder / "pixels.bin", np.uint8, "r", shape=tuple(facts["shape"]))


def _check_readable(files: list[SourceFile], ranges: Ranges) -> None:
    """So that a damaged file is refused now, and not in the middle of a run."""

    def build(_: Path) -> dict[str, Any]:
        with Progress("checking images", len(files)) as progress:
            for file in progress.over(files):
                image_files.open_image(file.path, ranges)
        return {}

    cached("readable-images", [fingerprint(files), ranges], build)
