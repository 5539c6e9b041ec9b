import os
import subprocess
import sys
from pathlib import Path

import pytest

import trainkit
from tests.helpers import REPOSITORY, flip_byte, run_process


def test_the_commands_that_only_read_or_refuse_never_import_torch(tiny):
    trainkit.train(tiny, stop_at=10)
    lines = [
        "--help",
        "run --help",
        "ls",
        "show",
        "verify",
        "pause",
        "rollback --to 5",
        "run tiny.yaml a=1",
        "prepare tiny.yaml",
        "compare",
    ]
    script = f"""
import sys
from trainkit.cli.main import execute
print([execute(line.split()) for line in {lines!r}], "torch" in sys.modules)
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert printed.splitlines()[-1] == "[0, 0, 0, 0, 0, 2, 0, 2, 0, 0] False"


def test_the_installed_command_tells_its_version_and_completes_in_a_shell(tiny):
    command = Path(sys.executable).with_name("trainkit")
    assert subprocess.check_output([command, "--version"], text=True) == f"trainkit {trainkit.__version__}\n"
    run_id = trainkit.train(tiny).run_dir.name
    for typed, expected in [
        ("trainkit ro", "rollback"),
        ("trainkit show ti", run_id),
        ("trainkit run a.yaml optim.wa", "optim.warmup="),
    ]:
        words = {"_TRAINKIT_COMPLETE": "complete_bash", "COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
        assert subprocess.check_output([command], env=os.environ | words, text=True).split() == [expected]


def test_init_writes_the_example_configs_and_overwrites_nothing(cli):
    Path("project/configs").mkdir(parents=True)
    Path("project/configs/smoke.yaml").write_text("mine")
    assert cli("init", "project", "--json").json["kept"] == ["project/configs/smoke.yaml"]
    expected = {path.name: path.read_bytes() for path in (REPOSITORY / "configs").iterdir()} | {"smoke.yaml": b"mine"}
    assert {path.name: path.read_bytes() for path in Path("project/configs").iterdir()} == expected


def test_ls_lists_every_kind_of_run_even_a_damaged_one(tiny, cli):
    assert "No runs" in cli("ls").out
    finished, paused, broken = trainkit.train(tiny), trainkit.train(tiny, stop_at=3), trainkit.train(tiny)
    with trainkit.Run("script", {}) as script:
        script.log(step=9, val_loss=float("nan"))
    (broken.run_dir / "manifest.json").write_text("{")
    listed = {run["run_dir"]: (run["state"], run["step"], run["val_loss"]) for run in cli("ls", "--json").json["runs"]}
    assert listed == {
        str(finished.run_dir): ("completed", 20, finished.val_loss),
        str(paused.run_dir): ("paused", 3, None),
        str(broken.run_dir): ("damaged", 20, finished.val_loss),
        str(script.dir): ("completed", 9, None),
    }
    assert f"20/20    {finished.val_loss:.4f}" in cli("ls").out
    assert "manifest.json is damaged" in cli("resume", broken.run_dir, status=1).err
    assert "script of your own" in cli("sample", script.run_id, status=2).err
    for run in listed:
        cli("show", run)


def test_a_manifest_whose_attempt_has_lost_its_config_is_called_damaged(tiny, cli):
    path = trainkit.train(tiny, stop_at=3).run_dir / "manifest.json"
    path.write_text(path.read_text().replace('"config":', '"confif":'))
    for command in ("resume", "sample"):
        assert "manifest.json is damaged" in cli(command, path.parent, status=1).err


def test_runs_and_data_live_where_they_are_told_to(tiny, cli, monkeypatch):
    monkeypatch.setenv("TRAINKIT_RUNS", "a")
    monkeypatch.setenv("TRAINKIT_DATA", "cache")
    cli("run", tiny)
    printed = cli("run", tiny, "--runs", "b b", "--stop-at", 3).out
    assert [len(cli("ls", *where, "--json").json["runs"]) for where in ([], ["--runs", "b b"])] == [1, 1]
    assert "trainkit resume 'b b/tiny_seed00_" in printed
    assert (Path("cache").is_dir(), Path("experiments").exists()) == (True, False)


def test_show_marks_the_current_and_the_best_checkpoint(tiny, cli):
    result = trainkit.train(tiny, stop_at=12)
    report = cli("show", "--json").json
    assert [(g["step"], g["current"], g["best"]) for g in report["generations"]] == [(5, 0, 0), (10, 0, 1), (12, 1, 0)]
    assert report["disk_bytes"] == sum(path.stat().st_size for path in result.run_dir.rglob("*") if path.is_file())
    outcome = cli("show")
    assert f"Using the newest run: {result.run_dir.name}" in outcome.err
    assert "width: 16" in outcome.out


def test_verify_checks_the_data_copy_and_a_scripts_checkpoints(tiny, cli):
    result = trainkit.train(tiny)
    flip_byte(result.run_dir / "data/path/input.txt")
    assert cli("verify", "--json", status=1).json["problems"] == ["data/path/input.txt: it does not match its hash"]
    with trainkit.Run("script", {}) as run:
        trainkit.save_checkpoint(run.dir / "last", trainkit.load(result).model, {})
    assert cli("verify", "--json").json["checked"] == ["last/model.safetensors"]
    flip_byte(run.dir / "last/model.safetensors")
    cli("verify", status=1)


@pytest.mark.parametrize(
    ("options", "answer", "status", "deleted"),
    [([], "n\n", 0, 0), ([], "", 2, 0), ([], "y\n", 0, 1), (["--yes"], "", 0, 1), (["--yes", "typo"], "", 2, 0)],
)
def test_rm_asks_first(cli, options, answer, status, deleted):
    with trainkit.Run("doomed", {}), trainkit.Run("spared", {}):
        pass
    cli("rm", "doomed", *options, stdin=answer, status=status)
    assert len(list(Path("experiments/runs").iterdir())) == 2 - deleted


def test_rm_leaves_alone_a_folder_that_merely_has_a_manifest(cli):
    Path("website").mkdir()
    Path("website/manifest.json").write_text('{"name": "my app"}')
    assert "left alone" in cli("rm", "website", "--yes", status=2).err


def test_a_refusal_with_json_is_one_object_and_no_traceback(cli):
    assert "no run with a checkpoint" in cli("eval", "--json", status=2).json["error"]
    done = run_process("run", "missing.yaml")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def test_a_sample_prints_in_a_terminal_that_knows_only_ascii(tiny):
    Path("input.txt").write_text("日本語" * 200, "utf-8")
    done = run_process("run", tiny, env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"})
    assert (done.returncode, r"\u65e5" in done.stdout) == (0, True)


def test_a_usage_line_shows_the_arguments_as_they_are_typed(cli):
    assert cli("run", "--help").out.startswith("Usage: trainkit run [OPTIONS] CONFIG [KEY=VALUE]...\n")


def test_a_name_means_the_newest_run_of_that_name_but_not_for_rm(tiny, cli):
    newest = [cli("run", tiny, "train.steps=1", f"seed={seed}", "--json").json["run_id"] for seed in (1, 0)][-1]
    shown = cli("show", "tiny", "--json")
    assert (shown.json["run_id"], "newest of 2 runs named tiny" in shown.err) == (newest, True)
    assert "name of 2 runs" in cli("rm", "tiny", status=2).err
