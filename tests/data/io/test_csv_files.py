"""What tables, conversations and a growing file each make of the same CSV."""

import gzip
import io
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from trainkit import InputError
from trainkit.config.data import DataConfig
from trainkit.data.chat.conversations import RecordReader, Skipped, has_known_layout
from trainkit.data.io import csv_files
from trainkit.data.io.records import read_records
from trainkit.data.table.table_files import read_good_rows, read_table

DATA = DataConfig(kind="table", path="a.csv", label="completion")


def saved(content, name="a.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


def as_table(path):
    cells = read_table([path], DATA, ["completion"]).cells
    return list(zip(cells["prompt"], cells["completion"], strict=True))


def as_texts(path):
    return [(record["prompt"], record["completion"]) for _, record in read_records(path, None, "", has_known_layout)]


@pytest.mark.parametrize("read", [as_table, as_texts])
@pytest.mark.parametrize(
    "content",
    [
        "A title\n" * 99 + "prompt,completion\na,b\n",
        'prompt,completion,"x;y;z;w"\na,b,c\n',
        "prompt, completion\na, b\n",
        "prompt,completion\na,b, \n",
        "prompt,completion\r\na,b\r\n\x1a",
    ],
    ids=["a long title", "another delimiter in a name", "spaces", "a blank cell too many", "Ctrl-Z"],
)
def test_tables_and_texts_find_the_same_rows(read, content):
    assert read(saved(content)) == [("a", "b")]


def test_a_table_tidies_its_cells_and_a_text_keeps_every_character():
    path = saved('prompt,completion\n  e\u0301 ,"\n two\nlines\n"\n')
    assert as_table(path) == [("é", "two\nlines")]
    assert as_texts(path) == [("  e\u0301 ", "\n two\nlines\n")]


def test_a_line_inside_a_text_is_not_taken_for_the_header():
    text = "\nid,prompt,completion,source\n"
    assert as_texts(saved(f'prompt,completion\na,"{text}"\n')) == [("a", text)]


@pytest.mark.parametrize("read", [as_table, as_texts])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('prompt,completion\na,b\nc,"d\ne,f\n', "a.csv:3 has a quote that is never closed"),
        ('prompt,completion\n"a\nb",c\nd,e,f\n', "a.csv:4 has 3 cells, and the header has 2"),
        ("prompt,completion,prompt\na,b,c\n", "two columns called 'prompt'"),
        ("prompt,completion\na," + "b" * 50, "a.csv:2 is longer than 40 characters"),
        ("prompt,completion\na,b\n".encode("utf-16-le"), "data.encoding=utf-16-le"),
    ],
)
def test_tables_and_texts_are_refused_in_the_same_words(read, content, words, monkeypatch):
    monkeypatch.setattr(csv_files, "MAX_LINE", 40)
    with pytest.raises(InputError, match=words):
        read(saved(content))


def test_a_repeated_header_of_listed_messages_is_skipped():
    with pytest.raises(Skipped, match="header"):
        RecordReader({"Messages": "Messages"}, "a.csv:5").conversation()


def test_a_bad_row_of_a_growing_file_hides_no_other():
    path = saved(b'prompt,completion\n"a\nb",c\nd\n\xff,e\nf,"g\nh,i\n')
    table, problems = read_good_rows(path, DATA, ["completion"])
    assert table.cells == {"prompt": ["a\nb", "h"], "completion": ["c", "i"]}
    assert table.places == ["a.csv:2", "a.csv:7"]
    starts = ["a.csv:4 has 1 cells", "a.csv:5 has bytes that are not text", "a.csv:6 has a quote that is never closed"]
    assert all(problem.startswith(start) for problem, start in zip(problems, starts, strict=True))


@pytest.mark.parametrize("read", [as_table, as_texts])
def test_parquet_is_told_by_its_content(read):
    pq.write_table(pa.table({"prompt": ["a"], "completion": ["b"]}), stored := io.BytesIO())
    assert read(saved(stored.getvalue(), "no suffix")) == [("a", "b")]
    assert read(saved(gzip.compress(stored.getvalue()), "a.parquet.gz")) == [("a", "b")]
    assert read(saved("PAR1,prompt,completion\n1,a,b\n")) == [("a", "b")]
