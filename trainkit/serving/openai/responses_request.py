"""A request to /v1/responses, as the chat request that it amounts to. The server stores no conversation."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from trainkit.serving.openai.chat_request import ChatRequest
from trainkit.serving.openai.errors import RequestError
from trainkit.serving.openai.schemas import Count
from trainkit.serving.openai.tool_calls import Json

_STORED = ("previous_response_id", "conversation", "prompt", "background")
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")


class TextOptions(BaseModel):
    format: Json | None = None


class ReasoningOptions(BaseModel):
    effort: str | None = None


class ResponsesRequest(BaseModel):
    """Fields that it does not declare, such as `temperature` and `seed`, mean what they mean in a chat request."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str | None = None
    input: str | list[Json]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: list[str] | None = None
    metadata: dict[str, str] | None = None
    stream: bool | None = None

    def as_chat(self) -> ChatRequest:
        extra = self.model_extra or {}
        if stored := next((name for name in _STORED if extra.get(name)), None):
            text = f"{stored} needs a server that stores responses, and this one does not."
            raise RequestError(f"{text} Send the whole conversation as `input`.", stored, "unsupported_parameter")
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        opening = [{"role": "system", "content": self.instructions}] if self.instructions else []
        wanted_format = self.text and self.text.format
        fields = {
            "model": self.model,
            "messages": _messages([*opening, *items]),
            "max_completion_tokens": self.max_output_tokens,
            "tools": list(map(_tool, self.tools or [])),
            "tool_choice": _tool_choice(self.tool_choice) if isinstance(self.tool_choice, dict) else self.tool_choice,
            "response_format": {"type": wanted_format.get("type"), "json_schema": wanted_format}
            if wanted_format
            else None,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
            "logprobs": "message.output_text.logprobs" in (self.include or []) or None,
            "n": 1,
        }
        try:
            return ChatRequest.model_validate(
                extra | {name: value for name, value in fields.items() if value is not None}
            )
        except ValidationError as error:
            first = error.errors()[0]
            raise RequestError(f"{first['loc'][0]}: {first['msg']}.", str(first["loc"][0])) from None


def _messages(items: list[Json]) -> list[Json]:
    """The items of one turn of the assistant become one message, and so do the system's and the developer's."""
    messages: list[Json] = []
    for item in items:
        message = _message(item)
        last = messages[-1] if messages else {}
        is_same_turn = last.get("role") == message["role"] in ("assistant", "system")
        if not is_same_turn:
            messages.append(message)
            continue
        for key, value in message.items():
            if key == "tool_calls":
                last[key] = [*last.get(key, []), *value]
            elif key != "role":
                last[key] = "\n\n".join(filter(None, [last.get(key), value]))
    return messages


def _message(item: Json) -> Json:
    match item.get("type") or "message":
        case "message":
            role = item.get("role")
            return {"role": "system" if role == "developer" else role, "content": _text(item.get("content"))}
        case "reasoning":
            thinking = _text(item.get("content") or item.get("summary") or "")
            return {"role": "assistant", "content": "", "reasoning_content": thinking}
        case "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            return {"role": "assistant", "content": "", "tool_calls": [call]}
        case "function_call_output":
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": _text(item.get("output"))}
    known = "message, reasoning, function_call and function_call_output"
    raise RequestError(f"input has an item of type {item['type']!r:.40}. This server takes {known}.", "input")


def _text(content: Any) -> str:
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    for part in parts:
        if not (isinstance(part, dict) and part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str)):
            raise RequestError("input has an item whose content is not text. This model reads only text.", "input")
    return "".join(part["text"] for part in parts)


def _tool(tool: Any) -> Any:
    if not isinstance(tool, dict) or tool.get("type") != "function" or "function" in tool:
        return tool
    return {"function": {key: tool[key] for key in ("name", "description", "parameters") if key in tool}}


def _tool_choice(choice: Json) -> Any:
    if choice.get("type") == "allowed_tools" and isinstance(tools := choice.get("tools"), list):
        return {"allowed_tools": {"mode": choice.get("mode", "auto"), "tools": list(map(_tool, tools))}}
    return _tool(choice)
