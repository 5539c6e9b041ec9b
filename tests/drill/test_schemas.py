"""schemathesis makes up requests from each server's own OpenAPI schema. None may get a 500."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.helpers import REPOSITORY, announced
from trainkit.federated.protocol import tickets

SERVERS = {
    "dashboard": "dashboard",
    "coordinator": "coordinator job",
    "language model": "model tuned",
    "classifier": "model table",
    "worker": "worker",
    "review": "review table --inbox inbox.csv",
}


@pytest.mark.parametrize("name", SERVERS)
def test_no_request_gets_a_500(name, spawn, monkeypatch):
    shutil.copytree(REPOSITORY / "tests/stored/1", "experiments/runs")
    Path("inbox.csv").write_text("size,colour\n3,r\n")
    for variable in ("SECRET_TOKEN", "TRAINKIT_SECRET"):
        monkeypatch.setenv(variable, "secret")
    if name == "worker":
        head = announced(spawn("serve", "model", "text", "--port", 0, "--no-browser"))
        monkeypatch.setenv("HEAD_URL", head.partition("/?")[0])
    with Path("server.log").open("w") as log:
        process = spawn("serve", *SERVERS[name].split(), "--port", 0, "--no-browser", stderr=log)
    url, job = httpx.URL(announced(process)).copy_with(query=None), next(Path("experiments/runs").glob("job_*")).name
    # Real names get past the lookups. register_worker is left out, or the head would call made-up addresses.
    invite = tickets.invite("secret", tickets.EVERY_JOB)
    Path("schemathesis.toml").write_text(
        f'[parameters]\n"path.job_id" = "{job}"\n"path.name" = "{job}"\n"header.x-invite" = "{invite}"\n'
    )
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{url}openapi.json",
        "--checks",
        "not_a_server_error",
    ]
    command += [
        "--header",
        "Authorization: Bearer secret",
        "--seed",
        os.environ.get("DRILL_SEED", "0"),
        "--max-examples",
        "60",
    ]
    command += ["--exclude-path", "/api/register_worker", "--request-timeout", "120", "--suppress-health-check", "all"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in Path("server.log").read_text(), Path("server.log").read_text()[-3000:]
    assert done.returncode == 0, done.stdout[-3000:]
