"""/v1/responses through the openai client. Its types check each event."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.pretrained import greedy, oracle
from tests.serving.openai.test_api import ASKED
from tests.serving.openai.test_clients import served_with
from tests.serving.openai.test_tools import CALL, CHATML, CITY, TOOLS

RAIN = {"type": "function", "name": "rain", "parameters": CITY, "strict": False}


def checked_events(served, **request):
    blocks = served.http.post("/v1/responses", json=request | {"stream": True}).text.split("\n\n")[:-1]
    events = [
        pydantic.TypeAdapter(ResponseStreamEvent).validate_json(block.partition("\ndata: ")[2]) for block in blocks
    ]
    assert [block.partition("\n")[0] for block in blocks] == [f"event: {event.type}" for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def test_a_response_matches_transformers_streamed_or_not(pretrained, head):
    served = head(folder := pretrained("llama"))
    expected = greedy(*oracle(folder), [{"role": "system", "content": "be brief"}, *ASKED], 20)
    request = {"model": "tiny-llama", "instructions": "be brief", "temperature": 0, "max_output_tokens": 20}
    whole = Response.model_validate(served.http.post("/v1/responses", json=request | {"input": "the cat"}).json())
    assert (whole.output_text, whole.usage.output_tokens) == (expected, 20)
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    listed = [{"role": "user", "content": [{"type": "input_text", "text": "the cat"}]}]
    assert served.openai.responses.create(input=listed, **request).output_text == expected
    events = checked_events(served, input=listed, include=["message.output_text.logprobs"], **request)
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == expected
    assert (events[-1].type, events[-1].response.output_text) == ("response.incomplete", expected)
    assert len(events[-1].response.output[0].content[0].logprobs) == 20


def test_thinking_text_and_a_call_are_items_that_can_be_sent_back(pretrained, head, scripted, prompts):
    served = served_with(head, folder := pretrained("llama"), CHATML)
    scripted(folder, f"<think>Ask.</think>Hm.<tool_call>{CALL}</tool_call>")
    whole = served.openai.responses.create(model="", input=ASKED, tools=[RAIN])
    with served.openai.responses.stream(model="", input=ASKED, tools=[RAIN]) as stream:
        streamed = stream.get_final_response()
    for response in (whole, streamed, checked_events(served, input=ASKED, tools=[RAIN])[-1].response):
        thinking, _, call = response.output
        assert (thinking.content[0].text, response.output_text, response.status) == ("Ask.", "Hm.", "completed")
        assert (call.type, call.name, json.loads(call.arguments)) == ("function_call", "rain", {"city": "Oslo"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "dry"}
    served.openai.responses.create(model="", input=[*ASKED, *whole.output, result], tools=[RAIN])
    turn = {"role": "assistant", "content": "Hm.", "tool_calls": [{"type": "function", "function": json.loads(CALL)}]}
    history = [*ASKED, turn, {"role": "tool", "content": "dry"}]
    assert prompts[-1] == oracle(folder)[1].apply_chat_template(
        history, TOOLS, add_generation_prompt=True, tokenize=False
    )


def test_a_format_and_a_required_call_are_enforced(pretrained, head):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]

    responses = served_with(head, pretrained("llama")).openai.responses
    assert isinstance(responses.parse(model="", input="the cat", text_format=Pet).output_parsed, Pet)
    as_in_chat = {"response_format": {"type": "json_object"}, "max_tokens": 3}
    assert responses.create(model="", input="the cat", extra_body=as_in_chat).output_text.startswith("{")
    named = {"type": "function", "name": "rain"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        [call] = responses.create(model="", input="a", tools=[RAIN | {"name": "snow"}, RAIN], tool_choice=choice).output
        assert (call.name, json.loads(call.arguments)) == ("rain", {"city": "Oslo"})


def test_what_cannot_be_done_is_refused_with_the_reason(pretrained, head):
    responses = head(pretrained("llama")).openai.responses
    for fields, said in [
        ({"previous_response_id": "resp_1"}, "Send the whole conversation"),
        ({"tools": [{"type": "web_search"}]}, "only functions"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]}, "only text"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"input": []}, "messages"),
        ({"temperature": 3}, "temperature"),
    ]:
        with pytest.raises(openai.BadRequestError, match=said):
            responses.create(**{"model": "", "input": "the cat"} | fields)
