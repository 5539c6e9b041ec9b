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
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import REPOSITORY, prose
from tests.pretrained import TEMPLATE, greedy, on_hub, oracle
from tests.serving.openai.test_api import ASKED
from trainkit.data.chat.chat_tokens import ChatPrompter
from trainkit.data.text.prompting import Prompting
from trainkit.data.text.tokenizer import Tokenizer, byte_definition
from trainkit.inference.sampling import Sampler
from trainkit.serving.openai.tool_calls import CallFormat, CallParser

CHATML = (REPOSITORY / "configs/chatml.jinja").read_text()
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "rain", "parameters": CITY}}]


def chat_of(head, folder, template=None):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1024}))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return head(folder).openai.chat.completions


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


def test_a_call_is_parsed_streamed_or_not_and_its_result_is_rendered(pretrained, head, monkeypatch):
    chat, tokenizer = chat_of(head, folder := pretrained("llama"), CHATML), oracle(folder)[1]
    written = 'Hm.<tool_call>{"name": "rain", "arguments": {"city": "Oslo"}}</tool_call></s>'
    script = iter(tokenizer(written, add_special_tokens=False).input_ids * 2)
    with monkeypatch.context() as patch:  # a random model writes no call
        patch.setattr(Sampler, "sample", lambda *_: torch.tensor([[next(script)]]))
        whole = chat.create(model="", messages=ASKED, tools=TOOLS).choices[0]
        with chat.stream(model="", messages=ASKED, tools=TOOLS) as stream:
            streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Hm.")
        assert (call.function.name, json.loads(call.function.arguments)) == ("rain", {"city": "Oslo"})
    history = [*ASKED, whole.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "dry"}]
    usage = chat.create(model="", messages=history, tools=TOOLS, max_tokens=1).usage
    history[1]["tool_calls"][0]["function"]["arguments"] = {"city": "Oslo"}
    assert usage.prompt_tokens == len(
        tokenizer.apply_chat_template(history, TOOLS, add_generation_prompt=True)["input_ids"]
    )


@pytest.mark.parametrize("template", [CHATML, TEMPLATE, "{{ raise_exception('no') if tools }}" + TEMPLATE])
def test_offered_tools_fail_no_request_and_a_required_call_is_made(pretrained, head, template):
    chat = chat_of(head, pretrained("llama"), template)
    assert chat.create(model="", messages=ASKED, tools=TOOLS * 40, max_tokens=2).choices[0].finish_reason == "length"
    nested = {
        "type": "object",
        "properties": {"at": {"$ref": "#/$defs/c"}},
        "required": ["at"],
        "$defs": {"c": CITY | {"additionalProperties": False}},
    }
    tools = [*TOOLS, {"type": "function", "function": {"name": "go", "parameters": nested}}]
    for choice, expected in [("required", {"city": "Oslo"}), (tools[1], {"at": {"city": "Oslo"}})]:
        reply = chat.create(model="", messages=ASKED, tools=tools[: 1 + (choice != "required")], tool_choice=choice)
        assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments) == expected
    cut = chat.create(model="", messages=ASKED, tools=TOOLS, tool_choice="required", max_tokens=3).choices[0]
    assert (cut.finish_reason, cut.message.content) == ("length", "")
    with pytest.raises(openai.BadRequestError, match="content"):
        chat.create(model="", messages=[{"role": "user"}])
    with pytest.raises(openai.BadRequestError, match="call to go.*It has: rain"):
        chat.create(model="", messages=ASKED, tools=TOOLS, tool_choice=tools[1])


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("{{ '<call>\\n' + c.function | tojson + '\\n</call>' }}", CallFormat("<call>\n", "\n</call>")),
        (
            "{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}",
            CallFormat("", "", "parameters"),
        ),
        ("[CALLS][{{ c.function | tojson }}]", CallFormat("[CALLS][", "]")),
    ],
)
@given(cut=st.integers(1, 30))
def test_the_form_of_a_call_comes_from_the_template(call, expected, cut):
    template = TEMPLATE.replace("{{ eos_token }}", f"{{% for c in m.tool_calls %}}{call}{{% endfor %}}</s>")
    form = CallFormat.of(ChatPrompter(Tokenizer(byte_definition()), Prompting(0, chat_template=template)))
    assert form == expected

    def parsed(text):
        parser = CallParser(form, {"rain"}, None)
        passed = "".join(parser.add(text[at : at + cut]) for at in range(0, len(text), cut))
        rest, calls = parser.finish()
        return passed + rest, [one["function"]["arguments"] for one in calls]

    one = form.opening + json.dumps({"name": "rain", form.arguments: {"a": "}"}}) + form.closing
    assert parsed(f"{one}\n{one}") == ("", ['{"a": "}"}'] * 2)
    for text in ("  a < b {c}", '{"name": "Ada"}', one.replace("rain", "snow"), one[:-15]):
        assert parsed(text) == (text, [])


def test_the_responses_api_says_what_to_use(pretrained, head):
    with pytest.raises(openai.NotFoundError, match="Use /v1/chat/completions"):
        head(pretrained("llama")).openai.responses.create(model="", input="the cat")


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
