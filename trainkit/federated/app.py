"""The coordinator's routes. Those that only read what is in memory stay on the event loop, and never wait for a job."""

import asyncio
import collections
import os
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Header, Request
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response, StreamingResponse

from trainkit.base.errors import InputError
from trainkit.base.files import json_object
from trainkit.federated import scheduler, shards, tickets
from trainkit.federated.coordinator import Coordinator
from trainkit.federated.hosted import HostedJob
from trainkit.federated.job import Job, JobState
from trainkit.federated.job_info import recipe_of
from trainkit.federated.scheduler import Turn
from trainkit.federated.volunteer import seed_of
from trainkit.federated.weights import bytes_of, form_of
from trainkit.federated.wire import MAX_HEADER, Refusal, pack_header, signed
from trainkit.models.families import family_of
from trainkit.training.schedules import lr_factor
from trainkit.web.address import Address
from trainkit.web.app import new_app, page, reply
from trainkit.web.guard import Rules
from trainkit.web.secrets import matches

STATIC = Path(__file__).parent / "static"
MAX_SUBMIT = 64 << 20  # bytes, or more if the job's own weights are larger
CHUNK = 1 << 20  # bytes sent at a time, so that concurrent downloads do not each copy the weights

Text = Annotated[str | None, Header()]


class TurnRequest(BaseModel):
    volunteer: str = Field(pattern=r"^[\w-]{1,64}$")  # the id of one process or tab, until it leaves
    user: str = Field("anonymous", min_length=1, max_length=60, pattern=r"^[^\x00-\x1f\x7f-\x9f]+$")
    holds: int | None = None  # the shard that it has already downloaded
    patience: float = Field(0, ge=0, le=20)  # seconds to wait for a turn before answering
    heartbeats: bool = False  # whether it sends them while it holds a turn


class Heartbeat(BaseModel):
    round: int
    task_id: str = Field(max_length=64)
    shard: int = Field(ge=0)


def coordinator_app(coordinator: Coordinator, address: Address, secret: str, admin_key: str) -> FastAPI:
    def max_body(path: str) -> int:
        if not path.endswith("/submit"):
            return 1 << 20
        hosted = coordinator.jobs.get(path.split("/")[-2])
        return max(MAX_SUBMIT, _max_update_bytes(hosted) if hosted else 0)

    rules = Rules(max_body=max_body, any_origin=True, error_body=lambda _, text: {"detail": text})
    app = new_app("trainkit coordinator", address, rules, STATIC)
    origins = [origin.strip().rstrip("/") for origin in (os.environ.get("ALLOWED_ORIGINS") or "*").split(",")]
    app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    changed = collections.defaultdict[str, asyncio.Event](asyncio.Event)  # by job: wakes those who wait for a turn
    one_by_one = asyncio.Lock()

    @app.exception_handler(Refusal)
    async def refuse(_: Request, refusal: Refusal) -> Response:
        return rules.refusal(refusal.status, str(refusal))

    def may_read(hosted: HostedJob, invite: str | None) -> bool:
        return hosted.info["template"] is not None or tickets.is_invited(secret, invite, hosted.info["id"])

    def find_job(job_id: str, invite: str | None, to_train: bool = False) -> HostedJob:
        hosted = coordinator.find(job_id)
        if to_train or not may_read(hosted, invite):
            tickets.invite_scope(secret, invite, [job_id])
        return hosted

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

    def wake(job_id: str) -> None:
        changed.pop(job_id, asyncio.Event()).set()

    @app.get("/")
    async def index(accept: Text = None) -> Response:
        if "text/html" in (accept or ""):
            return page(STATIC)
        place = {"persistent": True, "data_dir": str(coordinator.root), "url": address.urls[0]}
        return reply({"ok": True, "jobs": len(coordinator.jobs), **place})

    @app.get("/invite")
    async def invite(job: str = "", x_invite: Text = None) -> Response:
        """`job` is the one that the link names, which may have been deleted."""
        return reply({"job": tickets.invite_scope(secret, x_invite, [job, *coordinator.jobs])})

    @app.get("/jobs")
    async def jobs(x_invite: Text = None) -> Response:
        infos = [hosted.info for hosted in coordinator.jobs.values() if may_read(hosted, x_invite)]
        return reply(sorted(infos, key=lambda info: -info["created"]))

    @app.post("/jobs")
    async def create(request: Request) -> Response:
        return state_of(await run_in_threadpool(coordinator.create, await ticket_in(request, tickets.CreateJob, None)))

    @app.get("/jobs/{job_id}")
    async def job(job_id: str, x_invite: Text = None) -> Response:
        return reply(find_job(job_id, x_invite).info)

    @app.get("/jobs/{job_id}/status")
    async def status(job_id: str, x_invite: Text = None) -> Response:
        return state_of(find_job(job_id, x_invite))

    @app.get("/jobs/{job_id}/metrics")
    async def metrics(job_id: str, x_invite: Text = None) -> Response:
        hosted = find_job(job_id, x_invite)
        opened = hosted.running_job or await run_in_threadpool(lambda: hosted.job)
        return reply(_metrics(hosted, opened))

    @app.get("/jobs/{job_id}/weights")
    async def weights(job_id: str, have: str | None = None, x_invite: Text = None) -> Response:
        hosted = find_job(job_id, x_invite)
        opened = hosted.running_job or await run_in_threadpool(lambda: hosted.job)
        job_state = opened.job_state
        update = (job_state.last_step if have and have == job_state.previous_sha256 else None) or {
            "weights": job_state.weights
        }
        header = hosted.info | {
            "round": job_state.round,
            "val_loss": job_state.state.metrics["val_loss"],
            "sha256": job_state.sha256,
        }
        header |= {"shapes": [part.shape for part in opened.layout.parts], "form": form_of(update)}
        return _streamed([memoryview(pack_header(header)), *bytes_of(update)])

    @app.get("/jobs/{job_id}/shards/{number}")
    def shard(job_id: str, number: int, x_invite: Text = None) -> Response:
        hosted = find_job(job_id, x_invite)
        if not 0 <= number < hosted.info["shards"]:
            raise Refusal(404, f"There is no shard {number}. This job has 0 to {hosted.info['shards'] - 1}.")
        return _streamed([memoryview(shards.cut(hosted.job.setup.prepared, hosted.job.setup.config, number).packed())])

    @app.get("/jobs/{job_id}/recipe")
    def recipe(job_id: str, x_invite: Text = None) -> Response:
        opened = (hosted := find_job(job_id, x_invite)).job
        names = [name for name in hosted.run.manifest["copies"] if name.startswith("code/")]
        code = {name.removeprefix("code/"): (hosted.run.dir / name).read_bytes().decode("latin-1") for name in names}
        return reply(recipe_of(opened.setup) | {"id": opened.recipe_id, "code": code})

    @app.get("/jobs/{job_id}/frozen")
    def frozen(job_id: str, x_invite: Text = None) -> Response:
        return _streamed(find_job(job_id, x_invite).job.frozen)

    @app.post("/jobs/{job_id}/turns")
    async def turn(job_id: str, turn_request: TurnRequest, request: Request, x_invite: Text = None) -> Response:
        deadline = time.monotonic() + turn_request.patience
        while True:
            hosted = find_job(job_id, x_invite, to_train=True)
            info, wait_reason = hosted.info, f"The job is {hosted.info['status']}."
            if opened := hosted.running_job:
                job_state = opened.job_state
                offer = hosted.scheduler.assign(
                    opened, job_state, turn_request.volunteer, turn_request.holds, time.time(), turn_request.heartbeats
                )
                if isinstance(offer, Turn):
                    return reply(_turn(secret, job_id, opened, job_state, turn_request, offer))
                wait_reason = offer
            if info["status"] in ("running", "paused") and (left := deadline - time.monotonic()) > 0:
                with suppress(TimeoutError):
                    await asyncio.wait_for(changed[job_id].wait(), min(left, 1))  # deadlines and commands set no event
                async with one_by_one:  # so that many waiters woken together do not delay other requests
                    await asyncio.sleep(0)
                if not await request.is_disconnected():
                    continue
            return reply({"status": info["status"], "round": info["round"], "wait": wait_reason})

    @app.post("/jobs/{job_id}/turns/{volunteer}/heartbeat")
    async def heartbeat(job_id: str, volunteer: str, beat: Heartbeat, x_invite: Text = None) -> Response:
        hosted = find_job(job_id, x_invite, to_train=True)
        if (opened := hosted.running_job) and (job_state := opened.job_state).round == beat.round:
            hosted.scheduler.heartbeat(job_state, volunteer, beat.task_id, beat.shard, time.time())
        return reply({"ok": True})

    @app.delete("/jobs/{job_id}/turns/{volunteer}")
    async def leave(job_id: str, volunteer: str, x_invite: Text = None) -> Response:
        find_job(job_id, x_invite, to_train=True).scheduler.leave(volunteer, time.time())
        wake(job_id)
        return reply({"ok": True})

    @app.post("/jobs/{job_id}/submit")
    async def submit(job_id: str, request: Request, x_ticket: Text = None, x_sig: Text = None) -> Response:
        hosted = coordinator.find(job_id)
        ticket = tickets.checked(secret, _header_ticket(x_ticket), x_sig, tickets.TaskTicket, job_id)
        message, max_bytes = bytearray(), _max_update_bytes(hosted)
        async for chunk in request.stream():  # what is beyond a valid update's size is counted by the guard, not stored
            message += chunk if len(message) <= max_bytes else b""
        if ticket.dealt:
            hosted.scheduler.record_duration(ticket.dealt.volunteer, time.time())
        receipt = None
        try:
            receipt = await run_in_threadpool(hosted.submit, ticket, message)
            return reply(signed(secret, "receipt", receipt))
        finally:
            if receipt is None or receipt["new_round"] != receipt["round"]:  # only then does a turn become free
                wake(job_id)

    @app.post("/jobs/{job_id}/set_status")
    async def set_status(job_id: str, request: Request) -> Response:
        hosted = coordinator.find(job_id)
        await run_in_threadpool(hosted.set_status, (await ticket_in(request, tickets.SetStatus, job_id)).status)
        wake(job_id)
        return state_of(hosted)

    @app.delete("/jobs/{job_id}")
    def delete(job_id: str, x_admin_key: Text = None) -> Response:
        if not matches(x_admin_key, admin_key):
            raise Refusal(
                401, "Deleting a job needs the header X-Admin-Key, with this coordinator's TRAINKIT_ADMIN_KEY."
            )
        coordinator.delete(job_id)
        return reply({"ok": True})

    return app


def _max_update_bytes(hosted: HostedJob) -> int:
    return 4 + MAX_HEADER + 4 * hosted.size


def _header_ticket(text: str | None) -> dict[str, Any] | None:
    """Headers arrive as Latin-1. A browser sends a name that way, and other clients send UTF-8."""
    with suppress(UnicodeError):
        text = (text or "").encode("latin-1").decode()
    with suppress(InputError):
        return json_object(text or "", "X-Ticket")
    return None


def _turn(
    secret: str, job_id: str, job: Job, job_state: JobState, turn_request: TurnRequest, turn: Turn
) -> dict[str, Any]:
    config, steps = job.setup.config, job.rules.local_steps
    assignment = tickets.Assignment(
        round=job_state.round, shard=turn.shard, volunteer=turn_request.volunteer, rollbacks=job.rollbacks
    )
    # A browser trains only MLPs, and needs the learning rate of each step.
    in_round = range(job_state.round * steps, (job_state.round + 1) * steps) if family_of(config).mlp_widths else ()
    return {
        "status": "running",
        "round": job_state.round,
        "shard": turn.shard,
        "seed": seed_of(config, turn.shard, turn.repeat),
        "weights": job_state.sha256,
        "recipe": job.recipe_id,
        "heartbeat_every": scheduler.HEARTBEAT_EVERY,
        "rates": [config.optim.lr * lr_factor(config.optim, step, config.train.steps) for step in in_round],
        **tickets.issue(
            secret,
            tickets.TaskTicket,
            job_id,
            task_id=turn.task_id,
            user=turn_request.user,
            dealt=assignment.model_dump(),
        ),
    }


def _metrics(hosted: HostedJob, job: Job) -> dict[str, Any]:
    info, records, accepted = hosted.info, list(job.history), job.job_state.accepted
    updates = [*(update for record in records for update in record["updates"]), *accepted]
    return {
        "round": info["round"],
        "status": info["status"],
        "chars": hosted.run.manifest["job"]["chars"],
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
