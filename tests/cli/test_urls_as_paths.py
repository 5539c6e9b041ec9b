from pathlib import Path, PureWindowsPath

import pytest
import torch

import trainkit
from trainkit.base.files import refuse_url


def all_paths():
    return set(Path().rglob("*"))


@pytest.mark.parametrize(
    "line",
    [
        "init {}",
        "run tiny.yaml --runs {}",
        "run tiny.yaml --dry-run --runs {}",
        "resume --runs {}",
        "ls --runs {}",
        "sweep tiny.yaml seed=0,1 --runs {}",
        "sweep tiny.yaml seed=0,1 --plot {}/report.html",
        "compare --plot {}/curves.png",
        "export --out {}",
        "learn plants samples.jsonl --runs {}",
        "job create tiny.yaml federated.rounds=1 --runs {}",
        "serve dashboard --port 0 --runs {}",
        "serve coordinator --port 0 --runs {}",
        "serve worker --head http://127.0.0.1:1 --cache {}",
    ],
)
def test_a_url_as_a_place_to_write_is_refused_and_nothing_is_written(tiny, cli, line):
    before = all_paths()
    for url in ("s3://bucket/runs", "https://me:hunter2@example.invalid/a", "file:///a"):
        error = cli(*line.format(url).split(), status=2).err
        assert f"is a URL ({url.partition(':')[0]}://...)" in error
        assert "hunter2" not in error
    assert all_paths() == before


@pytest.mark.parametrize(
    ("variable", "line"),
    [
        ("TRAINKIT_RUNS", "run tiny.yaml"),
        ("TRAINKIT_RUNS", "run tiny.yaml --runs local"),
        ("DATA_DIR", "serve coordinator --port 0"),
    ],
)
def test_a_url_in_the_environment_is_refused(tiny, cli, monkeypatch, variable, line):
    monkeypatch.setenv(variable, "gs://bucket")
    before = all_paths()
    assert "mirror=URL" in cli(*line.split(), status=2).err
    assert all_paths() == before


def test_a_url_as_the_cache_is_refused(tiny, cli, monkeypatch):
    monkeypatch.setenv("TRAINKIT_DATA", "s3://bucket")
    before = all_paths()
    assert "TRAINKIT_DATA" in cli("run", tiny, status=2).err
    assert all_paths() == before


def test_the_library_refuses_urls_too(tiny):
    run = trainkit.train(tiny, ["train.steps=1"])
    before = all_paths()
    for call in (
        lambda url: trainkit.export(run, url),
        lambda url: trainkit.save_checkpoint(url, torch.nn.Linear(1, 1), {}),
        lambda url: trainkit.Run("mine", {}, root=url),
        lambda url: trainkit.train(tiny, runs=url),
        lambda url: trainkit.Learner(run, runs=url),
    ):
        with pytest.raises(trainkit.InputError, match="is a URL"):
            call("s3://me/model")
    assert all_paths() == before


@pytest.mark.parametrize(
    ("url", "repository"),
    [("https://huggingface.co/me/model", "me/model"), ("s3://me/model", "OWNER/NAME")],
)
def test_an_export_to_a_url_gives_the_command_that_uploads(cli, url, repository):
    assert f"--out hf://{repository}" in cli("export", "--out", url, status=2).err


def test_a_hub_name_without_its_slashes_makes_no_folder(cli):
    assert "--out hf://me/model" in cli("export", "--out", "hf:me/model", status=2).err


def test_drives_and_names_with_colons_are_paths():
    for path in (r"C:\runs", "C:/runs", "c://runs", "D:", r"\\server\share", "at-12:30/runs", "out/hf:/model"):
        refuse_url(path, "--out", "")
    with pytest.raises(trainkit.InputError):
        refuse_url(PureWindowsPath("hf://me/model"), "--out", "")
