"""The OpenAI API's routes for a language model, and `/metrics`."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request
from starlette.responses import Response

from trainkit.base.errors import TrainkitError
from trainkit.serving.engine import AsyncEngine
from trainkit.serving.openai.chat_request import ChatRequest
from trainkit.serving.openai.completion_response import CompletionResponse
from trainkit.serving.openai.errors import RequestError
from trainkit.serving.openai.generated_response import Generation
from trainkit.serving.openai.model_info import ModelInfo, named
from trainkit.serving.openai.responses_request import ResponsesRequest
from trainkit.serving.openai.responses_response import ResponsesResponse
from trainkit.serving.openai.schemas import CompletionRequest
from trainkit.web.app import reply
from trainkit.web.guard import caller_of


class CompletionService:
    """What the routes share: the models, and the count of the requests that are running or waiting."""

    def __init__(self, models: Sequence[ModelInfo], engine: AsyncEngine, max_requests: int) -> None:
        self.models = models
        self.engine = engine
        self.open_requests = 0
        self._max_requests = max_requests

    async def start(self, request: CompletionRequest | ChatRequest, http: Request) -> Generation:
        try:
            model = named(self.models, request.model)
            self._check_load()
            choices = await asyncio.to_thread(request.read, model)
            self._check_load()
        except TrainkitError:
            self.engine.metrics.requests.labels("refused").inc()
            raise
        for choice in choices:
            choice.reply.request = choices[0].reply.id
            choice.reply.client = caller_of(http)
        self.open_requests += 1
        self.engine.submit(choice.reply for choice in choices)
        return Generation(model, self.engine, choices, self._close)

    def _close(self, outcome: str) -> None:
        self.open_requests -= 1
        self.engine.metrics.requests.labels(outcome).inc()

    def _check_load(self) -> None:
        if self.open_requests >= self._max_requests:
            text = f"This server takes {self._max_requests} requests at once (--max-requests). Try again shortly."
            raise RequestError(text, None, "rate_limit_exceeded", 429)
        if self.engine.problem:
            raise RequestError(self.engine.problem, None, "model_not_ready", 503)


def add_model_list(app: FastAPI, names: list[str]) -> dict[str, dict[str, Any]]:
    """Returns the entries, by name."""
    created = int(time.time())
    listed = {name: {"id": name, "object": "model", "created": created, "owned_by": "trainkit"} for name in names}

    @app.get("/v1/models")
    async def models() -> Response:
        return reply({"object": "list", "data": list(listed.values())})

    return listed


def add_completions(app: FastAPI, service: CompletionService) -> None:
    listed = add_model_list(app, [model.name for model in service.models])

    @app.get("/v1/models/{name:path}")
    async def named_model(name: str) -> Response:
        return reply(listed[named(service.models, name).name])

    @app.post("/v1/completions")
    async def complete(request: CompletionRequest, http: Request) -> Response:
        return CompletionResponse(request, await service.start(request, http))

    @app.post("/v1/chat/completions")
    async def chat(request: ChatRequest, http: Request) -> Response:
        return CompletionResponse(request, await service.start(request, http))

    @app.post("/v1/responses")
    async def responses(request: ResponsesRequest, http: Request) -> Response:
        return ResponsesResponse(request, await service.start(request.as_chat(), http))

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(service.engine.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")
