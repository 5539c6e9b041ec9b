"""Three real sites through a kill of each, with all that they send recorded on the wire."""

import json
import re
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import h11
import numpy as np
import pytest

import trainkit
from tests.federated.conftest import SITES, state_of
from tests.federated.protocol.test_secure_aggregation import looks_random
from tests.helpers import REPOSITORY, announced, newest_run, strict_json, wait_for
from trainkit.federated.client.admin import invite_link
from trainkit.runs.rounds import RoundFolder
from trainkit.web.framing import unpack

ROUNDS = 24
# For each route, all the fields that docs/sites.md lets a site send to it.
FIELDS = {
    "turns": {"volunteer", "user", "holds", "patience", "heartbeats", "examples", "key", "nonce"},
    "heartbeat": {"round", "task_id", "shard"},
    "scores": {"weights_sha256", "examples", "epsilon", "sums"},
    "budget": {"cost", "is_spent"},
}
HEADERS = {"host", "accept", "accept-encoding", "connection", "user-agent", "content-length", "content-type"}
HEADERS |= {"x-invite", "x-ticket", "x-sig"}


@contextmanager
def wiretap(port):
    """A proxy to a port. Yields its own port, and for each connection all that the client has sent."""
    streams = []

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            def copy(source, target, seen):
                with suppress(OSError):
                    while chunk := source.recv(65536):
                        seen += chunk
                        target.sendall(chunk)
                with suppress(OSError):
                    target.shutdown(socket.SHUT_RDWR)

            with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as upstream:
                streams.append(sent := bytearray())
                threading.Thread(target=copy, args=(upstream, self.request, bytearray()), daemon=True).start()
                copy(self.request, upstream, sent)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_address[1], streams
        server.shutdown()


def requests_in(stream):
    """Each whole request, with its body. A kill may have cut the last one short."""
    while stream:
        connection = h11.Connection(h11.SERVER)
        connection.receive_data(bytes(stream))
        request, body = connection.next_event(), b""
        while isinstance(event := connection.next_event(), h11.Data):
            body += event.data
        if not isinstance(event, h11.EndOfMessage):
            return
        yield request, body
        stream = connection.trailing_data[0]


def check_request(request, body, sizes):
    """Returns the masked words, if it is an update."""
    target = urlsplit(request.target.decode())
    route = target.path.rpartition("/")[2]
    assert {name.decode() for name, _ in request.headers} <= HEADERS
    assert target.query.partition("=")[0] in ("", "user", "have") and "&" not in target.query
    if request.method != b"POST":
        assert not body
    elif route == "submit":
        header, payload = unpack(body)
        assert header.keys() == {"round", "base", "form"} and header["form"] == "masked"
        assert looks_random(np.frombuffer(payload, "<u4"))
        return bytes(payload)
    else:
        fields = json.loads(body)
        assert fields.keys() == FIELDS[route] and not fields.get("sums") and not fields.get("holds")
        assert fields.get("examples", sizes[0]) in sizes
    return None


@pytest.mark.lengthy
@pytest.mark.parametrize("noise", [[], ["federated.privacy.epsilon=8"]], ids=["masks", "masks and noise"])
def test_three_sites_finish_through_kills_and_send_only_what_the_manual_lists(plants, spawn, cli, noise):
    job = [REPOSITORY / "configs/private.yaml", "data.path=sample.csv", "data.label=species", "train.threads=1"]
    job += ["federated.sites=north,south,east", f"federated.rounds={ROUNDS}", *noise]

    def coordinator(port):
        process = spawn("serve", "coordinator", *job, "--port", port, "--no-browser")
        return process, int(announced(process).split(":")[2].partition("/")[0])

    def site(name):
        link = invite_link(f"http://127.0.0.1:{tap}", run.id, name=name)
        return spawn("volunteer", link, "--data", f"{name}.csv", "--require-masks", "--json")

    (server, port), run = coordinator(0), newest_run()
    with wiretap(port) as (tap, streams):
        sites = {name: site(name) for name in SITES}
        for number, name in zip((2, 7, 12), SITES, strict=True):
            wait_for(RoundFolder.of(run.path, number).entries)
            sites[name].kill()
            assert sites[name].wait() == -9
            sites[name] = site(name)
        wait_for(RoundFolder.of(run.path, 17).entries)
        server.kill()
        server.wait()
        coordinator(port)
        reports = [strict_json(process.communicate(timeout=200)[0]) for process in sites.values()]
    result = newest_run().store.current().result()
    assert {report["status"] for report in reports} == {"done"} and result["step"] == ROUNDS
    assert all(np.isfinite(report["val_loss"]) for report in reports)
    assert all(cli("aggregate", "--round", number, "--json").json["confirmed"] for number in range(ROUNDS))
    if noise:
        assert all(7.9 < report["epsilon"] <= 8 for report in reports)
    else:
        files = "federated.site_paths=north.csv,south.csv,east.csv"
        assert result["weights_sha256"] == trainkit.train(job[0], [*job[1:], files], runs="elsewhere").weights_sha256

    sizes = [report["examples"] for report in reports]
    updates = {check_request(request, body, sizes) for stream in streams for request, body in requests_in(stream)}
    assert len(updates - {None}) >= 3 * ROUNDS
    traffic = b"".join(streams)
    stored = b"".join(path.read_bytes() for path in run.path.rglob("*") if path.is_file())
    heights = {line.partition(",")[0] for name in SITES for line in Path(f"{name}.csv").read_text("utf-8").split()}
    private = [height for height in heights if height not in Path("sample.csv").read_text("utf-8")]
    assert len(private) > 150
    # A Unix time may end in a height's digits.
    traffic, stored = (re.sub(rb"\d{10}\.\d+", b"", content) for content in (traffic, stored))
    assert not [height for height in private if height.encode() in traffic or f"{height},".encode() in stored]
    for name in SITES:
        assert json.loads((state_of(name) / "site.json").read_text())["private_key"].encode() not in traffic + stored
