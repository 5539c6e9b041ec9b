"""Several ranks as real processes, on gloo."""

import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch

import trainkit
from tests.helpers import REPOSITORY, losses, newest_run, strict_json, wait_for, wait_for_checkpoint
from trainkit.runs.folder import RunFolder

ENDLESS = ["train.steps=1000000", "optim.warmup=2", "optim.schedule=constant", "train.eval_every=50"]


def stored(result):
    folder = RunFolder(result.run_dir).store.current().path
    return [safetensors.torch.load_file(folder / f"{name}.safetensors") for name in ("model", "optimizer")]


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("overrides", ["optim.kind=muon", "train.parallel=fsdp model.kind=gpt2"])
@pytest.mark.lengthy
def test_two_ranks_follow_one_and_save_the_same_format(tiny, overrides):
    # Five rows, one at a time: the ranks' shares are uneven, and so are those of the validation set.
    overrides = [*overrides.split(), "model.dropout=0", "train.batch=5", "train.micro_batch=1", "train.eval_examples=3"]
    one, two = trainkit.train(tiny, overrides), trainkit.train(tiny, overrides, nproc=2)
    assert losses(two.run_dir) == pytest.approx(losses(one.run_dir), abs=1e-4)
    assert two.figures == pytest.approx(one.figures, rel=1e-4)
    shapes = [
        [{name: tensor.shape for name, tensor in file.items()} for file in stored(result)] for result in (one, two)
    ]
    assert shapes[0] == shapes[1]
    torch.testing.assert_close(stored(two)[1], stored(one)[1], atol=1e-4, rtol=1e-2)


@pytest.mark.parametrize(("parallel", "ranks", "victim"), [("ddp", 3, "follower"), ("fsdp", 2, "leader")])
@pytest.mark.lengthy
def test_when_a_rank_is_killed_the_others_exit_and_the_run_resumes_exactly(tiny, spawn, cli, parallel, ranks, victim):
    overrides = [*ENDLESS, f"train.parallel={parallel}"]
    process = spawn("run", tiny, *overrides, "--nproc", ranks)
    run = wait_for_checkpoint(process)
    everyone = [leader := psutil.Process(process.pid), *leader.children()]
    listening = {link.laddr.ip for each in everyone for link in each.net_connections() if link.status == "LISTEN"}
    assert (len(everyone), listening - {"127.0.0.1", "::1"}) == (ranks, set())
    everyone[0 if victim == "leader" else -1].kill()
    _, err = process.communicate(timeout=60)
    wait_for(lambda: all(map(gone, everyone)), 30)
    assert "`trainkit resume` continues" in err
    assert "Traceback" not in err

    more = f"train.steps={run.store.current().step + 12}"
    shutil.copytree(run.path, "copy")
    uninterrupted = trainkit.train(tiny, [*overrides, more], nproc=ranks)
    assert trainkit.resume(run.path, [more], nproc=ranks).weights_sha256 == uninterrupted.weights_sha256
    alone = cli("resume", "copy", more, "--json")
    assert f"ranks {ranks} -> 1" in alone.err
    assert alone.json["val_loss"] == pytest.approx(uninterrupted.val_loss, abs=0.05)  # its dropout differs


@pytest.mark.lengthy
def test_a_signal_to_any_rank_stops_all_at_one_step(tiny, spawn):
    trainkit.train(tiny, ENDLESS, stop_at=3)
    process = spawn("resume", "--nproc", 2, "--json")
    run = wait_for_checkpoint(process, after_step=3)
    [follower] = psutil.Process(process.pid).children()
    follower.send_signal(signal.SIGTERM)
    out, err = process.communicate(timeout=60)
    assert (process.returncode, strict_json(out)["step"]) == (143, run.metrics()[-1]["step"])
    assert f"trainkit resume {run.id} --nproc 2" in err
    assert gone(follower)


@pytest.mark.lengthy
def test_divergence_is_reported_once(tiny, spawn):
    process = spawn("run", tiny, "optim.lr=1e9", "--nproc", 2)
    _, err = process.communicate(timeout=120)
    assert (process.returncode, err.count("error:"), err.count("diverged at step")) == (1, 1, 1)


@pytest.mark.lengthy
def test_torchrun_trains_pauses_and_resumes_across_two_hosts(tiny, spawn, cli, two_hosts):
    def torchrun(*arguments):
        options = ["--nnodes", "2", "--nproc-per-node", "1", "--master-addr", "10.77.0.1", "--master-port", "29500"]
        launcher = [sys.executable, "-m", "torch.distributed.run", *options]
        return [
            spawn(
                *arguments,
                "--json",
                command=["ip", "netns", "exec", host, *launcher, f"--node-rank={rank}", "-m", "trainkit"],
                env=os.environ | {"GLOO_SOCKET_IFNAME": "wire"},
            )
            for rank, host in enumerate(two_hosts)
        ]

    def reports(nodes):
        printed = [node.communicate(timeout=180) for node in nodes]
        assert [node.returncode for node in nodes] == [0, 0], printed
        assert printed[1][0] == ""
        return strict_json(printed[0][0])

    nodes = torchrun("run", tiny, *ENDLESS)
    wait_for_checkpoint(nodes[0])
    cli("pause")
    more = f"train.steps={reports(nodes)['step'] + 5}"
    report = reports(torchrun("resume", more))
    assert [attempt["ranks"] for attempt in newest_run().manifest["attempts"]] == [2, 2]
    assert len(list(Path("experiments/runs").iterdir())) == 1
    assert report["weights_sha256"] == trainkit.train(tiny, [*ENDLESS, more], nproc=2).weights_sha256


@pytest.mark.lengthy
def test_the_slurm_script_resumes_when_its_job_is_requeued(tiny, spawn, two_hosts):
    Path("bin").mkdir()
    stand_ins = {
        "srun": 'echo $$ > srun.pid; shift 2; exec "$@"',
        "scontrol": 'echo "$1" >> scontrol.log; echo 127.0.0.1',
    }
    for name, script in stand_ins.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)
    path = os.pathsep.join([str(Path("bin").resolve()), str(Path(sys.executable).parent), os.environ["PATH"]])
    job = {"PATH": path, "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "here", "SLURM_JOB_NUM_NODES": "1"}
    command = ["ip", "netns", "exec", two_hosts[0], REPOSITORY / "experiments/examples/slurm.sh"]
    step = 0
    for _ in range(2):
        process = spawn(tiny, *ENDLESS, command=command, env=os.environ | job)
        run = wait_for_checkpoint(process, after_step=step)
        os.kill(int(Path("srun.pid").read_text()), signal.SIGTERM)  # the warning ahead of the time limit
        process.communicate(timeout=60)
        step = run.store.current().step
    assert Path("scontrol.log").read_text().split() == ["show", "requeue"] * 2
    assert [attempt["first_step"] > 0 for attempt in newest_run().manifest["attempts"]] == [False, True]


@pytest.mark.lengthy
def test_a_restart_by_torchrun_resumes_the_run(tiny, spawn, cli):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    process = spawn("run", tiny, *ENDLESS, command=[*launcher, "--max-restarts=1", "-m", "trainkit"])
    run = wait_for_checkpoint(process)
    psutil.Process(process.pid).children()[0].kill()
    wait_for(lambda: len(RunFolder(run.path).manifest["attempts"]) == 2 or newest_run().id != run.id)
    wait_for_checkpoint(process, after_step=newest_run().store.current().step)
    cli("pause")
    process.communicate(timeout=60)
    assert [attempt["first_step"] > 0 for attempt in newest_run().manifest["attempts"]] == [False, True]
