"""Reading text files as one stream, a piece at a time: plain or gzipped, whole files or JSON Lines."""

import gzip
import io
import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from trainkit.base.encodings import encoding_of
from trainkit.base.errors import InputError, suggestion
from trainkit.data.io.parquet import is_parquet, parquet_records

# Separates documents in the stream. It is a lone surrogate, which valid text never contains.
BREAK = "\ud800"
END_OF_TEXT = "<|endoftext|>"  # corpora often mark their own documents with it
PIECE = 1 << 19  # characters
MAX_LINE = 20_000_000  # characters in one line of JSON Lines
_CHAT_FIELDS = ("messages", "conversations", "instruction", "completion", "chosen")


def read_text(paths: Iterable[Path], encoding: str | None) -> Iterator[str]:
    """The files' text in pieces, with BREAK between documents. Line ends become "\\n"; empty documents are skipped."""
    pending: list[str] = []
    size, started = 0, False
    for path in paths:
        for document in _documents(path, encoding):
            separator = BREAK if started else ""
            for piece in document:
                pending += (separator, piece)
                size, separator, started = size + len(piece), "", True
                if size >= PIECE:
                    yield "".join(pending)
                    pending, size = [], 0
    if pending:
        yield "".join(pending)


def between(pieces: Iterable[str], start: int, stop: int | None) -> Iterator[str]:
    """The characters of a stream from `start` up to `stop`."""
    position = 0
    for piece in pieces:
        if stop is not None and position >= stop:
            return
        if part := piece[max(0, start - position) : None if stop is None else stop - position]:
            yield part
        position += len(piece)


def _documents(path: Path, encoding: str | None) -> Iterator[Iterator[str]]:
    if is_parquet(path) or _is_json_lines(path, encoding):
        for text in _text_fields(path, encoding):
            yield (text[start : start + PIECE] for start in range(0, len(text), PIECE))
    else:
        yield _plain_pieces(path, encoding)


def _is_json_lines(path: Path, encoding: str | None) -> bool:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix == ".json":  # corpora such as C4 are JSON Lines under this name
        with open_text(path, encoding) as file:
            first = file.readline(MAX_LINE).strip()
        return first.startswith("{") and first.endswith("}") and '"text"' in first
    return suffix in (".jsonl", ".ndjson")


def _plain_pieces(path: Path, encoding: str | None) -> Iterator[str]:
    with open_text(path, encoding) as file:
        held = ""  # the start of what may be an end-of-text mark
        while piece := file.read(PIECE):
            refuse_nul(piece, path)
            piece = (held + piece).replace(END_OF_TEXT, BREAK)
            start = piece.rfind("<", -len(END_OF_TEXT))
            cut = start if start >= 0 and END_OF_TEXT.startswith(piece[start:]) else len(piece)
            if cut:
                yield piece[:cut]
            held = piece[cut:]
        if held:
            yield held


def json_lines(path: Path, encoding: str | None, example: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each line's location (`path:line`) and its object. `example` shows what a line should look like."""
    shape = f"Each line should be one object, like {example}."
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), start=1):
            place = f"{path}:{number}"
            if len(line) > MAX_LINE:
                raise InputError(f"{place} is longer than {MAX_LINE:,} characters. Split the document.")
            refuse_nul(line, path)
            if not (line := line.lstrip("\ufeff").strip()):  # joined files leave a byte-order mark inside
                continue
            if number == 1 and line[0] == "[" and line[1:].lstrip()[:1] in ("", "{"):
                raise InputError(
                    f"{place} starts one JSON array, and not JSON Lines. {shape} `jq -c '.[]'` converts it."
                )
            try:
                record = json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{place} is not valid JSON ({getattr(error, 'msg', 'too deep')}). {shape}") from None
            if not isinstance(record, dict):
                raise InputError(f"{place} is not an object. {shape}")
            yield place, record


def field_of(record: dict[str, Any], name: str, place: str, example: str) -> Any:
    if name not in record:
        near = suggestion(name, record, "Is it")
        raise InputError(f'{place} has no "{name}" field.{near} Each line should be one object, like {example}.')
    return record[name]


def checked_text(text: Any, name: str, place: str) -> str:
    """A JSON value that should be text, with "\\n" for its line ends."""
    if not isinstance(text, str):
        raise InputError(f'{place}: "{name}" is {json.dumps(text)[:40]}, not a string.')
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place} holds a lone surrogate, {text[error.start]!a}. Fix or remove it.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _text_fields(path: Path, encoding: str | None) -> Iterator[str]:
    example, is_table = '{"text": "..."}', is_parquet(path)
    for place, record in parquet_records(path) if is_table else json_lines(path, encoding, example):
        if "text" not in record and (name := next((one for one in _CHAT_FIELDS if one in record), None)):
            raise InputError(f'{place} has "{name}" and no "text". For conversations, set data.kind=chat.')
        if (text := field_of(record, "text", place, example)) is not None or not is_table:
            yield checked_text(text, "text", place).replace(END_OF_TEXT, BREAK)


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
        if len(text := file.read(MAX_LINE + 1)) > MAX_LINE:
            raise InputError(f"{path} is larger than 20 MB. Is it the right file?")
    return text


def _first_bad_line(path: Path, encoding: str) -> int:
    line = 1
    with open_bytes(path) as file, io.TextIOWrapper(file, encoding, errors="replace") as text:
        try:
            while piece := text.read(PIECE):
                good, bad, _ = piece.partition("\ufffd")
                line += good.count("\n")
                if bad:
                    break
        except UnicodeError:  # "utf-16" refuses a stream that has no byte-order mark
            pass
    return line
