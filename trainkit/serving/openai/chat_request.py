"""A request to /v1/chat/completions: from its messages and tools to a prompt."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from trainkit.base.console import join_names
from trainkit.base.errors import InputError
from trainkit.data.chat.conversations import read_messages
from trainkit.data.chat.template import Message
from trainkit.serving.openai import reasoning
from trainkit.serving.openai.choice import Choice
from trainkit.serving.openai.errors import RequestError
from trainkit.serving.openai.model_info import ModelInfo
from trainkit.serving.openai.plain_tools import with_calls_as_text, with_tools_described
from trainkit.serving.openai.schemas import Count, GenerationRequest, TopCount, check_size
from trainkit.serving.openai.tool_calls import CallParser, Json

DEFAULT_MAX_TOKENS = 1024
_END = "\0end\0"


class Function(BaseModel):
    model_config = ConfigDict(extra="allow")

    name: str
    description: str | None = None
    parameters: Json | None = None


class Tool(BaseModel):
    type: str = "function"
    function: Function | None = None


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool]


class ToolChoice(Tool):
    allowed_tools: AllowedTools | None = None


class ChatRequest(GenerationRequest):
    messages: list[Json]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool | None = None

    def read(self, model: ModelInfo) -> list[Choice]:
        limits = (self.max_completion_tokens, self.max_tokens, DEFAULT_MAX_TOKENS)
        max_tokens = next(limit for limit in limits if limit is not None)
        logprobs = (self.top_logprobs or 0) if self.logprobs or self.top_logprobs else None
        settings = self.settings(model, max_tokens, logprobs)
        functions = self._offered()
        text = self._prompt(model, functions)
        if self._is_call_required:
            grammar = self.grammar(model, "json_schema", model.call_format.schema(functions), "tool_choice")
            settings = replace(settings, grammar=grammar)
        if settings.grammar and reasoning.ends_in_thinking(text):  # a grammar leaves no room for thinking
            text += f"\n{reasoning.CLOSING}\n\n"
        if self._is_call_required:
            text += model.call_format.opening
        check_size(len(text), model, "messages")
        return [
            Choice(
                model,
                reply,
                reasoning_parser=None
                if settings.grammar
                else reasoning.ReasoningParser(reasoning.ends_in_thinking(text)),
                call_parser=self._call_parser(model, functions),
            )
            for reply in self.make_replies(model, [model.prompter.encode(text)], settings, "messages")
        ]

    @property
    def _is_call_required(self) -> bool:
        if not isinstance(self.tool_choice, ToolChoice):
            return self.tool_choice == "required"
        return not self.tool_choice.allowed_tools or self.tool_choice.allowed_tools.mode == "required"

    def _call_parser(self, model: ModelInfo, functions: list[Json]) -> CallParser | None:
        names = {function["name"] for function in functions}
        most = 1 if self.parallel_tool_calls is False else None
        return CallParser(model.call_format, names, most, self._is_call_required) if names else None

    def _offered(self) -> list[Json]:
        """The functions that the model may call."""
        choice = self.tool_choice
        functions = [] if choice == "none" else _functions(self.tools or [], "tools")
        names = [function.name for function in functions]
        wanted = names
        if isinstance(choice, ToolChoice):
            chosen = choice.allowed_tools.tools if choice.allowed_tools else [choice]
            wanted = [function.name for function in _functions(chosen, "tool_choice")]
        if missing := [name for name in wanted if name not in names]:
            text = f"tool_choice asks for a call to {missing[0]:.100}, and `tools` has no such function."
            raise RequestError(f"{text} It has: {join_names(names, 12) or 'none'}.", "tool_choice")
        if self._is_call_required and not wanted:
            raise RequestError(
                "tool_choice requires a call, and no tool is offered. Add one to `tools`.", "tool_choice"
            )
        return [function.model_dump(exclude_none=True) for function in functions if function.name in wanted]

    def _prompt(self, model: ModelInfo, functions: list[Json]) -> str:
        messages = read_messages(list(map(_from_client, self.messages)), "The conversation")
        if not model.call_format.is_in_template:
            messages = with_calls_as_text(messages)
        without_tools = self._render(model, messages, None)
        if not functions:
            return without_tools
        text = without_tools
        with suppress(InputError):
            text = self._render(model, messages, [{"type": "function", "function": function} for function in functions])
        if text == without_tools:
            text = self._render(model, with_tools_described(messages, functions, self._is_call_required), None)
        if not _fits(text, model) and _fits(without_tools, model):
            raise RequestError(
                f"The tools do not fit into this model's context of {model.context:,} tokens beside the conversation. "
                "Offer fewer, or shorten their descriptions.",
                "tools",
                "context_length_exceeded",
            )
        return text

    def _render(self, model: ModelInfo, messages: list[Message], tools: list[Json] | None) -> str:
        effort = self.reasoning_effort
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        variables |= self.chat_template_kwargs or {}
        if not self.continue_final_message:
            return model.prompter.text(messages, tools, variables, self.add_generation_prompt)
        marked = [*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + _END}]
        text = model.prompter.text(marked, tools, variables, for_reply=False)
        if _END not in text:
            raise RequestError("The chat template leaves out the final message.", "continue_final_message")
        return text[: text.rindex(_END)]


def _functions(tools: Sequence[Tool], param: str) -> list[Function]:
    if other := next((tool for tool in tools if not tool.function), None):
        text = f"{param} has a tool of type {other.type!r:.40}, and this server takes only functions."
        if other.type == "function":
            text = f'A tool in {param} should have the form {{"type": "function", "function": {{"name": ...}}}}.'
        raise RequestError(text, param, "unsupported_parameter")
    return [tool.function for tool in tools if tool.function]


def _fits(text: str, model: ModelInfo) -> bool:
    is_short = len(text) <= model.context * model.tokenizer.longest_token
    return is_short and len(model.prompter.encode(text)) < model.context


def _from_client(message: Json) -> Json:
    """A client sends back what a model wrote: its thinking under either name, and calls that may not be valid JSON."""
    if message.get("reasoning") and not message.get("reasoning_content"):
        message = message | {"reasoning_content": message["reasoning"]}
    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(_with_object_arguments, calls))} if isinstance(calls, list) else message


def _with_object_arguments(call: Any) -> Any:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(text := function.get("arguments"), str) or not text.strip():
        return call
    with suppress(ValueError, RecursionError):
        if isinstance(json.loads(text), dict):
            return call
    return call | {"function": function | {"arguments": {"invalid_json": text}}}
