"""A DataFrame as the data of a run, and as the input of `predict`."""

import shutil
import subprocess
import sys
from datetime import date, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

import trainkit
from trainkit.data.table.frames import frame_as_table
from trainkit.data.table.numbers import as_numbers

SHORT = ["train.steps=20", "device=cpu"]


def columns(count=80):
    draws = np.random.default_rng(0)
    area = draws.uniform(30, 130, count).round(1)
    return {
        "area": [None, *area[1:].tolist()],
        "town": [["hill", "sea", None][n % 3] for n in range(count)],
        "built": [date(2001, 1, 1) + timedelta(n * 977 % 4000) for n in range(count)],
        "has_lift": [n % 5 == 0 for n in range(count)],
        "price": (3000 * area + draws.normal(0, 5000, count)).round().tolist(),
    }


def test_both_libraries_and_a_file_give_one_model_and_are_answered_in_kind():
    frame = pd.DataFrame(columns(), index=range(500, 580))
    frame.to_csv("a.csv", index=False)
    typed = frame.astype({"town": "category", "area": "Float64", "built": "datetime64[ns]"})
    others = (typed, pl.DataFrame(columns()))
    results = [trainkit.train(data, SHORT, label="price") for data in (frame, *others)]
    results.append(trainkit.train({"data": {"kind": "table"}}, SHORT, data="a.csv", label="price"))
    assert len({result.weights_sha256 for result in results}) == 1

    model = trainkit.load(results[0])
    expected = pd.DataFrame(model.predict("a.csv"), index=frame.index)[["value", "low", "high"]]
    pd.testing.assert_frame_equal(model.predict(frame.drop(columns="price")), expected)
    assert model.predict(others[1]).equals(pl.DataFrame(expected.to_dict("list")))
    assert [row["value"] for row in model.predict(frame.to_dict("records"))] == expected["value"].tolist()


def test_the_run_resumes_and_reproduces_without_the_frame(cli):
    frame = pl.DataFrame(columns())
    whole = trainkit.train(frame, SHORT, label="has_lift")
    paused = trainkit.train(frame, SHORT, label="has_lift", stop_at=7)
    shutil.rmtree("experiments/data")
    assert trainkit.resume(paused).weights_sha256 == whole.weights_sha256
    assert "Identical" in cli("reproduce", whole.run_dir).out
    assert trainkit.load(whole).predict(frame).columns == ["label", "confidence", "p(false)", "p(true)"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda frame: frame[:0], "no rows"),
        (lambda frame: frame.set_axis(["a", "a", "b", "c", "price"], axis=1), "two columns"),
        (lambda frame: frame.rename(columns={"price": "prices"}), "Did you mean prices"),
    ],
)
def test_a_frame_that_cannot_be_used_is_refused(change, words):
    with pytest.raises(trainkit.InputError, match=words):
        trainkit.train(change(pd.DataFrame(columns())), label="price")


@pytest.mark.lengthy
def test_neither_library_is_needed_for_a_file():
    pd.DataFrame(columns()).to_csv("a.csv", index=False)
    code = (
        "import sys; sys.modules.update(pandas=None, polars=None); import trainkit;"
        "run = trainkit.train({'data': {'kind': 'table'}}, {'train.steps': 2}, data='a.csv', label='price');"
        "trainkit.load(run).predict([{'area': 1, 'town': 'sea', 'built': '2004-01-01', 'has_lift': True}])"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_durations_keep_their_sign_and_their_fractions():
    waits = pd.Series(pd.to_timedelta([-240, 0.25, 10.725, 999 * 86400, 60] * 6, "s"))
    frame = pd.DataFrame({"wait": waits, "y": list("ab") * 15})
    for cells in (frame_as_table(frame).cells["wait"], list(map(str, waits))):
        assert as_numbers(cells) == pytest.approx(waits.dt.total_seconds().to_numpy() / 60)
    model = trainkit.load(trainkit.train(frame, SHORT, label="y"))
    assert model.predict([{"wait": pd.NA}]) == model.predict([{"wait": None}])
    with pytest.raises(trainkit.InputError, match="a path or a DataFrame"):
        trainkit.train(frame.to_dict("records"), label="y")
