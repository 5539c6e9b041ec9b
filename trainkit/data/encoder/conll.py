"""CoNLL files: a word and its tags on each line, and an empty line after each sentence."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trainkit.base.console import say
from trainkit.base.errors import InputError
from trainkit.config.data import DataConfig
from trainkit.data.encoder.entities import OUTSIDE, AnnotatedText, has_prefix
from trainkit.data.io.text_files import open_text, refuse_nul

_PHRASES = {"B-NP", "I-NP"}  # CoNLL-2003 has a column of these before its entities
_COMMENTS = ("# ", "#\t", "#begin", "#end")


class _Sentence(NamedTuple):
    document: int
    rows: list[tuple[int, list[str]]]  # each line's number and cells


def looks_like_conll(path: Path, encoding: str | None) -> bool:
    with open_text(path, encoding) as file:
        rows = [cells for line in file.read(20_000).splitlines() if (cells := line.split())]
    is_tagged = (
        1 < len(cells) <= 12 and any(cell == OUTSIDE or cell[:2] in ("B-", "I-") for cell in cells) for cells in rows
    )
    return sum(is_tagged) > len(rows) / 2


def read_conll(path: Path, data: DataConfig) -> Iterator[AnnotatedText]:
    """Sentences of one document share a group."""
    sentences = list(_sentences(path, data.encoding))
    if not sentences:
        return
    word, tag = _columns(path, [row for sentence in sentences for row in sentence.rows], data.label)
    has_documents = sentences[-1].document > sentences[0].document
    for document, rows in sentences:
        words, tags = ([cells[column] for _, cells in rows] for column in (word, tag))
        yield AnnotatedText.of_words(f"{path}:{rows[0][0]}", words, tags, f"{path} {document}" if has_documents else "")


def _sentences(path: Path, encoding: str | None) -> Iterator[_Sentence]:
    document = 0
    rows: list[tuple[int, list[str]]] = []
    with open_text(path, encoding) as file:
        for number, line in enumerate(itertools.chain(file, [""]), start=1):
            refuse_nul(line, path)
            line = line.lstrip("\ufeff").rstrip(" \t\n")
            cells = (
                [cell.strip(" ") for cell in line.split("\t")] if "\t" in line else list(filter(None, line.split(" ")))
            )
            starts_document = line.startswith(("-DOCSTART-", "# newdoc"))
            if starts_document or not line.strip():
                yield from [_Sentence(document, rows)] if rows else []
                rows = []
                document += starts_document
            elif rows or not line.startswith(_COMMENTS) or _is_tag(cells[-1]):  # the word may be "#"
                rows.append((number, cells))


def _is_tag(cell: str) -> bool:
    return cell == OUTSIDE or has_prefix(cell)


def _columns(path: Path, rows: list[tuple[int, list[str]]], given: str | None) -> tuple[int, int]:
    """That of the words, and that of the tags."""
    first, width = rows[0][0], len(rows[0][1])
    for number, cells in rows:
        if len(cells) != width or width < 2:
            raise InputError(
                f"{path}:{number} has {len(cells)} of the {max(2, width)} columns that line {first} calls for. "
                "A CoNLL file has a word and its tag on each line, and an empty line after each sentence. "
                'Or give JSON Lines, like {"text": "Hi Ada", "entities": [{"start": 3, "end": 6, "label": "name"}]}.'
            )
    columns = list(zip(*(cells for _, cells in rows), strict=True))
    tag = _tag_column(path, columns, given)
    for (number, _), cell in zip(rows, columns[tag], strict=True):
        if not cell.strip("-_0"):
            raise InputError(f"{path}:{number} has the tag {cell!r}. Write O for a word outside any entity.")
    others = [column for column in range(width) if column != tag]
    is_numbering = len(others) > 1 and all(cell.isdecimal() for cell in columns[others[0]])
    return others[is_numbering], tag


def _tag_column(path: Path, columns: list[tuple[str, ...]], given: str | None) -> int:
    if given and given.isdecimal():
        if not 0 < int(given) <= len(columns):
            raise InputError(f"data.label is {given}, and {path} has {len(columns)} columns. They count from 1.")
        return int(given) - 1
    shares = [sum(map(_is_tag, cells)) / len(cells) for cells in columns]
    tagged = [column for column, share in enumerate(shares) if share > 0.5 and _PHRASES.isdisjoint(columns[column])]
    if not tagged:
        raise InputError(
            f"No column of {path} has tags such as O and B-PER. Give the column's number, as in data.label=2."
        )
    if len(tagged) > 1:
        say(f"note   {path.name} has several columns of tags. Column {tagged[0] + 1} is read; data.label changes that.")
    return tagged[0]
