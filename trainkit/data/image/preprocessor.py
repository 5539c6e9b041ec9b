"""From images to a model's inputs: standardised, or through a pretrained backbone's own preprocessing."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from trainkit.base.errors import InputError
from trainkit.data.examples import Examples, InputArray
from trainkit.data.image.augment import Augmentation, resized
from trainkit.data.image.image_files import data_url, thumbnail
from trainkit.data.image.images import ImageFiles, Images
from trainkit.data.image.pixel_ranges import Ranges
from trainkit.data.order import Indices
from trainkit.data.transformers_files import TransformersFiles

SHOWN_SIDE = 160  # pixels, of a backbone's images on the dashboard


def standardised(images: Images, how: Mapping[str, Any]) -> Examples:
    # Arrays of the training data's type are on its scale, however dark this particular file is.
    images = replace(images, white=how["white"]) if images.pixels.dtype.name == how["dtype"] else images
    mean, std = (np.array(how[name], np.float32)[:, None, None] for name in ("mean", "std"))

    def read(rows: Indices, augmentations: Sequence[Augmentation] = ()) -> InputArray:
        pixels = images.pixels[rows] / np.float32(images.white)
        for number, augment in enumerate(augmentations):
            pixels[number] = resized(augment(pixels[number]), *pixels.shape[2:])
        return np.asarray((pixels - mean) / std, np.float32)

    return Examples(
        np.arange(len(images.names)), read, lambda row: {"image": thumbnail(images.pixels[row], images.white)}
    )


def backbone_preprocessing(files: TransformersFiles, ranges: Ranges) -> dict[str, Any]:
    wide, tall = (_preprocessed(files, Image.new("RGB", size)) for size in ((96, 64), (64, 96)))
    if wide.shape != tall.shape:
        raise InputError("This model's image processor gives images of differing sizes, which cannot form a batch.")
    return {"shape": list(wide.shape), "ranges": dict(ranges)}


def for_backbone(images: Images | ImageFiles, how: Mapping[str, Any], files: TransformersFiles) -> Examples:
    files.image_processor  # noqa: B018 (loaded here, and not in several threads at once)

    def one(row: int, augment: Augmentation | None) -> InputArray:
        image = images.open(row, how["ranges"])
        if augment:
            image = image.reduce(max(1, min(image.size) // (2 * max(how["shape"]))))  # a photo's full size is slow
            pixels = augment(np.asarray(image, np.float32).transpose(2, 0, 1))
            image = Image.fromarray(pixels.transpose(1, 2, 0).clip(0, 255).round().astype(np.uint8))
        return _preprocessed(files, image)

    def read(rows: Indices, augmentations: Sequence[Augmentation] = ()) -> InputArray:
        return np.stack([one(row, augmentations[n] if augmentations else None) for n, row in enumerate(rows.tolist())])

    def show(row: int) -> dict[str, Any]:
        return {"image": data_url(images.open(row, how["ranges"]), SHOWN_SIDE)}

    return Examples(np.arange(len(images.names)), read, show)


def _preprocessed(files: TransformersFiles, image: Image.Image) -> InputArray:
    return np.asarray(files.image_processor(image, return_tensors="np")["pixel_values"][0], np.float32)
