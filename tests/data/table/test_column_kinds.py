"""How a column is read when nobody says, and what later files must look like."""

import random
import statistics
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import labelled_task, table_text
from trainkit import InputError
from trainkit.config.data import DataConfig
from trainkit.data.table.ngrams import ngram_ids
from trainkit.data.table.rows import RawRows
from trainkit.data.table.table_files import read_table

ROWS = 120
SHUFFLED = random.Random(0).sample(range(ROWS), ROWS)


def task_with(name, cell, delimiter=",", **keys):
    rows = [[str(n * 37 % 11), cell(n), "ab"[n % 2]] for n in range(ROWS)]
    Path("a.csv").write_text(table_text([["base", name, "y"], *rows], delimiter))
    return labelled_task({"kind": "table", "path": "a.csv", "label": "y"} | keys)


def column_of(task, name):
    columns = task.head.fitted.preprocessor.to_json()["columns"]
    return next((column for column in columns if column["name"] == name.lower()), {"kind": "left out"})


def inputs_for(task, content, **keys):
    Path("new.csv").write_text(content)
    table = read_table([Path("new.csv")], data := DataConfig(kind="table", path="new.csv", label="y", **keys), ["base"])
    return task.head.fitted.preprocessor.encode(RawRows(table, data)).inputs(np.arange(len(table.places))).tolist()


KINDS = [
    ("share", lambda n: f"{n % 50}%", "number"),
    ("price", lambda n: f'"${1000 + 7 * n:,}.50"', "number"),
    ("mass", lambda n: f"{n % 40} kg", "number"),
    ("year", lambda n: str(1900 + n), "number"),
    ("paid", lambda n: str(n * n), "number"),
    ("member", lambda n: ["True", "FALSE", "true", "False"][n % 4], "boolean"),
    ("children", lambda n: ["0", "1", "2", "3+"][n % 4], "category"),
    ("zip", lambda n: f"0{1000 + n % 9}", "category"),
    ("shop_id", lambda n: str(n % 5), "category"),
    ("sown", lambda n: f"2024-{1 + n % 12:02}-{1 + n % 28:02}", "date"),
    ("sown", lambda n: f"{1 + n % 28}.{1 + n % 12}.2024 08:30", "date"),
    ("sown", lambda n: f'"Mar {1 + n % 28}, 2023"', "date"),
    ("review", lambda n: f"it came after {n} days and works", "text"),
    ("review", lambda n: f"配送はとても早くて品質も良かったです{n}", "text"),
    ("Id", str, "left out"),
    ("nr", lambda n: str(500 + SHUFFLED[n]), "left out"),
    ("customerID", lambda n: str(n * n), "left out"),
    ("ticket", lambda n: f"{n * 2654435761:x}z", "left out"),
    ("unused", lambda n: "", "left out"),
]


@pytest.mark.parametrize(("name", "cell", "kind"), KINDS)
def test_a_column_gets_its_kind_unasked_and_the_decision_is_shown(name, cell, kind, capsys):
    assert column_of(task_with(name, cell), name)["kind"] == kind
    [line] = [line for line in capsys.readouterr().err.splitlines() if line.split()[:1] == [name]]
    assert kind in line


@pytest.mark.parametrize(
    ("key", "kind"),
    [("numeric", "number"), ("categorical", "category"), ("text", "text"), ("id", "left out"), ("ignore", "left out")],
)
def test_a_key_overrules_the_decision(key, kind):
    name, cell = ("Id", str) if kind != "left out" else ("size", lambda n: str(n % 7))
    assert column_of(task_with(name, cell, **{key: [name]}), name)["kind"] == kind


def test_units_and_accounting_brackets_give_the_plain_numbers():
    task = task_with("profit", lambda n: f"(${n}.50)" if n % 3 else f"${n}.50")
    values = [-(n + 0.5) if n % 3 else n + 0.5 for n in task.train.rows]
    assert column_of(task, "profit")["mean"] == pytest.approx(statistics.fmean(values))
    assert inputs_for(task, "base,profit\n1,-7\n") == inputs_for(task, "base,profit\n1,($7.00)\n")
    with pytest.raises(InputError, match=r"new.csv:2: profit is '€7', and training had numbers in \$"):
        inputs_for(task, "base,profit\n1,€7\n")


def test_a_share_is_not_taken_for_a_percentage():
    with pytest.raises(InputError, match="training had numbers in %"):
        inputs_for(task_with("share", lambda n: f"{n % 50}%"), "base,share\n1,0.12\n")


def test_the_notation_of_training_travels_with_the_model():
    task = task_with("weight", lambda n: f"{400 + 9 * n},5", "\t")
    clear = inputs_for(task, "base\tweight\n1\t1500\n")
    assert inputs_for(task, "base\tweight\n1\t1.500\n") == clear
    with pytest.raises(InputError, match=r"could be 1.5 or 1500"):  # another program wrote this one
        inputs_for(task, "base,weight\n1,1.500\n")
    assert inputs_for(task, "base,weight\n1,1.500\n", decimal="comma") == clear
    as_json = task.head.fitted.preprocessor.encode_values([{"base": 1, "weight": 1.125}], ["input 0"])
    assert as_json.tolist() == inputs_for(task, "base\tweight\n1\t1,125\n")


def test_the_order_of_day_and_month_travels_with_the_model():
    task = task_with("sown", lambda n: f"{1 + n % 28}/{1 + n % 12}/2024")
    march, april = (inputs_for(task, f"base,sown\n1,{date}\n") for date in ("2024-03-04", "2024-04-03"))
    assert inputs_for(task, "base,sown\n1,4/3/2024\n") == march != april
    assert inputs_for(task, "base,sown\n1,4/3/2024\n", date_order="month_first") == april


@pytest.mark.parametrize(
    ("known", "respelt"),
    [
        (["True", "False"], ["TRUE", "FALSE"]),
        (["yes", "no"], ["1", "0"]),
        (["Red wine", "Beer"], ["red  wine", "BEER"]),
        (["1", "3+"], ["1.0", "3+"]),
    ],
)
def test_a_later_file_may_spell_a_value_in_another_way(known, respelt):
    task = task_with("kind", lambda n: known[n % 3 % 2])
    first, second = (inputs_for(task, f"base,kind\n1,{one}\n1,{other}\n") for one, other in (known, respelt))
    assert first == second and all(sum(row[1:]) == 1 for row in first)


def test_letters_of_both_cases_stay_apart():
    assert len(column_of(task_with("letter", lambda n: "abcdeABCDE"[n % 10]), "letter")["categories"]) == 10


def test_ngrams_are_the_same_in_every_process_and_release():
    """Stored models depend on these numbers: one word, and six runs of characters in " hi "."""
    expected = [11233, 13467, 25864, 36306, 55545, 57707, 61810]
    assert ngram_ids("Hi", 2**16, 100).tolist() == ngram_ids(" hI\n", 2**16, 100).tolist() == expected


def test_memory_does_not_grow_with_rows_times_categories():
    rows = [[f"s{n % 2000}", "ab"[n % 7 % 2]] for n in range(20_000)]
    Path("a.csv").write_text(table_text([["shop", "y"], *rows]))
    labelled_task(data := {"kind": "table", "path": "a.csv", "label": "y"})  # so that no import is counted
    tracemalloc.start()
    try:
        assert labelled_task(data).train_batch([0, 1], [0, 0])[0].shape == (2, 2000)
        assert tracemalloc.get_traced_memory()[1] < 20_000 * 2000 * 4 / 5
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        (lambda n: f"CHF 1'{n:03}.50", lambda n: 1000.5 + n),
        (lambda n: f'"₹2,13,{n:03}"', lambda n: 213_000 + n),
        (lambda n: f'"$ (1,{n:03}.25)"', lambda n: -1000.25 - n),
        (
            lambda n: f"{n % 9 + 1}.5{'KM'[n % 2]}" if n % 5 else f"{n}K",
            lambda n: (n % 9 + 1.5) * 1000 ** (1 + n % 2) if n % 5 else 1000 * n,
        ),
        (lambda n: f"{n % 30} year{'s' * (n % 30 != 1)}", lambda n: n % 30),
        (lambda n: f"{n}:19:30", lambda n: 60 * n + 19.5),
        (lambda n: f"{n % 12 + 1}:{n % 60:02} PM", lambda n: 60 * ((n + 1) % 12 + 12) + n % 60),
    ],
)
def test_prices_times_and_durations_are_numbers(cell, value):
    values = [value(n) for n in range(ROWS)]
    task = task_with("x", cell)
    assert column_of(task, "x")["mean"] == pytest.approx(statistics.fmean(values[row] for row in task.train.rows))


def test_one_date_in_the_other_order_does_not_swap_the_rest():
    task = task_with("day", lambda n: f"{n % 12 + 1}/{n % 28 + 1}/2024")
    with pytest.raises(InputError, match="new.csv:3: day is '13/4/2024', with the day and the month the other way"):
        inputs_for(task, "base,day\n1,3/4/2024\n1,13/4/2024\n")
    with pytest.raises(InputError, match="'13/4/2024', and the other dates"):
        inputs_for(task, "base,day\n1,3/24/2024\n1,13/4/2024\n")
    as_trained = inputs_for(task, "base,day\n1,4/3/2024\n1,4/13/2024\n1,4/14/2024\n")
    assert inputs_for(task, "base,day\n1,3/4/2024\n1,13/4/2024\n1,14/4/2024\n") == as_trained
    assert inputs_for(task, 'base,day\n1,"Wednesday, April 3, 2024"\n') == as_trained[:1]


def test_a_spreadsheets_percentages_equal_those_of_a_csv():
    import openpyxl

    task = task_with("share", lambda n: f"{n % 50}%")
    book = openpyxl.Workbook()
    for row in (["base", "share"], [1, 0.336]):
        book.active.append(row)
    book.save("new.xlsx")
    table = read_table([Path("new.xlsx")], DataConfig(), ["base"])
    read = task.head.fitted.preprocessor.encode(RawRows(table, DataConfig())).inputs(np.arange(1)).tolist()
    assert read == inputs_for(task, "base,share\n1,33.6%\n")
    task = task_with("share", lambda n: f"0.{n % 50:02}")
    assert inputs_for(task, "base,share\n1,33.6%\n") == inputs_for(task, "base,share\n1,0.336\n")


def test_a_value_far_outside_the_training_range_gets_a_note_and_can_be_declared_missing(capsys):
    task = task_with("price", lambda n: f"{n % 50}.5")
    inputs_for(task, "base,price\n1,60\n1,#DIV/0!\n")
    assert "far outside" not in capsys.readouterr().err
    inputs_for(task, "base,price\n1,20\n1,45355\n")
    assert "new.csv:3: price is '45355', far outside" in capsys.readouterr().err
    assert inputs_for(task, "base,price\n1,45355\n", missing=["45355"]) == inputs_for(task, "base,price\n1,\n")
