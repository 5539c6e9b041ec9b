"""`trainkit serve model` and `trainkit serve worker`, and a node configured by environment variables."""

import os
import platform
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from trainkit.base import units
from trainkit.base.errors import InputError
from trainkit.base.files import refuse_url
from trainkit.base.process import share_cores
from trainkit.cli.options import (
    Checkpoint,
    Device,
    Host,
    NoBrowser,
    PublicUrl,
    Runs,
    Thresholds,
    TrustCode,
    threshold_of,
)

NODE_PORT = 7860

Memory = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE", help="The memory budget for weights and KV caches, as in 4GB. Default: 80% of free memory."
    ),
]
Name = Annotated[
    str | None,
    typer.Option("--name", metavar="NAME", envvar="NODE_ID", help="The worker's name, as the head shows it."),
]


def model(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...",
            help="A run, a Hugging Face folder or a Hub name; or several LoRA runs on one base, with or without that "
            "base. Default: the newest run.",
            show_default=False,
        ),
    ] = None,
    memory: Memory = None,
    workers: Annotated[
        int, typer.Option(metavar="N", min=0, help="Wait for N workers to join before loading any layer.")
    ] = 0,
    context: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="The most tokens in one request. Default: the model's context length, up to 8192."
        ),
    ] = None,
    cache_tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help="The KV cache size in tokens, for running requests and cached prompts. Default: 8192.",
        ),
    ] = None,
    max_requests: Annotated[
        int, typer.Option(metavar="N", min=1, help="The most requests running or queued; further ones get HTTP 429.")
    ] = 32,
    timeout: Annotated[
        float,
        typer.Option(metavar="S", min=1, max=3600, help="Seconds without a reply after which a worker counts as lost."),
    ] = 10,
    dtype: Annotated[str, typer.Option(metavar="NAME", help="float32, bfloat16 or float16, on all nodes.")] = "float32",
    quantize: Annotated[
        str | None, typer.Option(metavar="NAME", help="int8 or int4: hold the weights in less memory, on all nodes.")
    ] = None,
    batch: Annotated[
        bool, typer.Option(help="On a GPU, --no-batch keeps a reply's rounding from depending on the load.")
    ] = True,
    threshold: Thresholds = None,
    checkpoint: Checkpoint = "default",
    device: Device = "auto",
    trust_code: TrustCode = False,
    runs: Runs = None,
    host: Host = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="N", envvar="PORT", help="The port to listen on; 0 picks a free one.")
    ] = NODE_PORT,
    public_url: PublicUrl = None,
    no_browser: NoBrowser = False,
) -> None:
    """Serve a model through the OpenAI API, alone or split over workers. Classifiers and regressors use /predict."""
    from trainkit.experiment.reopen import open_if_run
    from trainkit.web.address import Address

    declared = _bytes(memory)
    names: list[str | None] = []
    for given in [None] if models is None else filter(None, models):
        run = open_if_run(given, runs, trust_code, "serve model")
        names.append(str(run.path) if run else given)
    address = Address.bind(host, port, public_url)
    share_cores()

    from trainkit.serving.loading import Options
    from trainkit.serving.nodes import memory_of, run_head

    options = Options(
        memory=memory_of(declared, device),
        checkpoint=checkpoint,
        device=device,
        dtype=dtype,
        context=context,
        cache_tokens=cache_tokens,
        max_requests=max_requests,
        workers=workers,
        timeout=timeout,
        runs=runs,
        trust_code=trust_code,
        quantize=quantize,
        batch=batch,
        threshold=threshold_of(threshold),
    )
    name = os.environ.get("NODE_ID") or platform.node()
    raise typer.Exit(128 + run_head(names, options, address, name, not no_browser))


def worker(
    head: Annotated[
        str, typer.Option(metavar="URL", envvar="HEAD_URL", help="The address in the head's command for workers.")
    ],
    memory: Memory = None,
    name: Name = None,
    cache: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where to cache downloaded weights. Default: layers/ in the data folder."),
    ] = None,
    device: Device = "auto",
    host: Host = "127.0.0.1",
    port: Annotated[
        int | None,
        typer.Option(metavar="N", help="The port for its status page and the test model. Default: no port is opened."),
    ] = None,
    public_url: PublicUrl = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", hidden=True)] = False,  # it never opens one
) -> None:
    """Run some of the layers of a head's model. The worker connects to the head, so it needs no open port."""
    from trainkit.web.address import Address, checked_url

    checked_url(head, "--head")
    refuse_url(cache or "", "--cache", "Give a local folder, or leave it out.")
    declared = _bytes(memory)
    address = None if port is None else Address.bind(host, port, public_url)
    share_cores()

    from trainkit.serving.nodes import run_worker

    raise typer.Exit(128 + run_worker(head, name, declared, device, cache, address))


def from_environment(runs: Path | None, host: str | None, port: int | None, public_url: str | None) -> None:
    """Start a head or worker from environment variables, as in a container or a Space. It listens on 0.0.0.0."""
    from trainkit.web.address import is_loopback

    given = {name: value.strip() for name, value in os.environ.items() if value.strip()}
    role = given["NODE_ROLE"].lower()
    text = given.get("PORT", str(NODE_PORT))
    if role not in ("head", "worker") or not text.isdecimal():
        raise InputError(f"NODE_ROLE should be head or worker, and PORT a number, not {role!r} and {text!r}.")
    url = public_url or given.get("SPACE_URL")
    port = int(text) if port is None else port
    host = host or ("127.0.0.1" if url and is_loopback(urlsplit(url).hostname or "") else "0.0.0.0")
    memory = given.get("TRAINKIT_MEMORY")
    if role == "head":
        model(
            [given.get("TRAINKIT_MODEL", "")], memory, runs=runs, host=host, port=port, public_url=url, no_browser=True
        )
    elif "HEAD_URL" in given:
        worker(given["HEAD_URL"], memory, given.get("NODE_ID"), host=host, port=port, public_url=url)
    else:
        raise InputError("A worker needs HEAD_URL, the address of its head.")


def _bytes(memory: str | None) -> int | None:
    if memory is not None and (size := units.parse_size(memory)) is None:
        raise InputError(f"--memory should be a size with its unit, such as 4GB or 512MiB, not {memory!r}.")
    return None if memory is None else size
