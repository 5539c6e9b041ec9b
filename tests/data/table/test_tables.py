import json
import statistics
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow.parquet
import pytest

from tests.helpers import labelled_task, table_rows, table_text
from trainkit import InputError

CLEAN = table_text()
HEADER, *ROWS = table_rows()


def prepared(content, **keys):
    Path("a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return labelled_task({"kind": "table", "path": "a.csv", "label": "species"} | keys)


def essence(data):
    arrays = [
        get(np.arange(len(split))).tolist() for split in (data.train, data.val) for get in (split.inputs, split.targets)
    ]
    return data.head.labels, data.head.fitted.preprocessor.columns, arrays


def edited(line, column, value):
    rows = table_rows()
    rows[line - 1][column] = value
    return table_text(rows)


def with_column(name, cell):
    return table_text([[*HEADER, name], *([*row, cell(number)] for number, row in enumerate(ROWS))])


def heights_as(form):
    return [HEADER, *([row[0] if row[0] == "NA" else form(float(row[0])), *row[1:]] for row in ROWS)]


AS_PEOPLE_SAVE_IT = {
    "byte-order mark and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "Excel's Unicode text": table_text(delimiter="\t").encode("utf-16"),
    "decimal commas": table_text(delimiter=";").replace(".", ","),
    "German thousands": table_text(heights_as(lambda n: f"{n:,.2f}".translate(str.maketrans(",.", ".,"))), ";"),
    "English thousands": table_text(heights_as(lambda n: f'"{n:,.2f}"')),
    "a sep line": "sep=|\n" + table_text(delimiter="|"),
    "empty rows": "\n" + CLEAN.replace("oak\n", "oak\n\n,,,\n"),
    "a title": "Plants by height, species\nspecies,,,\n,,,\n" + CLEAN,
    "stray spaces": table_text(delimiter=" , ").replace("\n", "\u00a0\n"),
    "letter case": CLEAN.replace("height,leaves,soil,species", "HEIGHT,Leaves,Soil,Species"),
    "quotes everywhere": table_text([[f'"{cell}"' for cell in row] for row in table_rows()]),
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "other column order": table_text([row[::-1] for row in table_rows()]),
    "pandas' index": table_text([["", *HEADER], *([str(n), *row] for n, row in enumerate(ROWS))]),
    "two files joined": table_text([HEADER, *ROWS[:9], HEADER, *ROWS[9:]]),
    "other marks for missing": CLEAN.replace("NA", "", 1).replace("NA", "#N/A"),
    "a value in several spellings": CLEAN.replace("clay", "Clay", 3).replace("clay", "ｃｌａｙ.", 2),
    "a label in several spellings": CLEAN.replace("oak", "OAK", 3),
    "a last row of totals": CLEAN + f",{sum(int(row[1]) for row in ROWS)},,Total\n",
    "a column of ids": with_column("name", lambda n: f"plant{n}"),
    "decomposed accents": CLEAN.replace("ö", "o\u0308", 5),
}


@pytest.mark.parametrize("form", AS_PEOPLE_SAVE_IT)
def test_a_table_as_people_save_it_gives_the_clean_files_result(form):
    assert essence(prepared(AS_PEOPLE_SAVE_IT[form])) == essence(prepared(CLEAN))


REFUSED = {
    "a.csv:5: height is '12O0'": edited(5, 0, "12O0"),
    "a.csv:5: height is 'inf'": edited(5, 0, "inf"),
    "a.csv:6: height is '1,5'": edited(6, 0, '"1,5"'),
    "a.csv:8 has 5 cells": edited(8, 0, "1,5"),
    "a.csv:62 has 2 cells": CLEAN + "1,2\n",
    "a.csv:4 has a quote that is never closed": edited(4, 0, '"open'),
    "a.csv:9 has a quote that is never closed": edited(9, 3, '"oak'),
    "a.csv:4 has a quote that is not closed until line 8": with_column("note", lambda n: '"' if n in (2, 6) else "ok"),
    "seems to have no header": table_text(ROWS),
    "two columns called 'height'": edited(1, 1, "Height"),
    "Did you mean specie?": edited(1, 3, "specie"),
    "Write them in one unit": with_column("price", lambda n: f"{'$€'[n % 2]}{3 * n}"),
    "data.date_order=day_first": with_column("sown", lambda n: f"{1 + n % 12:02}/{1 + n % 7:02}/2024"),
    "could be 1.2 or 1200": table_text(heights_as(lambda _: "1.200"), ";"),
    "data.encoding": CLEAN.encode("cp1252"),
    "header and no rows": table_text([HEADER]),
    "is empty": "\n",
    "save the sheet as CSV": b"PK\x03\x04rest",
    "two classes or more": CLEAN.replace("moss", "oak").replace("fern", "oak"),
    "an id or a measurement": table_text([HEADER, *([*row[:3], f"p{n // 2}"] for n, row in enumerate(ROWS))]),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_be_read_for_sure_is_refused_with_its_place(words):
    with pytest.raises(InputError) as error:
        prepared(REFUSED[words])
    assert words in str(error.value)


def test_the_keys_that_refusals_name_do_settle_them():
    assert essence(prepared(table_text(ROWS), columns=HEADER)) == essence(prepared(CLEAN))
    assert prepared(CLEAN.replace("oak", "NA"), not_missing=["NA"]).head.labels == ["NA", "fern", "moss"]
    assert essence(prepared(CLEAN.replace("NA", "-999"), missing=["-999"])) == essence(prepared(CLEAN))
    for decimal, mean in [("point", 1.2), ("comma", 1200)]:
        data = prepared(REFUSED["could be 1.2 or 1200"], decimal=decimal)
        assert data.head.fitted.preprocessor.columns[0].mean == pytest.approx(mean)


def test_all_doubtful_columns_are_refused_at_once():
    rows = [[*row, f"{1 + n % 12}/{1 + n % 7}/2024", f"{'$€'[n % 2]}{n}"] for n, row in enumerate(ROWS)]
    rows[3][0] = "tall"
    with pytest.raises(InputError, match="3 columns need a decision") as error:
        prepared(table_text([[*HEADER, "sown", "price"], *rows]))
    assert all(f": {name} is" in str(error.value) for name in ("height", "sown", "price"))


def records():
    return [
        {"height": None if row[0] == "NA" else float(row[0]), "leaves": int(row[1]), "soil": row[2], "species": row[3]}
        for row in ROWS
    ]


def write_spreadsheet(path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the survey"])
    sheet = book.create_sheet("Plants")
    for row in [["Plants by height"], [], HEADER, *(list(record.values()) for record in records())]:
        sheet.append(row)
    book.save(path)


WRITERS = {
    "a.parquet": lambda path: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records()), path),
    "a.xlsx": write_spreadsheet,
    "a.json": lambda path: Path(path).write_text(json.dumps(records(), indent=2)),
    "a.jsonl": lambda path: Path(path).write_text("".join(json.dumps(record) + "\n" for record in records())),
}


@pytest.mark.parametrize("name", WRITERS)
def test_other_formats_give_the_csv_files_result_and_a_cut_file_is_refused(name):
    WRITERS[name](name)
    assert essence(prepared(CLEAN, path=name)) == essence(prepared(CLEAN))
    Path(name).write_bytes(Path(name).read_bytes()[:-30])
    with pytest.raises(InputError, match=name):
        prepared(CLEAN, path=name)


def test_long_cells_and_cells_of_several_lines_are_read():
    notes = {3: "word " * 28_000, 9: '"Dear all,\nit grew, at last, 2 cm.\n\nYours"'}
    data = prepared(with_column("note", lambda n: notes.get(n, f"seen on walk number {n}")))
    assert data.train_size + data.val_size == len(ROWS)
    assert len(data.train.show(3)["row"]["note"]) == 139_999


@pytest.mark.parametrize(
    ("last_rows", "kept"),
    [
        (["Total,{sum}", "Count,40"], 0),
        (["Gesamt,{sum}"], 0),
        ([",{mean}"], 0),
        (["average,7"], 1),
        (["total,9"], 1),
    ],
)
def test_rows_of_totals_are_told_by_their_values(last_rows, kept):
    values = [3 + (7 * n) % 13 for n in range(40)]
    rows = [f"{['good', 'average', 'total'][n % 3]},{value}" for n, value in enumerate(values)]
    rows += [row.format(sum=sum(values), mean=statistics.fmean(values)) for row in last_rows]
    data = prepared("species,x\n" + "\n".join(rows))
    assert (data.train_size + data.val_size, data.head.labels) == (40 + kept, ["average", "good", "total"])


def test_na_among_other_codes_is_a_class():
    content = CLEAN.replace("oak", "NA").replace("moss", "EU").replace("fern", "SA")
    assert prepared(content).head.labels == ["EU", "NA", "SA"]


@pytest.mark.parametrize("spelling", ["clay;", "cl ay"])
def test_a_category_that_is_nearly_another_gets_a_note(spelling, capsys):
    prepared(CLEAN.replace("clay", spelling, 5))
    assert "which count as different" in capsys.readouterr().err


def test_inputs_are_as_worked_out_by_hand_from_the_training_rows_alone():
    data = prepared(CLEAN)
    heights = [float(ROWS[row][0]) for row in data.train.rows if ROWS[row][0] != "NA"]
    leaves = [float(ROWS[row][1]) for row in data.train.rows]

    def scaled(cell, among):
        return (float(cell) - statistics.fmean(among)) / statistics.pstdev(among)

    for split in (data.train, data.val):
        for row, inputs in zip(split.rows, split.inputs(np.arange(len(split))), strict=True):
            height, count, soil, _ = ROWS[row]
            first = [0, 1] if height == "NA" else [scaled(height, heights), 0]
            assert inputs.tolist() == pytest.approx(
                [*first, scaled(count, leaves), int(soil == "clay"), int(soil == "löss")], abs=1e-6
            )
    assert prepared(edited(data.val.rows[0] + 2, 0, "99999")).head.fitted == data.head.fitted
