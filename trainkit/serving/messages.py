"""The messages between a head and its workers. The format is internal: both ends need the same version.

A message is the length of a JSON header, that header, and a payload: a tensor as safetensors bytes, or part of a file.
"""

import functools
import json
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from trainkit.base.errors import TrainkitError

VERSION = 3
PATH = "/api/join"
TOKEN = "SECRET_TOKEN"  # the environment variable
REFUSED = 4000  # the WebSocket close code for a worker that should not reconnect

Header = dict[str, Any]


class BadMessage(TrainkitError):
    pass


def pack(header: Header, payload: bytes = b"") -> bytes:
    text = json.dumps({"version": VERSION, **header}).encode()
    return len(text).to_bytes(4, "little") + text + payload


def unpack(message: bytes | str | None) -> tuple[Header, bytes]:
    try:
        if not isinstance(message, bytes):
            raise ValueError
        end = 4 + int.from_bytes(message[:4], "little")
        header = json.loads(message[4:end])
        version = header["version"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise BadMessage("The other end does not speak trainkit's protocol.") from None
    if version != VERSION:
        raise BadMessage("The head and the worker have different versions of trainkit. Install the same on both.")
    return header, message[end:]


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
