"""Runs of format 1. Their own data must give the very examples that it gave then, or they could not resume exactly.

Each class here is one of today's, with what was done otherwise then.
"""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from trainkit.base.files import read_json
from trainkit.config.data import DataConfig
from trainkit.config.schema import Config
from trainkit.data.chat.chat_tokens import ChatEncoder
from trainkit.data.chat.conversations import Conversation, checked_messages
from trainkit.data.chat.dataset import ChatData, ExampleMaker, prepare_chats
from trainkit.data.chat.template import Message
from trainkit.data.format2 import Images, read_first_sheet
from trainkit.data.image.image_files import opened
from trainkit.data.image.images import ImageArray, ImageFiles
from trainkit.data.io.csv_files import CsvFile
from trainkit.data.io.records import Record
from trainkit.data.io.sources import Sources
from trainkit.data.io.text_files import open_text
from trainkit.data.preprocessor import Preprocessor, SplitFiles
from trainkit.data.table.columns import AnyColumn, CategoryColumn, NumberColumn
from trainkit.data.table.numbers import Notation
from trainkit.data.table.preprocessor import TablePreprocessor
from trainkit.data.table.rows import RawRows, read_rows
from trainkit.data.table.table import Table, tidy
from trainkit.data.table.table_files import reader_of, table_from_csv
from trainkit.data.text import prompting as promptings
from trainkit.data.text import tokenizer as tokenizers
from trainkit.data.text.corpus import TextData, prepare_text
from trainkit.data.text.prompting import Prompting
from trainkit.data.text.tokenizer import Tokenizer


def preprocessor_of(stored: Mapping[str, Any]) -> Preprocessor[Any]:
    """From the `preprocessing` in a labels.json of schema 1."""
    if "columns" not in stored:
        return _Images.from_json({**stored, "ranges": {}}, None)
    columns: list[AnyColumn] = [
        _Number(kind="number", **column) if "mean" in column else _Category(kind="category", **column)
        for column in stored["columns"]
    ]
    return _Table(columns=columns, ids=[], encoding="dense", notation=_Notation(None, ""))


def prompting_of(assets: Mapping[str, bytes]) -> Prompting | None:
    """None unless they have a prompting.json of schema 1."""
    content = assets.get(promptings.FILE)
    if content is None or json.loads(content).get("schema") != 1:
        return None
    return _Prompting.from_bytes(content)


def language_data(config: Config, sources: Sources, assets: Mapping[str, bytes]) -> TextData | ChatData | None:
    """The text or the conversations that a language model goes on training on. None for a model of another format."""
    prompting = prompting_of(assets)
    if prompting is None:
        return None
    tokenizer = Tokenizer(assets[tokenizers.FILE].decode())
    if config.data.kind == "chat":
        return prepare_chats(config, sources, tokenizer, prompting, _ExampleMaker)
    return prepare_text(config, sources, tokenizer, prompting)


def data_keys_of(export: Path) -> dict[str, str]:
    """For a plain export whose config.json does not name its data."""
    preprocessing = read_json(export / "labels.json").get("preprocessing")
    if not preprocessing:
        return {"kind": "text"}
    return {"kind": "table", "label": "label"} if "columns" in preprocessing else {"kind": "images"}


class _Prompting(Prompting):
    schema = 1  # so that a resumed run's checkpoints stay in this format

    @property
    def text_prefix(self) -> list[int]:
        """Only a prompt gets the prefix."""
        return []


class _ChatEncoder(ChatEncoder):
    def check_reply(self, messages: Sequence[Message], tools: Any) -> None:
        """An empty reply is trained on, and the template may leave out any field."""


class _ExampleMaker(ExampleMaker):
    version = 1
    encoder_class = _ChatEncoder

    def _conversations(self, record: Record, place: str) -> tuple[Conversation, ...]:
        """Messages go to the template as they are: weights and tool calls are not interpreted."""
        if "messages" in record and not self._are_pairs:
            return (Conversation(checked_messages(record["messages"], place), record.get("tools")),)
        return super()._conversations(record, place)


class _Number(NumberColumn):
    """It has no unit."""

    def plain_number(self, cell: str) -> str | None:
        return cell


class _Category(CategoryColumn):
    """Each spelling is a category."""

    def matcher(self) -> Callable[[str], int | None]:
        return {category: index for index, category in enumerate(self.categories)}.get

    def loose_forms(self) -> dict[str, int]:
        return {}


class _Notation(Notation):
    """Nothing of the training file was recorded."""

    def usual_mark(self, table: Table, cells: Collection[str]) -> str | None:
        return None if table.delimiter == ";" or any("," in cell for cell in cells) else "point"


class _Rows(RawRows):
    """Each spelling is a class."""

    def single_labels(self, known: Sequence[str] = ()) -> list[str]:
        return self.labels


class _Table(TablePreprocessor):
    def read(self, files: SplitFiles, data: DataConfig) -> RawRows:
        read = None if files.split == "test" else _read_every_row
        return _Rows(read_rows(files.inputs, data, [data.label], read), data)


def _read_every_row(path: Path, data: DataConfig, wanted: Collection[str]) -> Table:
    """Rows of totals stay, and so do rows that stray quotes join."""
    if reader_of(path):
        return read_first_sheet(path, data, wanted)
    with open_text(path, data.encoding) as text:
        return table_from_csv(_CsvFile(path, text, tidy), data, wanted)


class _CsvFile(CsvFile):
    def refuse_open_quote(self, line: int) -> None:
        """The rest of the file is the row's last cell."""


@dataclass(frozen=True, kw_only=True)
class _Images(Images):
    def resized(self, files: ImageFiles, split: str) -> ImageArray:
        if split == "test":
            return super().resized(files, split)
        return files.at_shape(self.shape, lambda row: _open_image(files.files[row]), "format 1")


def _open_image(file: Path | IO[bytes]) -> Image.Image:
    """Of integer pixels the upper 8 of 16 bits are read, and transparency is always on white."""
    with opened(file) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
