import signal
from collections import Counter
from pathlib import Path

import pytest

import trainkit
from tests.helpers import wait_for
from trainkit import InputError
from trainkit.runs.locate import list_runs
from trainkit.studies import grid
from trainkit.studies.ranges import Range, ranges_in
from trainkit.studies.search import write_best_config


def ranges(config, *arguments):
    return ranges_in(grid.axes(arguments), config)


def test_a_range_is_logarithmic_from_a_factor_of_100_and_whole_for_whole_keys(tiny):
    found = ranges(
        tiny, "optim.lr=1e-4..1e-2", "optim.weight_decay=0..1", "optim.clip=.1..9.9", "train.batch=2..200", "notes=1..2"
    )
    assert {key: (one.low, one.high, one.is_log, one.is_whole) for key, one in found.items()} == {
        "optim.lr": (1e-4, 1e-2, True, False),
        "optim.weight_decay": (0, 1, False, False),
        "optim.clip": (0.1, 9.9, False, False),
        "train.batch": (2, 200, True, True),
    }
    assert ranges(tiny, "model.kind=mlp", "model.hidden=8..64", "data.path=../a..b")["model.hidden"].is_whole
    assert grid.axes(["seed=1..3"]) == {"seed": ["1", "2", "3"]}


def test_values_are_rounded_but_stay_apart_and_within_their_range():
    assert Range(1e-4, 0.1, False).text(0.00123456) == "0.00123"
    assert Range(0.999, 0.9999, False).text(0.99951234) == "0.99951"
    assert Range(0.12345, 5, False).text(0.12346) == "0.12345"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["optim.lr=1e-1..1e-4"], "from a lower number to a higher one"),
        (["optim.lr=0..1"], "optim.lr"),
        (["train.batch=1.5..8"], "train.batch"),
        (["optim.lr=1e-3..1e-2,0.1"], "a range among other values"),
        (["optim.rl=1e-3..1e-2"], "unknown key optim.rl"),
        (["seed=0,1", "--trials", 3], "nothing to search"),
        ([], "Say what to vary"),
    ],
)
def test_a_bad_search_is_refused_before_any_run(tiny, cli, arguments, words):
    assert words in cli("sweep", tiny, *arguments, status=2).err
    assert not list_runs()


@pytest.mark.lengthy
def test_weak_trials_are_paused_and_the_best_becomes_a_config(tiny, cli, in_process):
    command = ["sweep", tiny, "optim.lr=1e-5..1e-1", "optim.schedule=cosine,linear", "train.batch=2..8", "--trials", 9]
    found = cli(*command, "--json").json
    runs = list_runs()
    ends = Counter((run.state, run.manifest["step"]) for run in runs)
    assert ends.keys() == {("paused", 5), ("paused", 10), ("completed", 20)} and ends["completed", 20] < 5
    assert any(run.config["optim"]["lr"] == 0.01 for run in runs)
    best = found["best"]
    assert best["val_loss"] == min(run.manifest["val_loss"] for run in runs if run.state == "completed")
    again = trainkit.train(best["config"], runs="elsewhere")
    assert again.weights_sha256 == trainkit.load(best["run_dir"]).info["weights_sha256"]
    assert best["confirm"].endswith("tiny_best.yaml seed=1,2,3")

    weakest = found["groups"][-1]
    unbroken = [f"{key}={value}" for key, value in weakest["settings"].items()]
    resumed = trainkit.resume(weakest["runs"][0]["run_dir"])
    assert resumed.weights_sha256 == trainkit.train(tiny, unbroken, runs="elsewhere").weights_sha256

    printed = cli(*command).out
    assert len(list_runs()) == 9 and "dropped at step 5" in printed and best["confirm"] in printed


def test_the_configs_own_setting_comes_first_and_derived_keys_are_not_shown(tiny, cli, in_process, monkeypatch):
    command = ["sweep", str(tiny), "train.epochs=0.1", "train.batch=2..16", "optim.lr=1e-3,1e-2", "--trials", "3"]
    monkeypatch.setattr("sys.argv", ["trainkit/__main__.py", *command])
    outcome = cli(*command)
    assert "[1/3] train.batch=4 optim.lr=1e-2:" in outcome.err
    assert "train.batch" in outcome.out and "train.steps" not in outcome.out
    assert "train.steps" in cli(*command, "--json").json["keys"]
    assert list_runs()[0].manifest["command"].startswith("trainkit sweep ")


@pytest.mark.parametrize(
    ("rates", "words"),
    [("1e-2,1e-7", "own setting won: the search found nothing better"), ("1e-2,2e-2", "own setting is row 2.")],
)
def test_the_summary_says_how_the_configs_own_setting_did(tiny, cli, in_process, rates, words):
    assert words in cli("sweep", tiny, f"optim.lr={rates}", "--trials", 2).out


def test_the_weakest_at_each_evaluation_are_the_ones_that_stop(tiny, cli, in_process):
    cli("sweep", tiny, "optim.lr=1e-5..1e-1", "--trials", 5, "--metric", "val_bits_per_byte")
    at_5 = {run.id: next(row for row in run.metrics() if row["step"] == 5)["val_loss"] for run in list_runs()}
    assert {run.id for run in list_runs() if run.manifest["step"] > 5} == set(sorted(at_5, key=at_5.get)[:3])


def test_invalid_and_repeated_settings_are_skipped_and_seeds_are_averaged(tiny, cli, in_process):
    outcome = cli("sweep", tiny, "model.heads=1..4", "seed=0..1", "--json")
    assert sorted((one["settings"]["model.heads"], len(one["runs"])) for one in outcome.json["groups"]) == [
        (1, 2),
        (2, 2),
        (4, 2),
    ]
    assert "the search ends after 3" in outcome.err
    assert outcome.json["best"]["confirm"].endswith("seed=2,3,4")


def test_a_diverged_setting_ends_no_search_and_a_misspelt_metric_does(tiny, cli, in_process):
    found = cli("sweep", tiny, "optim.lr=1e9,1e-2", "--trials", 2, "--json").json
    assert found["best"]["settings"] == {"optim.lr": 0.01}
    assert "Did you mean val_loss" in cli("sweep", tiny, "optim.lr=1e-3..1e-2", "--metric", "valloss", status=2).err


def test_a_run_that_was_paused_before_its_evaluation_goes_on(tiny, cli, in_process):
    paused = trainkit.train(tiny, ["train.eval_every=5"], stop_at=3)
    found = cli("sweep", tiny, "optim.lr=1e-3..1e-1", "--trials", 1, "--json").json
    assert found["best"]["run_dir"] == str(paused.run_dir)


def test_the_best_config_replaces_no_other_file_and_works_from_its_own_folder(tiny):
    Path("configs").mkdir()
    config = tiny.rename("configs/tiny.yaml")
    first = write_best_config(config, {"data.path": "input.txt", "optim.lr": "1e-05"})
    assert write_best_config(config, {"data.path": "input.txt", "optim.lr": "1e-05"}) == first
    assert write_best_config(config, {"optim.lr": "0.5"}).name == "tiny_best_2.yaml"
    assert trainkit.train(first, stop_at=1).step == 1
    with pytest.raises(InputError, match="input.txt"):
        trainkit.train(config)


@pytest.mark.lengthy
def test_a_killed_search_picks_the_trials_of_an_unbroken_one(tiny, cli, spawn, monkeypatch, request):
    command = ["sweep", tiny, "optim.lr=1e-4..1e-1", "train.batch=2..8", "--trials", 7]
    for count in (2, 6):
        process = spawn(*command)
        wait_for(lambda: len(list_runs()) >= count, seconds=300)  # noqa: B023
        process.send_signal(signal.SIGKILL)
        process.wait()
    process = spawn(*command)
    assert process.wait(300) == 0, process.stderr.read()
    request.getfixturevalue("in_process")
    cli(*command, "--runs", "unbroken")

    def study(root):
        return sorted((run.manifest["name"], run.state == "completed") for run in list_runs(root))

    assert study(None) == study("unbroken") and len(study(None)) == 7
    hashes = [
        {run.manifest["weights_sha256"] for run in list_runs(root) if run.state == "completed"}
        for root in (None, "unbroken")
    ]
    assert hashes[0] == hashes[1]
    assert "optim.lr=1e-4..1e-1" in list_runs()[0].manifest["command"]
