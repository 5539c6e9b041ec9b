import importlib
import io
import os
import random
import shutil
import signal
import struct
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side, and tiny models gain nothing from threads

import httpx
import pytest
from hypothesis import settings

from tests.helpers import COMMAND, REPOSITORY, prose, strict_json
from trainkit.cli.main import execute
from trainkit.web.address import Address
from trainkit.web.server import running

pytest_plugins = ["tests.browser", "tests.pretrained", "tests.encoders", "tests.hub_server"]

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.register_profile("drill", settings.get_profile("quick"), max_examples=1500)
settings.load_profile("quick")

REAL_DATA = Path(os.environ.get("TRAINKIT_TEST_DATA", REPOSITORY.parent / "shared" / "data"))

TINY = """\
device: cpu
data: {path: input.txt}
model: {layers: 1, heads: 2, width: 16, context: 16, dropout: 0.1}
optim: {lr: 1e-2}
train: {steps: 20, batch: 4, eval_every: 10, save_every: 5, sample_tokens: 20}
"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """Every test works in an empty folder of its own."""
    monkeypatch.chdir(tmp_path)
    for name in (
        "TRAINKIT_RUNS",
        "TRAINKIT_DATA",
        "RANK",
        "WORLD_SIZE",
        "TRAINKIT_TOKEN",
        "TRAINKIT_API_KEYS",
        "DATA_DIR",
        "NODE_ROLE",
        "PORT",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "user-config"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def tiny(tmp_path):
    """A config that trains in a blink, with dropout on, and its text input.txt."""
    (tmp_path / "input.txt").write_text(prose(), encoding="utf-8")
    (tmp_path / "tiny.yaml").write_text(TINY)
    return tmp_path / "tiny.yaml"


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return strict_json(self.out)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command line in this process, and checks its exit status."""

    def run(*arguments, status=0, stdin=""):
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", io.StringIO(stdin))
        outcome = Outcome(execute(list(map(str, arguments))), *capsys.readouterr())
        assert outcome.status == status, outcome
        return outcome

    return run


@pytest.fixture
def serve_once(cli, monkeypatch):
    """Runs a `serve` command in this process. Once the server has answered a request, it gets SIGTERM."""

    @contextmanager
    def ask_and_stop(app, address):
        with running(app, address):
            assert httpx.get(f"{address.local_url}/healthz").is_success
            signal.raise_signal(signal.SIGTERM)
            yield

    def run(*arguments):
        importlib.import_module("trainkit.serving.nodes")  # or its import would keep the patched function
        with monkeypatch.context() as patch:
            patch.setattr("trainkit.web.server.running", ask_and_stop)
            return cli(*arguments, "--port", 0, status=128 + signal.SIGTERM)

    return run


@pytest.fixture
def spawn():
    """Starts a command as a real process, and sees that it does not outlive the test."""
    started = []

    def start(*arguments, command=COMMAND, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([*command, *map(str, arguments)], **pipes | options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def shared_data():
    if not REAL_DATA.is_dir():
        pytest.skip("the real data sets are not here; set TRAINKIT_TEST_DATA to their folder")
    return REAL_DATA


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """A folder with IDX files: MNIST's test set if it is here, and otherwise digits in a font, shifted and tilted."""
    if (REAL_DATA / "t10k-images-idx3-ubyte.gz").exists():
        return REAL_DATA
    from PIL import Image, ImageDraw, ImageFont

    draws, pictures, folder = random.Random(0), [], tmp_path_factory.mktemp("digits")
    fonts = [ImageFont.load_default(size) for size in (20, 22, 24)]
    for number in range(6000):
        picture, place = Image.new("L", (28, 28)), (14 + draws.uniform(-1.5, 1.5), 14 + draws.uniform(-1.5, 1.5))
        ImageDraw.Draw(picture).text(
            place, str(number % 10), 255, draws.choice(fonts), "mm", stroke_width=number // 10 % 2
        )
        pictures.append(picture.rotate(draws.gauss(0, 5), Image.Resampling.BILINEAR).tobytes())
    (folder / "t10k-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 6000, 28, 28) + b"".join(pictures))
    (folder / "t10k-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 6000) + bytes(range(10)) * 600)
    return folder


@pytest.fixture
def host():
    """Serves the app that `make(address)` gives on a free loopback port, and gives a client of it."""
    with ExitStack() as stack:

        def start(make, public_url=None):
            address = Address.bind("127.0.0.1", 0, public_url)
            stack.enter_context(running(make(address), address))
            return stack.enter_context(httpx.Client(base_url=address.local_url, timeout=60))

        yield start


@pytest.fixture
def two_hosts():
    """Two network namespaces, joined by a cable and to nothing else."""
    if sys.platform != "linux" or os.geteuid() or not shutil.which("ip"):
        pytest.skip("making network namespaces needs Linux, root and iproute2")
    hosts = [f"trainkit-{os.getpid()}-{number}" for number in (0, 1)]
    if subprocess.run(["ip", "netns", "add", hosts[0]]).returncode:
        pytest.skip("this machine does not allow network namespaces")
    try:
        commands = [
            f"netns add {hosts[1]}",
            f"link add wire netns {hosts[0]} type veth peer name wire netns {hosts[1]}",
        ]
        for number, host in enumerate(hosts, start=1):
            commands += [
                f"-n {host} addr add 10.77.0.{number}/24 dev wire",
                f"-n {host} link set wire up",
                f"-n {host} link set lo up",
            ]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield hosts
    finally:
        for host in hosts:
            subprocess.run(["ip", "netns", "delete", host])
