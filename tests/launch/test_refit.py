"""`refit` trains on all the data, and never shows a score on that data as validation."""

import json
from pathlib import Path

import pytest

import trainkit
from tests.encoders import write_photos
from tests.helpers import REPOSITORY, prose, table_rows, table_text
from tests.pretrained import write_chats
from trainkit.runs.folder import RunFolder

TABLE = REPOSITORY / "configs/table.yaml"


@pytest.fixture
def parent():
    rows = table_rows(100)
    Path("plants.csv").write_text(table_text(rows[:81]), "utf-8")
    Path("val.csv").write_text(table_text([rows[0], *([*row[:2], "sand", row[3]] for row in rows[81:])]), "utf-8")
    keys = {"data.path": "plants.csv", "data.val_path": "val.csv", "data.label": "species", "train.steps": 40}
    return trainkit.train(TABLE, keys | {"name": "plants", "optim.lr": 0.05})


def test_it_trains_on_every_row_for_as_many_epochs_and_shows_its_parents_figure(parent, cli):
    ran = cli("refit", "plants", "--json")
    run = RunFolder(Path(ran.json["run_dir"]))
    assert (run.manifest["data"]["train_examples"], run.manifest["data"]["val_examples"]) == (100, 0)
    assert (ran.json["step"], run.config["train"]["steps"]) == (round(1.25 * parent.figures["val_step"]), 50)
    assert (
        ran.json["val_loss"] is None
        and "val_acc" not in ran.json
        and "val_" not in (run.path / "metrics.jsonl").read_text()
    )
    assert ran.json["parent"] == {
        "run_id": parent.run_dir.name,
        "val_loss": parent.val_loss,
        **parent.figures,
        "intervals": parent.intervals,
    }
    assert f"Its parent, {parent.run_dir.name}, had validation loss" in ran.err
    assert f"{parent.val_loss:.4f} (parent)" in cli("ls").out and "(parent)" in cli("show").out
    compared = cli("compare", "--json").json
    assert len(compared["groups"]) == 1 and "refit of" in compared["warnings"][0]

    assert "sand" not in cli("predict", "val.csv").err and "sand" in cli("predict", "plants", "val.csv").err
    assert trainkit.load(run.path).head.calibration == trainkit.load(parent).head.calibration
    assert "trained on all its data" in cli("eval", status=2).err
    seen = cli("eval", "--data", "val.csv", "--json").json
    assert seen["split"] == "train" and "was trained on this data" in seen["warnings"][0]
    assert cli("eval", "plants", "--data", "val.csv", "--json").json["split"] == "other"
    cli("export", "--out", "out")
    assert r"val_acc of that run" in Path("out/README.md").read_text()
    assert "already" in cli("refit", run.id, status=2).err


@pytest.mark.lengthy
def test_it_is_an_ordinary_run(parent, cli):
    refit = trainkit.refit(parent, ["train.save_every=1", "train.keep=all"])
    cli("rollback", refit.run_dir, "--to", 1)
    assert trainkit.resume(refit).weights_sha256 == refit.weights_sha256
    assert trainkit.load(refit).head.calibration == trainkit.load(parent).head.calibration
    cli("reproduce", refit.run_dir)
    assert "cannot change" in cli("resume", parent.run_dir, "train.refit_steps=5", status=2).err

    sample = {"input": {"height": 1010, "soil": "clay", "leaves": 1}, "label": "fern", "reviewed": True}
    Path("samples.jsonl").write_text(json.dumps(sample))
    assert (
        cli("learn", refit.run_dir, "samples.jsonl", "--epochs", 1, "--tolerance", 1, "--json").json["val_loss"] is None
    )


@pytest.mark.parametrize("kind", ["text", "chat", "images"])
def test_other_data_is_joined_with_its_validation_files(kind, tiny):
    Path("val.txt").write_text(prose(200, 1), "utf-8")
    keys = {
        "text": lambda: {"data.val_path": "val.txt"},
        "chat": lambda: {"data.kind": "chat", "data.path": write_chats(Path("a.jsonl")), "model.context": 128},
        "images": lambda: {
            "data.kind": "images",
            "data.path": write_photos(),
            "data.val_path": write_photos("more", 3),
        },
    }[kind]()
    parent = trainkit.train(tiny if kind != "images" else {}, keys | {"train.steps": 4})
    before, after = (RunFolder(result.run_dir).manifest["data"] for result in (parent, trainkit.refit(parent)))
    unit = "tokens" if kind == "text" else "examples"
    assert after[f"train_{unit}"] == before[f"train_{unit}"] + before[f"val_{unit}"] + (kind == "text")
