"""The texts that `predict` is given: plain lines, or a field of records."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trainkit.base.console import join_names
from trainkit.base.errors import InputError
from trainkit.config.data import DataConfig
from trainkit.config.load import absolute
from trainkit.data.encoder.conll import read_conll
from trainkit.data.encoder.dataset import as_list, field_among
from trainkit.data.encoder.entities import AnnotatedText
from trainkit.data.encoder.entity_files import WORD_FIELDS, is_conll
from trainkit.data.io.json_files import checked_text
from trainkit.data.io.records import Record, first_record_in, is_named_as_records, read_records
from trainkit.data.io.sources import gather
from trainkit.data.io.text_files import MAX_LINE, open_text, refuse_nul
from trainkit.data.table.table import cell_of

TEXTS_IN_A_PART = 1024
_ID_FIELDS = ("id", "_id", "doc_id", "docid", "uid", "uuid")


class InputText(NamedTuple):
    source: AnnotatedText
    id: str | None = None

    def origin(self) -> dict[str, Any]:
        """The start of its prediction."""
        return {"input": self.source.place} | ({} if self.id is None else {"ids": {"id": self.id}})


def texts_in_parts(given: Any, data: DataConfig, fields: Sequence[str]) -> Iterator[list[InputText]]:
    """`given` is a file, a folder or a glob, or a list of strings. Of a record, the first of `fields` is read."""
    if isinstance(given, list | tuple):
        texts = (_input_text(f"input {number}", text, "text") for number, text in enumerate(given))
    else:
        files = gather(absolute(str(given), Path.cwd()), "path")
        texts = (text for file in files for text in _read_file(file.path, file.name, data, fields))
    is_empty = True
    while part := list(itertools.islice(texts, TEXTS_IN_A_PART)):
        is_empty = False
        yield part
    if is_empty and not isinstance(given, list | tuple):
        raise InputError(f"{given} holds no text. Write one on each line, or records with the field {fields[0]!r}.")


def _read_file(path: Path, name: str, data: DataConfig, fields: Sequence[str]) -> Iterator[InputText]:
    def has_text(record: Record) -> bool:
        return field_among(record, fields) is not None

    if WORD_FIELDS[0] in fields and is_conll(path, data.encoding):
        yield from map(InputText, read_conll(path, data))
    elif is_named_as_records(path, name) or has_text(first_record_in(path, data.encoding, has_text)):
        for place, record in read_records(path, data.encoding, '{"text": "..."}', has_text):
            if (field := field_among(record, fields)) is None:
                raise InputError(
                    f"{place} has no field {fields[0]!r}, only {join_names(list(record), 12)}. "
                    "Name the one with the text, as in data.text=FIELD. A file of plain lines should end in .txt."
                )
            value = as_list(record[field]) if field in WORD_FIELDS else record[field]
            id_field = field_among(record, _ID_FIELDS)
            yield _input_text(place, value, field)._replace(id=cell_of(record[id_field]) if id_field else None)
    else:
        yield from _lines(path, data.encoding)


def _input_text(place: str, value: Any, field: str) -> InputText:
    if field in WORD_FIELDS and isinstance(value, list):
        return InputText(AnnotatedText.of_words(place, [checked_text(word, field, place) for word in value]))
    checked_text(value, field, place)  # its result has other line ends, and so other offsets
    return InputText(AnnotatedText(place, value))


def _lines(path: Path, encoding: str | None) -> Iterator[InputText]:
    """An empty line gets an answer too, so that answers and lines stay in step. Those at the end get none."""
    waiting = []
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), start=1):
            refuse_nul(line, path)
            if len(line) > MAX_LINE:
                raise InputError(f"{path}:{number} is longer than {MAX_LINE:,} characters. Split it.")
            waiting.append(InputText(AnnotatedText(f"{path}:{number}", line.removesuffix("\n"))))
            if line.strip():
                yield from waiting
                waiting = []
