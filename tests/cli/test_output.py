"""What reaches a terminal."""

import csv
import io
from pathlib import Path

from tests.helpers import table_rows
from trainkit.cli import output
from trainkit.tasks.language.model import token_metrics

ODD = "oak\x1b[2J\nerror: fake"


def test_control_characters_in_labels_and_names_are_spelt_out_for_a_terminal(cli, monkeypatch):
    rows = [[cell.replace("oak", ODD).replace("soil", "so\x1bil") for cell in row] for row in table_rows()]
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    Path("a.yaml").write_text('name: "a\\e[2J"\ndata: {kind: table, path: a.csv, label: species}\ntrain: {steps: 60}')
    Path("b.csv").write_text(Path("a.csv").read_text().replace("fern", "elm\x1b[2J error: fake"))
    outcomes = [
        cli(*line.split()) for line in ("run a.yaml", "eval", "predict a.csv", "prepare a.yaml", "show", "compare")
    ]
    outcomes.append(cli("eval", "--data", "b.csv", status=2))
    for outcome in outcomes:
        assert "\x1b" not in outcome.out + outcome.err and "\nerror: fake" not in outcome.out + outcome.err
    assert all(r"oak\x1b[2J\nerror: fake" in outcome.out for outcome in outcomes[1:4])
    assert ODD in [row[1] for row in csv.reader(io.StringIO(cli("predict", "a.csv", "--csv").out))]
    monkeypatch.setattr("_pytest.capture.CaptureIO.isatty", lambda _: True)
    assert "\x1b" not in cli("predict", "a.csv", "--csv").out


def test_a_huge_loss_gives_a_short_line_and_no_false_perplexity():
    assert output.metrics(token_metrics({"loss": 2202.0, "count": 1})) == "validation loss 2202.0000"
    assert output.metrics(token_metrics({"loss": 100.0, "count": 1})).endswith("(perplexity 2.69e+43)")
    assert output.metrics({"val_loss": 1e30}) == "validation loss 1e+30"


def test_only_a_run_that_was_still_improving_is_advised_to_train_longer(tiny, cli):
    assert "train.steps=80" in cli("run", tiny).out
    Path("val.txt").write_text("aaa\n" * 50)  # unlike the training text, so learning that makes it worse
    out = cli("run", tiny, "data.val_path=val.txt", "train.steps=60").out
    assert "lower validation loss" in out and "--checkpoint best\n" in out and "train.steps=" not in out
