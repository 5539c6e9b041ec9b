import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
import openai
import pytest
import torch
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import trainkit
from tests.helpers import COMMAND, announced, flip_byte, wait_for
from tests.pretrained import greedy, oracle
from tests.serving.conftest import TOKEN, Head
from trainkit import InputError, TrainkitError
from trainkit.serving.cluster import connection
from trainkit.serving.cluster.worker import Worker

LONG = {"max_tokens": 30, "logit_bias": {"1": -100}}


def streamed(served, **options):
    return "".join(chunk.choices[0].text for chunk in served.complete(stream=True, **LONG, **options))


@pytest.mark.parametrize(("variant", "dtype"), [("gpt2", torch.float32), ("llama3", torch.bfloat16)])
def test_any_number_of_workers_generates_what_transformers_does(pretrained, head, join, variant, dtype):
    served, expected = head(folder := pretrained(variant, dtype)), greedy(*oracle(folder), "the cat", 30)
    assert (served.text(), served.spans()) == (expected, {"head": [0, 4]})
    workers = []
    for names in ("a", "ab", "abc"):
        workers.append(join(served, names[-1]))
        served.wait_for(*names)
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(served.text, ["the cat"] * 3)) == [expected] * 3
    for worker in workers:
        assert sorted(worker.stage.backend._layers) == list(range(*served.spans()[worker.name]))
        assert not hasattr(worker.stage.backend, "_embedding")
        wait_for(lambda worker=worker: worker.stage.cached_tokens == 0)


@pytest.mark.lengthy
def test_the_stream_continues_when_a_worker_is_killed_and_when_one_is_frozen(pretrained, head, spawn, midway):
    served = head(pretrained("qwen3"), timeout=3)
    expected = served.text(temperature=1, seed=5, **LONG)
    address = f"{served.url}/?token={TOKEN}"
    workers = {name: spawn("serve", "worker", "--head", address, "--name", name, "--memory", "1GB") for name in "ab"}
    served.wait_for("a", "b")
    for name, how, left in [("a", signal.SIGKILL, "b"), ("b", signal.SIGSTOP, "head")]:
        midway(partial(workers[name].send_signal, how))
        assert streamed(served, temperature=1, seed=5) == expected
        assert served.spans() == {left: [0, 4]}
    workers["b"].send_signal(signal.SIGCONT)
    served.wait_for("b")
    assert served.text(temperature=1, seed=5, **LONG) == expected


def test_a_span_that_fits_nowhere_is_named_until_a_worker_comes(pretrained, head, join, midway):
    sizes = head(folder := pretrained("llama"), cache_tokens=128).cluster()["head"]["needs"]
    served = head(folder, cache_tokens=128, memory=sizes - 60_000)
    with pytest.raises(openai.InternalServerError, match="No node has room for layers 2 to 3"):
        served.text()
    worker = join(served, "small", memory=100_000)
    served.wait_for("small", "head")
    midway(worker.stop)
    with pytest.raises(openai.APIError, match="No node has room for layers 2 to 3"):
        streamed(served)


def test_a_cache_that_is_lost_is_replayed(pretrained, head, join, midway):
    served = head(pretrained("llama"))
    expected, worker = served.text(**LONG), join(served, "a")
    served.wait_for("a")
    midway(lambda: worker._compute.submit(worker.stage._caches.clear).result())
    assert streamed(served) == expected


@pytest.mark.lengthy
def test_workers_rejoin_a_restarted_head_and_fetch_only_what_their_disk_lacks(pretrained, spawn, join, monkeypatch):
    monkeypatch.setenv("SECRET_TOKEN", TOKEN)

    def start(port):
        process = spawn("serve", "model", "tiny-llama", "--port", port, "--workers", 1, "--no-browser")
        return process, Head(httpx.Client(base_url=announced(process).partition("/?")[0], timeout=60))

    pretrained("llama")
    process, served = start(0)
    assert "waiting for workers" in served.cluster()["problem"]
    join(served, "a")
    served.wait_for("a")
    expected, files = served.text(), {path: path.stat().st_ino for path in sorted(Path("disk-a").iterdir())}
    process.kill()
    process.wait()
    flip_byte(damaged := next(iter(files)))
    _, served = start(served.url.rpartition(":")[2])
    served.wait_for("a")
    assert served.text() == expected
    assert [path for path in files if path.stat().st_ino != files[path]] == [damaged]


def test_a_wrong_token_a_duplicate_name_and_another_version_are_refused(pretrained, head, join):
    served = head(pretrained("llama"))
    join(served, "a")
    served.wait_for("a")
    for token, error, said in [("wrong", InputError, "refuses this token"), (TOKEN, TrainkitError, "has this name")]:
        with pytest.raises(error, match=said):
            Worker(served.url, token, "a", 10**8, torch.device("cpu"), Path("other"), None).run()
    with connect(f"ws{served.url[4:]}/api/join", additional_headers={"authorization": f"Bearer {TOKEN}"}) as socket:
        socket.send(b'\x0d\0\0\0{"version":9}')
        with pytest.raises(ConnectionClosed, match="different versions"):
            socket.recv()


def test_a_worker_whose_disk_fails_is_left_out(pretrained, head, join):
    served = head(pretrained("llama"))
    expected = served.text()
    join(served, "good")
    served.wait_for("good")
    Path("disk-bad").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "trainkit.serving.cluster.weight_transfer.WeightCache.add", lambda *_: Path("/dev/full").write_bytes(b"x")
        )
        bad = join(served, "bad")
        wait_for(lambda: bad.stage)
        assert served.text() == expected
        assert served.spans() == {"good": [0, 4]}


CLIENT = """
import httpx, sys, time
http = httpx.Client(base_url="http://10.77.0.1:7860", trust_env=False, timeout=60)
assert http.get("/healthz").is_success and http.get("/v1/models").status_code == 401
http.headers["authorization"] = "Bearer " + sys.argv[1]
while http.get("/api/cluster").json()["state"] != "ready":
    time.sleep(0.1)
print(http.post("/v1/completions", json={"prompt": "the cat", "max_tokens": 30, "temperature": 0}).text)
"""


@pytest.mark.lengthy
def test_a_worker_in_another_network_namespace_needs_no_open_port(pretrained, two_hosts, spawn):
    folder, environment = pretrained("llama"), os.environ | {"SECRET_TOKEN": TOKEN, "NO_PROXY": "*"}
    near, far = (["ip", "netns", "exec", name] for name in two_hosts)
    as_a_space = environment | {"NODE_ROLE": "head", "TRAINKIT_MODEL": str(folder)}
    announced(spawn("serve", command=[*near, *COMMAND], env=as_a_space))
    worker = spawn("serve", "worker", "--head", "http://10.77.0.1:7860", command=[*far, *COMMAND], env=environment)
    while "Taking layers 0 to 3" not in (line := worker.stderr.readline()):
        assert line
    answer = subprocess.check_output([*far, sys.executable, "-c", CLIENT, TOKEN], timeout=120)
    assert json.loads(answer)["choices"][0]["text"] == greedy(*oracle(folder), "the cat", 30)
    assert subprocess.check_output([*far, shutil.which("ss"), "--listening", "--tcp", "--udp", "--no-header"]) == b""


def test_spans_do_not_depend_on_who_connected_first_and_a_stuck_worker_is_left_out(pretrained, head, join, monkeypatch):
    served = head(pretrained("llama"))
    expected, stuck, released = served.text(), join(served, "b"), threading.Event()
    served.wait_for("b")
    join(served, "a")
    served.wait_for("a", "b")
    assert served.spans() == {"a": [0, 2], "b": [2, 4]}
    monkeypatch.setattr(connection, "STUCK_TIMEOUT", 2.0)
    monkeypatch.setattr(stuck.stage, "forward", lambda x, _: (released.wait(60), x)[1])
    assert (served.text(), served.spans()) == (expected, {"a": [0, 4]})
    released.set()


def test_a_run_that_is_still_training_is_served_from_the_same_checkpoint(tiny, head, join):
    run = trainkit.train(tiny, ["train.keep=1"], stop_at=5)
    served = head(run.run_dir)
    expected = served.text()
    trainkit.resume(run)
    assert not list(run.run_dir.glob("checkpoints/*-step5"))
    join(served, "a")
    served.wait_for("a")
    assert served.text() == expected


def test_a_head_clears_what_a_killed_head_pinned_and_keeps_what_a_live_one_pinned(tiny, head, spawn, join):
    run = trainkit.train(tiny, stop_at=5).run_dir
    announced(killed := spawn("serve", "model", run, "--port", 0, "--no-browser"))
    [left] = set(run.parent.iterdir()) - {run}
    first = head(run)
    assert left.exists()
    killed.kill()
    killed.wait()
    second = head(run)
    assert not left.exists()
    join(first, "a")
    first.wait_for("a")
    assert first.text() == second.text()


@pytest.mark.parametrize(("variant", "dtype"), [("qwen3", "bfloat16"), ("gpt2", "float16")])
def test_in_half_precision_workers_generate_what_the_head_does(pretrained, head, join, variant, dtype):
    served = head(folder := pretrained(variant), dtype=dtype)
    alone = served.text()
    assert served.text(max_tokens=1) == greedy(*oracle(folder), "the cat", 1)
    join(served, "a")
    served.wait_for("a")
    assert served.text() == alone


@pytest.mark.lengthy
def test_a_head_stops_while_a_reply_waits_for_a_worker(pretrained, spawn, join, monkeypatch):
    monkeypatch.setenv("SECRET_TOKEN", TOKEN)
    process = spawn("serve", "model", pretrained("llama"), "--port", 0, "--no-browser")
    served = Head(httpx.Client(base_url=announced(process).partition("/?")[0], timeout=60))
    worker = join(served, "a")
    served.wait_for("a")
    released = threading.Event()
    monkeypatch.setattr(worker.stage, "forward", lambda x, _: (released.wait(60), x)[1])
    with served.complete(stream=True):
        wait_for(lambda: worker._busy_since)
        process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM
    released.set()
    assert "Traceback" not in process.stderr.read()
