"""code.diff, in a real repository that also tracks files which a run does not use."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import trainkit
from tests.helpers import REPOSITORY, files_holding, newest_run, table_text
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import list_runs

SECRET = "sk-planted-4471"
MODEL = """\
import torch
import layers

def build(input_shape, classes):
    return torch.nn.Linear(input_shape[0], classes, bias=layers.BIAS)
"""
SCRIPT = """\
import early
import trainkit

with trainkit.Run("loop", {}) as run:
    import late
    run.log(loss=1.0)
"""
PROJECT = {
    ".env": "KEY=\n",
    "unused.py": "KEY = ''\n",
    "notes.csv": "a,b\n",
    "other.yaml": "extends: base.yaml\n",
    "plants.csv": table_text(),
    "base.yaml": "device: cpu\ndata: {kind: table, path: plants.csv, label: species}\ntrain: {steps: 2, batch: 4}\n",
    "own.yaml": "extends: base.yaml\nmodel: {kind: 'model.py:build'}\n",
    "model.py": MODEL,
    "layers.py": "BIAS = True\n",
    "loop.py": SCRIPT,
    "early.py": "",
    "late.py": "",
}
USED = ["base.yaml", "layers.py", "model.py", "own.yaml"]


def git(*arguments):
    subprocess.run(["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *arguments], check=True)


def edit(*names, line="# edited\n"):
    for name in names:
        with Path(name).open("a") as file:
            file.write(line)


def files_in_diff(run):
    lines = (run.path / "code.diff").read_text().splitlines()
    return sorted(line.removeprefix("+++ b/") for line in lines if line.startswith("+++ b/"))


@pytest.fixture(autouse=True)
def repository(workspace):
    for name, text in PROJECT.items():
        Path(name).write_text(text, "utf-8")
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "first")
    edit(".env", "unused.py", "notes.csv", "other.yaml", line=f"# {SECRET}\n")


def test_the_diff_holds_the_configs_and_the_code_of_the_run_and_applies():
    edit(*USED)
    edit("plants.csv", line="1000,1,clay,fern\n")
    run = RunFolder(trainkit.train("own.yaml", ["mirror=backup"]).run_dir)
    assert files_in_diff(run) == files_in_diff(RunFolder(Path("backup", run.id))) == USED
    assert run.manifest["code_dirty"]
    assert files_holding(SECRET, "experiments", "backup") == []
    git("checkout", "-q", ".")
    git("apply", run.path / "code.diff")
    assert Path("model.py").read_text() == MODEL + "# edited\n"


def test_changes_to_unused_files_leave_a_run_clean():
    run = RunFolder(trainkit.train("own.yaml").run_dir)
    assert (run.manifest["code_dirty"], run.manifest["code_diff_sha256"]) == (False, None)
    assert not (run.path / "code.diff").exists()


def test_a_chat_template_is_kept_from_a_subfolder_of_the_repository(monkeypatch):
    Path("chat").mkdir()
    monkeypatch.chdir("chat")
    Path("turns [1].jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}")
    git("add", ".")
    turns = [[{"role": "user", "content": f"{n}"}, {"role": "assistant", "content": "yes"}] for n in range(8)]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in turns))
    edit("turns [1].jinja", line="{% if add_generation_prompt %}assistant: {% endif %}")
    data = {"kind": "chat", "path": "chats.jsonl", "chat_template": "turns [1].jinja"}
    model = {"layers": 1, "heads": 2, "width": 16, "context": 64}
    result = trainkit.train({"data": data, "model": model, "train": {"steps": 1, "batch": 2, "sample_tokens": 0}})
    assert files_in_diff(RunFolder(result.run_dir)) == ["chat/turns [1].jinja\t"]


def test_a_job_and_a_learner_keep_the_changes_to_what_they_use(cli):
    edit(*USED)
    cli("job", "create", "own.yaml", "federated.rounds=1")
    assert files_in_diff(newest_run()) == USED
    with trainkit.Learner(trainkit.train("own.yaml").run_dir) as learner:
        assert files_in_diff(RunFolder(learner.run_dir)) == ["layers.py", "model.py"]
    assert files_holding(SECRET, "experiments") == []


def test_the_runs_of_a_sweep_keep_its_config_and_have_the_same_code(cli):
    edit(*USED)
    assert cli("sweep", "own.yaml", "seed=0,1", "--json").json["warnings"] == []
    assert [files_in_diff(run) for run in list_runs()] == [USED, USED]


def test_a_script_keeps_itself_and_what_it_imports_before_and_after_it_opens_the_run(cli):
    edit("loop.py", "early.py", "late.py")
    for name in ("unused.py", "late.py"):
        subprocess.run([sys.executable, "loop.py"], check=True)
        assert cli("compare", "--metric", "loss", "--json").json["warnings"] == []
        edit(name)
    assert files_in_diff(newest_run()) == ["early.py", "late.py", "loop.py"]
    subprocess.run([sys.executable, "loop.py"], check=True)
    assert "The code differs" in cli("compare", "--metric", "loss", "--json").json["warnings"][0]


def test_trainkit_is_kept_whole_when_it_is_in_the_repository():
    shutil.copytree(REPOSITORY / "trainkit", "trainkit", ignore=shutil.ignore_patterns("__pycache__", "static"))
    git("add", "trainkit")
    git("commit", "-qm", "second")
    edit("trainkit/training/step.py")  # which the script does not import
    subprocess.run([sys.executable, "loop.py"], check=True, env=os.environ | {"PYTHONPATH": str(Path.cwd())})
    assert files_in_diff(newest_run()) == ["trainkit/training/step.py"]


def test_an_edited_config_is_no_difference_in_code(cli):
    trainkit.train("base.yaml", ["model.kind=mlp"])
    edit("base.yaml", line="optim: {lr: 0.01}\n")
    trainkit.train("base.yaml", ["model.kind=mlp"])
    assert cli("compare", "--json").json["warnings"] == []
    assert cli("reproduce", "--json").json["changed"] == {}


def test_a_replay_uses_the_copy_of_the_code_so_later_edits_are_no_change(cli):
    edit(*USED)
    trainkit.train("own.yaml")
    edit(*USED)
    assert cli("reproduce", "--json").json["changed"] == {}


def test_a_diff_of_the_whole_repository_stays_on_disk_and_is_not_mirrored():
    run = RunFolder(trainkit.train("own.yaml", stop_at=1).run_dir)
    del run.manifest["code_modules"]
    (run.path / "manifest.json").write_text(json.dumps(run.manifest))
    (run.path / "code.diff").write_text(f"+KEY={SECRET}\n")
    trainkit.resume(None, ["mirror=backup"])
    assert RunFolder(Path("backup", run.id)).state == "completed"
    assert files_holding(SECRET, "experiments", "backup") == ["code.diff"]
    assert (run.path / "code.diff").exists()
