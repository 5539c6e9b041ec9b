"""The OpenAI API's routes for a language model, and `/metrics`."""

import asyncio
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request
from starlette.responses import Response

from trainkit.base.errors import TrainkitError
from trainkit.data.chat.chat_tokens import ChatPrompter
from trainkit.inference.reply import Reply
from trainkit.serving.engine import AsyncEngine
from trainkit.serving.openai.chat_request import ChatRequest
from trainkit.serving.openai.completion_response import CompletionResponse
from trainkit.serving.openai.errors import RequestError
from trainkit.serving.openai.schemas import CompletionRequest, GenerationRequest, ModelInfo
from trainkit.serving.openai.tool_calls import CallFormat
from trainkit.web.app import reply
from trainkit.web.guard import Caller, caller_of

_RUN_ID = re.compile(r"(.+)_seed\d+_\d{14}.*")


class CompletionService:
    """What the routes share: the model, and the count of the requests that are running or waiting."""

    def __init__(self, model: ModelInfo, engine: AsyncEngine, max_requests: int) -> None:
        self.model = model
        self.engine = engine
        self.open_requests = 0
        self.prompter = ChatPrompter(model.tokenizer, model.prompting) if model.prompting.chat_template else None
        self.call_format = CallFormat.of(self.prompter) if self.prompter else CallFormat()
        self._max_requests = max_requests

    def check_name(self, name: str | None) -> None:
        """Also accepts a model folder's path, and a start of a run's id that has the run's whole name."""
        own = self.model.name
        run = _RUN_ID.fullmatch(own)
        is_run = name and run and own.startswith(name) and name.startswith(run[1])
        if name and not is_run and Path(name).name != Path(own).name:
            raise RequestError(
                f"This server serves {own}, and has no model {name!r:.200}.", "model", "model_not_found", 404
            )

    async def answer(self, request: GenerationRequest, caller: Caller, read: Callable[[], list[Reply]]) -> Response:
        try:
            self.check_name(request.model)
            self._check_load()
            replies = await asyncio.to_thread(read)
            self._check_load()
        except TrainkitError:
            self.engine.metrics.requests.labels("refused").inc()
            raise
        for generated in replies:
            generated.request = replies[0].id
            generated.client = caller
        self.open_requests += 1
        self.engine.submit(replies)
        return CompletionResponse(self.model, self.engine, request, replies, self.call_format, self._close)

    def _close(self, outcome: str) -> None:
        self.open_requests -= 1
        self.engine.metrics.requests.labels(outcome).inc()

    def _check_load(self) -> None:
        if self.open_requests >= self._max_requests:
            text = f"This server takes {self._max_requests} requests at once (--max-requests). Try again shortly."
            raise RequestError(text, None, "rate_limit_exceeded", 429)
        if self.engine.problem:
            raise RequestError(self.engine.problem, None, "model_not_ready", 503)


def model_object(name: str) -> dict[str, Any]:
    """A model as /v1/models lists it."""
    return {"id": name, "object": "model", "created": int(time.time()), "owned_by": "trainkit"}


def add_completions(app: FastAPI, service: CompletionService) -> None:
    model = service.model
    listed = model_object(model.name)

    @app.get("/v1/models")
    async def models() -> Response:
        return reply({"object": "list", "data": [listed]})

    @app.get("/v1/models/{name:path}")
    async def named_model(name: str) -> Response:
        service.check_name(name)
        return reply(listed)

    @app.post("/v1/completions")
    async def complete(request: CompletionRequest, http: Request) -> Response:
        return await service.answer(request, caller_of(http), lambda: request.read(model))

    @app.post("/v1/chat/completions")
    async def chat(request: ChatRequest, http: Request) -> Response:
        return await service.answer(
            request, caller_of(http), lambda: request.read(model, service.prompter, service.call_format)
        )

    @app.post("/v1/responses", include_in_schema=False)
    async def responses() -> Response:
        text = "This server has no Responses API. Use /v1/chat/completions: client.chat.completions.create(...)."
        raise RequestError(text, None, "unsupported_endpoint", 404)

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(service.engine.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")
