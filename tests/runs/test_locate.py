import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import trainkit
from tests.helpers import table_text
from trainkit import InputError, Run
from trainkit.federated.client import join
from trainkit.federated.client.admin import Admin
from trainkit.runs.locate import choose_run, find_run, find_runs, list_runs
from trainkit.runs.run_ids import name_in


def script_runs(*names):
    ids = []
    for number, name in enumerate(names):
        with Run(name, {"number": number}) as run:
            run.log(val_loss=1.0)
        ids.append(run.run_id)
    return ids


def names_left():
    return sorted(name_in(run.id) for run in list_runs())


@pytest.mark.parametrize("other", ["plants2", "plants_v2", "plants_seeds", "plants_seed1"])
def test_an_exact_name_wins_over_a_longer_one(cli, other):
    plants, longer = script_runs("plants", other)
    for command in ("show", "verify"):
        assert cli(command, "plants", "--json").json["run_id"] == plants
    assert find_run(other).id == longer
    assert f"{plants} is completed" in cli("pause", "plants", status=2).err
    with Run("plants", {"number": 0}, resume_id="plants") as again:
        assert again.run_id == plants
    assert "prefix of 2 runs" in cli("show", "plant", status=2).err


def test_the_start_of_another_name_says_which_run_it_took(cli):
    (longer,) = script_runs("plants2")
    assert f"No run is named plants. Using {longer}" in cli("show", "plants").err
    assert not cli("show", "plants2").err


def test_every_command_on_a_model_takes_the_exact_name(cli, serve_once):
    Path("plants.csv").write_text(table_text())
    Path("plants").mkdir()  # a folder of data with the run's name
    Path("none.jsonl").write_text('{"input": {}, "reviewed": false}\n')
    config = {"data": {"kind": "table", "path": "plants.csv", "label": "species"}, "model": {"kind": "mlp"}}
    plants, _ = (trainkit.train(config, [f"name={name}", "train.steps=2"]).run_dir for name in ("plants", "plants2"))
    for line in (
        "predict plants plants.csv",
        "eval plants",
        "export plants --out out",
        "resume plants train.steps=3",
        "rollback plants --to current",
        "reproduce plants",
    ):
        assert cli(*line.split(), "--json").json["run_id"] == plants.name, line
    assert name_in(cli("learn", "plants", "none.jsonl", "--json").json["run_id"]) == "learner-plants"
    assert trainkit.load("plants").run.path == plants
    serve_once("serve", "model", "plants", "--no-browser")
    for command in (["aggregate"], ["serve", "coordinator", "--port", 0]):
        assert f"{plants.name} is not a federated job" in cli(*command, "plants", status=2).err


def test_model_pretrained_takes_the_exact_name(tiny):
    base, _ = (trainkit.train(tiny, [f"name={name}", "train.steps=1"]).run_dir for name in ("base", "base2"))
    tuned = trainkit.train({"data": {"path": "input.txt"}, "model": {"pretrained": "base"}, "train": {"steps": 1}})
    assert trainkit.load(tuned).config.model.pretrained == str(base)


def test_a_shared_name_means_the_newest_run_unless_that_one_would_be_written_over():
    _, newest, _ = script_runs("plants", "plants", "plants2")
    assert choose_run("plants").id == newest
    with pytest.raises(InputError, match="name of 2 runs"):
        Run("plants", {}, resume_id="plants")


def test_a_name_is_found_as_it_was_written_and_as_its_id_spells_it():
    spaced, _ = script_runs("my model", "my model 2")
    assert find_run("my model").id == find_run("my-model").id == spaced


def test_rm_takes_one_run_and_repeating_it_takes_no_other(cli):
    script_runs("plants", "plants2")
    cli("rm", "plants", "--yes")
    assert "whole name" in cli("rm", "plants", "--yes", status=2).err
    assert names_left() == ["plants2"]
    assert "plants2_seed00" in cli("rm", "plants", stdin="y\n").err
    assert names_left() == []


def test_a_whole_id_is_no_prefix_of_the_next_run_of_that_second(cli):
    [first] = script_runs("plants")
    shutil.copytree(f"experiments/runs/{first}", f"experiments/runs/{first}-2")
    assert [run.id for run in find_runs([first])] == [first]
    cli("rm", first, "--yes")
    assert "no run" in cli("rm", first, "--yes", status=2).err
    assert names_left() == ["plants"]


def test_compare_takes_a_name_with_its_sweeps_or_all_that_a_prefix_matches(cli):
    script_runs("plants", "plants", "plants_lr-0.1", "plants2", "trees")
    counts = {"plants": 3, "plants plants2": 4, "plant": 4, "plants_lr": 1, "plants2": 1}
    for words, count in counts.items():
        compared = cli("compare", *words.split(), "--json")
        assert len(compared.json["groups"]) == count, words
        assert ("left out: plants2" in compared.err) == (words == "plants")


def test_a_job_is_found_by_its_exact_name(cli, monkeypatch):
    ids = ["plants2_seed00_20260101000001", "plants_seed00_20260101000000", "trial10"]
    jobs = [{"id": job_id, "status": "running"} for job_id in ids]
    deleted = []
    monkeypatch.setattr(Admin, "json", lambda *_: jobs)
    monkeypatch.setattr(Admin, "delete", lambda _, job_id: deleted.append(job_id))
    assert join._choose(SimpleNamespace(json=lambda *_: jobs, job=None), "plants")["id"] == ids[1]
    cli("job", "delete", "plants", "--yes")
    assert "whole name" in cli("job", "delete", "trial1", "--yes", status=2).err
    assert deleted == [ids[1]]
