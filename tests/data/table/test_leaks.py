"""Warnings that something gives the label away, and their absence on sound tables."""

import random
from pathlib import Path

import pytest

from tests.helpers import labelled_task, table_text


def warnings_for(extra, copies=1, is_sorted=False, name="extra", split=None):
    draws = random.Random(0)
    labels = [draws.choice("ab") for _ in range(300 // copies)]
    rows = [
        [f"{draws.gauss(label == 'a', 1):.3f}", f"{draws.random():.3f}", extra(number, label), label]
        for number, label in enumerate(sorted(labels) if is_sorted else labels)
    ]
    Path("a.csv").write_text(table_text([["x", "z", name, "y"], *rows * copies]))
    return labelled_task({"kind": "table", "path": "a.csv", "label": "y", "split": split}).data_warnings


@pytest.mark.parametrize(
    ("words", "extra", "keys"),
    [
        ("extra alone gives the label away", lambda n, label: f"{label}{n % 3}", {}),
        ("Whether extra is missing gives", lambda n, label: str(n * n) if label == "a" else "", {}),
        ("sorted by the label, and extra follows", lambda n, label: str(n * n), {"is_sorted": True}),
        ("sorted by the label", lambda n, label: f"{1700 + n}-01-01", {"is_sorted": True}),
        ("have the same inputs as a training row", lambda n, label: "k", {"copies": 2, "split": "random"}),
        (
            "share their patient_id and their label",
            lambda n, label: f"{label}{n // 8}",
            {"name": "patient_id", "split": "random"},
        ),
    ],
)
def test_a_leak_is_named(words, extra, keys):
    assert any(words in warning for warning in warnings_for(extra, **keys))


@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_sound_table_gets_no_warning(is_sorted):
    assert warnings_for(lambda n, label: label if n % 5 else "c", is_sorted=is_sorted) == []
