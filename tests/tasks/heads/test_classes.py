import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trainkit
from tests.helpers import REPOSITORY, table_rows, table_text

HEADER, *ROWS = table_rows()
TABLE = {"device": "cpu", "data": {"kind": "table", "path": "plants.csv", "label": "species", "val_fraction": 0.25}}
QUICK = ["train.steps=60", "train.eval_every=30", "optim.lr=0.01", "model.dropout=0.1"]


@pytest.fixture
def plants():
    Path("plants.csv").write_text(table_text(), "utf-8")
    return trainkit.train(TABLE, QUICK)


def test_a_table_is_learnt_resumes_exactly_and_stores_predictions(plants):
    assert (plants.figures["val_acc"], plants.figures["val_examples"]) == (1, 15)
    trainkit.train(TABLE, QUICK, stop_at=17)
    assert trainkit.resume().weights_sha256 == plants.weights_sha256
    items = json.loads((plants.run_dir / "predictions/items.json").read_text())["items"]
    outputs = json.loads((plants.run_dir / "predictions/step_60.json").read_text())["outputs"]
    assert [item["reference"] for item in items] == [output["label"] for output in outputs]
    assert all([*item["row"].values(), item["reference"]] in ROWS for item in items)


def test_a_reordered_file_that_lacks_a_label_is_scored_by_the_checkpoints_mapping(plants, cli):
    oaks, mosses = ([row for row in ROWS if row[3] == name and row[0] != "NA"] for name in ("oak", "moss"))
    rows = [*oaks[:3], *mosses[:2], [*oaks[3][:3], "moss"]]  # the last is an oak, wrongly called a moss
    Path("other.csv").write_text(table_text([row[::-1] for row in [HEADER, *rows]]), "utf-8")
    report = cli("eval", "--data", "other.csv", "--json").json
    assert (report["labels"], report["confusion"]) == (["fern", "moss", "oak"], [[0, 0, 0], [0, 2, 1], [0, 0, 3]])
    assert report["val_acc"] == 5 / 6
    assert report["per_class"]["oak"] == {"precision": 3 / 4, "recall": 1, "f1": 6 / 7, "support": 3}
    assert report["per_class"]["fern"] == {"precision": None, "recall": None, "f1": None, "support": 0}
    assert "true \\ predicted  fern  moss  oak" in cli("eval", "--data", "other.csv").out
    Path("other.csv").write_text(table_text([HEADER, *rows, ["1", "1", "clay", "elm"]]), "utf-8")
    assert "other.csv:8 has the label 'elm'" in cli("eval", "--data", "other.csv", status=2).err


def test_one_figure_at_any_batch_size(plants, cli):
    assert cli("eval", "--json").json["val_loss"] == plants.val_loss
    for rows in (1, 7, 100):
        assert cli("eval", f"train.micro_batch={rows}", "--json").json["val_loss"] == pytest.approx(
            plants.val_loss, rel=1e-4
        )


def test_predict_needs_only_the_checkpoint(plants, cli):
    shutil.rmtree(plants.run_dir / "data")
    Path("plants.csv").unlink()
    Path("new.csv").write_text("Soil;note;leaves;height\nclay;x;0;1050,5\n\npeat;y;7;\n")
    outcome = cli("predict", plants.run_dir, "new.csv", "--json")
    found = outcome.json["predictions"]
    assert [(Path(one["input"]).name, one["label"]) for one in found] == [("new.csv:2", "fern"), ("new.csv:4", "oak")]
    assert sum(found[0]["probabilities"].values()) == pytest.approx(1)
    assert "new.csv:4: Soil is 'peat', which training never saw" in outcome.err
    assert [row["label"] for row in csv.DictReader(cli("predict", "new.csv", "--csv").out.splitlines())] == [
        "fern",
        "oak",
    ]
    Path("new.csv").write_text("soil,leaves\nclay,0\n")
    assert "no column 'height'" in cli("predict", "new.csv", status=2).err


def test_a_command_for_another_kind_of_model_says_what_to_use(plants, tiny, cli):
    language = trainkit.train(tiny)
    assert "Use `trainkit predict`" in cli("sample", plants.run_dir, status=2).err
    assert "should have the fields prompt" in cli("predict", language.run_dir, "plants.csv", status=2).err
    assert plants.run_dir.name in cli("predict", "plants.csv").err
    assert (
        "needs ensemble or tabular or mlp"
        in cli("run", REPOSITORY / "configs/table.yaml", "model.kind=cnn", status=2).err
    )


def test_a_cnn_learns_a_folder_of_pictures_and_labels_new_ones(cli):
    def stripes(kind, side, seed):
        pixels = np.random.default_rng(seed).integers(60, size=(side, side), dtype=np.uint8)
        pixels[side // 3 : side // 2] += 180
        return Image.fromarray(pixels if kind == "across" else pixels.T)

    for kind in ("across", "down"):
        Path("pictures", kind).mkdir(parents=True)
        for number in range(12):
            stripes(kind, 9 + 4 * (number % 4 == 0), number).save(
                f"pictures/{kind}/{number}.{'png' if number % 2 else 'jpg'}"
            )
    result = trainkit.train(
        {"data": {"kind": "images", "path": "pictures"}, "model": {"kind": "cnn"}}, [*QUICK, "optim.kind=muon"]
    )
    assert result.figures["val_acc"] == 1
    assert json.loads((result.run_dir / "predictions/items.json").read_text())["items"][0]["image"].startswith(
        "data:image/png"
    )
    stripes("down", 40, 99).convert("RGBA").save("new.png")
    assert "new.png  down" in cli("predict", "new.png").out
    assert [one["label"] for one in trainkit.load(result).predict("pictures/across")] == ["across"] * 12
    cli("verify")


def test_the_table_example_learns(cli):
    assert cli("run", REPOSITORY / "configs/table.yaml", "--json").json["val_acc"] > 0.85


@pytest.mark.lengthy
def test_the_real_penguins_and_digits_reach_95_percent(shared_data):
    penguins = {"data.path": shared_data / "penguins.csv", "data.label": "species"}
    assert trainkit.train(REPOSITORY / "configs/table.yaml", penguins).figures["val_acc"] >= 0.95
    digits = {
        "data.path": shared_data / "t10k-images-idx3-ubyte.gz",
        "data.labels": shared_data / "t10k-labels-idx1-ubyte.gz",
    }
    assert trainkit.train(REPOSITORY / "configs/mnist_mlp.yaml", digits).figures["val_acc"] >= 0.95
