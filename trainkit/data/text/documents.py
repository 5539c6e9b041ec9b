"""A corpus's documents as one stream of text, a piece at a time: whole files, or the "text" fields of records."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from trainkit.base.errors import InputError
from trainkit.data.io.json_files import checked_text, field_of, json_lines
from trainkit.data.io.records import Record, file_format, parquet_records
from trainkit.data.io.text_files import MAX_LINE, open_text, refuse_nul

# Separates documents in the stream. It is a lone surrogate, which valid text never contains.
BREAK = "\ud800"
END_OF_TEXT = "<|endoftext|>"  # corpora often mark their own documents with it
PIECE = 1 << 19  # characters
_EXAMPLE = '{"text": "..."}'
_CHAT_FIELDS = ("messages", "conversations", "instruction", "completion", "chosen")

Span = tuple[int, int | None]  # characters from, and up to. None is the end.


def read_text(paths: Iterable[Path], encoding: str | None) -> Iterator[str]:
    """The files' text in pieces, with BREAK between documents. Line ends become "\\n"; empty documents are skipped."""
    pending: list[str] = []
    size = 0
    started = False
    for path in paths:
        for _, document in _documents(path, encoding):
            separator = BREAK if started else ""
            for piece in document:
                pending += (separator, piece)
                size += len(piece)
                separator = ""
                started = True
                if size >= PIECE:
                    yield "".join(pending)
                    pending = []
                    size = 0
    if pending:
        yield "".join(pending)


def within(pieces: Iterable[str], spans: Sequence[Span]) -> Iterator[str]:
    """The characters of a stream in these spans, which are in order. A gap between two becomes a BREAK."""
    position = 0
    number = 0
    last = BREAK  # that was yielded
    for piece in pieces:
        end = position + len(piece)
        while number < len(spans) and spans[number][0] < end:
            start, stop = spans[number]
            if part := piece[max(0, start - position) : None if stop is None else stop - position]:
                if start >= position and number and BREAK not in (last, part[0]):
                    yield BREAK
                yield part
                last = part[-1]
            if stop is None or stop > end:
                break
            number += 1
        if number == len(spans):
            return
        position = end


def document_lengths(path: Path, encoding: str | None, field: str | None) -> Iterator[tuple[int, str]]:
    """For each document that is not empty: its characters, and its record's value of `field` if one is named."""
    for record, document in _documents(path, encoding):
        if field and field not in record:
            raise InputError(f"data.group: a document of {path} has no field {field!r}. Use JSON Lines or Parquet.")
        if length := sum(map(len, document)):
            yield length, str(record[field]) if field and record[field] is not None else ""


def _documents(path: Path, encoding: str | None) -> Iterator[tuple[Record, Iterator[str]]]:
    stored_as = file_format(path)
    if stored_as == "parquet":
        return _text_fields(parquet_records(path), skips_nulls=True)
    if stored_as == "json" and _holds_documents(path, encoding):
        return _text_fields(json_lines(path, encoding, _EXAMPLE), skips_nulls=False)
    return iter([({}, _plain_pieces(path, encoding))])


def _holds_documents(path: Path, encoding: str | None) -> bool:
    """A .json file is itself a text, unless it is JSON Lines under that name, as in corpora such as C4."""
    if not path.name.lower().endswith((".json", ".json.gz")):
        return True
    with open_text(path, encoding) as file:
        first = file.readline(MAX_LINE).strip()
    return first.startswith("{") and first.endswith("}") and '"text"' in first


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


def _text_fields(records: Iterable[tuple[str, Record]], skips_nulls: bool) -> Iterator[tuple[Record, Iterator[str]]]:
    for place, record in records:
        chat_fields = [name for name in _CHAT_FIELDS if name in record]
        if chat_fields and "text" not in record:
            raise InputError(f'{place} has "{chat_fields[0]}" and no "text". For conversations, set data.kind=chat.')
        value = field_of(record, "text", place, _EXAMPLE)
        if value is None and skips_nulls:
            continue
        text = checked_text(value, "text", place).replace(END_OF_TEXT, BREAK)
        yield record, (text[start : start + PIECE] for start in range(0, len(text), PIECE))
