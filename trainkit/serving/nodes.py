"""Starting a head or a worker, until a signal stops it."""

import re
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack, nullcontext
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from trainkit.base import units
from trainkit.base.console import command_line, say
from trainkit.base.devices import free_memory_bytes, pick_device
from trainkit.base.signals import StopSignals
from trainkit.data.io.cache import data_root
from trainkit.serving.access import open_api_keys
from trainkit.serving.app import head_app, worker_app
from trainkit.serving.cluster.messages import TOKEN
from trainkit.serving.cluster.worker import Worker
from trainkit.serving.loading import Options, opened
from trainkit.serving.served_model import ServedModel
from trainkit.web.address import Address, checked_url
from trainkit.web.secrets import secret
from trainkit.web.server import running, serve, with_token

MEMORY_FRACTION = 0.8  # of the free memory, for a node without --memory


def memory_of(declared: int | None, device: str) -> int:
    return declared or int(MEMORY_FRACTION * free_memory_bytes(pick_device(device)))


def run_head(models: list[str | None], options: Options, address: Address, name: str, browser: bool) -> int:
    """Without a model there is nothing for an API key to open, so there is none."""
    with address.listener:
        token = secret(TOKEN)
        api_keys, keys_file = open_api_keys(token) if models else (None, None)
        suffix = with_token(api_keys()[0]) if api_keys else ""
        # Every account can read a browser's command line, and on loopback the server's own user needs no key.
        browser_suffix = suffix if address.is_exposed else ""
        with opened(models, options) if models else nullcontext() as served:
            app = head_app(served, options, address, token, name, api_keys)
            notes = _api_notes(served, address, keys_file) + _worker_notes(served, address, token)
            return serve(app, address, served.name if served else "Head", suffix, browser, notes, browser_suffix)


def _api_notes(served: ServedModel | None, address: Address, keys_file: Path | None) -> list[str]:
    if served is None:
        return []
    notes = [f"API:     {address.urls[0]}{served.api_path}", "         The API key is the part after ?token= above."]
    if keys_file:
        notes.append(f"         To add or withdraw a key, edit {keys_file}")
    return notes


def _worker_notes(served: ServedModel | None, address: Address, token: str) -> list[str]:
    """The only place where the cluster's token is printed."""
    if served and not served.balancer:
        return []
    notes = [
        f"Workers: {_worker_command(address.urls[0], token)}",
        "         Keep that token private: a worker sees the weights and the prompts.",
        "         To see the nodes, open the page with that token after ?token=",
    ]
    if not address.is_exposed:
        notes.append("         For workers on other machines, start this with --host 0.0.0.0.")
    return notes


def _worker_command(url: str, token: str) -> str:
    """The token is not an argument, which `ps` shows to every account. Windows does not show other users' arguments."""
    if sys.platform == "win32":
        return f"trainkit serve worker --head {command_line(f'{url}/{with_token(token)}')}"
    return f"{TOKEN}={command_line(token)} trainkit serve worker --head {command_line(url)}"


def run_worker(
    link: str, name: str | None, memory: int | None, device: str, cache: Path | None, address: Address | None
) -> int:
    parts = urlsplit(checked_url(link, "--head"))
    head = re.sub(r"(/v1)?/*$", "", parts._replace(query="", fragment="").geturl())
    token = parse_qs(parts.query).get("token", [""])[0] or secret(TOKEN)
    weight_cache = cache or data_root() / "layers"
    url = address.urls[0] if address else None
    worker = Worker(head, token, name, memory_of(memory, device), pick_device(device), weight_cache, url)
    with StopSignals(saves=False) as signals, ExitStack() as stack:
        if address:
            stack.enter_context(running(worker_app(worker, address, token), address))
            print(f"Worker: {url}/", flush=True)
            say("To open that page, add ?token= and the cluster's token to its address.")
        say(f"Offering {units.size(worker.memory)} to {head}. Press Ctrl-C to stop.")
        ended = Future[None]()

        def work() -> None:
            try:
                worker.run()
            except BaseException as error:
                ended.set_exception(error)

        threading.Thread(target=work, name="trainkit-worker", daemon=True).start()
        stack.callback(worker.stop)
        while not signals.received and not ended.done():
            time.sleep(0.1)
        if ended.done():
            ended.result()
    return signals.received
