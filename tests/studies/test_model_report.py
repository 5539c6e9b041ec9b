"""`eval --worst` and `eval --report`."""

import stat
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect
from sklearn import metrics

import trainkit
from tests.browser import PHONE
from tests.encoders import write_photos
from tests.helpers import REPOSITORY, table_text

TABLE = REPOSITORY / "configs/table.yaml"
MARKUP = "<img src=x onerror=alert(1)>$a$"


def write(path, label, count=500, seed=0):
    """Only `cause` matters. Returns the labels."""
    draws = np.random.default_rng(seed)
    x = draws.normal(size=(count, 2)).round(3)
    labels = [label(cause + draws.normal(0, 0.5), cause) for cause in x[:, 0]]
    rows = [
        [str(cause), str(noise), "ab"[n % 2], y] for n, ((cause, noise), y) in enumerate(zip(x, labels, strict=True))
    ]
    Path(path).write_text(table_text([["cause", MARKUP, "side", "y"], *rows]))
    return labels


def train(label):
    write("a.csv", label)
    return trainkit.train(
        TABLE, {"data.path": "a.csv", "data.label": "y", "train.steps": 60, "train.eval_examples": 30}
    )


def test_the_worst_examples_are_named_by_file_and_line(cli):
    result = train(lambda value, _: f"{value:.3f}")
    true = np.array(write("new.csv", lambda value, _: f"{value:.3f}", 100, 1), float)
    errors = np.abs([row["value"] for row in trainkit.load(result).predict("new.csv")] - true)
    worst = cli("eval", "--data", "new.csv", "--worst", 3, "--json").json["worst"]
    assert [Path(row["input"]).name for row in worst] == [f"new.csv:{row + 2}" for row in np.argsort(-errors)[:3]]
    assert worst[0]["true"] == pytest.approx(true[errors.argmax()], abs=1e-3)
    assert f"new.csv:{errors.argmax() + 2} " in cli("eval", "--data", "new.csv", "--worst", 1).out


def test_thresholds_and_importance_are_those_of_the_predictions(cli):
    def label(value, _):
        return "bad" if value > 1.2 else "good"

    result = train(label)
    is_bad = np.array(write("new.csv", label, 300, 1)) == "bad"
    chances = np.array([row["probabilities"]["bad"] for row in trainkit.load(result).predict("new.csv")])
    Path("new.csv").chmod(0o600)
    report = cli("eval", "--data", "new.csv", "--report", "out/r.html", "--worst", 0, "--json").json
    for row in report["thresholds"]["bad"]:
        assert row["recall"] == metrics.recall_score(is_bad, chances > row["threshold"])
        assert (row["precision"] or 0) == metrics.precision_score(is_bad, chances > row["threshold"], zero_division=0)
    first, *others = report["importance"].items()
    assert first[0] == "cause" and first[1] > 0.5 and all(abs(growth) < 0.1 for _, growth in others)
    assert "furthest off" not in Path("out/r.html").read_text("utf-8")
    assert not stat.S_IMODE(Path("out/r.html").stat().st_mode) & 0o077


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("label", "headings"),
    [
        (
            lambda value, _: MARKUP if value > 1 else "good",
            ["threshold", "Each label", "confuses", "trusted", "columns"],
        ),
        (lambda value, _: f"c{round(5 * value) % 15}", ["Each label", "confuses", "trusted", "columns"]),
        (
            lambda value, cause: f'"{["a"] * (value > 0) + ["b"] * (cause < 1)}"',
            ["threshold", "Each label", "trusted", "columns"],
        ),
        (lambda value, _: f"{value:.3f}", ["against the truth", "columns"]),
        (None, ["threshold", "Each label", "confuses", "trusted"]),
    ],
)
def test_the_report_has_its_parts_shows_text_as_text_and_fits_a_phone(label, headings, cli, visit):
    if label:
        train(lambda value, cause: label(float(value), float(cause)))
    else:
        trainkit.train(
            {"data": {"kind": "images", "path": write_photos(), "val_fraction": 0.5}},
            ["train.steps=1", "optim.lr=1e-9"],
        )
    report = cli("eval", "--report", "r.html", "--json").json
    page = visit(Path("r.html").absolute().as_uri(), **PHONE)
    expect(page.locator("h2")).to_contain_text([*headings, "furthest off", "How it was tested"])
    expect(page.locator(".warning")).to_contain_text([text[:40] for text in report["warnings"]])
    expect(page.locator(".lead")).to_contain_text("expect")
    expect(page.locator("img")).to_have_count(0 if label else len(report["worst"]))
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_a_language_model_gets_a_report_and_no_list_of_examples(tiny, cli):
    trainkit.train(tiny)
    cli("eval", "--report", "r.html")
    assert "perplexity" in Path("r.html").read_text("utf-8")
    assert "--worst lists wrong answers" in cli("eval", "--worst", 3, status=2).err
    assert "should end in .html" in cli("eval", "--report", "a.csv", status=2).err


def test_a_recognisers_worst_clips_are_listed(finetune, cli):
    finetune("whisper", {"train.steps": 1})
    scored = cli("eval", "--worst", 2, "--json").json
    assert [Path(clip["input"]).suffix for clip in scored["worst"]] == [
        ".wav"
    ] * 2 and "all have one speaker" in scored["warnings"][-1]
    assert all(clip["true"] != clip["text"] for clip in scored["worst"])
