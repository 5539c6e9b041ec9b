"""A coordinator's life: commands from outside, volunteers, restarts, kills and mirrors."""

import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest

from tests.federated.conftest import ask
from tests.federated.outsider import ADMIN_KEY, SECRET, Outsider
from tests.helpers import REPOSITORY, announced, newest_run, strict_json, wait_for
from trainkit.federated.client.join import joined
from trainkit.federated.protocol.tickets import invite
from trainkit.federated.rounds.history import RoundHistory
from trainkit.runs.rounds import RoundFolder


def test_turns_are_assigned_evenly_and_those_not_needed_wait(hub, outsider):
    shards = []
    for number in range(2):
        turns, weights = [ask(hub, name) for name in ("a", f"b{number}", "c")], outsider.weights()
        assert "has all the volunteers" in turns.pop()["wait"] and ask(hub, "a")["shard"] == turns[0]["shard"]
        outsider.submit(weights, number, turns[0])
        assert "Your update is in" in ask(hub, "a")["wait"]
        hub.http.delete(f"/jobs/j/turns/b{number}", headers={"x-invite": invite(SECRET)})
        given_back = ask(hub, "c")
        assert outsider.submit(weights, number, given_back).json()["receipt"]["new_round"] == number + 1
        shards += [turns[0]["shard"], given_back["shard"]]
    assert sorted(shards) == [0, 1, 2, 3]
    assert outsider.get("/metrics")["contributors"] == [["a", 2], ["c", 2]]


def test_a_request_that_a_volunteers_leaving_overtook_takes_no_turn(hub):
    (outsider := hub.start()).create(k=1)
    assert "ticket" in ask(hub, "leaver")
    hub.http.delete("/jobs/j/turns/leaver", headers={"x-invite": invite(SECRET)})
    assert "ticket" not in ask(hub, "leaver")
    assert outsider.get("/metrics")["present"] == 0
    assert "ticket" in ask(hub, "next")


def test_a_dead_volunteers_turn_goes_to_one_who_waits(hub):
    hub.start().create(k=1, deadline=0.3)
    start = time.time()
    assert "ticket" in ask(hub, "dead") and "ticket" in ask(hub, "next", patience=20)
    assert time.time() - start >= 0.3


def test_no_turn_is_assigned_between_the_last_rounds_closing_and_the_jobs_end(hub, monkeypatch):
    (outsider := hub.start()).create(k=1, target_rounds=1)
    answers = []
    monkeypatch.setattr(RoundHistory, "prune", lambda *_: answers.append(ask(hub, "late")))
    outsider.play(1, k=1)
    assert [answer["wait"] for answer in answers] == ["The last round has closed."]


def test_a_volunteer_takes_a_config_that_changed_before_its_first_turn(hub, job_config, cli):
    hub.start(job_config)
    with joined(hub.link, None, "early", [], False) as (volunteer_client, _):
        cli("resume", hub.job, "optim.lr=1e-30")
        next(volunteer_client.receipts())
    assert hub.coordinator.find(hub.job).job.state.accepted[0]["distance"] < 1e-20


def test_a_config_job_needs_an_invite_that_is_valid_for_it(hub, job_config):
    hub.start(job_config)
    routes = [f"/jobs/{hub.job}{rest}" for rest in ("", "/status", "/metrics", "/weights", "/shards/0", "/recipe")]
    for code in (
        "",
        invite("other secret"),
        invite(SECRET, "other job"),
        invite(SECRET, hub.job, int(time.time()) - 1),
    ):
        assert hub.http.get("/jobs", headers={"x-invite": code}).json() == []
        assert {hub.http.get(route, headers={"x-invite": code}).status_code for route in routes} == {401}
    replies = [hub.http.get(route, headers={"x-invite": invite(SECRET, hub.job)}) for route in routes]
    assert {reply.status_code for reply in replies} == {200} and str(Path.cwd()) not in replies[-1].text
    stored = b"".join(path.read_bytes() for path in newest_run().path.rglob("*") if path.is_file())
    assert not any(secret.encode() in stored for secret in (SECRET, ADMIN_KEY, invite(SECRET, hub.job)))


def test_commands_reach_a_job_that_a_coordinator_holds(hub, outsider, cli):
    other = Outsider(hub.http, "other")
    other.create()
    outsider.play(1)
    weights, out = outsider.weights(), ask(hub, "slow")
    outsider.submit(weights * 0.5, 1)
    report = cli("aggregate", "j_", "--round", 1, "--json").json
    assert (report["closed_now"], report["closed_by"], outsider.state) == (True, "command", (2, "running"))

    assert cli("pause", "j_", "--json").json["state"] == "paused"
    wait_for(lambda: outsider.state == (2, "paused"))
    assert other.state == (0, "running") and "coordinator holds" in cli("rm", "j_", "--yes", status=2).err
    assert "no checkpoint 9" in cli("rollback", "j_", "--to", 9, status=2).err
    cli("rollback", "j_", "--to", 1)
    assert np.array_equal(outsider.weights(), weights) and len(outsider.get("/metrics")["metrics"]) == 1
    cli("resume", "j_", "federated.rounds=2")
    assert outsider.state == (1, "running") and "void" in outsider.submit(weights, 1, out).json()["detail"]
    outsider.play(1)
    assert outsider.state == (2, "done") and "cannot be reproduced" in cli("reproduce", "j_", status=2).err
    cli("verify", "j_")


def test_job_commands_manage_a_coordinator(hub, job_config, cli, monkeypatch):
    hub.start()
    monkeypatch.setenv("TRAINKIT_COORDINATOR", hub.url)
    made = cli("job", "create", "char_lm", "job=mine", "hidden=8,4", "k=1", "lr=5e-2", "--json").json
    assert (made["layers"][1:3], made["lr"], made["link"]) == ([8, 4], 0.05, cli("job", "invite", "mi").out.strip())
    assert "k" in cli("job", "create", "char_lm", "k=0", status=2).err
    statuses = [cli("job", verb, "--json").json["status"] for verb in ("pause", "resume", "cancel")]
    assert statuses == ["paused", "running", "cancelled"]
    assert cli("volunteer", made["link"], "--json").json["status"] == "cancelled"
    from_config = cli("job", "create", job_config, "--json").json["id"]
    wait_for(lambda: from_config in hub.coordinator.jobs)
    assert cli("job", "delete", "mine", stdin="y\n").out == "deleted mine\n"
    assert [job["id"] for job in cli("job", "ls", "--json").json["jobs"]] == [from_config]
    hub.stop()
    assert "serve coordinator" in cli("job", "ls", status=1).err


def test_a_restart_keeps_each_job_as_it_was_and_makes_none_twice(hub, job_config, cli):
    outsider = hub.start(job_config)
    outsider.create()
    outsider.submit(outsider.weights(), 0)
    outsider.set_status("paused")
    hub.stop()
    cli("aggregate", "j_", "--round", 0)  # with no coordinator
    outsider = hub.start(job_config)
    assert outsider.state == (1, "paused") and len(hub.coordinator.jobs) == 2
    assert hub.coordinator.jobs[hub.job].info["status"] == "running"


@pytest.mark.parametrize("kind", ["decoder", "own task"])
def test_a_volunteer_over_http_makes_the_same_weights_as_a_local_one(hub, job_config, cli, kind):
    config = job_config if kind == "decoder" else REPOSITORY / "experiments/examples/my_task.yaml"
    alone = ["federated.volunteers=1", "federated.rounds=5", "federated.compress=int8"]
    local = cli("run", config, *alone, "--json").json
    hub.start(config, alone)
    if kind == "own task":
        assert "--trust-code" in cli("volunteer", hub.link, status=2).err
    report = cli("volunteer", hub.link, "--trust-code", "--json").json
    assert [signed["receipt"]["new_round"] for signed in report["receipts"]] == [1, 2, 3, 4, 5] and report[
        "status"
    ] == "done"
    assert newest_run().store.current().result()["weights_sha256"] == local["weights_sha256"]
    if kind == "decoder":  # one whole download and four differences, beside the shards
        size = 4 * newest_run().manifest["parameters"]
        assert report["bytes_sent"] < 5 * size / 3.5 and report["bytes_received"] < 2.2 * size + 13_000


def test_a_volunteer_continues_after_a_pause_and_a_restart(hub, spawn):
    outsider = hub.start()
    outsider.create(target_rounds=2, deadline=180)
    process = spawn("volunteer", hub.link, "--name", "Zoë", "--json")
    wait_for(lambda: outsider.get("/metrics")["open_updates"])
    outsider.set_status("paused")
    outsider = hub.start(port=hub.port)
    assert outsider.state == (0, "paused")
    outsider.set_status("running")
    outsider.play(1, k=1)
    outsider.play(1, k=1)
    out, err = process.communicate(timeout=60)
    assert [signed["receipt"]["round"] for signed in strict_json(out)["receipts"]] == [0, 1] and "receipt" in err


def test_a_mirror_keeps_every_fifth_round_and_restores_an_empty_disk(hub, cli):
    outsider = hub.start(mirror="copy")
    outsider.create(k=1, target_rounds=13)
    Outsider(hub.http, "doomed").create()
    wait_for(lambda: len(list(Path("copy").glob("*/checkpoints/CURRENT"))) == 2)
    hub.http.delete("/jobs/doomed", headers={"X-Admin-Key": ADMIN_KEY})
    outsider.play(12, k=1)
    weights = outsider.weights()
    hub.stop()
    steps = {int(path.name.partition("step")[2]) for path in Path("copy").glob("j_*/checkpoints/*-step*")}
    assert steps >= {0, 5, 10, 12} and not steps & {1, 2, 3, 4}
    shutil.rmtree("experiments")
    outsider = hub.start(mirror="copy")
    assert list(hub.coordinator.jobs) == ["j"] and outsider.state == (12, "running")
    assert np.array_equal(outsider.weights(), weights)
    outsider.play(1, k=1)
    cli("aggregate", "--round", 3)
    cli("verify")


def test_a_full_disk_signs_nothing_and_the_same_ticket_works_afterwards(outsider, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    weights, tasks = outsider.weights(), [outsider.task(), outsider.task()]
    for task, failing in zip(
        tasks, ("ledger.write_arrays", "validator.write_tensors"), strict=True
    ):  # the update, then the checkpoint
        with monkeypatch.context() as patch:
            patch.setattr(f"trainkit.federated.rounds.{failing}", full)
            assert outsider.submit(weights, 0, task).status_code == 503
        assert outsider.submit(weights, 0, task).status_code == 200
    assert outsider.get("/metrics")["metrics"][0]["updates"] == 2


@pytest.mark.lengthy
def test_a_coordinator_killed_at_random_moments_loses_no_receipted_update(spawn, cli):
    draws, receipts, unanswered = random.Random(0), {}, []

    def send(url, name, enough):
        with httpx.Client(base_url=url, timeout=60) as http:
            outsider = Outsider(http)
            for number in range(10**6):
                task = outsider.task(task_id=f"{name}-{number}")
                try:
                    at, weights = outsider.state[0], outsider.weights()
                    unanswered.append(attempt := (weights * 0.999, at, task))
                    reply = outsider.submit(*attempt)
                except httpx.TransportError:
                    return
                unanswered[:] = [other for other in unanswered if other is not attempt]
                assert reply.status_code in (200, 409), reply.text
                if reply.status_code == 200:
                    receipts[task["ticket"]["task_id"]] = (attempt, reply.json())
                    enough.release()

    for life in range(4):
        server = spawn(
            "serve", "coordinator", "--port", 0, "--no-browser", "--data", "char_lm=text.txt", "--public-data"
        )
        url = announced(server).partition("/?")[0]
        with httpx.Client(base_url=url, timeout=60) as http, ThreadPoolExecutor(3) as pool:
            outsider, enough = Outsider(http), threading.Semaphore(0)
            outsider.create(k=3, target_rounds=500)
            assert all(outsider.submit(*attempt).json() == receipt for attempt, receipt in receipts.values())
            assert {outsider.submit(*attempt).status_code for attempt in unanswered} <= {200, 409}
            senders = [pool.submit(send, url, f"{life}-{name}", enough) for name in "abc"]
            had_enough = all(enough.acquire(timeout=60) for _ in range(3))
            time.sleep(draws.uniform(0, 0.15))
            server.kill()
            server.wait()
            for sender in senders:
                sender.result()
            assert had_enough
    run = newest_run()
    run.store.recover()
    rounds = [RoundFolder.of(run.path, number) for number in range(run.store.current().step + 1)]
    counted = [entry["task_id"] for folder in rounds for entry in folder.entries() if "file" in entry]
    assert len(counted) == len(set(counted)) and set(counted) >= receipts.keys()
    for folder in rounds[:-2]:
        report = cli("aggregate", "--round", folder.number, "--json").json
        assert {update["task_id"] for update in report["updates"]} == {entry["task_id"] for entry in folder.entries()}
