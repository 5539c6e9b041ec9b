import json
import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from PIL import Image

import trainkit
from tests.helpers import prose, table_text
from trainkit.base.permissions import restrict_like
from trainkit.data.io.cache import cached
from trainkit.ondevice.finetune import LearnOptions
from trainkit.ondevice.review import Review
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import list_runs

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no POSIX modes")
needs_root = pytest.mark.skipif(sys.platform == "win32" or os.geteuid(), reason="acting as another account needs root")
NOBODY = 65534
TABLE = {"data": {"kind": "table", "path": "plants.csv", "label": "species"}, "train": {"steps": 2}}


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def cache_modes():
    return {mode(index.parent) for index in Path("experiments/data").glob("*/*/prepared.json")}


@pytest.mark.parametrize(("source", "copy"), [(0o644, 0o755), (0o640, 0o750), (0o600, 0o700)])
def test_the_run_its_cache_its_mirror_and_a_restored_run_follow_the_data(tiny, source, copy):
    Path("input.txt").chmod(source)
    run = trainkit.train(tiny, ["mirror=backup", "data.tokenizer=bpe", "data.vocab_size=260"], stop_at=1).run_dir
    restored = trainkit.resume("backup", runs="restored", stop_at=2).run_dir
    assert [mode(run), mode(Path("backup", run.name)), mode(restored)] == [copy] * 3
    assert cache_modes() == {copy}


def test_a_private_folder_above_the_data_counts_also_through_a_link(tiny):
    Path("vault/texts").mkdir(parents=True)
    Path("vault/texts/a.txt").write_text(prose(), "utf-8")
    Path("vault").chmod(0o700)
    Path("link.txt").symlink_to("vault/texts/a.txt")
    for path in ("vault/texts", "link.txt"):
        assert mode(trainkit.train(tiny, [f"data.path={path}"], stop_at=1).run_dir) == 0o700


def test_a_cache_entry_is_closed_once_its_source_is(tiny, cli):
    cli("prepare", tiny)
    Path("input.txt").chmod(0o600)
    cli("prepare", tiny)
    assert cache_modes() == {0o700}


@pytest.fixture
def photos():
    for number in range(20):
        Path("photos", f"{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 10 * number).save(f"photos/{number % 2}/{number}.png")
    return {"data": {"kind": "images", "path": "photos"}, "train": {"steps": 1}}


@pytest.mark.parametrize("command", ["learn", "review"])
def test_a_private_image_closes_the_learner_that_takes_it(photos, cli, command):
    run = RunFolder(trainkit.train(photos).run_dir)
    Path("inbox").mkdir()
    Image.new("L", (8, 8), 5).save("inbox/new.png")
    Path("inbox/new.png").chmod(0o600)
    if command == "learn":
        Path("new.jsonl").write_text(json.dumps({"input": "inbox/new.png", "label": "0", "reviewed": True}))
        cli("learn", run.path, "new.jsonl", "--epochs", 1)
    else:
        with Review(run, Path("inbox"), LearnOptions()):
            pass
    assert {run.kind: mode(run.path) for run in list_runs()} == {"train": 0o755, "learner": 0o700}


def test_one_private_image_closes_the_run_and_the_stored_pixels(photos):
    Path("photos/1/7.png").chmod(0o600)
    run = trainkit.train(photos).run_dir
    assert [mode(run), *map(mode, Path("experiments/data/images").glob("*/"))] == [0o700, 0o700]


def test_a_run_that_is_fine_tuned_from_a_private_one_is_private(tiny):
    Path("input.txt").chmod(0o600)
    base = trainkit.train(tiny, stop_at=1).run_dir
    Path("public.txt").write_text(prose(seed=1), "utf-8")
    config = {"data": {"path": "public.txt"}, "model": {"pretrained": str(base)}, "train": {"steps": 1, "batch": 2}}
    assert mode(trainkit.train(config).run_dir) == 0o700


@pytest.mark.parametrize(("private", "expected"), [("plants.csv", 0o700), ("new.jsonl", 0o700), (None, 0o755)])
def test_a_learner_follows_its_source_and_its_samples(cli, private, expected):
    Path("plants.csv").write_text(table_text(), "utf-8")
    sample = {"input": {"height": 1010, "leaves": 1, "soil": "clay"}, "label": "fern", "reviewed": True}
    Path("new.jsonl").write_text(json.dumps(sample))
    if private:
        Path(private).chmod(0o600)
    cli("learn", trainkit.train(TABLE).run_dir, "new.jsonl", "--epochs", 1)
    assert [mode(run.path) for run in list_runs() if run.kind == "learner"] == [expected]


@needs_root
def test_a_source_of_another_group_gives_the_copy_s_group_nothing():
    Path("source").touch(0o640)
    os.chown("source", -1, NOBODY)
    Path("copy").mkdir()
    restrict_like(Path("copy"), [Path("source")])
    assert mode("copy") == 0o700


OTHER_ACCOUNT = f"""
import os, pathlib, filelock
from trainkit.data.io.cache import cached
from trainkit.runs.locate import list_runs

os.setgroups([]), os.setgid({NOBODY}), os.setuid({NOBODY})
print([run.manifest["name"] for run in list_runs()], cached("test", 1, lambda _: {{"by": "other"}})[1]["by"])
"""


@needs_root
def test_another_account_lists_the_public_runs_and_builds_its_own_cache_entry(tiny, monkeypatch):
    with tempfile.TemporaryDirectory() as shared:
        Path(shared).chmod(0o755)
        monkeypatch.setenv("TRAINKIT_RUNS", f"{shared}/runs")
        monkeypatch.setenv("TRAINKIT_DATA", f"{shared}/data")
        trainkit.train(tiny, ["name=closed"], stop_at=1)  # pytest's own folder is private
        trainkit.Run("open", {}).finish()
        cached("test", 1, lambda _: {"by": "owner"}, is_private=True)
        Path(shared, "data/test").chmod(0o777)
        done = subprocess.run([sys.executable, "-c", OTHER_ACCOUNT], cwd=shared, capture_output=True, text=True)
    assert done.stdout == "['open'] other\n", done.stderr
