"""A stand-in for the Hugging Face Hub on loopback, with the routes that huggingface_hub downloads by."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

COMMIT = "c0ffee" * 6 + "abcd"


class Hub(ThreadingHTTPServer):
    cut = None  # the name of a file that is sent one byte short

    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories, self.downloads = {}, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"HF_ENDPOINT": self.url, "HF_HUB_CACHE": str(cache), "NO_PROXY": "127.0.0.1"}

    def add(self, kind, name, folder):
        paths = [path for path in sorted(folder.rglob("*")) if path.is_file()]
        self.repositories[kind, name] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        kind, name, rest = re.fullmatch(r"(?:/api)?(?:/(models|datasets))?/([^/]+/[^/]+)(.*)", path).groups()
        if (files := self.server.repositories.get((kind or "models", name))) is None:
            return self._send(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if rest.startswith("/tree/") and kind == "models":  # as on some mirrors
            return self._send(404, b"{}")
        if rest.startswith("/tree/"):
            tree = [{"type": "file", "path": key, "size": len(body), "oid": _hash(body)} for key, body in files.items()]
            return self._send(200, json.dumps(tree).encode())
        if not rest.startswith("/resolve/"):
            info = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": key} for key in files]}
            return self._send(200, json.dumps(info).encode())
        if (file := rest.split("/", 3)[3]) not in files:
            return self._send(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        body = files[file]
        if self.command == "GET":
            self.server.downloads.append(file)
            body = body[:-1] if file == self.server.cut else body
        return self._send(200, body, {"ETag": f'"{_hash(files[file])}"', "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


def _hash(body):
    return hashlib.sha1(body).hexdigest()


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "hub-cache") as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
