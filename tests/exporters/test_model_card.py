"""What exports and served models reveal of the data, by planted values."""

import hashlib
import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

import trainkit
from tests.exporters.readme import example
from tests.helpers import files_holding, newest_run, table_text
from trainkit.serving.app import head_app
from trainkit.serving.loading import Options, opened

RARE = "aaron.planted@example.org"  # it sorts first
ONLY_NUMBER = "7312"
WEIGHTS = "Of the data, this export holds: the trained weights, which can memorise examples; "
CARD = "in its card, the validation metrics and the data files' names and hashes."


@pytest.fixture
def table():
    """Of 400 rows, `desk` has RARE in 4, and 20 desks share the rest. `bonus` has a number in a single row."""
    draws = random.Random(0)
    rows = [["desk", "town", "age", "bonus", "left"]]
    for number in range(400):
        desk = RARE if number < 4 else f"desk{number % 20}@example.org"
        bonus = ONLY_NUMBER if number == 0 else ""
        rows.append(
            [desk, ["Oslo", "oslo", "Oslo", "Rome"][number % 4], str(draws.randrange(20, 70)), bonus, "ny"[number % 2]]
        )
    Path("staff.csv").write_text(table_text(rows))
    data = {"kind": "table", "path": "staff.csv", "val_path": "staff.csv", "label": "left", "numeric": ["bonus"]}
    return {"data": data | {"categorical": ["desk"]}, "model": {"kind": "tabular"}, "train": {"steps": 2}}


def test_only_common_categories_are_recorded_with_their_shares(table):
    columns = {column.name: column for column in trainkit.load(trainkit.train(table)).preprocessor.columns}
    assert columns["town"].common == {"Oslo": 0.75, "Rome": 0.25}
    assert RARE in columns["desk"].categories
    assert sorted(columns["desk"].common) == sorted(f"desk{number}@example.org" for number in range(20))
    assert replace(columns["town"], common={}).example() == ""


@pytest.mark.lengthy
def test_an_onnx_card_quotes_no_rare_value_and_says_what_the_graph_holds(table, cli):
    printed = cli("export", trainkit.train(table).run_dir, "--format", "onnx", "--out", "out").out
    card = Path("out/README.md").read_text()
    for text in (printed, card):
        assert "@example.org" not in text
        assert "'bonus': np.array([0], np.float64)" in text
        assert "'town': np.array(['Oslo'], object)" in text
        assert (
            f"{WEIGHTS}2 class names; the column names; every category's name, however rare (23 in all); "
            f"each number column's mean, deviation, lowest and highest value, bin edges, "
            f"which can be single rows' values; {CARD}\n"
        ) in text
    assert files_holding(RARE, "out") == ["model.onnx"]
    exec(example("out"), {})


@pytest.mark.parametrize("format", ["plain", "litert"])
def test_an_export_with_labels_json_says_that_it_holds_the_ranges(table, cli, format):
    run = trainkit.train(table, ["model.kind=mlp"]).run_dir
    holds = cli("export", run, "--format", format, "--out", "out", "--json").json["holds"]
    assert "(23 in all), and the shares of the common ones; " in holds
    assert "column's mean, deviation, lowest and highest value; " in holds
    assert holds in Path("out/README.md").read_text()
    assert files_holding(RARE, "out") == ["labels.json"]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([], "the characters that occur in the text; "),
        (["data.tokenizer=bpe", "data.vocab_size=260"], "a tokenizer learnt from the text; "),
        (["data.tokenizer=byte"], ""),
    ],
)
def test_a_language_model_says_whether_its_tokenizer_comes_from_the_text(tiny, overrides, words):
    run = trainkit.train(tiny, overrides, stop_at=1)
    assert trainkit.export(run, "out")["holds"] == WEIGHTS + words + CARD
    tuned = {
        "data": {"path": "input.txt"},
        "model": {"pretrained": str(run.run_dir)},
        "train": {"steps": 1, "batch": 2},
    }
    assert "the base run's tokenizer" in trainkit.export(trainkit.train(tuned), "tuned")["holds"]


def test_an_image_classifier_holds_its_classes_and_the_pixel_statistics():
    for number in range(20):
        Path("photos", f"{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 10 * number).save(f"photos/{number % 2}/{number}.png")
    run = trainkit.train({"data": {"kind": "images", "path": "photos"}, "train": {"steps": 1}})
    assert trainkit.export(run, "out")["holds"] == f"{WEIGHTS}2 class names; the pixels' mean and deviation; {CARD}"


def test_a_served_model_names_only_common_categories_and_the_terminal_any(table, cli, host):
    run = trainkit.train(table).run_dir
    row = {"desk": "aaron.planted@example.com", "town": "Rom", "age": 30, "bonus": None}
    with opened([str(run)], Options(10**9)) as served:
        client = host(lambda address: head_app(served, Options(10**9), address, "token", "head"))
        page = client.get("/api/cluster", headers={"authorization": "Bearer token"}).json()["model"]
        near = client.post("/predict", json={"inputs": [row]}).text
        far = client.post("/predict", json={"inputs": [row | {"desk": "?!"}] * 2}).text
    assert page["row"] | {"age": 0} == {"desk": "desk0@example.org", "town": "Oslo", "age": 0, "bonus": 0}
    assert page["columns"][1]["categories"] == ["Oslo", "Rome"]
    assert "Did you mean Rome?" in near
    assert "No row has one of them: desk0@example.org" in far
    assert RARE not in json.dumps(page) + near + far
    Path("new.jsonl").write_text(json.dumps(row))
    assert f"Did you mean {RARE}?" in cli("predict", run, "new.jsonl").err


@pytest.mark.lengthy
def test_no_export_of_a_simulated_private_job_or_its_learner_holds_a_hash_of_the_records():
    Path("plants.csv").write_text(table_text(), "utf-8")
    sha256 = hashlib.sha256(Path("plants.csv").read_bytes()).hexdigest()
    config = {
        "data": {"kind": "table", "path": "plants.csv", "label": "species", "sha256": sha256},
        "model": {"kind": "mlp"},
        "train": {"batch": 4},
        "federated": {"local_data": True, "volunteers": 2, "rounds": 1, "local_steps": 1},
    }
    trainkit.export(trainkit.train(config), "public")
    assert files_holding(sha256, "public") == ["README.md"]

    run = trainkit.train(config, ["federated.privacy.epsilon=8"]).run_dir
    revision = newest_run().manifest["data"]["revision"]
    with trainkit.Learner(run) as learner:
        learner_run = learner.run_dir
    for format in ("plain", "onnx", "litert"):
        assert "hash" not in trainkit.export(run, f"private/{format}", format=format)["holds"]
    trainkit.export(learner_run, "private/learner")
    assert files_holding(sha256[:16], "private") == files_holding(revision[:16], "private") == []
