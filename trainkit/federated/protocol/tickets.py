"""Tickets and invites. Both are signed with the shared secret, so the coordinator stores neither until it is spent."""

import math
import re
import time
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from trainkit.federated.protocol.wire import Refusal, sign, signed
from trainkit.web.secrets import matches

TEMPLATE_JOBS = "*"  # as an invite's job: all that were made from a template
EVERY_JOB = "**"  # for `trainkit job`, and never in a link
TICKET_LIFETIME = 7 * 86400  # seconds for which our own tickets are valid; their round has usually closed long before


def _is_an_id(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-][A-Za-z0-9_.-]{0,127}", value):
        raise ValueError("should be 1 to 128 letters, digits, dots, hyphens or underscores, with no dot first")
    return value


Name = Annotated[str, Field(min_length=1, max_length=500)] | Annotated[int, Field(ge=-(2**63), lt=2**64)]
_FirstThree = BeforeValidator(lambda widths: widths[:3] if isinstance(widths, list) else widths)


class Ticket(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)


class CreateJob(Ticket):
    job: Annotated[str, AfterValidator(_is_an_id)]
    owner: Name
    template: Literal["mnist_mlp", "char_lm"]
    hidden: Annotated[list[Annotated[int, Field(ge=4, le=1024)]], Field(min_length=1), _FirstThree]
    shards: int = Field(ge=2, le=200)
    k: int = Field(ge=1, le=20)
    target_rounds: int = Field(ge=1, le=500)
    local_steps: int = Field(ge=5, le=500)
    batch: int = Field(ge=8, le=128)
    lr: float = Field(gt=0, le=100)
    name: str | None = None
    seed: int | None = Field(None, ge=0, lt=10**12)
    # What a ticket may ask for beyond the plain mean. The config's schema checks them.
    aggregator: str = "mean"
    outer_lr: float = 1.0
    outer_momentum: float = 0.0
    compress: str = "none"
    deadline: float | None = None


class Assignment(Ticket):
    """What the coordinator assigned, in a ticket of its own."""

    round: int
    shard: int = Field(ge=0)
    volunteer: str
    rollbacks: int
    site: str | None = None  # if the invite names one
    invited_at: int = 0  # when that invite was made
    examples: int | None = None  # a site's claim, if it has its own data
    group: str | None = None  # under secure aggregation, the id of the sites' keys


class TaskTicket(Ticket):
    task_id: Name
    user: Name
    dealt: Assignment | None = None  # None in an outside issuer's ticket


class SetStatus(Ticket):
    status: Literal["running", "paused", "cancelled"]


class Revoke(Ticket):
    site: str = Field(max_length=60)
    before: int  # invites made until this time are void. It is on the clock of the machine that made them.


@dataclass(frozen=True)
class SiteInvite:
    name: str
    made_at: int  # Unix milliseconds


T = TypeVar("T", bound=Ticket)
_KINDS = {CreateJob: "create_job", TaskTicket: "task", SetStatus: "set_status", Revoke: "revoke"}
_INVITE = re.compile(r"([0-9a-f]{1,12})-[0-9a-f]{32}(?:-([0-9a-f]{1,12})-((?:[0-9a-f]{2}){1,240}))?")


def checked(secret: str, ticket: Any, signature: Any, kind: type[T], job: str | None) -> T:
    """Verify a ticket. 401 if it is missing, wrongly signed, expired or for something else; 400 for a bad value."""
    if not isinstance(ticket, dict) or not isinstance(signature, str):
        raise Refusal(401, "This needs a ticket and its signature.")
    try:
        is_signed = matches(signature, sign(secret, ticket))
    except RecursionError:
        is_signed = False
    if not is_signed:
        raise Refusal(401, "The ticket's signature is wrong. Its issuer needs this coordinator's TRAINKIT_SECRET.")
    expiry = ticket.get("exp")
    if not isinstance(expiry, int | float) or not time.time() < expiry < math.inf:
        raise Refusal(401, "The ticket has expired. Get a new one.")
    if ticket.get("kind") != _KINDS[kind] or (job is not None and ticket.get("job") != job):
        raise Refusal(401, f"This needs a ticket of the kind {_KINDS[kind]}" + (f" for the job {job}." if job else "."))
    try:
        return kind.model_validate(ticket)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
        raise Refusal(400, f"The ticket's {first['loc'][0] if first['loc'] else 'text'}: {problem}.") from None


def issue(secret: str, kind: type[Ticket], job: str, **fields: Any) -> dict[str, Any]:
    """Returns `ticket` and its signature, `sig`."""
    expiry = int(time.time()) + TICKET_LIFETIME
    return signed(secret, "ticket", {"kind": _KINDS[kind], "job": job, "exp": expiry, **fields})


def invite(secret: str, job: str = TEMPLATE_JOBS, expiry: int = 0, site: SiteInvite | None = None) -> str:
    """An invite code. With `expiry` 0 it never expires."""
    terms = {"kind": "invite", "job": job, "exp": expiry} | ({"site": astuple(site)} if site else {})
    code = f"{expiry:x}-{sign(secret, terms)[:32]}"
    return f"{code}-{site.made_at:x}-{site.name.encode().hex()}" if site else code


def site_in(code: str | None) -> SiteInvite | None:
    """The site that an invite names. This does not verify the invite."""
    parts = _INVITE.fullmatch(code or "")
    if not (parts and parts[3]):
        return None
    return SiteInvite(name=bytes.fromhex(parts[3]).decode(errors="replace"), made_at=int(parts[2], 16))


def invite_scope(secret: str, code: str | None, jobs: Iterable[str]) -> str:
    """The one of `jobs` that an invite is valid for, or a wider scope. If there is none, a 401 says why."""
    if not code:
        raise Refusal(401, "This needs an invite. Ask the job's owner for a link.")
    parts = _INVITE.fullmatch(code)
    if not parts:
        raise Refusal(401, "The invite is incomplete or garbled. Copy the whole link that the job's owner sent.")
    expiry = int(parts[1], 16)
    site = site_in(code)
    candidates = (TEMPLATE_JOBS, EVERY_JOB, *jobs)
    scope = next((job for job in candidates if matches(code, invite(secret, job, expiry, site))), None)
    if scope is None:
        raise Refusal(
            401,
            "The invite is wrong: it was mistyped, is for another job or coordinator, or has been withdrawn. "
            "Ask the job's owner for a new link.",
        )
    if expiry and time.time() >= expiry:
        when = time.strftime("%Y-%m-%d at %H:%M UTC", time.gmtime(expiry))
        raise Refusal(401, f"The invite expired on {when}. Ask the job's owner for a new link.")
    return scope
