"""Images and labels that come as arrays: IDX files, as MNIST's, and NumPy's .npz."""

import math
import struct
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from trainkit.base import units
from trainkit.base.errors import InputError
from trainkit.data.io.text_files import open_bytes

MAX_BYTES = 8_000_000_000  # of one array, which passes through memory once
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_IMAGE_NAMES = ["x", "images", "inputs", "data", "arr_0"]
_LABEL_NAMES = ["y", "labels", "targets", "target", "arr_1"]


def read_arrays(path: Path, labels_path: Path | None, split: str) -> tuple[NDArray[Any], list[str] | None]:
    """Images (count, channels, height, width) as uint8 or float32, and their labels if there are any.

    Of an .npz that holds several splits, as Keras writes them, it takes `split`.
    """
    images, labels = _read_npz(path, split) if zipfile.is_zipfile(path) else (_read_idx(path), None)
    if labels_path:
        labels = _read_idx(labels_path)
    images = _channels_first(images, path)
    return images, None if labels is None else _label_names(labels, len(images), labels_path or path)


def _read_idx(path: Path) -> NDArray[Any]:
    with open_bytes(path) as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES or not 1 <= magic[3] <= 4:
            raise InputError(
                f"{path} is not an IDX file, an .npz or an image. Give one of those, or a folder of images."
            )
        shape = struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]).ljust(4 * magic[3], b"\0"))
        size = math.prod(shape) * np.dtype(_IDX_TYPES[magic[2]]).itemsize
        _refuse_if_huge(size, path)
        content = file.read(size + 1)
    if len(content) != size:
        raise InputError(f"{path} should hold {size:,} bytes for its shape {shape}, and does not. Fetch it again.")
    return np.frombuffer(content, _IDX_TYPES[magic[2]]).reshape(shape)


def _read_npz(path: Path, split: str) -> tuple[NDArray[Any], NDArray[Any] | None]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            for member in archive.zip.infolist():
                with archive.zip.open(member) as file:
                    _refuse_if_huge(max(member.file_size, _declared_bytes(file)), path)
            names = {name.lower(): name for name in archive.files}
            splits = [split, "test"] if split == "val" else [split]

            def find(choices: list[str]) -> str | None:
                of_split = [
                    form for part in splits for name in choices for form in (f"{name}_{part}", f"{part}_{name}")
                ]
                return next((names[name] for name in choices + of_split if name in names), None)

            images = find(_IMAGE_NAMES)
            labels = find(_LABEL_NAMES)
            if images is None:
                raise InputError(
                    f"{path} should hold arrays called x and y, or images and labels. It has: {', '.join(names)}."
                )
            return archive[images], archive[labels] if labels else None
    except InputError:
        raise
    except (ValueError, OSError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be read ({error}). Save plain arrays with numpy.savez.") from None


def _declared_bytes(file: IO[bytes]) -> int:
    """NumPy allocates the size that a header declares before it reads any of it."""
    if file.read(6) != np.lib.format.MAGIC_PREFIX:
        return 0
    read = np.lib.format.read_array_header_1_0 if file.read(2)[:1] == b"\1" else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(file)
    return math.prod(shape) * dtype.itemsize


def _refuse_if_huge(size: int, path: Path) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{path} holds an array of {units.size(size)}; the limit is {units.size(MAX_BYTES)}. Use image files."
        )


def _channels_first(images: NDArray[Any], path: Path) -> NDArray[Any]:
    if images.dtype.kind not in "biuf" or not 2 <= images.ndim <= 4 or not images.size:
        raise InputError(
            f"{path} holds {images.dtype} of shape {images.shape}, which is not a set of images. Is it the labels?"
        )
    if images.dtype.kind == "f" and not np.isfinite(images).all():
        raise InputError(f"{path}: image {np.argwhere(~np.isfinite(images))[0][0]} has a value that is not finite.")
    if images.ndim == 4 and images.shape[3] <= 4 < images.shape[1]:
        images = images.transpose(0, 3, 1, 2)
    images = images.reshape(len(images), *[1] * (4 - images.ndim), *images.shape[1:])
    is_bytes = images.dtype.kind in "iu" and images.min() >= 0 and images.max() <= 255
    return images.astype(np.uint8 if is_bytes else np.float32, copy=False)


def _label_names(labels: NDArray[Any], count: int, path: Path) -> list[str]:
    if labels.shape not in [(count,), (count, 1)]:
        raise InputError(f"{path} has labels of shape {labels.shape} for {count:,} images. Give one label for each.")
    if labels.dtype.kind == "f":
        if not (np.isfinite(labels).all() and (labels == labels.round()).all()):
            raise InputError(f"{path} has labels that are not whole numbers. A classifier needs classes.")
        labels = labels.astype(np.int64)
    return [
        label.decode(errors="replace") if isinstance(label, bytes) else str(label) for label in labels.ravel().tolist()
    ]
