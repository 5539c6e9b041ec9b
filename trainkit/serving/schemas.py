"""The OpenAI API's request schemas. An unsupported field that would change the reply is refused."""

import secrets
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from trainkit.base.errors import InputError
from trainkit.data.chat_tokens import ChatPrompter
from trainkit.models.generate import Sampling
from trainkit.serving.replies import Reply
from trainkit.serving.served import TextGenerator

MAX_TOKENS = 32_768  # of one reply
MAX_REPLIES = 16  # of one request: its prompts times `n`
DEFAULT_MAX_TOKENS = {"completion": 16, "chat": 1024}

# Unsupported fields, each with the values at which it has no effect and is accepted.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "logprobs": (False,),
    "top_logprobs": (0,),
    "best_of": (1,),
    "suffix": ("",),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "repetition_penalty": (1,),
    "min_p": (0,),
}


class RequestError(InputError):
    def __init__(self, text: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(text)
        self.param, self.code, self.status = param, code, status


class StreamOptions(BaseModel):
    include_usage: bool | None = None


_Stop = Annotated[str, Field(max_length=1000)]
_Count = Annotated[int, Field(ge=0, le=MAX_TOKENS)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]


class GenerationRequest(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str | None = None
    max_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=1, le=2**31)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MAX_REPLIES)] | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    def replies(self, generator: TextGenerator, prompts: list[list[int]], max_tokens: int, param: str) -> list[Reply]:
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED and not _has_no_effect(value, _UNSUPPORTED[name]):
                raise RequestError(
                    f"{name} is not supported by this server. Leave it out.", name, "unsupported_parameter"
                )
        if len(prompts) * (self.n or 1) > MAX_REPLIES:
            raise RequestError(f"One request may ask for {MAX_REPLIES} replies at most.", "n")
        for ids, name in [*((prompt, param) for prompt in prompts), (list(self.logit_bias or {}), "logit_bias")]:
            if invalid := [token for token in ids if not 0 <= token < generator.tokenizer.vocab_size]:
                raise RequestError(
                    f"{name} holds {invalid[0]}, but the highest token id is {generator.tokenizer.vocab_size - 1}.",
                    name,
                )
        if (longest := max(map(len, prompts))) > generator.context:
            raise too_long(f"{longest:,}", generator, param)
        first_seed = secrets.randbits(62) if self.seed is None else self.seed
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [
            Reply(
                prompt,
                max_tokens if generator.slides else min(max_tokens, generator.context + 1 - len(prompt)),
                self._sampling(first_seed + n),
                stops,
            )
            for prompt in prompts
            for n in range(self.n or 1)
        ]

    def _sampling(self, seed: int) -> Sampling:
        temperature = 0 if self.top_p == 0 else 1.0 if self.temperature is None else self.temperature
        penalties = self.frequency_penalty or 0, self.presence_penalty or 0
        return Sampling(temperature, self.top_k, self.top_p or 1.0, seed, *penalties, self.logit_bias or {})


class CompletionRequest(GenerationRequest):
    prompt: str | list[int] | list[str] | list[list[int]] | None = None
    echo: bool | None = None

    def read(self, generator: TextGenerator) -> list[Reply]:
        given: Any = self.prompt or ""
        listed = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        check_size(sum(map(len, listed)) // len(listed), generator, "prompt")
        prompts = [
            generator.prompting.ids(generator.tokenizer, one or "") if isinstance(one, str) or not one else one
            for one in listed[: MAX_REPLIES + 1]
        ]
        return self.replies(
            generator,
            prompts,
            DEFAULT_MAX_TOKENS["completion"] if self.max_tokens is None else self.max_tokens,
            "prompt",
        )


class ChatRequest(GenerationRequest):
    messages: list[dict[str, Any]]
    max_completion_tokens: _Count | None = None

    def read(self, generator: TextGenerator, prompter: ChatPrompter | None) -> list[Reply]:
        if prompter is None:
            raise RequestError(
                f"{generator.name} has no chat template: it only continues text. Use /v1/completions.", "messages"
            )
        text = prompter.text(self.messages)
        check_size(len(text), generator, "messages")
        max_tokens = next(
            one for one in (self.max_completion_tokens, self.max_tokens, DEFAULT_MAX_TOKENS["chat"]) if one is not None
        )
        return self.replies(generator, [prompter.encode(text)], max_tokens, "messages")


def _has_no_effect(value: Any, neutral_values: tuple[Any, ...]) -> bool:
    """`logprobs: 0` does ask for log-probabilities, although 0 == False in Python."""
    return value is None or any(value is one if one is False else value == one for one in neutral_values)


def check_size(characters: int, generator: TextGenerator, param: str) -> None:
    """Refuse a prompt that is certainly too long, without tokenizing it."""
    if characters > generator.context * generator.tokenizer.longest_token:
        raise too_long(f"more than {generator.context:,}", generator, param)


def too_long(count: str, generator: TextGenerator, param: str) -> RequestError:
    what, fix = ("conversation", "Shorten it, or start a new chat") if param == "messages" else ("prompt", "Shorten it")
    text = f"The {what} has {count} tokens, and this model's context is {generator.context:,}. {fix}."
    return RequestError(text, param, "context_length_exceeded")
