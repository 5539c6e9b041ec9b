"""What a head and a worker say to each other. It is internal: both ends must have the same version of it.

A message is the length of a JSON header, that header, and a payload: a tensor as safetensors bytes, or part of a file.
"""

import functools
import json
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from trainkit.base.errors import TrainkitError

VERSION = 2
PATH = "/api/join"
TOKEN = "SECRET_TOKEN"  # the environment variable
REFUSED = 4000  # the code with which a head closes on a worker that should not try again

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
        raise BadMessage("The other end does not speak trainkit's messages.") from None
    if version != VERSION:
        raise BadMessage("The head and the worker have different versions of trainkit. Install the same on both.")
    return header, message[end:]


def to_bytes(tensor: Tensor) -> bytes:
    return _opening(tensor.shape, tensor.dtype) + tensor.flatten().view(torch.uint8).numpy().tobytes()


@functools.lru_cache(256)
def _opening(shape: torch.Size, dtype: torch.dtype) -> bytes:
    """What safetensors puts before the numbers. Writing it anew at every hop would be 3% of a token's time."""
    blank = torch.empty(shape, dtype=dtype)
    return safetensors.torch.save({"tensor": blank})[: -blank.nbytes]


def to_tensor(content: bytes) -> Tensor:
    try:
        return safetensors.torch.load(content)["tensor"]
    except (safetensors.SafetensorError, KeyError):
        raise BadMessage("A tensor arrived damaged.") from None
