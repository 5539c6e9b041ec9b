"""A set of images, from image files or arrays: memory-mapped at one size, or decoded when a batch needs them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trainkit.base import units
from trainkit.base.console import Progress, say
from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_bytes
from trainkit.data.image import copies, image_files
from trainkit.data.image.arrays import read_arrays
from trainkit.data.image.image_files import Shape
from trainkit.data.image.pixel_ranges import Ranges, fit_ranges, to_bytes
from trainkit.data.io.cache import cached
from trainkit.data.io.sources import SourceFile, fingerprint, is_image_file
from trainkit.data.order import Indices
from trainkit.data.relations import connected, first_of, repeating
from trainkit.data.table.table import tidy


@dataclass(frozen=True)
class ImageArray:
    origin: str
    names: list[str]
    labels: list[str] | None
    pixels: NDArray[Any]  # (count, channels, height, width)
    white: int = 255  # the value of a white pixel: 255, or 1 in arrays that are already scaled

    def select(self, rows: Sequence[int]) -> "ImageArray":
        labels = self.labels and [self.labels[row] for row in rows]
        return replace(self, pixels=self.pixels[list(rows)], labels=labels, names=[self.names[row] for row in rows])

    def hashes(self) -> list[str]:
        return [sha256_bytes(image.tobytes()) for image in self.pixels]

    def joined(self, other: "ImageArray") -> "ImageArray":
        other.require_shape(self.pixels.shape[1:])
        pixels = np.concatenate([self.pixels, other.pixels])
        labels = self.labels and other.labels and self.labels + other.labels
        return replace(self, pixels=pixels, labels=labels, names=self.names + other.names)

    def copies(self) -> Indices | None:
        return repeating(self.hashes())

    def fit_ranges(self) -> Ranges:
        return {} if self.pixels.dtype == np.uint8 else fit_ranges(zip(self.names, self.pixels, strict=True))

    def open(self, row: int, ranges: Ranges) -> Image.Image:
        if len(pixels := np.asarray(self.pixels[row])) not in (1, 3):
            raise InputError(f"{self.origin} has {len(pixels)} channels, and a pretrained model takes grey or RGB.")
        levels = pixels if pixels.dtype == np.uint8 else to_bytes(pixels, ranges, self.names[row])
        return Image.fromarray(levels.transpose(1, 2, 0) if len(levels) == 3 else levels[0]).convert("RGB")

    def require_shape(self, shape: Shape) -> None:
        if (own := list(self.pixels.shape[1:])) != list(shape):
            raise InputError(f"{self.origin} holds images of shape {own}, not {list(shape)}. Arrays are never resized.")


@dataclass(frozen=True)
class ImageFiles:
    origin: str
    names: list[str]
    labels: list[str] | None
    files: Sequence[Path | IO[bytes]]
    sources: list[SourceFile]  # the same files with their hashes. Empty if they were given one by one.

    def select(self, rows: Sequence[int]) -> "ImageFiles":
        labels = self.labels and [self.labels[row] for row in rows]
        return image_files_of(self.origin, [self.sources[row] for row in rows], labels)

    def hashes(self) -> list[str]:
        return [file.sha256 for file in self.sources]

    def joined(self, other: "ImageFiles") -> "ImageFiles":
        labels = self.labels and other.labels and self.labels + other.labels
        return image_files_of(self.origin, self.sources + other.sources, labels)

    def copies(self) -> Indices | None:
        """With near-copies, unless so many images look alike that they are the task itself."""
        count = len(self.files)
        exact = first_of(self.hashes())

        def build(_: Path) -> dict[str, Any]:
            ranges = self._ranges()
            shape = (count, len(copies.CROPS), 3, copies.FREQUENCIES, copies.FREQUENCIES)
            signatures = np.empty(shape, np.float32)
            is_small = np.empty(count, bool)
            with Progress("looking for copies", count) as progress:
                for row in progress.over(range(count)):
                    image = image_files.open_image(self.files[row], ranges, 4 * copies.SIDE)
                    signatures[row] = copies.signature(image)
                    is_small[row] = min(image.size) < copies.SMALLEST_SIDE
            pairs = np.concatenate([copies.near_copies(signatures, is_small), np.column_stack([range(count), exact])])
            return {"firsts": connected(count, pairs).tolist()}

        near = np.array(cached("copies", fingerprint(self.sources), build)[1]["firsts"])
        return repeating((near if np.bincount(near).max() <= max(8, count / 8) else exact).tolist())

    def fit_ranges(self) -> Ranges:
        if paged := self._headers()["with_frames"]:
            amount = units.plural(len(paged), "image")
            say(f"note   Only the first frame or page is read of {amount} with several, such as {paged[0]}.")
        for kind, (black, white) in (ranges := self._ranges()).items():
            say(f"note   The {kind} pixel values run from {black:g} to {white:g}. These are read as black and white.")
        return ranges

    def _ranges(self) -> Ranges:
        ranges: Ranges = self._headers()["ranges"]
        return ranges

    def _headers(self) -> dict[str, Any]:
        def build(_: Path) -> dict[str, Any]:
            with Progress("reading image headers", len(self.sources)) as progress:
                found = ((str(file.path), image_files.deep_pixels(file.path)) for file in progress.over(self.sources))
                ranges = fit_ranges((name, pixels) for name, pixels in found if pixels is not None)
            return {
                "ranges": ranges,
                "with_frames": [one.name for one in self.sources if image_files.has_frames(one.path)],
            }

        return cached("image-headers", fingerprint(self.sources), build)[1]

    def open(self, row: int, ranges: Ranges) -> Image.Image:
        return image_files.open_image(self.files[row], ranges)

    def common_shape(self, size: list[int] | None, ranges: Ranges) -> Shape:
        def build(_: Path) -> dict[str, Any]:
            rows = range(0, len(self.files), max(1, len(self.files) // image_files.SAMPLE_SIZE))
            return {"shape": image_files.common_shape((self.open(row, ranges) for row in rows), size)}

        return list(cached("image-shape", [fingerprint(self.sources), size, ranges], build)[1]["shape"])

    def at_shape(self, shape: Shape, open_row: Callable[[int], Image.Image], cache_key: object) -> ImageArray:
        """`cache_key` has all that `open_row` depends on, beside the files."""
        rows = range(len(self.files))
        if not self.sources:
            pixels = np.stack([image_files.stretched(open_row(row), shape) for row in rows])
            return ImageArray(self.origin, self.names, self.labels, pixels)

        def build(folder: Path) -> dict[str, Any]:
            with (folder / "pixels.bin").open("wb") as out, Progress("images", len(rows)) as progress:
                for row in progress.over(rows):
                    out.write(image_files.stretched(open_row(row), shape).tobytes())
            return {}

        paths = [file.path for file in self.sources]
        folder, _ = cached("images", [fingerprint(self.sources), list(shape), cache_key], build, paths)
        mapped = np.memmap(folder / "pixels.bin", np.uint8, "r", shape=(len(rows), *shape))
        return ImageArray(self.origin, self.names, self.labels, mapped)

    def require_readable(self, ranges: Ranges) -> None:
        """So that a damaged file is refused now, and not in the middle of a run."""

        def build(_: Path) -> dict[str, Any]:
            with Progress("checking images", len(self.files)) as progress:
                for file in progress.over(self.files):
                    image_files.open_image(file, ranges)
            return {}

        cached("readable-images", [fingerprint(self.sources), ranges], build)


def image_files_of(origin: str, sources: list[SourceFile], labels: list[str] | None) -> ImageFiles:
    paths = [file.path for file in sources]
    return ImageFiles(origin, list(map(str, paths)), labels, paths, sources)


def read_images(
    files: list[SourceFile], label_files: list[SourceFile] | None, split: str, class_level: int = 1
) -> ImageArray | ImageFiles:
    """Image files are only listed. Each has the name of one of its folders as its label."""
    if len(files) == 1 and not is_image_file(files[0].name):
        return _from_arrays(files[0], label_files, split)
    origin = str(files[0].path).removesuffix(str(Path(files[0].name)))
    tables = {file.path for file in label_files or []}
    if others := [file.name for file in files if not is_image_file(file.name) and file.path not in tables]:
        say(f"Skipping {units.plural(len(others), 'file')} without an image extension, such as {others[0]}.")
    files = [file for file in files if is_image_file(file.name)]
    if not files:
        raise InputError(f"{origin} holds no images. For IDX or .npz, name the file itself.")
    labels = [tidy("".join(file.name.split("/")[:-1][class_level - 1 : class_level])) for file in files]
    return image_files_of(origin, files, labels)


def channel_statistics(images: ImageArray, rows: Indices) -> tuple[list[float], list[float]]:
    """Each channel's mean and standard deviation over these rows, with white at 1."""
    sums = np.zeros((2, images.pixels.shape[1]))
    for part in np.array_split(rows, max(1, len(rows) * images.pixels[0].size // 4_000_000)):
        values = images.pixels[part] / np.float64(images.white)
        sums += [values.sum(axis=(0, 2, 3)), np.square(values).sum(axis=(0, 2, 3))]
    mean, square = sums / (len(rows) * images.pixels[0, 0].size)
    std = np.sqrt(np.maximum(square - mean**2, 0))
    return mean.tolist(), np.where(std > 1e-6, std, 1.0).tolist()


def _from_arrays(file: SourceFile, label_files: list[SourceFile] | None, split: str) -> ImageArray:
    def build(folder: Path) -> dict[str, Any]:
        pixels, labels = read_arrays(file.path, label_files[0].path if label_files else None, split)
        pixels.tofile(folder / "pixels.bin")
        white = 255 if pixels.dtype == np.uint8 or pixels.max() > 64 else 1
        return {"shape": pixels.shape, "dtype": pixels.dtype.name, "white": white, "labels": labels}

    paths = [source.path for source in (file, *(label_files or []))]
    folder, entry = cached("images", [file.sha256, label_files and fingerprint(label_files), split], build, paths)
    pixels = np.memmap(folder / "pixels.bin", entry["dtype"], "r", shape=tuple(entry["shape"]))
    names = [f"{file.name}[{row}]" for row in range(len(pixels))]
    return ImageArray(str(file.path), names, entry["labels"], pixels, entry["white"])
