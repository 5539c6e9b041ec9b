"""Dates, and numbers beyond the training range, do not make a model extrapolate wildly."""

from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pytest

import trainkit
from tests.helpers import REPOSITORY, labelled_task, table_text

TABLE = REPOSITORY / "configs/table.yaml"


def inputs_at(level, days, *later):
    """The encoded inputs of rows that differ only in how late they are. 28 years on, the calendar is the same."""
    draws, numbers = np.random.default_rng(0), np.arange(days)
    heat = np.sin(numbers / 58)
    targets = level(numbers, heat) + draws.normal(0, 0.1, days)
    rows = [
        [
            str(date(2001, 1, 1) + timedelta(int(n))),
            f"{2001 + n / 365:.4f}",
            f"{heat[n] + draws.normal(0, 0.2):.2f}",
            f"{y:.3f}",
        ]
        for n, y in zip(numbers, targets, strict=True)
    ]
    Path("a.csv").write_text(table_text([["date", "as_year", "heat", "y"], *rows]))
    preprocessor = labelled_task({"kind": "table", "path": "a.csv", "label": "y"}).head.fitted.preprocessor
    values = [{"date": f"{year}-02-01", "as_year": year + 0.09, "heat": 0} for year in later]
    return preprocessor.encode_values(values, ["row"] * len(values), warn=lambda _: None).tolist()


def test_a_season_is_not_taken_for_a_trend():
    early, late = inputs_at(lambda n, heat: 5 * heat, 300, 2001, 2029)
    assert early == late


def test_a_trend_is_seen_and_stops_at_the_last_training_row():
    early, late, later = inputs_at(lambda n, heat: n / 100 + heat, 900, 2001, 2029, 2057)
    assert early != late == later


@pytest.mark.parametrize("kind", ["tabular", "mlp"])
def test_a_number_far_beyond_the_range_gets_a_note_and_a_prediction_near_the_labels(kind, cli):
    Path("a.csv").write_text("bmi,cost\n" + "".join(f"{18 + n / 10},{180 + n}\n" for n in range(240)))
    Path("new.csv").write_text("bmi\n266\n")
    trainkit.train(TABLE, {"data.path": "a.csv", "data.label": "cost", "model.kind": kind, "train.steps": 60})
    found = cli("predict", "new.csv", "--json")
    assert 350 < found.json["predictions"][0]["value"] < 540 and "far outside the range" in found.err
