"""Reviewed samples: JSON Lines of `input`, `label` and `reviewed`, as a model's inputs and targets."""

import hashlib
import json
import os
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainkit.base import units
from trainkit.base.errors import InputError, suggestion
from trainkit.data.examples import Targets
from trainkit.data.io.json_files import field_of, json_lines
from trainkit.tasks.predictor import Predictor

EXAMPLE = '{"input": "photos/17.png", "label": "cat", "reviewed": true}'
MAX_BYTES = 2_000_000_000  # of inputs in one file of samples, as the model takes them

Inputs = NDArray[np.float32]


@dataclass(frozen=True)
class Samples:
    inputs: Inputs
    targets: Targets  # a row for each example, of the shape and type that the head gives
    has_folds: bool = False  # their last input names the member of an ensemble that holds them out

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: Any) -> "Samples":
        return Samples(self.inputs[rows], self.targets[rows], self.has_folds)

    def __add__(self, other: "Samples") -> "Samples":
        inputs = np.concatenate([self.inputs, other.inputs])
        return Samples(inputs, np.concatenate([self.targets, other.targets]), self.has_folds or other.has_folds)

    def hashes(self) -> list[str]:
        """The same in any fold."""
        return list(map(key_of, np.pad(self.inputs[:, :-1], [(0, 0), (0, 1)]) if self.has_folds else self.inputs))

    def in_folds_of(self, others: "Samples") -> tuple["Samples", NDArray[np.bool_]]:
        """Those that are among `others` get the folds that they have there. Also returns which have one."""
        if not self.has_folds:
            return self, np.zeros(len(self), bool)
        folds = dict(zip(others.hashes(), others.inputs[:, -1], strict=True))
        inputs = self.inputs.copy()
        inputs[:, -1] = [folds.get(key, 0) for key in self.hashes()]
        return Samples(inputs, self.targets, True), inputs[:, -1] > 0

    def among(self, hashes: Container[str]) -> NDArray[np.bool_]:
        return np.array([key in hashes for key in self.hashes()], bool)

    def last_of_each(self) -> "Samples":
        """Keep the last sample of each input. The result is sorted by key, whatever the file's order."""
        rows = {key: row for row, key in enumerate(self.hashes())}
        return self[[rows[key] for key in sorted(rows)]]


def key_of(example: Inputs) -> str:
    """An input is identified by the hash of its tensor, so a renamed file is the same sample."""
    return hashlib.sha256(example.tobytes()).hexdigest()[:32]


def read_samples(path: Path, predictor: Predictor, encoding: str | None = None) -> tuple[Samples, int]:
    """The reviewed samples, and how many others there are. A later line on the same input replaces an earlier one."""
    if not path.is_file():
        raise InputError(f"There is no file at {path}. It should be JSON Lines, each like {EXAMPLE}.")
    bytes_per_input = 4 * int(np.prod(predictor.info["shapes"]["input_shape"]))
    lines = {}
    for place, record in json_lines(path, encoding, EXAMPLE):
        given = field_of(record, "input", place, EXAMPLE)
        is_reviewed = record.get("reviewed")
        if is_reviewed is not None and type(is_reviewed) is not bool:
            raise InputError(f'{place}: "reviewed" is {is_reviewed!r:.40}. Write true or false, with no quotes.')
        if is_reviewed is None and (near := suggestion("reviewed", record.keys() - {"reviewed"}, "Is it")):
            raise InputError(f'{place} has no "reviewed" field.{near}')
        label = field_of(record, "label", place, EXAMPLE) if is_reviewed else None
        if is_reviewed and label is None:
            raise InputError(f"{place} is reviewed, and has no label. Give it one.")
        lines[json.dumps(given, sort_keys=True)] = (place, given, label)
        if len(lines) * bytes_per_input > MAX_BYTES:
            raise InputError(f"{path} comes to more than {units.size(MAX_BYTES)} of inputs. Learn it in parts.")
    reviewed = [(place, given, label) for place, given, label in lines.values() if label is not None]
    if not reviewed:
        return no_samples(predictor), len(lines)
    places, inputs, labels = map(list, zip(*reviewed, strict=True))
    targets = predictor.head.encode(labels, places)
    samples = replace(no_samples(predictor), inputs=encoded(predictor, inputs, places, path.parent), targets=targets)
    return samples, len(lines) - len(reviewed)


def no_samples(predictor: Predictor) -> Samples:
    """Empty arrays of the model's shapes and types."""
    inputs = np.zeros((0, *predictor.info["shapes"]["input_shape"]), np.float32)
    return Samples(inputs, predictor.head.encode([], []), has_folds=bool(predictor.config.model.members))


def sample_files(path: Path, encoding: str | None) -> list[Path]:
    """A file of samples, and the images that it names."""
    inputs = (record.get("input") for _, record in json_lines(path, encoding, EXAMPLE))
    images = (path.parent / given for given in inputs if isinstance(given, str))
    return [path, *filter(os.path.isfile, images)]


def encoded(predictor: Predictor, inputs: Sequence[Any], places: list[str], folder: Path) -> Inputs:
    """Image paths, relative to `folder`, or a table's rows, as the model takes them."""
    if isinstance(inputs, str | Mapping) or not inputs:
        raise InputError("Give a list of inputs: image paths, or a table's rows.")
    if predictor.preprocessor.file_kind:
        inputs = [_image_path(given, folder, place) for given, place in zip(inputs, places, strict=True)]
    return predictor.preprocessor.encode_values(inputs, places)


def _image_path(given: Any, folder: Path, place: str) -> Path:
    if not isinstance(given, str | os.PathLike) or "\0" in str(given):
        raise InputError(f"{place}: this model reads images, so the input should be an image's path.")
    spellings = [Path(given), Path(str(given).replace("\\", "/"))]  # the second, if it was written on Windows
    for spelling in spellings:
        for path in (folder / spelling.expanduser(), spelling):
            if os.path.isfile(path):  # noqa: PTH113 (Path raises on a long name)
                return path
    raise InputError(f"{place}: there is no image at {folder / given}.")
