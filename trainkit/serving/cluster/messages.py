"""The messages between a head and its workers. The format is internal: both ends need the same version.

The payload of a message is a tensor as safetensors bytes, or part of a file.
"""

import functools
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from trainkit.base.errors import InputError, TrainkitError
from trainkit.web import framing

VERSION = 5
PATH = "/api/join"
TOKEN = "SECRET_TOKEN"  # the environment variable
REFUSED = 4000  # the WebSocket close code for a worker that should not reconnect

Header = dict[str, Any]


class BadMessage(TrainkitError):
    pass


def pack(header: Header, payload: bytes = b"") -> bytes:
    return framing.pack({"version": VERSION, **header}, payload)


def unpack(message: bytes | str | None) -> tuple[Header, bytes]:
    try:
        header, payload = framing.unpack(message if isinstance(message, bytes) else b"")
        version = header["version"]
    except (InputError, KeyError):
        raise BadMessage("The other end does not speak trainkit's protocol.") from None
    if version != VERSION:
        raise BadMessage("The head and the worker have different versions of trainkit. Install the same on both.")
    return header, bytes(payload)


def to_bytes(tensor: Tensor) -> bytes:
    return _safetensors_header(tensor.shape, tensor.dtype) + tensor.cpu().flatten().view(torch.uint8).numpy().tobytes()


@functools.lru_cache(256)
def _safetensors_header(shape: torch.Size, dtype: torch.dtype) -> bytes:
    """The safetensors header. Cached, because building it at every hop would take 3% of a token's time."""
    skeleton = torch.empty(shape, dtype=dtype)
    return safetensors.torch.save({"tensor": skeleton})[: -skeleton.nbytes]


def to_tensor(content: bytes) -> Tensor:
    try:
        return safetensors.torch.load(content)["tensor"]
    except (safetensors.SafetensorError, KeyError):
        raise BadMessage("A tensor arrived damaged.") from None
