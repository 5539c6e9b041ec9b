"""What a coordinator shows to whom."""

from pathlib import Path

import pytest

from tests.federated.outsider import ADMIN_KEY, SECRET
from trainkit.base.hashing import sha256_file
from trainkit.federated.client.connection import Client
from trainkit.federated.coordinator import templates
from trainkit.federated.protocol.tickets import invite

FOREIGN = {"origin": "https://elsewhere.example"}
ROUTES = ["", "/status", "/metrics", "/weights", "/shards/0", "/recipe", "/frozen"]


def statuses(hub, job="j", code=None):
    headers = {"x-invite": code} if code else {}
    return {hub.http.get(f"/jobs/{job}{route}", headers=headers).status_code for route in ROUTES}


def test_a_job_on_the_owners_data_needs_an_invite_until_the_owner_makes_it_public(hub):
    hub.start(public=False).create()
    assert statuses(hub) == {401} and hub.http.get("/jobs").json() == []
    assert statuses(hub, code=invite(SECRET)) == statuses(hub, code=invite(SECRET, "j")) == {200}
    hub.start(public=True)
    assert statuses(hub) == {200}
    Path("other.txt").write_text("other text")
    hub.start(data=["char_lm=other.txt"], public=True)
    assert statuses(hub) == {401}


def test_a_job_on_a_templates_own_data_needs_none(hub, monkeypatch):
    monkeypatch.setattr(templates, "PUBLISHED", {sha256_file("text.txt")})
    hub.start(public=False).create()
    assert statuses(hub) == {200}


def test_the_published_files_are_recognised(shared_data):
    names = ["tinyshakespeare.txt", "t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"]
    assert {sha256_file(shared_data / name) for name in names} <= templates.PUBLISHED


def test_a_link_for_the_templates_does_not_open_a_later_job_from_a_config(hub, job_config, cli):
    hub.start().create()
    crowd = Client(cli("job", "invite", "--url", hub.url).out.strip())
    hub.start(job_config)
    assert crowd.job is None and statuses(hub, hub.job, crowd.invite) == {401}
    own = Client(cli("job", "invite", "--url", hub.url).out.strip())
    assert own.job == hub.job and statuses(hub, hub.job, own.invite) == {200}
    assert len(cli("job", "ls", "--url", hub.url, "--json").json["jobs"]) == 2


@pytest.mark.parametrize(
    ("allowed", "answer"),
    [(None, None), ("https://a.example", None), ("https://a.example, https://elsewhere.example/", FOREIGN["origin"])],
)
def test_a_page_of_another_origin_reads_nothing_unless_it_is_named(hub, monkeypatch, allowed, answer):
    monkeypatch.setenv("ALLOWED_ORIGINS", allowed) if allowed else monkeypatch.delenv("ALLOWED_ORIGINS", raising=False)
    hub.start().create()
    for route in ("/", "/jobs/j/shards/0"):
        assert hub.http.get(route, headers=FOREIGN).headers.get("access-control-allow-origin") == answer


def test_only_the_owner_learns_the_folders_path(hub):
    hub.start()
    assert hub.http.get("/", headers=FOREIGN).json()["data_dir"] == "runs"
    for headers in ({}, FOREIGN | {"x-admin-key": ADMIN_KEY}):
        assert hub.http.get("/", headers=headers).json()["data_dir"] == str(Path("experiments/runs").absolute())
