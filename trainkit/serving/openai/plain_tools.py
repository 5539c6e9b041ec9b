"""Tools, calls and their results as ordinary text, for a chat template that has no place for them."""

import json
from collections.abc import Sequence

from trainkit.data.chat.template import Message
from trainkit.serving.openai.tool_calls import Json


def with_tools_described(messages: Sequence[Message], functions: list[Json], is_required: bool) -> list[Message]:
    """They go into the first message, which every template shows. A call that is required is asked for in the last."""
    listed = json.dumps(functions, ensure_ascii=False)
    if is_required:
        asked = f"{messages[-1]['content']}\n\nReply with a call, in JSON, to one of: {listed}"
        return [*messages[:-1], {**messages[-1], "content": asked}]
    form = '{"name": NAME, "arguments": {...}}'
    offer = f"You can call these tools: {listed}\nTo call one, reply with only {form}. Otherwise, reply as usual."
    return [{**messages[0], "content": f"{offer}\n\n{messages[0]['content']}"}, *messages[1:]]


def with_calls_as_text(messages: Sequence[Message]) -> list[Message]:
    """Results become the user's words. Neighbours join into one message, since some templates make roles alternate."""
    plain: list[Message] = []
    was_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        calls = [_as_text(call["function"]) for call in message.get("tool_calls", [])]
        text = "\n".join(filter(None, [message["content"], *calls]))
        text = f"The tool's result: {text}" if is_result else text
        role = "user" if is_result else message["role"]
        if plain and plain[-1]["role"] == role and (is_result or was_result):
            text = f"{plain.pop()['content']}\n\n{text}"
        plain.append(
            {key: value for key, value in message.items() if key != "tool_calls"} | {"role": role, "content": text}
        )
        was_result = is_result
    return plain


def _as_text(function: Json) -> str:
    return json.dumps({"name": function["name"], "arguments": function["arguments"]}, ensure_ascii=False)
