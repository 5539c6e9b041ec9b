"""The servers."""

import os
from pathlib import Path
from typing import Annotated

import typer

from trainkit.base.errors import InputError, TrainkitError
from trainkit.cli import learn, serve_model
from trainkit.cli.options import (
    COORDINATOR_PORT,
    Checkpoint,
    DataOverrides,
    Host,
    NoBrowser,
    Overrides,
    Port,
    PublicUrl,
    Runs,
    TrustCode,
    refuse_other_keys,
)
from trainkit.runs.locate import runs_root

app = typer.Typer(
    help="Serve the dashboard, a model, a federated job or the review page. "
    "With no subcommand, start the dashboard, or a head or worker if NODE_ROLE is set.",
    rich_markup_mode=None,
)


@app.callback(invoke_without_command=True)
def _without_subcommand(
    context: typer.Context,
    runs: Runs = None,
    host: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="The address to listen on. Default: 127.0.0.1.")
    ] = None,
    port: Annotated[int | None, typer.Option(metavar="N", help="The port to listen on. Default: 8008.")] = None,
    public_url: PublicUrl = None,
    no_browser: NoBrowser = False,
) -> None:
    if context.invoked_subcommand is None and os.environ.get("NODE_ROLE", "").strip():
        serve_model.from_environment(runs, host, port, public_url)
    elif context.invoked_subcommand is None:
        dashboard(runs, host or "127.0.0.1", 8008 if port is None else port, public_url, no_browser)
    elif (runs, host, port, public_url, no_browser) != (None, None, None, None, False):
        raise InputError(f"Put the options after the server's name: trainkit serve {context.invoked_subcommand} ...")


@app.command()
def dashboard(
    runs: Runs = None,
    host: Host = "127.0.0.1",
    port: Port = 8008,
    public_url: PublicUrl = None,
    no_browser: NoBrowser = False,
) -> None:
    """Watch every run in a browser as it trains."""
    from trainkit.dashboard.app import dashboard
    from trainkit.dashboard.machine import Machine
    from trainkit.web.address import Address
    from trainkit.web.server import serve, token_for, with_token

    root = runs_root(runs)
    if root.is_file():
        raise InputError(f"{root} is a file. --runs takes the folder that holds the runs.")
    address = Address.bind(host, port, public_url)
    token = token_for(address)
    if not root.is_dir() or not any(root.iterdir()):
        typer.echo(f"There are no runs in {root} yet. They will show here as they start.", err=True)
    suffix = with_token(token) if address.is_exposed else ""
    with Machine() as machine:
        signal = serve(dashboard(root, machine, address, token), address, "Dashboard", suffix, not no_browser)
    raise typer.Exit(128 + signal)


@app.command()
def coordinator(
    job: Annotated[
        str | None,
        typer.Argument(
            metavar="[CONFIG]", help="The config or run of a job to host. Add more with `trainkit job create`."
        ),
    ] = None,
    overrides: Overrides = None,
    data: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEMPLATE=PATH", help="Local data for the char_lm or mnist_mlp template, in place of its download."
        ),
    ] = None,
    public_data: Annotated[
        bool, typer.Option("--public-data", help="Let anyone read the jobs on --data, and that data, with no invite.")
    ] = False,
    mirror: Annotated[
        str | None, typer.Option(metavar="URL", help="Back up every job to this address, and restore jobs from it.")
    ] = None,
    onnxruntime_web: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="The npm package onnxruntime-web, for tabs. Default: it is downloaded."),
    ] = None,
    trust_code: TrustCode = False,
    runs: Runs = None,
    host: Host = "127.0.0.1",
    port: Port = COORDINATOR_PORT,
    public_url: PublicUrl = None,
    no_browser: NoBrowser = False,
) -> None:
    """Host federated jobs for volunteers."""
    from trainkit.web.address import Address

    address = Address.bind(host, port, public_url)

    from trainkit.federated.browser.onnxruntime_web import in_folder
    from trainkit.federated.client.admin import invite_link, job_to_invite_to
    from trainkit.federated.coordinator.app import coordinator_app
    from trainkit.federated.coordinator.startup import open_coordinator
    from trainkit.federated.protocol.wire import ADMIN_KEY, SECRET
    from trainkit.web.secrets import secret
    from trainkit.web.server import serve

    root = runs_root(runs or os.environ.get("DATA_DIR"))
    with address.listener:
        runtime_folder = in_folder(onnxruntime_web.expanduser()) if onnxruntime_web else None
        hub, job_id = open_coordinator(root, job, overrides or [], data or [], mirror, trust_code, public_data)
        with hub:
            if job_id and job_id not in hub.jobs:
                raise TrainkitError(f"{job_id} cannot be hosted. Does another process hold it?")
            if not hub.jobs:
                typer.echo("There are no jobs yet. Make one with: trainkit job create mnist_mlp", err=True)
            routes = coordinator_app(hub, address, secret(SECRET), secret(ADMIN_KEY), runtime_folder)
            job_id = job_id or job_to_invite_to(hosted.info for hosted in hub.jobs.values())
            notes = []
            if job_id and (sites := hub.jobs[job_id].info["sites"]):
                notes = [
                    f"That link only shows the job. For each of {', '.join(sites)}: trainkit job invite --name SITE"
                ]
            link = invite_link("", job_id).removeprefix("/")
            signal = serve(routes, address, "Invite link", link, not no_browser, notes)
    raise typer.Exit(128 + signal)


@app.command()
def review(
    run: learn.DeployedRun,
    inbox: Annotated[Path, typer.Option(metavar="PATH", help="A folder of images, or a CSV file.", show_default=False)],
    overrides: DataOverrides = None,
    trainable: learn.Trainable = None,
    lr: learn.LearningRate = None,
    epochs: learn.Epochs = 60,
    tolerance: learn.Tolerance = 0.02,
    trust_labels: learn.TrustLabels = False,
    threads: learn.Threads = 1,
    checkpoint: Checkpoint = "default",
    trust_code: TrustCode = False,
    runs: Runs = None,
    host: Host = "127.0.0.1",
    port: Port = 8010,
    public_url: PublicUrl = None,
    no_browser: NoBrowser = False,
) -> None:
    """Review a model's least certain predictions in a browser, and fine-tune it on your labels."""
    from trainkit.experiment.reopen import open_trained
    from trainkit.web.address import Address

    refuse_other_keys("serve review", overrides or [])
    source, address = open_trained(run, runs, trust_code, "serve review"), Address.bind(host, port, public_url)

    from trainkit.ondevice.app import review_app
    from trainkit.ondevice.finetune import LearnOptions
    from trainkit.ondevice.review import Review
    from trainkit.web.server import serve, token_for, with_token

    with address.listener:
        options = LearnOptions(epochs, tolerance, lr, threads, trainable, checkpoint, runs, trust_labels)
        token = token_for(address)
        suffix = with_token(token) if address.is_exposed else ""
        with Review(source, inbox.expanduser().absolute(), options, overrides or []) as opened:
            signal = serve(review_app(opened, address, token), address, "Review", suffix, not no_browser)
    raise typer.Exit(128 + signal)


app.command()(serve_model.model)
app.command()(serve_model.worker)
