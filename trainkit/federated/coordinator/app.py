"""The coordinator's routes. Those that only read what is in memory stay on the event loop, and never wait for a job."""

import collections
import gzip
import os
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from starlette.concurrency import run_in_threadpool
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response, StreamingResponse

from trainkit.base.files import json_object
from trainkit.config.objectives import OBJECTIVES
from trainkit.federated.coordinator.access import Access, Text, check_site
from trainkit.federated.coordinator.browser_routes import add_browser_routes
from trainkit.federated.coordinator.hosted_job import HostedJob
from trainkit.federated.coordinator.registry import Coordinator
from trainkit.federated.coordinator.site_routes import add_site_routes, revoke_site
from trainkit.federated.coordinator.submissions import max_update_bytes
from trainkit.federated.coordinator.turn_routes import add_turn_routes
from trainkit.federated.protocol import shards, tickets
from trainkit.federated.protocol.recipe import recipe_of
from trainkit.federated.protocol.updates import WeightStep, encoded
from trainkit.federated.protocol.wire import Refusal, signed
from trainkit.federated.rounds.job import Job
from trainkit.federated.rounds.validator import Validator
from trainkit.web.address import Address
from trainkit.web.app import new_app, page, reply
from trainkit.web.framing import pack_header
from trainkit.web.guard import Rules
from trainkit.web.secrets import matches

STATIC = Path(__file__).parents[1] / "browser" / "static"
MAX_SUBMIT = 64 << 20  # bytes, or more if the job's own weights are larger
CHUNK = 1 << 20  # bytes sent at a time, so that concurrent downloads do not each copy the weights


def coordinator_app(
    coordinator: Coordinator, address: Address, secret: str, admin_key: str, runtime_folder: Path | None = None
) -> FastAPI:
    """`runtime_folder` holds onnxruntime-web, which is otherwise downloaded when a tab first needs it."""

    def max_body(path: str) -> int:
        if not path.endswith("/submit"):
            return 1 << 20
        hosted = coordinator.jobs.get(path.split("/")[-2])
        return max(MAX_SUBMIT, max_update_bytes(hosted) if hosted else 0)

    rules = Rules(max_body=max_body, any_origin=True, runs_wasm=True, error_body=lambda _, text: {"detail": text})
    app = new_app("trainkit coordinator", address, rules, STATIC)
    allowed = os.environ.get("ALLOWED_ORIGINS", "").replace(",", " ").split()
    if origins := [origin.rstrip("/") for origin in allowed]:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    access = Access(coordinator, secret)
    wake = add_turn_routes(app, access)
    add_site_routes(app, access)
    add_browser_routes(app, access, runtime_folder)

    @app.exception_handler(Refusal)
    async def refuse(_: Request, refusal: Refusal) -> Response:
        return rules.refusal(refusal.status, str(refusal))

    def state_of(hosted: HostedJob) -> Response:
        info = hosted.info
        state = {
            "kind": "state",
            "job": info["id"],
            "round": info["round"],
            "status": info["status"],
            "ts": int(time.time()),
        }
        return reply(signed(secret, "state", state))

    async def ticket_in(request: Request, kind: type[tickets.T], job_id: str | None) -> tickets.T:
        body = json_object(await request.body() or b"{}", "The request's body")
        return tickets.checked(secret, body.get("ticket"), body.get("sig"), kind, job_id)

    @app.get("/")
    async def index(accept: Text = None, origin: Text = None, x_admin_key: Text = None) -> Response:
        if "text/html" in (accept or ""):
            return page(STATIC)
        is_owner = matches(x_admin_key, admin_key) or not (address.is_exposed or origin)
        folder = str(coordinator.root) if is_owner else coordinator.root.name
        location = {"persistent": True, "data_dir": folder, "url": address.urls[0]}
        return reply({"ok": True, "jobs": len(coordinator.jobs), **location})

    @app.get("/invite")
    async def invite(job: str = "", x_invite: Text = None) -> Response:
        """`job` is the one that the link names, which may have been deleted."""
        scope = tickets.invite_scope(secret, x_invite, [job, *coordinator.jobs])
        site = tickets.site_in(x_invite)
        if site and scope in coordinator.jobs:
            check_site(coordinator.jobs[scope], site, to_train=False)
        return reply({"job": scope} | ({"site": site.name} if site else {}))

    @app.get("/jobs")
    async def jobs(x_invite: Text = None) -> Response:
        infos = [hosted.info for job_id, hosted in coordinator.jobs.items() if access.may_read(job_id, x_invite)]
        return reply(sorted(infos, key=lambda info: -info["created"]))

    @app.post("/jobs")
    async def create(request: Request) -> Response:
        ticket = await ticket_in(request, tickets.CreateJob, None)
        return state_of(await run_in_threadpool(coordinator.create, ticket))

    @app.get("/jobs/{job_id}")
    async def job(job_id: str, x_invite: Text = None) -> Response:
        return reply(access.job(job_id, x_invite).info)

    @app.get("/jobs/{job_id}/status")
    async def status(job_id: str, x_invite: Text = None) -> Response:
        return state_of(access.job(job_id, x_invite))

    @app.get("/jobs/{job_id}/metrics")
    async def metrics(job_id: str, x_invite: Text = None) -> Response:
        hosted = access.job(job_id, x_invite)
        return reply(_metrics(hosted, await _opened(hosted)))

    @app.get("/jobs/{job_id}/weights")
    async def weights(job_id: str, have: str | None = None, x_invite: Text = None) -> Response:
        hosted = access.job(job_id, x_invite)
        return _streamed(_weights(hosted, await _opened(hosted), have))

    @app.get("/jobs/{job_id}/shards/{number}")
    def shard(job_id: str, number: int, x_invite: Text = None, accept_encoding: Text = None) -> Response:
        hosted = access.job(job_id, x_invite)
        if hosted.info["local_data"]:
            raise Refusal(404, "This job has no shards: its data is at its sites.")
        if not 0 <= number < hosted.info["shards"]:
            raise Refusal(404, f"There is no shard {number}. This job has 0 to {hosted.info['shards'] - 1}.")
        setup = hosted.job.setup
        packed = shards.cut(setup.prepared, setup.config, number).packed()
        if setup.config.job.compress == "sparse" and "gzip" in (accept_encoding or ""):  # it can outweigh the updates
            response = _streamed([memoryview(gzip.compress(packed, compresslevel=6))])
            response.headers.update({"content-encoding": "gzip", "vary": "accept-encoding"})
            return response
        return _streamed([memoryview(packed)])

    @app.get("/jobs/{job_id}/recipe")
    def recipe(job_id: str, x_invite: Text = None) -> Response:
        return reply(_recipe(access.job(job_id, x_invite)))

    @app.get("/jobs/{job_id}/initial")
    def initial(job_id: str, x_invite: Text = None) -> Response:
        setup = access.job(job_id, x_invite).job.setup
        if not OBJECTIVES[setup.config.task_kind].has_reference_model:
            raise Refusal(404, "This job has no reference model.")
        # Such a task's `build_model` gives the pretrained weights at any time.
        _, parts = encoded({"weights": Validator(setup).weights()}, "none")
        return _streamed(parts)

    @app.get("/jobs/{job_id}/frozen")
    def frozen(job_id: str, x_invite: Text = None) -> Response:
        return _streamed(access.job(job_id, x_invite).job.validator.frozen())

    @app.post("/jobs/{job_id}/set_status")
    async def set_status(job_id: str, request: Request) -> Response:
        hosted = coordinator.find(job_id)
        ticket = await ticket_in(request, tickets.SetStatus, job_id)
        await run_in_threadpool(hosted.set_status, ticket.status)
        wake(job_id)
        return state_of(hosted)

    @app.post("/jobs/{job_id}/revoke")
    async def revoke(job_id: str, request: Request) -> Response:
        hosted = coordinator.find(job_id)
        ticket = await ticket_in(request, tickets.Revoke, job_id)
        await run_in_threadpool(revoke_site, hosted, ticket.site, ticket.before)
        wake(job_id)
        return reply({"revoked": ticket.site})

    @app.delete("/jobs/{job_id}")
    def delete(job_id: str, x_admin_key: Text = None) -> Response:
        if not matches(x_admin_key, admin_key):
            raise Refusal(
                401, "Deleting a job needs the header X-Admin-Key, with this coordinator's TRAINKIT_ADMIN_KEY."
            )
        coordinator.delete(job_id)
        return reply({"ok": True})

    return app


async def _opened(hosted: HostedJob) -> Job:
    """A job that is not running may have to load its data, which must not block the event loop."""
    return hosted.running_job or await run_in_threadpool(lambda: hosted.job)


def _weights(hosted: HostedJob, job: Job, have: str | None) -> list[memoryview]:
    """A packed message with the step from the weights whose hash is `have`, or else with the whole weights."""
    state = job.state
    step = job.steps.get(have or "")
    if step is None:
        step = WeightStep(state.round, state.sha256, *encoded({"weights": state.weights}, "none"))
    header = hosted.info | {
        "round": step.round,
        "val_loss": state.val_loss,
        "sha256": step.sha256,
        "shapes": [tensor.shape for tensor in job.spec.tensors],
        "form": step.form,
    }
    if state.calibration and step.sha256 == state.sha256:
        header["calibration"] = state.calibration
    return [memoryview(pack_header(header)), *step.parts]


def _recipe(hosted: HostedJob) -> dict[str, Any]:
    """Files are sent as Latin-1 text, which holds any bytes."""
    job = hosted.job
    names = [name for name in hosted.run.manifest["copies"] if name.startswith("code/")]
    code = {name.removeprefix("code/"): (hosted.run.dir / name).read_bytes().decode("latin-1") for name in names}
    recipe = recipe_of(job.setup.config, job.setup.assets) | {"id": job.recipe_id, "code": code}
    if job.validator.densities:
        recipe["densities"] = job.validator.densities
    if job.rules.local_data:
        records = {name: hosted.sites.records.get(name, {}) for name in job.rules.sites or []}
        recipe["assets"] = {name: content.decode("latin-1") for name, content in job.setup.assets.files.items()}
        recipe["keys"] = {name: record["key"] for name, record in records.items() if "key" in record}
    return recipe


def _metrics(hosted: HostedJob, job: Job) -> dict[str, Any]:
    info = hosted.info
    records = list(job.history.records)
    accepted = job.state.accepted
    updates = [*(update for record in records for update in record["updates"]), *accepted]
    return {
        "round": info["round"],
        "status": info["status"],
        "chars": hosted.run.manifest["job"]["chars"],
        "start": hosted.start_figures,
        "metrics": [
            {
                "round": record["round"] + 1,
                **{key: record["result"].get(key) for key in ("val_loss", "val_acc")},
                "updates": len(record["updates"]),
                "closed_by": record["closed_by"],
                "ts": record["ts"],
            }
            for record in records
        ],
        "contributors": collections.Counter(str(update["user"]) for update in updates).most_common(100),
        "open_updates": len(accepted),
        "present": hosted.scheduler.present(time.time()),
    }


def _streamed(parts: list[memoryview]) -> Response:
    async def pieces() -> AsyncIterator[bytes]:
        for part in parts:
            for start in range(0, len(part), CHUNK):
                yield bytes(part[start : start + CHUNK])

    headers = {"content-length": str(sum(map(len, parts)))}
    return StreamingResponse(pieces(), headers=headers, media_type="application/octet-stream")
