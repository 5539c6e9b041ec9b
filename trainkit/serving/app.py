"""The FastAPI apps of a head, and of a worker that listens on a port."""

import time
from pathlib import Path

from fastapi import FastAPI, Request
from starlette.responses import Response

from trainkit.serving.access import ApiKeys, node_rules
from trainkit.serving.cluster.head import Head
from trainkit.serving.cluster.testmodel import add_node_routes
from trainkit.serving.cluster.worker import Worker
from trainkit.serving.loading import Options
from trainkit.serving.openai.errors import RequestError, error_response
from trainkit.serving.served_model import ServedModel
from trainkit.web.address import Address
from trainkit.web.app import new_app, page, reply
from trainkit.web.guard import Rules, caller_of

STATIC = Path(__file__).parent / "static"


def head_app(
    model: ServedModel | None,
    options: Options,
    address: Address,
    token: str,
    name: str,
    api_keys: ApiKeys | None = None,
) -> FastAPI:
    """With no model, the head serves only the JSON routes and the test model."""
    app = _node_app("trainkit head", address, node_rules(token, api_keys))
    head = Head(name, token, options.memory, options.timeout, model.balancer if model else None)
    head.add_routes(app)
    if model:
        model.add_routes(app)

    @app.exception_handler(RequestError)
    async def refuse(_: Request, error: RequestError) -> Response:
        return error_response(error)

    @app.get("/summary", include_in_schema=False)
    async def summary(request: Request) -> Response:
        """What the page needs for its chat or form. An API key opens this, so it says nothing of the nodes."""
        description = model.describe() if model else None
        return reply({"role": "head", "holds": caller_of(request).holds, "model": description, **head.readiness()})

    @app.get("/api/cluster", include_in_schema=False)
    async def cluster_status() -> Response:
        return reply(
            {
                "model": model.describe() if model else None,
                "url": address.urls[0],
                "time": time.time(),
                "max_requests": options.max_requests,
                **(model.activity() if model else {"running": 0, "open": 0}),
                **head.describe(),
            }
        )

    return app


def worker_app(worker: Worker, address: Address, token: str) -> FastAPI:
    app = _node_app("trainkit worker", address, node_rules(token, None))
    add_node_routes(app, lambda: {"node_id": worker.name, "role": "worker", "workers": 0, **worker.status()})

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
