"""A model's inputs one by one, from rows given as objects or from single images."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from trainkit.base.console import join_names, say
from trainkit.base.errors import InputError, suggestion
from trainkit.config.changes import flatten
from trainkit.config.data import DataConfig
from trainkit.data.image import image_files
from trainkit.data.image.images import ImageFiles, Images
from trainkit.data.labelled import Processor, RawInputs, encode_inputs
from trainkit.data.table.table import Table, cell_of, column_key


def encoded(
    inputs: Sequence[Mapping[str, Any] | Path | IO[bytes]],
    places: list[str],
    processor: Processor,
    warn: Callable[[str], None] = say,
) -> NDArray[np.float32]:
    raw: RawInputs
    if processor.columns:
        names = {column["name"]: column["name"] for column in processor.columns}
        rows = [_cells(row, list(names), place) for row, place in zip(inputs, places, strict=True)]
        raw = Table("the inputs", "", names, {key: [row[key] for row in rows] for key in names}, places)
    else:
        files: Any = inputs
        shape, ranges = processor.preprocessing["shape"], processor.preprocessing.get("ranges", {})
        if processor.pretrained:
            raw = ImageFiles("the inputs", files, None, places, ranges)
        else:
            pixels = np.stack([image_files.read_image(one, shape, ranges) for one in files])
            raw = Images("the inputs", pixels, 255, None, places)
    return encode_inputs(raw, processor, DataConfig(), warn).inputs(np.arange(len(inputs)))


def _cells(row: Any, names: list[str], place: str) -> dict[str, str]:
    if not isinstance(row, Mapping):
        raise InputError(
            f"{place}: this model reads rows, so the input should be an object with {join_names(names, 30)}."
        )
    by_key = {column_key(name): value for name, value in flatten(row).items()}
    if missing := [key for key in names if key not in by_key]:
        near = suggestion(missing[0], map(str, row), "Is it")
        raise InputError(f"{place} has no column {missing[0]}.{near} For a missing value, write null.")
    return {key: cell_of(by_key[key]) for key in names}
