"""Joining a job: choosing it, and checking that this volunteer has what it needs."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainkit.base import units
from trainkit.base.console import printable, say
from trainkit.base.errors import InputError, suggestion
from trainkit.config.load import absolute
from trainkit.federated.client.connection import Client
from trainkit.federated.protocol.tickets import site_in
from trainkit.federated.protocol.wire import Refusal
from trainkit.federated.sites.state import folder_of, opened_state
from trainkit.federated.sites.terms import Conditions
from trainkit.runs.run_ids import matching_ids

if TYPE_CHECKING:
    from trainkit.federated.client.volunteer_loop import RemoteVolunteer

FIRST_PATIENCE = 10.0  # seconds for a coordinator that is just starting
_PREFERRED = ("running", "paused", "done", "cancelled")
_VOLUNTEER_KEYS = ("device", "train.threads", "train.micro_batch", "train.precision", "train.compile")
_FILE_KEYS = (
    "encoding",
    "decimal",
    "date_order",
    "columns",
    "sheet",
    "missing",
    "labels",
)  # how a site's files were saved
_HELD_BACK_KEYS = ("val_fraction", "val_size", "val_path", "val_labels", "split", "group", "time")
_SITE_KEYS = (*(f"data.{key}" for key in (*_FILE_KEYS, *_HELD_BACK_KEYS)), "train.eval_examples")


@contextmanager
def joined(
    link: str,
    job_id: str | None,
    user: str | None,
    overrides: list[str],
    trust_code: bool,
    data: str | None = None,
    conditions: Conditions | None = None,
) -> Iterator[tuple["RemoteVolunteer", str]]:
    """Yields a remote volunteer, and the id of its job. With `data` it is a site, with `conditions` of its own."""
    conditions = conditions or Conditions()
    if conditions != Conditions() and not data:
        raise InputError("That option is for a site that trains on its own files. Name yours: --data PATH")
    allowed = (*_VOLUNTEER_KEYS, *(_SITE_KEYS if data else ()))
    for override in overrides:
        if "=" not in override:
            raise InputError(f"{override} is not KEY=VALUE. To train on your own files, write: --data {override}")
        if override.partition("=")[0].strip() not in allowed:
            raise InputError(f"{override}: the job sets that key. A volunteer may set {', '.join(allowed)}.")
    with Client(link, FIRST_PATIENCE) as client, tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        if not client.invite:
            raise InputError("That address holds no invite. Give the whole link that the job's owner sent, in quotes.")
        job = _choose(client, job_id)
        site_invite = site_in(client.invite)
        site = site_invite.name if site_invite else None
        _check_can_join(job, site, user, data, trust_code)
        size = f"{units.count(job['parameters'])} parameters"
        say(printable(f"job    {job['name']}, round {job['round']} of {job['target_rounds']}, {size}"))

        import torch

        from trainkit.federated.client.from_recipe import Builder
        from trainkit.federated.client.site_loop import RemoteSite
        from trainkit.federated.client.volunteer_loop import RemoteVolunteer

        def download(route: str) -> bytes:
            return client.request("GET", "jobs", job["id"], route).content

        stack.callback(torch.set_num_threads, torch.get_num_threads())
        random_name = f"volunteer-{os.urandom(2).hex()}"
        if data:
            path = absolute(data, Path.cwd())
            builder = Builder([f"data.path={path}", *overrides], trust_code, Path(scratch), download)
            state = stack.enter_context(opened_state(folder_of(job["id"], site or path)))
            say(f"state  {state.folder}")
            state.name = site or user or state.name or random_name
            build = partial(builder.site, name=state.name, state=state, conditions=conditions)
            yield RemoteSite(client, job, state.name, build, conditions), job["id"]
        else:
            builder = Builder(overrides, trust_code, Path(scratch), download)
            yield RemoteVolunteer(client, job, site or user or random_name, builder.volunteer), job["id"]


def _check_can_join(
    job: dict[str, Any], site: str | None, user: str | None, data: str | None, trust_code: bool
) -> None:
    name = printable(job["name"])
    if job["has_code"] and not trust_code:
        raise InputError(
            f"{name} would run its owner's Python on this machine, as you. If you trust them, add --trust-code."
        )
    if job["local_data"] and not data:
        raise InputError(f"In {name}, each site trains on its own files. Name yours: --data PATH")
    if data and not job["local_data"]:
        raise InputError(f"{name} hands out its own data, so --data would not be used. Leave it out.")
    if job["sites"] and site not in job["sites"]:
        raise InputError(
            f"Only the sites {printable(', '.join(job['sites']))} train {name}, each with its own link. "
            "Its owner makes one with: trainkit job invite --name SITE"
        )
    if site and user not in (None, site):
        raise InputError(
            f"This invite is for {printable(site)}, and that is the name that others see. Leave out --name."
        )


def _choose(client: Client, given: str | None) -> dict[str, Any]:
    """The job with the id, name or prefix that is `given`; or else exactly the one that the link names; or else any."""
    jobs = client.json("GET", "jobs")
    wanted = given or client.job
    ids = matching_ids(given, [job["id"] for job in jobs]) if given else [client.job]
    named = [job for job in jobs if not wanted or job["id"] in ids]
    if named:
        return dict(min(named, key=lambda job: _PREFERRED.index(job["status"])))  # they come newest first
    try:
        client.json("GET", "invite", params={"job": client.job or ""})
    except Refusal as refusal:
        if refusal.status == 401:  # it says what is wrong with the invite
            raise InputError(str(refusal)) from None
    near = suggestion(wanted or "", [printable(job["id"]) for job in jobs])
    raise InputError(f"The coordinator has no job{f' {wanted!r}' if wanted else ''} for this invite.{near}")
