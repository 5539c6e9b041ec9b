"""The wire protocol, as a client that knows nothing of trainkit speaks it."""

import json
import time
from pathlib import Path

import numpy as np
import pytest

from tests.federated.outsider import ADMIN_KEY, CREATE, Outsider, logits, packed, sign, ticket, unpacked
from tests.helpers import newest_run, wait_for

JOB_KEYS = "id name owner template encoding ctx vocab layers round status target_rounds local_steps batch lr shards k"


def test_a_character_job_is_laid_out_as_the_protocol_says(hub, cli):
    outsider, text = hub.start(), Path("text.txt").read_text("utf-8")
    created = outsider.create(hidden=[64, 16, 8, "ignored"], name="n" * 99).json()
    assert created["sig"] == sign(created["state"]) and set(created["state"]) == {
        "kind",
        "job",
        "round",
        "status",
        "ts",
    }
    assert outsider.create(hidden=[4]).json()["state"]["round"] == 0  # the same again
    assert [hub.http.get("/").json()[key] for key in ("ok", "jobs", "persistent")] == [True, 1, True]
    [job], chars = hub.http.get("/jobs").json(), "".join(sorted(set(text)))
    vocab = len(chars)
    assert set(job) >= {*JOB_KEYS.split(), "val_loss", "created"} and outsider.get() == job
    assert (job["name"], job["encoding"], job["ctx"], job["vocab"]) == ("n" * 60, "onehot", 8, vocab)
    assert job["layers"] == [8 * vocab, 64, 16, 8, vocab] and outsider.get("/metrics")["chars"] == chars

    header, weights = unpacked(hub.http.get("/jobs/j/weights"))[0], outsider.weights()
    assert header["shapes"][:2] == [[8 * vocab, 64], [64]]
    first, bias = np.split(weights[: (8 * vocab + 1) * 64], [8 * vocab * 64])
    assert first.std() == pytest.approx((2 / (8 * vocab)) ** 0.5, rel=0.05) and not bias.any()
    tail = np.array([chars.index(character) for character in text[-2008:]])
    scores = logits(
        weights, job["layers"], np.eye(vocab)[np.lib.stride_tricks.sliding_window_view(tail[:-1], 8)].reshape(2000, -1)
    )
    losses = np.log(np.exp(scores).sum(1)) - scores[np.arange(2000), tail[8:]]
    assert job["val_loss"] == pytest.approx(losses.mean(), abs=1e-5)

    served = ""
    for number in range(4):
        header, payload = unpacked(hub.http.get(f"/jobs/j/shards/{number}"))
        inputs, targets = np.split(np.frombuffer(payload, np.uint8), [8 * header["n"]])
        assert (header["x_shape"], header["encoding"], header["vocab"]) == ([len(targets), 8], "onehot", vocab)
        assert np.array_equal(inputs.reshape(-1, 8)[1:, -1], targets[:-1])
        served += "".join(chars[token] for token in targets)
    assert served == text[8:-2008]  # all of the training text, and none of the validation text
    assert [hub.http.get(f"/jobs/{rest}").status_code for rest in ("j/shards/4", "j/shards/-1", "no")] == [404] * 3
    assert len(cli("sample", "j_", "--tokens", 30, "--json").json["text"]) == 30
    assert cli("eval", "--json").json["val_loss"] == pytest.approx(job["val_loss"])


def test_a_digits_job_serves_the_bytes_themselves_and_holds_out_2000(hub, digits):
    from trainkit.data.image.arrays import read_arrays

    outsider = hub.start(data=[f"mnist_mlp={digits}"])
    assert outsider.create(template="mnist_mlp", shards=2).status_code == 200
    assert [outsider.get()[key] for key in ("encoding", "ctx", "vocab", "layers")] == ["pixels", 1, 0, [784, 8, 10]]
    pixels, labels = read_arrays(next(digits.glob("*images*")), next(digits.glob("*labels*")), "train")
    known, count = {(image.tobytes(), int(label)) for image, label in zip(pixels, labels, strict=True)}, 0
    for number in range(2):
        header, payload = unpacked(hub.http.get(f"/jobs/j/shards/{number}"))
        n = header["n"]
        assert {(payload[784 * row : 784 * (row + 1)], payload[784 * n + row]) for row in range(n)} <= known
        count += n
    assert count == len(pixels) - 2000


def test_the_kth_update_closes_the_round_with_the_plain_mean_and_a_ticket_counts_once(outsider):
    weights, task = outsider.weights(), outsider.task(task_id=7, user="Zoë")
    first = outsider.submit(weights * 0.5, 0, task).json()
    assert first["sig"] == sign(first["receipt"]) and first == outsider.submit(weights, 0, task).json()
    keys = ("kind", "task_id", "user", "job", "round", "new_round", "status")
    assert [first["receipt"][key] for key in keys] == ["task", 7, "Zoë", "j", 0, 0, "running"]
    assert outsider.state == (0, "running")
    second = outsider.submit(weights * 0.7, 0).json()["receipt"]
    assert second["new_round"] == 1 and second["val_loss"] != first["receipt"]["val_loss"]
    np.testing.assert_allclose(outsider.weights(), weights * 0.6, rtol=1e-6)
    assert outsider.submit(weights, 0, task).json() == first  # also after its round
    outsider.play(2)
    assert outsider.set_status("running").json()["state"]["status"] == "done"
    rows = outsider.get("/metrics")["metrics"]
    assert [(row["round"], row["updates"], 0 <= row["val_acc"] <= 1) for row in rows] == [
        (n, 2, True) for n in (1, 2, 3)
    ]
    assert outsider.submit(weights, 3).status_code == 409 and newest_run().state == "completed"


def test_a_409_keeps_the_ticket_and_a_failed_check_spends_it(outsider):
    weights, task = outsider.weights(), outsider.task()
    assert outsider.submit(weights, 1, task).status_code == 409
    outsider.set_status("paused")
    assert outsider.submit(weights, 0, task).status_code == 409
    outsider.set_status("running")
    assert outsider.submit(weights, 0, task).status_code == 200
    worse = np.concatenate([weights[:-1], [9]])
    bad = {"size": weights[1:], "finite": weights * np.nan, "lies": weights + 1e30, "validation loss": worse}
    for word, update in bad.items():
        task = outsider.task()
        for refusal in (outsider.submit(update, 0, task), outsider.submit(weights, 0, task)):
            assert (refusal.status_code, word in refusal.json()["detail"]) == (400, True)
    assert outsider.state == (0, "running")


def test_a_ticket_that_is_not_valid_gets_401(outsider):
    fields, weights = {"task_id": "t", "user": "bo"}, outsider.weights()
    wrong = [
        *(ticket("task", **fields | {"exp": expiry}) for expiry in (time.time() - 1, float("nan"), "never", None)),
        ticket("set_status", **fields),
        ticket("task", "other", **fields),
        ticket("task", **fields) | {"sig": "0" * 64},
        {"ticket": [], "sig": sign([])},
    ]
    assert [outsider.submit(weights, 0, task).status_code for task in wrong] == [401] * len(wrong)
    routes = ("/jobs", "/jobs/j/submit", "/jobs/j/set_status")
    assert [outsider.http.post(route).status_code for route in routes] == [401] * 3


def test_bad_values_and_garbled_bodies_get_a_4xx_with_a_cause_and_make_nothing(outsider):
    changes = [{"job": job} for job in ("..", "a/b", "", 7, "x" * 300, "a\n", ".hidden")]
    changes += [{"lr": lr} for lr in (float("nan"), 0, "0.1", 10**400)] + [{"hidden": h} for h in ([3], [1025], [], 8)]
    changes += [{"shards": 1}, {"k": 21}, {"k": True}, {"target_rounds": 501}, {"local_steps": 4}, {"batch": 129}]
    changes += [
        {"template": "other"},
        {"seed": -1},
        {"aggregator": "mode"},
        {"owner": None},
        {"name": "\ud800" * 2, "k": 0},
    ]
    for change in changes:
        body = json.dumps(ticket("create_job", **{"job": "new"} | CREATE | change))
        refusal = outsider.http.post("/jobs", content=body)
        assert (refusal.status_code, next(iter(change)) in refusal.json()["detail"] or "k" in change) == (400, True), (
            change
        )
    assert outsider.set_status("done").status_code == 400
    assert outsider.http.post("/jobs", content=b"\xff{").status_code == 400
    for body in (b"", b"\xff" * 99, packed([]), packed({"round": "0"}), packed({"round": 0, "form": []})):
        assert outsider.send(body).status_code == 400
    assert outsider.send(bytes(1 << 20) for _ in range(70)).status_code == 413
    assert len(list(Path("experiments/runs").iterdir())) == 1 and outsider.state == (0, "running")


def test_the_deadline_closes_a_round_with_no_further_request_and_the_late_one_is_told(hub):
    outsider = hub.start()
    outsider.create(k=3, deadline=0.3)
    weights, late = outsider.weights(), outsider.task()
    outsider.submit(weights * 0.5, 0)
    wait_for(lambda: newest_run().store.current().step == 1)
    assert "stale" in outsider.submit(weights, 0, late).json()["detail"]
    assert outsider.submit(outsider.weights(), 1, late).status_code == 200


def test_deleting_needs_the_admin_key_and_other_sites_may_call(hub, monkeypatch):
    monkeypatch.setenv("ALLOWED_ORIGINS", "*")
    (outsider := hub.start()).create()
    http = outsider.http
    assert [http.delete("/jobs/j", headers=headers).status_code for headers in ({}, {"X-Admin-Key": "x"})] == [401, 401]
    preflight = {"origin": "https://issuer.example", "access-control-request-method": "POST"}
    allowed = http.options("/jobs/j/submit", headers=preflight | {"access-control-request-headers": "x-ticket"})
    assert allowed.headers["access-control-allow-origin"] == "*"
    assert http.delete("/jobs/j", headers={"X-Admin-Key": ADMIN_KEY, "origin": "https://issuer.example"}).json() == {
        "ok": True
    }
    assert http.get("/jobs/j").status_code == 404 and newest_run() is None
    assert Outsider(http).create().status_code == 200
