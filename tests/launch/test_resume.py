import errno
import itertools
import re
import shutil
from pathlib import Path

import pytest

import trainkit
from tests.helpers import Crash, Saboteur, flip_byte, losses, newest_run, prose
from trainkit import InputError, TrainkitError
from trainkit.experiment import run_data
from trainkit.runs.folder import RunFolder


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        "model.kind=gpt2 train.micro_batch=3",
        "optim.kind=muon model.zero_init=true train.precision=bfloat16",
        "optim.kind=sgd optim.momentum=0.9 train.precision=float16 data.tokenizer=bpe train.threads=2",
    ],
)
def test_a_run_paused_again_and_again_ends_as_an_uninterrupted_one(tiny, overrides):
    uninterrupted = trainkit.train(tiny, overrides.split())
    result = trainkit.train(tiny, overrides.split(), stop_at=1)
    for stop_at in (7, 10, 19):
        result = trainkit.resume(stop_at=stop_at)
        assert (result.state, result.step) == ("paused", stop_at)
    shutil.rmtree("experiments/data")
    result = trainkit.resume()
    assert (result.state, result.weights_sha256, result.val_loss) == (
        "completed",
        uninterrupted.weights_sha256,
        uninterrupted.val_loss,
    )
    assert losses(result.run_dir) == losses(uninterrupted.run_dir)


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left on device"), Crash()], ids=["disk full", "crash"]
)
@pytest.mark.lengthy
def test_a_failure_at_any_file_operation_of_a_run_leaves_no_run_or_one_that_resumes(tiny, monkeypatch, error):
    overrides = ["train.steps=2", "train.save_every=1", "train.keep=1", "model.context=4", "data.val_fraction=0.005"]
    monkeypatch.setattr("trainkit.base.machine.git", lambda *_, **__: None)  # only to save time
    expected = trainkit.train(tiny, overrides).weights_sha256
    for fail_at in itertools.count(1):
        shutil.rmtree("experiments/runs")
        with monkeypatch.context() as patch:
            saboteur = Saboteur(patch, fail_at, error)
            patch.setattr("trainkit.runs.heartbeat.EVERY", 1000)
            try:
                trainkit.train(tiny, overrides)
            except (Crash, OSError, TrainkitError):
                assert saboteur.struck
        result = trainkit.resume(run.path) if (run := newest_run()) else trainkit.train(tiny, overrides)
        assert (result.state, result.weights_sha256) == ("completed", expected), fail_at
        assert len(losses(result.run_dir)) == 2
        if not saboteur.struck:
            break
    assert fail_at > 80


@pytest.mark.parametrize(
    "name", ["model.safetensors", "optimizer.safetensors", "checkpoint.json", "receipt.json", "tokenizer.json"]
)
@pytest.mark.parametrize("damage", [flip_byte, lambda path: path.write_bytes(path.read_bytes()[:-20]), Path.unlink])
def test_a_damaged_checkpoint_is_reported_and_the_one_before_taken(tiny, cli, name, damage):
    expected = trainkit.train(tiny).weights_sha256
    paused = trainkit.train(tiny, stop_at=12)
    damage(RunFolder(paused.run_dir).store.current().path / name)
    assert f"step12: {name}" in cli("verify", status=1).out
    assert name in cli("sample", status=1).err
    outcome = cli("resume", "--json")
    assert name in outcome.err
    assert "resuming from step 10" in outcome.err
    assert outcome.json["weights_sha256"] == expected
    cli("verify")


def test_with_no_intact_checkpoint_nothing_is_touched(tiny):
    paused = trainkit.train(tiny, stop_at=3)
    flip_byte(RunFolder(paused.run_dir).store.current().path / "model.safetensors")
    with pytest.raises(TrainkitError, match="No checkpoint .* is intact"):
        trainkit.resume()
    assert RunFolder(paused.run_dir).state == "paused"


def test_a_changed_learning_rate_is_shown_applied_and_recorded(tiny, cli):
    paused = trainkit.train(tiny, ["optim.schedule=constant"], stop_at=10)
    outcome = cli("resume", "optim.lr=0.002", "train.steps=25")
    assert "optim.lr: 0.01 -> 0.002" in outcome.err
    assert "train.steps: 20 -> 25" in outcome.err
    run = RunFolder(paused.run_dir)
    assert [row["lr"] for row in run.metrics()] == [0.01] * 10 + [0.002] * 15
    assert [run.manifest["attempts"][1][key] for key in ("first_step", "overrides")] == [
        10,
        {"optim.lr": 0.002, "train.steps": 25},
    ]
    assert trainkit.load_yaml(run.path / "config.yaml")["optim"]["lr"] == 0.002


def test_more_steps_extend_a_finished_run(tiny, cli):
    flat = ["optim.schedule=constant", "optim.warmup=2"]
    expected = trainkit.train(tiny, [*flat, "train.steps=33"]).weights_sha256
    finished = trainkit.train(tiny, flat)
    assert "no unfinished run" in cli("resume", status=2).err
    assert "already complete" in cli("resume", finished.run_dir).err
    assert cli("resume", "train.steps=33", "--json").json["weights_sha256"] == expected


@pytest.mark.parametrize(
    "override",
    [
        "model.width=32",
        "model.kind=gpt2",
        "data.tokenizer=byte",
        "data.val_fraction=0.2",
        "optim.kind=sgd",
        "seed=1",
        "train.steps=3",
    ],
)
def test_a_change_that_the_checkpoints_cannot_follow_is_refused_and_leaves_no_trace(tiny, override):
    folder = trainkit.train(tiny, stop_at=5).run_dir
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match=f"^{override.partition('=')[0]}"):
        trainkit.resume(folder, [override])
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before


def test_an_edit_of_the_saved_config_is_treated_as_an_override(tiny):
    config = trainkit.train(tiny, stop_at=5).run_dir / "config.yaml"
    config.write_text(config.read_text().replace("layers: 1", "layers: 2"))
    with pytest.raises(InputError, match=r"model\.layers cannot change from 1 to 2"):
        trainkit.resume()


def test_another_thread_count_continues_and_says_so(tiny, cli):
    trainkit.train(tiny, stop_at=5)
    assert "bit for bit" not in cli("resume", "--stop-at", 7).err
    assert "threads 1 -> 2" in cli("resume", "train.threads=2").err


def test_a_moved_run_resumes_from_its_own_copy_of_the_data(tiny, cli):
    expected = trainkit.train(tiny).weights_sha256
    shutil.move(trainkit.train(tiny, stop_at=7).run_dir, "elsewhere")
    shutil.rmtree("experiments")
    Path("input.txt").unlink()
    outcome = cli("resume", "elsewhere", "--json")
    assert outcome.json["weights_sha256"] == expected
    assert "own copy" in outcome.err


def test_edited_text_is_refused_by_name_with_a_fix_that_works(tiny, cli):
    expected = trainkit.train(tiny).weights_sha256
    trainkit.train(tiny, stop_at=7)
    Path("input.txt").write_text(prose(seed=1), "utf-8")
    message = cli("resume", status=2).err
    assert str(tiny.parent / "input.txt") in message
    assert cli("resume", message.split()[-1], "--json").json["weights_sha256"] == expected


def test_large_data_is_known_by_its_hash_wherever_it_is(tiny, cli, monkeypatch):
    monkeypatch.setattr(run_data, "COPY_BELOW", 0)
    expected = trainkit.train(tiny).weights_sha256
    trainkit.train(tiny, stop_at=7)
    Path("input.txt").rename("moved.txt")
    assert "data.path=PATH" in cli("resume", status=2).err
    assert cli("resume", "data.path=moved.txt", "--json").json["weights_sha256"] == expected


def test_the_file_that_changed_in_a_folder_is_named(tiny):
    Path("texts").mkdir()
    for number in range(3):
        Path(f"texts/{number}.txt").write_text(prose(200, number), "utf-8")
    trainkit.train(tiny, ["data.path=texts"], stop_at=3)
    Path("texts/1.txt").write_text("other")
    with pytest.raises(InputError, match=r"1\.txt has changed"):
        trainkit.resume()
    Path("texts/1.txt").unlink()
    with pytest.raises(InputError, match=r"1\.txt is no longer in"):
        trainkit.resume()


def test_a_rollback_deletes_nothing_can_be_undone_and_resumes_exactly(tiny, cli):
    finished = trainkit.train(tiny, ["train.keep=all"])
    curve, tip = losses(finished.run_dir), RunFolder(finished.run_dir).store.current().name
    report = cli("rollback", "--to", 5, "--json").json
    assert (report["step"], report["state"], losses(finished.run_dir)) == (5, "paused", curve[:5])
    assert cli("eval", "--json").json["weights_sha256"] == report["weights_sha256"]
    assert cli("ls", "--json").json["runs"][0]["step"] == 5

    cli("resume", "optim.lr=0.5", "train.keep=1", "--stop-at", 8)
    cli("rollback", "--to", tip)
    assert losses(finished.run_dir) == curve
    assert cli("eval", "--json").json["weights_sha256"] == finished.weights_sha256

    cli("rollback", "--to", 10)
    assert cli("resume", "optim.lr=0.01", "--json").json["weights_sha256"] == finished.weights_sha256
    assert losses(finished.run_dir) == curve


@pytest.mark.parametrize("kept", [None, 0, 0.5, "mid-number"])
def test_a_lost_config_is_reported_and_restored(tiny, cli, kept):
    expected = trainkit.train(tiny).weights_sha256
    path = trainkit.train(tiny, stop_at=7).run_dir / "config.yaml"
    whole = path.read_text()
    if kept is None:
        path.unlink()
    else:
        path.write_text(whole[: whole.index("steps: 20") + 8 if kept == "mid-number" else int(kept * len(whole))])
    assert re.search("config.yaml.*(missing|empty|cut short)", cli("verify", status=1).out)
    assert "config that the run recorded" in cli("eval").err
    resumed = cli("resume", "--json")
    assert "config that the run recorded" in resumed.err
    assert (resumed.json["weights_sha256"], path.read_text()) == (expected, whole)
    path.unlink()
    assert "already complete" in cli("resume", path.parent).err
    cli("verify")
