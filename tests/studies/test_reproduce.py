import json
import subprocess
import sys
from pathlib import Path

import trainkit
from tests.helpers import prose
from trainkit.experiment import run_data
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import list_runs


def test_a_run_with_a_long_history_is_reproduced_and_the_replay_removed(tiny, cli):
    trainkit.train(tiny, ["train.keep=all"], stop_at=4)
    trainkit.resume(stop_at=6)
    trainkit.resume(None, ["optim.lr=0.5"], stop_at=12)
    cli("rollback", "--to", 10)
    trainkit.resume(None, ["optim.lr=0.003", "train.threads=2", "train.micro_batch=2"])
    result = trainkit.resume(None, ["train.steps=27", "train.micro_batch=null"])
    Path("input.txt").write_text("edited since")
    report = cli("reproduce", "--json").json
    assert (report["identical"], report["reproduced_sha256"], report["step"]) == (True, result.weights_sha256, 27)
    assert [run.path for run in list_runs()] == [result.run_dir]


def test_a_paused_run_is_reproduced_as_far_as_it_got(tiny, cli):
    trainkit.train(tiny, stop_at=7)
    assert "Identical: the weights at step 7" in cli("reproduce").out


def test_changed_data_is_named_with_the_first_step_that_differs(tiny, cli, monkeypatch):
    monkeypatch.setattr(run_data, "COPY_BELOW", 0)
    trainkit.train(tiny)
    Path("input.txt").write_text(prose(seed=1), "utf-8")
    report = cli("reproduce", "--json", status=1).json
    assert (report["identical"], report["first_different_step"], list(report["changed"])) == (False, 1, ["data"])
    assert RunFolder(Path(report["reproduction_dir"])).state == "completed"
    assert cli("reproduce", "--json", status=1).json["run_id"] == report["run_id"]  # and not the replay, which is newer


def test_changed_code_packages_and_threads_are_named_and_the_diff_is_kept(tiny, cli, monkeypatch):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    Path("m.py").write_text("""
import torch, gain
class Model(torch.nn.Embedding):
    passes = 0
    def __init__(self, vocab_size): super().__init__(vocab_size, vocab_size)
    def forward(self, tokens):
        self.passes += self.training
        return super().forward(tokens) * (gain.GAIN if self.passes >= 7 else 1)
""")
    Path("library").mkdir()
    monkeypatch.syspath_prepend("library")  # a run keeps no copy of a module that is not beside its model
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("library/gain.py").write_text("GAIN = 1\n")
    for command in (["init", "-q"], ["add", "library"], ["commit", "-qm", "first"]):
        subprocess.run([*git, *command], check=True)
    Path("library/gain.py").write_text("GAIN = 2\n")
    run = RunFolder(trainkit.train(tiny, ["model.kind=m.py:Model"]).run_dir)
    assert run.manifest["code_dirty"]
    subprocess.run([*git, "checkout", "-q", "library"], check=True)
    del sys.modules["gain"]
    run.manifest["packages"]["numpy"] = "0.1"
    (run.path / "manifest.json").write_text(json.dumps(run.manifest))

    printed = cli("reproduce", run.id, "train.threads=2", status=1).out
    for words in ("first step that differs is 7", "differ in library/gain.py", "numpy 0.1 -> 2.", "threads 1 -> 2"):
        assert words in printed
    subprocess.run([*git, "apply", run.path / "code.diff"], check=True)
    del sys.modules["gain"]
    cli("reproduce", run.id)
    del sys.modules["gain"]
