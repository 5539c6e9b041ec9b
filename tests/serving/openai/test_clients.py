"""What the openai client, lm-eval and chat front ends ask for."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest
import torch

from tests.helpers import prose
from tests.pretrained import TEMPLATE, greedy, on_hub, oracle
from tests.serving.openai.test_api import ASKED


def served_with(head, folder, template=None):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1024}))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return head(folder)


def chat_of(head, folder, template=None):
    return served_with(head, folder, template).openai.chat.completions


def test_log_probabilities_are_transformers(pretrained, head):
    served, (model, tokenizer) = head(folder := pretrained("qwen3")), oracle(folder)
    prompt = tokenizer(text := prose(60).replace("é", "e").replace("ï", "i")).input_ids
    whole = model.generate(torch.tensor([prompt]), max_new_tokens=3, do_sample=False)
    expected = model(whole).logits[0, :-1].log_softmax(-1)
    choice = served.complete(text, max_tokens=3, echo=True, logprobs=2).choices[0]
    found = choice.logprobs
    assert len(prompt) > 64
    assert found.token_logprobs == pytest.approx(
        [None, *expected.gather(1, whole[0, 1:, None])[:, 0].tolist()], abs=1e-4
    )
    assert [max(top.values()) for top in found.top_logprobs[1:]] == pytest.approx(expected.amax(1).tolist(), abs=1e-4)
    assert all(text.startswith(token, at) for token, at in zip(found.tokens[:-3], found.text_offset, strict=False))
    chunks = served.complete(text, max_tokens=3, echo=True, logprobs=2, stream=True)
    assert [
        one for chunk in chunks if (part := chunk.choices[0].logprobs) for one in part.token_logprobs
    ] == found.token_logprobs

    options = {"temperature": 0, "max_tokens": 12, "logprobs": True, "top_logprobs": 3}
    choice = served.openai.chat.completions.create(model="", messages=ASKED, **options).choices[0]
    entries = choice.logprobs.content
    assert bytes(byte for one in entries for byte in one.bytes).decode(errors="replace") == choice.message.content
    assert all((len(one.top_logprobs), one.top_logprobs[0].logprob) == (3, one.logprob) for one in entries)


def test_fields_that_change_the_reply_are_honoured(pretrained, head):
    template = TEMPLATE + "{{ 'sat ' if enable_thinking is false }}"
    chat, (model, tokenizer) = chat_of(head, folder := pretrained("qwen3"), template), oracle(folder)

    def reply(messages=ASKED, **fields):
        return chat.create(model="", messages=messages, temperature=0, max_tokens=8, extra_body=fields)

    def text(*arguments, **fields):
        return reply(*arguments, **fields).choices[0].message.content

    expected = greedy(model, tokenizer, "<s><|user|>\nthe cat</s>\n<|assistant|>\nsat ", 8)
    assert (
        text(chat_template_kwargs={"enable_thinking": False}) == expected != text() == text(top_k=-1) == text(top_k=0)
    )
    begun = [*ASKED, {"role": "assistant", "content": "sat"}]
    assert text(begun, continue_final_message=True) == greedy(
        model, tokenizer, "<s><|user|>\nthe cat</s>\n<|assistant|>\nsat", 8
    )
    ending = {"logit_bias": {"1": 100}}
    counts = [reply(**ending, **more).usage.completion_tokens for more in ({}, {"min_tokens": 4}, {"ignore_eos": True})]
    assert counts == [1, 5, 8]
    assert text(guided_choice=["yes", "né"]) in ("yes", "né")
    assert re.fullmatch("[0-9]{3}", text(guided_regex="[0-9]{3}"))


def test_a_reply_keeps_to_its_schema(pretrained, head):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        legs: int = pydantic.Field(ge=0, le=4)

    class Home(pydantic.BaseModel):
        pets: list[Pet] = pydantic.Field(min_length=1, max_length=2)

    chat = chat_of(head, pretrained("llama"))
    replies = chat.parse(model="", messages=ASKED, response_format=Home, seed=0, n=4).choices
    assert all(isinstance(one.message.parsed, Home) for one in replies)
    assert len({one.message.content for one in replies}) > 1
    any_object = chat.create(model="", messages=ASKED, response_format={"type": "json_object"}, max_tokens=3)
    assert any_object.choices[0].message.content.startswith("{")
    with pytest.raises(openai.BadRequestError, match="response_format cannot be enforced"):
        chat.create(
            model="", messages=ASKED, response_format={"type": "json_schema", "json_schema": {"schema": {"type": 7}}}
        )


@pytest.mark.parametrize("stream", [False, True])
def test_a_grammar_past_its_limit_is_the_clients_error(pretrained, head, stream):
    chat, choices = chat_of(head, pretrained("llama")), [f"item {number}" for number in range(2000)]
    for fields in ({"guided_choice": choices}, {"guided_json": {"enum": [{name: 1} for name in choices * 2]}}):
        with pytest.raises(openai.APIError, match="fewer alternatives") as refusal:
            list(chat.create(model="", messages=ASKED, stream=stream, extra_body=fields))
        assert refusal.value.type == "invalid_request_error"
        assert stream or refusal.value.status_code == 400
    within = chat.create(model="", messages=ASKED, extra_body={"guided_choice": choices[:1000]})
    assert within.choices[0].message.content in choices


def test_the_models_own_sampling_settings_are_the_defaults(pretrained, head):
    folder = pretrained("qwen3")
    plain = head(folder)
    own = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.3}
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "eos_token_id": 1, **own}))
    served = head(folder)

    def text(server, **fields):
        return server.text(temperature=openai.omit, seed=1, extra_body=fields)

    assert text(served) == text(plain, **own) != text(plain)
    assert text(served, temperature=1, top_k=0, top_p=1, min_p=0, repeat_penalty=1) == text(plain)
    model, tokenizer = oracle(folder)
    assert text(served, temperature=0) == greedy(model, tokenizer, "the cat", 30) != text(plain, temperature=0)


TASK = """\
task: local
dataset_path: json
dataset_kwargs: {data_files: {test: questions.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "{{question}}"
doc_to_choice: choices
doc_to_target: answer
metric_list: [{metric: acc}]
"""


@pytest.mark.slow
def test_lm_evals_scores_equal_those_of_its_hf_backend(head):
    served = head(model := on_hub("HuggingFaceTB/SmolLM2-135M-Instruct"), memory=4 * 10**9)
    facts = [("The sky is", "blue"), ("Two plus two is", "four"), ("Bees make", "honey"), ("A café sells", "coffee")]
    rows = [
        {"question": asked, "choices": [one for _, one in facts], "answer": n} for n, (asked, _) in enumerate(facts)
    ]
    Path("questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("local.yaml").write_text(TASK)

    def scores(backend, arguments):
        command = [sys.executable, "-m", "lm_eval", "--model", backend, "--model_args", arguments, "--tasks", "local"]
        options = [
            "--include_path",
            ".",
            "--device",
            "cpu",
            "--batch_size",
            "8",
            "--log_samples",
            "--output_path",
            backend,
        ]
        subprocess.run([*command, *options], check=True)
        samples = map(json.loads, next(Path(backend).rglob("samples_*")).read_text().splitlines())
        return [(float(score), str(is_greedy)) for one in samples for score, is_greedy in one["filtered_resps"]]

    ours = scores("local-completions", f"model={model},base_url={served.url}/v1/completions")
    theirs = scores("hf", f"pretrained={model},dtype=float32")
    assert len(ours) == 16
    assert ours == [(pytest.approx(score, abs=1e-3), is_greedy) for score, is_greedy in theirs]
