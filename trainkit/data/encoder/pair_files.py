"""Reading pairs of texts that match, with any hard negatives."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trainkit.base import units
from trainkit.base.console import join_names, say
from trainkit.base.errors import InputError
from trainkit.config.data import DataConfig
from trainkit.data.encoder.dataset import as_list, field_among, group_of, named_field
from trainkit.data.io.json_files import checked_text
from trainkit.data.io.records import Record, read_records
from trainkit.data.io.sources import SourceFile
from trainkit.data.table.table import cell_of, column_key

QUERY_FIELDS = ("anchor", "query", "question", "sentence1", "question1", "text1", "text_a")
DOCUMENT_FIELDS = (
    *("positive", "pos", "positives", "positive_passages", "positive_ctxs"),
    *("passage", "document", "context", "answer", "sentence2", "question2", "text2", "text_b"),
)
_NEGATIVE_FIELD = re.compile(r"(hard_)?neg(ative)?s?(_?\d+|_passages|_ctxs)?")
_VERDICT_FIELDS = ("label", "score", "is_duplicate", "similarity", "similarity_score", "relevance", "gold_label")
_VERDICTS = re.compile(r"-?[\d.]+|true|false|yes|no|entailment|neutral|contradiction|(not_)?(duplicate|relevant)")
_EXAMPLE = '{"anchor": "How do I pay?", "positive": "We take cards."}'


class Pair(NamedTuple):
    place: str
    query: str
    document: str
    negatives: tuple[str, ...] = ()
    group: str = ""


def read_pairs(files: list[SourceFile], data: DataConfig) -> list[Pair]:
    pairs = [pair for file in files for pair in _read_file(file.path, data)]
    if not pairs:
        raise InputError(f"{files[0].path} holds no pair. Each line should be one object, like {_EXAMPLE}.")
    return pairs


def _read_file(path: Path, data: DataConfig) -> Iterator[Pair]:
    wanted = data.text or QUERY_FIELDS
    records = list(read_records(path, data.encoding, _EXAMPLE, lambda record: bool(field_among(record, wanted))))
    if not records:
        return
    fields = {name: value for _, record in reversed(records) for name, value in record.items()}
    query, document, *negatives = _fields(records[0][1] | fields, data, records[0][0])
    if not data.text:
        _refuse_verdicts(records, field_among(fields, _VERDICT_FIELDS), query, document)
        further = f", with {join_names(negatives, 4)} as hard negatives" if negatives else ""
        say(f"note   In {path.name}, each {query} should find its {document}{further}. data.text changes that.")
    incomplete = []
    for place, record in records:
        queries, documents = (_texts(record.get(name), name, place) for name in (query, document))
        wrong = tuple(text for name in negatives for text in _texts(record.get(name), name, place))
        group = group_of(record, data, place)
        incomplete += [] if queries and documents else [place]
        yield from (Pair(place, one, other, wrong, group) for one in queries for other in documents)
    if incomplete:
        amount = units.plural(len(incomplete), "record")
        say(f"note   Skipping {amount} with no {query} or no {document}, such as {incomplete[0]}.")


def _fields(fields: Record, data: DataConfig, place: str) -> list[str]:
    """The query's, the document's, and those of the negatives."""
    if data.text and len(data.text) < 2:
        raise InputError(
            'data.text should name the fields of the query and its document, as in "data.text=[title,body]".'
        )
    if data.text:
        return [named_field(fields, name, "data.text", place) for name in data.text]
    query, document = field_among(fields, QUERY_FIELDS), field_among(fields, DOCUMENT_FIELDS)
    if not (query and document):
        raise InputError(
            f"{place} has the fields {join_names(list(fields), 12)}. It needs two texts that match, like {_EXAMPLE}. "
            'Or name its fields, as in "data.text=[title,body]". A CSV file needs a header.'
        )
    return [query, document, *(name for name in fields if _NEGATIVE_FIELD.fullmatch(column_key(name)))]


def _refuse_verdicts(records: list[tuple[str, Record]], field: str | None, query: str, document: str) -> None:
    """A file of scored pairs has some that do not match, and training would pull those together too."""
    values = {cell_of(record.get(field or "")).casefold() for _, record in records} - {""}
    if len(values) > 1 and all(map(_VERDICTS.fullmatch, values)):
        raise InputError(
            f"{records[0][0]} has a {field}, with values such as {join_names(sorted(values), 4)}, so some pairs may "
            f'not match. Keep only those that do. If all do, say so with "data.text=[{query},{document}]".'
        )


def _texts(value: Any, name: str, place: str) -> list[str]:
    """A field holds a text, or a list of them. Each may be an object with a `text`, as in DPR's files."""
    listed = as_list(value)
    is_list = isinstance(listed, list) and (listed is value or all(isinstance(item, str) for item in listed))
    items = [item.get("text", item) if isinstance(item, dict) else item for item in (listed if is_list else [value])]
    texts = (checked_text(item, name, place) for item in items if item is not None)
    return [text for text in texts if text.strip()]
