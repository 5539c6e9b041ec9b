"""Joining a job: choosing it, and building its model from the recipe that its coordinator sends."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from trainkit.base import files, units
from trainkit.base.console import printable, say
from trainkit.base.errors import InputError, TrainkitError, suggestion
from trainkit.base.user_code import Code, load_code
from trainkit.config.load import Overrides, load_config
from trainkit.federated.client import Client
from trainkit.federated.wire import Refusal
from trainkit.tasks import task_kind

if TYPE_CHECKING:
    from trainkit.federated.remote_volunteer import RemoteVolunteer
    from trainkit.federated.volunteer import Volunteer

FIRST_PATIENCE = 10.0  # seconds for a coordinator that is just starting
_PREFERRED = ("running", "paused", "done", "cancelled")
_VOLUNTEER_KEYS = ("device", "train.threads", "train.micro_batch", "train.precision", "train.compile")


@contextmanager
def joined(
    link: str, job_id: str | None, user: str, overrides: list[str], trust_code: bool
) -> Iterator[tuple["RemoteVolunteer", str]]:
    """Yields a remote volunteer, and the id of its job."""
    for override in overrides:
        if override.partition("=")[0].strip() not in _VOLUNTEER_KEYS:
            raise InputError(f"{override}: the job sets that key. A volunteer may set {', '.join(_VOLUNTEER_KEYS)}.")
    with Client(link, FIRST_PATIENCE) as client, tempfile.TemporaryDirectory() as scratch:
        if not client.invite:
            raise InputError("That address holds no invite. Give the whole link that the job's owner sent, in quotes.")
        job = _choose(client, job_id)
        if job["has_code"] and not trust_code:
            raise InputError(_needs_trust(job["name"]))
        size = f"{units.count(job['parameters'])} parameters"
        say(printable(f"job    {job['name']}, round {job['round']} of {job['target_rounds']}, {size}"))

        import torch

        from trainkit.federated.remote_volunteer import RemoteVolunteer

        def build(recipe: dict[str, Any]) -> "Volunteer":
            frozen = client.request("GET", "jobs", job["id"], "frozen").content if recipe["has_frozen"] else None
            return _build(recipe, overrides, trust_code, Path(scratch), frozen)

        threads = torch.get_num_threads()
        try:
            yield RemoteVolunteer(client, job, user, build), job["id"]
        finally:
            torch.set_num_threads(threads)


def _choose(client: Client, prefix: str | None) -> dict[str, Any]:
    """The job whose id starts with `prefix`; or else exactly the one that the link names; or else any."""
    jobs, wanted = client.json("GET", "jobs"), prefix or client.job
    named = [job for job in jobs if job["id"] == wanted]
    if not named and (prefix or not wanted):
        named = [job for job in jobs if job["id"].startswith(prefix or "")]
    if named:
        return dict(min(named, key=lambda job: _PREFERRED.index(job["status"])))  # they come newest first
    try:
        client.json("GET", "invite", params={"job": client.job or ""})
    except Refusal as refusal:
        if refusal.status == 401:  # it says what is wrong with the invite
            raise InputError(str(refusal)) from None
    near = suggestion(wanted or "", [printable(job["id"]) for job in jobs])
    raise InputError(f"The coordinator has no job{f' {wanted!r}' if wanted else ''} for this invite.{near}")


def _needs_trust(name: str) -> str:
    return (
        f"{printable(name)} would run its owner's Python on this machine, as you. If you trust them, add --trust-code."
    )


def _build(
    recipe: dict[str, Any], overrides: Overrides, trust_code: bool, scratch: Path, frozen: bytes | None
) -> "Volunteer":
    import torch

    from trainkit.experiment.model import make_model
    from trainkit.federated.volunteer import Volunteer
    from trainkit.federated.weights import load_frozen
    from trainkit.tasks.custom import data_sample_sha256
    from trainkit.training.ranks import Ranks
    from trainkit.training.runtime import Runtime
    from trainkit.training.step import fresh_model

    config = load_config(recipe["config"], overrides)
    if config.code and not trust_code:  # whatever the list of jobs said
        raise InputError(_needs_trust("The job"))
    code = _code(config.code, recipe["code"], scratch) if config.code else None
    kind = task_kind(config.task_kind)
    task = kind.without_data(config, code, lambda: make_model(config.model, recipe["shapes"], code))
    if task.train_size and data_sample_sha256(task) != recipe["revision"]:  # it has brought its own data
        raise InputError(
            "The job's task finds different data here than on the coordinator. Get its data from the owner."
        )
    runtime = Runtime.choose(config, Ranks())
    torch.set_num_threads(runtime.threads)
    say(f"train  {config.job.local_steps} steps a turn on {runtime.device}, {runtime.precision}")
    model = fresh_model(task, config.seed)  # what is never sent must start as it did on the coordinator
    if frozen is not None:
        load_frozen(model, frozen)
    return Volunteer(task, model, config, runtime)


def _code(spec: str, sources: dict[str, str], scratch: Path) -> Code:
    """Load the job's code from a scratch folder. It looks for its data in the working directory."""
    for name, text in sources.items():
        if PurePosixPath(name).is_absolute() or not (scratch / name).resolve().is_relative_to(scratch.resolve()):
            raise TrainkitError(f"The coordinator names {name!r}, a path that leaves the job's code.")
        files.copy(text.encode("latin-1"), scratch / name)
    return load_code(spec, scratch)
