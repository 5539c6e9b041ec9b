import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from tests.federated.outsider import ADMIN_KEY, SECRET, Outsider
from tests.helpers import prose, table_rows, table_text
from trainkit.federated.client.admin import invite_link
from trainkit.federated.client.join import joined
from trainkit.federated.coordinator.app import coordinator_app
from trainkit.federated.coordinator.startup import open_coordinator
from trainkit.federated.protocol.tickets import invite
from trainkit.federated.sites.terms import Conditions
from trainkit.web.address import Address
from trainkit.web.server import running


@pytest.fixture(autouse=True)
def secrets(monkeypatch):
    monkeypatch.setenv("TRAINKIT_SECRET", SECRET)
    monkeypatch.setenv("TRAINKIT_ADMIN_KEY", ADMIN_KEY)
    Path("text.txt").write_text(prose(3000), encoding="utf-8")


@pytest.fixture
def job_config(tiny):
    tiny.write_text(tiny.read_text() + "federated: {volunteers: 3, rounds: 4, local_steps: 3}\n")
    return tiny


class Hub:
    """A coordinator in this process, on a real socket."""

    def __init__(self):
        self._stack = ExitStack()

    def start(self, job=None, overrides=(), data=("char_lm=text.txt",), mirror=None, port=0, runtime=None, public=True):
        self.stop()
        root = Path("experiments/runs").absolute()
        self.coordinator, self.job = open_coordinator(
            root, job and str(job), overrides, list(data), mirror, False, public and bool(data)
        )
        address = Address.bind("127.0.0.1", port)
        self.url, self.port, self.link = address.local_url, address.port, invite_link(address.local_url, self.job)
        self._stack.enter_context(self.coordinator)
        self._stack.enter_context(
            running(coordinator_app(self.coordinator, address, SECRET, ADMIN_KEY, runtime), address)
        )
        self.http = self._stack.enter_context(httpx.Client(base_url=self.url, timeout=60))
        return Outsider(self.http)

    def stop(self):
        self._stack.close()


def ask(hub, volunteer, job="j", **more):
    """For a turn."""
    body = {"volunteer": volunteer, "user": volunteer, **more}
    return hub.http.post(f"/jobs/{job}/turns", json=body, headers={"x-invite": invite(SECRET, job)}).json()


@pytest.fixture
def hub():
    yield (hub := Hub())
    hub.stop()


@pytest.fixture
def outsider(hub):
    """With a job `j` that it has made: k is 2, there are 3 rounds, and each waits for both updates."""
    outsider = hub.start()
    assert outsider.create(deadline=180).status_code == 200
    return outsider


SITES = ["north", "south", "east"]
PLANTS = """\
device: cpu
data: {kind: table, path: sample.csv, label: species, val_fraction: 0.2}
model: {kind: tabular, hidden: [8]}
optim: {lr: 0.03}
train: {batch: 16}
federated: {local_data: true, sites: [north, south, east], rounds: 4, local_steps: 5, outer_lr: 1, outer_momentum: 0}
"""


@pytest.fixture
def plants():
    """A job's config with its sample.csv, and a file for each of `SITES`. Each site lacks one species."""
    header, *rows = table_rows(420)
    Path("sample.csv").write_text(table_text([header, *rows[:60]]), "utf-8")
    for number, (site, absent) in enumerate(zip(SITES, ["fern", "moss", "oak"], strict=True)):
        own = [row for row in rows[60 + 60 * number * number :][: 60 + 30 * number] if row[-1] != absent]
        Path(f"{site}.csv").write_text(table_text([header, *own]), "utf-8")
    Path("plants.yaml").write_text(PLANTS)
    return Path("plants.yaml")


def site_link(hub, name):
    return invite_link(hub.url, hub.job, name=name)


def join(hub, name, data=None, trust_code=False, **conditions):
    return joined(site_link(hub, name), None, None, [], trust_code, data or f"{name}.csv", Conditions(**conditions))


def state_of(name):
    """The folder of a site's state."""
    return next(
        path.parent for path in Path("user-config").rglob("site.json") if f'"name": "{name}"' in path.read_text()
    )


def train_sites(hub, names=SITES, rounds=None, waits=True, **conditions):
    """Each in a thread, until the job ends or it has `rounds` receipts, as `trainkit volunteer` does. Returns them."""

    def train(site):
        list(itertools.islice(site.receipts(), rounds))
        if waits:
            site.finish_round()

    with ExitStack() as stack, ThreadPoolExecutor(len(names)) as pool:
        sites = [stack.enter_context(join(hub, name, **conditions))[0] for name in names]
        list(pool.map(train, sites))
    return sites
