"""An API key calls the model and opens its page, and does nothing else."""

import os
import re
import shlex
import stat
from pathlib import Path

import httpx
import psutil
import pytest
import segno
import torch
from starlette.routing import WebSocketRoute
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.helpers import COMMAND, REPOSITORY, announced, wait_for
from tests.serving.conftest import KEYS, TOKEN
from trainkit import InputError
from trainkit.serving.access import open_api_keys
from trainkit.serving.app import head_app
from trainkit.serving.cluster.connection import WorkerLost
from trainkit.serving.cluster.worker import Worker
from trainkit.serving.loading import Options, opened

KEYS_FILE = Path("user-config/trainkit/api_keys")
PAGE_ROUTES = {"/", "/static/{name}", "/summary", "/healthz"}
TEXT_ROUTES = {"/v1/models", "/v1/models/{name:path}", "/v1/completions", "/v1/chat/completions", "/v1/responses"}
SPEECH_ROUTES = {"/predict", "/v1/models", "/v1/audio/transcriptions"}


def bearer(secret):
    return {"authorization": f"Bearer {secret}"}


def table_run():
    return next((REPOSITORY / "tests/stored/1").glob("table_*"))


def routes_opened_by(secret, app, http):
    found = set()
    for route in app.routes:
        path = re.sub(r"\{.*?\}", "node.js", route.path)
        if isinstance(route, WebSocketRoute):
            try:
                with connect(str(http.base_url.copy_with(scheme="ws", path=path)), additional_headers=bearer(secret)):
                    found.add(route.path)
            except InvalidStatus as error:
                assert error.response.status_code == 401
        elif any(http.request(method, path, headers=bearer(secret)).status_code != 401 for method in route.methods):
            found.add(route.path)
    return found


@pytest.mark.parametrize("public_url", [None, "http://models.example"])
@pytest.mark.parametrize("kind", ["text", "table", "speech"])
def test_of_all_the_routes_a_key_opens_only_the_models_and_the_pages(kind, public_url, pretrained, finetune, host):
    make_model, model_routes = {
        "text": (lambda: pretrained("llama"), TEXT_ROUTES),
        "table": (table_run, {"/predict"}),
        "speech": (lambda: finetune("whisper", {"train.steps": 1, "data.val_fraction": 0.25}).run_dir, SPEECH_ROUTES),
    }[kind]
    options = Options(10**9, device="cpu")
    apps = []

    def make_app(address):
        apps.append(head_app(served, options, address, TOKEN, "the head", KEYS.copy))
        for path in ("/later", "/v1/later", "/api/later"):
            apps[0].get(path)(lambda: "a route that is added later")
        return apps[0]

    with opened([str(make_model())], options) as served:
        http = host(make_app, public_url)
        for key in KEYS:
            assert routes_opened_by(key, apps[0], http) == PAGE_ROUTES | model_routes
        assert routes_opened_by(TOKEN, apps[0], http) == {route.path for route in apps[0].routes}


def test_a_worker_with_a_key_is_refused_and_told_what_it_needs(pretrained, head):
    served = head(pretrained("llama"))
    with pytest.raises(InputError, match="needs the cluster's token, not an API key"):
        Worker(served.url, KEYS[0], "a", 10**8, torch.device("cpu"), Path("disk"), None).run()
    assert served.cluster()["workers"] == []
    refusal = served.http.get("/metrics", headers=bearer(KEYS[0])).json()["error"]["message"]
    assert "An API key opens only the model's routes" in refusal
    assert "SECRET_TOKEN" in refusal


def test_a_key_holder_learns_no_name_from_the_summary_or_from_a_failure(pretrained, head, join, monkeypatch):
    served = head(pretrained("llama"))
    join(served, "attic")
    served.wait_for("attic")
    summary = served.http.get("/summary", headers=bearer(KEYS[0]))
    assert summary.json().keys() == {"role", "holds", "model", "state", "problem"}
    assert "attic" not in summary.text

    async def lost(worker, *_):
        raise WorkerLost(f"The worker {worker.name} is gone.")

    monkeypatch.setattr("trainkit.serving.cluster.pipeline._forward_on_worker", lost)
    failure = served.http.post("/v1/completions", json={"prompt": "a"}, headers=bearer(KEYS[0]))
    assert "replayed 8 times" in failure.text
    assert "attic" not in failure.text
    assert "The worker attic is gone" in served.cluster()["events"][-1]["text"]


def test_the_first_key_is_generated_once_and_its_file_is_private():
    keys, path = open_api_keys(TOKEN)
    [first] = keys()
    assert len(first) >= 32
    assert path.samefile(KEYS_FILE)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.chmod(0o644)
    assert open_api_keys(TOKEN)[0]() == [first]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_keys_are_added_and_withdrawn_while_the_server_runs(host):
    keys, _ = open_api_keys(TOKEN)
    [first] = keys()
    options = Options(10**9, device="cpu")
    with opened([str(table_run())], options) as served:
        http = host(lambda address: head_app(served, options, address, TOKEN, "a", keys), "http://models.example")

        def statuses():
            return [http.get("/summary", headers=bearer(key)).status_code for key in (first, "for#ann", "# guests")]

        assert statuses() == [200, 401, 401]
        KEYS_FILE.write_text(f"{first}\n\n# guests\nfor#ann  # until May\n")
        assert statuses() == [200, 200, 401]
        KEYS_FILE.write_text("for#ann\n")
        assert statuses() == [401, 200, 401]
        KEYS_FILE.unlink()
        assert statuses() == [401, 401, 401]


def test_the_variable_replaces_the_file(monkeypatch):
    open_api_keys(TOKEN)
    monkeypatch.setenv("TRAINKIT_API_KEYS", " first, second,")
    assert open_api_keys(TOKEN)[0]() == ["first", "second"]


def test_without_a_config_folder_the_key_lasts_for_one_start(capsys):
    Path("user-config").write_text("a file, where a folder should be")
    keys, path = open_api_keys(TOKEN)
    assert path is None
    assert keys() == keys() != open_api_keys(TOKEN)[0]()
    assert "set TRAINKIT_API_KEYS" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("variable", "file", "said"),
    [
        ("good,the-token", "", "Key 2 in TRAINKIT_API_KEYS is the cluster's token"),
        ("", "the-token # mine", "api_keys is the cluster's token"),
        (",", "", "TRAINKIT_API_KEYS holds no key"),
        ("", "# nobody", "delete the file to get a new key"),
        ("first second", "", "Put commas between the keys"),
        ("", "first,second", "Put each key on its own line"),
        ("clé", "", "not ASCII"),
    ],
)
def test_bad_keys_are_refused_at_the_start_and_not_printed(cli, monkeypatch, variable, file, said):
    monkeypatch.setenv("SECRET_TOKEN", "the-token")
    monkeypatch.setenv("TRAINKIT_API_KEYS", variable)
    KEYS_FILE.parent.mkdir(parents=True)
    KEYS_FILE.write_text(file)
    refusal = cli("serve", "model", table_run(), "--port", 0, status=2).err
    assert said in refusal
    assert "the-token" not in refusal


@pytest.mark.parametrize("exposure", [[], ["--public-url", "http://models.example"]])
@pytest.mark.parametrize("kind", ["text", "table", "none"])
def test_the_token_is_printed_only_in_the_command_for_workers(kind, exposure, pretrained, serve_once, monkeypatch):
    monkeypatch.setenv("SECRET_TOKEN", "the-token")
    monkeypatch.setenv("TRAINKIT_API_KEYS", "first,second")
    monkeypatch.setenv("BROWSER", "any")
    browsed = []
    drawn = []
    make_qr = segno.make_qr
    monkeypatch.setattr("webbrowser.open", browsed.append)
    monkeypatch.setattr(segno, "make_qr", lambda url: drawn.append(url) or make_qr(url))
    model = pretrained("llama") if kind == "text" else table_run() if kind == "table" else ""
    outcome = serve_once("serve", "model", model, *exposure)

    lines = (outcome.out + outcome.err).splitlines()
    suffix = "/" if kind == "none" else "/?token=first"
    assert lines[0].endswith(suffix)
    assert drawn == ([f"http://models.example{suffix}"] if exposure else [])
    assert wait_for(lambda: browsed)[0].endswith(suffix if exposure else "/")
    with_token = [line.partition(" --head ")[0] for line in lines if "the-token" in line]
    assert with_token == ([] if kind == "table" else ["Workers: SECRET_TOKEN=the-token trainkit serve worker"])


@pytest.mark.lengthy
def test_a_head_from_the_environment_prints_a_key_that_chats_and_a_command_that_joins(pretrained, spawn):
    environment = os.environ | {"NODE_ROLE": "head", "TRAINKIT_MODEL": str(pretrained("llama")), "PORT": "0"}
    head = spawn("serve", "--host", "127.0.0.1", env=environment)
    url, key = announced(head).split("/?token=")
    assert key == KEYS_FILE.read_text().strip()
    command = next(line for line in head.stdout if line.startswith("Workers:"))
    token = KEYS_FILE.with_name("secret_token").read_text().strip()

    _, assignment, _, *arguments = shlex.split(command)
    elsewhere = ["env", "XDG_CONFIG_HOME=another-home", assignment, *COMMAND]
    worker = spawn(*arguments, "--port", 0, "--cache", "disk", command=elsewhere)
    own_page = announced(worker)
    assert token not in " ".join(psutil.Process(worker.pid).cmdline())
    wait_for(lambda: httpx.get(f"{url}/api/cluster", headers=bearer(token)).json()["workers"])
    request = {"prompt": "a", "max_tokens": 3, "ignore_eos": True}
    answer = httpx.post(f"{url}/v1/completions", json=request, headers=bearer(key), timeout=60)
    assert answer.json()["usage"]["completion_tokens"] == 3
    assert httpx.get(f"{own_page}api/status", headers=bearer(key)).status_code == 401
    assert httpx.get(f"{own_page}api/status", headers=bearer(token)).json()["role"] == "worker"
    worker.terminate()
    assert token not in own_page + "".join(worker.communicate())
