import signal
import socket
from pathlib import Path

import pytest

import trainkit
from tests.helpers import files_holding, run_process, strict_json, wait_for
from tests.ray_cluster import ENVIRONMENT, Cluster, free_port, require_hiding, weights_by_seed, write_project
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import list_runs
from trainkit.runs.manage import verify
from trainkit.studies.trials.ray_variables import variables_to_send

pytest.importorskip("ray")


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    """A head with one CPU, which sees every folder but `private`."""
    require_hiding()
    with Cluster() as cluster:
        cluster.private = tmp_path_factory.mktemp("private")
        cluster.add_node(hide=cluster.private)
        yield cluster


@pytest.fixture
def cluster(shared_cluster, monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    return shared_cluster


def saved_step(run_dir):
    return current.step if (current := RunFolder(run_dir).store.current()) else 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--ray", "127.0.0.1:{port}"], "Nothing answers at 127.0.0.1:"),
        (["--ray", "127.0.0.1"], "HOST:PORT"),
        (["--ray", "ray://127.0.0.1:{port}"], "HOST:PORT"),
        (["--ray", "127.0.0.1:many"], "HOST:PORT"),
        (["--ray", "127.0.0.1:{port}", "--ray-env", "NOT_SET_ANYWHERE"], "not set here"),
        (["--ray", "127.0.0.1:{port}", "--ray-env", "KEY=hunter2"], "name alone"),
        (["--ray-env", "HOME"], "goes with --ray"),
    ],
)
def test_a_bad_address_or_variable_is_refused_before_any_run(tiny, cli, options, words):
    error = cli("sweep", tiny, "seed=0,1", *(word.format(port=free_port()) for word in options), status=2).err
    assert words in error and "hunter2" not in error
    assert not Path("experiments").exists()


def test_settings_go_to_the_nodes_and_secrets_only_by_name(monkeypatch, capsys):
    variables = {
        "WANDB_MODE": "offline",
        "WANDB_DIR": "/only/here",
        "WANDB_API_KEY": "hunter1",
        "MLFLOW_TRACKING_URI": "http://me:hunter2@127.0.0.1:5000",
        "AWS_ACCESS_KEY_ID": "hunter3",
        "HF_TOKEN": "named",
        "TRAINKIT_TOKEN": "hunter4",
    }
    monkeypatch.setattr("os.environ", variables)
    assert variables_to_send(["HF_TOKEN"]) == {"WANDB_MODE": "offline", "HF_TOKEN": "named"}
    note = capsys.readouterr().err
    assert "AWS_ACCESS_KEY_ID, MLFLOW_TRACKING_URI, WANDB_API_KEY." in note and "hunter" not in note


@pytest.mark.lengthy
def test_with_only_a_mirror_a_trial_outlives_its_node_and_has_the_weights_of_a_plain_run(cluster, spawn, tmp_path):
    config = write_project(project := cluster.private / "project")
    expected = {seed: trainkit.train(config, {"seed": seed}).weights_sha256 for seed in range(2)}
    stuck = cluster.add_node(hide=cluster.private, variables={"STEP_SECONDS": "1000"})
    mirror = tmp_path / "mirror"
    options = ["seed=0,1", f"mirror={mirror}", "--ray", cluster.address, "--json", "--plot", "report.html"]
    driver = spawn("sweep", "own.yaml", *options, cwd=project)
    wait_for(lambda: driver.poll() or sorted(map(saved_step, mirror.glob("own*"))) == [5, 30])
    cluster.kill(stuck)
    out, err = driver.communicate(timeout=120)
    assert driver.returncode == 0 and "It goes on from step 5." in err, err
    runs = list_runs(project / "experiments/runs")
    assert weights_by_seed(runs) == expected == weights_by_seed(list_runs(mirror))
    first_steps = [[attempt["first_step"] for attempt in run.manifest["attempts"]] for run in runs]
    assert sorted(first_steps) == [[0], [0, 5]]
    for run in runs:
        assert not any(verify(run).values()) and not (run.path / "untrusted").exists()
        assert [row["step"] for row in run.metrics() if "loss" in row] == list(range(1, 31))
    assert strict_json(out)["groups"][0]["count"] == 2 and (project / "report.html").is_file()
    assert not list(cluster.nodes[0].home.glob("experiments/runs/*"))


@pytest.mark.lengthy
def test_on_a_shared_disk_a_stopped_or_killed_driver_pauses_its_trial_and_goes_on(cluster, spawn, monkeypatch):
    config = write_project(Path.cwd())
    expected = trainkit.train(config, runs="elsewhere").weights_sha256
    command = ["sweep", config, "seed=0", "--ray", cluster.address]
    monkeypatch.setenv("STEP_SECONDS", "0.5")
    monkeypatch.setenv("MY_KEY", "hunter2")
    step = 0
    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        driver = spawn(*command, "--ray-env", "STEP_SECONDS", "--ray-env", "MY_KEY")
        wait_for(lambda: driver.poll() or any(saved_step(run.path) > step for run in list_runs()))  # noqa: B023
        driver.send_signal(number)
        assert driver.wait(60) == status, driver.communicate()
        assert number == signal.SIGKILL or list_runs()[0].state == "paused"
        wait_for(lambda: list_runs()[0].state != "running")
        [run] = list_runs()
        assert run.state == "paused"
        step = saved_step(run.path)
    done = run_process(*command)
    assert done.returncode == 0, done.stderr
    [run] = list_runs()
    assert (run.manifest["weights_sha256"], len(run.manifest["attempts"])) == (expected, 3)
    assert not files_holding("hunter2", ".", cluster.folder)


@pytest.mark.lengthy
def test_a_failing_trial_is_tried_once(cluster):
    config = write_project(Path.cwd())
    done = run_process("sweep", config, "model.args.fault=raise", "--ray", cluster.address)
    assert done.returncode == 1
    assert f"own: failed. On {socket.gethostname()}: ValueError: a bug of the user's" in done.stderr
    assert [(run.state, len(run.manifest["attempts"])) for run in list_runs()] == [("failed", 1)]


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("axis", "words"),
    [("train.threads=1,2", "train.threads=2 needs 2 CPUs, and no node has more than 1."), ("seed=0,1", "does not see")],
)
def test_what_no_node_can_run_is_refused_before_any_run(cluster, axis, words):
    config = write_project(project := cluster.private / "refused")
    done = run_process("sweep", config, axis, "--ray", cluster.address, cwd=project)
    assert done.returncode == 2 and words in done.stderr, done.stderr
    assert not list(project.glob("experiments/runs/*"))
