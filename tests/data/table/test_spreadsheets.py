"""A workbook gives the table that a person sees in it."""

from pathlib import Path

import openpyxl
import pytest

from trainkit import InputError
from trainkit.config.data import DataConfig
from trainkit.data.table.table_files import read_table


def read(sheets, change=lambda _: None, **keys):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    change(book)
    book.save("a.xlsx")
    return read_table([Path("a.xlsx")], DataConfig(kind="table", path="a.xlsx", label="y", **keys), ["y"])


def test_a_merged_cell_has_its_value_in_each_row_and_column():
    rows = [["Rents"], ["region", "a", "b", "y"], ["north", 1, None, 5], [None, 2, 3, 6], [None, 4, 4, 7]]
    table = read({"S": rows}, lambda book: [book["S"].merge_cells(cells) for cells in ("A1:D1", "A3:A4", "B3:C3")])
    assert table.cells == {"region": ["north", "north", ""], "a": list("124"), "b": list("134"), "y": list("567")}


def test_sheets_with_one_header_are_one_table_and_the_others_are_named(capsys):
    sheets = {
        "Notes": [["made in May"]],
        "Jan": [["x", "y"], [1, "a"]],
        "Feb": [["Y", "x"], ["b", 2]],
        "Old": [["x", "y"], [9, "c"]],
        "Totals": [["y", "count"], ["a", 1]],
    }
    table = read(sheets, lambda book: setattr(book["Old"], "sheet_state", "hidden"))
    assert table.cells == {"x": ["1", "2"], "y": ["a", "b"]} and table.places == ["a.xlsx[Jan]:2", "a.xlsx[Feb]:2"]
    assert "reading the sheets Jan, Feb, and not Totals" in capsys.readouterr().err
    assert read(sheets, sheet=["Feb", "Old"]).cells["x"] == ["2", "9"]
    with pytest.raises(InputError, match="no sheet 'Febr'. Did you mean Feb"):
        read(sheets, sheet="Febr")


def test_totals_are_skipped_wherever_they_stand_and_a_name_is_no_total():
    north, south = [["a", 2, 1500], ["b", 3, 2250]], [["Total Recall", 1, 900], ["d", 4, 1200], ["e", 2, 800]]
    subtotals = [*north, ["North total", 5, 3750], *south, ["Subtotal", 7, 2900], ["Grand Total", None, 6650]]
    header = ["name", "rooms", "y"]
    table = read({"A": [header, *subtotals], "B": [header, *north, ["Total", 5, 3750], ["Source: a survey"]]})
    assert table.cells["name"] == ["a", "b", "Total Recall", "d", "e", "a", "b", "Source: a survey"]
