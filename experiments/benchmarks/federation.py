"""Federated training: what a round costs, what it gains, what it withstands, and how many it serves."""

import asyncio
import itertools
import json
import os
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median, quantiles
from typing import Any
from unittest import mock

import httpx
import numpy as np
import yaml
from bench import CONFIGS, TRAINKIT, Setting, served

import trainkit
from trainkit.config.load import load_config
from trainkit.federated.client.connection import Client
from trainkit.federated.protocol.weights import Vector, WeightSpec
from trainkit.federated.rounds.job import Job
from trainkit.runs.rounds import all_rounds
from trainkit.web.framing import pack, unpack

HERE = Path(__file__).parent
HIDDEN, ROUNDS = [1024, 1024, 1024], 14  # with 8 characters of 65 in, 2.7M parameters
QUIET: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
CAPTURED: dict[str, Any] = QUIET | {"stdout": subprocess.PIPE}


def _character_mlp(setting: Setting, hidden: list[int], **federated: Any) -> dict[str, Any]:
    return {
        "data": {"path": str(setting.text)},
        "model": {"kind": "mlp", "hidden": hidden, "he_init": True},
        "optim": {"kind": "sgd", "lr": 0.3, "schedule": "constant", "warmup": 0, "clip": 0},
        "train": {"batch": 32, "micro_batch": 1000, "eval_examples": 2000},
        "federated": {"deadline": 180, **federated},  # named, so that every round waits for all k
    }


@contextmanager
def coordinator(setting: Setting, config: dict[str, Any]) -> Iterator[tuple[str, Path]]:
    """The invite link, and the job's folder."""
    (root := setting.scratch / f"runs{time.monotonic_ns()}").mkdir()
    (root / "job.yaml").write_text(yaml.safe_dump(config))
    command = [*TRAINKIT, "serve", "coordinator", str(root / "job.yaml"), "--runs", str(root), "--port", "0"]
    with served([*command, "--no-browser"]) as (_, link):
        yield link, next(root.glob("*_seed*"))


def _seconds_per_round(ends: list[float]) -> float:
    return median(later - earlier for earlier, later in itertools.pairwise(ends[2:]))


def rounds(setting: Setting) -> dict[str, Any]:
    """Seconds a round, with four volunteers that train nothing. Ours still scores 16 examples and stores all."""
    config = _character_mlp(setting, HIDDEN, rounds=ROUNDS, validation_gate=False, outer_lr=1, outer_momentum=0)
    config["train"]["eval_examples"] = 16
    repeats = []
    for _ in range(5):
        with coordinator(setting, config) as (link, run):
            idle = [subprocess.Popen([sys.executable, HERE / "idle_volunteer.py", link]) for _ in range(4)]
            assert not any(process.wait() for process in idle)
        repeat = {"ours": _seconds_per_round([folder.record()["ts"] for folder in all_rounds(run)])}
        if setting.peers:
            repeat["Flower"] = _flower(setting.peers)
            repeat["ours / Flower"] = repeat["ours"] / repeat["Flower"]
        repeats.append(repeat)
    return {name: median(repeat[name] for repeat in repeats) for name in repeats[0]}


def _flower(python: Path) -> float:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
    script, rest = [str(python), str(HERE / "flower_round.py")], [address, json.dumps([520, *HIDDEN, 65]), str(ROUNDS)]
    server = subprocess.Popen([*script, "server", *rest], env=environment, **CAPTURED)
    time.sleep(4)  # a client that finds no server gives up
    clients = [subprocess.Popen([*script, "client", *rest], env=environment, **QUIET) for _ in range(4)]
    ends = json.loads(server.communicate()[0].splitlines()[-1])
    for client in clients:
        client.wait()
    return _seconds_per_round(ends)


def together(setting: Setting) -> dict[str, Any]:
    """Validation losses of configs/federated.yaml on Tiny Shakespeare."""
    path, runs = f"data.path={setting.text}", setting.scratch / "runs"
    config = load_config(CONFIGS / "federated.yaml", [path]).to_dict()
    plain = {key: value for key, value in config.items() if key != "federated"}
    batch, steps = config["train"]["batch"], config["federated"]["rounds"] * config["federated"]["local_steps"]
    nesterov = ["outer_optimizer=nesterov", "outer_lr=0.8", "outer_momentum=0.9"]
    parallel = [f"train.steps={steps}", f"train.batch={4 * batch}"]
    variants = {
        "one volunteer alone": (plain, [f"train.steps={steps}"]),
        "four volunteers": (config, []),
        "four volunteers, Nesterov": (config, [f"federated.{key}" for key in nesterov]),
        "four volunteers, sparse": (config, ["federated.compress=sparse"]),
        "data parallel": (plain, parallel),
        "data parallel, Muon": (plain, [*parallel, "optim.kind=muon", "optim.lr=0.02"]),
    }
    found: dict[str, Any] = {
        name: [trainkit.train(base, [*more, f"seed={seed}"], runs=runs).val_loss for seed in range(setting.seeds)]
        for name, (base, more) in variants.items()
    }
    return found


def traffic(setting: Setting) -> dict[str, Any]:
    """MB a round between a coordinator and four real volunteers, and the last loss. Shards are counted too."""
    jobs = {
        "MLP, 2.7M parameters": _character_mlp(setting, HIDDEN, rounds=20),
        "decoder, 91k parameters": _decoder(setting),
        "decoder, 1.05M parameters": _decoder(setting, "model.layers=4", "model.width=160", "model.mlp_width=320"),
    }
    return {
        name: {compress: _traffic_of(setting, config, compress) for compress in ("none", "int8", "sparse")}
        for name, config in jobs.items()
    }


def _decoder(setting: Setting, *keys: str) -> dict[str, Any]:
    return load_config(
        CONFIGS / "federated.yaml", [f"data.path={setting.text}", "federated.deadline=180", *keys]
    ).to_dict()


def _traffic_of(setting: Setting, config: dict[str, Any], compress: str) -> dict[str, float]:
    with coordinator(setting, config | {"federated": config["federated"] | {"compress": compress}}) as (link, run):
        command = [*TRAINKIT, "volunteer", link, "train.threads=1", "--json"]
        volunteers = [subprocess.Popen(command, **CAPTURED) for _ in range(4)]
        reports = [json.loads(process.communicate()[0]) for process in volunteers]
    total = sum(report["bytes_sent"] + report["bytes_received"] for report in reports)
    records = [folder.record() for folder in all_rounds(run)]
    return {
        "MB a round": total / len(records) / 1e6,
        "val_loss": records[-1]["result"]["val_loss"],
        "updates": sum(len(record["updates"]) for record in records),
    }


def _reversed(_: WeightSpec, start: Vector, honest: Vector, strength: float) -> Vector:
    return np.asarray(start - strength * (honest - start), np.float32)


def _rescaled(spec: WeightSpec, _: Vector, honest: Vector, strength: float) -> Vector:
    """ReLU lets one layer grow by what the next shrinks by, with no change to any prediction."""
    first, first_bias, second, _bias = spec.views(update := honest.copy()).values()
    first.mul_(1 + strength), first_bias.mul_(1 + strength), second.div_(1 + strength)
    return update


def harm(setting: Setting) -> dict[str, Any]:
    """The character MLP's loss when one volunteer of four sends the most harmful update that passes the gates."""
    submit = Job.submit

    def loss(aggregator: str, attack: Callable[[WeightSpec, Vector, Vector, float], Vector] | None) -> Any:
        def harmful(job: Job, ticket: Any, read: Any) -> Any:
            for strength in (8, 4, 2, 1, 0.5, 0.25) if attack and ticket.user == "volunteer 1" else ():
                update = {"weights": attack(job.spec, job.state.weights, read()["weights"], strength)}  # type: ignore[misc]
                entry = submit(job, ticket.model_copy(update={"task_id": f"{ticket.task_id}-{strength}"}), update.copy)
                if "file" in entry:
                    return entry
            return submit(job, ticket, read)

        rules = {"rounds": 20, "local_steps": 100, "outer_lr": 1, "outer_momentum": 0, "aggregator": aggregator}
        with mock.patch.object(Job, "submit", harmful):
            try:
                return trainkit.train(_character_mlp(setting, [128], **rules), runs=setting.scratch / "runs").val_loss
            except trainkit.TrainkitError:
                return "failed"

    attacks = {"honest": None, "reversed": _reversed, "rescaled": _rescaled}
    return {
        aggregator: {name: loss(aggregator, attack) for name, attack in attacks.items()}
        for aggregator in ("mean", "median", "trimmed_mean", "clip")
    }


_PROBE = """
import http.client, json, sys, time, urllib.parse
host, path, invite = sys.argv[1:]
connection, seconds, status = http.client.HTTPConnection(host), [], "running"
while status == "running":
    start = time.perf_counter()
    connection.request("GET", path, headers={"x-invite": invite})
    status = json.loads(connection.getresponse().read())["state"]["status"]
    seconds.append(time.perf_counter() - start)
    time.sleep(0.02)
print(json.dumps(seconds))
"""


def crowd(setting: Setting) -> dict[str, Any]:
    """200 volunteers at once, who send the weights straight back, while another process asks for the status."""
    found = {}
    for k, count in ((20, 40), (200, 4)):
        with coordinator(setting, _character_mlp(setting, [128], k=k, shards=200, rounds=count)) as (link, run):
            client = Client(link)
            where = [client.url.partition("//")[2], f"/jobs/{client.job}/status", str(client.invite)]
            probe = subprocess.Popen([sys.executable, "-c", _PROBE, *where], stdout=subprocess.PIPE)
            statuses, receipted = asyncio.run(_crowd(client))
            seconds = json.loads(probe.communicate()[0])
        counted = {update["task_id"] for folder in all_rounds(run) for update in folder.record()["updates"]}
        found[f"k={k}"] = {
            "replies": statuses,
            "receipts": len(receipted),
            "lost": len(receipted - counted),
            "status ms, median": 1000 * median(seconds),
            "status ms, 99th percentile": 1000 * quantiles(seconds, n=100)[-1],
        }
    return found


async def _crowd(client: Client) -> tuple[Counter[int], set[str]]:
    statuses, receipted, context = Counter[int](), set[str](), httpx.create_ssl_context()

    async def count(response: httpx.Response) -> None:
        statuses[response.status_code] += 1

    async def volunteer(name: str) -> None:
        options: dict[str, Any] = {"headers": {"x-invite": client.invite}, "event_hooks": {"response": [count]}}
        async with httpx.AsyncClient(
            base_url=f"{client.url}/jobs/{client.job}/", timeout=300, verify=context, **options
        ) as http:
            while (turn := (await http.post("turns", json={"volunteer": name, "patience": 10})).json())[
                "status"
            ] == "running":
                if "ticket" in turn:
                    await http.get(f"shards/{turn['shard']}")
                    message = pack({"round": turn["round"]}, unpack((await http.get("weights")).content)[1])
                    headers = {"x-ticket": json.dumps(turn["ticket"]), "x-sig": turn["sig"]}
                    if (await http.post("submit", headers=headers, content=message)).is_success:
                        receipted.add(turn["ticket"]["task_id"])

    await asyncio.gather(*(volunteer(f"v{number}") for number in range(200)))
    return statuses, receipted
