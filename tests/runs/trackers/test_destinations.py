import importlib.util
from pathlib import Path

import pytest

import trainkit
from trainkit.config.train import TrainConfig
from trainkit.runs.locate import list_runs
from trainkit.runs.trackers.destinations import Destination, destinations


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("train.mlflow=true", "MLFLOW_TRACKING_URI"),
        ("train.mlflow=mlruns", "server's address"),
        ("train.mlflow=http://me:hunter2@127.0.0.1:1", "cannot hold a login"),
        ("train.wandb=true", "wandb login"),
        ("train.wandb=offline train.tracker_project=a:b", "no project named a:b"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(tiny, cli, keys, message):
    error = cli("run", tiny, *keys.split(), status=2).err
    assert message in error and "hunter2" not in error and not list_runs()


@pytest.mark.parametrize("tracker", ["mlflow", "wandb"])
def test_a_missing_package_is_refused_before_the_run(tiny, cli, monkeypatch, tracker):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *more: None if name == tracker else find(name, *more))
    assert f".[{tracker}]" in cli("run", tiny, f"train.{tracker}=true", status=2).err
    assert not list_runs()


def test_it_follows_what_the_wandb_command_stored(monkeypatch):
    monkeypatch.delenv("WANDB_BASE_URL")
    Path("wandb-config").mkdir()
    Path("wandb-config/settings").write_text("[default]\nbase_url = http://127.0.0.1:8080\nentity = team\n")
    Path("netrc").write_text("machine 127.0.0.1:8080 login user password key\n")
    assert destinations(TrainConfig(wandb=True)) == [Destination("wandb", "http://127.0.0.1:8080", "team/trainkit")]
    Path("wandb").mkdir()
    Path("wandb/settings").write_text("[default]\nmode = offline\n")
    assert destinations(TrainConfig(wandb=True)) == [Destination("wandb", None, "team/trainkit")]
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert destinations(TrainConfig(wandb=True)) == []


def test_the_keys_are_no_part_of_a_trial_or_of_an_export(tiny, cli, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    trainkit.train(tiny, ["train.wandb=true", "train.tracker_project=moonshot"])
    assert "1 already done" in cli("sweep", tiny, "seed=0").err
    trainkit.export(None, "out")
    assert "moonshot" not in Path("out/README.md").read_text()
