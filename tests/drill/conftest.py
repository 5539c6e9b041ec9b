"""`make drill`: a long, seeded soak. DRILL_SEED chooses other moments."""

import os
import random
import socket
import subprocess
import threading
import time
from contextlib import suppress

import pytest


@pytest.fixture
def draws(request):
    return random.Random(f"{os.environ.get('DRILL_SEED', 0)} {request.node.name}")


@pytest.fixture
def disk(tmp_path):
    """A small file system of the test's own. Returns its folder, and a function that changes its mount options."""
    (folder := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "none", folder], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs Linux and root")
    yield folder, lambda options: subprocess.run(["mount", "-o", f"remount,{options}", folder], check=True)
    subprocess.run(["umount", "--lazy", folder], check=True)


class BadLine:
    """A port that leads to another, slowly, and that can drop every connection it carries."""

    def __init__(self, port, delay):
        self._listener, self._target, self._delay = socket.create_server(("127.0.0.1", 0)), port, delay
        self.port, self._open = self._listener.getsockname()[1], []
        threading.Thread(target=self._accept, daemon=True).start()

    def drop(self):
        while self._open:
            with suppress(OSError):
                self._open.pop().shutdown(socket.SHUT_RDWR)

    def close(self):
        self._open.append(self._listener)
        self.drop()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                try:
                    far = socket.create_connection(("127.0.0.1", self._target))
                except OSError:
                    near.close()
                    continue
                self._open += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink):
        with suppress(OSError):
            while data := source.recv(8192):
                time.sleep(self._delay)
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def bad_line():
    lines = []
    yield lambda port, delay=0.002: lines.append(BadLine(port, delay)) or lines[-1]
    for line in lines:
        line.close()
