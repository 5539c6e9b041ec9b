"""Tables and images in runs of format 2. For an exact resume, their files must give the examples that they gave."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainkit.config.data import DataConfig
from trainkit.data.image.preprocessor import BackbonePreprocessor, ImagePreprocessor, PixelPreprocessor, RawImages
from trainkit.data.io.records import file_format
from trainkit.data.io.sources import is_later_image_format
from trainkit.data.preprocessor import Preprocessor, SplitFiles
from trainkit.data.table.preprocessor import TablePreprocessor
from trainkit.data.table.rows import RawRows, RowPreprocessor, read_rows
from trainkit.data.table.spreadsheets import read_sheets
from trainkit.data.table.summary_rows import without_summary_rows
from trainkit.data.table.table import Table
from trainkit.data.table.table_files import read_every_row
from trainkit.data.text.preprocessor import TextPreprocessor
from trainkit.data.transformers_files import TransformersFiles


def preprocessor_of(stored: Mapping[str, Any], pretrained: TransformersFiles | None) -> Preprocessor[Any]:
    """From the `preprocessing` in a labels.json of schema 2."""
    if "columns" not in stored:
        return (_Backbone if pretrained else Images).from_json(stored, pretrained)
    return (_Texts if pretrained else _Table).from_json(stored, pretrained)


def read_first_sheet(path: Path, data: DataConfig, wanted: Collection[str]) -> Table:
    """Of a workbook only one sheet, in which a merged cell has its value once. Any other file is read as today."""
    if file_format(path) != "spreadsheet":
        return read_every_row(path, data, wanted)
    return next(read_sheets(path, data, wanted, fills_merged_cells=False))


def _read_file(path: Path, data: DataConfig, wanted: Collection[str]) -> Table:
    """Any cell that no earlier row has was enough to set a row of totals apart."""
    return without_summary_rows(read_first_sheet(path, data, wanted), stands_out=lambda _cell, _above: True)


class _Rows(RowPreprocessor):
    def read(self, files: SplitFiles, data: DataConfig) -> RawRows:
        return RawRows(read_rows(files.inputs, data, [data.label], None if files.split == "test" else _read_file), data)


@dataclass(frozen=True, kw_only=True)
class _Table(_Rows, TablePreprocessor):
    pass


@dataclass(frozen=True, kw_only=True)
class _Texts(_Rows, TextPreprocessor):
    pass


class _Pixels(PixelPreprocessor):
    def read(self, files: SplitFiles, data: DataConfig) -> RawImages:
        inputs = [file for file in files.inputs if files.split == "test" or not is_later_image_format(file.name)]
        return super().read(replace(files, inputs=inputs), data)


@dataclass(frozen=True, kw_only=True)
class Images(_Pixels, ImagePreprocessor):
    pass


@dataclass(frozen=True, kw_only=True)
class _Backbone(_Pixels, BackbonePreprocessor):
    pass
