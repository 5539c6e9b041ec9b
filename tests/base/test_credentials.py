import base64
import hashlib
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

import trainkit
from tests.helpers import REPOSITORY, files_holding, newest_run, prose
from trainkit.base.credentials import masked_arguments, masked_urls, masked_value

SECRET = "planted4471"
BODY = prose().encode()
SHA256 = hashlib.sha256(BODY).hexdigest()


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("https://me:p@ss@host/a.csv#md5=1", "https://host/a.csv#md5=1"),
        ("from https://ghp_1@host/a,https://me:pw@host/b now", "from https://host/a,https://host/b now"),
        (
            "https://host/a?dl=1&X-Amz-Signature=f0&sig=a%2F#md5=1",
            "https://host/a?dl=1&X-Amz-Signature=***&sig=***#md5=1",
        ),
        ("https://host/a?accessToken=1", "https://host/a?accessToken=***"),
        ("simplecache::s3://id:key@bucket/a", "simplecache::s3://bucket/a"),
        ("sftp://me@host/runs", "sftp://me@host/runs"),
        ("hf://datasets/owner/name@main/a.csv", "hf://datasets/owner/name@main/a.csv"),
    ],
)
def test_a_url_loses_its_credentials_and_nothing_else(text, masked):
    assert masked_urls(text) == masked


def test_a_command_line_loses_the_values_of_secret_options():
    given = "--api-key abc --token=abc args.password=a=b --tokens 60 data.tokenizer=bpe --no-auth --seed 1"
    masked = "--api-key *** --token=*** args.password=*** --tokens 60 data.tokenizer=bpe --no-auth --seed 1"
    assert masked_arguments(given.split()) == masked.split()


def test_a_config_keeps_tokens_and_keys_that_are_not_secrets():
    plain = {"eos_token": "<|endoftext|>", "sort_key": "length", "token": "cls"}
    secret = {"api_key": "abc", "db": {"password": "abc"}, "openai_key": "sk-0123456789abcdef"}
    masked = {"api_key": "***", "db": {"password": "***"}, "openai_key": "***"}
    assert masked_value("args", plain | secret) == plain | masked


@pytest.fixture
def url():
    """Of a text that is served only to a client with the password and the token."""
    login = f"Basic {base64.b64encode(f'me:{SECRET}'.encode()).decode()}"

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            is_allowed = self.headers["Authorization"] == login and self.path.endswith(f"token={SECRET}")
            self.send_response(200 if is_allowed else 403)
            self.end_headers()
            self.wfile.write(BODY if is_allowed else b"")

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://me:{SECRET}@127.0.0.1:{server.server_port}/input.txt?token={SECRET}#sha256={SHA256}"
        server.shutdown()


@pytest.mark.lengthy
def test_a_data_url_s_credentials_reach_no_run_mirror_report_or_export(tiny, cli, url, monkeypatch):
    monkeypatch.setattr("trainkit.experiment.run_data.COPY_BELOW", 0)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init", "-q"], ["add", "tiny.yaml"], ["commit", "-qm", "first"]):
        subprocess.run([*git, *command], check=True)
    expected = trainkit.train(tiny, runs="elsewhere").weights_sha256
    tiny.write_text(tiny.read_text().replace("path: input.txt", f"path: '{url}'"))
    command = ["run", "tiny.yaml", f"data.test_path={url}", "mirror=sent/backup", "--stop-at", "5"]
    monkeypatch.setattr(sys, "argv", ["trainkit", *command])
    assert SECRET not in cli(*command).err
    assert "?token=***" in (newest_run().path / "code.diff").read_text()
    cli("resume", "--stop-at", 10)  # from the cache
    shutil.rmtree("experiments/data")
    assert "403" in cli("resume", status=1).err
    assert cli("resume", f"data.path={url}", "--json").json["weights_sha256"] == expected
    shutil.rmtree("experiments/data")
    cli("eval", "--split", "test", f"data.path={url}", f"data.test_path={url}")
    cli("compare", "--plot", "sent/report.html")
    cli("export", "--out", "sent/export")
    assert files_holding(SECRET, "experiments", "sent") == []


def test_a_key_in_a_task_s_arguments_is_on_no_card_and_in_no_report(cli, monkeypatch):
    source = (REPOSITORY / "experiments/examples/my_task.py").read_text()
    Path("task.py").write_text(source.replace("length: int = 64", "length: int = 64, api_key: str = ''"))
    monkeypatch.setattr(sys, "argv", ["trainkit", "run", f"args.api_key={SECRET}"])
    trainkit.train({"task": "task.py:Task", "args": {"api_key": SECRET}, "train": {"steps": 1}})
    assert newest_run().manifest["command"] == "trainkit run 'args.api_key=***'"
    cli("export", "--out", "sent/export")
    cli("compare", "--plot", "sent/report.html")
    assert files_holding(SECRET, "sent") == ["config.json"]  # `load` calls the task with it
