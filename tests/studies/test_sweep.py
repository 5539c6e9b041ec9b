import signal
from pathlib import Path

import pytest

import trainkit
from tests.helpers import wait_for, wait_for_checkpoint
from trainkit import InputError
from trainkit.runs.locate import list_runs
from trainkit.studies import grid
from trainkit.studies.trials.local import device_share


def test_values_split_at_commas_outside_brackets_and_quotes():
    axes = grid.axes(["model.hidden=[8],[8, 8]", "notes='a,b',it's", "seed=0,1"])
    assert axes == {"model.hidden": ["[8]", "[8, 8]"], "notes": ["'a,b'", "it's"], "seed": ["0", "1"]}
    assert [trial["seed"] for trial in grid.trials(axes)] == ["0"] * 4 + ["1"] * 4
    for bad in (["seed"], ["seed=0,"], ["seed=0", "seed=1"], [f"{key}=0,1,2,3,4,5,6,7,8,9" for key in "abcde"]):
        with pytest.raises(InputError):
            grid.trials(grid.axes(bad))


def test_jobs_share_out_the_cores_and_take_the_gpus_in_turn():
    shares = [device_share(slot, 3, ["4", "7"], cores=8) for slot in range(3)]
    assert [(share["OMP_NUM_THREADS"], share["CUDA_VISIBLE_DEVICES"]) for share in shares] == [
        ("2", "4"),
        ("2", "7"),
        ("2", "4"),
    ]
    assert device_share(0, 4, [], cores=2) == {"OMP_NUM_THREADS": "1"}


@pytest.mark.parametrize(
    ("axis", "words"), [("model.heads=2,3", "model.heads=3"), ("model.context=16,9000", "model.context=9000: The")]
)
def test_every_trial_is_checked_before_the_first_starts(tiny, cli, axis, words):
    assert words in cli("sweep", tiny, axis, status=2).err
    assert not Path("experiments/runs").exists()


@pytest.mark.lengthy
def test_a_sweep_reuses_resumes_outlives_a_divergence_and_ends_with_the_comparison(tiny, cli):
    expected = trainkit.train(tiny, ["seed=1"], runs="elsewhere").weights_sha256
    done, paused = trainkit.train(tiny), trainkit.train(tiny, ["seed=1"], stop_at=7)
    command = ["sweep", tiny, "optim.lr=1e9,1e-2,0.01", "seed=0,1", "--jobs", 2]
    best, diverged = cli(*command, "--json").json["groups"]
    assert [run["run_dir"] for run in best["runs"]] == [str(done.run_dir), str(paused.run_dir)]
    assert trainkit.load(paused).info["weights_sha256"] == expected
    assert (best["count"], diverged["settings"], diverged["verdict"]) == (2, {"optim.lr": 1e9}, "no result")

    before = {run.id: run.manifest for run in list_runs()}
    again = cli(*command)
    assert "4 trials, 4 already done" in again.err
    assert "no result (2 diverged)" in again.out
    assert {run.id: run.manifest for run in list_runs()} == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.lengthy
def test_a_stopped_sweep_leaves_its_trials_paused(tiny, spawn, number):
    process = spawn("sweep", tiny, "seed=0,1", "train.steps=1000000")
    wait_for_checkpoint(process)
    process.send_signal(number)
    assert process.wait(60) == (130 if number == signal.SIGINT else -9)
    wait_for(lambda: [run.state for run in list_runs()] == ["paused"])
