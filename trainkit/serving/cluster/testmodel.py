"""The test model, which checks a cluster with no download, and the JSON routes by which any node holds and runs it."""

import math
import re
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from fastapi import FastAPI
from numpy.typing import NDArray
from pydantic import BaseModel, Field
from starlette.responses import Response

from trainkit.base import units
from trainkit.base.errors import InputError
from trainkit.web.app import reply

Array = NDArray[np.float32]
MAX_BODY = 32 << 20  # bytes of JSON: a 512 x 512 matrix takes 5 MB
MAX_SHARDS = 1000
MAX_BYTES = 256_000_000


class Numbers(BaseModel):
    data: Any
    shape: list[Annotated[int, Field(ge=0, le=2**24)]] | None = Field(None, max_length=8)

    def array(self) -> Array:
        try:
            with np.errstate(over="ignore"):
                array = np.array(self.data).astype(np.float32, casting="same_kind")
        except (TypeError, ValueError, OverflowError):
            raise InputError("data should be nested lists of numbers, all of one shape.") from None
        if not np.isfinite(array).all() or not array.size:
            raise InputError("data should hold numbers, and all of them finite.")
        if self.shape is not None and math.prod(self.shape) != array.size:
            raise InputError(f"data holds {array.size:,} numbers, which does not fit the shape {self.shape}.")
        return array if self.shape is None else array.reshape(self.shape)


class Shard(Numbers):
    name: str = Field(pattern=r"^[A-Za-z0-9_./-]{1,200}$")
    dtype: str = Field("float32", max_length=40)  # it is held as float32, whatever this says


class Shards:
    def __init__(self) -> None:
        self.held: dict[str, Array] = {}

    def store(self, name: str, array: Array) -> None:
        held = self.held | {name: array}
        if len(held) > MAX_SHARDS or sum(shard.nbytes for shard in held.values()) > MAX_BYTES:
            raise InputError(f"A node holds {MAX_SHARDS:,} shards and {units.size(MAX_BYTES)} at most.")
        self.held = held

    def forward(self, x: Array) -> Array:
        """Apply each stored layer, in numeric order, as relu(x W + b)."""
        held = self.held
        found = [(int(match[1]), name) for name in held if (match := re.fullmatch(r"layer_(\d+)_weight", name))]
        for _, name in sorted(found):
            weight = held[name]
            bias = held.get(name.replace("weight", "bias"), np.zeros(weight.shape[-1:], np.float32))
            if weight.ndim != 2 or x.shape[-1:] != weight.shape[:1] or bias.shape != weight.shape[1:]:
                raise InputError(f"{name} has the shape {weight.shape}, its bias {bias.shape} and its input {x.shape}.")
            if x.size // len(weight) * weight.shape[1] > 2**24:
                raise InputError(f"The output of {name} would be too large. Send fewer rows.")
            with np.errstate(all="ignore"):
                x = np.maximum(x @ weight + bias, np.float32(0))
        if not np.isfinite(x).all():
            raise InputError("The output is not finite.")
        return x


def layer(number: int, width: int) -> dict[str, Array]:
    rng = np.random.default_rng([number, width])
    weight = rng.standard_normal((width, width), np.float32) * np.float32(math.sqrt(2 / width))
    return {f"layer_{number}_weight": weight, f"layer_{number}_bias": rng.standard_normal(width, np.float32) / 10}


def from_text(text: str, width: int) -> Array:
    return np.array([[ord(character) / 128 for character in text[:width].ljust(width, "\0")]], np.float32)


def as_json(array: Array) -> dict[str, Any]:
    return {"output": array.tolist(), "shape": list(array.shape)}


def add_node_routes(app: FastAPI, status: Callable[[], dict[str, Any]]) -> None:
    shards = Shards()

    @app.get("/api/status")
    @app.post("/api/status")
    async def node_status() -> Response:
        return reply(status() | {"shards": list(shards.held)})

    @app.post("/api/store_shard")
    def store_shard(shard: Shard) -> Response:
        shards.store(shard.name, shard.array())
        return reply({"success": True, "shard": shard.name})

    @app.post("/api/clear_shards")
    async def clear_shards() -> Response:
        shards.held = {}
        return reply({"success": True})

    @app.post("/api/forward")
    def forward(numbers: Numbers) -> Response:
        return reply(as_json(shards.forward(numbers.array())))
