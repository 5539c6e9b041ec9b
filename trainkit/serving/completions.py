"""The OpenAI API's routes and response formats."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from trainkit.base.errors import TrainkitError, explain
from trainkit.data.chat_tokens import ChatPrompter
from trainkit.serving.cluster import Cluster
from trainkit.serving.replies import KVBudget, Reply
from trainkit.serving.schemas import ChatRequest, CompletionRequest, GenerationRequest, RequestError
from trainkit.serving.served import TextGenerator
from trainkit.web.app import reply

Json = dict[str, Any]
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(status: int, text: str, param: str | None = None, code: str | None = None) -> Json:
    kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {
        "error": {
            "message": text,
            "type": kind,
            "param": param,
            "code": code or ("invalid_api_key" if status == 401 else None),
        }
    }


class CompletionService:
    """What the routes share: the model, and the count of the replies that are running or waiting."""

    def __init__(self, generator: TextGenerator, cluster: Cluster, max_requests: int) -> None:
        self.generator, self.cluster, self.max_requests = generator, cluster, max_requests
        self.kv_budget, self.open, self.created = KVBudget(generator.cache_tokens), 0, int(time.time())
        self.prompter = (
            ChatPrompter(generator.tokenizer, generator.prompting) if generator.prompting.chat_template else None
        )

    def check_name(self, name: str | None) -> None:
        """Also accepts a prefix of a run's id, or a model folder's path."""
        own = self.generator.name
        if name and not own.startswith(name) and Path(name).name != Path(own).name:
            raise RequestError(
                f"This server serves {own}, and has no model {name!r:.200}.", "model", "model_not_found", 404
            )

    def check_load(self) -> None:
        if self.open >= self.max_requests:
            text = f"This server takes {self.max_requests} requests at once (--max-requests). Try again shortly."
            raise RequestError(text, None, "rate_limit_exceeded", 429)
        if self.cluster.problem:
            raise RequestError(self.cluster.problem, None, "model_not_ready", 503)


def add_completions(app: FastAPI, service: CompletionService) -> None:
    generator = service.generator
    model_object = {"id": generator.name, "object": "model", "created": service.created, "owned_by": "trainkit"}

    async def answer(request: GenerationRequest, read: Callable[[], list[Reply]]) -> Response:
        service.check_name(request.model)
        service.check_load()
        replies = await asyncio.to_thread(read)
        service.check_load()
        return _CompletionResponse(service, request, replies)

    @app.get("/v1/models")
    async def models() -> Response:
        return reply({"object": "list", "data": [model_object]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_name(name)
        return reply(model_object)

    @app.post("/v1/completions")
    async def complete(request: CompletionRequest) -> Response:
        return await answer(request, lambda: request.read(generator))

    @app.post("/v1/chat/completions")
    async def chat(request: ChatRequest) -> Response:
        return await answer(request, lambda: request.read(generator, service.prompter))


class _CompletionResponse(Response):
    """Generates while it is sent. If the client disconnects, generation is cancelled and its KV caches are freed."""

    def __init__(self, service: CompletionService, request: GenerationRequest, replies: list[Reply]) -> None:
        super().__init__()
        self._service, self._request, self._replies, self._is_chat = (
            service,
            request,
            replies,
            isinstance(request, ChatRequest),
        )
        self._common_fields = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "created": int(time.time()),
        }
        self._common_fields |= {
            "model": service.generator.name,
            "object": "chat.completion" if self._is_chat else "text_completion",
        }
        service.open += 1

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def wait_for_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        generating = asyncio.create_task(
            self._stream(send) if self._request.stream else self._send_whole(scope, receive, send)
        )
        listening = asyncio.create_task(wait_for_disconnect())
        try:
            await asyncio.wait([generating, listening], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._service.open -= 1
            listening.cancel()
            generating.cancel()
        if generating.done() and not generating.cancelled():
            generating.result()

    async def _texts(self, one: Reply) -> AsyncGenerator[str, None]:
        service = self._service
        if getattr(self._request, "echo", None) and not self._is_chat:
            prompt = (
                one.prompt[len(service.generator.prompting.prefix) :]
                if one.prompt[:1] == service.generator.prompting.prefix[:1]
                else one.prompt
            )
            yield service.generator.tokenizer.decode(prompt)
        async with aclosing(one.pieces(service.generator, service.cluster, service.kv_budget)) as pieces:
            async for piece in pieces:
                yield piece

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        choices = []
        for index, one in enumerate(self._replies):
            async with aclosing(self._texts(one)) as texts:
                text = "".join([piece async for piece in texts])
            content = (
                {"message": {"role": "assistant", "content": text, "refusal": None}}
                if self._is_chat
                else {"text": text}
            )
            choices.append({"index": index, **content, "logprobs": None, "finish_reason": one.finish_reason})
        await reply(self._common_fields | {"choices": choices, "usage": self._usage()})(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        common_fields = self._common_fields | ({"object": "chat.completion.chunk"} if self._is_chat else {})
        headers = [(b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no")]

        async def event(data: Json | str, is_last: bool = False) -> None:
            text = data if isinstance(data, str) else json.dumps(data)
            await send({"type": "http.response.body", "body": f"data: {text}\n\n".encode(), "more_body": not is_last})

        async def chunk(index: int, delta: Json, finish_reason: str | None = None) -> None:
            content = {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}
            await event(
                common_fields
                | {"choices": [{"index": index, **content, "logprobs": None, "finish_reason": finish_reason}]}
            )

        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            for index, one in enumerate(self._replies):
                if self._is_chat:
                    await chunk(index, {"role": "assistant", "content": ""})
                async with aclosing(self._texts(one)) as texts:
                    async for piece in texts:
                        await chunk(index, {"content": piece})
                await chunk(index, {}, one.finish_reason)
        except TrainkitError as error:
            return await event(error_body(503, explain(error)), is_last=True)
        if self._request.stream_options and self._request.stream_options.include_usage:
            await event(common_fields | {"choices": [], "usage": self._usage()})
        return await event("[DONE]", is_last=True)

    def _usage(self) -> Json:
        prompt_tokens = sum(len(one.prompt) for one in self._replies[:: self._request.n or 1])
        completion_tokens = sum(one.count for one in self._replies)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }
