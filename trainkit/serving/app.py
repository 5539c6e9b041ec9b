"""The FastAPI apps of a head, and of a worker that listens on a port."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, WebSocket, WebSocketDisconnect
from pydantic import ValidationError
from starlette.responses import JSONResponse, Response

from trainkit.data.labelled import Processor
from trainkit.data.table.columns import common_shares, example_value, kind_of
from trainkit.data.table.numbers import unambiguous
from trainkit.data.table.table import column_key
from trainkit.serving import speech as transcriptions
from trainkit.serving.access import node_rules
from trainkit.serving.api_keys import ApiKeys
from trainkit.serving.cluster import messages
from trainkit.serving.cluster.balancer import Cluster
from trainkit.serving.cluster.connection import Handshake, WorkerConnection
from trainkit.serving.cluster.http_workers import WorkerRegistry, add_registry_routes
from trainkit.serving.cluster.testmodel import Shards, add_node_routes
from trainkit.serving.cluster.worker import Worker
from trainkit.serving.loading import LayeredModel, Options, Served, TextGenerator
from trainkit.serving.openai.completion_response import error_body
from trainkit.serving.openai.routes import CompletionService, add_completions
from trainkit.serving.openai.schemas import RequestError
from trainkit.serving.predict import add_predict
from trainkit.tasks.supervised import Predictor
from trainkit.tasks.transcribe import Transcriber
from trainkit.web.address import Address
from trainkit.web.app import new_app, page, reply
from trainkit.web.guard import Rules, caller_of

STATIC = Path(__file__).parent / "static"


def head_app(
    model: Served | None, options: Options, address: Address, token: str, name: str, api_keys: ApiKeys | None = None
) -> FastAPI:
    """With no model, the head serves only the JSON routes and the test model."""
    layered = model.network if isinstance(model, TextGenerator) and isinstance(model.network, LayeredModel) else None
    cluster = Cluster(layered, options.memory, options.workers)
    app = _node_app("trainkit head", address, node_rules(token, api_keys))
    registry = WorkerRegistry(cluster, token)
    service = CompletionService(model, cluster, options.max_requests) if isinstance(model, TextGenerator) else None
    add_registry_routes(app, registry)
    add_node_routes(app, Shards(), lambda: {"node_id": name, "role": "head", "workers": len(registry.workers())})
    if service:
        add_completions(app, service)
    if isinstance(model, Predictor):
        add_predict(app, model)
    if isinstance(model, Transcriber):
        transcriptions.add_transcriptions(app, model)

    @app.exception_handler(RequestError)
    async def refuse(_: Request, error: RequestError) -> Response:
        body = error_body(error.status, str(error).encode(errors="replace").decode(), error.param, error.code)
        return JSONResponse(body, error.status, {"retry-after": "1"} if error.status in (429, 503) else None)

    @app.get("/summary", include_in_schema=False)
    async def summary(request: Request) -> Response:
        """What the page needs for its chat or form. An API key opens this, so it says nothing of the nodes."""
        readiness = {"state": cluster.state, "problem": cluster.problem or None}
        return reply({"role": "head", "holds": caller_of(request).holds, "model": _facts(model), **readiness})

    @app.get("/api/cluster", include_in_schema=False)
    async def cluster_status() -> Response:
        load = {
            "running": cluster.running,
            "open": service.open if service else 0,
            "max_requests": options.max_requests,
        }
        test = {"roster": registry.workers(), "test_model": registry.size and registry.size.model_dump()}
        facts = {"model": _facts(model), "url": address.urls[0], "time": time.time()}
        return reply(facts | cluster.describe() | load | test)

    @app.websocket(messages.PATH)
    async def join(socket: WebSocket) -> None:
        with suppress(WebSocketDisconnect, TimeoutError, RuntimeError):
            await socket.accept()
            try:
                handshake = Handshake.model_validate(
                    messages.unpack((await asyncio.wait_for(socket.receive(), 30)).get("bytes"))[0]
                )
            except (messages.BadMessage, ValidationError) as error:
                cause = (
                    str(error) if isinstance(error, messages.BadMessage) else "Its name or its address is not valid."
                )
                await socket.close(messages.REFUSED, cause)
                return
            if refusal := await cluster.refusal_reason(worker := WorkerConnection(socket, handshake, options.timeout)):
                await socket.close(messages.REFUSED, refusal)
            else:
                await cluster.serve_worker(worker)

    return app


def worker_app(worker: Worker, address: Address, token: str) -> FastAPI:
    app = _node_app("trainkit worker", address, node_rules(token, None))
    add_node_routes(app, Shards(), lambda: {"node_id": worker.name, "role": "worker", "workers": 0, **worker.status()})

    @app.get("/summary", include_in_schema=False)
    async def summary(request: Request) -> Response:
        return reply({"role": "worker", "holds": caller_of(request).holds, "model": None})

    return app


def _node_app(title: str, address: Address, rules: Rules) -> FastAPI:
    app = new_app(title, address, rules, STATIC)

    @app.get("/", include_in_schema=False)
    async def index() -> Response:
        return page(STATIC)

    return app


def _facts(model: Served | None) -> dict[str, Any] | None:
    if isinstance(model, Predictor):
        columns = model.processor.columns
        row = {one["name"]: example_value(one) for one in columns}
        fields = _fields(model.processor)
        inputs = {
            "row": row or None,
            "columns": fields or None,
            "image": None if columns else model.processor.preprocessing["shape"],
        }
        outputs = {"labels": model.processor.labels or None, "target": model.config.data.label}
        return {"name": model.name, "step": model.info["step"], **outputs, **inputs}
    if isinstance(model, Transcriber):
        audio = {"longest": model.processor.longest, "language": model.processor.language}
        return {"name": model.name, "step": model.info["step"], "audio": audio}
    if model is None:
        return None
    facts = {"name": model.name, "context": model.context, "has_chat": model.prompting.chat_template is not None}
    if isinstance(model.network, LayeredModel):
        facts |= {"layers": model.network.sizes.layers, "dtype": model.network.spec.dtype}
    return facts


def _fields(processor: Processor) -> list[dict[str, Any]]:
    """The page's form, in the order of the training file. What is typed into it is read as a cell of a file is."""
    by_key = {column["name"]: column for column in processor.columns}
    fields = []
    for name in processor.preprocessing.get("header", by_key):
        column = by_key[column_key(name)]
        example = value if isinstance(value := example_value(column), str) else unambiguous(value)
        about = {"kind": kind_of(column), "unit": column.get("unit"), "example": example}
        fields.append({"name": name, **about, "categories": list(common_shares(column))})
    return fields
