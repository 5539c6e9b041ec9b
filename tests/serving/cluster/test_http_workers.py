"""The JSON routes that existing set-ups call."""

from pathlib import Path

import numpy as np
import pytest
import torch
from fastapi import FastAPI

from tests.helpers import REPOSITORY, wait_for
from tests.serving.conftest import TOKEN
from trainkit.serving.app import worker_app
from trainkit.serving.cluster import http_workers, testmodel
from trainkit.serving.cluster.worker import Worker


@pytest.fixture
def addressed(host):
    """A worker's JSON routes on a port. Returns its address."""

    def start(name=None):
        worker = Worker("http://127.0.0.1:9", TOKEN, name, 1, torch.device("cpu"), Path("disk"), None)
        return str(host(lambda address: worker_app(worker, address, TOKEN)).base_url)

    return start


def test_a_node_applies_its_layers_in_numeric_order(head):
    http = head(None).http
    for name, data in [("layer_10_weight", [[2.0], [1.0]]), ("layer_2_weight", [[1, -1]]), ("layer_2_bias", [0, 0.5])]:
        shard = {"name": name, "data": data, "shape": np.shape(data), "dtype": "torch.float32"}
        assert http.post("/api/store_shard", json=shard).json() == {"success": True, "shard": name}
    assert http.post("/api/forward", json={"data": [3, -1], "shape": [2, 1]}).json() == {
        "output": [[6], [1.5]],
        "shape": [2, 1],
    }
    status = {
        "node_id": "the head",
        "role": "head",
        "workers": 0,
        "shards": ["layer_10_weight", "layer_2_weight", "layer_2_bias"],
    }
    assert http.get("/api/status").json() == http.post("/api/status").json() == status
    for bad in [
        {"data": [[1, 2]]},
        {"data": [[1], [2, 3]]},
        {"data": "1"},
        {"data": [1], "shape": [2]},
        {"data": [[1e99]]},
    ]:
        assert http.post("/api/forward", json=bad).status_code == 400
    assert http.post("/api/status", headers={"authorization": ""}).status_code == 401


def test_workers_are_listed_until_they_fall_silent(head, join, monkeypatch):
    served = head(None)
    join(served, "connected")
    registration = {"worker_id": "old", "worker_url": "http://127.0.0.1:9", "info": {"ram": 2}}
    assert served.http.post("/api/register_worker", json=registration).json()["success"]
    assert served.http.post("/api/heartbeat", json={"worker_id": "old"}).json() == {"success": True}

    def listed():
        return {one["worker_id"]: one for one in served.http.post("/api/get_workers").json()["workers"]}

    wait_for(lambda: listed().keys() == {"old", "connected"})
    assert listed()["old"].keys() >= {"worker_id", "url", "info", "registered_at", "last_seen", "status"}
    monkeypatch.setattr(http_workers, "HEARTBEAT_TIMEOUT", 0)
    assert list(listed()) == ["connected"]
    assert served.http.post("/api/heartbeat", json={"worker_id": "old"}).json() == {"success": False}


@pytest.mark.lengthy
def test_the_test_model_gives_one_answer_on_any_workers_and_an_older_one_is_refused(head, host, addressed):
    older = FastAPI()
    older.post("/api/store_shard")(lambda: {"success": True})
    older.post("/api/forward")(lambda: {"output": [[0.5] * 32] * 2, "shape": [2, 32]})
    expected = np.array([[ord("h") / 128, ord("é") / 128] + [0] * 30])
    for number in range(11):
        weight, bias = testmodel.layer(number, 32).values()
        expected = np.maximum(expected @ weight + bias, 0)
    http = head(None).http
    for name, url, nodes in [
        ("none", None, [None]),
        ("a", addressed(), ["a"]),
        ("older", str(host(lambda _: older).base_url), ["a"]),
        ("b", addressed(), ["a", "b"]),
    ]:
        http.post("/api/register_worker", json={"worker_id": name, "worker_url": url})
        workers = http.post("/api/load_test_model", json={"layers": 11, "width": 32}).json()["workers"]
        answer = http.post("/api/run_test_model", json={"text": "hé"}).json()
        assert [stage["node"] for stage in answer["stages"]] == nodes
        assert np.allclose(answer["output"], expected, atol=1e-4)
    assert [one["worker_id"] for one in workers if one["status"] == "refused"] == ["older"]


@pytest.mark.parametrize("connects_first", [True, False])
@pytest.mark.parametrize(("hostname", "check"), [("127.0.0.1", False), ("127.0.0.1", True), ("localhost", True)])
def test_a_worker_that_connects_and_is_registered_is_listed_once(
    head, join, addressed, connects_first, hostname, check
):
    served, url = head(None), addressed("attic")
    registration = {"worker_id": "by address", "worker_url": url.replace("127.0.0.1", hostname), "check": check}

    def connect():
        join(served, "attic", url=url)
        wait_for(lambda: served.cluster()["workers"])

    def register():
        served.http.post("/api/register_worker", json=registration).raise_for_status()

    for step in (connect, register) if connects_first else (register, connect):
        step()
    served.http.post("/api/load_test_model", json={"width": 32})
    assert served.http.post("/api/run_test_model", json={"text": "a"}).json()["stages"][0]["span"] == [0, 4]
    assert [(one["worker_id"], one["status"]) for one in served.cluster()["roster"]] == [("attic", "online")]


def test_two_names_at_one_address_get_one_span_and_neither_is_refused(head, addressed):
    served, url = head(None), addressed()
    for name in ("before its restart", "after"):
        served.http.post("/api/register_worker", json={"worker_id": name, "worker_url": url})
    served.http.post("/api/load_test_model", json={"width": 32})
    [stage] = served.http.post("/api/run_test_model", json={"text": "a"}).json()["stages"]
    assert (stage["node"], stage["span"]) == ("after", [0, 4])
    assert [one["status"] for one in served.cluster()["roster"]] == ["online", "online"]


def test_a_head_that_serves_a_table_lists_its_workers_and_gives_them_no_layers(head, join):
    served = head(next((REPOSITORY / "tests/stored/1").glob("table_*")))
    worker = join(served, "attic")
    wait_for(lambda: served.http.get("/api/status").json()["workers"] == 1)
    cluster = served.cluster()
    assert (cluster["state"], cluster["workers"][0]["span"], worker.stage) == ("ready", None, None)
