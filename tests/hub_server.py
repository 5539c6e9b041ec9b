"""A stand-in for the Hugging Face Hub on loopback, with the routes that huggingface_hub downloads and commits by."""

import base64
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
    failing = None  # a part of a path, and the status that requests for it get

    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories, self.downloads = {}, []
        self.private, self.cards, self.commits = set(), {}, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"HF_ENDPOINT": self.url, "HF_HUB_CACHE": str(cache), "NO_PROXY": "127.0.0.1"}

    def add(self, kind, name, folder):
        paths = [path for path in sorted(folder.rglob("*")) if path.is_file()]
        self.repositories[kind, name] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if self._fails(path):
            return None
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
            info |= {"private": name in self.server.private, "cardData": self.server.cards.get(name)}
            return self._send(200, json.dumps(info).encode())
        if (file := rest.split("/", 3)[3]) not in files:
            return self._send(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        body = files[file]
        if self.command == "GET":
            self.server.downloads.append(file)
            body = body[:-1] if file == self.server.cut else body
        return self._send(200, body, {"ETag": f'"{_hash(files[file])}"', "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if self._fails(self.path):
            return None
        reply = {}
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            hub.repositories["models", name] = {".gitattributes": b""}
            if asked.get("private") or asked.get("visibility") == "private":
                hub.private.add(name)
            reply = {"url": f"{hub.url}/{name}"}
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            reply = {"files": [{"path": one["path"], "uploadMode": "regular", "shouldIgnore": False} for one in files]}
        elif name := re.fullmatch(r"/api/models/(.+)/commit/main", self.path):
            files = hub.repositories["models", name[1]]
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "header":
                    hub.commits.append(line["value"])
                elif line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                else:
                    del files[line["value"]["path"]]
            reply = {"commitOid": COMMIT, "commitUrl": f"{hub.url}/{name[1]}/commit/{COMMIT}"}
        return self._send(200, json.dumps(reply).encode())

    def _fails(self, path):
        part, status = self.server.failing or (None, None)
        if part and part in path:
            self._send(status, b"{}")
        return part and part in path

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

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
