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
from trainkit.serving.loading import TextGenerator
from trainkit.serving.openai.schemas import Count, GenerationRequest, RequestError, TopCount, check_size
from trainkit.serving.openai.tool_calls import CallFormat, CallParser, Json
from trainkit.serving.reply import Reply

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

    def read(self, generator: TextGenerator, prompter: ChatPrompter | None, form: CallFormat) -> list[Reply]:
        if prompter is None:
            raise RequestError(
                f"{generator.name} has no chat template: it only continues text. Use /v1/completions.", "messages"
            )
        limits = (self.max_completion_tokens, self.max_tokens, DEFAULT_MAX_TOKENS)
        logprobs = self.top_logprobs or 0 if self.logprobs or self.top_logprobs else None
        settings = self.settings(generator, next(one for one in limits if one is not None), logprobs)
        text = self._prompt(generator, prompter)
        if required := self._required():
            grammar = self.grammar(generator, "json_schema", form.schema(required), "tool_choice")
            text, settings = text + form.opening, replace(settings, grammar=grammar)
        check_size(len(text), generator, "messages")
        return self.replies(generator, [prompter.encode(text)], settings, "messages")

    def call_parser(self, form: CallFormat) -> CallParser | None:
        if not (functions := self._offered()):
            return None
        most = 1 if self.parallel_tool_calls is False else None
        return CallParser(form, {one["name"] for one in functions}, most, is_required=bool(self._required()))

    def _offered(self) -> list[Json]:
        tools = [] if self.tool_choice == "none" else self.tools or []
        return [tool.function.model_dump(exclude_none=True) for tool in tools if tool.function]

    def _required(self) -> list[Json]:
        """The functions of which one must be called."""
        if self.tool_choice in (None, "none", "auto"):
            return []
        name = (
            self.tool_choice.function and self.tool_choice.function.name if isinstance(self.tool_choice, Tool) else ""
        )
        if not (functions := [one for one in self._offered() if name in ("", one["name"])]):
            offered = join_names([one["name"] for one in self._offered()], 12) or "none"
            text = f"tool_choice requires a call to {name or 'a tool'!s:.100}, and `tools` has no such function."
            raise RequestError(f"{text} It has: {offered}.", "tool_choice")
        return functions

    def _prompt(self, generator: TextGenerator, prompter: ChatPrompter) -> str:
        """Offered tools are left out if the template cannot render them, or if the context has no room for them."""
        messages = read_messages(self.messages, "The conversation")
        if functions := self._required() or self._offered():
            with suppress(InputError):
                text = self._render(prompter, messages, [{"type": "function", "function": one} for one in functions])
                if text != self._render(prompter, messages, None):
                    check_size(len(text), generator, "tools")
                    if self._required() or len(prompter.encode(text)) < generator.context:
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
        if _END not in (text := prompter.text(marked, tools, variables, for_reply=False)):
            raise RequestError("The chat template leaves out the final message.", "continue_final_message")
        return text[: text.rindex(_END)]
