"""A request to /v1/chat/completions: from its messages and tools to a prompt."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from trainkit.base.console import join_names
from trainkit.base.errors import InputError
from trainkit.data.chat.chat_tokens import ChatPrompter
from trainkit.data.chat.conversations import read_messages
from trainkit.inference.reply import Reply
from trainkit.serving.openai.errors import RequestError
from trainkit.serving.openai.schemas import Count, GenerationRequest, ModelInfo, TopCount, check_size
from trainkit.serving.openai.tool_calls import CallFormat, CallParser, Json

DEFAULT_MAX_TOKENS = 1024
_END = "\0end\0"


class Function(BaseModel):
    model_config = ConfigDict(extra="allow")

    name: str
    description: str | None = None
    parameters: Json | None = None


class Tool(BaseModel):
    type: str = "function"
    function: Function | None = None  # a tool of another type is for OpenAI's own servers to run


class ChatRequest(GenerationRequest):
    messages: list[Json]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool | None = None

    def read(self, model: ModelInfo, prompter: ChatPrompter | None, call_format: CallFormat) -> list[Reply]:
        if prompter is None:
            raise RequestError(
                f"{model.name} has no chat template: it only continues text. Use /v1/completions.", "messages"
            )
        limits = (self.max_completion_tokens, self.max_tokens, DEFAULT_MAX_TOKENS)
        max_tokens = next(limit for limit in limits if limit is not None)
        logprobs = (self.top_logprobs or 0) if self.logprobs or self.top_logprobs else None
        settings = self.settings(model, max_tokens, logprobs)
        text = self._prompt(model, prompter)
        if required := self._required():
            grammar = self.grammar(model, "json_schema", call_format.schema(required), "tool_choice")
            settings = replace(settings, grammar=grammar)
            text += call_format.opening
        check_size(len(text), model, "messages")
        return self.make_replies(model, [prompter.encode(text)], settings, "messages")

    def call_parser(self, call_format: CallFormat) -> CallParser | None:
        names = {function["name"] for function in self._offered()}
        if not names:
            return None
        most = 1 if self.parallel_tool_calls is False else None
        return CallParser(call_format, names, most, is_required=bool(self._required()))

    def _offered(self) -> list[Json]:
        tools = [] if self.tool_choice == "none" else self.tools or []
        return [tool.function.model_dump(exclude_none=True) for tool in tools if tool.function]

    def _required(self) -> list[Json]:
        """The functions of which one must be called."""
        if self.tool_choice in (None, "none", "auto"):
            return []
        name: str | None = ""  # any
        if isinstance(self.tool_choice, Tool):
            name = self.tool_choice.function.name if self.tool_choice.function else None
        functions = [function for function in self._offered() if name in ("", function["name"])]
        if not functions:
            offered = join_names([function["name"] for function in self._offered()], 12) or "none"
            text = f"tool_choice requires a call to {name or 'a tool'!s:.100}, and `tools` has no such function."
            raise RequestError(f"{text} It has: {offered}.", "tool_choice")
        return functions

    def _prompt(self, model: ModelInfo, prompter: ChatPrompter) -> str:
        """Offered tools are left out if the template cannot render them, or if the context has no room for them."""
        messages = read_messages(self.messages, "The conversation")
        if functions := self._required() or self._offered():
            with suppress(InputError):
                tools = [{"type": "function", "function": function} for function in functions]
                text = self._render(prompter, messages, tools)
                if text != self._render(prompter, messages, None):
                    check_size(len(text), model, "tools")
                    if self._required() or len(prompter.encode(text)) < model.context:
                        return text
        if self._required():  # the model must still be told what it can call
            asked = f"{messages[-1]['content']}\n\nReply with a call, in JSON, to one of: {json.dumps(functions)}"
            messages = [*messages[:-1], {**messages[-1], "content": asked}]
        return self._render(prompter, messages, None)

    def _render(self, prompter: ChatPrompter, messages: list[Any], tools: list[Json] | None) -> str:
        effort = self.reasoning_effort
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        variables |= self.chat_template_kwargs or {}
        if not self.continue_final_message:
            return prompter.text(messages, tools, variables, self.add_generation_prompt)
        marked = [*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + _END}]
        text = prompter.text(marked, tools, variables, for_reply=False)
        if _END not in text:
            raise RequestError("The chat template leaves out the final message.", "continue_final_message")
        return text[: text.rindex(_END)]
