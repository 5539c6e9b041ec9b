import socket
import stat
from pathlib import Path

import pytest
from fastapi import Request

from trainkit.base.errors import InputError
from trainkit.dashboard.app import STATIC
from trainkit.web.address import Address
from trainkit.web.app import new_app
from trainkit.web.guard import Rules
from trainkit.web.secrets import secret


def echo(token=None):
    def make(address):
        app = new_app("test", address, Rules(token, max_body=lambda _: 1000), STATIC)

        @app.post("/change")
        async def change(request: Request):
            return {"bytes": len(await request.body())}

        return app

    return make


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"host": "localhost:1", "origin": "http://localhost:1"}, 200),
        ({"host": "[::1]:1"}, 200),
        ({"host": "rebound.example"}, 403),
        ({"host": "127.0.0.1.example"}, 403),
        ({"origin": "https://other.example"}, 403),
        ({"host": "localhost:1", "origin": "http://localhost:2"}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_on_loopback_only_our_own_page_changes_anything(host, headers, status):
    assert host(echo()).post("/change", headers=headers).status_code == status


def test_behind_a_proxy_all_but_the_health_check_need_the_token(host):
    client = host(echo("sesame"), "http://lab.example")
    assert [client.get(path).status_code for path in ("/healthz", "/static/dom.js")] == [200, 401]
    for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": "Bearer sésame".encode()}):
        assert client.post("/change", headers=headers).status_code == 401
    assert client.get("/openapi.json").status_code == 401
    assert client.post("/change", headers={"authorization": "Bearer sesame"}).status_code == 200
    assert "HttpOnly" in client.post("/change?token=sesame").headers["set-cookie"]
    assert client.post("/change", headers={"origin": "http://lab.example"}).status_code == 200  # by the cookie
    assert client.post("/change", headers={"origin": "http://other.example"}).status_code == 403


def test_a_wrong_token_a_stale_cookie_and_no_token_each_get_their_own_words(host):
    client = host(echo("sesame"), "http://lab.example")
    stale = {"cookie": f"trainkit_{client.base_url.port}=barley"}
    assert "needs the token" in client.post("/change").text
    assert "token is wrong" in client.post("/change?token=sesam", headers=stale).text
    assert "token is wrong" in client.post("/change", headers={"authorization": "Bearer barley"}).text
    assert "no longer the server's" in client.post("/change", headers=stale).text


def test_a_body_is_capped_whether_or_not_its_length_is_declared(host):
    client = host(echo())
    assert client.post("/change", content=b"x" * 1000).json() == {"bytes": 1000}
    for content in (b"x" * 1001, iter([b"x" * 600] * 5)):
        refusal = client.post("/change", content=content)
        assert (refusal.status_code, "larger than 1 kB" in refusal.json()["error"]) == (413, True)


def test_only_the_pages_own_files_are_served(host):
    client = host(echo())
    for name in ("..%2Fapp.py", "%2Fetc%2Fhostname", "index.html", "x" * 300):
        assert client.get(f"/static/{name}").status_code == 404


def test_a_secret_is_generated_once_and_kept_private(monkeypatch):
    first = secret("TRAINKIT_TOKEN")
    assert len(first) >= 32 and secret("TRAINKIT_TOKEN") == first != secret("TRAINKIT_OTHER")
    assert stat.S_IMODE(Path("user-config/trainkit/token").stat().st_mode) == 0o600
    monkeypatch.setenv("TRAINKIT_TOKEN", "mine")
    assert secret("TRAINKIT_TOKEN") == "mine"


def test_a_port_in_use_is_refused_with_another_to_try(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"--port {port + 1}" in cli("serve", "--port", port, status=2).err


@pytest.mark.parametrize("arguments", [("127.0.0.1", 70000), ("127.0.0.1", 0, "lab.example"), ("192.0.2.1", 0)])
def test_an_address_that_cannot_be_had_is_refused(arguments):
    with pytest.raises(InputError):
        Address.bind(*arguments)
