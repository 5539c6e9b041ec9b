"""`make test-gpu`: each task is trained, killed, resumed and served on TRAINKIT_TEST_DEVICE. Default: the CPU."""

import os

import pytest

import trainkit
from tests.every_task import TASKS, case
from tests.helpers import losses, newest_run, wait_for_checkpoint
from trainkit.serving.app import head_app
from trainkit.serving.loading import Options, opened

DEVICE = os.environ.get("TRAINKIT_TEST_DEVICE", "cpu")
ENDLESS = {"train.steps": 100_000, "train.save_every": 2, "train.eval_every": 4, "train.sample_tokens": 0}


def answer(host, run_dir, device, route, body):
    options = Options(10**9, "current", device)
    with opened([str(run_dir)], options) as served:
        client = host(lambda address: head_app(served, options, address, "token", "head"))
        response = client.post(route, json=body | {"model": run_dir.name})
    assert response.status_code == 200, response.text
    reply = response.json()
    return reply.get("predictions") or reply.get("data") or reply["choices"]


@pytest.mark.parametrize("name", TASKS)
def test_it_trains_survives_a_kill_and_is_served(name, pretrained, tiny_model, spawn, host, cli, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    own = case(name, pretrained, tiny_model)
    keys = own.keys | ENDLESS | {"device": DEVICE, "train.stop_past_best": False}
    process = spawn("run", own.file, *(f"{key}={value}" for key, value in keys.items()))
    wait_for_checkpoint(process, after_step=4)
    process.kill()
    process.wait()
    end = newest_run().store.current().step + 3
    resumed = trainkit.resume(stop_at=end)
    assert {attempt["device"] for attempt in newest_run().manifest["attempts"]} == {DEVICE.partition(":")[0]}
    cli("verify")

    unbroken = trainkit.train(own.file, keys, stop_at=end, runs="unbroken")
    if DEVICE == "mps":  # it adds in a varying order
        assert losses(resumed.run_dir) == pytest.approx(losses(unbroken.run_dir), rel=0.02, abs=0.02)
    else:
        assert resumed.weights_sha256 == unbroken.weights_sha256

    # Dropout and sampling draw other numbers on each device, so the devices are compared on one checkpoint.
    scores = [cli("eval", resumed.run_dir, f"device={device}", "--json").json["val_loss"] for device in (DEVICE, "cpu")]
    assert scores[0] == pytest.approx(scores[1], rel=0.05, abs=0.02)
    if own.request:
        assert len(answer(host, resumed.run_dir, DEVICE, *own.request)) == 1
