import asyncio
from contextlib import ExitStack
from pathlib import Path

import pytest

from trainkit.dashboard.app import dashboard
from trainkit.dashboard.machine import Machine
from trainkit.web.address import Address
from trainkit.web.server import running


class Server:
    """A dashboard that can be stopped and started again. While it `is_slow`, it answers nothing about a single run."""

    def __init__(self, root, machine):
        self._root, self._machine, self._stack = root, machine, ExitStack()
        self._port, self.is_slow = 0, False

    def start(self):
        address = Address.bind("127.0.0.1", self._port)
        app = dashboard(self._root, self._machine, address, None)

        async def delayed(scope, receive, send):
            while self.is_slow and scope["path"].startswith("/api/run/"):
                await asyncio.sleep(0.01)
            await app(scope, receive, send)

        self._port, self.url = address.port, address.local_url
        self._stack.enter_context(running(delayed, address))

    def stop(self):
        self.is_slow = False
        self._stack.close()


@pytest.fixture
def root(tmp_path):
    return tmp_path / "experiments/runs"


@pytest.fixture
def client(host, root):
    with Machine() as machine:
        yield host(lambda address: dashboard(root, machine, address, None))


@pytest.fixture
def server(root):
    with Machine() as machine:
        server = Server(root, machine)
        server.start()
        yield server
        server.stop()


@pytest.fixture
def foreign(root):
    """Writes a folder as another training script would."""

    def write(name="other", **contents):
        for file, content in contents.items():
            path = Path(root, name, file)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return root / name

    return write
