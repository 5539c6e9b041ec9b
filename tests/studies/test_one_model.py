"""Whatever reports or ranks a run gives the figure that `eval` gives, of the checkpoint that commands use."""

import json
import random
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

import trainkit
from tests.dashboard.conftest import root, server  # noqa: F401 (fixtures)
from tests.helpers import REPOSITORY, newest_run, run_process
from trainkit.runs.folder import MANIFEST, RunFolder
from trainkit.runs.locate import list_runs
from trainkit.runs.metrics_log import late_gain
from trainkit.studies.group import metric_at

TABLE = REPOSITORY / "configs/table.yaml"
OVERFITS = [
    "data.path=noisy.csv",
    "data.label=y",
    "model.kind=tabular",
    "optim.lr=0.02",
    "train.steps=40",
    "train.eval_every=2",
    "train.stop_past_best=false",
    "device=cpu",
]


@pytest.fixture(autouse=True)
def noisy_table():
    draws = random.Random(0)
    rows = [[draws.gauss(0, 1) for _ in range(12)] for _ in range(200)]
    lines = [",".join([*(f"{x:.3f}" for x in row), "ab"[row[0] + draws.gauss(0, 1) > 0]]) for row in rows]
    Path("noisy.csv").write_text("\n".join([",".join("abcdefghijkly"), *lines]))


@pytest.mark.parametrize("keys", [[], ["train.eval_examples=16"], ["train.default_checkpoint=current"]])
def test_every_report_has_the_figure_of_eval(cli, keys):
    ran = cli("run", TABLE, *OVERFITS, *keys, "--json")
    used = cli("eval", "--json").json
    is_current = "train.default_checkpoint=current" in keys
    assert (used["val_loss"] == cli("eval", "--checkpoint", "current", "--json").json["val_loss"]) == is_current

    assert [ran.json[name] for name in ("val_loss", "val_acc", "val_step")] == [
        used[name] for name in ("val_loss", "val_acc", "step")
    ]
    assert f"validation loss {used['val_loss']:.4f}" in next(
        line for line in ran.err.splitlines() if "Completed" in line
    )
    assert cli("ls", "--json").json["runs"][0]["val_loss"] == cli("show", "--json").json["val_loss"] == used["val_loss"]
    assert cli("compare", "--metric", "val_acc", "--json").json["best"]["mean"] == used["val_acc"]
    assert trainkit.resume(newest_run().path).val_loss == used["val_loss"]


def test_a_run_that_an_earlier_version_stored_is_ranked_in_the_same_way(cli):
    result = trainkit.train(TABLE, OVERFITS)
    manifest = json.loads((result.run_dir / MANIFEST).read_text())
    del manifest["best_figures"], manifest["best_checkpoint"]
    (result.run_dir / MANIFEST).write_text(json.dumps(manifest))
    assert cli("compare", "--json").json["best"]["mean"] == result.val_loss < manifest["val_loss"]


def test_a_rollback_that_keeps_the_best_checkpoint_keeps_its_figure(cli):
    result = trainkit.train(TABLE, [*OVERFITS, "train.eval_examples=16", "train.save_every=38"])
    cli("rollback", "--to", "38")
    assert cli("ls", "--json").json["runs"][0]["val_loss"] == result.val_loss == cli("eval", "--json").json["val_loss"]


def test_a_row_is_named_after_the_run_whose_figure_it_shows(cli):
    trainkit.train(TABLE, [*OVERFITS, "name=finished"])
    trainkit.train(TABLE, [*OVERFITS, "name=later"], stop_at=4)
    assert cli("compare").out.splitlines()[1].split()[1] == "finished"


def test_a_rollback_and_a_longer_run_are_reported_as_they_now_are(cli):
    trainkit.train(TABLE, [*OVERFITS, "train.steps=2", "train.eval_every=1", "train.keep=all"])
    seen = set()
    for command in (["ls"], ["rollback", "--to", "1"], ["resume", "train.steps=8"]):
        cli(*command)
        seen.add(loss := cli("eval", "--json").json["val_loss"])
        assert cli("ls", "--json").json["runs"][0]["val_loss"] == loss
    assert len(seen) == 3


@pytest.mark.parametrize("keys", [[], ["train.metric=val_acc"]])
def test_a_search_judges_a_run_at_a_step_as_if_it_had_ended_there(cli, keys):
    paused = trainkit.train(TABLE, [*OVERFITS, *keys, "optim.lr=0.05"], stop_at=20)
    used = cli("eval", "--json").json
    assert used["step"] < 20 and f"paused; {used['val_loss']:.4f} by" in cli("compare", "--metric", "val_loss").out
    trainkit.resume(paused.run_dir)
    assert metric_at(RunFolder(paused.run_dir), "val_loss", 20) == used["val_loss"]
    assert metric_at(RunFolder(paused.run_dir), "val_loss", 21) is None


@pytest.mark.parametrize("values", ["optim.lr=0.001,0.01", "optim.lr=0.001..0.01 --trials 2"])
@pytest.mark.parametrize("choice", ["--metric val_acc", "train.metric=val_acc"])
def test_compare_follows_the_metric_of_the_sweep(cli, in_process, values, choice):
    keys = ["data.path=noisy.csv", "data.label=y", "train.steps=4", "device=cpu"]
    copy = shutil.copy(TABLE, ".")  # a search writes its best setting beside the config
    swept = cli("sweep", copy, *keys, *values.split(), *choice.split(), "--json").json
    trainkit.train(TABLE, keys)
    compared = cli("compare", *(run.path for run in list_runs()[:2]), "--json").json
    assert (swept["metric"], swept["best"]["mean"]) == ("val_acc", compared["best"]["mean"])
    assert cli("compare", "--json").json["metric"] == "val_acc"
    assert cli("compare", "--metric", "val_loss", "--json").json["metric"] == "val_loss"


def test_compare_follows_train_metric_only_if_all_runs_have_it(cli):
    trainkit.train(TABLE, [*OVERFITS, "train.steps=2", "train.metric=val_acc"])
    assert cli("compare", "--json").json["metric"] == "val_acc"
    trainkit.train(TABLE, [*OVERFITS, "train.steps=2"])
    assert cli("compare", "--json").json["metric"] == "val_loss"


def test_the_dashboard_shows_the_metric_that_chose_the_checkpoint(root, server, visit):  # noqa: F811
    result = trainkit.train(TABLE, [*OVERFITS, "train.metric=val_auc"], runs=root)
    page, auc = visit(server.url), f"{result.figures['val_auc']:#.4g}"
    expect(page.locator(".facts > :last-child")).to_have_text([f"val_auc {auc}"])
    expect(page.locator("#heading dt")).to_have_text(
        ["step", "val_auc", "95% interval", "at its best step", "elapsed", "parameters"]
    )
    expect(page.locator("#heading dd").nth(1)).to_have_text(auc)
    expect(page.locator("#heading dd").nth(2)).to_contain_text(f"{result.intervals['val_auc'][0]:.4g}")
    expect(page.locator("#heading dd").nth(3)).to_have_text(str(result.figures["val_step"]))


def test_only_a_run_that_was_still_improving_says_so_and_its_advice_helps(cli):
    assert "still improving" not in cli("run", TABLE, *OVERFITS).out
    printed = cli("run", TABLE, "train.steps=20", "device=cpu").out
    before = newest_run().best_figures["val_loss"]
    assert "It was still improving" in printed and "80 steps may do better" in printed
    advice = next(line for line in printed.splitlines() if "trainkit resume" in line)
    assert cli(*advice.split()[1:], "--json").json["val_loss"] < 0.8 * before


@pytest.mark.parametrize(
    ("losses", "gain"),
    [
        ([(5, 2.0), (10, 1.5)], 0.25),
        ([(5, 2.0), (10, 1.5), (10, 1.0)], 0.25),
        ([(5, 2.0), (7, 1.0), (10, 1.5)], 0),
        ([(0, 9.0), (10, 1.5)], 0),
        ([(5, -1.0), (10, -2.0)], 0),
        ([], 0),
    ],
    ids=["falls", "then all examples", "rises again", "one evaluation", "negative", "none"],
)
def test_the_late_gain_compares_the_end_with_the_first_half(losses, gain):
    assert late_gain([{"step": step, "val_loss": loss} for step, loss in losses]) == gain


@pytest.mark.lengthy
def test_the_best_checkpoint_of_two_ranks_is_scored_on_all_examples(cli):
    ran = run_process("run", TABLE, *OVERFITS, "train.eval_examples=16", "--nproc", 2, "--json")
    result = json.loads(ran.stdout)
    assert result["val_step"] < result["step"]
    assert result["val_loss"] == pytest.approx(cli("eval", "--json").json["val_loss"], rel=1e-5)


def test_a_run_that_is_plainly_past_its_best_stops_with_the_same_model_and_can_be_made_to_go_on(cli):
    keys = [key for key in OVERFITS if "stop_past_best" not in key] + ["train.steps=100"]
    stopped = cli("run", TABLE, *keys, "--json")
    assert stopped.json["step"] < 60 and "plainly past its best" in stopped.err
    assert "Identical" in cli("reproduce").out
    whole = trainkit.train(TABLE, [*keys, "train.stop_past_best=false"])
    assert (whole.step, whole.val_loss) == (100, stopped.json["val_loss"])
    assert (
        trainkit.resume(stopped.json["run_dir"], ["train.stop_past_best=false"]).weights_sha256 == whole.weights_sha256
    )
    assert trainkit.resume(trainkit.train(TABLE, keys), ["train.steps=110"]).step == 110
    assert trainkit.train(TABLE, [*keys, "train.default_checkpoint=current"]).step == 100
