"""Starting a head or a worker, until a signal stops it."""

import re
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
from trainkit.data.cache import data_root
from trainkit.serving.app import head_app, worker_app
from trainkit.serving.messages import TOKEN
from trainkit.serving.served import LayeredModel, Options, opened
from trainkit.serving.worker import Worker
from trainkit.tasks.supervised import Predictor
from trainkit.web.address import Address, checked_url
from trainkit.web.secrets import secret
from trainkit.web.server import running, serve, with_token

MEMORY_FRACTION = 0.8  # of the free memory, for a node without --memory


def memory_of(declared: int | None, device: str) -> int:
    return declared or int(MEMORY_FRACTION * free_memory_bytes(pick_device(device)))


def run_head(model: str | None, has_model: bool, options: Options, address: Address, name: str, browser: bool) -> int:
    token, url = secret(TOKEN), address.urls[0]
    with address.listener, opened(model, options) if has_model else nullcontext() as served:
        app = head_app(served, options, address, token, name)
        route = "predict" if isinstance(served, Predictor) else "v1"
        notes = [f"API:     {url}/{route}"] if has_model else []
        if served is None or isinstance(getattr(served, "network", None), LayeredModel):
            notes.append(f"Workers: trainkit serve worker --head {command_line(f'{url}/{with_token(token)}')}")
            if not address.is_exposed:
                notes.append("         For workers on other machines, start this with --host 0.0.0.0.")
        return serve(app, address, served.name if served else "Head", with_token(token), browser, notes)


def run_worker(
    link: str, name: str | None, memory: int | None, device: str, cache: Path | None, address: Address | None
) -> int:
    parts = urlsplit(checked_url(link, "--head"))
    head = re.sub(r"(/v1)?/*$", "", parts._replace(query="", fragment="").geturl())
    token = parse_qs(parts.query).get("token", [""])[0] or secret(TOKEN)
    weight_cache, url = cache or data_root() / "layers", address.urls[0] if address else None
    worker = Worker(head, token, name, memory_of(memory, device), pick_device(device), weight_cache, url)
    with StopSignals(saves=False) as signals, ExitStack() as stack:
        if address:
            stack.enter_context(running(worker_app(worker, address, token), address))
            print(f"Worker: {url}/{with_token(token)}", flush=True)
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
