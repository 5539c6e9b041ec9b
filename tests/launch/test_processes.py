"""Real processes, real signals, a real kill -9."""

import os
import random
import re
import resource
import signal
import sys
import time
from pathlib import Path

import pytest

import trainkit
from tests.helpers import losses, newest_run, prose, run_process, strict_json, wait_for, wait_for_checkpoint
from trainkit.runs.folder import RunFolder

ENDLESS = ["train.steps=1000000", "optim.warmup=2", "optim.schedule=constant", "train.eval_every=50"]


def ends_as_an_unbroken_run(tiny, run, overrides=()):
    """With a constant learning rate, any step can be made the last."""
    more = f"train.steps={run.store.current().step + 5}"
    result, uninterrupted = (
        trainkit.resume(run.path, [more]),
        trainkit.train(tiny, [*ENDLESS, *overrides, more, "train.save_every=0"]),
    )
    return (result.weights_sha256, losses(result.run_dir)) == (
        uninterrupted.weights_sha256,
        losses(uninterrupted.run_dir),
    )


def test_a_run_killed_at_random_moments_ends_as_an_uninterrupted_one(tiny, spawn, cli):
    moments, step = random.Random(0), 0
    process = spawn("run", tiny, *ENDLESS, "train.save_every=1")  # so that most kills land inside a save
    for kills in range(5):
        process = spawn("resume") if kills else process
        run = wait_for_checkpoint(process, after_step=step)
        time.sleep(moments.uniform(0, 0.3))
        process.kill()
        wait_for(lambda: newest_run().state == "interrupted")  # even before anyone has reaped it
        process.wait()
        cli("verify")
        step = run.store.current().step + 1
    assert ends_as_an_unbroken_run(tiny, run)
    assert not list(run.path.rglob(".tmp-*"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_prints_the_resume_command(tiny, spawn, number):
    process = spawn("run", tiny, *ENDLESS)
    run = wait_for_checkpoint(process)
    process.send_signal(number)
    out, err = process.communicate(timeout=60)
    assert (process.returncode, RunFolder(run.path).state) == (128 + number, "paused")
    assert f"trainkit resume {run.id}" in out
    assert "Traceback" not in err
    assert run.store.current().step == run.metrics()[-1]["step"]
    assert ends_as_an_unbroken_run(tiny, run)


@pytest.mark.lengthy
def test_a_signal_cuts_a_long_evaluation_short_and_the_resume_makes_it(tiny, spawn):
    Path("val.txt").write_text(prose() * 500, "utf-8")  # minutes of evaluating, one window at a time
    process = spawn("run", tiny, "data.val_path=val.txt", "train.micro_batch=1", "train.eval_examples=4", "--json")
    wait_for(lambda: (run := newest_run()) and run.status.get("phase") == "evaluating" and run.status["step"] == 20)
    process.terminate()
    report = strict_json(process.communicate(timeout=30)[0])
    assert (process.returncode, report["state"], report["step"]) == (143, "paused", 20)
    result = trainkit.resume(None, ["train.micro_batch=2000"])
    assert (result.state, result.figures["val_tokens"]) == ("completed", len(prose()) * 500 - 1)
    assert result.weights_sha256 == report["weights_sha256"]


ENDLESS_STEP = """
import pathlib, threading, torch

class Model(torch.nn.Embedding):
    def __init__(self, vocab_size):
        super().__init__(vocab_size, vocab_size)

    def forward(self, tokens):
        if self.training:
            pathlib.Path("in-step").touch()
            threading.Event().wait()
        return super().forward(tokens)
"""


def test_a_second_ctrl_c_exits_at_once(tiny, spawn):
    Path("endless.py").write_text(ENDLESS_STEP)
    process = spawn("run", tiny, "model.kind=endless.py:Model")
    wait_for(Path("in-step").exists)
    process.send_signal(signal.SIGINT)
    while "Ctrl-C again" not in process.stderr.readline():
        assert process.poll() is None
    process.send_signal(signal.SIGINT)
    assert (process.wait(30), newest_run().state) == (130, "interrupted")


@pytest.mark.lengthy
def test_pause_stops_a_run_that_no_other_command_may_change(tiny, spawn, cli):
    process = spawn("run", tiny, *ENDLESS, "train.keep=1")
    run = wait_for_checkpoint(process)
    for arguments in (["resume", run.id], ["rollback", "--to", "current"], ["rm", run.id, "--yes"]):
        assert f"trainkit pause {run.id}" in cli(*arguments, status=2).err
    for reader in ("verify", "eval", "sample", "show"):
        cli(reader)
    assert cli("pause", "--json").json["state"] == "paused"
    assert process.wait(60) == 0
    assert "no running run" in cli("pause", status=2).err
    assert ends_as_an_unbroken_run(tiny, run)


def test_a_file_size_limit_gives_a_plain_message_and_the_last_checkpoint_loads(tiny):
    overrides = ["model.width=64"]
    expected = trainkit.train(tiny, overrides).weights_sha256
    paused = trainkit.train(tiny, overrides, stop_at=7)
    done = run_process("resume", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)))
    assert done.returncode == 1
    assert re.search(r"error: .*step10: File too large\. Raise the file-size limit", done.stderr)
    assert "Traceback" not in done.stderr
    assert trainkit.load(paused).info["step"] == 7
    assert trainkit.resume().weights_sha256 == expected


@pytest.mark.skipif(sys.platform != "linux", reason="it reads a pseudo-terminal as Linux does")
def test_a_terminal_gets_a_bar_with_loss_throughput_and_time_left(tiny, spawn):
    screen, terminal = os.openpty()
    process = spawn(
        "run",
        tiny,
        *ENDLESS,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "120"},
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # the tests may run under nohup
    )
    os.close(terminal)
    shown = b""
    while not re.search(r"━.*loss \d\.\d+ .*tokens/s .* left", shown.decode(errors="replace")):
        shown += os.read(screen, 4096)
        assert len(shown) < 100_000
    os.close(screen)  # the terminal hangs up
    process.send_signal(signal.SIGHUP)
    assert (process.wait(60), newest_run().state) == (128 + signal.SIGHUP, "paused")
