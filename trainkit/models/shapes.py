"""The sizes that the data decides for a model. Every checkpoint stores them."""

from collections.abc import Mapping
from typing import Any

# `vocab_size` and `context` for text. Otherwise `input_shape`, and `classes` or `outputs`.
Shapes = Mapping[str, Any]


def output_size(shapes: Shapes) -> int:
    return int(shapes["classes"] if "classes" in shapes else shapes["outputs"])
