"""On loopback, another account on the machine needs the token or an API key."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.helpers import REPOSITORY, announced
from tests.web.test_guard import echo
from trainkit.web import peer
from trainkit.web.address import Address
from trainkit.web.server import token_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who owns a connection")

STRANGER = 54321  # a uid


@pytest.fixture
def stranger():
    """Asks for an address from a process of another user. Gives the status and the body."""
    if os.geteuid() or not shutil.which("curl"):
        pytest.skip("a client under another uid needs root and curl")

    def ask(url, *options):
        command = ["curl", "-q", "--silent", "--noproxy", "*", "--write-out", "\n%{http_code}", *options, url]
        body, _, status = subprocess.check_output(command, user=STRANGER, cwd="/", text=True).rpartition("\n")
        return int(status), body

    return ask


@pytest.mark.parametrize(
    ("arguments", "route", "file", "variable"),
    [
        ("dashboard", "api/runs", "token", "TRAINKIT_TOKEN"),
        ("review table --inbox inbox.csv", "api/state", "token", "TRAINKIT_TOKEN"),
        ("model text", "v1/models", "api_keys", "TRAINKIT_API_KEYS"),
    ],
)
@pytest.mark.lengthy
def test_another_user_needs_the_secret_and_is_told_where_it_is(spawn, stranger, arguments, route, file, variable):
    shutil.copytree(REPOSITORY / "tests/stored/1", "experiments/runs")
    Path("inbox.csv").write_text("size,colour\n3,r\n")
    page = announced(spawn("serve", *arguments.split(), "--port", 0, "--no-browser")).partition("?")[0]
    secret = Path("user-config/trainkit", file).read_text().strip()
    for url in (page, page + route):
        assert httpx.get(url).status_code == 200
        status, refusal = stranger(url)
        assert status == 401
        assert "Another account on this machine started this server" in refusal
        assert f"{variable} or, if that is not set, the file $XDG_CONFIG_HOME/trainkit/{file}" in refusal
        assert stranger(f"{url}?token=wrong")[0] == 401
        assert stranger(f"{url}?token={secret}")[0] == 200
        assert stranger(url, "--header", f"Authorization: Bearer {secret}")[0] == 200
    assert stranger(f"{page}healthz")[0] == 200


def test_a_server_that_is_not_roots_lets_in_its_own_user_and_root(host, stranger, monkeypatch):
    client = host(echo("sesame"))
    url = f"{client.base_url}/static/dom.js"
    assert stranger(url)[0] == 401
    monkeypatch.setattr(os, "geteuid", lambda: STRANGER)
    assert stranger(url)[0] == 200
    assert client.get(url).status_code == 200


def test_a_server_without_a_token_asks_nobody_for_one(host, stranger):
    assert stranger(f"{host(echo()).base_url}/static/dom.js")[0] == 200


@pytest.mark.parametrize(
    ("listens_on", "connects_to"), [("127.0.0.1", "127.0.0.1"), ("127.0.0.1", "::ffff:127.0.0.1"), ("::1", "::1")]
)
def test_a_connection_has_an_owner_only_while_a_process_holds_it(listens_on, connects_to):
    try:
        listener = socket.create_server(
            (listens_on, 0), family=socket.AF_INET6 if ":" in listens_on else socket.AF_INET
        )
        client = socket.create_connection((connects_to, listener.getsockname()[1]))
    except OSError:
        pytest.skip("this machine has no IPv6")
    with listener, client, listener.accept()[0] as accepted:
        ends = accepted.getpeername()[:2], accepted.getsockname()[:2]
        assert peer.user_of(*ends) == os.geteuid()
        client.close()  # the kernel now lists it under root
        assert accepted.recv(1) == b""
        assert peer.user_of(*ends) is None
        assert not peer.is_own_user(*ends)


def test_a_listener_on_the_port_of_a_vanished_client_is_not_its_owner():
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_server(("127.0.0.1", 0)) as server:
        assert peer.user_of(listener.getsockname(), server.getsockname()) is None


def test_where_the_kernel_does_not_tell_everyone_is_let_in_with_a_note(host, monkeypatch, capsys, request):
    monkeypatch.setattr(peer, "user_of", lambda *_: None)
    request.addfinalizer(peer.kernel_tells.cache_clear)
    peer.kernel_tells.cache_clear()
    client = host(echo("sesame"))
    assert "every account on it may use this server" in capsys.readouterr().err
    assert client.get("/static/dom.js").status_code == 200


def test_on_loopback_a_server_starts_without_a_config_folder(capsys):
    Path("user-config").write_text("a file, where a folder should be")
    address = Address.bind("127.0.0.1", 0)
    with address.listener:
        assert len(token_for(address)) >= 32
    assert "set TRAINKIT_TOKEN" in capsys.readouterr().err
