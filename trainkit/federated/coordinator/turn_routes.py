"""The routes by which volunteers train: turns, heartbeats and updates."""

import asyncio
import collections
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from fastapi import FastAPI, Request
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from trainkit.base.errors import InputError
from trainkit.base.files import json_object
from trainkit.federated.coordinator import turn_scheduler
from trainkit.federated.coordinator.access import Access, Text
from trainkit.federated.coordinator.hosted_job import HostedJob
from trainkit.federated.coordinator.site_routes import USER_LIMITS, register_site
from trainkit.federated.coordinator.submissions import max_update_bytes, submit_update
from trainkit.federated.coordinator.turn_scheduler import Turn
from trainkit.federated.protocol import tickets
from trainkit.federated.protocol.secure_aggregation import CLAIMS
from trainkit.federated.protocol.shards import seed_of
from trainkit.federated.protocol.wire import Refusal, signed
from trainkit.federated.rounds.checkpoints import JobState
from trainkit.federated.rounds.job import Job
from trainkit.models.families import family_of
from trainkit.training.optimizers.schedules import lr_factor
from trainkit.web.app import reply


class TurnRequest(BaseModel):
    volunteer: str = Field(pattern=r"^[\w-]{1,64}$")  # the id of one process or tab, until it leaves
    user: str = Field("anonymous", **USER_LIMITS)
    holds: int | None = None  # the shard that it has already downloaded
    patience: float = Field(0, ge=0, le=20)  # seconds to wait for a turn before answering
    heartbeats: bool = False  # whether it sends them while it holds a turn
    rates: bool = False  # whether it needs each step's learning rate, which an MLP's turn always has
    examples: int | None = Field(None, ge=1, lt=10**12)  # that a site trains on
    key: str | None = Field(None, pattern=r"^[0-9a-f]{64}$")  # a site's public key
    nonce: str | None = Field(None, pattern=r"^[0-9a-f]{32}$")  # new each time that a site starts


class Heartbeat(BaseModel):
    round: int
    task_id: str = Field(max_length=64)
    shard: int = Field(ge=0)


def add_turn_routes(app: FastAPI, access: Access) -> Callable[[str], None]:
    """Returns a function that wakes the volunteers who wait for a job's turn."""
    coordinator = access.coordinator
    secret = access.secret
    changed = collections.defaultdict[str, asyncio.Event](asyncio.Event)  # by job
    in_sequence = asyncio.Lock()

    def wake(job_id: str) -> None:
        changed.pop(job_id, asyncio.Event()).set()

    @app.post("/jobs/{job_id}/turns")
    async def turn(job_id: str, turn_request: TurnRequest, request: Request, x_invite: Text = None) -> Response:
        deadline = time.monotonic() + turn_request.patience
        site = tickets.site_in(x_invite)
        turn_request.volunteer = _id_of(turn_request.volunteer, x_invite)
        is_registered = False
        while True:
            hosted = access.job(job_id, x_invite, to_train=True)
            info = hosted.info
            wait_reason = f"The job is {hosted.info['status']}."
            if job := hosted.running_job:
                if not is_registered and await _register(hosted, job, site, turn_request):
                    wake(job_id)
                state = job.state
                is_registered = True
                offer = hosted.scheduler.assign(
                    job, state, turn_request.volunteer, turn_request.holds, time.time(), turn_request.heartbeats
                )
                if isinstance(offer, Turn):
                    return reply(_turn_reply(secret, job_id, job, state, turn_request, offer, site))
                wait_reason = offer
            if info["status"] in ("running", "paused") and (left := deadline - time.monotonic()) > 0:
                with suppress(TimeoutError):
                    await asyncio.wait_for(changed[job_id].wait(), min(left, 1))  # deadlines and commands set no event
                async with in_sequence:  # so that many waiters woken together do not delay other requests
                    await asyncio.sleep(0)
                if not await request.is_disconnected():
                    continue
            return reply({"status": info["status"], "round": info["round"], "wait": wait_reason})

    @app.post("/jobs/{job_id}/turns/{volunteer}/heartbeat")
    async def heartbeat(job_id: str, volunteer: str, beat: Heartbeat, x_invite: Text = None) -> Response:
        hosted = access.job(job_id, x_invite, to_train=True)
        job = hosted.running_job
        state = job.state if job else None
        if state and state.round == beat.round:
            hosted.scheduler.heartbeat(state, _id_of(volunteer, x_invite), beat.task_id, beat.shard, time.time())
        return reply({"ok": True})

    @app.delete("/jobs/{job_id}/turns/{volunteer}")
    async def leave(job_id: str, volunteer: str, x_invite: Text = None) -> Response:
        hosted = access.job(job_id, x_invite, to_train=True)
        is_site = bool(tickets.site_in(x_invite) or hosted.info["local_data"])
        hosted.scheduler.leave(_id_of(volunteer, x_invite), time.time(), may_return=is_site)
        wake(job_id)
        return reply({"ok": True})

    @app.post("/jobs/{job_id}/submit")
    async def submit(job_id: str, request: Request, x_ticket: Text = None, x_sig: Text = None) -> Response:
        hosted = coordinator.find(job_id)
        ticket = tickets.checked(secret, _header_ticket(x_ticket), x_sig, tickets.TaskTicket, job_id)
        message = bytearray()
        max_bytes = max_update_bytes(hosted)
        async for chunk in request.stream():  # what is beyond a valid update's size is counted by the guard, not stored
            if len(message) <= max_bytes:
                message += chunk
        if ticket.dealt:
            hosted.scheduler.record_duration(ticket.dealt.volunteer, time.time())
        receipt = None
        try:
            receipt = await run_in_threadpool(submit_update, hosted, ticket, message)
            return reply(signed(secret, "receipt", receipt))
        finally:
            if receipt is None or receipt["new_round"] != receipt["round"]:  # only then does a turn become free
                wake(job_id)

    return wake


def _id_of(volunteer: str, invite: str | None) -> str:
    """All processes and tabs with a site's invite are one volunteer."""
    return f"site:{site.name}" if (site := tickets.site_in(invite)) else volunteer


async def _register(hosted: HostedJob, job: Job, site: tickets.SiteInvite | None, turn_request: TurnRequest) -> bool:
    """Under secure aggregation, record a site's key, nonce and size if one is new. Returns whether it was."""
    if job.rules.local_data and not turn_request.examples:
        raise Refusal(400, "In this job each site trains on its own files. Use: trainkit volunteer LINK --data PATH")
    if not job.rules.secure_aggregation:
        return False
    if not (site and turn_request.key and turn_request.nonce):
        raise Refusal(400, "Under secure aggregation, a request for a turn needs a key and a nonce. Upgrade trainkit.")
    claims = turn_request.model_dump(include=set(CLAIMS))
    recorded = hosted.sites.records.get(site.name, {})
    is_new = not claims.items() <= recorded.items()
    if is_new:
        await run_in_threadpool(register_site, hosted, site.name, claims)
    return is_new


def _header_ticket(text: str | None) -> dict[str, Any] | None:
    """Headers arrive as Latin-1. A browser sends a name that way, and other clients send UTF-8."""
    with suppress(UnicodeError):
        text = (text or "").encode("latin-1").decode()
    with suppress(InputError):
        return json_object(text or "", "X-Ticket")
    return None


def _turn_reply(
    secret: str,
    job_id: str,
    job: Job,
    state: JobState,
    turn_request: TurnRequest,
    turn: Turn,
    site: tickets.SiteInvite | None,
) -> dict[str, Any]:
    config = job.setup.config
    steps = job.rules.local_steps
    group = job.roster.group
    assignment = tickets.Assignment(
        round=state.round,
        shard=turn.shard,
        volunteer=turn_request.volunteer,
        rollbacks=job.rollbacks,
        site=site.name if site else None,
        invited_at=site.made_at if site else 0,
        examples=turn_request.examples if job.rules.local_data else None,
        group=group.id if group else None,
    )
    # A browser needs the learning rate of each step.
    is_for_tab = turn_request.rates or family_of(config).mlp_widths
    in_round = range(state.round * steps, (state.round + 1) * steps) if is_for_tab else ()
    return {
        "status": "running",
        "round": state.round,
        "shard": turn.shard,
        "seed": seed_of(config, turn.shard, turn.repeat),
        "weights": state.sha256,
        "recipe": job.recipe_id,
        "heartbeat_every": turn_scheduler.HEARTBEAT_EVERY,
        "rates": [config.optim.lr * lr_factor(config.optim, step, config.train.steps) for step in in_round],
        **({"group": asdict(group)} if group else {}),
        **tickets.issue(
            secret,
            tickets.TaskTicket,
            job_id,
            task_id=turn.task_id,
            user=site.name if site else turn_request.user,
            dealt=assignment.model_dump(exclude_defaults=True),
        ),
    }
