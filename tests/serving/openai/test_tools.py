"""Tool calls and thinking, in chat completions."""

import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import REPOSITORY
from tests.pretrained import TEMPLATE, oracle
from tests.serving.openai.test_api import ASKED
from tests.serving.openai.test_clients import chat_of
from trainkit.data.chat.chat_tokens import ChatPrompter
from trainkit.data.text.prompting import Prompting
from trainkit.data.text.tokenizer import Tokenizer, byte_definition
from trainkit.serving.openai.reasoning import ReasoningParser
from trainkit.serving.openai.tool_calls import CallFormat, CallParser

CHATML = (REPOSITORY / "configs/chatml.jinja").read_text()
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "rain", "parameters": CITY}}]
CALL = '{"name": "rain", "arguments": {"city": "Oslo"}}'


def test_a_call_is_parsed_streamed_or_not_and_its_result_is_rendered(pretrained, head, scripted):
    chat, tokenizer = chat_of(head, folder := pretrained("llama"), CHATML), oracle(folder)[1]
    scripted(folder, f"Hm.<tool_call>{CALL}</tool_call>")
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
def test_tools_that_do_not_fit_are_refused_and_a_required_call_is_made(pretrained, head, template):
    chat = chat_of(head, pretrained("llama"), template)
    with pytest.raises(openai.BadRequestError, match="tools do not fit.*1,024 tokens"):
        chat.create(model="", messages=ASKED, tools=TOOLS * 40)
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


@pytest.mark.parametrize("template", [TEMPLATE, "{{ raise_exception('no') if tools }}" + TEMPLATE])
def test_a_template_without_tools_gets_them_and_their_results_as_text(pretrained, head, scripted, prompts, template):
    chat = chat_of(head, folder := pretrained("llama"), template)
    scripted(folder, CALL)
    message = chat.create(model="", messages=ASKED, tools=TOOLS).choices[0].message
    assert json.dumps(TOOLS[0]["function"]) in prompts[-1] and "the cat" in prompts[-1]
    results = [{"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": text} for text in ("dry", "warm")]
    chat.create(model="", messages=[*ASKED, message.model_dump(), *results], tools=TOOLS)
    assert prompts[-1].endswith(
        f"{CALL}</s>\n<|user|>\nThe tool's result: dry\n\nThe tool's result: warm</s>\n<|assistant|>\n"
    )


def test_only_allowed_tools_are_offered_and_other_types_are_refused(pretrained, head, prompts):
    chat = chat_of(head, pretrained("llama"), CHATML)
    tools = [{"type": "function", "function": {"name": "snow"}}, *TOOLS]
    for mode in ("auto", "required"):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS}}
        reply = chat.create(model="", messages=ASKED, tools=tools, tool_choice=choice, max_tokens=60, temperature=0)
        assert "rain" in prompts[-1] and "snow" not in prompts[-1]
        assert bool(reply.choices[0].message.tool_calls) == (mode == "required")
    with pytest.raises(openai.BadRequestError, match="web_search.*only functions"):
        chat.create(model="", messages=ASKED, tools=[{"type": "web_search"}])


@pytest.mark.parametrize("arguments", ['{"city": "Os', "Oslo", "[1]", ""])
def test_a_history_may_have_malformed_arguments(pretrained, head, prompts, arguments):
    call = {"id": "1", "type": "function", "function": {"name": "rain", "arguments": arguments}}
    history = [*ASKED, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Not JSON"}]
    chat_of(head, pretrained("llama"), CHATML).create(model="", messages=history, max_tokens=1)
    assert json.dumps({"invalid_json": arguments} if arguments else {}) in prompts[-1]


@pytest.mark.parametrize("opens", [False, True])
def test_thinking_has_its_own_field_and_a_call_in_it_is_no_call(pretrained, head, scripted, opens):
    template = CHATML + "{{ '<think>\\n' if add_generation_prompt }}" * opens
    chat = chat_of(head, folder := pretrained("llama"), template)
    thinking = f"I could write <tool_call>{CALL}</tool_call>, but no."
    scripted(folder, "<think>\n" * (not opens) + f"{thinking}\n</think>\n\nIt is dry.")
    whole = chat.create(model="", messages=ASKED, tools=TOOLS)
    message = whole.choices[0].message
    assert (message.reasoning, message.reasoning_content) == (thinking, thinking)
    assert (message.content, message.tool_calls, whole.choices[0].finish_reason) == ("It is dry.", None, "stop")
    assert 0.7 < whole.usage.completion_tokens_details.reasoning_tokens / whole.usage.completion_tokens < 0.9
    deltas = [chunk.choices[0].delta for chunk in chat.create(model="", messages=ASKED, tools=TOOLS, stream=True)]
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == thinking
    assert "".join(delta.content or "" for delta in deltas) == "It is dry."


def test_a_format_closes_the_thinking_that_the_template_opens(pretrained, head, prompts):
    chat = chat_of(head, pretrained("llama"), TEMPLATE + "<think>")
    reply = chat.create(model="", messages=ASKED, extra_body={"guided_choice": ["yes"]})
    assert reply.choices[0].message.content == "yes" and prompts[-1].endswith("</think>\n\n")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\n<think>\na < b \n\n c</thin\n</think>\n\nYes. </think> ", ("a < b \n\n c</thin", "Yes. </think> ")),
        ("<think>\n\n</think>\n\nYes", ("", "Yes")),
        ("<think>cut short </", ("cut short </", "")),
        ("<think>", ("", "")),
        (" Use <think> tags", ("", " Use <think> tags")),
        (" <thi", ("", " <thi")),
    ],
)
def test_thinking_is_found_wherever_the_stream_is_cut(text, expected):
    for size in range(1, len(text) + 1):
        parser = ReasoningParser(False)
        parts = [*(parser.add(text[at : at + size]) for at in range(0, len(text), size)), parser.finish()]
        assert tuple(map("".join, zip(*parts, strict=True))) == expected


@pytest.mark.parametrize(
    ("written", "text", "count"),
    [
        ('<|python_tag|>{"name": "rain", "parameters": {"city": "Oslo"}}', "", 1),
        (f"One moment.<|python_tag|>{CALL}; {CALL}", "One moment.", 2),
        ('<|python_tag|>rain.call(city="Oslo")', "", 1),
        ("<|python_tag|>print({1})", "<|python_tag|>print({1})", 0),
    ],
)
def test_llama_3s_tagged_calls_are_read(written, text, count):
    parser = CallParser(CallFormat(arguments="parameters"), {"rain"}, None)
    passed = "".join(map(parser.add, written))
    rest, calls = parser.finish()
    assert passed + rest == text
    assert [call["function"] for call in calls] == [{"name": "rain", "arguments": '{"city": "Oslo"}'}] * count
