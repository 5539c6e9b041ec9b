"""Reading texts with entities: records with spans, records with tokens and tags, and CoNLL files."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trainkit.base import units
from trainkit.base.console import join_names, say
from trainkit.base.errors import InputError
from trainkit.config.data import DataConfig
from trainkit.data.encoder.conll import looks_like_conll, read_conll
from trainkit.data.encoder.dataset import as_list, field_among, group_of, named_field
from trainkit.data.encoder.entities import AnnotatedText, Entity
from trainkit.data.io.json_files import checked_text
from trainkit.data.io.parquet_files import class_names
from trainkit.data.io.records import Record, file_format, first_record_in, read_records
from trainkit.data.io.sources import SourceFile

TEXT_FIELDS = ("text", "sentence", "content", "utterance", "document")
WORD_FIELDS = ("tokens", "words")
_SPAN_FIELDS = ("entities", "spans", "ents", "annotations", "label", "labels")
_TAG_FIELDS = ("ner_tags", "tags", "ner", "bio_tags", "labels", "label")
# As spaCy, Prodigy, doccano, Label Studio and transformers write a span.
_SPAN_KEYS = (
    ("start", "start_offset", "start_char", "begin"),
    ("end", "end_offset", "end_char"),
    ("label", "labels", "type", "entity_group", "entity", "tag"),
)
_EXAMPLE = '{"text": "Hi Ada", "entities": [{"start": 3, "end": 6, "label": "name"}]}'
_OFFSETS = "Offsets count characters from 0, and `end` is exclusive, as in Python's text[start:end]."


def read_entities(files: list[SourceFile], data: DataConfig) -> list[AnnotatedText]:
    texts = [text for file in files for text in _read_file(file.path, data)]
    if not texts:
        raise InputError(f"{files[0].path} holds no text. Each line should be one object, like {_EXAMPLE}.")
    return texts


def is_conll(path: Path, encoding: str | None) -> bool:
    is_text = file_format(path) in ("other", "csv")
    return (
        is_text and not _names_input(first_record_in(path, encoding, _names_input)) and looks_like_conll(path, encoding)
    )


def _names_input(record: Record) -> bool:
    return field_among(record, TEXT_FIELDS + WORD_FIELDS) is not None


def _read_file(path: Path, data: DataConfig) -> Iterator[AnnotatedText]:
    is_plain = file_format(path) == "other" and not first_record_in(path, data.encoding, _names_input)
    if is_conll(path, data.encoding) or (is_plain and path.suffix in (".conll", ".iob", ".iob2", ".bio")):
        yield from read_conll(path, data)
        return
    inputs = data.text or TEXT_FIELDS + WORD_FIELDS
    records = list(read_records(path, data.encoding, _EXAMPLE, lambda record: bool(field_among(record, inputs))))
    records = _accepted(records)
    if not records:
        return
    fields = {
        name: value for _, record in records for name, value in record.items() if value or name not in records[0][1]
    }
    fields = {name: as_list(value) for name, value in (records[0][1] | fields).items()}
    source, target = _fields(fields, data, records[0][0])
    names = data.tags or (class_names(path, target) if file_format(path) == "parquet" else [])
    if unmarked := [place for place, record in records if record.get(target) is None]:
        say(f"note   A text with no {target!r} counts as having no entity: {len(unmarked):,}, such as {unmarked[0]}.")
    for place, record in records:
        given = record[named_field(record, source, "The text", place)]
        marks = as_list(record.get(target) or [])
        if not isinstance(marks, list):
            raise InputError(f'{place}: "{target}" is {_shown(marks)}, and should be a list, as in {_EXAMPLE}.')
        if isinstance(fields[source], list):
            yield _from_words(place, as_list(given), marks, names, group_of(record, data, place))
        else:
            checked_text(given, source, place)  # its result has other line ends, and so other offsets
            entities = tuple(sorted({_entity(mark, given, place) for mark in marks}))
            yield AnnotatedText(place, given, entities, None, group_of(record, data, place))


def _accepted(records: list[tuple[str, Record]]) -> list[tuple[str, Record]]:
    """Prodigy keeps the examples that its user turned down."""
    kept = [(place, record) for place, record in records if record.get("answer") not in ("reject", "ignore")]
    if skipped := len(records) - len(kept):
        say(f"note   Skipping {units.plural(skipped, 'record')} whose answer is reject or ignore.")
    return kept


def _fields(fields: Record, data: DataConfig, place: str) -> tuple[str, str]:
    """That of the text or its words, and that of its spans or tags. `fields` has a value of each."""
    lists = {name: value for name, value in fields.items() if isinstance(value, list)}
    tags = {
        name: value for name, value in lists.items() if not any(isinstance(item, dict | list | tuple) for item in value)
    }
    spans = {name: value for name, value in lists.items() if name not in tags or not value}
    texts = {name: value for name, value in fields.items() if name not in tags}
    source = named_field(fields, data.text[0], "data.text", place) if data.text else None
    target = named_field(fields, data.label, "data.label", place) if data.label else None
    as_spans = (source or field_among(texts, TEXT_FIELDS), target or field_among(spans, _SPAN_FIELDS))
    as_tags = (source or field_among(tags, WORD_FIELDS + TEXT_FIELDS), target or field_among(tags, _TAG_FIELDS))
    for (found_source, found_target), kinds in ((as_tags, (tags, tags)), (as_spans, (texts, spans))):
        if found_source in kinds[0] and found_target in kinds[1]:
            return str(found_source), str(found_target)
    raise InputError(
        f"{place} has the fields {join_names(list(fields), 12)}. It needs a text and a list of spans, like {_EXAMPLE}, "
        'or lists of words and tags, like {"tokens": ["Hi", "Ada"], "tags": ["O", "B-name"]}. '
        "For other names, set data.text and data.label. A file with one word on each line should be CoNLL."
    )


def _from_words(place: str, words: Any, tags: list[Any], names: Sequence[str], group: str) -> AnnotatedText:
    if not isinstance(words, list) or len(words) != len(tags):
        count = units.plural(len(words), "token") if isinstance(words, list) else "no list of tokens"
        raise InputError(f"{place} has {count} and {units.plural(len(tags), 'tag')}. Give one tag for each token.")
    for tag in tags:
        if type(tag) is int and not 0 <= tag < len(names):
            raise InputError(
                f"{place} has the tag {tag}, which has no name. "
                "List the names in the order of their numbers, as in data.tags=[O,B-PER,I-PER]."
            )
        if not (type(tag) is int or (isinstance(tag, str) and tag.strip(" -_0123456789"))):
            raise InputError(f"{place} has the tag {_shown(tag)}. A tag is O, or such as B-PER and I-PER.")
    named = [names[tag] if isinstance(tag, int) else tag.strip() for tag in tags]
    return AnnotatedText.of_words(place, [checked_text(word, "tokens", place) for word in words], named, group)


def _whole(offset: Any) -> Any:
    """pandas writes 20 as 20.0, and some tools as "20"."""
    digits = str(offset).removesuffix(".0")
    return int(digits) if digits.isdecimal() and len(digits) < 20 else offset


def _entity(mark: Any, text: str, place: str) -> Entity:
    """Without any spaces at its ends."""
    values = [mark.get(field_among(mark, keys) or "") for keys in _SPAN_KEYS] if isinstance(mark, dict) else mark
    start, end, label = values if isinstance(values, list | tuple) and len(values) == 3 else (None, None, None)
    label = label[0] if isinstance(label, list) and len(label) == 1 else label
    start, end = _whole(start), _whole(end)
    if not (type(start) is type(end) is int and isinstance(label, str | int) and str(label).strip()):
        raise InputError(
            f"{place} has the span {_shown(mark)}. It needs a start, an end and a label, as in {_EXAMPLE}."
        )
    covered = text[start:end]
    if start < 0 or end > len(text) or not covered.strip():
        raise InputError(
            f"{place} has a span from {start} to {end}, which is empty or not within its {len(text):,} characters. "
            f"{_OFFSETS}"
        )
    quoted = mark.get("text") if isinstance(mark, dict) else None
    if isinstance(quoted, str) and quoted.casefold().split() != covered.casefold().split():
        raise InputError(f"{place}: the span {quoted!r:.80} has the offsets of {covered!r:.80}. {_OFFSETS}")
    start += len(covered) - len(covered.lstrip())
    return Entity(start, start + len(covered.strip()), checked_text(str(label).strip(), "label", place))


def _shown(value: Any) -> str:
    return json.dumps(value, default=str)[:80]
