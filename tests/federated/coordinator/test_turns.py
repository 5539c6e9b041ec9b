"""When a round with fewer than k updates closes, and when a volunteer loses its turn."""

import math
import time

import pytest

from tests.federated.conftest import ask
from tests.federated.outsider import SECRET
from tests.helpers import newest_run, wait_for
from trainkit.federated.coordinator.turn_scheduler import Turn
from trainkit.federated.protocol.tickets import invite


class Round:
    """The open round of job `j`. Its scheduler is asked about later times, so no test waits for them."""

    def __init__(self, hub, **changes):
        self.hub, self.outsider = hub, hub.start()
        self.outsider.create(**changes)

    @property
    def hosted(self):
        return self.hub.coordinator.find("j")

    def deliver(self, volunteer):
        """Returns the time of the update."""
        turn = ask(self.hub, volunteer)
        return self.outsider.submit(self.outsider.weights(), turn["round"], turn).json()["receipt"]["ts"]

    def ask_at(self, now, volunteer, heartbeats=True):
        return self.hosted.scheduler.assign(self.hosted.job, self.hosted.job.state, volunteer, None, now, heartbeats)

    def beat_at(self, now, volunteer, turn):
        self.hosted.scheduler.heartbeat(self.hosted.job.state, volunteer, turn.task_id, turn.shard, now)

    @property
    def idle_at(self):
        return self.hosted.scheduler.idle_at(self.hosted.job, time.time())


def test_a_lone_volunteer_finishes_a_job_for_three_and_the_records_say_why(hub, cli, monkeypatch):
    monkeypatch.setattr("trainkit.federated.coordinator.turn_scheduler.IDLE_WAIT", 0.2)
    outsider = hub.start()
    outsider.create(k=3, target_rounds=2)
    assert cli("volunteer", hub.link, "--json").json["status"] == "done"
    assert [(row["updates"], row["closed_by"]) for row in outsider.get("/metrics")["metrics"]] == [(1, "idle")] * 2
    assert cli("aggregate", "--round", 0, "--json").json["closed_by"] == "idle"
    assert "deadline" not in newest_run().config["federated"]


def test_a_round_waits_for_those_who_train_and_five_seconds_more_and_says_so(hub):
    opened = Round(hub, k=4)
    turn = opened.ask_at(start := time.time(), "slow")
    assert opened.idle_at == math.inf  # it has no update
    delivered = opened.deliver("quick")
    opened.beat_at(start + 100, "slow", turn)
    assert opened.idle_at == pytest.approx(start + 120, abs=0.01)
    assert opened.ask_at(delivered + 30, "quick").endswith("waits for 1 other volunteer, for 150 s at most.")
    opened.hosted.scheduler.leave("slow", start + 101)
    assert opened.ask_at(start + 103, "quick").endswith("has 1 of 4, and closes in 3 s unless others join.")


def test_a_named_deadline_is_kept_even_if_it_is_the_default(hub):
    opened = Round(hub, k=3, deadline=180)
    delivered = opened.deliver("alone")
    assert opened.idle_at == math.inf
    assert "closes in 170 s" in opened.ask_at(delivered + 10, "alone")


def test_a_job_that_outside_tickets_feed_waits_for_its_deadline(hub):
    opened = Round(hub)
    opened.outsider.submit(opened.outsider.weights(), 0)
    assert opened.idle_at == math.inf
    opened.deliver("invited")
    delivered = opened.deliver("invited")  # in the next round, to which no outsider has come yet
    assert (opened.idle_at, opened.hosted.job.closes_at) == (math.inf, delivered + 180)


def test_a_turn_is_kept_while_heartbeats_come_and_freed_when_they_stop(hub):
    opened = Round(hub, k=1)
    opened.deliver("quick")  # so that turns are known to be short
    turn = opened.ask_at(start := time.time(), "slow")
    opened.beat_at(start + 100, "slow", turn)
    assert "has all the volunteers" in opened.ask_at(start + 114, "next")
    assert isinstance(opened.ask_at(start + 116, "next"), Turn)


def test_a_volunteer_that_sends_no_heartbeats_is_waited_for_until_the_deadline(hub):
    opened = Round(hub, k=3)
    opened.ask_at(time.time(), "silent", heartbeats=False)
    opened.deliver("quick")
    assert opened.idle_at == math.inf


def test_after_a_restart_a_round_waits_for_the_turns_from_before(hub):
    opened = Round(hub, k=3)
    turn = ask(hub, "slow")
    opened.deliver("quick")
    restarted = time.time()
    hub.start()
    assert opened.idle_at >= restarted + 20
    beat = {"round": 0, "task_id": turn["ticket"]["task_id"], "shard": turn["shard"]}
    assert hub.http.post("/jobs/j/turns/slow/heartbeat", json=beat).status_code == 401
    hub.http.post("/jobs/j/turns/slow/heartbeat", json=beat, headers={"x-invite": invite(SECRET)})
    assert "waits for 1 other volunteer" in ask(hub, "quick")["wait"]


def test_a_volunteer_holds_its_turn_through_training_and_loses_it_when_killed(hub, job_config, spawn, monkeypatch):
    monkeypatch.setattr("trainkit.federated.coordinator.turn_scheduler.HEARTBEAT_EVERY", 0.1)
    hub.start(job_config, ["federated.k=1", "federated.local_steps=1000000"])
    process, scheduler = spawn("volunteer", hub.link), hub.coordinator.find(hub.job).scheduler
    wait_for(lambda: any(turn.heard_at > turn.since + 1 for turn in scheduler._turns.values()))
    assert "has all the volunteers" in ask(hub, "next", hub.job)["wait"]
    process.kill()
    monkeypatch.setattr("trainkit.federated.coordinator.turn_scheduler.HEARTBEAT_TIMEOUT", 0.3)
    assert "ticket" in ask(hub, "next", hub.job, patience=10)
