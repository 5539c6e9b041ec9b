import statistics
from collections import Counter
from pathlib import Path

import pytest
from scipy import stats

import trainkit
from tests.helpers import table_rows, table_text
from trainkit.data.splits import FoldSplit, Unsplit
from trainkit.runs.locate import list_runs
from trainkit.studies.significance import paired_p_value


@pytest.fixture
def plants():
    Path("plants.csv").write_text(table_text(table_rows(62)))
    Path("plants.yaml").write_text(
        "data: {kind: table, path: plants.csv, label: species}\nmodel: {hidden: [8]}\ntrain: {epochs: 1, batch: 1}\n"
    )
    return "plants.yaml"


def test_each_example_is_held_out_once_and_each_fold_has_its_share_of_every_class():
    labels = ["a"] * 23 + ["b"] * 9 + ["c"] * 2 + ["single"]
    splits = [FoldSplit(4, n).divide(Unsplit(labels, None)) for n in range(4)]
    assert sorted(row for _, held in splits for row in held) == list(range(34))
    for train, held in splits:
        counts = Counter(labels[row] for row in held)
        assert sorted([*train, *held]) == list(range(35))
        assert len(held) in (8, 9) and counts["a"] in (5, 6) and counts["b"] in (2, 3) and counts["c"] < 2


def test_the_p_value_is_that_of_the_corrected_paired_test():
    differences = [0.02, 0.05, -0.01, 0.04, 0.03]
    t = statistics.mean(differences) / (statistics.variance(differences) * (1 / 5 + 1 / 4)) ** 0.5
    assert paired_p_value(differences, 5) == pytest.approx(2 * stats.t.sf(t, 4))


@pytest.mark.parametrize("keys", [["train.class_weights=balanced"], ["data.label=leaves", "objective=regression"]])
@pytest.mark.lengthy
def test_folds_of_unequal_size_are_one_group(plants, cli, in_process, keys):
    command = ["sweep", plants, *keys, "optim.lr=1e-5,1e-2", "--folds", 3]
    found = cli(*command, "--json").json
    assert (found["keys"], found["warnings"]) == (["optim.lr"], [])
    for group in found["groups"]:
        assert [run["fold"] for run in group["runs"]] == [0, 1, 2]
        assert group["mean"] == pytest.approx(statistics.mean(run["val_loss"] for run in group["runs"]))
    assert sorted(run.manifest["data"]["val_examples"] for run in list_runs()) == [20, 20, 21, 21, 21, 21]
    assert "paired t-test over the folds" in cli(*command).out


@pytest.mark.lengthy
def test_compare_trains_runs_again_on_folds_once(plants, cli, in_process):
    for lr in (1e-3, 1e-2):
        trainkit.train(plants, [f"optim.lr={lr}"])
    for _ in range(2):
        assert cli("compare", "--folds", 2, "--csv").out.splitlines()[0] == "rank,optim.lr,val_loss,std,folds,verdict"
        assert len(list_runs()) == 6
    assert "different data" in cli("compare").out


def test_what_cannot_have_folds_is_refused(plants, tiny, cli):
    for arguments, words in [
        ([tiny], "--folds is not for a language model"),
        ([plants, "data.val_path=plants.csv"], "a validation set of its own"),
        ([plants, "federated=true"], "federated=false"),
    ]:
        assert words in cli("sweep", *arguments, "--folds", 3, status=2).err
    assert "62 examples to split into 99 folds" in cli("sweep", plants, "--folds", 99, status=2).err
    assert "below data.folds" in cli("run", plants, "data.folds=3", "data.fold=3", status=2).err
    assert not list_runs()
