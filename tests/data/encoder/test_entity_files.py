"""Files of entities, as annotation tools and public data sets write them."""

import csv
import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from seqeval.metrics.sequence_labeling import get_entities

from tests.encoders import write_lines
from trainkit import InputError
from trainkit.config.data import DataConfig
from trainkit.data.encoder.entities import chunks
from trainkit.data.encoder.entity_files import read_entities
from trainkit.data.encoder.tagging import windows
from trainkit.data.io.sources import gather

TEXT = "Ada Lee left Oslo"
WORDS = TEXT.split()
TAGS = ["B-PER", "I-PER", "O", "B-LOC"]
SPANS = [(0, 7, "PER"), (13, 17, "LOC")]
EXPECTED = [(TEXT, SPANS), ("Hi", [])]


def read(path, **keys):
    data = DataConfig(kind="entities", path=str(path), **keys)
    return [(text.text, list(text.entities)) for text in read_entities(gather(str(path), "path"), data)]


def named(*keys, spans=SPANS):
    return [dict(zip(keys, span, strict=True)) for span in spans]


RECORDS = {
    "ours": ("entities", named("start", "end", "label")),
    "doccano": ("label", SPANS),
    "doccano with relations": ("entities", named("start_offset", "end_offset", "label")),
    "prodigy": ("spans", named("start", "end", "label")[::-1]),
    "label studio": ("label", [{"start": s, "end": e, "text": TEXT[s:e], "labels": [label]} for s, e, label in SPANS]),
    "offsets as floats and texts": ("entities", [(0.0, 7.0, "PER"), ("13", "17", "LOC")]),
    "spaces and a repeat": ("entities", [(0, 8, "PER"), (12, 17, "LOC"), (0, 7, "PER")]),
}


@pytest.mark.parametrize(("field", "spans"), RECORDS.values(), ids=RECORDS)
def test_spans_are_read_as_each_tool_writes_them(field, spans):
    records = [{"id": 1, "text": TEXT, field: spans}, {"id": 2, "text": "Hi", field: []}]
    assert read(write_lines("a.jsonl", records)) == EXPECTED
    assert read(write_lines("b.jsonl", records[::-1])) == EXPECTED[::-1]
    for dump in (json.dumps, repr):
        with Path("a.csv").open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file).writerows([["Text", field], [TEXT, dump(spans)], ["Hi", ""]])
        assert read("a.csv") == EXPECTED


@pytest.mark.parametrize(
    "tags",
    [
        TAGS,
        ["I-PER", "I-PER", "O", "I-LOC"],
        ["B-PER", "E-PER", "O", "S-LOC"],
        ["B-PER", "L-PER", "O", "U-LOC"],
        ["PER", "PER", "O", "LOC"],
    ],
)
def test_tokens_take_their_tags_in_any_scheme(tags):
    records = [{"tokens": WORDS, "pos_tags": [1, 2, 3, 4], "ner_tags": tags}, {"tokens": ["Hi"], "ner_tags": ["O"]}]
    assert read(write_lines("a.jsonl", records)) == EXPECTED


def test_numbered_tags_get_their_names_from_a_parquet_file_or_a_key():
    names = ["O", "B-PER", "I-PER", "B-LOC"]
    records = [{"tokens": WORDS, "ner_tags": [1, 2, 0, 3]}, {"tokens": ["Hi"], "ner_tags": [0]}]
    with pytest.raises(InputError, match="a.jsonl:1 has the tag 1, which has no name.*data.tags"):
        read(write_lines("a.jsonl", records))
    assert read("a.jsonl", tags=names) == EXPECTED
    info = {"info": {"features": {"ner_tags": {"feature": {"names": names, "_type": "ClassLabel"}, "_type": "List"}}}}
    pq.write_table(pa.Table.from_pylist(records, metadata={"huggingface": json.dumps(info)}), "a.parquet")
    assert read("a.parquet") == EXPECTED


CONLL = {
    "two.conll": "{word} {tag}",
    "tabs.tsv": "{word}\t{tag}",
    "2003.txt": "{word} NNP B-NP {tag}",
    "tag_first.bio": "{tag}\t{word}",
    "numbered.iob2": "{number}\t{word}\t{tag}\t-\t-",
    "nested.tsv": "{number}\t{word}\t{tag}\tO",
}


@pytest.mark.parametrize("name", CONLL)
@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")])
def test_a_conll_file_has_its_words_and_tags_in_any_columns(name, newline, encoding):
    def sentence(words, tags):
        rows = enumerate(zip(words, tags, strict=True), start=1)
        return "\n".join(CONLL[name].format(number=number, word=word, tag=tag) for number, (word, tag) in rows)

    start = "# sent_id = 1\n" if name.endswith("iob2") else "-DOCSTART- -X- -X- O\n\n" if "2003" in name else ""
    Path(name).write_text(f"{start}{sentence(WORDS, TAGS)}\n \n\n{sentence(['Hi'], ['O'])}", encoding, newline=newline)
    assert read(name) == EXPECTED


def test_a_hash_sign_is_a_word_and_sentences_of_one_document_are_a_group():
    Path("a.conll").write_text("-DOCSTART- O\n\n# O\n1 B-N\n\nb O\n\n-DOCSTART- O\n\nc O\n")
    texts = read_entities(gather("a.conll", "path"), DataConfig(kind="entities", path="a.conll"))
    assert [text.text for text in texts] == ["# 1", "b", "c"]
    assert texts[0].group == texts[1].group != texts[2].group


def test_offsets_count_the_line_ends_that_the_text_has_and_rejected_records_are_skipped(capsys):
    records = [{"text": "😀\r\nAda", "spans": [[3, 6, "PER"]], "answer": answer} for answer in ("accept", "reject")]
    assert read(write_lines("a.jsonl", records)) == [("😀\r\nAda", [(3, 6, "PER")])]
    assert "Skipping 1 record" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"text": "Ada", "entities": [[0, 4, "PER"]]}, "not within its 3 characters"),
        ({"text": "Ada", "entities": [[2, 1, "PER"]]}, "is empty"),
        ({"text": "😀 Ada!", "entities": [{"start": 3, "end": 6, "label": "P", "text": "Ada"}]}, "offsets of 'da!'"),
        ({"text": "Ada", "entities": [{"start": 0, "label": "PER"}]}, "needs a start, an end and a label"),
        ({"text": "Ada", "label": "PER"}, "data.text and data.label"),
        ({"text": None, "entities": []}, "not a string"),
        ({"tokens": ["Ada", "Lee"], "tags": ["O"]}, "2 tokens and 1 tag"),
        ({"tokens": ["Ada"], "tags": ["0"]}, "A tag is O"),
    ],
)
def test_a_bad_record_is_refused_with_its_place(record, words):
    with pytest.raises(InputError, match=f"a.jsonl:1.*{words}"):
        read(write_lines("a.jsonl", [record]))


def test_a_conll_line_without_its_tag_is_refused():
    Path("a.txt").write_text("Ada B-PER\nleft O\nOslo\n")
    with pytest.raises(InputError, match="a.txt:3 has 1 of the 2 columns"):
        read("a.txt")


@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
def test_any_sequence_of_tags_has_seqevals_entities(prefixes):
    draws = random.Random(0)
    possible = ["O", *(f"{prefix}-{label}" for prefix in prefixes for label in ("a", "b-c"))]
    for _ in range(500):
        tags = draws.choices(possible, k=8)
        assert [(label, start, end - 1) for start, end, label in chunks(tags)] == get_entities(tags)


def test_windows_tag_every_token_once_and_away_from_their_edges():
    for size in (4, 9, 30):
        for count in range(100):
            positions = range(count)
            found = windows(count, size)
            assert [position for window in found for position in positions[window.tagged]] == list(positions)
            for window in found:
                assert len(positions[window.tokens]) == min(size, count)
                assert window.tagged.start - window.tokens.start >= (size // 8 if window.tokens.start else 0)
                assert window.tokens.stop - window.tagged.stop >= (size // 8 if window.tagged.stop < count else 0)
