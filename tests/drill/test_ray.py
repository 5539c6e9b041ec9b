"""Sweeps on Ray nodes that die, freeze and lack files, under a driver that is killed."""

import socket
import time
from pathlib import Path

import psutil
import pytest

import trainkit
from tests.helpers import prose, run_process, strict_json, table_text, wait_for
from tests.ray_cluster import ENVIRONMENT, Cluster, require_hiding, weights_by_seed, write_project
from trainkit.runs.locate import list_runs
from trainkit.runs.manage import verify

pytest.importorskip("ray")


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """A head that runs no trial. The test works in `project`, which a node may be unable to see."""
    require_hiding()
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with Cluster() as cluster:
        cluster.project = write_project(tmp_path / "project").parent
        cluster.mirror = tmp_path / "mirror"
        monkeypatch.chdir(cluster.project)
        cluster.add_node(cpus=0)
        yield cluster


def steps_in(folder):
    return sum(current.step for run in list_runs(folder) if (current := run.store.current()))


def assert_unbroken(seeds, *folders, steps=30):
    overrides = [{"seed": seed, "train.steps": steps} for seed in range(seeds)]
    expected = {own["seed"]: trainkit.train("own.yaml", own, runs="unbroken").weights_sha256 for own in overrides}
    for runs in map(list_runs, folders):
        assert weights_by_seed(runs) == expected
        for run in runs:
            assert not any(verify(run).values())
            assert [row["step"] for row in run.metrics() if "loss" in row] == list(range(1, steps + 1))


@pytest.mark.parametrize("disk", ["shared", "mirror only", "mixed"])
def test_nodes_and_drivers_are_killed_at_random(cluster, spawn, draws, disk):
    def add_node(number):
        is_hidden = disk == "mirror only" or (disk == "mixed" and number % 2)
        return cluster.add_node(hide=cluster.project if is_hidden else None, variables={"STEP_SECONDS": "0.2"})

    nodes = [add_node(0), add_node(1)]
    watched = "experiments/runs" if disk == "shared" else cluster.mirror
    command = ["sweep", "own.yaml", "seed=0..2", "train.steps=60", "--ray", cluster.address]
    command += [] if disk == "shared" else [f"mirror={cluster.mirror}"]
    driver = spawn(*command)
    for victim in draws.sample(["node", "node", "driver", "trial"], 4):
        before = steps_in(watched)
        wait_for(lambda: driver.poll() is not None or steps_in(watched) > before)  # noqa: B023
        time.sleep(draws.uniform(0, 1))
        number = draws.randrange(2)
        if victim == "driver":
            driver.kill()
            driver = spawn(*command)
        elif victim == "node":
            cluster.kill(nodes[number])
            nodes[number] = add_node(number)
        else:
            for process in cluster.trials_on(nodes[number]):
                process.kill()
    _, err = driver.communicate(timeout=300)
    assert driver.returncode == 0, err
    assert sum(len(run.manifest["attempts"]) for run in list_runs()) > 3
    assert_unbroken(3, "experiments/runs", watched, steps=60)


@pytest.mark.parametrize("disk", ["shared", "mirror only"])
def test_a_trial_that_outlives_its_node_never_writes_beside_its_successor(cluster, spawn, disk):
    hide = cluster.project if disk == "mirror only" else None
    first = cluster.add_node(hide=hide, variables={"STEP_SECONDS": "1"})
    driver = spawn("sweep", "own.yaml", "seed=0", f"mirror={cluster.mirror}", "--ray", cluster.address)
    wait_for(lambda: steps_in(cluster.mirror))
    [survivor] = cluster.trials_on(first)
    survivor.suspend()
    try:
        cluster.kill(first, spare=[survivor])
        cluster.add_node(hide=hide)
        if hide:
            assert driver.wait(120) == 0
        else:
            assert any("Waiting for the process" in line for line in driver.stderr)
            assert len(list_runs()[0].manifest["attempts"]) == 1
    finally:
        survivor.resume()
    wait_for(lambda: not survivor.is_running() or survivor.status() == psutil.STATUS_ZOMBIE)
    assert driver.wait(120) == 0
    assert_unbroken(1, "experiments/runs", cluster.mirror)
    assert not list(first.home.glob("experiments/runs/*"))


def test_a_search_on_folds_has_the_trials_and_the_winner_of_one_without_ray(cluster):
    Path("plants.csv").write_text(table_text(), "utf-8")
    Path("table.yaml").write_text(
        "device: cpu\ndata: {kind: table, path: plants.csv, label: species}\nmodel: {kind: mlp}\n"
        "train: {steps: 40, batch: 8, threads: 1}\n"
    )
    cluster.add_node(cpus=2, hide=cluster.project)
    command = ["sweep", "table.yaml", "optim.lr=1e-4..1e-1", "--trials", 3, "--folds", 2, "--jobs", 2, "--json"]
    on_ray = run_process(*command, f"mirror={cluster.mirror}", "--ray", cluster.address)
    assert on_ray.returncode == 0, on_ray.stderr
    local = run_process(*command, "--runs", "local")

    def ends(folder):
        runs = list_runs(folder)
        return {
            (run.config["optim"]["lr"], run.config["data"]["fold"]): (run.state, run.manifest["weights_sha256"])
            for run in runs
        }

    assert ends("experiments/runs") == ends("local")
    assert {state for state, _ in ends("local").values()} == {"completed", "paused"}
    assert strict_json(on_ray.stdout)["best"]["settings"] == strict_json(local.stdout)["best"]["settings"]


def test_a_trial_that_always_dies_is_given_up_and_the_others_finish(cluster):
    cluster.add_node()
    done = run_process(
        "sweep", "own.yaml", "model.args.fault=die,none", "train.save_every=100", "--ray", cluster.address
    )
    assert done.returncode == 1 and "It was lost 3 times" in done.stderr, done.stderr
    assert [(run.state, len(run.manifest["attempts"])) for run in list_runs()] == [("interrupted", 3), ("completed", 1)]


def test_a_node_says_which_file_it_lacks(cluster):
    cluster.add_node(hide=cluster.project)
    Path("large.txt").write_text(prose() * 1600, "utf-8")
    Path("test.txt").write_text(prose(seed=1), "utf-8")
    options = ["data.test_path=test.txt", f"mirror={cluster.mirror}", "--ray", cluster.address]
    done = run_process("sweep", "own.yaml", "data.path=large.txt,input.txt", *options)
    assert done.returncode == 1
    for name in ("large.txt", "test.txt"):
        assert f"does not keep {cluster.project / name}, and {socket.gethostname()} lacks it" in done.stderr, (
            done.stderr
        )
    assert [run.state for run in list_runs()] == ["paused", "completed"]


def test_a_run_that_cannot_reach_its_mirror_is_kept_on_its_node(cluster, spawn):
    node = cluster.add_node(hide=cluster.project, variables={"STEP_SECONDS": "0.2"})
    driver = spawn("sweep", "own.yaml", "seed=0", f"mirror={cluster.mirror}", "--ray", cluster.address)
    wait_for(lambda: steps_in(cluster.mirror))
    [trial] = cluster.trials_on(node)
    trial.suspend()
    cluster.mirror.rename(cluster.mirror.with_name("gone"))
    cluster.mirror.write_text("a file is in the way")
    trial.resume()
    _, err = driver.communicate(timeout=120)
    assert driver.returncode == 1 and "It is kept on that node" in err, err
    assert_unbroken(1, node.home / "experiments/runs/unsent-1")


def test_a_gpu_is_asked_for_only_by_trials_that_may_use_one(cluster):
    """The nodes' GPUs are only declared, so `device: auto` trains on the CPU of the node that it is given."""
    plain = cluster.add_node(hide=cluster.project)
    command = ["sweep", "own.yaml", f"mirror={cluster.mirror}", "--ray", cluster.address]
    for device, words in (("cuda", "no node has a GPU"), ("cuda:1", "Ray chooses")):
        refused = run_process(*command, f"device={device}")
        assert refused.returncode == 2 and words in refused.stderr, refused.stderr
    with_gpu = cluster.add_node(gpus=1, hide=cluster.project)
    done = run_process(*command, "device=auto", "seed=0,1")
    assert done.returncode == 0 and "1 CPU and a GPU" in done.stderr, done.stderr
    assert [(node.home / "experiments").exists() for node in (plain, with_gpu)] == [False, True]


def test_a_port_that_is_not_rays_gets_an_error(tiny):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        done = run_process("sweep", tiny, "seed=0", "--ray", f"127.0.0.1:{listener.getsockname()[1]}")
    assert done.returncode == 2 and "Cannot use 127.0.0.1" in done.stderr, done.stderr
