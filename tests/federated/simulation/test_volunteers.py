"""Jobs with local volunteers, and the commands that work on a job's folder."""

import json
import random
import shutil
from pathlib import Path

import pytest
import safetensors.torch

import trainkit
from tests.helpers import REPOSITORY, Crash, Saboteur, flip_byte, newest_run, table_text, wait_for_checkpoint
from trainkit.config.load import load_config
from trainkit.federated.local_training import Volunteer
from trainkit.runs.rounds import RoundFolder

WITH_STATISTICS = """
from torch import nn
def net(input_shape, classes):
    norm = nn.BatchNorm1d(8, momentum=None)
    return nn.Sequential(nn.Linear(input_shape[0], 8), norm, nn.ReLU(), nn.Linear(8, classes))
"""


def test_a_job_is_a_run_and_each_of_its_rounds_can_be_recomputed(job_config, cli):
    done = cli("run", job_config, "--json").json
    run = newest_run()
    assert (run.kind, done["step"], run.summary()["total_steps"]) == ("federated", 4, 4)
    assert done["val_loss"] < run.metrics()[0]["val_loss"] and [row["step"] for row in run.metrics()] == list(range(5))
    assert cli("eval", "--json").json["val_loss"] == done["val_loss"]
    reports = [cli("aggregate", "--round", number, "--json").json for number in range(4)]
    assert reports[-1]["weights_sha256"] == done["weights_sha256"]
    assert [update["shard"] for update in reports[0]["updates"]] == [0, 1, 2]
    assert "volunteer 3" in cli("aggregate").out and "rounds/00003" in cli("verify").out
    assert "Rounds 0 to 3 are closed" in cli("aggregate", "--round", 12, status=2).err
    assert cli("reproduce", "--json").json["identical"]
    assert cli("resume", "federated.rounds=5", "--json").json["step"] == 5


def test_muon_changes_the_outer_step_of_the_hidden_matrices_alone(job_config, cli):
    plain, muon = (
        trainkit.train(job_config, ["federated.rounds=1", f"federated.outer_optimizer={name}"])
        for name in ("nesterov", "muon")
    )
    assert cli("aggregate", muon.run_dir, "--json").json["weights_sha256"] == muon.weights_sha256
    theirs, ours = (trainkit.load(result).model.state_dict() for result in (plain, muon))
    changed = {name for name in ours if not ours[name].equal(theirs[name])}
    assert changed == {name for name in ours if name.endswith("_proj.weight")} != set()


def test_with_no_job_aggregate_says_how_to_start_one(tiny, cli):
    assert "trainkit run configs/federated.yaml" in cli("aggregate", "--round", 12, status=2).err
    cli("run", tiny)
    assert "not a federated job" in cli("aggregate", "tiny", status=2).err
    assert "cannot become a job" in cli("resume", "federated.rounds=9", status=2).err


def test_a_changed_file_is_named(job_config, cli):
    cli("run", job_config)
    folder = newest_run().path / "rounds/00002"
    paths = [path for path in folder.rglob("*") if path.is_file()]
    assert len(paths) == 7
    for path in paths:
        flip_byte(path)
        assert path.name in cli("aggregate", "--round", 2, status=1).err
        assert "rounds/00002" in cli("verify", status=1).out
        flip_byte(path)
    (folder / "1.safetensors").unlink()
    assert "1.safetensors is missing" in cli("aggregate", "--round", 2, status=1).err


def test_pruned_rounds_keep_their_records_whatever_train_keep_says(job_config, cli):
    cli("run", job_config, "federated.keep_rounds=3", "train.keep=1")
    assert "federated.keep_rounds" in cli("aggregate", "--round", 0, status=1).err
    assert len(RoundFolder.of(newest_run().path, 0).record()["updates"]) == 3
    cli("aggregate", "--round", 1)
    cli("verify")


def test_a_killed_job_resumes_to_identical_weights(job_config, cli, spawn):
    rules = ["optim.schedule=constant", "optim.warmup=2", "federated.compress=int8", "federated.k=2"]
    process = spawn("run", job_config, *rules, "federated.shards=3", "federated.rounds=9999")
    run = wait_for_checkpoint(process, after_step=2)
    process.kill()
    process.wait()
    assert newest_run().state == "interrupted"
    rounds = (
        f"federated.rounds={run.store.current().step + 4}"  # with a constant learning rate, any can be made the last
    )
    resumed, unbroken = (
        cli("resume", rounds, "--json"),
        cli("run", job_config, *rules, "federated.shards=3", rounds, "--json"),
    )
    assert resumed.json["weights_sha256"] == unbroken.json["weights_sha256"]


@pytest.mark.lengthy
def test_a_crash_at_any_file_operation_resumes_to_the_same_weights(job_config, cli, monkeypatch):
    short = ["federated.rounds=2", "federated.volunteers=2", "train.eval_examples=2"]
    unbroken = cli("run", job_config, *short, "--json").json["weights_sha256"]
    with monkeypatch.context() as patch:
        counter = Saboteur(patch, 10**9, Crash())
        cli("run", job_config, *short)
    for fail_at in random.Random(0).sample(range(30, counter.count), 14):
        shutil.rmtree("experiments/runs")
        with monkeypatch.context() as patch, pytest.raises(Crash):
            Saboteur(patch, fail_at, Crash())
            cli("run", job_config, *short)
        run = newest_run()
        (run.path / "status.json").write_text("{}")  # its writer, this process, is still alive
        assert cli("resume", run.id, "--json").json["weights_sha256"] == unbroken, fail_at
        cli("aggregate", "--round", 0)
        cli("verify")


def test_a_rollback_sets_rounds_aside_and_a_second_one_brings_them_back(job_config, cli):
    done = cli("run", job_config, "train.keep=all", "--json").json
    run, last = newest_run(), newest_run().store.current().name
    cli("rollback", "--to", 1)
    assert sorted(path.name for path in (run.path / "rounds").iterdir()) == ["00000", "set-aside"]
    other = cli("resume", "optim.lr=1e-3", "--json").json
    assert cli("aggregate", "--round", 3, "--json").json["weights_sha256"] == other["weights_sha256"]
    cli("rollback", "--to", last)
    assert (
        cli("aggregate", "--round", 3, "--json").json["weights_sha256"]
        == done["weights_sha256"]
        != other["weights_sha256"]
    )
    cli("verify")


def test_the_open_round_of_a_paused_job_is_closed_with_the_updates_that_are_in(job_config, cli, monkeypatch):
    end_turn = Volunteer.end_turn
    with monkeypatch.context() as patch:
        patch.setattr(Volunteer, "end_turn", lambda *given: [end_turn(*given), (newest_run().path / "stop").touch()])
        assert cli("run", job_config, "--json").json["step"] == 0
    report = cli("aggregate", "--round", 0, "--json").json
    assert (report["closed_now"], len(report["updates"]), report["state"]) == (True, 1, "paused")
    assert newest_run().summary()["step"] == 1
    assert "no update to combine" in cli("aggregate", "--round", 1, status=2).err
    assert cli("resume", "--json").json["state"] == "completed"


def test_one_volunteer_with_no_outer_step_takes_the_steps_of_a_plain_run(cli, monkeypatch):
    Path("plants.csv").write_text(table_text())
    Path("plain.yaml").write_text(
        "data: {kind: table, path: plants.csv, label: species}\ntrain: {steps: 12}\nmodel: {kind: tabular}"
    )
    monkeypatch.setattr("trainkit.federated.simulation.volunteers.seed_of", lambda config, *_: config.seed)
    alone = ["federated.volunteers=1", "federated.local_steps=4", "federated.outer_lr=1", "federated.outer_momentum=0"]
    plain, job = (cli("run", "plain.yaml", *extra, "--json").json for extra in ([], alone))
    ours, theirs = (trainkit.load(result["run_dir"]).model.state_dict() for result in (job, plain))
    assert job["step"] == 3 and all(ours[name].allclose(theirs[name], atol=1e-5) for name in theirs)


def test_statistics_are_averaged_and_counters_stay(cli):
    Path("plants.csv").write_text(table_text())
    Path("net.py").write_text(WITH_STATISTICS)
    Path("job.yaml").write_text(
        "data: {kind: table, path: plants.csv, label: species}\nmodel: {kind: net.py:net}\nfederated:\n"
    )
    whole = cli("run", "job.yaml", "federated.rounds=2", "federated.volunteers=2", "--json").json
    run = newest_run()
    sent = [safetensors.torch.load_file(run.path / f"rounds/00001/{n}.safetensors")["weights"][-8:] for n in (0, 1)]
    saved = safetensors.torch.load_file(run.store.current().path / "model.safetensors")
    assert saved["1.running_var"].tolist() == pytest.approx(((sent[0] + sent[1]) / 2).tolist(), rel=1e-5)
    assert saved["1.num_batches_tracked"] == 0
    cli("aggregate", "--round", 1)
    cli("run", "job.yaml", "federated.rounds=2", "federated.volunteers=2", "--stop-at", 1)
    assert cli("resume", "--json").json["weights_sha256"] == whole["weights_sha256"]


def test_a_task_of_ones_own_can_be_a_job(cli):
    done = cli(
        "run", REPOSITORY / "experiments/examples/my_task.yaml", "federated.rounds=2", "federated.k=2", "--json"
    ).json
    assert done["val_loss"] < newest_run().metrics()[0]["val_loss"] / 2 and "val_mae" in done


@pytest.mark.parametrize(
    ("override", "status", "words"),
    [
        ("optim.lr=1e9", 1, "every update failed the checks"),
        ("federated.outer_lr=1e5", 1, "federated.outer_lr"),
        ("federated.shards=9999", 2, "federated.shards"),
        ("federated.agregator=median", 2, "federated.aggregator"),
        ("--nproc=2", 2, "--nproc"),
    ],
)
def test_what_cannot_work_is_said_plainly(job_config, cli, override, status, words):
    assert words in cli("run", job_config, override, status=status).err
    assert newest_run() is None if status == 2 else json.loads(cli("eval", "--json").out)["step"] == 0


def test_rounds_follow_from_steps_unless_they_are_given(job_config):
    def length(*overrides):
        config = load_config(job_config, overrides).resolved(100)
        return config.federated.rounds, config.train.steps

    assert [length(), length("train.steps=10"), length("train.epochs=1")] == [(4, 12), (4, 12), (3, 9)]
    assert length("train.steps=31") == (11, 33)
