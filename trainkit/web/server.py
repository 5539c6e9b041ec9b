"""Running an application until it is told to stop, and telling people where it is."""

import asyncio
import io
import os
import sys
import threading
import time
import webbrowser
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import urlencode

import uvicorn
from starlette.types import ASGIApp

from trainkit.base.console import say
from trainkit.base.errors import TrainkitError, explain
from trainkit.base.signals import StopSignals
from trainkit.web.address import Address
from trainkit.web.guard import TOKEN
from trainkit.web.secrets import new_secret, secret

MAX_MESSAGE = 64 << 20  # bytes, on a WebSocket


def token_for(address: Address) -> str:
    """On loopback only other accounts need the token, so a config folder that cannot be written stops nothing."""
    try:
        return secret(TOKEN)
    except OSError as error:
        if address.is_exposed:
            raise
        say(f"note   No token can be kept. To let other accounts in, set {TOKEN}. {explain(error)}")
        return new_secret()


@contextmanager
def running(app: ASGIApp, address: Address) -> Iterator[None]:
    """Serve from a thread, which leaves the signals to the caller. Requests are not logged: they may hold a token."""
    config = uvicorn.Config(
        app, log_level="error", access_log=False, lifespan="off", server_header=False, proxy_headers=False
    )
    config.timeout_graceful_shutdown, config.timeout_keep_alive, config.backlog = 5, 30, 1024
    config.ws, config.ws_max_size = "websockets-sansio", MAX_MESSAGE
    config.ws_ping_interval = None  # a head has its own pings
    config.ws_per_message_deflate = False  # tensors do not compress
    server = uvicorn.Server(config)

    def run() -> None:
        """Windows's default event loop would stop listening for good when one client drops while it connects."""
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            runner.run(server.serve([address.listener.dup()]))

    thread = threading.Thread(target=run, name="trainkit-server", daemon=True)
    with address.listener:
        thread.start()
        while not server.started:
            if not thread.is_alive():
                raise TrainkitError("The server could not start.")
            time.sleep(0.005)
        try:
            yield
        finally:
            server.should_exit = True
            thread.join()


def serve(
    app: ASGIApp,
    address: Address,
    what: str,
    suffix: str,
    browser: bool,
    notes: Sequence[str] = (),
    browser_suffix: str | None = None,
) -> int:
    """Serve until a signal arrives, and return its number.

    `suffix` is appended to the printed URLs, and to the one that the browser opens unless `browser_suffix` is given.
    """
    sys.setswitchinterval(0.001)  # a request waits for the GIL many times, by default 5 ms each time
    with StopSignals(saves=False) as signals, running(app, address):
        first, *others = (f"{url}/{suffix}" for url in address.urls)
        print(f"{what}: {first}", *(f"  or {url}" for url in others), *notes, sep="\n", flush=True)
        if address.is_exposed:
            print(_qr_code(first), file=sys.stderr)
        print("Press Ctrl-C to stop.", file=sys.stderr, flush=True)
        if browser and _has_screen():
            opened = f"{address.local_url}/{suffix if browser_suffix is None else browser_suffix}"
            threading.Thread(target=webbrowser.open, args=(opened,), daemon=True).start()
        while not signals.received:
            time.sleep(0.25)
    return signals.received


def with_token(token: str | None) -> str:
    return f"?{urlencode({'token': token})}" if token else ""


def _qr_code(url: str) -> str:
    import segno

    drawing = io.StringIO()
    has_blocks = (sys.stderr.encoding or "").lower().startswith("utf")  # otherwise it is drawn in colours
    segno.make_qr(url).terminal(drawing, border=2, compact=has_blocks)
    return drawing.getvalue()


def _has_screen() -> bool:
    """With no display, Python would start a text browser over the server's own terminal."""
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
