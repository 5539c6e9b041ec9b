"""The routes from which a tab gets a job's gradient graph and onnxruntime-web."""

import gzip
from functools import cache
from pathlib import Path

from fastapi import FastAPI
from starlette.responses import FileResponse, Response

from trainkit.federated.browser import onnxruntime_web
from trainkit.federated.browser.graph_cache import GRAPH, GraphCache
from trainkit.federated.coordinator.access import Access, Text
from trainkit.federated.protocol.wire import Refusal
from trainkit.web.app import reply


def add_browser_routes(app: FastAPI, access: Access, runtime_folder: Path | None) -> None:
    graphs = GraphCache(runtime_folder)
    zipped = cache(lambda path: gzip.compress(path.read_bytes(), compresslevel=6))

    @app.get("/jobs/{job_id}/browser")
    def browser(job_id: str, x_invite: Text = None) -> Response:
        preparation = graphs.of(access.job(job_id, x_invite).job)
        return reply({"state": preparation.state, "reason": preparation.reason, "graph": preparation.graph})

    @app.get("/jobs/{job_id}/graph")
    def graph(job_id: str, x_invite: Text = None) -> Response:
        preparation = graphs.of(access.job(job_id, x_invite).job)
        if preparation.folder is None:
            raise Refusal(404, preparation.reason or "The graph is not ready yet.")
        return FileResponse(preparation.folder / GRAPH, media_type="application/octet-stream")

    @app.get("/runtime/{name}", include_in_schema=False)
    def runtime_file(name: str, accept_encoding: Text = None) -> Response:
        if name not in onnxruntime_web.FILES or graphs.runtime_folder is None:
            raise Refusal(404, "There is no such file.")
        path = graphs.runtime_folder / name
        headers = {"cache-control": "max-age=86400", "vary": "accept-encoding"}
        if "gzip" not in (accept_encoding or ""):
            return FileResponse(path, headers=headers, media_type=onnxruntime_web.FILES[name])
        return Response(
            zipped(path), headers=headers | {"content-encoding": "gzip"}, media_type=onnxruntime_web.FILES[name]
        )
