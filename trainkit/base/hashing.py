"""SHA-256 of files and of plain values."""

import hashlib
import json
from pathlib import Path
from typing import Any


def sha256_file(path: str | Path) -> str:
    """The file's SHA-256 in lower-case hex. It is read in chunks, so the file may be of any size."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sha256_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def sha256_json(value: Any) -> str:
    """Equal values give equal hashes, whatever the order of their keys."""
    return sha256_bytes(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def sealed(record: dict[str, Any]) -> dict[str, Any]:
    """The record with `seal`, the hash of its other keys. A stored record is intact if `record == sealed(record)`."""
    rest = {name: value for name, value in record.items() if name != "seal"}
    return rest | {"seal": sha256_json(rest)}
