import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest

import trainkit
from tests.helpers import files_holding, newest_run, wait_for
from trainkit.runs.folder import RunFolder
from trainkit.runs.trackers import senders
from trainkit.runs.trackers.mlflow import valid_name

ODD_NAMES = ["val_loss/books", "grad_norm/layers.0", "f1 (é)", "f1 [é]", "/a//b/", "../up", "a/./b", ".", "x" * 300]


def logged(run_dir, name):
    return [(row["step"], row[name]) for row in RunFolder(Path(run_dir)).metrics() if name in row]


class Proxy(BaseHTTPRequestHandler):
    """In front of the server. While it has none, its error repeats the request's key, as some gateways' do."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.keys.append(self.headers.get("Authorization"))
        status, content = 401, f"no way for {self.headers.get('Authorization')}".encode()
        if self.server.target:
            headers = {"Content-Type": "application/json"}
            url = self.server.target + self.path
            reply = httpx.request(self.command, url, content=body, headers=headers, timeout=60, trust_env=False)
            status, content = reply.status_code, reply.content
            if b'"metrics"' in body and self.server.replies_to_lose:
                self.server.replies_to_lose -= 1
                status, content = 504, b"timed out"
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def proxy():
    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        server.url, server.target = f"http://127.0.0.1:{server.server_port}", None
        server.keys, server.replies_to_lose = [], 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.lengthy
def test_a_killed_run_goes_on_elsewhere_as_the_same_run_and_a_rollback_replaces_it(tiny, mlflow, spawn, cli):
    keys = [f"train.mlflow={mlflow.url}", "train.tracker_project=killed", "mirror=backup", "notes=for us only"]
    keys += ["train.steps=100000", "train.save_every=0", "train.eval_every=0", "train.keep=all"]
    trainkit.train(tiny, keys, stop_at=10)
    shutil.copytree("backup", "earlier-backup")
    [first] = mlflow.runs("killed")
    assert (first["status"], first["tags"]["trainkit.state"]) == ("KILLED", "paused")

    process = spawn("resume")
    wait_for(lambda: len(newest_run().metrics()) > 30)
    process.kill()
    wait_for(lambda: mlflow.runs("killed")[0]["tags"]["trainkit.state"] == "interrupted")
    end = mlflow.history(first, "loss")[-1][0] + 5
    assert end > 30

    result = trainkit.resume("earlier-backup", runs="elsewhere", stop_at=end)
    [run] = mlflow.runs("killed", "ALL")
    assert run["run_id"] == first["run_id"]
    assert mlflow.history(run, "loss") == logged(result.run_dir, "loss")
    assert [step for step, _ in mlflow.history(run, "lr")] == list(range(1, end + 1))

    cli("rollback", result.run_dir, "--to", 10)
    [run] = mlflow.runs("killed")
    assert mlflow.history(run, "loss") == logged(result.run_dir, "loss")[:10]
    result = trainkit.resume(result.run_dir, ["train.steps=20", "optim.lr=0.1"])
    [run], [undone] = mlflow.runs("killed"), mlflow.runs("killed", "DELETED_ONLY")
    assert (undone["run_id"], undone["run_name"]) == (first["run_id"], f"{result.run_dir.name} (undone)")
    assert mlflow.history(run, "loss") == logged(result.run_dir, "loss")
    assert mlflow.history(run, "val_loss") == logged(result.run_dir, "val_loss")
    assert (run["status"], run["metrics"]["final/val_loss"]) == ("FINISHED", result.val_loss)
    assert (run["params"]["optim.lr"], run["tags"]["current.optim.lr"]) == ("0.01", "0.1")
    assert run["params"]["data.path"] == "input.txt"
    assert not any(text in json.dumps(run) for text in (str(Path.cwd()), "for us only", "backup", mlflow.url))
    assert not list(Path().glob("ml*"))


@pytest.mark.lengthy
def test_a_server_that_was_down_gets_each_value_once_and_a_key_is_never_shown(tiny, mlflow, proxy, cli, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.url)
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "token-of-the-team")
    outcome = cli("run", tiny, "train.mlflow=true", "train.tracker_project=down", "--json")
    assert outcome.json["weights_sha256"] == trainkit.train(tiny, runs="plain").weights_sha256
    assert "Cannot send to MLflow" in outcome.err and "MLflow is behind" in outcome.err
    assert set(proxy.keys) == {"Bearer token-of-the-team"}
    assert "token-of-the-team" not in outcome.err and not files_holding("token-of-the-team", "experiments")

    with (newest_run().path / "metrics.jsonl").open("a") as file:
        many = {f"norm/{number}": number for number in range(1100)}
        file.write(json.dumps({"step": 20, **{name: n for n, name in enumerate(ODD_NAMES)}, **many}) + "\n")
    proxy.target, proxy.replies_to_lose = mlflow.url, 2
    assert "behind" not in cli("resume", newest_run().id).err
    [run] = mlflow.runs("down")
    assert mlflow.history(run, "loss") == logged(newest_run().path, "loss")
    assert mlflow.history(run, "norm/5") == [(20, 5)] and run["metrics"]["norm/1099"] == 1099
    assert [run["metrics"][valid_name(name)] for name in ODD_NAMES] == list(range(len(ODD_NAMES)))
    assert {"val_loss", *ODD_NAMES[:2]} <= run["metrics"].keys()


@pytest.mark.lengthy
def test_a_login_goes_only_to_the_server_that_the_user_named(tiny, proxy, cli, monkeypatch):
    Path(".mlflow").mkdir()
    Path(".mlflow/credentials").write_text("[mlflow]\nmlflow_tracking_username=me\nmlflow_tracking_password=pw\n")
    monkeypatch.setenv("HOME", str(Path.cwd()))
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "token-of-the-team")
    assert "MLFLOW_TRACKING_URI" in cli("run", tiny, f"train.mlflow={proxy.url}").err
    assert set(proxy.keys) == {None}


@pytest.mark.lengthy
def test_a_server_that_never_answers_does_not_hold_the_run(tiny, cli, monkeypatch):
    monkeypatch.setattr(senders, "PATIENCE", 3)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "100000")
    monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("WANDB_BASE_URL", url := f"http://127.0.0.1:{silent.getsockname()[1]}")
        outcome = cli("run", tiny, f"train.mlflow={url}", "train.wandb=true", "--json")
    assert outcome.json["state"] == "completed"
    assert "MLflow is behind" in outcome.err and "W&B is behind" in outcome.err
    assert not files_holding("k" * 40, "experiments")
