"""A reply's bits depend neither on the load, nor on the prefix cache, nor on a worker's death."""

import random
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import openai
import pytest
import torch

from tests.helpers import wait_for
from tests.serving.conftest import KEYS, TOKEN
from trainkit.inference.pipeline_runner import PipelineRunner
from trainkit.inference.stage import Stage

_draws = random.Random(0)
SHARED = [_draws.randrange(3, 300) for _ in range(70)]
PROMPTS = [SHARED[: 70 * (n % 2)] + [_draws.randrange(3, 300) for _ in range(1 + 2 * n)] for n in range(16)]


def scored(served, prompt, **options):
    """Log-probabilities show a difference in the last bit, which the text seldom would."""
    choice = served.complete(prompt, max_tokens=20, logprobs=1, extra_body={"ignore_eos": True}, **options).choices[0]
    return choice.text, choice.logprobs.token_logprobs


def together(served):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        return list(pool.map(partial(scored, served), PROMPTS))


@pytest.fixture
def widest(monkeypatch):
    """The most sequences that one pass through the layers has held."""
    forward, counts = Stage.forward, [0]

    def counted(stage, x, chunks):
        counts.append(len({chunk.sequence for chunk in chunks}))
        return forward(stage, x, chunks)

    monkeypatch.setattr(Stage, "forward", counted)
    return lambda: max(counts)


@pytest.mark.parametrize(
    ("variant", "dtype", "quantize"),
    [
        ("qwen3", torch.bfloat16, None),
        ("llama-biases", torch.bfloat16, "int8"),
        ("llama3", torch.bfloat16, "int4"),
        ("qwen2", torch.float32, None),
        ("gpt2", torch.float32, "int4"),
    ],
)
def test_sixteen_replies_at_once_equal_those_sent_alone(pretrained, head, widest, variant, dtype, quantize):
    folder = pretrained(variant, dtype)
    served, cold = head(folder, quantize=quantize), head(folder, quantize=quantize, cache_tokens=128)
    alone = [scored(served, prompt) for prompt in PROMPTS]
    assert served.metrics()["trainkit_cached_prompt_tokens_total",] == 7 * 64
    assert scored(cold, PROMPTS[-1]) == alone[-1]
    assert together(served) == alone
    assert widest() > 1


@pytest.mark.parametrize(
    "quantize", ["int8", *(pytest.param(kind, marks=pytest.mark.lengthy) for kind in (None, "int4"))]
)
def test_batched_replies_equal_lone_ones_over_two_workers_of_which_one_is_killed(
    pretrained, head, spawn, join, midway, quantize
):
    served = head(pretrained("qwen3", torch.bfloat16), quantize=quantize)
    alone = [scored(served, prompt) for prompt in PROMPTS]
    victim = spawn("serve", "worker", "--head", f"{served.url}/?token={TOKEN}", "--name", "a", "--memory", "100MB")
    join(served, "b")
    served.wait_for("a", "b")
    midway(partial(victim.send_signal, signal.SIGKILL))
    assert together(served) == alone
    assert served.spans() == {"b": [0, 4]}


def test_cached_prompts_stay_within_the_cache_and_the_oldest_goes_first(pretrained, head):
    served = head(pretrained("llama"), cache_tokens=200)

    def cached(first):
        return served.complete([first, *SHARED], max_tokens=1).usage.prompt_tokens_details.cached_tokens

    assert [cached(first) for first in (5, 6, 5, 7, 8, 7, 6)] == [0, 0, 64, 0, 0, 64, 0]
    wait_for(lambda: served.cluster()["head"]["cached_tokens"] == 192)


def cached_tokens(served, secret):
    request = {"prompt": SHARED, "max_tokens": 1}
    headers = {"authorization": f"Bearer {secret}".strip()}
    usage = served.http.post("/v1/completions", json=request, headers=headers).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_each_key_the_token_and_callers_without_a_key_have_their_own_prefix_cache(pretrained, head):
    served = head(pretrained("llama"))
    callers = [*KEYS, TOKEN, ""]
    assert [cached_tokens(served, secret) for secret in callers] == [0, 0, 0, 0]
    assert [cached_tokens(served, secret) for secret in callers] == [64, 64, 64, 64]


def test_a_running_reply_shares_its_prompt_only_with_its_own_key(pretrained, head, monkeypatch):
    served = head(pretrained("llama"))
    step = PipelineRunner.step

    def stalled(runner, replies):
        """The first reply stays running, until others have joined it."""
        if len(replies) == 1 and replies[0].tokens:
            return time.sleep(0.01)
        return step(runner, replies)

    monkeypatch.setattr(PipelineRunner, "step", stalled)
    request = {"prompt": SHARED, "max_tokens": 40, "ignore_eos": True, "stream": True}
    with served.http.stream("POST", "/v1/completions", json=request, headers={"authorization": f"Bearer {KEYS[0]}"}):
        wait_for(lambda: served.metrics()["trainkit_generated_tokens_total",])
        assert [cached_tokens(served, secret) for secret in (KEYS[1], TOKEN, "", KEYS[0])] == [0, 0, 0, 64]
        assert served.cluster()["running"] >= 1


@pytest.mark.parametrize(("kind", "most", "error"), [("int8", 0.6, 0.1), ("int4", 0.5, 1.0)])
def test_a_quantised_model_is_near_the_whole_one_and_a_worker_fetches_less(pretrained, head, join, kind, most, error):
    folder, found = pretrained("gpt2"), {}
    for name in (None, kind):
        served = head(folder, quantize=name, cache_tokens=128)
        join(served, str(name))
        served.wait_for(str(name))
        scores = served.complete(SHARED, max_tokens=0, echo=True, logprobs=0).choices[0].logprobs.token_logprobs[1:]
        fetched = sum(path.stat().st_size for path in Path(f"disk-{name}").iterdir())
        found[name] = torch.tensor(scores), fetched, served.cluster()["workers"][0]["needs"]
    assert 0 < (found[kind][0] - found[None][0]).abs().mean() < error
    assert found[kind][1] < most * found[None][1]
    assert found[kind][2] < 0.6 * found[None][2]


def test_a_request_that_fails_takes_no_other_with_it(pretrained, head, monkeypatch):
    served, embed = head(pretrained("qwen3", torch.bfloat16)), Stage.embed
    expected = scored(served, PROMPTS[0])

    def failing(stage, tokens, chunks):
        if any(chunk.capacity == 24 and chunk.start == 10 for chunk in chunks):
            raise RuntimeError("not enough memory")
        return embed(stage, tokens, chunks)

    monkeypatch.setattr(Stage, "embed", failing)
    with ThreadPoolExecutor(7) as pool:
        replies = [pool.submit(scored, served, prompt) for prompt in [[5] * 4, *[PROMPTS[0]] * 6]]
    with pytest.raises(openai.InternalServerError, match="not enough memory"):
        replies[0].result()
    assert [reply.result() for reply in replies[1:]] == [expected] * 6


def test_a_client_that_reads_nothing_holds_no_cache(pretrained, head):
    served = head(pretrained("llama"), cache_tokens=128)
    body = b'{"prompt": "a", "max_tokens": 120, "n": 3, "logprobs": 20, "ignore_eos": true, "stream": true}'
    with socket.socket() as unread:
        unread.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        unread.connect(("127.0.0.1", port := served.http.base_url.port))
        headers = f"host: 127.0.0.1:{port}\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
        unread.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body)
        wait_for(lambda: served.metrics()["trainkit_generated_tokens_total",] == 360)
        assert served.complete(max_tokens=100).usage.completion_tokens


def test_metrics_count_requests_tokens_and_first_tokens(pretrained, head):
    served = head(pretrained("llama"))
    usage = served.complete(["the cat"] * 20, max_tokens=2).usage
    with pytest.raises(openai.BadRequestError):
        served.complete([999])
    found = wait_for(lambda: (now := served.metrics()).get(("trainkit_requests_total", "completed")) and now)
    assert (found["trainkit_requests_total", "completed"], found["trainkit_requests_total", "refused"]) == (1, 1)
    assert found["trainkit_prompt_tokens_total",] == usage.prompt_tokens
    assert found["trainkit_generated_tokens_total",] == usage.completion_tokens
    assert found["trainkit_time_to_first_token_seconds_count",] == 20
    assert found["trainkit_replies_waiting",] == found["trainkit_kv_cache_running_tokens",] == 0
