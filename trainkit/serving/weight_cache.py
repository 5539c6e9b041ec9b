"""A worker's disk cache: one file per tensor, named by its hash, and verified on arrival and on each load."""

import os
import re
import secrets
import time
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from trainkit.base import files
from trainkit.base.errors import TrainkitError
from trainkit.base.hashing import sha256_file
from trainkit.hub.weights import Weights

UNUSED_FOR = 30 * 86400  # seconds, after which a file is deleted


class WeightCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._arriving = folder / f"{files.UNFINISHED}{secrets.token_hex(4)}"  # workers may share the folder
        files.make_folder(folder)
        for path in folder.iterdir():
            is_partial = path.name.startswith(files.UNFINISHED)
            with suppress(OSError):
                is_ours = is_partial or re.fullmatch(r"[0-9a-f]{64}\.safetensors", path.name)
                if is_ours and time.time() - path.stat().st_mtime > (86400 if is_partial else UNUSED_FOR):
                    path.unlink()

    def has(self, sha256: str) -> bool:
        if not (path := self._path(sha256)).is_file() or sha256_file(path) != sha256:
            return False
        os.utime(path)
        return True

    def read(self, sha256: str) -> Tensor:
        return Weights.in_files(self._path(sha256))["tensor"]

    def add(self, sha256: str, start: int, size: int, chunk: bytes) -> None:
        """Chunks come in order, one file after another."""
        with self._arriving.open("ab" if start else "wb") as file:
            file.write(chunk)
        if start + len(chunk) == size:
            if sha256_file(self._arriving) != sha256:
                raise TrainkitError("A tensor does not match its hash. Have the model's files changed on the head?")
            # No fsync: a partly written file fails its hash check, and is sent again.
            files.rename(self._arriving, self._path(sha256), durable=False)

    def _path(self, sha256: str) -> Path:
        if not re.fullmatch(r"[0-9a-f]{64}", sha256):
            raise TrainkitError("The head names a tensor by something that is not a SHA-256 hash.")
        return self._folder / f"{sha256}.safetensors"
