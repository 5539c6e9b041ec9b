"""Dates as people write them. What training saw decides their century."""

from datetime import date, datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

import trainkit
from tests.helpers import labelled_task, table_text
from trainkit.data.table.dates import read_dates
from trainkit.data.table.table import Table

DAYS = [date(1950, 1, 13) + timedelta(n * 4999 % 16000) for n in range(60)]


def years(cells, name="when", middle_year=None):
    table = Table("a", ",", {name: name}, {name: cells}, ["a:1"] * len(cells))
    found, _ = read_dates(table, name, "month_first", None, middle_year)
    return [found[cell].year for cell in cells]


def test_a_year_of_two_digits_is_near_the_others():
    assert years(["03/04/65", "03/04/99", "03/04/04"]) == [1965, 1999, 2004]
    assert years(["03/04/31", "03/04/45"], "born") == [1931, 1945]
    assert years(["03/04/31", "03/04/45"], "due") == [2031, 2045]
    assert years(["03/04/1905", "4-Mar-12"]) == [1905, 1912]
    assert years(["03/04/65"], middle_year=2040) == [2065]


@pytest.mark.parametrize("first_year", [1850, 1950, 2050])
def test_predict_takes_the_century_from_training(first_year):
    days = [day + timedelta(round(365.25 * (first_year - 1950))) for day in DAYS]
    Path("a.csv").write_text(table_text([["born", "y"], *([f"{d:%m/%d/%Y}", "ab"[d.year % 100 > 70]] for d in days)]))
    run = trainkit.train({"data": {"kind": "table"}, "train": {"steps": 5}}, data="a.csv", label="y")
    long, short = (trainkit.load(run).predict([{"born": f"{d:%m/%d/%{year}}"} for d in days]) for year in "Yy")
    assert long == short and len({row["confidence"] for row in long}) > 30


def inputs_of(path):
    task = labelled_task({"kind": "table", "path": path, "label": "y", "split": "random"})
    return task.train.inputs(list(range(len(task.train)))).tolist()


@pytest.mark.parametrize("form", ["%Y%m%d", "%Y%m%d000000", "%Y%m%dT000000Z", "ns", "ms"])
def test_compact_dates_and_timestamps_are_dates(form):
    labels = ["ab"[n % 2] for n in range(60)]
    Path("a.csv").write_text(table_text([["d", "y"], *zip(map(str, DAYS), labels, strict=True)]))
    if "%" in form:
        Path("b").write_text(table_text([["d", "y"], *zip((f"{day:{form}}" for day in DAYS), labels, strict=True)]))
    else:
        times = pa.array([datetime(*day.timetuple()[:3]) for day in DAYS], pa.timestamp(form))
        times = pa.array([count + (form == "ns") for count in times.cast("int64").to_pylist()], times.type)
        pyarrow.parquet.write_table(pa.table({"d": times, "y": labels}), "b")
    assert inputs_of("b") == inputs_of("a.csv")


def test_other_numbers_of_eight_digits_stay_numbers():
    Path("a.csv").write_text(table_text([["n", "y"], *([str(19_500_000 + n * 9973), "ab"[n % 2]] for n in range(60))]))
    task = labelled_task({"kind": "table", "path": "a.csv", "label": "y", "numeric": []})
    assert [column.kind for column in task.head.fitted.preprocessor.columns] == ["number"]


@pytest.mark.parametrize("first_year", [1998, 2015])
def test_a_short_year_may_come_first(first_year):
    days = [date(first_year, 1, 1) + timedelta(n * 47) for n in range(60)]
    for name, form in (("a.csv", "%Y-%m-%d"), ("b.csv", "%y-%m-%d"), ("c.csv", "%d-%m-%y")):
        Path(name).write_text(table_text([["d", "y"], *([f"{day:{form}}", "ab"[day.day % 2]] for day in days)]))
    assert inputs_of("b.csv") == inputs_of("a.csv") == inputs_of("c.csv")
