"""Intervals, the test set, and the comparison of two single runs. scipy is the oracle."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics

import trainkit
from tests.helpers import REPOSITORY, prose, table_text
from trainkit.base import student
from trainkit.runs.metrics import ACCURACY
from trainkit.training.intervals import interval

TABLE = REPOSITORY / "configs/table.yaml"
OWN = ["data.path=a.csv", "data.label=y", "train.steps=40", "device=cpu"]


def write(path, count, seed, as_number=False, visits=1):
    """Returns the labels. A patient's visits share their noise."""
    draws = np.random.default_rng(seed)
    x = draws.normal(size=(count, 2))
    y = x[:, 0] + np.repeat(draws.normal(size=count // visits), visits)
    y = y.round(3) if as_number else (y > 0).astype(int)
    rows = [[f"{seed}-{n // visits}", *map(str, x[n]), str(y[n])] for n in range(count)]
    Path(path).write_text(table_text([["patient_id", "u", "v", "y"], *rows]))
    return y


@pytest.mark.parametrize("freedom", [1, 2, 7, 30, 999])
def test_students_distribution_is_scipys(freedom):
    assert student.critical_value(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), abs=1e-4)
    assert student.p_value(3.0, 4.0, freedom) == pytest.approx(2 * stats.t.sf(1.5, freedom))


def test_a_classifiers_intervals_are_wilsons_and_the_bootstraps(cli):
    write("a.csv", 300, 0)
    true = write("new.csv", 400, 1)
    ran = cli("run", TABLE, *OWN, "data.test_path=new.csv", "train.eval_examples=20", "--json").json
    own, other = (cli("eval", *keys, "--json").json for keys in ([], ["--data", "new.csv"]))
    assert ran["intervals"] == own["intervals"] | {f"test{k[3:]}": v for k, v in other["intervals"].items()}
    assert (ran["test_acc"], ran["test_loss"]) == (other["val_acc"], other["val_loss"])

    wilson = stats.binomtest(round(400 * other["val_acc"]), 400).proportion_ci(method="wilson")
    assert other["intervals"]["val_acc"] == pytest.approx(list(wilson), abs=3e-4)
    chances = np.array([row["probabilities"]["1"] for row in trainkit.load().predict("new.csv")])
    assert other["val_loss"] == pytest.approx(metrics.log_loss(true, chances), rel=1e-5)

    def auc(labels, scores):
        return (
            stats.mannwhitneyu(scores[labels == 1], scores[labels == 0]).statistic / labels.sum() / (1 - labels).sum()
        )

    found = stats.bootstrap((true, chances), auc, paired=True, n_resamples=400, method="percentile", rng=0)
    assert other["intervals"]["val_auc"] == pytest.approx(list(found.confidence_interval), abs=0.01)


def test_an_interval_is_over_groups(cli):
    write("a.csv", 300, 0, as_number=True)
    true = write("new.csv", 600, 1, as_number=True, visits=10)
    result = trainkit.train(TABLE, OWN)
    errors = np.abs([row["value"] for row in trainkit.load(result).predict("new.csv")] - true)
    expected = stats.ttest_1samp(errors.reshape(-1, 10).mean(1), 0).confidence_interval()
    low, high = cli("eval", "--data", "new.csv", "--json").json["intervals"]["val_mae"]
    assert high - low == pytest.approx(expected.high - expected.low, rel=0.01) and low == pytest.approx(
        expected.low, rel=0.03
    )
    assert "over 60 values of patient_id" in cli("eval", "--data", "new.csv").out


def test_a_perfect_score_on_few_examples_is_not_certain():
    low, high = interval(ACCURACY, 1.0, [0.0] * 30, 30)
    assert high == 1 and low == pytest.approx(stats.binomtest(30, 30).proportion_ci(method="wilson").low, abs=0.01)


@pytest.mark.parametrize(("sampled", "tolerance"), [(10_000, 0.35), (64, 0.5)])
def test_a_language_models_interval_follows_from_its_windows_losses(tiny, sampled, tolerance):
    Path("val.txt").write_text(text := prose(700, seed=1), "utf-8")
    result = trainkit.train(tiny, {"data.val_path": "val.txt", "train.eval_examples": sampled})
    loaded = trainkit.load(result)
    windows = torch.tensor(loaded.tokenizer.encode(text)).unfold(0, 17, 16)
    losses = torch.nn.functional.cross_entropy(loaded.model(windows[:, :-1]).mT, windows[:, 1:], reduction="none").mean(
        1
    )
    expected = stats.ttest_1samp(losses.detach(), 0).confidence_interval()
    low, high = result.intervals["val_loss"]
    assert low < result.val_loss < high and high - low == pytest.approx(expected.high - expected.low, rel=tolerance)


def test_the_test_set_decides_nothing(cli):
    write("a.csv", 100, 0)
    write("new.csv", 50, 1)
    plain, tested = (cli("run", TABLE, *OWN, *keys, "--json").json for keys in ([], ["data.test_path=new.csv"]))
    assert [tested[key] for key in ("weights_sha256", "val_step")] == [
        plain[key] for key in ("weights_sha256", "val_step")
    ]
    assert "test_" not in Path(tested["run_dir"], "metrics.jsonl").read_text()
    assert "None of these runs has test_acc" in cli("compare", "--metric", "test_acc", status=2).err
    assert f"test loss {tested['test_loss']:.4f}" in cli("show").out
    cli("resume", "train.steps=50", "--stop-at", 45)
    assert cli("show", "--json").json["intervals"] == {}


def test_two_single_runs_are_compared_example_by_example(cli):
    write("a.csv", 200, 0, as_number=True)
    true = write("val.csv", 150, 1, as_number=True)
    runs = [trainkit.train(TABLE, [*OWN, "data.val_path=val.csv", f"optim.lr={lr}"]) for lr in (1e-2, 1e-4)]
    errors = [np.abs([row["value"] for row in trainkit.load(run).predict("val.csv")] - true) for run in runs]
    _, second = cli("compare", "--metric", "val_mae", "--json").json["groups"]
    assert second["verdict"] == "worse" and second["p_value"] == pytest.approx(
        stats.ttest_rel(*errors).pvalue, rel=0.01, abs=1e-9
    )
    assert "example by example" in cli("compare").out

    scores = Path(runs[1].run_dir, "scores.json")
    scores.write_text(json.dumps(json.loads(scores.read_text()) | {"groups": 7}))
    assert cli("compare", "--json").json["groups"][1]["verdict"] == "too few seeds to tell"


def test_training_rows_are_not_taken_for_test_data_nor_weighted_losses_compared(cli):
    write("a.csv", 100, 0)
    Path("some.csv").write_text("".join(Path("a.csv").read_text().splitlines(keepends=True)[:40]))
    ran = cli("run", TABLE, *OWN, "data.test_path=some.csv", "--json")
    assert "test_acc" not in ran.json and "was trained on that data" in ran.err
    assert cli("eval", "--data", "some.csv", "--json").json["split"] == "train"
    trainkit.train(TABLE, [*OWN, "train.class_weights={1: 5}"])
    assert {group["verdict"] for group in cli("compare", "--json").json["groups"]} == {"not comparable"}
    assert cli("compare", "--metric", "val_auc", "--json").json["groups"][1]["p_value"] > 0


def test_the_interval_of_a_perplexity_is_that_of_its_loss(tiny):
    intervals = trainkit.train(tiny).intervals
    assert np.log(intervals["val_perplexity"]) == pytest.approx(intervals["val_loss"], rel=1e-4)
