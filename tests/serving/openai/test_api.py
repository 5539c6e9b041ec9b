import base64
import json
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
from PIL import Image

import trainkit
from tests.helpers import table_text, wait_for
from tests.pretrained import greedy, oracle

ASKED = [{"role": "user", "content": "the cat"}]


@pytest.mark.parametrize(
    ("variant", "dtype"), [("gpt2", torch.float32), ("qwen2", torch.half), ("qwen3", torch.bfloat16)]
)
def test_a_completion_matches_transformers_streamed_or_not(pretrained, head, variant, dtype):
    served, (model, tokenizer) = head(folder := pretrained(variant, dtype)), oracle(folder)
    expected = greedy(model, tokenizer, "the cat", 30)
    whole = served.complete()
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (expected, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(tokenizer("the cat").input_ids), 30)
    *chunks, last = served.complete(stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected
    assert (chunks[-1].choices[0].finish_reason, last.usage) == ("length", whole.usage)
    assert [one.id for one in served.openai.models.list()] == [f"tiny-{variant}"]


def test_a_chat_matches_transformers_streamed_or_not(pretrained, head):
    chat, expected = head(folder := pretrained("llama")).openai.chat.completions, greedy(*oracle(folder), ASKED, 20)
    options = {"model": "tiny-llama", "temperature": 0, "max_completion_tokens": 20}
    assert chat.create(messages=ASKED, **options).choices[0].message.content == expected
    with chat.stream(
        messages=[{"role": "user", "content": [{"type": "text", "text": "the cat"}]}], **options
    ) as stream:
        assert "".join(event.delta for event in stream if event.type == "content.delta") == expected


@pytest.mark.parametrize("overrides", ["", "model.kind=gpt2", "model.kind=mlp"])
def test_a_run_generates_what_sample_does_also_past_its_context(tiny, head, overrides):
    run = trainkit.train(tiny, [overrides] if overrides else []).run_dir
    served, model = head(run), trainkit.load(run)
    assert served.text("the ", max_tokens=40) == model.sample("the ", 40, temperature=0)
    assert served.text("", max_tokens=40, temperature=0.8, seed=3) == model.sample("", 40, seed=3)
    with pytest.raises(openai.BadRequestError, match="U\\+0021"):
        served.text("the!")
    with pytest.raises(openai.BadRequestError, match="no chat template"):
        served.openai.chat.completions.create(model="tiny", messages=ASKED)


def test_stops_seeds_choices_and_biases(tiny, head, pretrained):
    served = head(trainkit.train(tiny).run_dir)
    free = served.text("the ", temperature=1, seed=1)
    assert served.text("the ", temperature=1, seed=1) == free != served.text("the ", temperature=1)
    stopped = served.complete("the ", temperature=1, seed=1, stop=["never", free[12:16]]).choices[0]
    assert (stopped.text, stopped.finish_reason) == (free[: free.index(free[12:16])], "stop")
    several = served.complete(["the ", "a "], n=2, temperature=1, seed=1, echo=True).choices
    assert ([one.index for one in several], several[0].text, several[2].text[:2]) == ([0, 1, 2, 3], f"the {free}", "a ")
    assert len(set(served.text(frequency_penalty=2))) > len(set(served.text()))
    ended = head(pretrained("llama")).complete(logit_bias={"1": 100})
    assert (ended.choices[0].text, ended.choices[0].finish_reason, ended.usage.completion_tokens) == ("", "stop", 1)


@pytest.mark.parametrize(
    ("options", "status", "code", "said"),
    [
        ({"prompt": "the cat " * 200}, 400, "context_length_exceeded", "context is 128"),
        ({"prompt": "x" * 3_000_000}, 400, "context_length_exceeded", "more than 128"),
        ({"prompt": "x" * 5_000_000}, 413, None, "larger than"),
        ({"prompt": [1, 999]}, 400, None, "999"),
        ({"model": "gpt-4"}, 404, "model_not_found", "tiny-llama"),
        ({"temperature": 3}, 400, None, "temperature"),
        ({"max_tokens": 10**6}, 400, None, "max_tokens"),
        ({"suffix": "."}, 400, "unsupported_parameter", "suffix"),
        ({"extra_body": {"top_a": 0.1}}, 400, "unsupported_parameter", "top_a"),
        ({"extra_body": {"repetiton_penalty": 2}}, 400, "unsupported_parameter", "mean repetition_penalty"),
        ({"extra_body": {"max_new_tokens": 2}}, 400, "unsupported_parameter", "mean max_tokens"),
        ({"model": "tiny-ll"}, 404, "model_not_found", "tiny-llama"),
        ({"prompt": ["a"] * 129, "n": 2}, 400, None, "256 replies"),
    ],
)
def test_refusals_have_openais_shape(pretrained, head, options, status, code, said):
    with pytest.raises(openai.APIStatusError, match=said) as refusal:
        head(pretrained("llama")).openai.completions.create(**{"model": "tiny-llama", "prompt": "a"} | options)
    assert (refusal.value.status_code, refusal.value.code, refusal.value.type) == (
        status,
        code,
        "invalid_request_error",
    )


def test_a_pretrained_model_stops_at_its_context(pretrained, head):
    whole = head(pretrained("gpt2")).complete([5] * 120, logit_bias={"1": -100})
    assert (whole.usage.completion_tokens, whole.choices[0].finish_reason) == (9, "length")


def test_requests_share_the_model_overload_is_refused_and_leaving_frees_the_cache(tiny, head):
    served = head(trainkit.train(tiny).run_dir, max_requests=3)
    alone = served.text()
    huge = {"max_tokens": 32_000, "n": 16}  # unread, such a stream fills the socket's buffers and never ends
    endless = [served.complete(**huge, stream=True) for _ in range(2)]
    assert served.text() == alone
    wait_for(lambda: served.cluster()["open"] == 2)
    endless.append(served.complete(**huge, stream=True))
    with pytest.raises(openai.RateLimitError, match="3 requests at once"):
        served.text()
    endless.pop().close()
    wait_for(lambda: served.cluster()["open"] == 2)
    endless.append(unstreamed := HTTPConnection("127.0.0.1", served.http.base_url.port))
    unstreamed.request("POST", "/v1/completions", json.dumps(huge), {"content-type": "application/json"})
    wait_for(lambda: served.cluster()["open"] == 3)
    for connection in endless:
        connection.close()
    wait_for(lambda: (now := served.cluster())["open"] == now["head"]["cached_tokens"] == 0)


def test_requests_wait_for_room_in_the_cache(pretrained, head):
    served = head(pretrained("llama"), cache_tokens=40)
    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(served.text, ["the cat"] * 5)) == [served.text()] * 5


def test_a_classifier_is_served_at_predict(head, cli):
    Path("plants.csv").write_text(table_text())
    run = trainkit.train({"data": {"kind": "table", "path": "plants.csv", "label": "species"}}, ["train.steps=20"])
    Path("new.csv").write_text("height,soil,leaves\n1300.5,clay,4\n")
    http, [expected] = head(run.run_dir).http, trainkit.load(run).predict("new.csv")
    [found] = http.post("/predict", json={"inputs": [{"height": 1300.5, "Soil": "clay", "leaves": 4}]}).json()[
        "predictions"
    ]
    assert found["probabilities"] == pytest.approx(expected["probabilities"])
    assert "no column leaves" in http.post("/predict", json={"input": {"height": 1}}).json()["error"]["message"]
    rows = [{"height": None, "Soil": soil, "leaves": 4} for soil in (" clay ", "Clay", None, "Clay", "NA", 7)]
    assert http.post("/predict", json={"inputs": rows}).json()["warnings"] == [
        "input 2: soil is missing, which training never saw (nor its values in 2 more rows, such as '7', 'NA'). "
        "It counts as none of the categories."
    ]


def test_images_come_as_bytes_or_base64_and_never_as_paths(head):
    pixels = np.random.default_rng(0).integers(256, size=(40, 8, 8), dtype=np.uint8)
    np.savez("noise.npz", x=pixels, y=np.arange(40) % 2)
    run = trainkit.train({"data": {"kind": "images", "path": "noise.npz"}, "train": {"steps": 5}})
    Image.fromarray(pixels[0]).save("one.png")
    http, content, [expected] = (
        head(run.run_dir).http,
        Path("one.png").read_bytes(),
        trainkit.load(run).predict("one.png"),
    )
    for body in (content, json.dumps({"inputs": [base64.b64encode(content).decode()]})):
        [found] = http.post("/predict", content=body).json()["predictions"]
        assert found["probabilities"] == pytest.approx(expected["probabilities"])
    for bad in (json.dumps({"input": str(Path("one.png").absolute())}), b"GIF89a", b"", b"{"):
        assert http.post("/predict", content=bad).status_code == 400


def test_behind_a_proxy_only_the_health_check_answers_without_the_token(pretrained, head):
    served = head(pretrained("llama"), public_url="https://models.example.org")
    routes = served.http.get("/openapi.json").json()["paths"]
    assert len(routes) > 10
    del served.http.headers["authorization"]
    for path in [*routes, "/", "/static/node.js", "/openapi.json", "/api/cluster", "/api/join", "/nothing"]:
        for method in ("GET", "POST"):
            assert (served.http.request(method, path).status_code == 401) == (path != "/healthz")
    with pytest.raises(openai.AuthenticationError):
        served.openai.with_options(api_key="wrong").models.list()
