"""A full disk, a read-only one, damaged files, and two commands on one run."""

import json
import shutil
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

import trainkit
from tests.federated.conftest import hub, secrets  # noqa: F401 (fixtures)
from tests.helpers import flip_byte, run_process, wait_for_checkpoint
from tests.test_stored import STORED, every_run
from trainkit.cli.main import execute
from trainkit.runs.folder import RunFolder


def filled_up(folder, free):
    """Leave that many bytes."""
    with (folder / "ballast").open("wb", buffering=0) as file:
        with suppress(OSError):
            while file.write(bytes(1 << 20)):
                pass
        file.truncate(max(0, file.tell() - free))


@pytest.fixture
def inputs():
    Path("rows.csv").write_text("size,colour\n3,r\n")
    Path("samples.jsonl").write_text(json.dumps({"input": {"size": 3, "colour": "b"}, "label": "a", "reviewed": True}))


def going_on(run):
    if run.name.startswith("learner"):
        return ["learn", str(run), "samples.jsonl"]
    return ["resume", str(run), *(["train.steps=8"] if run.name.startswith("finished") else [])]


def has_dp_noise(run):
    return "privacy" in RunFolder(run).config.get("federated", {})


@pytest.mark.parametrize(
    "stored", [one for one in STORED if not one.name.startswith("script")], ids=lambda one: one.name[:5]
)
def test_a_full_disk_gives_a_message_and_the_run_then_ends_as_an_unbroken_one(stored, disk, cli, capsys, inputs):
    expected = cli(*going_on(shutil.copytree(stored, Path(stored.name))), "--json").json["weights_sha256"]
    failures = 0
    for pages in range(0, 40, 2):
        run = shutil.copytree(stored, disk[0] / stored.name)
        filled_up(disk[0], 4096 * pages)
        if execute(going_on(run)):
            assert "No space left" in capsys.readouterr().err
            failures += 1
        (disk[0] / "ballast").unlink()
        cli("verify", run)
        assert cli(*going_on(run), "--json").json["weights_sha256"] == expected or has_dp_noise(run)
        shutil.rmtree(run)
    assert failures > 1


def test_a_coordinator_on_a_full_disk_signs_nothing_that_it_has_not_kept(hub, disk, cli, monkeypatch):  # noqa: F811
    shutil.copy("text.txt", disk[0])
    monkeypatch.chdir(disk[0])
    outsider, statuses = hub.start(), set()
    outsider.create(target_rounds=500)
    for pages in range(0, 30):
        filled_up(disk[0], 4096 * pages)
        attempt = outsider.weights() * 0.999, outsider.state[0], outsider.task()
        statuses.add(outsider.submit(*attempt).status_code)
        (disk[0] / "ballast").unlink()
        assert outsider.submit(*attempt).status_code == 200
    assert statuses == {200, 503}
    assert outsider.state == (15, "running")
    for number in range(15):
        assert len(cli("aggregate", "--round", number, "--json").json["updates"]) == 2
    hub.stop()


@every_run
def test_a_read_only_run_can_be_used_and_not_changed(stored, disk, cli, inputs):
    run = shutil.copytree(stored, disk[0] / stored.name)
    disk[1]("ro")
    for command in ("show", "verify", "compare"):
        cli(command, run)
    if not stored.name.startswith("script"):
        cli("eval", run)
        cli("export", run, "--out", "out")
        assert "Read-only" in cli(*going_on(run), status=1).err
        assert "Read-only" in cli("export", run, "--out", disk[0] / "out", status=1).err
    assert "Read-only" in cli("rm", run, "--yes", status=1).err


DAMAGES = {
    "gone": Path.unlink,
    "cut": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "flipped": lambda path: path.stat().st_size and flip_byte(path),
    "another object": lambda path: path.write_text('{"state": 1, "step": "x", "sources": 2}\n'),
}


@every_run
def test_damage_to_any_file_gives_a_message_or_the_same_result(stored, cli, capsys, inputs):
    """`execute` lets through whatever would be a traceback."""
    run = Path("experiments/runs", stored.name).absolute()

    def outcomes():
        for command in (["ls"], *([verb, str(run)] for verb in ("show", "verify", "compare", "aggregate"))):
            execute(command)
        found = []
        for command in (["eval", str(run)], going_on(run)):
            capsys.readouterr()
            found.append(None if execute([*command, "--json"]) else json.loads(capsys.readouterr().out))
        shutil.rmtree(run.parent)
        return found

    shutil.copytree(stored, run)
    undamaged, faults = outcomes(), []
    endings = [undamaged[1]]
    if RunFolder(stored).kind == "train" and (older := RunFolder(stored).store.lineage()[1:]):
        cli("rollback", shutil.copytree(stored, run), "--to", older[0].step)
        endings.append(outcomes()[1])  # the stored steps were rounded by another CPU, so repeating them may differ
    for name in sorted(path.relative_to(stored) for path in stored.rglob("*") if path.is_file()):
        for how, damage in DAMAGES.items():
            damage(shutil.copytree(stored, run) / name)
            try:
                scored, ended = outcomes()
                assert scored is None or scored["val_loss"] == undamaged[0]["val_loss"]
                is_rewound = run.name.startswith("learner") and name.parts[0] == "checkpoints"  # it says so
                if ended and not (is_rewound or has_dp_noise(stored)):
                    assert ended["weights_sha256"] in [one["weights_sha256"] for one in endings]
            except Exception as error:
                faults.append(f"{name} {how}: {error!r:.200} at {traceback.extract_tb(error.__traceback__)[-1]}")
                shutil.rmtree(run.parent, ignore_errors=True)
    assert not faults, "\n".join(faults)


def test_commands_beside_a_trainer_read_or_are_refused_and_change_nothing(tiny, spawn, cli):
    steps = ["train.steps=100000", "train.save_every=2", "train.keep=1"]
    run = wait_for_checkpoint(process := spawn("run", tiny, *steps))
    for number in range(15):
        for command in (["eval"], ["verify"], ["show"], ["sample", "--tokens", 3], ["export", "--out", f"out{number}"]):
            cli(*command)
    for command in (["resume", run.id], ["rollback", "--to", "current"], ["rm", run.id, "--yes"]):
        assert "Stop it first" in cli(*command, status=2).err
    cli("pause")
    process.communicate()
    end = RunFolder(run.path).store.current().step + 200
    with ThreadPoolExecutor() as pool:
        racing = list(pool.map(lambda _: run_process("resume", run.id, "--stop-at", end).returncode, range(3)))
    assert sorted(racing) == [0, 2, 2]
    assert RunFolder(run.path).manifest["weights_sha256"] == trainkit.train(tiny, steps, stop_at=end).weights_sha256
