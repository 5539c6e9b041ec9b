import itertools
import shutil
import socket
import subprocess
import time
from pathlib import Path
from unittest import mock

import httpx
import huggingface_hub
import pytest
from PIL import Image

import trainkit
from tests.helpers import REPOSITORY, files_holding, flip_byte, newest_run, wait_for, wait_for_checkpoint
from trainkit.base import files
from trainkit.runs.folder import RunFolder
from trainkit.runs.mirrors import mirror, remote


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(mirror, "FIRST_RETRY", 0.01)
    monkeypatch.setattr(mirror, "POLL_INTERVAL", 0.01)


def lose_the_machine():
    shutil.rmtree("experiments")
    Path("input.txt").unlink()


def test_a_run_is_restored_from_a_folder_and_ends_as_an_unbroken_one(tiny, cli):
    expected = trainkit.train(tiny, runs="elsewhere").weights_sha256
    paused = trainkit.train(tiny, ["mirror=backup", "train.keep=1"], stop_at=12)
    assert RunFolder(paused.run_dir).status["mirror"] | {"url": 0} == {
        "url": 0,
        "step": 12,
        "lag_steps": 0,
        "error": None,
    }
    lose_the_machine()
    report = cli("resume", "backup", "--json").json
    assert (report["weights_sha256"], report["run_dir"]) == (expected, str(paused.run_dir))
    copy = RunFolder(Path("backup", paused.run_dir.name))
    assert (copy.state, [checkpoint.step for checkpoint in copy.store.checkpoints()]) == ("completed", [20])
    cli("verify", copy.path)


def test_an_upload_cut_at_any_file_leaves_a_copy_that_restores(tiny, monkeypatch):
    run_dir = trainkit.train(tiny, ["mirror=first", "train.keep=1"], stop_at=5).run_dir
    trainkit.resume(None, ["mirror=null"])
    copy, steps = files.copy, set()
    for allowed in itertools.count():
        shutil.copytree("first", backup := f"backup{allowed}")
        budget = iter(range(allowed))

        def copy_until_the_link_breaks(content, target, budget=budget):
            if next(budget, None) is None:
                raise ConnectionError
            copy(content, target)

        with monkeypatch.context() as patch:
            patch.setattr(files, "copy", copy_until_the_link_breaks)
            with mirror.Mirror(run_dir, backup):
                pass
        restored = mirror.restore(backup, Path(f"restored{allowed}"))
        current = restored.store.current()
        assert not current.problems(restored.store.binding)
        assert restored.state == ("completed" if current.step == 20 else "paused")
        steps.add(current.step)
        if current.step == 20:
            break
    assert (steps, allowed > 10) == ({5, 20}, True)


def test_a_mirror_that_hangs_does_not_stall_the_training_and_shows_its_lag(tiny, monkeypatch):
    send, seen = remote.Remote.send, []

    def hanging_send(*arguments):
        seen.append(
            wait_for(lambda: (run := newest_run()).state == "completed" and run.status["mirror"]["lag_steps"] == 200)
            if not seen
            else True
        )
        send(*arguments)

    monkeypatch.setattr(remote.Remote, "send", hanging_send)
    result = trainkit.train(tiny, ["mirror=backup", "train.keep=1", "train.steps=200", "train.eval_every=0"])
    assert seen == [True, True]  # the first upload held a checkpoint that was pruned long before it continued
    assert RunFolder(Path("backup", result.run_dir.name)).store.current().step == 200


def test_a_mirror_that_fails_does_not_fail_the_run_and_catches_up_later(tiny, cli):
    Path("backup").write_text("a file is in the way")
    outcome = cli("run", tiny, "mirror=backup")
    assert (outcome.err.count("Cannot copy"), outcome.err.count("The mirror is behind")) == (1, 1)
    assert newest_run().status["mirror"]["lag_steps"] == 20
    Path("backup").unlink()
    cli("resume", "tiny")
    assert RunFolder(Path("backup", newest_run().id)).store.current().step == 20


def test_a_damaged_copy_is_not_restored_and_several_runs_need_naming(tiny, cli):
    names = [trainkit.train(tiny, ["mirror=backup"], stop_at=3).run_dir.name for _ in range(2)]
    lose_the_machine()
    assert "holds 2 runs" in cli("resume", "backup", status=2).err
    flip_byte(next(Path("backup", names[0]).rglob("model.safetensors")))
    assert "model.safetensors does not match" in cli("resume", f"backup/{names[0]}", status=1).err
    assert not list(Path("experiments/runs").iterdir())


def test_code_from_a_mirror_runs_only_when_trusted(cli):
    source = (REPOSITORY / "experiments/examples/my_task.py").read_text()
    Path("task.py").write_text(f"{source}\nopen('ran', 'w').close()\n")
    trainkit.train({"task": "task.py:Task", "mirror": "backup", "train": {"steps": 4}}, stop_at=2)
    shutil.rmtree("experiments")
    Path("ran").unlink()
    for command in (["resume", "backup"], ["resume"], ["eval"], ["reproduce"]):
        assert "--trust-code" in cli(*command, status=2).err
    assert not Path("ran").exists()
    cli("resume", "--trust-code")
    cli("eval")


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("s4://a/b", "not an address"),
        ("ftp://me:secret@127.0.0.1/a", "cannot hold a password"),
        ("http://127.0.0.1/a?sig=secret", "cannot hold a password or a token"),
        ("hf://user", "hf://USER/REPO"),
    ],
)
def test_a_bad_address_is_refused_before_the_run(tiny, cli, url, words):
    assert words in cli("run", tiny, f"mirror={url}", status=2).err
    assert not Path("experiments/runs").exists()


@pytest.fixture
def hub(monkeypatch):
    """A stand-in that insists on the real client's signatures."""
    api = mock.create_autospec(huggingface_hub.HfApi, instance=True)
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: api)
    monkeypatch.setattr(remote.HubRemote, "names", lambda _: [])
    monkeypatch.setattr(remote.HubRemote, "read", mock.Mock(side_effect=FileNotFoundError))
    return api


def test_the_hub_gets_a_private_repository_and_few_whole_commits(tiny, hub):
    result = trainkit.train(tiny, ["mirror=hf://user/runs", "train.steps=100", "train.eval_every=0"])
    hub.create_repo.assert_called_once_with("user/runs", repo_type="model", private=True, exist_ok=True)
    commits = [call.args[1] for call in hub.create_commit.call_args_list]
    assert len(commits) == 2  # the first checkpoint, and the last upload: 20 saves fit within the five minutes
    for operations in commits:
        added = {
            op.path_in_repo.removeprefix(f"{result.run_dir.name}/"): op
            for op in operations
            if hasattr(op, "upload_info")
        }
        current = added["checkpoints/CURRENT"].path_or_fileobj.decode().strip()
        assert {"manifest.json", f"checkpoints/{current}/receipt.json"} <= added.keys()
    assert current.endswith("step100")


def test_a_repository_that_is_made_public_gets_no_further_upload(hub):
    place = remote.Remote.at("hf://datasets/user/runs/one")
    place.prepare()
    hub.repo_info.return_value.private = False
    with pytest.raises(trainkit.TrainkitError, match="is public"):
        place.send({"log.txt": b"text"}, [], "a message")
    hub.create_commit.assert_not_called()


def test_other_files_in_a_folder_of_images_are_not_mirrored(cli):
    for number in range(20):
        Path("photos", f"{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 10 * number).save(f"photos/{number % 2}/{number}.png")
    Path("photos/patients.csv").write_text("planted")
    Path("photos.yaml").write_text("data: {kind: images, path: photos}\ntrain: {steps: 3}\n")
    assert "Skipping 1 file" in cli("run", "photos.yaml", "mirror=backup", "--stop-at", 1).err
    assert files_holding("planted", "experiments", "backup") == []
    assert len(list(Path("backup").glob("*/data/path/*/*.png"))) == 20
    Path("photos/patients.csv").write_text("edited")
    cli("resume", "--stop-at", 2)
    shutil.rmtree("photos")
    assert cli("resume", "backup", "--runs", "elsewhere", "--json").json["state"] == "completed"


def test_a_public_repository_is_never_written_to(tiny, hub, cli):
    hub.repo_info.return_value.private = False
    assert "is public" in cli("run", tiny, "mirror=hf://datasets/user/runs").err
    hub.create_commit.assert_not_called()


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """SeaweedFS on loopback, with a bucket called runs."""
    if not shutil.which("weed"):
        pytest.skip("there is no S3 server to test with: install SeaweedFS, so that `weed` is on the PATH")
    names = [f"{server}.port{kind}" for server in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in names]
    ports = {name: each.getsockname()[1] for name, each in zip(names, sockets, strict=True)}
    for each in sockets:
        each.close()
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    keys = {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "not-for-the-run-folder",
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    for name, value in (keys | {"AWS_ENDPOINT_URL": endpoint, "AWS_EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "s3").mkdir()
    options = [
        "-s3",
        "-dir=s3",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.volumeSizeLimitMB=16",
        "-volume.max=50",
    ]
    with (
        Path("weed.log").open("w") as log,
        subprocess.Popen(
            ["weed", "server", *options, *(f"-{n}={p}" for n, p in ports.items())], stdout=log, stderr=log
        ) as server,
    ):

        def answers():
            assert server.poll() is None, Path("weed.log").read_text()
            try:
                return httpx.get(endpoint)
            except httpx.TransportError:
                time.sleep(0.3)

        try:
            wait_for(answers)
            import s3fs

            s3fs.S3FileSystem().mkdir("runs")
            yield "s3://runs/mine"
        finally:
            server.kill()


@pytest.mark.lengthy
def test_a_killed_run_is_restored_from_s3_on_an_empty_machine(tiny, s3, spawn, cli):
    endless = [
        "train.steps=1000000",
        "optim.warmup=2",
        "optim.schedule=constant",
        "train.eval_every=0",
        "train.save_every=50",
    ]
    process = spawn("run", tiny, *endless, f"mirror={s3}")
    run = wait_for_checkpoint(process)
    wait_for(lambda: ((RunFolder(run.path).status.get("mirror") or {}).get("step") or 0) > 50)
    process.kill()
    process.wait()
    more = f"train.steps={run.store.current().step + 5}"
    expected = trainkit.train(tiny, [*endless, more], runs="elsewhere").weights_sha256
    lose_the_machine()
    assert cli("resume", s3, more, "--json").json["weights_sha256"] == expected
    assert not any(b"not-for-the-run-folder" in path.read_bytes() for path in run.path.rglob("*") if path.is_file())
    assert mirror.restore(f"{s3}/{run.id}", Path("again")).state == "completed"


def test_a_mirror_shows_where_its_run_ended_and_follows_a_rollback(tiny, cli):
    run = trainkit.train(tiny, ["mirror=backup"])
    [copy] = cli("ls", "--runs", "backup", "--json").json["runs"]
    assert (copy["step"], copy["val_loss"]) == (20, pytest.approx(run.val_loss))
    cli("rollback", "--to", 15)
    cli("rm", run.run_dir, "--yes")
    assert "resuming from step 15" in cli("resume", "backup").err
