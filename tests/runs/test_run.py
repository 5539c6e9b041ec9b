import json
import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from trainkit import InputError, Run, TrainkitError, load_yaml
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import find_run


def test_a_script_leaves_a_whole_run_folder():
    with Run("my run/1", {"lr": 3e-4, "where": Path("a")}, seed=7) as run:
        run.log(loss=torch.tensor(2.5, requires_grad=True))
        run.log(loss=np.float32(1.5))
        run.log(step=10, accuracy=0.5)
        run.write_manifest(purpose="demo")
        assert RunFolder(run.dir).state == "running"
    folder = RunFolder(run.dir)
    assert re.fullmatch(r"my-run-1_seed07_\d{14}", run.run_id)
    assert [(row["step"], row.get("loss")) for row in folder.metrics()] == [(0, 2.5), (1, 1.5), (10, None)]
    assert folder.manifest == run.manifest
    assert [folder.manifest[key] for key in ("state", "kind", "purpose")] == ["completed", "script", "demo"]
    assert load_yaml(run.dir / "config.yaml") == {"lr": 3e-4, "where": "a"}


def test_finish_records_its_extras_and_the_block_does_not_undo_it():
    with Run("a", {}) as run:
        run.finish("cancelled", best=1.5)
    assert [RunFolder(run.dir).manifest[key] for key in ("state", "best")] == ["cancelled", 1.5]
    with pytest.raises(InputError, match="has finished"):
        run.log(loss=1)


def test_an_exception_is_recorded_and_passed_on():
    with pytest.raises(ZeroDivisionError), Run("a", {}) as run:
        run.log(loss=1 / 0)
    assert (run.manifest["state"], run.manifest["error"]) == ("failed", "ZeroDivisionError: division by zero")


def test_runs_started_in_one_second_get_folders_of_their_own():
    runs = [Run("a", {}) for _ in range(4)]
    for run in runs:
        run.finish()
    assert len({run.dir for run in runs}) == 4
    assert all(RunFolder(run.dir).manifest["run_id"] == run.dir.name for run in runs)


@pytest.mark.parametrize(
    "ask", [lambda run: (run.dir / "stop").touch(), lambda _: os.kill(os.getpid(), signal.SIGTERM)]
)
def test_a_loop_that_heeds_a_stop_is_paused_and_can_be_reopened(ask):
    handler = signal.getsignal(signal.SIGTERM)
    with Run("a", {}) as run:
        run.log(step=4, loss=1)
        assert not run.stop_requested
        ask(run)
        assert run.stop_requested
    assert (run.manifest["state"], signal.getsignal(signal.SIGTERM)) == ("paused", handler)
    with Run("a", {}, resume_id=run.run_id) as again:
        assert not again.stop_requested
        again.log(loss=2)
    assert [row["step"] for row in RunFolder(run.dir).metrics()] == [4, 5]


def test_a_second_writer_is_refused_and_disturbs_nothing():
    with Run("a", {}) as run:
        with pytest.raises(InputError, match=f"in use.*{os.getpid()}"):
            Run("a", {}, resume_id=run.run_id)
        assert RunFolder(run.dir).state == "running"


def test_a_copy_of_a_running_run_is_interrupted():
    with Run("a", {}) as run:
        copy = shutil.copytree(run.dir, "copy", ignore=shutil.ignore_patterns(".*"))
        assert RunFolder(Path(copy)).state == "interrupted"


def test_a_folder_from_a_later_release_is_refused():
    with Run("a", {}) as run:
        pass
    (run.dir / "manifest.json").write_text(json.dumps(run.manifest | {"schema": 2}))
    with pytest.raises(TrainkitError, match="format version 2"):
        Run("a", {}, resume_id=run.run_id)


def test_a_run_is_found_by_folder_id_or_unique_prefix():
    with Run("alpha", {}) as alpha, Run("alps", {}):
        pass
    assert {find_run(name).path for name in (alpha.dir, alpha.run_id, "alph")} == {alpha.dir}
    with pytest.raises(InputError, match="2 runs"):
        find_run("al")
    with pytest.raises(InputError, match="no run 'beta'"):
        find_run("beta")


def test_a_run_whose_folder_cannot_be_deleted_stays_a_run(cli, monkeypatch):
    def in_use(path):
        raise PermissionError(13, "In use", str(path))

    with Run("held", {}) as run:
        run.log(loss=1.0)
    monkeypatch.setattr("trainkit.base.files.remove", in_use)
    cli("rm", "held", "--yes", status=1)
    assert [one["state"] for one in cli("ls", "--json").json["runs"]] == ["completed"]


def test_a_loss_logged_as_an_array_of_one_reads_as_a_number():
    with Run("a", {}) as run:
        run.log(loss=np.array([2.5]), val_acc={"cat": True})
        with pytest.raises(InputError, match="another name"):
            run.log(loss=1, rewind=3)  # readers would take the row for the mark of a resume
    folder = RunFolder(run.dir)
    assert folder.summary()["loss"] == 2.5
    assert [(row["loss"], row["val_acc.cat"]) for row in folder.metrics()] == [(2.5, 1)]
