"""onnxruntime on raw cells and pixels, against `predict` on the same files."""

import csv
import gzip
import random
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from tokenizers import Tokenizer

import trainkit
from tests.encoders import write_photos
from tests.exporters.readme import example
from tests.helpers import REPOSITORY, table_text

OWN = """
from torch import nn

class Gate(nn.Module):
    def forward(self, x):
        return x if {condition} else -x

def build(input_shape, classes):
    return nn.Sequential(nn.Linear(input_shape[0], 8), nn.GELU(), Gate(), nn.Linear(8, classes))
"""


def exported(run):
    assert trainkit.export(run, "out", format="onnx")["difference"] < 1e-4
    exec(example("out"), {})
    assert str(REPOSITORY).encode() not in Path("out/model.onnx").read_bytes()
    return onnxruntime.InferenceSession("out/model.onnx")


def raw_cells(session, rows):
    """As the file has them."""
    inputs = {}
    for one in session.get_inputs():
        cells = [row[one.name.removesuffix("_input")] for row in rows]
        if dtype := {"tensor(float)": np.float32, "tensor(double)": np.float64}.get(one.type):
            numbers = [float(cell.rstrip("%")) if cell.strip() not in ("", "NA") else np.nan for cell in cells]
            inputs[one.name] = np.array(numbers, dtype)
        elif one.type == "tensor(string)":
            inputs[one.name] = np.array(cells, object)
    return inputs


def assert_agrees(session, inputs, predictions, tolerance=1e-4):
    probabilities, labels = session.run(None, inputs)
    assert labels.tolist() == [one["label"] for one in predictions]
    np.testing.assert_allclose(
        probabilities, [list(one["probabilities"].values()) for one in predictions], atol=tolerance
    )


def write_orders():
    draws, rows = random.Random(0), []
    for number in range(400):
        time = draws.choice(["", " 09:30:00", "T17:05"])
        rows.append(
            {
                "value": "" if number % 19 == 3 else f"{draws.uniform(0, 100):.2f}",
                "Home Town": draws.choice(["Oslo", " oslo", "Köln", "NA", ""]),
                "when": f"{draws.randint(1998, 2003)}-{draws.randint(1, 12):02}-{draws.randint(1, 28):02}{time}"
                * (number % 23 > 0),
                "note": " ".join(draws.choices(["Late", "parcel", "came", "café", "£12", "again"], k=8)),
                "price": f"{draws.gauss(5000, 900):.1f}",
                "gift": draws.choice(["yes", "No", "TRUE", "false", ""]),
                "discount": f"{draws.randint(0, 40)}%",
                "weight": draws.choice(["-999", "1.5", "2", "7.25", "12"]),
                "kind": draws.choice("ab"),
            }
        )
    write_rows("orders.csv", rows)
    return rows


@pytest.mark.parametrize(("kind", "label"), [("tabular", "kind"), ("mlp", "price")])
def test_a_table_with_every_kind_of_column_predicts_from_its_raw_cells(kind, label):
    rows, data = write_orders(), {"kind": "table", "path": "orders.csv", "label": label, "text": ["note"]}
    data["missing"] = ["-999"]
    model = trainkit.load(
        run := trainkit.train({"data": data, "model": {"kind": kind}}, ["train.steps=20", "optim.lr=0.01"])
    )
    session, [note] = exported(run), [column for column in model.preprocessor.columns if column.name == "note"]
    assert {"value_input", "Home Town", "when"} < {one.name for one in session.get_inputs()}
    assert "trainkit" not in Path("out/ngrams.py").read_text()
    ids = runpy.run_path("out/ngrams.py")["encode"]([row["note"] for row in rows], note.buckets, note.ngrams)
    inputs, expected = raw_cells(session, rows) | {"note": ids}, model.predict("orders.csv")
    if label == "kind":
        assert_agrees(session, inputs, expected)
    else:
        np.testing.assert_allclose(session.run(["value"], inputs)[0], [one["value"] for one in expected], atol=0.2)


def write_rows(name, rows):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def trained_on(rows, kind="ensemble", **data):
    write_rows("rows.csv", rows)
    config = {"data": {"kind": "table", "path": "rows.csv", "label": "y", **data}, "optim": {"lr": 0.005}}
    return trainkit.train(config, ["train.steps=30", "train.batch=64", f"model.kind={kind}"])


def test_unix_times_keep_their_seconds_and_ordinary_numbers_stay_float32():
    times = random.Random(0).sample(range(1_700_000_000, 1_700_003_600), 500)
    rows = [{"time": str(time), "load": f"{time % 97 / 9:.2f}", "y": "ab"[time > 1_700_001_800]} for time in times]
    session = exported(run := trained_on(rows))
    assert {given.name: given.type for given in session.get_inputs()} == {
        "time": "tensor(double)",
        "load": "tensor(float)",
    }
    assert_agrees(session, raw_cells(session, rows), trainkit.load(run).predict("rows.csv"))


WORDS = ["New York", "Köln", "Straße", "İzmir", "ΟΔΟΣ", "a+b (c)", "St. John", "etc..", "12", "-3", "東京", "", "x"]
RESPELT = ["nEw   YORK", "\tnew york.", "New\u00a0York", "Ｎｅｗ Ｙｏｒｋ", "KO\u0308LN", "STRASSE", "strAßE", "İZMIR"]
RESPELT += ["οδος", "A+B (C)", "aab c", "st. john.", "stx john", "ETC..", "etc.", "12.00", "12.5", "-3.0"]
RESPELT += [" 東京\u3000", "n/A", " NULL ", "UNKNOWN", "NewYork", "\ufeffx"]


@pytest.mark.parametrize(
    ("known", "others"),
    [
        (WORDS, RESPELT),
        (["yes", "no"], ["Y", "n", "True", "FALSE", "1.0", "0", " YES.", "maybe", ""]),
        (list("abcdeABCDE"), ["A ", " a", "B.", "f"]),
    ],
    ids=["words", "boolean", "cased letters"],
)
def test_a_category_is_known_in_every_spelling_that_predict_knows(known, others):
    rows = [{"c": known[n % len(known)], "y": f"y{n % len(known)}"} for n in range(20 * len(known))]
    session = exported(run := trained_on(rows, "tabular", categorical=["c"], missing=["unknown"]))
    write_rows("new.csv", new := [{"c": cell, "id": "1"} for cell in known + others])
    predictions = trainkit.load(run).predict("new.csv")
    assert len({prediction["label"] for prediction in predictions[: len(known)]}) == len(known)
    assert_agrees(session, raw_cells(session, new), predictions)


def test_a_module_of_ones_own_is_exported_or_refused_by_its_layer():
    Path("plants.csv").write_text(table_text())
    Path("good.py").write_text(OWN.format(condition="True"))
    Path("bad.py").write_text(OWN.format(condition="x.sum() > 0"))
    data = {"kind": "table", "path": "plants.csv", "label": "species"}
    good, bad = (
        trainkit.train({"data": data, "model": {"kind": f"{name}.py:build"}}, ["train.steps=3"])
        for name in ("good", "bad")
    )
    session, rows = exported(good), list(csv.DictReader(table_text().splitlines()))
    assert_agrees(session, raw_cells(session, rows), trainkit.load(good).predict("plants.csv"))
    with pytest.raises(trainkit.InputError, match=r"The layer 2 \(Gate\) cannot be exported"):
        trainkit.export(bad, "refused", format="onnx")
    assert not Path("refused").exists()


@pytest.mark.parametrize("name", ["cnn", "dinov2"])
def test_an_image_model_takes_the_pixels_of_any_size(finetune, name):
    if name == "cnn":
        run = trainkit.train(
            {"data": {"kind": "images", "path": str(write_photos())}, "model": {"kind": "cnn"}}, ["train.steps=12"]
        )
    else:
        run = finetune(name, {"model.lora.rank": 2})
    session = exported(run)
    Image.open(next(Path("photos/red").iterdir())).resize((41, 57)).save("tall.png")
    assert_agrees(
        session, {"pixels": np.asarray(Image.open("tall.png"))[None]}, trainkit.load(run).predict("tall.png"), 0.01
    )


@pytest.mark.lengthy
def test_a_text_encoder_has_its_tokenizer_beside_it(finetune):
    session = exported(run := finetune("bert"))
    texts = [row["body"] for row in csv.DictReader(Path("messages.csv").read_text().splitlines())]
    encoded = Tokenizer.from_file("out/tokenizer.json").encode_batch(texts)
    inputs = {"input_ids": [one.ids for one in encoded], "attention_mask": [one.attention_mask for one in encoded]}
    assert_agrees(session, inputs, trainkit.load(run).predict("messages.csv"))


def test_other_models_and_options_are_refused(tiny, cli):
    trainkit.train(tiny, ["train.steps=1"])
    for options, said in [
        ("onnx", "use --format gguf"),
        ("tflite", "onnx, gguf or litert"),
        ("gguf --trainable a", "--format litert"),
    ]:
        assert said in cli("export", "--out", "out", "--format", *options.split(), status=2).err


@pytest.mark.slow
def test_all_of_adult_gets_predicts_labels_without_torch(shared_data):
    run = trainkit.train(
        REPOSITORY / "configs/table.yaml", [f"data.path={shared_data / 'adult.csv.gz'}", "data.label=income"]
    )
    session, rows = (
        exported(run),
        list(csv.DictReader(gzip.decompress((shared_data / "adult.csv.gz").read_bytes()).decode().splitlines())),
    )
    assert_agrees(session, raw_cells(session, rows), trainkit.load(run).predict(shared_data / "adult.csv.gz"))
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.modules.update(torch=None, trainkit=None)\n{example('out')}"],
        check=True,
    )
