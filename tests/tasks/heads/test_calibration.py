"""Probabilities and ranges mean what they say, and a threshold gives the same labels everywhere."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from scipy import optimize, special

import trainkit
from tests.helpers import REPOSITORY, table_text
from tests.serving.conftest import head  # noqa: F401 (a fixture)
from trainkit.tasks.heads.calibration import PRIOR_PRECISION, fit_range, fit_temperature, radius

TABLE = REPOSITORY / "configs/table.yaml"
OWN = ["data.path=a.csv", "data.label=y", "train.steps=80", "device=cpu"]


def loans(path, count, seed):
    """One in twenty is bad. Returns the inputs, and which are."""
    draws = np.random.default_rng(seed)
    x = draws.normal(size=(count, 2)).round(3)
    is_bad = draws.random(count) < special.expit(1.2 * x[:, 0] - 3.5)
    rows = [[*map(str, row), "bad" if bad else "good"] for row, bad in zip(x, is_bad, strict=True)]
    Path(path).write_text(table_text([["u", "v", "y"], *rows]))
    return x, is_bad


def test_the_temperature_is_the_likeliest():
    draws = np.random.default_rng(0)
    logits, offsets = draws.normal(size=(500, 3)), np.array([0.0, -1, 2])
    targets = (logits + 0.5 * offsets + draws.gumbel(size=logits.shape)).argmax(1)

    def cost(factors):
        log_p = special.log_softmax(factors[0] * 3 * logits + factors[1] * offsets, 1)
        return -log_p[range(500), targets].sum() + PRIOR_PRECISION * np.square(factors - 1).sum() / 2

    scale, multiple = optimize.minimize(cost, [1, 1]).x
    found, shifts = fit_temperature(3 * logits, targets, offsets)
    assert [found, *shifts] == pytest.approx([scale, *multiple * offsets], abs=1e-3) and 0.25 < found < 0.42


def test_a_range_holds_nine_values_in_ten_for_small_and_large_values_alike():
    draws = np.random.default_rng(0)
    predicted = draws.uniform(10, 100, 22_000)
    true = predicted * draws.normal(1, 0.1, len(predicted))
    line = fit_range(predicted[:2000], true[:2000])
    is_inside = (np.abs(predicted - true) <= radius(line, predicted))[2000:]
    for part in (predicted[2000:] < 30, predicted[2000:] > 80):
        assert is_inside[part].mean() == pytest.approx(0.9, abs=0.035)
    assert fit_range(predicted[:8], true[:8]) is None


@pytest.mark.parametrize("keys", [[], ["train.class_weights=balanced"]])
def test_the_probabilities_follow_the_true_rate_also_with_class_weights(keys, cli):
    loans("a.csv", 3000, 0)
    _, is_bad = loans("new.csv", 2000, 1)
    ran = cli("run", TABLE, *OWN, *keys)
    assert "not clearly better" not in ran.err and (keys or "It needs a threshold" in ran.err)
    rows = trainkit.load().predict("new.csv")
    assert np.mean([row["probabilities"]["bad"] for row in rows]) == pytest.approx(is_bad.mean(), abs=0.015)
    found = np.mean([row["label"] == "bad" for row, bad in zip(rows, is_bad, strict=True) if bad])
    assert found > 0.6 if keys else found < 0.2
    assert all(row["confidence"] == row["probabilities"][row["label"]] for row in rows)


def test_a_resumed_run_has_the_same_calibration():
    loans("a.csv", 300, 0)
    whole = trainkit.train(TABLE, OWN)
    resumed = trainkit.resume(trainkit.train(TABLE, OWN, stop_at=30))
    assert trainkit.load(whole).head.calibration == trainkit.load(resumed).head.calibration != {}
    assert whole.intervals == resumed.intervals


@pytest.mark.lengthy
def test_a_threshold_gives_the_same_labels_in_predict_eval_the_server_and_exports(cli, head):  # noqa: F811
    loans("a.csv", 1500, 0)
    x, is_bad = loans("new.csv", 300, 1)
    run = trainkit.train(TABLE, [*OWN, "train.class_weights={bad: 3}"]).run_dir
    chances = np.array([row["probabilities"]["bad"] for row in trainkit.load(run).predict("new.csv")])
    expected = np.where(chances > 0.08, "bad", "good").tolist()
    assert 20 < expected.count("bad") < 150

    def labels(answer):
        return [row["label"] for row in answer["predictions"]]

    for threshold in ("0.08", "bad=0.08", "good=0.92"):
        assert labels(cli("predict", run, "new.csv", "--threshold", threshold, "--json").json) == expected
    scored = cli("eval", run, "--data", "new.csv", "--threshold", "0.08", "--json").json
    assert scored["per_class"]["bad"]["recall"] == (chances[is_bad] > 0.08).mean()

    inputs = [{"u": u, "v": v} for u, v in x.tolist()]
    assert labels(head(run, threshold=0.08).http.post("/predict", json={"inputs": inputs}).json()) == expected
    served = head(run).http
    assert labels(served.post("/predict", json={"inputs": inputs, "threshold": {"bad": 0.08}}).json()) == expected
    assert labels(served.post("/predict", json={"inputs": inputs}).json()) != expected
    for wrong in (2, "0.1", True, [0.1], {"ugly": 0.1}, {}):
        assert served.post("/predict", json={"inputs": inputs, "threshold": wrong}).status_code == 400

    assert "'bad' if its probability is above 0.08" in cli("export", run, "--out", "plain", "--threshold", "0.08").out
    assert labels(cli("predict", "plain", "new.csv", "--json").json) == expected
    cli("export", run, "--out", "weighted")
    assert trainkit.load("weighted").predict("new.csv") == trainkit.load(run).predict("new.csv")
    cli("export", run, "--out", "onnx", "--format", "onnx", "--threshold", "0.08")
    columns = {"u": x[:, 0].astype(np.float32), "v": x[:, 1].astype(np.float32)}
    assert onnxruntime.InferenceSession("onnx/model.onnx").run(["label"], columns)[0].tolist() == expected


def test_tags_take_one_threshold_or_one_each(cli):
    Path("a.csv").write_text("amount,y\n" + '1,bug\n2,billing\n3,"billing, bug"\n' * 10)
    model = trainkit.load(trainkit.train(TABLE, [*OWN, "train.steps=3"]))
    assert {tuple(row["labels"]) for row in model.with_threshold(0.01).predict("a.csv")} == {("billing", "bug")}
    each = cli("predict", "a.csv", "--threshold", "bug=0.01", "--threshold", "billing=0.99", "--json").json
    assert {tuple(row["labels"]) for row in each["predictions"]} == {("bug",)}


@pytest.mark.parametrize(
    ("keys", "threshold", "words"),
    [
        ([], "0.5", "this model has 4"),
        (["data.label=weight_g"], "0.5", "two classes or with tags"),
        ([], "a", "probability"),
    ],
)
def test_a_threshold_that_means_nothing_is_refused(keys, threshold, words, cli):
    trainkit.train(TABLE, [*keys, "train.steps=1"])
    assert words in cli("predict", REPOSITORY / "configs/fruit.csv", "--threshold", threshold, status=2).err


@pytest.mark.lengthy
def test_a_pipeline_export_gives_the_calibrated_probabilities(finetune):
    import transformers

    result = finetune("bert", {"train.class_weights": {"spam": 5}})
    trainkit.export(result, "out", threshold={"spam": 0.01})
    Path("new.csv").write_text("body\nsee you at lunch now\n")
    [own], [exported] = (trainkit.load(source).predict("new.csv") for source in (result, "out"))
    with torch.no_grad():
        theirs = transformers.pipeline("text-classification", "out", top_k=None)("see you at lunch now")[0]
    assert {row["label"]: row["score"] for row in theirs} == pytest.approx(own["probabilities"], abs=1e-5)
    assert exported["probabilities"] == pytest.approx(own["probabilities"], abs=1e-5)
    assert exported["label"] == ("spam" if own["probabilities"]["spam"] > 0.01 else "ham")
