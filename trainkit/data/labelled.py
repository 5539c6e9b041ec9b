"""Labelled data, from tables or images: reading it, splitting it, and the preprocessing that a checkpoint stores."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainkit.base.console import say
from trainkit.base.errors import InputError
from trainkit.base.files import check_schema, json_bytes
from trainkit.base.hashing import sha256_bytes, sha256_json
from trainkit.config.data import DataConfig
from trainkit.config.schema import Config
from trainkit.data.examples import Examples
from trainkit.data.image import preprocessor as image_inputs
from trainkit.data.image.image_files import is_image_file
from trainkit.data.image.images import ImageFiles, Images, channel_statistics, read_images
from trainkit.data.image.pixel_ranges import fit_ranges
from trainkit.data.io.sources import SPLIT_NAMES, SourceFile, Sources, fingerprint
from trainkit.data.order import Indices
from trainkit.data.splits import Hashes, content_hashes, split_by_hash, split_rows
from trainkit.data.table import columns
from trainkit.data.table.columns import Column, notation_of
from trainkit.data.table.spellings import NO_NAME, note_spellings, usual_spellings
from trainkit.data.table.table import Table
from trainkit.data.table.table_files import read_table
from trainkit.data.text import preprocessor as text_inputs
from trainkit.data.transformers_files import TransformersFiles

FILE = "labels.json"
SCHEMA = 2

RawInputs = Table | Images | ImageFiles


@dataclass(frozen=True)
class Processor:
    """All that turns a user's files into a model's inputs, and its outputs into names."""

    labels: list[str]  # the classes, if there are any
    preprocessing: dict[str, Any]  # a table's `columns`; or images' `shape`, scale, `mean` and `std`
    pretrained: TransformersFiles | None = None  # its image processor or its tokenizer

    @property
    def columns(self) -> list[Column]:
        """Empty for images."""
        return list(self.preprocessing.get("columns", []))

    @property
    def is_first_release(self) -> bool:
        return bool(self.columns) and notation_of(self.preprocessing) is None

    @staticmethod
    def from_assets(assets: Mapping[str, bytes]) -> "Processor":
        check_schema(record := json.loads(assets[FILE]), SCHEMA, Path(FILE))
        return Processor(record["labels"], record["preprocessing"], TransformersFiles.from_assets(assets))

    def to_bytes(self) -> bytes:
        schema = SCHEMA if {"notation", "ranges"} & self.preprocessing.keys() else 1
        return json_bytes({"schema": schema, "labels": self.labels, "preprocessing": self.preprocessing})


@dataclass(frozen=True)
class RawExamples:
    """As the files have them."""

    inputs: RawInputs
    labels: list[str]  # empty if they are only to be predicted

    @property
    def places(self) -> list[str]:
        """For each, its file and line, or its file's name."""
        return self.inputs.places if isinstance(self.inputs, Table) else self.inputs.names


@dataclass(frozen=True)
class LabelledData:
    config: DataConfig
    sources: Sources
    raw: RawExamples  # of data.path
    processor: Processor | None  # the one that the model already has
    pretrained: TransformersFiles | None = None
    fewest_rows: int = 1  # that must share a table's value for the preprocessing to store it

    @property
    def revision(self) -> str:
        hashes = {key: fingerprint(files) for key, files in self.sources.items()}
        return sha256_json([hashes, self.config.held_out])

    def split(self, strata: list[str]) -> tuple[Indices, Indices]:
        """The training and the validation rows, each with its share of every stratum."""
        return split_rows(strata, self.config, self.sources, self.hashes)

    def hashes(self) -> Hashes:
        """Of each example's cells, file or pixels."""
        if isinstance(inputs := self.raw.inputs, Table):
            return content_hashes(
                map(json.dumps, zip(*(inputs.cells[key] for key in sorted(inputs.cells)), strict=True))
            )
        if files := self._image_files():
            contents = [file.sha256 for file in files]
        else:
            assert isinstance(inputs, Images)
            contents = [sha256_bytes(image.tobytes()) for image in inputs.pixels]
        return content_hashes(map(str.__add__, contents, self.raw.labels))

    def validation_part(self) -> "LabelledData":
        """The validation examples, read as if there were no others. The split must be by hash, or a given one.

        They were not chosen to be public, so what is fitted on them leaves out the rarest and most extreme values.
        """
        is_pretrained = bool(self.pretrained)
        if val_files := self.sources.get("val_path"):
            inputs = _read(self.config, val_files, self.sources.get("val_labels"), "val", None, is_pretrained)
        else:
            rows = split_by_hash(self.hashes(), self.config.val_fraction)[1].tolist()
            if files := self._image_files():
                inputs = _read(self.config, [files[row] for row in rows], None, "train", None, is_pretrained)
            else:
                assert not isinstance(self.raw.inputs, ImageFiles)
                inputs = self.raw.inputs.select(rows)
        return replace(self, raw=RawExamples(inputs, _labels(inputs, self.config, None)), fewest_rows=3)

    def read_with(self, processor: Processor) -> "LabelledData":
        raw = read_labelled(self.config, self.sources["path"], self.sources.get("labels"), "train", processor)
        return replace(self, raw=raw, processor=processor)

    def _image_files(self) -> list[SourceFile]:
        """One for each example, or none if the examples are not image files."""
        return [file for file in self.sources["path"] if is_image_file(file.name)]

    def fit_preprocessing(
        self, train_rows: Indices, table_encoding: str, context: int, is_sample: bool
    ) -> dict[str, Any]:
        if isinstance(inputs := self.raw.inputs, Table):
            if table_encoding == "tokens":
                return text_inputs.fit_text(inputs, self.config, context)
            return columns.fit_columns(inputs, train_rows, self.config, table_encoding, is_sample, self.fewest_rows)
        if self.pretrained:
            is_deep = isinstance(inputs, Images) and inputs.pixels.dtype != np.uint8
            arrays = zip(inputs.names, inputs.pixels, strict=True) if isinstance(inputs, Images) and is_deep else ()
            return image_inputs.backbone_preprocessing(self.pretrained, inputs.ranges or fit_ranges(arrays))
        assert isinstance(inputs, Images)
        form = {"shape": list(inputs.pixels.shape[1:]), "dtype": inputs.pixels.dtype.name, "white": inputs.white}
        form["ranges"] = inputs.ranges or {}
        if self.config.standardise is False:
            return form | {"mean": [0.0] * inputs.pixels.shape[1], "std": [1.0] * inputs.pixels.shape[1]}
        return form | channel_statistics(inputs, train_rows)


def read_labelled_data(config: Config, sources: Sources, assets: Mapping[str, bytes], is_new: bool) -> LabelledData:
    processor = Processor.from_assets(assets) if FILE in assets else None
    pretrained = TransformersFiles.from_assets(assets)
    if pretrained and (config.data.image_size or config.data.standardise is not None):
        raise InputError("A pretrained model has its own preprocessing. Remove data.image_size and data.standardise.")
    inputs = _read(config.data, sources["path"], sources.get("labels"), "train", processor, bool(pretrained))
    raw = RawExamples(inputs, _labels(inputs, config.data, processor))
    return LabelledData(config.data, sources, raw, processor, pretrained)


def read_labelled(
    data: DataConfig,
    files: list[SourceFile],
    label_files: list[SourceFile] | None,
    split: str,
    processor: Processor,
) -> RawExamples:
    inputs = _read(data, files, label_files, split, processor, bool(processor.pretrained))
    return RawExamples(inputs, _labels(inputs, data, processor))


def read_unlabelled(data: DataConfig, files: list[SourceFile], processor: Processor) -> RawExamples:
    wanted = [column["name"] for column in processor.columns]
    return RawExamples(_read(data, files, None, "test", processor, bool(processor.pretrained), wanted), [])


def _read(
    data: DataConfig,
    files: list[SourceFile],
    label_files: list[SourceFile] | None,
    split: str,
    processor: Processor | None,
    is_pretrained: bool,
    wanted_columns: Sequence[str] = (),
) -> RawInputs:
    if data.kind == "images":
        preprocessing = processor.preprocessing if processor else None
        return read_images(files, label_files, split, preprocessing, data.image_size, is_pretrained)
    if image := next((file.path for file in files if is_image_file(file.path.name)), None):
        raise InputError(f"{image} is an image, and with data.kind table a model reads rows. Give it a table.")
    is_old_run = processor is not None and processor.is_first_release and split in ("train", "val")
    return read_table([file.path for file in files], data, wanted_columns or [data.label], as_first_release=is_old_run)


def _labels(raw: RawInputs, data: DataConfig, processor: Processor | None) -> list[str]:
    if isinstance(raw, Table):
        return _table_labels(raw, data, processor)
    if raw.labels is None:
        raise InputError(f"{raw.origin} has no labels. Name its IDX label file in data.labels (for `eval`, --labels).")
    if "" in raw.labels:
        raise InputError(f"{raw.names[raw.labels.index('')]} is in no class's folder. Move it into one.")
    if {label.lower() for label in raw.labels} <= SPLIT_NAMES.keys():
        raise InputError(
            f"The folders in {raw.origin} are splits and not classes. Name one, and set data.val_path to another."
        )
    return raw.labels


def _table_labels(table: Table, data: DataConfig, processor: Processor | None) -> list[str]:
    """Each in its commonest spelling."""
    cells = table.cells[table.key_of(data.label, "data.label")]
    distinct = set(cells)
    are_codes = all(re.fullmatch("[A-Z]{2,5}", cell) for cell in distinct) and len(distinct) > 2  # as in EU, NA, SA
    named = {*(data.not_missing or []), *(processor.labels if processor else []), *(["NA"] if are_codes else [])}
    markers = NO_NAME | {marker.casefold() for marker in data.missing or []}
    if missing := {cell for cell in distinct if cell.casefold() in markers and not (cell and cell in named)}:
        rows = [row for row, cell in enumerate(cells) if cell in missing]
        others = f", and neither have {len(rows) - 1:,} more rows" if len(rows) > 1 else ""
        as_class = (
            f" If {cells[rows[0]]!r} is a class, add data.not_missing=[{cells[rows[0]]}]." if cells[rows[0]] else ""
        )
        raise InputError(
            f"{table.places[rows[0]]} has no {data.label}{others}. Fill it in or remove the row.{as_class}"
        )
    if processor and processor.is_first_release:
        return cells
    usual = usual_spellings(cells)
    if not processor and len(usual) < len(cells) / 2:
        note_spellings(usual, "The label")
        if are_codes and "NA" in usual:
            say(f"The label NA is read as a class, like the other codes in {data.label}.")
    return [usual[cell] for cell in cells]


def encode_inputs(
    raw: RawInputs, processor: Processor, data: DataConfig, warn: Callable[[str], None] = say
) -> Examples:
    how, pretrained = processor.preprocessing, processor.pretrained
    if isinstance(raw, Table):
        table, keys = raw, [column["name"] for column in processor.columns]
        return Examples(
            np.arange(len(table.places)),
            text_inputs.encode_text(raw, how, pretrained, warn)
            if pretrained
            else columns.encode_columns(raw, how, data, warn),
            lambda row: {"row": {table.names[key]: table.cells[key][row] for key in keys}},
        )
    if pretrained:
        return image_inputs.for_backbone(raw, how, pretrained)
    assert isinstance(raw, Images)
    return image_inputs.standardised(raw, how)
