"""`predict` answers every row, in order and in parts. Training skips a row only for a reason that it gives."""

import csv
import io
import json
import tracemalloc
from pathlib import Path

import pytest

import trainkit
from tests.helpers import labelled_task, table_text
from tests.serving.conftest import head  # noqa: F401 (a fixture)
from trainkit.data.table import dates, numbers, table_files

CONFIG = {"data": {"kind": "table", "path": "a.csv", "label": "y"}, "train": {"steps": 4}, "device": "cpu"}
HEADER = ["id", "size", "price", "when", "town", "note", "y"]


def rows(count):
    return [
        [
            *map(str, (n, n * 37 % 101 / 4, f"${n % 17}", f"{1 + n % 28}/{1 + n % 12}/2024")),
            *(["hill", "sea"][n % 2], f"a note on {n * 7 % 53} of the {n % 9} things", "pq"[n % 3 > 0]),
        ]
        for n in range(count)
    ]


@pytest.fixture
def model():
    Path("a.csv").write_text(table_text([HEADER, *rows(60)]))
    return trainkit.load(trainkit.train(CONFIG, ["data.split=random"]))


def test_an_id_that_looks_like_a_count_is_a_row():
    Path("a.csv").write_text(
        "id,text,y\n" + "".join(f"{n},some words about {n * 7},{'pq'[n % 2]}\n" for n in range(60))
    )
    assert len(labelled_task(CONFIG["data"]).val_raw.places) == 60


def test_a_row_of_totals_and_an_empty_row_are_answered(model, cli):
    given = rows(20)
    total = ["20", str(sum(float(row[1]) for row in given)), "Total", "", "", "", ""]
    Path("new.csv").write_text(table_text([HEADER, *given[:5], [""] * 7, *given[5:], total]))
    found = list(csv.DictReader(io.StringIO(cli("predict", "new.csv", "--csv").out)))
    assert [row["input"] for row in found] == [f"new.csv:{line}" for line in range(2, 24)]


@pytest.mark.parametrize(("label", "blank"), [(lambda n: "pq"[n % 2], ""), (lambda n: "pq"[n % 2], "NA"), (str, "-")])
def test_rows_with_no_label_are_skipped_with_a_count(label, blank, cli):
    Path("a.csv").write_text("x,y\n" + "".join(f"{n % 13},{label(n) if n % 20 else blank}\n" for n in range(60)))
    Path("a.yaml").write_text(json.dumps(CONFIG))
    ran = cli("run", "a.yaml", "data.split=random", "--json")
    assert ran.json["val_examples"] == 57 and "Skipping 3 rows with no label, such as" in ran.err
    assert ("add data.not_missing=[NA]" in ran.err) == (blank == "NA")
    assert len(cli("predict", "a.csv", "--json").json["predictions"]) == 60


@pytest.mark.parametrize("form", [[], ["--csv"], ["--json"]])
def test_parts_give_the_result_of_the_whole_file(model, cli, monkeypatch, form):
    given = rows(450)
    for row in given[:300]:  # only the last part shows that this file has the month first
        row[3] = "3/4/2024"
    for row in given[300:]:
        row[3] = "{1}/{0}/{2}".format(*row[3].split("/"))
    Path("new.csv").write_text(table_text([HEADER, *given]))
    whole = cli("predict", "new.csv", *form).out
    monkeypatch.setattr(table_files, "PART_CELLS", 1)
    assert len(list(model.predict_in_parts("new.csv"))) == 5
    in_parts = cli("predict", "new.csv", *form).out
    if form == ["--json"]:
        whole, in_parts = ([row["confidence"] for row in json.loads(out)["predictions"]] for out in (whole, in_parts))
        assert in_parts == pytest.approx(whole, abs=1e-6)
    else:
        assert len(in_parts.splitlines()) == 451
        assert [line[:14].split()[0] for line in in_parts.splitlines()] == [
            x[:14].split()[0] for x in whole.splitlines()
        ]


@pytest.mark.lengthy
def test_ten_times_the_rows_take_no_more_memory(model, monkeypatch):
    monkeypatch.setattr(table_files, "PART_CELLS", 1)
    peaks = []
    for count in (400, 400, 4000):
        Path("new.csv").write_text(table_text([HEADER, *rows(count)]))
        tracemalloc.start()
        assert sum(map(len, model.predict_in_parts("new.csv"))) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


def test_a_value_far_outside_the_training_range_gets_a_note(model, capsys):
    row = dict(zip(HEADER, rows(1)[0], strict=True))
    model.predict([row | {"size": 27}])
    assert "outside" not in capsys.readouterr().err
    model.predict([row | {"size": 266}])
    assert "size is '266', far outside the range" in capsys.readouterr().err


@pytest.mark.parametrize("column", ["size", "price", "when"])
@pytest.mark.parametrize("start", ["1", "1/1/2024 1:00 ", "$1,"])
def test_a_huge_cell_is_refused_in_few_words(model, head, column, start):  # noqa: F811
    row = dict(zip(HEADER, rows(1)[0], strict=True)) | {column: start + "1 " * 400_000 + "x"}
    served = head(model.run.path)
    answer = served.http.post("/predict", json={"inputs": [row]})
    assert answer.status_code in (400, 422) and column in answer.text and len(answer.text) < 600
    assert dates.parse_date(row[column], "day_first") is None and not numbers.is_number(row[column])
