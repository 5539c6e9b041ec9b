"""Opening a file of text: plain or gzipped, in its encoding."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from trainkit.base.encodings import encoding_of
from trainkit.base.errors import InputError

MAX_LINE = 20_000_000  # characters in one line of JSON Lines or CSV


def refuse_nul(text: str, path: Path) -> None:
    if "\0" in text:
        raise InputError(
            f"{path} holds NUL bytes. If it is UTF-16 with no byte-order mark, set data.encoding=utf-16-le (or -be). "
            "If it is not text, leave it out with a glob such as 'folder/*.txt'; token bins need data.kind=tokens."
        )


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """A file's content, unpacked if it is gzipped, whatever its name."""
    with path.open("rb") as file:
        packed = file.peek(2).startswith(b"\x1f\x8b")
        try:
            yield io.BufferedReader(gzip.GzipFile(fileobj=file)) if packed else file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{path} is a damaged or incomplete gzip file ({error}). Fetch it again.") from None


@contextmanager
def open_text(path: Path, declared: str | None) -> Iterator[IO[str]]:
    with open_bytes(path) as file:
        encoding = encoding_of(file.read(4), declared)
        file.seek(0)
        try:
            with io.TextIOWrapper(file, encoding) as text:
                yield text
        except UnicodeError:
            raise InputError(
                f"{path}:{_first_bad_line(path, encoding)} is not {encoding.removesuffix('-sig').upper()} text. "
                "Name its encoding, as in data.encoding=cp1252, or save it as UTF-8. "
                "If it is another kind of file in a folder of data, move it out, or give a glob."
            ) from None


def small_text(path: Path) -> str:
    """The whole text of a settings file."""
    with open_text(path, None) as file:
        text = file.read(MAX_LINE + 1)
    if len(text) > MAX_LINE:
        raise InputError(f"{path} is larger than 20 MB. Is it the right file?")
    return text


def _first_bad_line(path: Path, encoding: str) -> int:
    line = 1
    with open_bytes(path) as file, io.TextIOWrapper(file, encoding, errors="replace") as text:
        try:
            while piece := text.read(1 << 19):
                good, bad, _ = piece.partition("\ufffd")
                line += good.count("\n")
                if bad:
                    break
        except UnicodeError:  # "utf-16" refuses a stream that has no byte-order mark
            pass
    return line
