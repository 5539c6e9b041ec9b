"""Several LoRA runs and their base on one server."""

import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest
import torch

import trainkit
from tests.experiment.test_finetune import tuning
from tests.pretrained import greedy, oracle
from tests.serving.conftest import TOKEN
from tests.serving.openai.test_api import ASKED
from tests.serving.test_batching import PROMPTS, SHARED
from trainkit import InputError


@pytest.fixture
def models(pretrained):
    """Two runs, and their base."""
    base = pretrained("qwen3", torch.bfloat16)
    adapters = {"first": {"rank": 2}, "second": {"rank": 6, "targets": ["v_proj", "up_proj"]}}
    runs = [
        trainkit.train(tuning(base, lora=lora), [f"name={name}", "optim.lr=0.05"]) for name, lora in adapters.items()
    ]
    return [*(run.run_dir for run in runs), base]


def test_each_model_replies_as_its_export_does_in_transformers(models, head):
    client = head(models).openai
    assert [model.id for model in client.models.list()] == [path.name for path in models]
    for name, run in zip(("first", "second"), models, strict=False):
        trainkit.export(run, name)
    texts = {name: greedy(*oracle(name), ASKED, 20) for name in ("first", "second", "tiny-qwen3")}
    assert len(set(texts.values())) == 3
    for (name, expected), path in zip(texts.items(), models, strict=True):
        reply = client.chat.completions.create(model=name, messages=ASKED, temperature=0, max_tokens=20)
        assert (reply.model, reply.choices[0].message.content) == (path.name, expected)
        assert (
            client.responses.create(model=name, input=ASKED, temperature=0, max_output_tokens=20).output_text
            == expected
        )
    with pytest.raises(openai.BadRequestError, match="several models.*first_seed.*tiny-qwen3"):
        client.completions.create(model="", prompt="a")


def scored(served, number, prompt):
    request = {"model": ["first", "second", "tiny-qwen3"][number % 3], "prompt": prompt, "temperature": 0}
    answer = served.http.post("/v1/completions", json=request | {"logprobs": 0, "ignore_eos": True}).json()
    return answer["choices"][0]["logprobs"]["token_logprobs"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_cached_prompt_is_reused_only_by_its_own_model(models, head):
    served = head(models)
    first, again = ([scored(served, number, SHARED) for number in range(3)] for _ in range(2))
    assert [cached for _, cached in first + again] == [0, 0, 0, 64, 64, 64]
    assert [scores for scores, _ in first] == [scores for scores, _ in again]


@pytest.mark.lengthy
def test_mixed_replies_equal_lone_ones_over_two_workers_of_which_one_is_killed(models, head, spawn, join, midway):
    served = head(models, quantize="int4")
    alone = [scored(served, number, prompt)[0] for number, prompt in enumerate(PROMPTS)]
    victim = spawn("serve", "worker", "--head", f"{served.url}/?token={TOKEN}", "--name", "a", "--memory", "100MB")
    join(served, "b")
    served.wait_for("a", "b")
    midway(partial(victim.send_signal, signal.SIGKILL))
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        assert [scores for scores, _ in pool.map(partial(scored, served), range(len(PROMPTS)), PROMPTS)] == alone


def test_models_that_cannot_share_a_base_are_refused(models, head, pretrained, tiny):
    whole = trainkit.train(tuning(models[-1])).run_dir
    partly = trainkit.train(tuning(models[-1], lora={}, trainable="norm")).run_dir
    for other, said in [
        (whole, "do not have the same base weights"),
        (partly, "do not have the same base weights"),
        (pretrained("llama"), "do not have the same base weights"),
        (trainkit.train(tiny, ["model.kind=mlp"]).run_dir, "needs a server of its own"),
        (models[0], "same name"),
    ]:
        with pytest.raises(InputError, match=said):
            head([models[0], other])
