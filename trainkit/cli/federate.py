"""The commands of federated training: `aggregate`, `volunteer` and `job`."""

import itertools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from trainkit.base import units
from trainkit.base.console import command_line, printable
from trainkit.base.errors import InputError
from trainkit.cli import output
from trainkit.cli.options import COORDINATOR_PORT, Json, Overrides, RunName, Runs, TrustCode, confirm
from trainkit.runs.locate import runs_root
from trainkit.runs.run_ids import refuse_partial_name

if TYPE_CHECKING:
    from trainkit.federated.client.site_loop import RemoteSite

job_app = typer.Typer(help="Manage a coordinator's jobs.", no_args_is_help=True, rich_markup_mode=None)

JobName = Annotated[
    str | None, typer.Argument(metavar="[JOB]", help="A job's id, name or unique prefix. Default: the newest job.")
]
Url = Annotated[
    str, typer.Option("--url", metavar="URL", envvar="TRAINKIT_COORDINATOR", help="The coordinator's address.")
]
_DEFAULT_URL = f"http://127.0.0.1:{COORDINATOR_PORT}"


def aggregate(
    run: RunName = None,
    number: Annotated[
        int | None,
        typer.Option("--round", metavar="N", min=0, help="The round, counted from 0. Default: the last closed round."),
    ] = None,
    trust_code: TrustCode = False,
    runs: Runs = None,
    as_json: Json = False,
) -> None:
    """Recompute a closed federated round and check its hash, or close the open round now."""
    from trainkit.federated.rounds.aggregate_command import aggregate

    report = aggregate(run, runs, number, trust_code)
    if as_json:
        return output.print_json(report)
    rows = [
        [
            printable(update["user"]),
            "-" if update["shard"] is None else str(update["shard"]),
            f"{update['examples']:,.0f}",
            "masked" if update["distance"] is None else f"{update['distance']:.4g}",
            output.number(update["val_loss"]),
            f"{update['share']:.1%}" if update["share"] else "dropped",
        ]
        for update in report["updates"]
    ]
    how, closed = report["rule"]["aggregator"].replace("_", " "), " is now closed" if report["closed_now"] else ""
    print(f"Round {report['round']}{closed}: {units.plural(len(rows), 'update')}, by {how}\n")
    typer.echo(
        output.table([["VOLUNTEER", "SHARD", "EXAMPLES", "DISTANCE", "VAL LOSS", "SHARE"], *rows], right=range(1, 6))
    )
    for refused in report["refused"]:
        print(f"refused {printable(refused['user'])}: {refused['refusal']}")
    print(f"\nThe weights recomputed from the stored updates match the recorded hash:\n  {report['weights_sha256']}")
    return print(f"Their metrics: {output.metrics(report)}")


def volunteer(
    link: Annotated[str, typer.Argument(metavar="URL", help="The invite link, in quotes.", show_default=False)],
    overrides: Overrides = None,
    data: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="This site's own files, for a job with local_data. They stay here."),
    ] = None,
    max_epsilon: Annotated[
        float | None,
        typer.Option(metavar="E", min=1e-3, help="With --data: refuse a job with a larger epsilon, or with none."),
    ] = None,
    require_masks: Annotated[
        bool, typer.Option("--require-masks", help="With --data: refuse a job without secure aggregation.")
    ] = False,
    fingerprint: Annotated[
        str | None,
        typer.Option(
            metavar="CODE", help="With --data: train only while the recipe and the sites' keys have this one."
        ),
    ] = None,
    show_fingerprint: Annotated[
        bool, typer.Option("--show-fingerprint", help="With --data: join, print the fingerprint, and do not train.")
    ] = False,
    scores: Annotated[
        bool | None,
        typer.Option(
            "--scores/--no-scores",
            help="With --data: send the exact scores on the held-back examples. "
            "Default: only in a job with neither secure aggregation nor differential privacy.",
            show_default=False,
        ),
    ] = None,
    job: Annotated[
        str | None,
        typer.Option(metavar="ID", help="The job to train. Default: the link's job, or else the newest running job."),
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The name that others see. Default: a random name.")
    ] = None,
    rounds: Annotated[int | None, typer.Option(metavar="N", min=1, help="Exit after N accepted updates.")] = None,
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Train for a coordinator's job, until it is done or you press Ctrl-C."""
    from trainkit.federated.client.join import joined
    from trainkit.federated.sites.terms import Conditions

    if show_fingerprint and not data:
        raise InputError("--show-fingerprint is for a site that trains on its own files. Name yours: --data PATH")
    conditions = Conditions(max_epsilon, require_masks, fingerprint, scores)
    with joined(link, job, name, overrides or [], trust_code, data, conditions) as (volunteer_client, job_id):
        if show_fingerprint:
            code = cast("RemoteSite", volunteer_client).wait_for_fingerprint()
            return output.print_json({"job": job_id, "fingerprint": code}) if as_json else print(code)
        receipts = list(itertools.islice(volunteer_client.receipts(), rounds))
        volunteer_client.finish_round()
    if as_json:
        traffic = {"bytes_sent": volunteer_client.bytes_sent, "bytes_received": volunteer_client.bytes_received}
        outcome = {"job": job_id, "status": volunteer_client.status, "user": volunteer_client.user}
        return output.print_json(outcome | {"receipts": receipts} | traffic | volunteer_client.own_results())
    return print(f"Thank you: {units.plural(len(receipts), 'update')} counted. The job is {volunteer_client.status}.")


@job_app.command()
def create(
    source: Annotated[str, typer.Argument(metavar="TEMPLATE|CONFIG", help="char_lm, mnist_mlp or a YAML file.")],
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="A template's settings, as in k=3, or config keys."),
    ] = None,
    url: Url = _DEFAULT_URL,
    runs: Runs = None,
    as_json: Json = False,
) -> None:
    """Create a job. A job from a CONFIG is created in the runs folder, where the coordinator finds it."""
    from trainkit.federated.client.admin import DEFAULTS, Admin

    if source in DEFAULTS:
        with Admin(url) as admin:
            job = admin.create(source, settings or [])
            return _show(job | {"link": admin.link(job["id"])}, as_json)
    if not Path(source).suffix and not Path(source).exists():
        raise InputError(f"{source} is neither a config file nor a template: {', '.join(DEFAULTS)}.")

    from trainkit.config.load import config_files, load_config

    config = load_config(source, settings or [])

    from trainkit.federated.coordinator.create_job import create_job

    path = create_job(config, runs_root(runs or os.environ.get("DATA_DIR")), {}, config_files(source))
    if as_json:
        return output.print_json({"id": path.name, "run_dir": path})
    return print(
        f"Made {path.name}. A coordinator on {path.parent} starts it.\nFor its link: trainkit job invite {path.name}"
    )


@job_app.command()
def ls(url: Url = _DEFAULT_URL, as_json: Json = False) -> None:
    """List the jobs, newest first."""
    from trainkit.federated.client.admin import Admin

    with Admin(url) as admin:
        jobs = admin.json("GET", "jobs")
    if as_json:
        return output.print_json({"jobs": jobs})
    rows = [
        [job["id"], job["status"], f"{job['round']}/{job['target_rounds']}", output.number(job["val_loss"])]
        for job in jobs
    ]
    return typer.echo(
        output.table([["JOB", "STATUS", "ROUND", "VAL LOSS"], *rows], right=(2, 3)) if rows else "No jobs yet."
    )


@job_app.command()
def invite(
    job: Annotated[
        str | None,
        typer.Argument(
            metavar="[JOB]",
            help="The job to invite to. Default: the newest; or, if that is from a template, all jobs from templates.",
        ),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="SITE", help="Invite one site, which counts once a round and can be revoked."),
    ] = None,
    days: Annotated[
        float | None,
        typer.Option(metavar="N", min=1e-6, max=36500, help="Days until the link expires. Default: it never expires."),
    ] = None,
    url: Url = _DEFAULT_URL,
    as_json: Json = False,
) -> None:
    """Print a link with which anyone, or one named site, can train a job."""
    from trainkit.federated.client.admin import Admin

    with Admin(url) as admin:
        link = (
            admin.link(admin.find(job)["id"] if job else admin.default_job(), days)
            if name is None
            else admin.site_link(job, name, days)
        )
    output.print_json({"link": link}) if as_json else print(link)


@job_app.command()
def revoke(
    name: Annotated[str, typer.Option("--name", metavar="SITE", help="The site.", show_default=False)],
    job: JobName = None,
    url: Url = _DEFAULT_URL,
    as_json: Json = False,
) -> None:
    """Void a site's invites. A later `job invite --name` makes a new one."""
    from trainkit.config.federated import SMALLEST_GROUP
    from trainkit.federated.client.admin import Admin

    with Admin(url) as admin:
        found = admin.revoke(job, name)
    if as_json:
        return output.print_json({"id": found["id"], "revoked": name})
    print(f"Every invite made for {name!r} to {found['id']} is now void.")
    others = [site for site in found["sites"] or [] if site != name and name in found["sites"]]
    if others and found["secure_aggregation"] and len(others) < SMALLEST_GROUP:
        resume = command_line("trainkit", "resume", found["id"], f"federated.sites={','.join(others)},NEW")
        print(f"Secure aggregation needs {SMALLEST_GROUP} sites. Invite it again, or invite another and run: {resume}")
    elif others:
        resume = command_line("trainkit", "resume", found["id"], f"federated.sites={','.join(others)}")
        print(f"So that rounds do not wait for it: {resume}")
    return None


@job_app.command()
def pause(job: JobName = None, url: Url = _DEFAULT_URL, as_json: Json = False) -> None:
    """Stop accepting updates until the job is resumed. Volunteers wait."""
    _set_status(job, "paused", url, as_json)


@job_app.command()
def resume(job: JobName = None, url: Url = _DEFAULT_URL, as_json: Json = False) -> None:
    """Accept updates for a paused job again."""
    _set_status(job, "running", url, as_json)


@job_app.command()
def cancel(job: JobName = None, url: Url = _DEFAULT_URL, as_json: Json = False) -> None:
    """End a job, so that its volunteers exit. Its run folder is kept."""
    _set_status(job, "cancelled", url, as_json)


@job_app.command()
def delete(
    job: Annotated[str, typer.Argument(metavar="JOB", help="An id, a name or a unique prefix.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")] = False,
    url: Url = _DEFAULT_URL,
    as_json: Json = False,
) -> None:
    """Delete a job and its run, after asking."""
    from trainkit.federated.client.admin import Admin

    with Admin(url) as admin:
        job_id = admin.find(job)["id"]
        if yes:
            refuse_partial_name(job, job_id)
        if is_deleted := yes or confirm(f"Delete {job_id} permanently?"):
            admin.delete(job_id)
    if as_json:
        return output.print_json({"deleted": [job_id] if is_deleted else []})
    return print(f"deleted {job_id}" if is_deleted else "Nothing was deleted.")


def _set_status(job: str | None, status: str, url: str, as_json: bool) -> None:
    from trainkit.federated.client.admin import Admin

    with Admin(url) as admin:
        _show(admin.set_status(job, status), as_json)


def _show(job: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return output.print_json(job)
    print(f"{job['id']} is {job['status']}, at round {job['round']} of {job['target_rounds']}.")
    return print(f"Invite link: {job['link']}") if "link" in job else None
