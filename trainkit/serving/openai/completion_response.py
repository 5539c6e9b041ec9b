"""The OpenAI API's responses to a completion or a chat, whole or as server-sent events."""

import asyncio
import itertools
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from trainkit.base.errors import TrainkitError, explain
from trainkit.inference.reply import Piece, Reply, Score
from trainkit.serving.engine import AsyncEngine
from trainkit.serving.openai.chat_request import ChatRequest
from trainkit.serving.openai.errors import error_body
from trainkit.serving.openai.schemas import GenerationRequest, ModelInfo
from trainkit.serving.openai.tool_calls import CallFormat, Json
from trainkit.web.app import reply as json_response


class _Choice:
    """One reply, as the API words it."""

    def __init__(self, model: ModelInfo, request: GenerationRequest, reply: Reply, call_format: CallFormat) -> None:
        self._reply = reply
        self.calls: list[Json] = []
        self._model = model
        self._request = request
        self._parser = request.call_parser(call_format) if isinstance(request, ChatRequest) else None
        self._offset = 0  # of the next token in the text, in characters

    @property
    def finish_reason(self) -> str | None:
        return "tool_calls" if self.calls else self._reply.finish_reason

    async def pieces(self, engine: AsyncEngine) -> AsyncIterator[Piece]:
        needs_echo = bool(getattr(self._request, "echo", False))
        async for text, scores in engine.pieces(self._reply):
            if needs_echo:  # not earlier, since the prompt is scored by now
                yield self._echo()
                needs_echo = False
            if self._parser:
                text = self._parser.add(text)
            if text or scores:
                yield Piece(text, scores)
        if needs_echo:
            yield self._echo()
        if self._parser:
            text, self.calls = self._parser.finish()
            if text:
                yield Piece(text, [])

    def logprobs(self, scores: list[Score]) -> Json | None:
        if self._reply.settings.logprobs is None:
            return None
        if isinstance(self._request, ChatRequest):
            shown = [score for score in scores if score.token not in self._reply.settings.stop_tokens]
            return {"content": [self._chat_entry(score) for score in shown], "refusal": None}
        tokens = [self._text(score.token) for score in scores]
        *offsets, self._offset = itertools.accumulate(map(len, tokens), initial=self._offset)
        return {
            "tokens": tokens,
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": [None if score.logprob is None else self._by_text(score) for score in scores],
            "text_offset": offsets,
        }

    def _echo(self) -> Piece:
        prompt = self._reply.prompt
        prefix = self._model.prompting.prefix
        hidden = len(prefix) if prompt[:1] == prefix[:1] else 0
        self._offset -= sum(len(self._text(token)) for token in prompt[:hidden])
        return Piece(self._model.tokenizer.decode(prompt[hidden:]), self._reply.prompt_scores)

    def _chat_entry(self, score: Score) -> Json:
        top = [self._entry(token, logprob) for token, logprob in score.top]
        return self._entry(score.token, score.logprob) | {"top_logprobs": top}

    def _text(self, token: int) -> str:
        return self._model.tokenizer.token_bytes(token).decode(errors="replace")

    def _entry(self, token: int, logprob: float | None) -> Json:
        return {
            "token": self._text(token),
            "logprob": logprob,
            "bytes": [*self._model.tokenizer.token_bytes(token)],
        }

    def _by_text(self, score: Score) -> dict[str, Any]:
        """The likeliest tokens and the chosen one. Of two that read alike, the likelier is kept."""
        found: dict[str, Any] = {}
        for token, logprob in [*score.top, (score.token, score.logprob)]:
            found.setdefault(self._text(token), logprob)
        return found


class CompletionResponse(Response):
    """If the client disconnects, its replies are cancelled. `on_end` is told how the request ended."""

    def __init__(
        self,
        model: ModelInfo,
        engine: AsyncEngine,
        request: GenerationRequest,
        replies: list[Reply],
        call_format: CallFormat,
        on_end: Callable[[str], None],
    ) -> None:
        super().__init__()
        self._engine = engine
        self._request = request
        self._replies = replies
        self._on_end = on_end
        self._outcome = "cancelled"
        self._is_chat = isinstance(request, ChatRequest)
        self._choices = [_Choice(model, request, reply, call_format) for reply in replies]
        self._common_fields = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model.name,
            "object": "chat.completion" if self._is_chat else "text_completion",
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def wait_for_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        sending = asyncio.create_task(self._stream(send) if self._request.stream else self._whole(scope, receive, send))
        listening = asyncio.create_task(wait_for_disconnect())
        try:
            await asyncio.wait([sending, listening], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._on_end("failed" if any(reply.error for reply in self._replies) else self._outcome)
            listening.cancel()
            sending.cancel()
            for reply in self._replies:
                if not reply.is_done:
                    reply.fail(TrainkitError("The client has gone."))
        if sending.done() and not sending.cancelled():
            sending.result()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        choices = []
        for index, choice in enumerate(self._choices):
            pieces = [piece async for piece in choice.pieces(self._engine)]
            text = "".join(piece.text for piece in pieces)
            message: Json = {"role": "assistant", "content": text, "refusal": None}
            if choice.calls:
                message |= {"content": text.strip() or None, "tool_calls": choice.calls}
            content = {"message": message} if self._is_chat else {"text": text}
            logprobs = choice.logprobs([score for piece in pieces for score in piece.scores])
            choices.append({"index": index, **content, "logprobs": logprobs, "finish_reason": choice.finish_reason})
        self._outcome = "completed"
        await json_response(self._common_fields | {"choices": choices, "usage": self._usage()})(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        common_fields = self._common_fields | ({"object": "chat.completion.chunk"} if self._is_chat else {})
        headers = [(b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no")]

        async def event(data: Json | str, is_last: bool = False) -> None:
            text = data if isinstance(data, str) else json.dumps(data)
            await send({"type": "http.response.body", "body": f"data: {text}\n\n".encode(), "more_body": not is_last})

        async def chunk(index: int, delta: Json, logprobs: Json | None = None, reason: str | None = None) -> None:
            content = {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}
            choice = {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}
            await event(common_fields | {"choices": [choice]})

        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            for index, choice in enumerate(self._choices):
                if self._is_chat:
                    await chunk(index, {"role": "assistant", "content": ""})
                async for text, scores in choice.pieces(self._engine):
                    await chunk(index, {"content": text}, choice.logprobs(scores))
                for number, call in enumerate(choice.calls):
                    await chunk(index, {"tool_calls": [{"index": number, **call}]})
                await chunk(index, {}, reason=choice.finish_reason)
        except TrainkitError as error:
            return await event(error_body(503, explain(error)), is_last=True)
        if self._request.stream_options and self._request.stream_options.include_usage:
            await event(common_fields | {"choices": [], "usage": self._usage()})
        self._outcome = "completed"
        return await event("[DONE]", is_last=True)

    def _usage(self) -> Json:
        firsts = self._replies[:: self._request.n or 1]  # a prompt counts once, however many replies it has
        prompt = sum(len(reply.prompt) for reply in firsts)
        generated = sum(len(reply.tokens) for reply in self._replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(reply.cached for reply in firsts)},
        }
