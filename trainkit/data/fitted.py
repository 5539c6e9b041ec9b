"""labels.json: all that is fitted on labelled data, beside the model's weights. Every checkpoint holds a copy."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trainkit.base.errors import InputError
from trainkit.base.files import check_schema, json_bytes
from trainkit.data import format1, format2
from trainkit.data.image.preprocessor import BackbonePreprocessor, ImagePreprocessor
from trainkit.data.preprocessor import Preprocessor
from trainkit.data.table.preprocessor import TablePreprocessor
from trainkit.data.text.preprocessor import TextPreprocessor
from trainkit.data.transformers_files import TransformersFiles

FILE = "labels.json"
SCHEMA = 3

# By data.kind: for a model of trainkit's or the user's, and for a pretrained one that transformers builds.
_PREPROCESSORS: dict[str, tuple[type[Preprocessor[Any]], type[Preprocessor[Any]]]] = {
    "table": (TablePreprocessor, TextPreprocessor),
    "images": (ImagePreprocessor, BackbonePreprocessor),
}


def preprocessor_for(data_kind: str, pretrained: TransformersFiles | None) -> type[Preprocessor[Any]]:
    own, for_pretrained = _PREPROCESSORS[data_kind]
    return for_pretrained if pretrained else own


def data_kind_of(preprocessing: Mapping[str, Any]) -> str:
    return "table" if "columns" in preprocessing else "images"


@dataclass(frozen=True)
class NumericTarget:
    name: str
    mean: float
    std: float
    unit: str = ""
    lowest: float | None = None  # that a prediction can be: 0, if no training value is negative

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value not in ("", None)}


@dataclass(frozen=True)
class Fitted:
    preprocessor: Preprocessor[Any]
    labels: list[str] = field(default_factory=list)  # the names of the model's outputs, if they have any
    target: NumericTarget | None = None

    @staticmethod
    def from_assets(assets: Mapping[str, bytes]) -> "Fitted":
        check_schema(record := json.loads(assets[FILE]), SCHEMA, Path(FILE))
        pretrained = TransformersFiles.from_assets(assets)
        try:
            stored = record["preprocessing"]
            if record["schema"] == 1:
                preprocessor = format1.preprocessor_of(stored)
            elif record["schema"] == 2:
                preprocessor = format2.preprocessor_of(stored, pretrained)
            else:
                preprocessor = preprocessor_for(data_kind_of(stored), pretrained).from_json(stored, pretrained)
            target = NumericTarget(**stored["target"]) if "target" in stored else None
            return Fitted(preprocessor, record["labels"], target)
        except (KeyError, TypeError, ValidationError):
            raise InputError(f"The model's {FILE} is damaged. Restore it from a copy, or export again.") from None

    def to_json(self) -> dict[str, Any]:
        target = {"target": self.target.to_json()} if self.target else {}
        return {"labels": self.labels, "preprocessing": self.preprocessor.to_json() | target}

    def to_bytes(self) -> bytes:
        """Only for what has just been fitted. A stored file is passed on as it is, so that it keeps its version."""
        return json_bytes({"schema": SCHEMA, **self.to_json()})
