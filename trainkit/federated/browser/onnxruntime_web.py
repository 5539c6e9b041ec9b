"""onnxruntime-web, which the coordinator serves to tabs: from its cache, or from a folder that the owner names."""

import tarfile
from pathlib import Path
from typing import Any

from trainkit.base.errors import InputError, TrainkitError, first_line
from trainkit.data.io.cache import cached
from trainkit.data.io.download import download

VERSION = "1.31.1"
SHA256 = "bdccdb9fbb9ab537247c0c734e9b1d2b1b338b4f2a09faa58f0dc1cfa27c312c"  # of the package's archive
URL = f"https://registry.npmjs.org/onnxruntime-web/-/onnxruntime-web-{VERSION}.tgz"
FILES = {
    "ort.wasm.min.mjs": "text/javascript",
    "ort-wasm-simd-threaded.mjs": "text/javascript",
    "ort-wasm-simd-threaded.wasm": "application/wasm",
}


def in_folder(folder: Path) -> Path:
    """The folder with the runtime's files: this one, or its dist/."""
    for candidate in (folder, folder / "dist"):
        if all((candidate / name).is_file() for name in FILES):
            return candidate.absolute()
    raise InputError(f"{folder} lacks {' or '.join(FILES)}. They are in the npm package onnxruntime-web@{VERSION}.")


def downloaded() -> Path:
    def build(folder: Path) -> dict[str, Any]:
        with tarfile.open(download(URL, "path", SHA256)) as archive:
            for name in FILES:
                content = archive.extractfile(f"package/dist/{name}")
                assert content
                (folder / name).write_bytes(content.read())
        return {}

    try:
        return cached("onnxruntime-web", SHA256, build)[0]
    except TrainkitError as error:
        raise InputError(
            f"The coordinator could not fetch onnxruntime-web. {first_line(error).partition(' The file has')[0]} "
            "Its owner can name a folder that holds it, with --onnxruntime-web."
        ) from None
