"""A sweep without Ray, on a machine that has only some of its runs."""

import shutil
from pathlib import Path

import pytest

import trainkit
from tests.helpers import flip_byte
from tests.ray_cluster import weights_by_seed, write_project
from trainkit.base import files
from trainkit.base.hashing import sha256_file
from trainkit.runs.locate import list_runs
from trainkit.runs.manage import verify

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.mark.lengthy
def test_an_empty_machine_goes_on_from_the_mirror_although_its_folder_is_another(cli, tmp_path, monkeypatch):
    mirror = f"mirror={tmp_path / 'backup'}"
    first = write_project(tmp_path / "first")
    expected = {seed: trainkit.train(first, {"seed": seed}, runs="unbroken").weights_sha256 for seed in range(3)}
    done = trainkit.train(first, [mirror])
    paused = trainkit.train(first, [mirror, "seed=1"], stop_at=12)
    trainkit.train(first, [mirror, "seed=2", "optim.lr=0.5"], stop_at=1)  # of another sweep
    shutil.rmtree("experiments")
    monkeypatch.chdir(first.parent.rename(tmp_path / "second"))
    outcome = cli("sweep", "own.yaml", "seed=0..2", mirror, "--json")
    assert "3 trials, 1 already done" in outcome.err
    assert [group["count"] for group in outcome.json["groups"]] == [3]
    runs = list_runs()
    assert weights_by_seed(runs) == expected
    assert [run.id for run in runs[:2]] == [done.run_dir.name, paused.run_dir.name]
    assert [[attempt["first_step"] for attempt in run.manifest["attempts"]] for run in runs] == [[0], [0, 12], [0]]
    assert "3 trials, 3 already done" in cli("sweep", "own.yaml", "seed=0..2", mirror).err


def test_a_run_that_has_got_further_elsewhere_is_brought_up_to_date_and_keeps_its_other_files(tiny, cli):
    run_dir = trainkit.train(tiny, ["mirror=backup", "train.keep=1"], stop_at=7).run_dir
    (run_dir / "notes.txt").write_text("mine")
    expected = trainkit.resume("backup", runs="another machine").weights_sha256
    assert "1 already done" in cli("sweep", tiny, "mirror=backup", "train.keep=1").err
    [run] = list_runs()
    assert (run.manifest["weights_sha256"], (run_dir / "notes.txt").read_text()) == (expected, "mine")
    assert [checkpoint.step for checkpoint in run.store.checkpoints()] == [20]
    assert not any(verify(run).values())


def test_a_run_that_has_gone_its_own_way_is_not_overwritten(tiny, cli):
    trainkit.train(tiny, ["mirror=backup"], stop_at=3)
    trainkit.resume("backup", runs="another machine")
    trainkit.resume("tiny", ["mirror=null"], stop_at=6)
    cli("sweep", tiny, "mirror=backup")
    for run in (*list_runs(), *list_runs("backup")):
        assert [attempt["first_step"] for attempt in run.manifest["attempts"]] == [0, 3, 6]


@pytest.mark.parametrize("name", ["code/widths.py", "code/colorsys.py"])
def test_code_that_is_not_the_sweeps_own_is_not_run(cli, name):
    config = write_project(Path.cwd())
    copy = Path("backup", trainkit.train(config, ["mirror=backup"], stop_at=3).run_dir.name)
    shutil.rmtree("experiments")
    (copy / name).write_text("WIDTH = 8\nopen('ran', 'w').close()\n")
    manifest = files.read_json(copy / "manifest.json")
    manifest["copies"][name] = sha256_file(copy / name)
    files.write_json(copy / "manifest.json", manifest)
    cli("sweep", config, "mirror=backup", status=1)
    assert (list_runs()[0].path / "untrusted").exists() and not Path("ran").exists()


def test_a_copy_whose_config_was_edited_stays_untrusted(cli):
    config = write_project(Path.cwd())
    copy = Path("backup", trainkit.train(config, ["mirror=backup"], stop_at=3).run_dir.name)
    shutil.rmtree("experiments")
    (copy / "config.yaml").write_text((copy / "config.yaml").read_text().replace("steps: 30", "steps: 31"))
    cli("sweep", config, "mirror=backup", status=1)
    assert (list_runs()[0].path / "untrusted").exists()


def test_a_damaged_copy_is_trained_again_with_a_warning(tiny, cli):
    lost = trainkit.train(tiny, ["mirror=backup", "train.keep=1"])
    shutil.rmtree("experiments")
    for weights in Path("backup").rglob("model.safetensors"):
        flip_byte(weights)
    assert "is damaged" in cli("sweep", tiny, "mirror=backup", "train.keep=1").err
    assert [run.manifest["weights_sha256"] for run in list_runs()] == [lost.weights_sha256]


@pytest.mark.lengthy
def test_a_search_on_an_empty_machine_trains_nothing_again(tiny, cli):
    command = ["sweep", tiny, "optim.lr=1e-4..1e-1", "--trials", 3, "mirror=backup", "--json"]
    best = cli(*command).json["best"]
    before = {run.id: run.manifest for run in list_runs()}
    shutil.rmtree("experiments")
    assert cli(*command).json["best"] == best
    assert {run.id: run.manifest for run in list_runs()} == before
