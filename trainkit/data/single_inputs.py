"""A classifier's inputs one by one, from rows given as objects or from single pictures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from trainkit.base.errors import InputError, suggestion
from trainkit.data import image_files
from trainkit.data.csv_text import Table, column_key, tidy
from trainkit.data.images import Images
from trainkit.data.labelled import Processor, encode_inputs


def encoded(
    inputs: Sequence[Mapping[str, Any] | Path | IO[bytes]], places: list[str], processor: Processor
) -> NDArray[np.float32]:
    how = processor.preprocessing
    raw: Table | Images
    if "columns" in how:
        names = {column["name"]: column["name"] for column in how["columns"]}
        rows = [_cells(row, list(names), place) for row, place in zip(inputs, places, strict=True)]
        raw = Table("the inputs", ",", names, {key: [row[key] for row in rows] for key in names}, places)
    else:
        files: Any = inputs
        raw = Images(
            "the inputs", np.stack([image_files.read_image(one, how["shape"]) for one in files]), 255, None, places
        )
    return encode_inputs(raw, processor, None).inputs(np.arange(len(inputs)))


def _cells(row: Any, names: list[str], place: str) -> dict[str, str]:
    if not isinstance(row, Mapping):
        raise InputError(f"{place}: this model reads rows, so the input should be an object with {', '.join(names)}.")
    by_key = {column_key(str(name)): value for name, value in row.items()}
    if missing := [key for key in names if key not in by_key]:
        near = suggestion(missing[0], map(str, row), "Is it")
        raise InputError(f"{place} has no column {missing[0]}.{near} For a missing value, write null.")
    return {key: "" if by_key[key] is None else tidy(str(by_key[key])) for key in names}
