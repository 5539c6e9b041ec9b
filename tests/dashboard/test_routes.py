import csv
import io
import json
import os
import shutil
import signal
import sys
import time
import wave
from collections import Counter
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
from PIL import Image

import trainkit
from tests.helpers import announced, losses, strict_json, wait_for
from trainkit.dashboard.machine import Machine


def listed(client):
    return {run["name"]: run for run in strict_json(client.get("/api/runs").text)["runs"]}


def test_a_run_that_was_rolled_back_and_resumed_has_one_value_a_step(tiny, cli, client):
    cli("run", tiny, "train.keep=all")
    cli("rollback", "--to", 5)
    run = Path(cli("resume", "train.eval_every=6", "--stop-at", 14, "--json").json["run_dir"])
    summary, whole = listed(client)[run.name], client.get(f"/api/run/{run.name}").json()
    assert (summary["state"], summary["step"], summary["total_steps"]) == ("paused", 14, 20)
    assert (whole["log"]["step"], whole["log"]["loss"]) == (list(range(1, 15)), losses(run))
    assert summary["best_loss"] == min(filter(None, whole["log"]["val_loss"]))
    assert [one["step"] for one in whole["samples"]["evals"]] == [6, 12]  # not the 10 and 20 that were undone
    marks = client.get(f"/api/run/{run.name}/curves").json()["marks"]
    assert {(mark["kind"], mark["step"]) for mark in marks} >= {("rollback", 5), ("resume", 5), ("checkpoint", 14)}
    assert client.get(f"/api/run/{run.name}/details").json()["resume_command"] == f"trainkit resume {run.name}"
    assert client.get(f"/api/run/{run.name}?v={whole['version']}").json() == {
        "version": whole["version"],
        "unchanged": True,
    }


def test_a_pause_can_be_cancelled_until_the_loop_takes_it(client):
    with trainkit.Run("mine", {}) as run:
        pause = f"/api/run/{run.run_id}/pause"
        assert client.post(pause).json() == {"ok": True} and listed(client)[run.run_id]["pause_requested"]
        assert client.post(f"{pause}?cancel=1").json() == {"ok": True} and not run.stop_requested
        client.post(pause)
        assert run.stop_requested
        assert client.post(f"{pause}?cancel=1").status_code == 409
    assert listed(client)[run.run_id]["state"] == "paused"


def test_a_cancel_that_was_granted_holds_even_as_the_loop_takes_the_pause(client, monkeypatch):
    with trainkit.Run("mine", {}) as run:
        pause, write_status, answers = f"/api/run/{run.run_id}/pause", run.write_status, []
        client.post(pause)

        def overtaken():
            answers.append(client.post(f"{pause}?cancel=1").status_code)
            write_status()

        monkeypatch.setattr(run, "write_status", overtaken)
        assert not run.stop_requested and answers[0] == 200


def test_a_foreign_runs_state_follows_its_phase_and_its_silence(client, foreign):
    for name, phase in [("live", "train"), ("over", "done"), ("dead", "train")]:
        foreign(name, **{"status.json": json.dumps({"phase": phase, "step": 3, "total_steps": 9})})
    foreign("bare", **{"log.csv": "step,loss\n7,2\n8,3\n"})
    foreign("no-run", **{"notes.txt": "x"})
    for path in [*foreign("dead").iterdir(), foreign("dead")]:
        os.utime(path, (time.time() - 100,) * 2)
    found = {name: (run["state"], run["phase"], run["step"]) for name, run in listed(client).items()}
    assert found == {
        "live": ("running", "train", 3),
        "over": ("completed", "done", 3),
        "dead": ("interrupted", "train", 3),
        "bare": ("running", "running", 8),
    }


def test_a_draw_is_spread_over_the_groups_and_keeps_each_output_with_its_item(client, foreign):
    clips = [{"text": f"r{n}", "reciter": "common" if n >= 6 else f"rare{n % 3}", "riwaya": "x"} for n in range(300)]
    step = json.dumps({"step": 10, "hyps": [f"h{n}" for n in range(300)]})
    foreign(**{"heard/clips.json": json.dumps(clips), "heard/step_10.json": step, "heard/step_20.json": step[:50]})
    first, again, other = (client.get(f"/api/run/other/samples?seed={seed}").json() for seed in (1, 1, 2))
    assert first == again != other and first["reshuffle"]
    assert Counter(clip["reciter"] for clip in first["clips"]) == {"common": 6, "rare0": 2, "rare1": 2, "rare2": 2}
    assert first["evals"] == [{"step": 10, "hyps": [clip["text"].replace("r", "h") for clip in first["clips"]]}]


@pytest.mark.parametrize("damage", ["", "{", "[]", '{"step": NaN, "phase": 3, "attempts": [1], "binding": [1]}', "\0"])
def test_damaged_files_take_no_route_down(client, foreign, damage):
    names = [
        "manifest.json",
        "status.json",
        "samples.json",
        "heard/clips.json",
        "predictions/items.json",
        "config.yaml",
    ]
    odd = '{"state": "running", "updated_at": "x", "writer": {"host": 1}, "clips": 3, "evals": [1, {"step": "x"}]}'
    for name, content in [("damaged", damage), ("odd", odd)]:
        foreign(name, **dict.fromkeys(names, content), **{"metrics.jsonl": '{"step":1,"loss":2}\n'})
        assert name in listed(client)
        for route in ("", "/curves", "/curves?x=time", "/samples", "/details", "/metrics.csv"):
            assert client.get(f"/api/run/{name}{route}").status_code == 200, route
        assert strict_json(client.get(f"/api/run/{name}").text)["log"]["loss"] == [2]


def test_an_unknown_or_deleted_run_is_a_404_and_no_name_leaves_the_folder(client, foreign, root):
    run = foreign(**{"log.csv": "step,loss\n1,2\n", "heard/a.wav": b"RIFF"})
    (root.parent / "log.csv").write_text("step\n1\n")
    (root.parent / "private.wav").write_text("x")
    (run / "link.wav").symlink_to(root.parent / "private.wav")
    assert client.get("/api/run/other/media?file=a.wav").content == b"RIFF"
    for file in (
        "../../private.wav",
        root.parent / "private.wav",
        "link.wav",
        "log.csv",
        "a\0.wav",
        "x" * 999 + ".wav",
    ):
        assert client.get("/api/run/other/media", params={"file": str(file)}).status_code == 404
    shutil.rmtree(run)
    for name in ("other", "%2E%2E", "..%2F", "a%00", "x" * 300):
        for reply in (client.get(f"/api/run/{name}"), client.post(f"/api/run/{name}/pause")):
            assert (reply.status_code, list(reply.json())) == (404, ["error"])
    assert not run.exists() and not (root.parent / "stop").exists()


def test_the_download_is_csv_that_runs_no_formula(client):
    with trainkit.Run("é run", {}) as run:
        run.log(**{"=cmd()": 1.5, "loss": -2})
        run.log(loss=float("nan"))
    rows = list(csv.reader(io.StringIO(client.get(f"/api/run/{run.run_id}/metrics.csv").text)))
    assert [[row[0], *row[2:]] for row in rows] == [["step", "'=cmd()", "loss"], ["0", "1.5", "-2"], ["1", "", ""]]


def test_a_loop_of_ones_own_logs_audio_and_images(client):
    tone, image = torch.tensor([0.0, 0.5, -1.0]), np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    items = [{"audio": (tone, 8000), "reference": "a"}, {"image": image}, {"image": torch.ones(3, 2, 5)}, "plain"]
    with trainkit.Run("speech", {}) as run:
        run.log(step=7, loss=1)
        run.log_predictions(items, ["a", {"label": "b"}, "c", "d"])
        run.log_predictions(items, ["e", "f", "g", "h"], step=9)
        for wrong in [(items, ["a"]), (items[::-1], list("abcd"))]:
            with pytest.raises(trainkit.InputError):
                run.log_predictions(*wrong)
    drawn = client.get(f"/api/run/{run.run_id}/samples").json()
    assert [one["step"] for one in drawn["evals"]] == [7, 9] and drawn["clips"][3] == {"reference": "plain"}

    def fetched(number, key):
        return io.BytesIO(client.get(f"/api/run/{run.run_id}/media?file={drawn['clips'][number][key]}").content)

    with wave.open(fetched(0, "audio")) as sound:
        assert (sound.getframerate(), np.frombuffer(sound.readframes(9), "<i2").tolist()) == (8000, [0, 16384, -32767])
    assert np.array_equal(Image.open(fetched(1, "image")), image)
    assert np.array_equal(Image.open(fetched(2, "image")), np.full((2, 5, 3), 255))


def test_dicts_one_element_arrays_and_bools_get_a_curve_and_a_column_and_the_rest_a_note(client):
    with trainkit.Run("mine", {}) as run:
        run.log(loss=np.array([2.5]), acc={"cat": 0.5, "dog": {"pug": torch.ones(1, 1)}}, best=True, sizes=[1, 2])
        run.log(loss=1.5, best=np.False_, stage="warm-up")
    reply = client.get(f"/api/run/{run.run_id}/curves").json()
    expected = {"loss": [2.5, 1.5], "acc.cat": [0.5], "acc.dog.pug": [1], "best": [1, 0]}
    assert {name: curve["y"] for name, curve in reply["curves"].items()} == expected
    assert reply["notes"] == [
        "Values in metrics.jsonl that are not single numbers are not charted: "
        'sizes (such as [1, 2]), stage (such as "warm-up").'
    ]
    rows = [row[2:] for row in csv.reader(io.StringIO(client.get(f"/api/run/{run.run_id}/metrics.csv").text))]
    assert rows == [list(expected), ["2.5", "0.5", "1", "1"], ["1.5", "", "", "0"]]


def test_a_resumed_loop_never_shows_the_predictions_of_the_undone_attempt(client):
    def train(run, steps, evaluated, output):
        for step in steps:
            run.log(step=step, loss=1)
            if step in evaluated:
                run.log_predictions(["item"], [output])
        return {one["step"]: one["hyps"][0] for one in client.get(f"/api/run/{run.run_id}/samples").json()["evals"]}

    with trainkit.Run("mine", {}) as first:
        assert train(first, range(1, 10), (3, 6, 9), "old") == {3: "old", 6: "old", 9: "old"}
    with trainkit.Run("mine", {}, resume_id=first.run_id) as run:
        assert train(run, [4], (), "new") == {3: "old"}
        assert train(run, range(5, 13), (8, 12), "new") == {3: "old", 8: "new", 12: "new"}
        assert train(run, range(9, 14), (), "new") == {3: "old", 8: "new"}  # it may go back within an attempt too
    assert json.loads((run.dir / "predictions/undone/step_9.json").read_text())["outputs"] == ["old"]


@pytest.mark.parametrize(
    ("script", "names", "second"),
    [
        (
            "echo '97, 1024, 8192, 61, 120.5, Big, Inc. GPU'; echo '[N/A], 512, 4096, 40, [Not Supported], Small'",
            ["Big, Inc. GPU", "Small"],
            [{"util": None, "mem": 0.5, "mem_total": 4, "temp": 40, "power": None}],
        ),
        ("echo 'NVIDIA-SMI has failed because it could not communicate with the driver'; exit 9", [], []),
        (None, [], []),
    ],
)
def test_the_machine_is_sampled_whatever_its_driver_says(script, names, second, monkeypatch, tmp_path):
    if script:
        Path("nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with Machine() as machine:
        sample = wait_for(lambda: machine.report(0)["samples"])[0]
        report = machine.report(sample["t"])
    assert (report["gpus"], report["available"], bool(report["problem"])) == (names, bool(names), not names)
    assert (sample["util"], sample["gpus"][1:]) == (97 if names else None, second)
    assert 0 < sample["ram"] < report["ram_total"] and sample not in report["samples"]


def test_behind_a_proxy_the_command_prints_a_token_and_a_qr_code_and_needs_no_torch(spawn):
    script = (
        "import sys; sys.modules['torch'] = None; from trainkit.cli.main import execute; exit(execute(sys.argv[1:]))"
    )
    Path("browser").write_text('#!/bin/sh\necho "$1" > opened.tmp && mv opened.tmp opened\n')
    Path("browser").chmod(0o755)
    options = {
        "command": [sys.executable, "-c", script],
        "env": os.environ | {"BROWSER": str(Path("browser").resolve())},
    }
    server = spawn("serve", "--port", 0, "--public-url", "http://lab.example", **options)
    token = announced(server).removeprefix("http://lab.example/?token=")
    wait_for(Path("opened").exists)
    local = Path("opened").read_text().strip().removesuffix(f"/?token={token}")
    assert httpx.get(f"{local}/api/runs").status_code == 401
    assert httpx.get(f"{local}/api/runs?token={token}").json()["runs"] == []
    server.send_signal(signal.SIGTERM)
    err = server.communicate()[1]
    assert (server.returncode, "There are no runs in" in err, "█" in err) == (143, True, True)
