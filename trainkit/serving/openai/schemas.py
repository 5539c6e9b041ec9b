"""The OpenAI API's request schemas. An unsupported field that would change the reply is refused."""

import json
import secrets
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from trainkit.base.errors import InputError
from trainkit.inference.sampling import Sampling
from trainkit.serving.grammar import Grammar, compile_grammar
from trainkit.serving.loading import TextGenerator
from trainkit.serving.reply import Reply, Settings

MAX_TOKENS = 32_768  # of one reply
MAX_REPLIES = 256  # of one request: its prompts times `n`
MAX_REQUEST_TOKENS = 16 * MAX_TOKENS  # that all of them may generate
MAX_LOGPROBS = 20

# Fields of OpenAI, vLLM and llama.cpp that are not supported, each with the values at which it has no effect.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["best_of", "repetition_penalty", "repeat_penalty", "typical_p", "length_penalty"], (1,)),
    **dict.fromkeys(["min_p", "top_a", "mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"], (0,)),
    **dict.fromkeys(["use_beam_search", "include_stop_str_in_output", "echo", "n_probs", "top_logprobs"], (False,)),
    **dict.fromkeys(["functions", "documents", "bad_words", "allowed_token_ids"], ([],)),
    **dict.fromkeys(["suffix", "grammar", "guided_grammar", "chat_template"], ("",)),
    **dict.fromkeys(["audio", "web_search_options", "structured_outputs", "json_schema", "prompt_logprobs"], ()),
    **dict.fromkeys(["truncate_prompt_tokens", "prompt_embeds", "logits_processors", "n_predict"], ()),
    "tools": ([],),  # on /v1/completions
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
}


class RequestError(InputError):
    def __init__(self, text: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(text)
        self.param, self.code, self.status = param, code, status


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class NamedSchema(BaseModel):
    content: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


_Stop = Annotated[str, Field(max_length=1000)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=0, le=MAX_TOKENS)]
TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class GenerationRequest(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str | None = None
    max_tokens: Count | None = None
    min_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, le=2**31)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MAX_REPLIES)] | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    stop_token_ids: Annotated[list[int], Field(max_length=1000)] | None = None
    ignore_eos: bool | None = None
    response_format: ResponseFormat | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Field(min_length=1)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    def settings(self, generator: TextGenerator, max_tokens: int, logprobs: int | None) -> Settings:
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED and not _has_no_effect(value, _UNSUPPORTED[name]):
                raise unsupported(f"{name} is not supported by this server. Leave it out.", name)
        _check_ids(list(self.logit_bias or {}), generator, "logit_bias")
        _check_ids(self.stop_token_ids or [], generator, "stop_token_ids")
        temperature = 0 if self.top_p == 0 else 1.0 if self.temperature is None else self.temperature
        seed, top_k = secrets.randbits(62) if self.seed is None else self.seed, max(0, self.top_k or 0) or None
        penalties = self.frequency_penalty or 0, self.presence_penalty or 0
        sampling = Sampling(temperature, top_k, self.top_p or 1.0, seed, *penalties, self.logit_bias or {})
        strings = [self.stop] if isinstance(self.stop, str) else self.stop or []
        tokens = [*([] if self.ignore_eos else generator.prompting.stop_tokens), *(self.stop_token_ids or [])]
        return Settings(max_tokens, sampling, strings, tokens, self.min_tokens or 0, self._format(generator), logprobs)

    def replies(
        self, generator: TextGenerator, prompts: list[list[int]], settings: Settings, param: str
    ) -> list[Reply]:
        count, request = len(prompts) * (self.n or 1), object()
        if count > MAX_REPLIES or count * settings.max_tokens > MAX_REQUEST_TOKENS:
            text = f"One request may ask for {MAX_REPLIES} replies at most, of {MAX_REQUEST_TOKENS:,} tokens in all."
            raise RequestError(text, "n")
        if (longest := max(map(len, prompts))) > generator.context:
            raise too_long(f"{longest:,}", generator, param)
        replies = []
        for prompt in prompts:
            _check_ids(prompt, generator, param)
            room = settings.max_tokens if generator.slides else generator.context + 1 - len(prompt)
            for number in range(self.n or 1):
                sampling = replace(settings.sampling, seed=settings.sampling.seed + number)
                own = replace(settings, max_tokens=min(settings.max_tokens, room), sampling=sampling)
                replies.append(Reply(generator, prompt, own, request))
        return replies

    def grammar(self, generator: TextGenerator, kind: str, source: Any, field: str) -> Grammar:
        if self.min_tokens or self.ignore_eos:
            raise unsupported(f"{field} decides where a reply ends. Leave out min_tokens and ignore_eos.", field)
        try:
            return compile_grammar(generator.tokenizer, generator.prompting.stop_tokens, kind, source, field)
        except InputError as error:
            raise RequestError(str(error), field) from None

    def _format(self, generator: TextGenerator) -> Grammar | None:
        wanted, schema = self.response_format, None
        if wanted and wanted.type != "text":
            if wanted.type == "json_schema" and not wanted.json_schema:
                raise RequestError('response_format needs "json_schema": {"schema": ...}.', "response_format")
            schema = json.dumps((wanted.json_schema or NamedSchema()).content)
        formats = [
            ("json_schema", schema, "response_format"),
            ("json_schema", self.guided_json, "guided_json"),
            ("regex", self.guided_regex, "guided_regex"),
            ("choice", self.guided_choice, "guided_choice"),
        ]
        if len(given := [one for one in formats if one[1] is not None]) > 1:
            raise RequestError(f"Give only one of {given[0][2]} and {given[1][2]}.", given[1][2])
        return self.grammar(generator, *given[0]) if given else None


class CompletionRequest(GenerationRequest):
    prompt: str | list[int] | list[str] | list[list[int]] | None = None
    echo: bool | None = None
    logprobs: TopCount | bool | None = Field(None, union_mode="smart")

    def read(self, generator: TextGenerator) -> list[Reply]:
        given: Any = self.prompt or ""
        listed = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        check_size(sum(map(len, listed)) // len(listed), generator, "prompt")
        prompts = [
            generator.prompting.ids(generator.tokenizer, one or "") if isinstance(one, str) or not one else one
            for one in listed[: MAX_REPLIES + 1]
        ]
        logprobs = None if self.logprobs is None or self.logprobs is False else int(self.logprobs)
        settings = self.settings(generator, 16 if self.max_tokens is None else self.max_tokens, logprobs)
        settings = replace(settings, scores_prompt=bool(self.echo) and logprobs is not None)
        return self.replies(generator, prompts, settings, "prompt")


def unsupported(text: str, param: str) -> RequestError:
    return RequestError(text, param, "unsupported_parameter")


def _check_ids(ids: list[int], generator: TextGenerator, param: str) -> None:
    if invalid := [token for token in ids if not 0 <= token < generator.tokenizer.vocab_size]:
        highest = generator.tokenizer.vocab_size - 1
        raise RequestError(f"{param} holds {invalid[0]}, but the highest token id is {highest}.", param)


def _has_no_effect(value: Any, neutral_values: tuple[Any, ...]) -> bool:
    return value is None or value in neutral_values


def check_size(characters: int, generator: TextGenerator, param: str) -> None:
    """Refuse a prompt that is certainly too long, without tokenizing it."""
    if characters > generator.context * generator.tokenizer.longest_token:
        raise too_long(f"more than {generator.context:,}", generator, param)


def too_long(count: str, generator: TextGenerator, param: str) -> RequestError:
    what, fix = ("conversation", "Shorten it, or start a new chat") if param == "messages" else ("prompt", "Shorten it")
    text = f"The {what} has {count} tokens, and this model's context is {generator.context:,}. {fix}."
    return RequestError(text, param, "context_length_exceeded")
