"""From images to a model's inputs: standardised at one size, or through a pretrained backbone's own preprocessing."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath, PurePosixPath
from typing import Any, Self, cast

import numpy as np
from PIL import Image

from trainkit.base.console import say
from trainkit.base.errors import InputError
from trainkit.config.data import DataConfig
from trainkit.config.load import absolute
from trainkit.data.examples import Examples, InputArray
from trainkit.data.image.augment import Augmentation, resized
from trainkit.data.image.class_folders import is_person
from trainkit.data.image.image_files import data_url, thumbnail
from trainkit.data.image.images import ImageArray, ImageFiles, channel_statistics, read_images
from trainkit.data.image.label_table import labels_from_table
from trainkit.data.image.whole_picture import preprocessed
from trainkit.data.io.sources import SPLIT_NAMES, gather
from trainkit.data.order import Indices
from trainkit.data.preprocessor import FitOptions, Preprocessor, RawExamples, SplitFiles, Warn
from trainkit.data.relations import Relations, repeating
from trainkit.data.splits import Hashes, content_hashes
from trainkit.data.table.rows import RawRows
from trainkit.data.table.table import Table
from trainkit.data.transformers_files import TransformersFiles

FOLDER = "folder"  # as data.group: the folder that an image is in, below that of its class
SHOWN_SIDE = 384  # pixels, of a photo on the dashboard or in a report


@dataclass(frozen=True)
class RawImages(RawExamples):
    images: ImageArray | ImageFiles
    data: DataConfig
    split: str = "test"
    label_rows: RawRows | None = None  # if a table gives the labels, and not the images' folders

    @property
    def origin(self) -> str:
        return self.images.origin

    @property
    def places(self) -> list[str]:
        return self.images.names

    @property
    def labels(self) -> list[str]:
        if self.label_rows:
            return self.label_rows.labels
        labels = self.images.labels
        if labels is None:
            raise InputError(
                f"{self.origin} has no labels. Name its IDX label file in data.labels (for `eval`, --labels)."
            )
        if "" in labels:
            raise InputError(
                f"{self.places[labels.index('')]} is in no class's folder. Move it into one, "
                "or give a table of file names and labels as data.labels (for `eval`, --labels)."
            )
        if {label.lower() for label in labels} <= SPLIT_NAMES.keys():
            raise InputError(
                f"The folders in {self.origin} are splits and not classes. Name one, and set data.val_path to another."
            )
        return labels

    def label_table(self) -> RawRows:
        table = Table(self.origin, "", {"label": "label"}, {"label": self.labels}, self.places)
        return self.label_rows or RawRows(table, self.data.model_copy(update={"label": "label"}))

    def single_labels(self, known: Sequence[str] = ()) -> list[str]:
        return self.label_rows.single_labels(known) if self.label_rows else self.labels

    def missing_labels(self, known: Sequence[str] = ()) -> list[int]:
        return self.label_rows.missing_labels(known) if self.label_rows else []

    def note_label_spellings(self) -> None:
        if self.label_rows:
            self.label_rows.note_label_spellings()

    def hashes(self) -> Hashes:
        return content_hashes(map(str.__add__, self.images.hashes(), self.labels))

    def part(self, rows: Sequence[int]) -> Self:
        return replace(self, images=self.images.select(rows), label_rows=self.label_rows and self.label_rows.part(rows))

    def joined(self, other: Self) -> Self:
        if type(self.images) is not type(other.images) or bool(self.label_rows) != bool(other.label_rows):
            raise InputError(f"{self.origin} and {other.origin} store their images or labels in different ways.")
        label_rows = self.label_rows and other.label_rows and self.label_rows.joined(other.label_rows)
        return replace(self, images=self.images.joined(cast(Any, other.images)), label_rows=label_rows)

    @cached_property
    def relations(self) -> Relations:
        of_table = self.label_rows.relations if self.label_rows else Relations()
        name, groups = of_table.group_name, of_table.groups
        if not name and isinstance(self.images, ImageFiles):
            paths = [PurePosixPath(file.name) for file in self.images.sources]
            folders = [path.parent.name if len(path.parts) > 1 + (not self.label_rows) else "" for path in paths]
            are_people = all(map(is_person, set(folders)))
            if self.data.group == FOLDER or (are_people and not self.data.group):
                name, groups = FOLDER, repeating(folders)
        return Relations(name, groups, self.images.copies())

    def check_named_columns(self) -> None:
        if self.data.group in (None, FOLDER):
            return
        if not self.label_rows:
            raise InputError(
                f"data.group is {self.data.group}, and no table of labels has such a column. Give one as data.labels. "
                f"For images in folders such as ill/anna/1.jpg, set data.group={FOLDER}."
            )
        self.label_rows.check_named_columns()


@dataclass(frozen=True, kw_only=True)
class PixelPreprocessor(Preprocessor[RawImages]):
    """What the two preprocessors of images share."""

    unit = "image"
    file_kind = "image"

    shape: list[int]  # channels, height, width
    ranges: dict[str, list[float]]  # see `pixel_ranges`

    @classmethod
    def read_to_fit(cls, files: SplitFiles, data: DataConfig) -> RawImages:
        images = read_images(files.inputs, files.labels, files.split, data.class_level or 1)
        if not (files.labels and isinstance(images, ImageFiles)):
            return RawImages(images, data, files.split)
        table = labels_from_table(images.sources, files.labels, data)
        label, *_ = table.names.values()
        return RawImages(images, data, files.split, RawRows(table, data.model_copy(update={"label": label})))

    def read(self, files: SplitFiles, data: DataConfig) -> RawImages:
        return self.read_to_fit(files, data)

    def read_inputs(self, location: str, data: DataConfig) -> Iterator[tuple[Self, RawImages]]:
        yield self, self.read(SplitFiles("test", gather(absolute(location, Path.cwd()), "path")), data)

    def from_values(self, values: Sequence[Any], places: list[str]) -> RawImages:
        """Each is a path, or a file that is open."""
        return RawImages(ImageFiles("the inputs", places, None, values, []), DataConfig())

    def is_slow(self, data: DataConfig) -> bool:
        return bool(data.augment or self.pretrained)

    def describe(self) -> str:
        return f"images of {' x '.join(map(str, self.shape))}"

    def _show(self, images: ImageArray | ImageFiles, row: int) -> dict[str, Any]:
        """A file is named with two folders, which are often its split and its class."""
        name = PurePath(images.names[row])
        file = "/".join(name.parts[-3:]) if isinstance(images, ImageFiles) else name.name
        return {"image": data_url(images.open(row, self.ranges), SHOWN_SIDE), "file": file}

    def as_seen(self, inputs: InputArray) -> Image.Image:
        """One of the model's inputs as a picture, with its standardisation undone."""
        mean, std = (np.reshape(values, (-1, 1, 1)) for values in self.statistics())
        levels = ((inputs * std + mean) * 255).round().clip(0, 255).astype(np.uint8)
        return Image.fromarray(levels.transpose(1, 2, 0) if len(levels) == 3 else levels[0]).convert("RGB")

    @abstractmethod
    def statistics(self) -> tuple[list[float], list[float]]:
        """The mean and the deviation of each channel, by which it is standardised."""

    def form(self) -> dict[str, Any]:
        return {"row": None, "columns": None, "image": self.shape}

    def learnt_from_data(self, is_whole: bool) -> list[str]:
        return ["the pixels' range"] if self.ranges and is_whole else []


@dataclass(frozen=True, kw_only=True)
class ImagePreprocessor(PixelPreprocessor):
    dtype: str  # of the training images' pixels
    white: int
    mean: list[float]  # of each channel, with white at 1
    std: list[float]

    @classmethod
    def fit(cls, raw: RawImages, options: FitOptions) -> Self:
        images = raw.images
        size = raw.data.image_size
        ranges = {}
        if isinstance(files := images, ImageFiles):
            ranges = dict(files.fit_ranges())
            images = files.at_shape(files.common_shape(size, ranges), lambda row: files.open(row, ranges), ranges)
        assert isinstance(images, ImageArray)
        shape = list(images.pixels.shape[1:])
        if size:
            images.require_shape([shape[0], size[0], size[-1]])
        if raw.data.standardise is False:
            mean, std = [0.0] * shape[0], [1.0] * shape[0]
        else:
            mean, std = channel_statistics(images, options.rows)
        return cls(shape=shape, ranges=ranges, dtype=images.pixels.dtype.name, white=images.white, mean=mean, std=std)

    def encode(self, raw: RawImages, warn: Warn = say) -> Examples:
        images = self.resized(raw.images, raw.split) if isinstance(raw.images, ImageFiles) else raw.images
        images.require_shape(self.shape)
        # Arrays of the training data's type are on its scale, however dark this particular file is.
        white = self.white if images.pixels.dtype.name == self.dtype else images.white
        mean = np.array(self.mean, np.float32)[:, None, None]
        std = np.array(self.std, np.float32)[:, None, None]

        def read(rows: Indices, seeds: Sequence[int] = ()) -> InputArray:
            pixels = images.pixels[rows] / np.float32(white)
            for number, seed in enumerate(seeds):
                augmented = Augmentation(raw.data.augment or [], seed)(pixels[number])
                pixels[number] = resized(augmented, *pixels.shape[2:])
            return np.asarray((pixels - mean) / std, np.float32)

        def show(row: int) -> dict[str, Any]:
            if isinstance(raw.images, ImageFiles):
                return self._show(raw.images, row)
            return {"image": thumbnail(images.pixels[row], white), "file": PurePath(images.names[row]).name}

        return Examples(np.arange(len(images.names)), read, show)

    def statistics(self) -> tuple[list[float], list[float]]:
        return self.mean, self.std

    def resized(self, files: ImageFiles, split: str) -> ImageArray:
        return files.at_shape(self.shape, lambda row: files.open(row, self.ranges), self.ranges)

    def learnt_from_data(self, is_whole: bool) -> list[str]:
        statistics = ["the pixels' mean and deviation"] if any(self.mean) else []
        return statistics + super().learnt_from_data(is_whole)

    def byte_images(self) -> dict[str, Any] | None:
        return {"shape": self.shape, "mean": self.mean, "std": self.std} if self.dtype == "uint8" else None


@dataclass(frozen=True, kw_only=True)
class BackbonePreprocessor(PixelPreprocessor):
    """Its images are decoded when a batch needs them, since the backbone starts from the whole image."""

    @classmethod
    def fit(cls, raw: RawImages, options: FitOptions) -> Self:
        assert options.pretrained
        return replace(cls.of_backbone(options.pretrained), ranges=dict(raw.images.fit_ranges()))

    @classmethod
    def of_backbone(cls, pretrained: TransformersFiles) -> Self:
        wide, tall = (preprocessed(pretrained, Image.new("RGB", size)) for size in ((96, 64), (64, 96)))
        if wide.shape != tall.shape:
            raise InputError("This model's image processor gives images of differing sizes, which cannot form a batch.")
        return cls(shape=list(wide.shape), ranges={}, pretrained=pretrained)

    def encode(self, raw: RawImages, warn: Warn = say) -> Examples:
        images = raw.images
        pretrained = self.pretrained
        assert pretrained
        if isinstance(images, ImageFiles) and raw.split != "test":
            images.require_readable(self.ranges)
        pretrained.image_processor  # noqa: B018 (loaded here, and not in several threads at once)

        def read(rows: Indices, seeds: Sequence[int] = ()) -> InputArray:
            inputs = []
            for number, row in enumerate(rows.tolist()):
                image = images.open(row, self.ranges)
                if seeds:
                    image = self._augmented(image, Augmentation(raw.data.augment or [], seeds[number]))
                inputs.append(preprocessed(pretrained, image))
            return np.stack(inputs)

        return Examples(np.arange(len(images.names)), read, lambda row: self._show(images, row))

    def statistics(self) -> tuple[list[float], list[float]]:
        assert self.pretrained
        black, white = (
            preprocessed(self.pretrained, Image.new("RGB", (64, 64), one))[:, 0, 0] for one in ("black", "white")
        )
        return (-black / (white - black)).tolist(), (1 / (white - black)).tolist()

    def _augmented(self, image: Image.Image, augment: Augmentation) -> Image.Image:
        image = image.reduce(max(1, min(image.size) // (2 * max(self.shape))))  # a photo's full size is slow
        pixels = augment(np.asarray(image, np.float32).transpose(2, 0, 1))
        return Image.fromarray(pixels.transpose(1, 2, 0).clip(0, 255).round().astype(np.uint8))
