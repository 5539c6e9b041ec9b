from pathlib import Path

import pytest

import trainkit
from tests.helpers import REPOSITORY, table_text
from trainkit.experiment import run_data
from trainkit.federated.coordinator.startup import open_coordinator
from trainkit.runs.locate import runs_root


def notices(printed):
    start = f"mirror {Path('backup').absolute()} "
    return [line.removeprefix(start) for line in printed.splitlines() if line.startswith("mirror ")]


@pytest.fixture
def full_copy(tiny):
    return f"gets a full copy of the data (data.path: {Path('input.txt').stat().st_size / 1000:.3g} kB)."


def test_a_run_and_each_resume_say_that_small_data_is_copied(tiny, cli, full_copy):
    assert notices(cli("run", tiny, "--stop-at", 1).err) == []
    assert notices(cli("resume", "mirror=backup").err) == [full_copy]
    assert notices(cli("resume", "tiny").err) == [full_copy]  # it is complete, and the copy is brought up to date
    printed = cli("run", tiny, "mirror=backup").err
    assert notices(printed[: printed.index("val_loss")]) == [full_copy]
    assert len(list(Path("backup").glob("*/data/path/input.txt"))) == 2


def test_large_data_is_not_copied_and_the_line_names_what_is(tiny, cli, monkeypatch):
    monkeypatch.setattr(run_data, "COPY_BELOW", 0)
    Path("plants.csv").write_text(table_text(), "utf-8")
    Path("plants.yaml").write_text("data: {kind: table, path: plants.csv, label: species}\ntrain: {steps: 2}\n")
    (text,) = notices(cli("run", tiny, "mirror=backup").err)
    assert text.startswith("gets no copy of the data (data.path: ")
    assert text.endswith("only the weights, the vocabulary and the validation examples that the dashboard shows.")
    (table,) = notices(cli("run", "plants.yaml", "mirror=backup").err)
    assert "the class names, the columns' categories and ranges" in table
    assert not list(Path("backup").glob("*/data/path"))


def test_a_task_of_your_own_sends_only_what_it_shows(cli):
    printed = cli("run", REPOSITORY / "experiments/examples/my_task.yaml", "train.steps=1", "mirror=backup").err
    assert notices(printed) == ["gets the weights, and of your task's data only what its items() and predict() return."]


@pytest.mark.lengthy
def test_a_sweep_says_it_once_before_its_trials_start(tiny, cli, full_copy):
    printed = cli("sweep", tiny, "seed=0,1", "train.steps=1", "mirror=backup").err
    assert notices(printed[: printed.index("2 trials")]) == [full_copy]


def test_a_coordinator_says_it_of_a_job_that_it_mirrors(tiny, capsys, full_copy):
    trainkit.train(tiny, ["federated.rounds=2", "federated.local_steps=1"], stop_at=1)
    with open_coordinator(runs_root(), "tiny", [], [], "backup", False)[0]:
        assert notices(capsys.readouterr().err) == [full_copy]
