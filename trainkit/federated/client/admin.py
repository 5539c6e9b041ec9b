"""`trainkit job`: managing a coordinator's jobs, with tickets signed here. It does not import torch."""

import getpass
import secrets
import time
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlencode

from trainkit.base.errors import InputError, suggestion
from trainkit.config.federated import is_site_name
from trainkit.config.yaml_text import parse, typed
from trainkit.federated.client.connection import Client
from trainkit.federated.protocol import tickets
from trainkit.federated.protocol.wire import ADMIN_KEY, SECRET, Refusal
from trainkit.runs.run_ids import matching_ids
from trainkit.web.secrets import secret

DEFAULTS = {
    "mnist_mlp": {"hidden": [128], "lr": 0.1, "local_steps": 100, "target_rounds": 20},
    "char_lm": {"hidden": [256], "lr": 0.3, "local_steps": 200, "target_rounds": 50},
}


def invite_link(url: str, job: str | None, days: float | None = None, name: str | None = None) -> str:
    """With a `name`, the link is for one site."""
    expiry = int(time.time() + 86400 * days) if days else 0
    site = tickets.SiteInvite(name, int(1000 * time.time())) if name else None
    code = tickets.invite(secret(SECRET), job or tickets.TEMPLATE_JOBS, expiry, site)
    query = {"invite": code} | ({"job": job} if job else {})
    return f"{url}/?{urlencode(query)}"


def job_to_invite_to(jobs: Iterable[dict[str, Any]]) -> str | None:
    """For a link that was given no job: the newest. None, for all jobs from templates, if it is one of those."""
    newest = max(jobs, key=lambda job: job["created"], default=None)
    return newest["id"] if newest and newest["template"] is None else None


class Admin(Client):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._secret = secret(SECRET)
        self.invite = tickets.invite(self._secret, tickets.EVERY_JOB)

    def json(self, method: str, *path: object, **options: Any) -> Any:
        try:
            return super().json(method, *path, **options)
        except Refusal as refusal:
            raise InputError(str(refusal)) from None

    def find(self, name: str | None) -> dict[str, Any]:
        """Find a job by its id, its name or a unique prefix. Default: the newest job."""
        jobs: list[dict[str, Any]] = self.json("GET", "jobs")
        by_id = {job["id"]: job for job in jobs}
        found = jobs if name is None else [by_id[job_id] for job_id in matching_ids(name, by_id)]
        if len(found) == 1 or (found and name is None):
            return found[0]
        if found:
            raise InputError(
                f"{name} starts the ids of {len(found)} jobs. Give a longer prefix: `trainkit job ls` lists them."
            )
        advice = suggestion(name or "", [job["id"] for job in jobs]) or " `trainkit job create` makes one."
        named = f" {name!r}" if name else ""
        raise InputError(f"The coordinator at {self.url} has no job{named}.{advice}")

    def default_job(self) -> str | None:
        return job_to_invite_to(self.json("GET", "jobs"))

    def create(self, template: str, settings: list[str]) -> dict[str, Any]:
        fields: dict[str, Any] = {"owner": getpass.getuser(), "shards": 8, "k": 2, "batch": 32} | DEFAULTS[template]
        known = [name for name in tickets.CreateJob.model_fields if name != "template"]
        for setting in settings:
            name, equals, text = setting.partition("=")
            if name not in known or not equals:
                raise InputError(
                    f"{setting}: a template takes KEY=VALUE, for {', '.join(known)}.{suggestion(name, known)}"
                )
            listed = f"[{text.strip('[]')}]" if name == "hidden" else text
            fields[name] = text if name in ("job", "name", "owner") else typed(parse(listed, setting).value)
        job = fields.pop("job", f"{template}-{secrets.token_hex(3)}")
        ticket = tickets.issue(self._secret, tickets.CreateJob, job, template=template, **fields)
        self.json("POST", "jobs", json=ticket)
        return self.find(job)

    def set_status(self, name: str | None, status: str) -> dict[str, Any]:
        job = self.find(name)["id"]
        ticket = tickets.issue(self._secret, tickets.SetStatus, job, status=status)
        self.json("POST", "jobs", job, "set_status", json=ticket)
        return self.find(job)

    def delete(self, job: str) -> None:
        self.json("DELETE", "jobs", job, headers={"x-admin-key": secret(ADMIN_KEY)})

    def link(self, job: str | None, days: float | None = None) -> str:
        return invite_link(self.json("GET")["url"], job, days)

    def site_link(self, name: str | None, site: str, days: float | None) -> str:
        job = self.find(name)
        _check_site(job, site)
        return invite_link(self.json("GET")["url"], job["id"], days, site)

    def revoke(self, name: str | None, site: str) -> dict[str, Any]:
        """Void every invite that has been made for a site. Returns the job."""
        job = self.find(name)
        ticket = tickets.issue(self._secret, tickets.Revoke, job["id"], site=site, before=int(1000 * time.time()))
        self.json("POST", "jobs", job["id"], "revoke", json=ticket)
        return job


def _check_site(job: dict[str, Any], site: str) -> None:
    if not is_site_name(site):
        raise InputError("A site's name should be 1 to 60 printable characters, with no space at either end.")
    if job["sites"] and site not in job["sites"]:
        raise InputError(
            f"{job['id']} is only for the sites {', '.join(job['sites'])}.{suggestion(site, job['sites'])} "
            f"To change them: trainkit resume {job['id']} federated.sites=A,B,C"
        )
