"""The responses of /v1/completions and /v1/chat/completions."""

import json
import secrets
import time
from collections.abc import AsyncIterator

from trainkit.base.errors import InputError, TrainkitError, explain
from trainkit.inference.reply import Score
from trainkit.serving.openai.chat_request import ChatRequest
from trainkit.serving.openai.choice import Choice
from trainkit.serving.openai.errors import error_body
from trainkit.serving.openai.generated_response import GeneratedResponse, Generation
from trainkit.serving.openai.schemas import GenerationRequest
from trainkit.serving.openai.tool_calls import Json


class CompletionResponse(GeneratedResponse):
    def __init__(self, request: GenerationRequest, generation: Generation) -> None:
        super().__init__(generation, bool(request.stream))
        self._request = request
        self._is_chat = isinstance(request, ChatRequest)
        chat_object = "chat.completion.chunk" if request.stream else "chat.completion"
        self._common_fields = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": generation.model.name,
            "object": chat_object if self._is_chat else "text_completion",
        }

    async def whole(self) -> Json:
        choices = []
        for index, choice in enumerate(self.generation.choices):
            deltas = [delta async for delta in choice.deltas(self.generation.engine)]
            text = "".join(delta.text for delta in deltas)
            message: Json = {"role": "assistant", "content": text, "refusal": None}
            message |= _reasoning_fields("".join(delta.reasoning for delta in deltas))
            if choice.calls:
                message |= {"content": text.strip() or None, "tool_calls": choice.calls}
            content = {"message": message} if self._is_chat else {"text": text}
            logprobs = self._logprobs(choice, [score for delta in deltas for score in delta.scores])
            choices.append({"index": index, **content, "logprobs": logprobs, "finish_reason": choice.finish_reason})
        return self._common_fields | {"choices": choices, "usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        for index, choice in enumerate(self.generation.choices):
            if self._is_chat:
                yield self._chunk(index, {"role": "assistant", "content": ""})
            async for text, scores, reasoning in choice.deltas(self.generation.engine):
                delta = _reasoning_fields(reasoning) | ({"content": text} if text or not reasoning else {})
                yield self._chunk(index, delta, self._logprobs(choice, scores))
            for number, call in enumerate(choice.calls):
                yield self._chunk(index, {"tool_calls": [{"index": number, **call}]})
            yield self._chunk(index, {}, reason=choice.finish_reason)
        if self._request.stream_options and self._request.stream_options.include_usage:
            yield _event(self._common_fields | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]"

    def error_event(self, error: TrainkitError) -> str:
        return _event(error_body(400 if isinstance(error, InputError) else 503, explain(error)))

    def _chunk(self, index: int, delta: Json, logprobs: Json | None = None, reason: str | None = None) -> str:
        content = {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}
        choice = {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}
        return _event(self._common_fields | {"choices": [choice]})

    def _logprobs(self, choice: Choice, scores: list[Score]) -> Json | None:
        if choice.reply.settings.logprobs is None:
            return None
        if self._is_chat:
            return {"content": choice.chat_logprobs(scores), "refusal": None}
        return choice.completion_logprobs(scores)

    def _usage(self) -> Json:
        choices = self.generation.choices
        firsts = [choice.reply for choice in choices[:: self._request.n or 1]]  # a prompt counts once
        prompt = sum(len(reply.prompt) for reply in firsts)
        generated = sum(len(choice.reply.tokens) for choice in choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(reply.cached for reply in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(choice.reasoning_tokens for choice in choices)},
        }


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}"


def _reasoning_fields(reasoning: str) -> Json:
    """Clients know the field by vLLM's name or by DeepSeek's."""
    return {"reasoning": reasoning, "reasoning_content": reasoning} if reasoning else {}
