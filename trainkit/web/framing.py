"""Packed messages: four bytes with the length of a JSON header, that header, and a payload."""

import json
import struct
from typing import Any

from trainkit.base.errors import InputError
from trainkit.base.files import json_object

MAX_HEADER = 1 << 20  # bytes


def pack_header(header: dict[str, Any]) -> bytes:
    """Padded with spaces, so that the numbers after it are aligned and need no copy."""
    text = json.dumps(header, allow_nan=False).encode()
    text += b" " * (-(len(text) + 4) % 8)
    return struct.pack("<I", len(text)) + text


def pack(header: dict[str, Any], *parts: bytes | memoryview) -> bytes:
    return b"".join([pack_header(header), *parts])


def unpack(message: bytes | bytearray) -> tuple[dict[str, Any], memoryview]:
    if len(message) < 4:
        raise InputError("A packed message starts with the four bytes of its header's length, and this is shorter.")
    (length,) = struct.unpack_from("<I", message)
    if length > min(MAX_HEADER, len(message) - 4):
        raise InputError(f"The packed message declares a header of {length:,} bytes, beyond its size or the limit.")
    return json_object(message[4 : 4 + length], "The packed message's header"), memoryview(message)[4 + length :]
