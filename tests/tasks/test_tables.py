"""From a table to predictions with the shipped config: the model, its metrics and their warnings."""

import csv
import io
import json
import random
import re
from pathlib import Path

import pytest
import torch
from sklearn import metrics

import trainkit
from tests.helpers import REPOSITORY, newest_run, table_text
from trainkit.runs.folder import RunFolder

TABLE = REPOSITORY / "configs" / "table.yaml"
OWN = ["data.path=a.csv", "data.label=y", "device=cpu"]


def write(name, header, row, count, seed=0):
    draws = random.Random(seed)
    Path(name).write_text(table_text([header, *(list(map(str, row(draws, n))) for n in range(count))]))


def predicted(cli, *arguments):
    return list(csv.DictReader(io.StringIO(cli("predict", *arguments, "--csv").out)))


def order(draws, number):
    """It is late if its note says so, or else if it was placed on a Sunday in the north."""
    word, day, depot = (
        draws.choice(["broken", "fine", "good"]),
        draws.randrange(1, 29),
        draws.choice(["north", "south"]),
    )
    note = f"parcel {draws.randrange(999)} looked {word} at the door"
    is_late = word == "broken" or (day % 7 == 4 and depot == "north")
    return [
        1000 + number,
        note,
        f"2024-02-{day:02}",
        depot,
        f"${draws.randrange(99)}",
        "late" if is_late else "on time",
    ]


def rare(draws, _, shift=0.0):
    is_fraud = draws.random() < 0.05
    return [round(draws.gauss(shift * is_fraud, 1), 3), round(draws.gauss(0, 1), 3), "fraud" if is_fraud else "fine"]


@pytest.mark.lengthy
def test_text_dates_and_categories_are_learnt_together_and_ids_are_copied(cli):
    header = ["OrderId", "note", "placed", "depot", "price", "y"]
    write("a.csv", header, order, 900)
    write("new.csv", header, order, 200, seed=1)
    assert "warning" not in cli("run", TABLE, *OWN).err
    unbroken, rows = newest_run(), predicted(cli, "new.csv")
    true = list(csv.DictReader(Path("new.csv").read_text().splitlines()))
    assert [row["OrderId"] for row in rows] == [row["OrderId"] for row in true]
    assert sum(row["label"] == one["y"] for row, one in zip(rows, true, strict=True)) >= 194  # the text alone: 95%
    assert trainkit.load(unbroken.path).info["step"] == unbroken.store.best().step
    trainkit.train(TABLE, OWN, stop_at=37)
    assert trainkit.resume().weights_sha256 == unbroken.manifest["weights_sha256"]


def test_f1_auc_and_the_baseline_are_scikit_learns(cli):
    write("a.csv", ["u", "v", "y"], lambda draws, n: rare(draws, n, 2.5), 600)
    write("new.csv", ["u", "v", "y"], lambda draws, n: rare(draws, n, 2.5), 400, seed=1)
    assert "always guessing the commonest class" in cli("run", TABLE, *OWN, "train.class_weights=balanced").out
    report, rows = cli("eval", "--data", "new.csv", "--json").json, trainkit.load(newest_run().path).predict("new.csv")
    true = [line.rpartition(",")[2] for line in Path("new.csv").read_text().splitlines()[1:]]
    assert report["val_f1"] == pytest.approx(metrics.f1_score(true, [row["label"] for row in rows], average="macro"))
    scores = [row["probabilities"]["fraud"] for row in rows]
    assert report["val_auc"] == pytest.approx(metrics.roc_auc_score(true, scores), abs=1e-4)
    assert report["val_baseline_acc"] == true.count("fine") / 400
    assert report["per_class"]["fraud"]["recall"] > 0.7
    weights = torch.tensor(list(newest_run().config["train"]["class_weights"].values()))
    targets = torch.tensor([label == "fraud" for label in true]).long()
    log_p = torch.tensor([list(row["probabilities"].values()) for row in rows]).log()
    log_p = (log_p + weights.log()).log_softmax(1)  # the loss is of the weighted probabilities, which choose the label
    assert report["val_loss"] == pytest.approx(-(log_p[range(400), targets] * weights[targets]).mean().item(), rel=1e-4)


def test_a_model_that_learnt_nothing_is_pointed_out_by_run_and_eval(cli):
    write("a.csv", ["u", "v", "y"], rare, 600)
    for said in (cli("run", TABLE, *OWN).err, cli("eval").err):
        assert "is not clearly better than" in said and "never predicts 'fraud'" in said


def test_a_quantity_that_is_taken_for_classes_names_regression(cli):
    write("a.csv", ["u", "y"], lambda draws, n: [draws.random(), draws.randrange(20, 60)], 300)
    assert "objective=regression" in cli("run", TABLE, *OWN, "train.steps=2").err
    assert "objective=regression" not in cli("run", TABLE, *OWN, "train.steps=2", "objective=classification").err


def test_train_metric_chooses_the_best_checkpoint_and_patience_follows_it(cli):
    write("a.csv", ["u", "v", "y"], lambda draws, n: rare(draws, n, 1.5), 600)
    run = RunFolder(trainkit.train(TABLE, [*OWN, "train.metric=auc", "train.patience=3", "train.steps=400"]).run_dir)
    records = map(json.loads, (run.path / "metrics.jsonl").read_text().splitlines())
    aucs = {record["step"]: record["val_auc"] for record in records if "val_auc" in record}
    best = max(aucs, key=aucs.get)
    assert run.store.best().step == best and max(aucs) == best + 3 * 20
    assert "reports only val_loss, val_acc" in cli("run", TABLE, *OWN, "train.metric=val_mae", status=2).err


def test_train_metric_serves_a_language_model_too(tiny):
    run = RunFolder(trainkit.train(tiny, ["train.metric=val_bits_per_byte"]).run_dir)
    assert run.store.best().info()["score"] != run.store.best().result()["val_loss"]


@pytest.mark.lengthy
def test_learn_rejects_a_candidate_that_loses_a_rare_class(cli):
    def row(draws, number):
        label = "rare" if number % 50 == 0 else "ab"[number % 2]
        return [round(draws.gauss({"a": 0, "b": 4, "rare": 8}[label], 0.3), 3), round(draws.random(), 3), label]

    write("a.csv", ["u", "v", "y"], row, 1500)
    cli("run", TABLE, *OWN, "train.steps=300")
    draws = random.Random(1)
    inputs = [{"u": draws.gauss(8, 0.3) if n % 2 else draws.gauss(4, 0.3), "v": draws.random()} for n in range(60)]
    Path("new.jsonl").write_text(
        "".join(json.dumps({"input": one, "label": "b", "reviewed": True}) + "\n" for one in inputs)
    )
    said = cli("learn", newest_run().path, "new.jsonl").out
    assert re.search(
        r"recall of the class 'rare' on the original data is \d+/30, against 30/30", " ".join(said.split())
    )
    assert "original data, class rare" in said and "The model is as it was" in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "label", "metric", "least"),
    [
        ("adult.csv.gz", "income", "val_acc", 0.86),
        ("titanic.csv", "Survived", "val_acc", 0.80),
        ("diabetes.csv", "target", "val_r2", 0.35),
        ("sms.csv", "label", "val_f1", 0.95),
        ("penguins.csv", "species", "val_acc", 0.95),
    ],
)
def test_real_tables_need_no_other_key(name, label, metric, least, shared_data, cli):
    assert "gives the label away" not in cli("run", TABLE, f"data.path={shared_data / name}", f"data.label={label}").err
    assert cli("eval", "--json").json[metric] > least
    assert ("PassengerId" in predicted(cli, shared_data / name)[0]) == (name == "titanic.csv")
