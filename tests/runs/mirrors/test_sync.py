import itertools
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

import trainkit
from tests.helpers import Crash, wait_for
from trainkit.base import files
from trainkit.runs.folder import RunFolder
from trainkit.runs.manage import verify
from trainkit.runs.mirrors import mirror, sync


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(mirror, "POLL_INTERVAL", 0.01)


def test_a_writer_stops_uploading_once_another_has_resumed_the_copy(tiny):
    run_dir = trainkit.train(tiny, stop_at=5).run_dir
    with mirror.Mirror(run_dir, "backup") as first:
        wait_for(lambda: first.status()["step"] == 5)
        trainkit.resume("backup", ["mirror=backup"], runs="another machine")
        before = contents("backup")
    assert contents("backup") == before
    assert "taken over" in first.status()["error"]


def test_an_upload_under_way_stops_when_the_copy_is_taken_over(tiny, monkeypatch):
    run = RunFolder(trainkit.train(tiny, ["mirror=backup"], stop_at=5).run_dir)
    trainkit.resume(None, ["mirror=null"])
    old = mirror.Mirror(run.path, "backup", writer=sync.take_over(run, "backup"))
    copy, sent = files.copy, []

    def copy_and_lose_it(content, target):
        copy(content, target)
        sent.append(target.name)
        if len(sent) == 1:
            sync.take_over(run, "backup")

    monkeypatch.setattr(mirror, "CHECK_EVERY", 0)
    monkeypatch.setattr(files, "copy", copy_and_lose_it)
    with pytest.raises(mirror.TakenOver):
        old.upload_now()
    assert sent[1:] == ["mirror.json"]


def test_a_trial_whose_copy_has_a_newer_writer_pauses(tiny, monkeypatch):
    run = RunFolder(trainkit.train(tiny, ["mirror=backup"], stop_at=5).run_dir)
    monkeypatch.setenv(mirror.WRITER, sync.take_over(run, "backup"))
    sync.take_over(run, "backup")
    before = contents("backup")
    assert trainkit.resume(None, ["train.steps=1000000"]).state == "paused"
    assert contents("backup") == before


@pytest.mark.lengthy
def test_an_update_cut_at_any_rename_is_finished_by_the_next(tiny, monkeypatch):
    run_dir = trainkit.train(tiny, ["mirror=backup"], stop_at=7).run_dir
    expected = trainkit.resume("backup", runs="another machine").weights_sha256
    rename = files.rename
    for allowed in itertools.count():
        run = RunFolder(shutil.copytree(run_dir, Path(str(allowed), run_dir.name)))
        budget = iter(range(allowed))

        def rename_until_killed(*arguments, budget=budget):
            if next(budget, None) is None:
                raise Crash
            rename(*arguments)

        with monkeypatch.context() as patch, suppress(Crash):
            patch.setattr(files, "rename", rename_until_killed)
            sync.update(run, "backup")
        was_cut = sync.update(run, "backup")
        run = RunFolder(run.path)
        assert (run.state, run.store.current().result()["weights_sha256"]) == ("completed", expected)
        assert not any(verify(run).values())
        if not was_cut:
            break
    assert allowed > 10


def test_a_first_upload_that_never_reached_the_manifest_is_not_resumed_from(tiny):
    whole = trainkit.train(tiny, ["mirror=backup"])
    copy = Path("backup", whole.run_dir.name)
    manifest = files.read_json(copy / "manifest.json")
    files.write_json(copy / "manifest.json", manifest | {"attempts": [], "state": "paused"})
    (copy / "checkpoints/CURRENT").unlink()
    again = trainkit.resume("backup", runs="another machine")
    assert again.weights_sha256 == whole.weights_sha256
    assert [row["step"] for row in RunFolder(again.run_dir).metrics() if "loss" in row] == list(range(1, 21))
