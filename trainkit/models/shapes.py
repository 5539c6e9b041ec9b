"""The sizes that the data decides for a model. Every checkpoint stores them."""

import math
from collections.abc import Mapping
from typing import Any

# `vocab_size` and `context` for text. Otherwise `input_shape`, and `classes` or `outputs`; and
# `are_binary` if each output is a yes or a no of its own; and for a positive, long-tailed number, its
# `relative_spread`: the deviation over the mean.
Shapes = Mapping[str, Any]


def output_size(shapes: Shapes) -> int:
    return int(shapes["classes"] if "classes" in shapes else shapes["outputs"])


def initial_bias(shapes: Shapes) -> float:
    """Of the outputs. Binary ones start at about two yeses an example, or the first steps would only learn "no"."""
    return -math.log(max(1, output_size(shapes) / 2 - 1)) if shapes.get("are_binary") else 0.0
