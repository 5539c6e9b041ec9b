import os
import socket
import subprocess

import httpx
import pytest

from tests.helpers import wait_for


@pytest.fixture(autouse=True)
def no_accounts(monkeypatch, tmp_path):
    """Whoever runs the tests may be logged in to a real tracker."""
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path / "wandb-config"))
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{free_port()}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class MlflowServer:
    """Read through its REST API, with none of the client's code."""

    def __init__(self, url):
        self.url = url

    def call(self, method, route, **options):
        response = httpx.request(method, f"{self.url}/api/2.0/mlflow/{route}", timeout=60, trust_env=False, **options)
        return {} if response.status_code == 404 else response.raise_for_status().json()

    def runs(self, project, view="ACTIVE_ONLY"):
        if not (found := self.call("GET", "experiments/get-by-name", params={"experiment_name": project})):
            return []
        query = {"experiment_ids": [found["experiment"]["experiment_id"]], "run_view_type": view}
        return [
            run["info"] | {part: {item["key"]: item["value"] for item in run["data"].get(part, [])} for part in _PARTS}
            for run in self.call("POST", "runs/search", json=query).get("runs", [])
        ]

    def history(self, run, name):
        query = {"run_id": run["run_id"], "metric_key": name, "max_results": 25_000}
        points = self.call("GET", "metrics/get-history", params=query).get("metrics", [])
        return sorted((int(point["step"]), point["value"]) for point in points)

    def is_up(self):
        try:
            return httpx.get(f"{self.url}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False


_PARTS = ("metrics", "params", "tags")


@pytest.fixture(scope="session")
def mlflow(tmp_path_factory):
    if not (python := os.environ.get("TRAINKIT_MLFLOW_PYTHON")):
        reason = "TRAINKIT_MLFLOW_PYTHON names no Python with an MLflow server"
        (pytest.fail if os.environ.get("TRAINKIT_REQUIRE_RUNTIMES") else pytest.skip)(reason)
    port = free_port()
    server = MlflowServer(f"http://127.0.0.1:{port}")
    options = ["--backend-store-uri", "sqlite:///mlflow.db", "--port", str(port), "--workers", "1"]
    environment = {
        "PATH": os.environ["PATH"],
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    folder = tmp_path_factory.mktemp("mlflow")
    with (folder / "log.txt").open("w") as log:
        command = [python, "-m", "mlflow", "server", *options]
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        wait_for(lambda: process.poll() is not None or server.is_up())
        assert process.poll() is None, (folder / "log.txt").read_text()
        yield server
    finally:
        process.terminate()
        process.wait()
