import gzip
import json
from pathlib import Path

import pytest

from trainkit import InputError
from trainkit.data.text import documents as text
from trainkit.data.text.documents import BREAK, read_text

TEXT = "Ünïcode — 日本語 🙂\nsecond  line\n\nlast"


def read(name, content, encoding=None):
    Path(name).write_bytes(content)
    return "".join(read_text([Path(name)], encoding))


@pytest.mark.parametrize("packed", [bytes, gzip.compress])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), *(("\ufeff", f"utf-{n}") for n in ("8", "16-le", "16-be", "32-le"))]
)
def test_one_text_however_it_was_saved(monkeypatch, packed, newline, mark, encoding):
    monkeypatch.setattr(text, "PIECE", 3)
    assert read("a.txt", packed((mark + TEXT.replace("\n", newline)).encode(encoding))) == TEXT


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("words", ["one\ncafé au lait", "one\nit’s"])
def test_an_encoding_that_cannot_be_told_is_refused_until_it_is_named(encoding, words):
    with pytest.raises(InputError, match=r"a\.txt.*data\.encoding"):
        read("a.txt", words.encode(encoding))
    assert read("a.txt", words.encode(encoding), encoding) == words


def test_a_bad_byte_is_placed_by_its_line():
    with pytest.raises(InputError, match=r"a\.txt:3 "):
        read("a.txt", b"one\ntwo\nthr\xe9e\n")


def test_json_lines_are_documents():
    lines = [json.dumps({"text": "one\r\ntwo", "id": 1}), "", json.dumps({"text": ""}), json.dumps({"text": "🙂"})]
    for name in ("a.jsonl", "A.NDJSON", "c4.json"):
        assert read(name, "\r\n".join(lines).encode("utf-8-sig")) == f"one\ntwo{BREAK}🙂"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"text": "cut', "not valid JSON"),
        ('{"Text": "a"}', "Is it Text?"),
        ('{"text": 5}', "not a string"),
        (r'{"text": "\ud83d"}', "lone surrogate"),
    ],
)
def test_a_bad_json_line_is_refused_with_its_number(line, words):
    with pytest.raises(InputError, match=r"a\.jsonl:2") as error:
        read("a.jsonl", b'{"text": "fine"}\n' + line.encode())
    assert words in str(error.value)


@pytest.mark.parametrize("piece", [1, 5, 14, 1000])
def test_an_end_of_text_mark_is_a_break_wherever_the_pieces_end(monkeypatch, piece):
    monkeypatch.setattr(text, "PIECE", piece)
    assert read("a.txt", b"a<b<|endoftext|><|endoftext|>c <|end") == f"a<b{BREAK}{BREAK}c <|end"


def test_a_cut_gzip_file_is_refused():
    with pytest.raises(InputError, match="incomplete gzip"):
        read("a.txt.gz", gzip.compress(TEXT.encode())[:-9])
