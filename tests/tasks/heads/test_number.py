"""Regression, through every command that applies to it."""

import csv
import io
import json
import random
import statistics
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

import trainkit
from tests.dashboard.conftest import client, root  # noqa: F401 (fixtures)
from tests.helpers import REPOSITORY, announced, newest_run, table_text
from tests.serving.conftest import head  # noqa: F401 (a fixture)
from trainkit.config.load import load_config
from trainkit.experiment.build import prepare_task
from trainkit.experiment.inputs import new_inputs

CONFIG = """\
device: cpu
data: {kind: table, path: houses.csv, label: price, val_fraction: 0.2}
model: {hidden: [16]}
optim: {lr: 0.02}
train: {steps: 100, batch: 32, eval_every: 50}
"""


def houses(count=150, seed=0, surcharge=0):
    """A price is 3,000 for each square metre, 50,000 more by the sea, and noise with a deviation of 5,000."""
    draws, rows = random.Random(seed), [["area", "town", "price"]]
    for _ in range(count):
        area, town = round(draws.uniform(30, 130), 1), draws.choice(["hill", "sea"])
        price = 3000 * area + 50_000 * (town == "sea") + draws.gauss(surcharge, 5000)
        rows.append([str(area), town, f"{price:.2f}"])
    return rows


@pytest.fixture(autouse=True)
def config():
    Path("houses.csv").write_text(table_text(houses()))
    Path("houses.yaml").write_text(CONFIG)
    Path("new.csv").write_text("town,area\nsea,100\nhill,50\n")
    return "houses.yaml"


def test_a_measurement_is_regressed_by_default_and_resumes_exactly(config, cli):
    outcome = cli("run", config)
    assert "for regression on price" in outcome.err and "always guessing the mean: mae" in outcome.out
    unbroken = newest_run()
    assert unbroken.config["objective"] == "regression"
    assert unbroken.manifest["val_mae"] < 8000 < 60_000 < unbroken.manifest["val_baseline_mae"]
    trainkit.train(config, stop_at=33)
    assert "cannot change" in cli("resume", "objective=classification", status=2).err
    assert trainkit.resume().weights_sha256 == unbroken.manifest["weights_sha256"]
    assert cli("reproduce", "--json").json["identical"]


def test_the_metrics_are_those_of_the_predictions_in_the_columns_unit(config, cli):
    Path("other.csv").write_text(table_text(rows := houses(40, seed=1, surcharge=20_000)))
    trainkit.train(config, ["data.val_path=other.csv"])
    true = np.array([float(row[2]) for row in rows[1:]])
    printed = csv.DictReader(io.StringIO(cli("predict", "other.csv", "--csv").out))
    errors = np.array([float(row["value"]) for row in printed]) - true
    guessed = statistics.fmean(float(row[2]) for row in houses()[1:]) - true
    expected = {
        "val_mae": np.abs(errors).mean(),
        "val_rmse": np.sqrt(np.square(errors).mean()),
        "val_r2": 1 - np.square(errors).mean() / true.var(),
        "val_baseline_mae": np.abs(guessed).mean(),
        "val_baseline_rmse": np.sqrt(np.square(guessed).mean()),
    }
    for arguments in ([], ["--data", "other.csv", "train.micro_batch=7"]):
        report = cli("eval", *arguments, "--json").json
        assert {name: report[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    Path("one.csv").write_text(table_text(rows[:2]))
    assert cli("eval", "--data", "one.csv", "--json").json["val_r2"] is None


@pytest.mark.parametrize(
    ("name", "values", "objective"),
    [
        ("price", [1, 2, 3], "regression"),
        ("fee", [9.99, 19.99, 29.99], "regression"),
        ("fee", ["$5", "$10", "$20"], "regression"),
        ("dose", [100, 250, 500], "regression"),
        ("rings", [min(n, 25, n * n % 31) for n in range(60)], "regression"),
        ("label", range(18, 70), "regression"),
        ("quality", [3, 4, 5, 6, 7], "classification"),
        ("price", [0, 1], "classification"),
        ("status", [200, 404, 500], "classification"),
        ("label", range(40), "classification"),
        ("target", range(30), "classification"),
        ("area", ["020", "0161", "0131"], "classification"),
        ("rooms", [1, 2, "3+"], "classification"),
    ],
)
def test_a_quantity_is_a_number_however_few_its_values_and_codes_are_classes(name, values, objective, capsys):
    Path("a.csv").write_text(
        f"x,{name}\n" + "".join(f"{n * 0.37 % 5:.2f},{values[n % len(values)]}\n" for n in range(240))
    )
    config = load_config({"data": {"kind": "table", "path": "a.csv", "label": name}})
    assert prepare_task(new_inputs(config))[0].task_kind == objective
    is_plain = len(values) == 2 or name == "rooms"
    assert is_plain or f"objective={objective}, because" in capsys.readouterr().err


def test_the_target_is_read_in_the_files_own_notation(config):
    expected = trainkit.train(config).weights_sha256
    german = [[row[0], row[1], f"{float(row[2]):_.2f}"] for row in houses()[1:]]
    Path("houses.csv").write_text(table_text([houses()[0], *german], ";").replace(".", ",").replace("_", "."))
    assert trainkit.train(config).weights_sha256 == expected


@pytest.mark.parametrize(
    ("price", "override", "words"),
    [
        ("sold", "seed=0", r"houses.csv:6: price is 'sold', and regression needs a plain number"),
        ("1e200", "data.val_path=houses.csv", "beyond 1e"),
        ("1", "objective=classification", "No class has two examples.*objective=regression"),
        ("1", "objective=chat", "needs classification or regression"),
    ],
)
def test_a_target_that_is_no_number_is_refused_before_a_run_is_made(config, price, override, words):
    rows = houses()
    rows[5][2] = price
    Path("houses.csv").write_text(table_text(rows))
    with pytest.raises(trainkit.InputError, match=words):
        trainkit.train(config, [override])
    assert newest_run() is None


def test_it_is_swept_fine_tuned_and_exported(config, cli):
    cli("sweep", config, "optim.lr=0.02,1e-6", "train.steps=30", "--jobs", 2)
    ranked = cli("compare", "--metric", "val_r2", "--json").json
    assert "lr-0.02" in json.dumps(ranked["groups"][0])
    first = trainkit.train(config)
    tuned = trainkit.train(
        {"data": {"kind": "table", "path": "houses.csv", "label": "price"}},
        {"model.pretrained": first.run_dir, "train.steps": 1},
    )
    assert tuned.figures["val_mae"] < 10_000
    trainkit.export(first, "out")
    assert trainkit.load("out").predict("new.csv") == trainkit.load(first).predict("new.csv")


def test_it_is_served_and_shown_on_the_dashboard(config, head, client, visit):  # noqa: F811
    run = trainkit.train(config)
    sea, hill = (one["value"] for one in trainkit.load(run).predict("new.csv"))
    assert (sea, hill) == pytest.approx((350_000, 150_000), abs=8000)
    served = head(run.run_dir)
    [found] = served.http.post("/predict", json={"input": {"area": 100, "town": "sea"}}).json()["predictions"]
    assert found["low"] < found["value"] == pytest.approx(sea, abs=2) and found["value"] < found["high"]

    page = visit(f"{served.url}/?token={served.http.headers['authorization'].removeprefix('Bearer ')}")
    page.get_by_label("area").click()
    page.keyboard.type("100")
    page.keyboard.press("Tab")
    page.keyboard.type("sea\n")
    expect(page.locator("#result")).to_contain_text(f"Predicted price{int(sea) // 1000},")
    expect(page.locator("#result")).to_contain_text(f"90% range: {int(found['low']) // 10_000}")

    page = visit(f"{client.base_url}/?tab=predictions")
    expect(page.locator(".item")).to_have_count(12)
    reference, output = (float(text) for text in page.locator(".item").first.locator(".pair p").all_text_contents()[:2])
    assert output == pytest.approx(reference, abs=20_000)


def write_samples(rows):
    samples = [
        {"input": {"area": area, "town": town}, "label": float(price), "reviewed": True} for area, town, price in rows
    ]
    Path("samples.jsonl").write_text("\n".join(map(json.dumps, samples)))


def test_learn_promotes_true_samples_and_rejects_those_in_another_unit(config, cli):
    run = trainkit.train(config, ["train.steps=20"]).run_dir
    write_samples([[area, town, 100 * float(price)] for area, town, price in houses(30, seed=1)[1:]])
    assert "labels very unlikely" in cli("learn", run, "samples.jsonl").out
    forced = cli("learn", run, "samples.jsonl", "--trust-labels", "--lr", 0.03)
    assert "its mean absolute error on the original data" in forced.out.lower()
    known = [row[:2] for row in houses()]  # a sample with such an input would correct its label
    write_samples([row for row in houses(60, seed=2) if row[:2] not in known])
    report = cli("learn", run, "samples.jsonl", "--json").json
    assert report["promoted"] and report["after"]["old"]["mae"] < 0.9 * report["before"]["old"]["mae"]
    assert cli("eval", report["run_dir"], "--json").json["val_mae"] == pytest.approx(report["val_mae"], rel=1e-5)
    assert "`serve review` does not apply" in cli("serve", "review", run, "--inbox", "new.csv", status=2).err


def test_a_learner_takes_and_gives_the_columns_unit(config):
    run = trainkit.train(config)
    with trainkit.Learner(run) as learner:
        inputs = learner.encode([{"area": 100, "town": "sea"}])
        before = learner.infer(inputs).item()
        assert before == pytest.approx(trainkit.load(run).predict("new.csv")[0]["value"], abs=2)
        std = statistics.pstdev(float(row[2]) for row in houses()[1:])
        assert learner.train(inputs, [before + std], reviewed=True) == pytest.approx(1, rel=0.1)
        assert learner.infer(inputs).item() > before


def test_a_real_volunteer_trains_it_as_a_local_one_does_and_a_browser_is_not_asked_to(config, spawn, cli):
    job = ["federated.volunteers=1", "federated.rounds=3", "federated.local_steps=30"]
    local = trainkit.train(config, job)
    assert local.figures["val_r2"] > 0.9
    link = announced(spawn("serve", "coordinator", config, *job, "--port", 0, "--no-browser"))
    cli("volunteer", link)
    assert newest_run().store.current().result()["val_mae"] == pytest.approx(local.figures["val_mae"], rel=1e-4)
    assert newest_run().manifest["job"]["layers"] == []


def test_the_example_and_the_real_diabetes_table_beat_the_mean(cli, request):
    assert cli("run", REPOSITORY / "configs/regression.yaml", "--json").json["val_r2"] > 0.8
    path = request.getfixturevalue("shared_data") / "diabetes.csv"
    report = cli("run", REPOSITORY / "configs/table.yaml", f"data.path={path}", "data.label=target", "--json").json
    assert report["val_mae"] < 0.8 * report["val_baseline_mae"]
