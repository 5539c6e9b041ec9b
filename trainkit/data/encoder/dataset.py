"""A config's files of entities or of pairs, before they are read, and what the readers of both share."""

import ast
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from trainkit.base.console import join_names
from trainkit.base.errors import InputError, suggestion
from trainkit.config.data import DataConfig
from trainkit.config.schema import Config
from trainkit.data.choose_split import KeptSplit
from trainkit.data.io.records import Record
from trainkit.data.io.sources import Sources
from trainkit.data.splits import split_revision
from trainkit.data.table.table import cell_of, column_key
from trainkit.data.transformers_files import TransformersFiles


@dataclass(frozen=True)
class EncoderData:
    sources: Sources
    revision: str
    pretrained: TransformersFiles
    assets: Mapping[str, bytes]  # that its run or its job already has
    split: KeptSplit | None
    is_new: bool


def read_encoder_data(config: Config, sources: Sources, assets: Mapping[str, bytes], is_new: bool) -> EncoderData:
    pretrained = TransformersFiles.from_assets(assets)
    assert pretrained
    revision = split_revision(sources, config.data)
    return EncoderData(sources, revision, pretrained, assets, KeptSplit.from_assets(assets), is_new)


def field_among(record: Record, names: Iterable[str]) -> str | None:
    """The first of these fields that the record has, as the record spells it."""
    spellings = {column_key(name): name for name in record}
    return next((spellings[key] for key in map(column_key, names) if key in spellings), None)


def named_field(record: Record, name: str, key: str, place: str) -> str:
    """`key` is the config's key that names it."""
    if (found := field_among(record, [name])) is None:
        near = suggestion(name, record, "Is it")
        raise InputError(f"{key}: {place} has no field {name!r}.{near} It has {join_names(list(record), 12)}.")
    return found


def group_of(record: Record, data: DataConfig, place: str) -> str:
    return cell_of(record[named_field(record, data.group, "data.group", place)]) if data.group else ""


def as_list(value: Any) -> Any:
    """A CSV file's cell holds a list as JSON or as Python prints it. Any other value is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, RecursionError, TypeError):
                return parse(value.strip())
    return value


def spelling_of(text: str) -> str:
    """What two copies of a text have in common."""
    return " ".join(text.casefold().split())
