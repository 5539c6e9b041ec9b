"""Where a server listens, and the address at which people reach it."""

import errno
import ipaddress
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from trainkit.base.errors import InputError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


@dataclass(frozen=True)
class Address:
    """A socket that is already listening, so that a port in use is refused before any other work."""

    listener: socket.socket
    public_url: str | None = None

    @staticmethod
    def bind(host: str, port: int, public_url: str | None = None) -> "Address":
        if public_url is not None:
            public_url = checked_url(public_url, "--public-url")
        if not 0 <= port <= 65535:
            raise InputError(f"--port should be from 0 (any free port) to 65535, not {port}.")
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host.strip("[]"), port), family=family, backlog=1024)
        except (OSError, TypeError) as error:
            raise InputError(_bind_error(error, host, port)) from None
        # Connections inherit this. Without it, a reply's body waits 40 ms for its headers to be acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return Address(listener, public_url)

    @property
    def host(self) -> str:
        return str(self.listener.getsockname()[0])

    @property
    def port(self) -> int:
        return int(self.listener.getsockname()[1])

    @property
    def is_exposed(self) -> bool:
        """Whether anyone but this machine's own users can reach it."""
        return self.public_url is not None or not is_loopback(self.host)

    @property
    def local_url(self) -> str:
        return self._url({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host))

    @property
    def urls(self) -> list[str]:
        """The URLs at which other machines can reach it, the most likely first."""
        if self.public_url:
            return [self.public_url]
        if not ipaddress.ip_address(self.host).is_unspecified:
            return [self.local_url]
        return [self._url(host) for host in _network_hosts(self.listener.family)] or [self.local_url]

    def _url(self, host: str) -> str:
        return f"http://{f'[{host}]' if ':' in host else host}:{self.port}"


def checked_url(url: str, what: str) -> str:
    """An http or https address, without its last slash."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.rstrip("/")
    except ValueError:
        pass
    raise InputError(f"{what} should be a full URL, such as https://example.org or http://192.168.1.7:8008.")


def _bind_error(error: Exception, host: str, port: int) -> str:
    number = getattr(error, "errno", None)
    if number == errno.EADDRINUSE:
        return (
            f"Port {port} is in use. If that is trainkit already, open http://127.0.0.1:{port}. "
            f"Otherwise choose another: --port {port % 65535 + 1}"
        )
    if number == errno.EACCES:
        return f"This user may not listen on port {port}. Choose one above 1023 with --port."
    return (
        f"Cannot listen on {host!r}: it is not an address of this machine. Use 127.0.0.1, or 0.0.0.0 for every network."
    )


def _network_hosts(family: int) -> list[str]:
    """This machine's addresses, those of containers' and virtual machines' bridges last."""
    import psutil

    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    found = [
        (name.startswith(("docker", "br-", "veth", "virbr", "vmnet", "vEthernet")), entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in up and entry.family == family
    ]
    usable = [pair for pair in found if not is_loopback(pair[1]) and not ipaddress.ip_address(pair[1]).is_link_local]
    return [host for _, host in sorted(usable, key=lambda pair: pair[0])]
