"""Files of pairs, as public data sets write them."""

from pathlib import Path

import pytest

from tests.encoders import write_lines
from trainkit import InputError
from trainkit.config.data import DataConfig
from trainkit.data.encoder.pair_files import read_pairs
from trainkit.data.io.sources import gather


def read(path, **keys):
    return [pair[1:4] for pair in read_pairs(gather(path, "path"), DataConfig(kind="pairs", path=path, **keys))]


@pytest.mark.parametrize(
    "record",
    [
        {"anchor": "q", "positive": "d", "negative_1": "x", "negative_2": "y"},
        {"title": "t", "answer": "a", "passage": "d", "question": "q", "hard_negatives": ["x", "y"]},
        {"query": "q", "pos": ["d"], "neg": ["x", "", "y"], "pos_scores": [1.0]},
        {"question": "q", "positive_ctxs": [{"text": "d"}], "negative_ctxs": [{"text": "x"}, {"text": "y"}]},
    ],
)
def test_fields_are_known_by_their_names(record):
    assert read(write_lines("a.jsonl", [record])) == [("q", "d", ("x", "y"))]


def test_a_csv_file_may_lack_a_negative_and_a_text_may_look_like_a_list(capsys):
    Path("a.csv").write_text("Question;Answer;negative\r\nq;[1, 2];\r\nr;e;\"['x', 'y']\"\r\ns;;z\r\n", "utf-8-sig")
    assert read("a.csv") == [("q", "[1, 2]", ()), ("r", "e", ("x", "y"))]
    assert "Skipping 1 record with no Question or no Answer, such as a.csv:4" in capsys.readouterr().err


def test_other_fields_are_named_by_a_key():
    path = write_lines("a.jsonl", [{"title": "q", "body": "d"}])
    with pytest.raises(InputError, match="has the fields title, body.*data.text"):
        read(path)
    assert read(path, text=["body", "title"]) == [("d", "q", ())]
    with pytest.raises(InputError, match="no field 'boddy'.*body"):
        read(path, text=["title", "boddy"])


@pytest.mark.parametrize("values", [(0, 1), (0.2, 4.8), (True, False), ("entailment", "contradiction")])
def test_scored_pairs_are_not_all_taken_to_match(values):
    path = write_lines("a.jsonl", [{"sentence1": "q", "sentence2": f"d{n}", "label": v} for n, v in enumerate(values)])
    with pytest.raises(InputError, match="some pairs may not match"):
        read(path)
    assert len(read(path, text=["sentence1", "sentence2"])) == 2
