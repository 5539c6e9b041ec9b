"""The OpenAI API's request schemas. An unsupported field that would change the reply is refused."""

import difflib
import json
import secrets
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from trainkit.base.errors import InputError
from trainkit.inference.grammar import Grammar, compile_grammar
from trainkit.inference.reply import Reply, Settings
from trainkit.inference.sampling import Sampling, model_sampling
from trainkit.serving.openai.choice import Choice
from trainkit.serving.openai.errors import RequestError
from trainkit.serving.openai.model_info import ModelInfo

MAX_TOKENS = 32_768  # of one reply
MAX_REPLIES = 256  # of one request: its prompts times `n`
MAX_REQUEST_TOKENS = 16 * MAX_TOKENS  # that all of them may generate
MAX_LOGPROBS = 20

# Unsupported fields of OpenAI, vLLM, llama.cpp and transformers, each with the values at which it has no effect.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["best_of", "typical_p", "length_penalty"], (1,)),
    **dict.fromkeys(["top_a", "mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"], (0,)),
    **dict.fromkeys(["no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"], (0,)),
    **dict.fromkeys(["num_beams", "num_return_sequences"], (1,)),
    **dict.fromkeys(["use_beam_search", "include_stop_str_in_output", "echo", "n_probs", "top_logprobs"], (False,)),
    **dict.fromkeys(["functions", "documents", "bad_words", "allowed_token_ids"], ([],)),
    **dict.fromkeys(["suffix", "grammar", "guided_grammar", "chat_template"], ("",)),
    **dict.fromkeys(["audio", "web_search_options", "structured_outputs", "json_schema", "prompt_logprobs"], ()),
    **dict.fromkeys(["truncate_prompt_tokens", "prompt_embeds", "logits_processors", "n_predict"], ()),
    "tools": ([],),  # on /v1/completions
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
}
_OTHER_NAMES = {"max_output_tokens": "max_tokens", "max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}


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
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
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

    def settings(self, model: ModelInfo, max_tokens: int, logprobs: int | None) -> Settings:
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED and not _has_no_effect(value, _UNSUPPORTED[name]):
                raise _unsupported(f"{name} is not supported by this server. Leave it out.", name)
            near = difflib.get_close_matches(name[:100], type(self).model_fields, 1, cutoff=0.88)
            if value is not None and (meant := _OTHER_NAMES.get(name, "".join(near))):
                raise _unsupported(f"There is no field {name!r:.100}. Did you mean {meant}?", meant)
        _check_ids(list(self.logit_bias or {}), model, "logit_bias")
        _check_ids(self.stop_token_ids or [], model, "stop_token_ids")
        stop_tokens = [] if self.ignore_eos else model.prompting.stop_tokens
        return Settings(
            max_tokens,
            self._sampling(model),
            stop_tokens=[*stop_tokens, *(self.stop_token_ids or [])],
            suppressed=model.prompting.never,
            slides=model.slides,
            stop_strings=[self.stop] if isinstance(self.stop, str) else self.stop or [],
            min_tokens=self.min_tokens or 0,
            grammar=self._format(model),
            logprobs=logprobs,
            adapter=model.adapter,
        )

    def make_replies(self, model: ModelInfo, prompts: list[list[int]], settings: Settings, param: str) -> list[Reply]:
        count = len(prompts) * (self.n or 1)
        if count > MAX_REPLIES or count * settings.max_tokens > MAX_REQUEST_TOKENS:
            text = f"One request may ask for {MAX_REPLIES} replies at most, of {MAX_REQUEST_TOKENS:,} tokens in all."
            raise RequestError(text, "n")
        longest = max(map(len, prompts))
        if longest > model.context:
            raise _too_long(f"{longest:,}", model, param)
        replies = []
        for prompt in prompts:
            _check_ids(prompt, model, param)
            for number in range(self.n or 1):
                sampling = replace(settings.sampling, seed=settings.sampling.seed + number)
                replies.append(Reply(prompt, replace(settings, sampling=sampling), model.context, model.tokenizer))
        return replies

    def grammar(self, model: ModelInfo, kind: str, source: Any, field: str) -> Grammar:
        if self.min_tokens or self.ignore_eos:
            raise _unsupported(f"{field} decides where a reply ends. Leave out min_tokens and ignore_eos.", field)
        try:
            return compile_grammar(model.tokenizer, model.prompting.stop_tokens, kind, source, field)
        except InputError as error:
            raise RequestError(str(error), field) from None

    def _sampling(self, model: ModelInfo) -> Sampling:
        given = self.model_dump(include={"temperature", "top_p", "min_p", "repetition_penalty"}, exclude_none=True)
        if self.top_p == 0:
            given |= {"temperature": 0, "top_p": 1}
        if self.top_k is not None:
            given["top_k"] = max(0, self.top_k) or None  # 0 and -1 mean all
        return replace(
            model_sampling(model.prompting.sampling, temperature=1.0),
            **given,
            seed=secrets.randbits(62) if self.seed is None else self.seed,
            frequency_penalty=self.frequency_penalty or 0,
            presence_penalty=self.presence_penalty or 0,
            bias=self.logit_bias or {},
        )

    def _format(self, model: ModelInfo) -> Grammar | None:
        wanted = self.response_format
        schema = None
        if wanted and wanted.type != "text":
            if wanted.type == "json_schema" and not wanted.json_schema:
                raise RequestError('response_format needs "json_schema": {"schema": ...}.', "response_format")
            schema = json.dumps((wanted.json_schema or NamedSchema()).content)
        formats = {
            "response_format": ("json_schema", schema),
            "guided_json": ("json_schema", self.guided_json),
            "guided_regex": ("regex", self.guided_regex),
            "guided_choice": ("choice", self.guided_choice),
        }
        given = [field for field, (_, source) in formats.items() if source is not None]
        if len(given) > 1:
            raise RequestError(f"Give only one of {given[0]} and {given[1]}.", given[1])
        return self.grammar(model, *formats[given[0]], given[0]) if given else None


class CompletionRequest(GenerationRequest):
    prompt: str | list[int] | list[str] | list[list[int]] | None = None
    echo: bool | None = None
    logprobs: TopCount | bool | None = Field(None, union_mode="smart")

    def read(self, model: ModelInfo) -> list[Choice]:
        given: Any = self.prompt or ""
        listed = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        check_size(sum(map(len, listed)) // len(listed), model, "prompt")
        prompts = [
            model.prompting.ids(model.tokenizer, prompt or "") if isinstance(prompt, str) or not prompt else prompt
            for prompt in listed[: MAX_REPLIES + 1]
        ]
        logprobs = None if self.logprobs is None or self.logprobs is False else int(self.logprobs)
        settings = self.settings(model, 16 if self.max_tokens is None else self.max_tokens, logprobs)
        settings = replace(settings, scores_prompt=bool(self.echo) and logprobs is not None)
        return [
            Choice(model, reply, bool(self.echo)) for reply in self.make_replies(model, prompts, settings, "prompt")
        ]


def _unsupported(text: str, param: str) -> RequestError:
    return RequestError(text, param, "unsupported_parameter")


def _check_ids(ids: list[int], model: ModelInfo, param: str) -> None:
    if invalid := [token for token in ids if not 0 <= token < model.tokenizer.vocab_size]:
        highest = model.tokenizer.vocab_size - 1
        raise RequestError(f"{param} holds {invalid[0]}, but the highest token id is {highest}.", param)


def _has_no_effect(value: Any, neutral_values: tuple[Any, ...]) -> bool:
    return value is None or value in neutral_values


def check_size(characters: int, model: ModelInfo, param: str) -> None:
    """Refuse a prompt that is certainly too long, without tokenizing it."""
    if characters > model.context * model.tokenizer.longest_token:
        raise _too_long(f"more than {model.context:,}", model, param)


def _too_long(count: str, model: ModelInfo, param: str) -> RequestError:
    what = "conversation" if param == "messages" else "prompt"
    fix = "Shorten it, or start a new chat" if param == "messages" else "Shorten it"
    text = f"The {what} has {count} tokens, and this model's context is {model.context:,}. {fix}."
    return RequestError(text, param, "context_length_exceeded")
