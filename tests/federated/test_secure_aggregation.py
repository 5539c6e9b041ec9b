import json
import shutil
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import trainkit
from tests.federated.conftest import SITES, join, train_sites
from tests.helpers import announced, flip_byte, newest_run, strict_json, wait_for
from trainkit.federated import masks
from trainkit.federated.admin import invite_link
from trainkit.federated.group import Group
from trainkit.federated.sites.site import SiteTurn
from trainkit.runs.folder import RunFolder
from trainkit.runs.rounds import RoundFolder, all_rounds
from trainkit.training.tensors import read_arrays

SECURE = ["federated.secure_aggregation=true"]
FILES = "federated.site_paths=north.csv,south.csv,east.csv"


def weights_of(run):
    return load_file(RunFolder(Path(run)).store.current().path / "model.safetensors")


def looks_random(words):
    """An update in fixed point has only small values. Half of all uniform ones are beyond 2**30."""
    return 0.3 < np.mean(np.abs(words.view(np.int32).astype(np.int64)) > 2**30) < 0.7


def test_masks_cancel_only_in_the_whole_sum_and_in_one_context():
    private = {name: masks.new_private_key() for name in "abcd"}
    keys = {name: masks.public_key(key) for name, key in private.items()}
    differences = np.random.default_rng(0).standard_normal((4, 5000)).astype(np.float32) / 10
    shares = [0.1, 0.2, 0.3, 0.4]

    def update(n, context="round 0"):
        return masks.masked(differences[n], shares[n], "abcd"[n], private["abcd"[n]], keys, context)

    updates = list(map(update, range(4)))
    np.testing.assert_allclose(
        masks.unmasked_mean(updates), shares @ differences.astype(float), atol=2 / masks.SCALE, rtol=0
    )
    assert all(looks_random(sum(one["masked"] for one in updates[:count])) for count in (1, 2, 3))
    assert looks_random(update(0, "round 1")["masked"] - updates[0]["masked"])
    for wrong in (updates[:3], [*updates[:3], update(3, "round 1")]):
        with pytest.raises(masks.MasksDiffer):
            masks.unmasked_mean(wrong)
    with pytest.raises(trainkit.TrainkitError, match="diverged"):
        masks.masked(np.float32([np.nan]), 0.5, "a", private["a"], keys, "")


def test_a_round_equals_the_plain_mean_and_aggregate_checks_it(plants, cli):
    plain, secure = (trainkit.train(plants, [FILES, "federated.rounds=1", *more]) for more in ([], SECURE))
    torch.testing.assert_close(weights_of(secure), weights_of(plain), atol=2 / masks.SCALE, rtol=0)
    assert cli("aggregate", secure.run_dir).out.count("masked") == 3
    flip_byte(secure.run_dir / "rounds/00000/1.safetensors")
    assert "1.safetensors" in cli("aggregate", secure.run_dir, status=1).err


def test_a_round_waits_for_a_missing_site_until_the_owner_goes_on_without_it(hub, plants, cli, monkeypatch):
    monkeypatch.setattr("trainkit.federated.hosted.LONG_WAIT", 0.1)
    shutil.copy("sample.csv", "west.csv")
    hub.start(plants, [*SECURE, "federated.sites=north,south,east,west"])
    train_sites(hub, [*SITES, "west"], rounds=1)
    train_sites(hub, SITES, rounds=1)
    wait_for(lambda: "round 1 waits for 'west'\n" in (newest_run().path / "log.txt").read_text())
    assert "waits for west" in cli("aggregate", "--round", 1, status=2).err
    assert "federated.sites=north,south,east" in cli("job", "revoke", "--name", "west", "--url", hub.url).out
    assert "3 sites or more" in cli("resume", hub.job, "federated.sites=north,south", status=2).err
    cli("resume", hub.job, "federated.sites=north,south,east")
    train_sites(hub)
    assert "invite another" in cli("job", "revoke", "--name", "east", "--url", hub.url).out
    run = newest_run()
    assert [len(RoundFolder.of(run.path, n).record()["updates"]) for n in range(4)] == [4, 3, 3, 3]
    abandoned = [read_arrays(path)["masked"] for path in run.path.glob("rounds/set-aside/*/*.safetensors")]
    assert len(abandoned) == 3 and looks_random(sum(abandoned))
    assert run.store.current().result()["val_acc"] > 0.9 and cli("aggregate", "--round", 1, "--json").json["confirmed"]


def test_a_restarted_site_sends_the_same_bytes_and_never_masks_twice(hub, plants):
    hub.start(plants, SECURE)
    train_sites(hub, rounds=1)

    def message():
        with join(hub, "north") as (remote, _):
            turn = remote._next_turn()
            remote._catch_up(turn["round"], turn["weights"])
            return remote.site.key, (made := remote._message(turn)) and made[0]

    key, first = message()
    assert message() == (key, first)
    for stored in Path("user-config").rglob("*.update"):
        stored.unlink()
    assert message() == (key, None) and message()[0] != key
    train_sites(hub)
    assert newest_run().state == "completed"


def test_a_site_sends_nothing_to_a_group_that_would_expose_it(hub, plants):
    hub.start(plants, SECURE)
    with join(hub, "north") as (remote, _):
        site, other = remote.site, {"key": masks.public_key(masks.new_private_key()), "examples": 5}
        own = {"key": site.key, "examples": site.task.train_size}
        for members in ({"north": own, "a": other}, {"north": own, "a": other, "b": other}, None):
            with pytest.raises(trainkit.TrainkitError, match="Nothing was sent"):
                site.train(SiteTurn(0, site.volunteer.current_weights(), members and Group(members, None, 0)), print)
        with pytest.raises(trainkit.InputError, match="already training"), join(hub, "north"):
            pass
        recipe = remote._client.json("GET", "jobs", hub.job, "recipe")
        recipe["config"]["federated"]["secure_aggregation"] = False
        with pytest.raises(trainkit.InputError, match="joined the job with"):
            remote._build(recipe)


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


@pytest.mark.lengthy
def test_three_sites_train_through_kills_and_nothing_of_theirs_reaches_the_coordinator(plants, spawn, cli):
    def coordinator(port):
        process = spawn("serve", "coordinator", plants, *SECURE, "federated.rounds=30", "--port", port, "--no-browser")
        return process, int(announced(process).split(":")[2].partition("/")[0])

    def site(name):
        link = invite_link(f"http://127.0.0.1:{tap}", run.id, name=name)
        return spawn("volunteer", link, "--data", f"{name}.csv", "--json")

    (server, port), run = coordinator(0), newest_run()
    with wiretap(port) as (tap, streams):
        sites = {name: site(name) for name in SITES}
        wait_for(lambda: RoundFolder.of(run.path, 3).entries())
        sites["south"].kill()
        sites["south"] = site("south")
        wait_for(lambda: RoundFolder.of(run.path, 12).entries())
        server.kill()
        server.wait()
        coordinator(port)
        reports = [strict_json(process.communicate(timeout=200)[0]) for process in sites.values()]
    assert {report["status"] for report in reports} == {"done"} and min(one["val_acc"] for one in reports) > 0.8
    assert newest_run().store.current().result()["val_acc"] > 0.9
    assert all(cli("aggregate", "--round", number, "--json").json["confirmed"] for number in range(30))

    traffic, stored = b"".join(streams), b"".join(path.read_bytes() for path in run.path.rglob("*") if path.is_file())
    heights = {line.partition(",")[0] for name in SITES for line in Path(f"{name}.csv").read_text("utf-8").split()}
    private = [height for height in heights if height not in Path("sample.csv").read_text("utf-8")]
    assert len(private) > 150 and not [
        one for one in private if one.encode() in traffic or f"{one},".encode() in stored
    ]
    assert traffic.count(b"/submit ") == traffic.count(b'"form": "masked"') >= 90
    for folder in all_rounds(run.path):
        for path in folder.path.glob("*.safetensors"):
            [(name, words)] = read_arrays(path).items()
            assert name == "masked" and looks_random(words) and words.tobytes() in traffic
    for state in Path("user-config").rglob("site.json"):
        assert json.loads(state.read_text())["private_key"].encode() not in traffic + stored


def test_after_a_rollback_the_sites_go_on_with_new_masks(hub, plants, cli):
    hub.start(plants, SECURE)
    train_sites(hub, rounds=2)
    cli("rollback", "--to", 1)
    cli("resume")
    assert train_sites(hub)[0].status == "done"
    run = newest_run()
    undone, redone = (
        sorted(run.path.glob(f"rounds/{where}/*.safetensors")) for where in ("set-aside/00001-*", "00001")
    )
    assert all(looks_random(read_arrays(a)["masked"] - read_arrays(b)["masked"]) for a in undone for b in redone)
    assert len(undone) == len(redone) == 3
