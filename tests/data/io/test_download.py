import hashlib
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from trainkit import InputError, TrainkitError
from trainkit.data.io import download as module
from trainkit.data.io.download import download

BODY = b"some text\n" * 1000
SHA256 = hashlib.sha256(BODY).hexdigest()


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(module, "RETRY_DELAYS", (0, 0, 0))


@pytest.fixture
def server():
    """Sends the responses in `server.script` one after another, and then the whole file."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            answer = server.script.pop(0) if server.script else 200
            self.send_response(200 if answer == "cut" else answer)
            self.send_header("Content-Length", str(len(BODY)))
            self.end_headers()
            self.wfile.write(BODY[:100] if answer == "cut" else BODY)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.requests, server.url = [], 0, f"http://127.0.0.1:{server.server_port}/input.txt"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_download_survives_failures_and_is_made_once(server):
    server.script = [503, "cut"]
    for _ in range(2):
        assert download(server.url, "path", SHA256).read_bytes() == BODY
    assert server.requests == 3


def test_the_hash_may_end_the_address(server):
    assert download(f"{server.url}#md5={hashlib.md5(BODY).hexdigest()}", "val_path", None).read_bytes() == BODY


def test_other_content_is_refused_and_not_kept(server, tmp_path):
    with pytest.raises(InputError, match=SHA256):
        download(server.url, "path", "0" * 64)
    assert not list(tmp_path.rglob("input.txt"))


def test_an_address_with_no_hash_is_refused_without_a_request(server):
    with pytest.raises(InputError, match=r"data\.sha256"):
        download(server.url, "path", None)
    assert server.requests == 0


def test_a_missing_page_is_not_asked_for_again(server):
    server.script = [404]
    with pytest.raises(TrainkitError, match="404"):
        download(server.url, "path", SHA256)
    assert server.requests == 1


def test_with_no_network_it_says_how_to_give_a_local_file():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(TrainkitError, match=r"data\.path=PATH/TO/input\.txt"):
            download(f"http://127.0.0.1:{deaf.getsockname()[1]}/input.txt", "path", SHA256)
