"""Serving: tokens a second beside transformers, over workers, over slow links; and a worker's memory."""

import asyncio
import os
import secrets
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from statistics import median
from typing import Any

import httpx
import psutil
import torch
from batching import imports_bytes
from bench import TRAINKIT, Setting, served

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
PROMPT, TOKENS, REPEATS = "Once upon a time, in a small village by the sea, there lived", 64, 5
DELAY = 0.05  # seconds, each way


@contextmanager
def _cluster(model: str, workers: int = 0, delay: float = 0) -> Iterator[tuple[httpx.Client, list[int]]]:
    """A client of the head, and the workers' process ids."""
    command = [*TRAINKIT, "serve", "model", model, "--port", "0", "--no-browser", "--workers", str(workers)]
    command += ["--context", "256", "--cache-tokens", "1024"]
    token = secrets.token_urlsafe()
    with served(command, env=os.environ | {"SECRET_TOKEN": token}) as (_, link), ExitStack() as stack:
        url = link.partition("/?")[0]
        client = httpx.Client(base_url=url, headers={"authorization": f"Bearer {token}"}, timeout=600)
        port = int(url.rpartition(":")[2])
        head = f"http://127.0.0.1:{_delaying_proxy(port, delay) if delay else port}/?token={token}"
        pids = []
        for _number in range(workers):
            process = subprocess.Popen(
                [*TRAINKIT, "serve", "worker", "--head", head, "--memory", "4GB"], stderr=subprocess.DEVNULL
            )
            stack.callback(process.wait)
            stack.callback(process.terminate)
            pids.append(process.pid)
        while client.get("/api/cluster").json()["state"] != "ready":
            time.sleep(0.2)
        _ask(client)
        yield client, pids


def _ask(client: httpx.Client) -> str:
    answer = client.post("/v1/completions", json={"prompt": PROMPT, "max_tokens": TOKENS, "temperature": 0}).json()
    assert answer["usage"]["completion_tokens"] == TOKENS
    return str(answer["choices"][0]["text"])


def _tokens_per_second(variants: dict[str, Callable[[], int]]) -> dict[str, float]:
    """Median tokens a second of two interleaved variants, and second / first. Each returns its count of replies."""
    repeats = []
    for _ in range(REPEATS):
        repeat = {}
        for name, variant in variants.items():
            start = time.perf_counter()
            repeat[name] = variant() * TOKENS / (time.perf_counter() - start)
        first, second = repeat.values()
        repeats.append(repeat | {"ratio": second / first})
    return {name: median(repeat[name] for repeat in repeats) for name in repeats[0]}


def decoding(setting: Setting) -> dict[str, Any]:
    """Ours is timed through HTTP. Both sides compute in float32, and must generate the same text."""
    return {model: _beside_transformers(model) for model in MODELS}


def _beside_transformers(name: str) -> dict[str, float]:
    import transformers

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(PROMPT, return_tensors="pt")

    def generate() -> str:
        ids = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False, pad_token_id=tokenizer.eos_token_id)
        return str(tokenizer.decode(ids[0, inputs.input_ids.shape[1] :]))

    with _cluster(name) as (client, _):
        assert generate() == _ask(client)
        return _tokens_per_second({"transformers": lambda: bool(generate()), "ours": lambda: bool(_ask(client))})


def pipeline(setting: Setting) -> dict[str, Any]:
    found: dict[str, Any] = {}
    with _cluster(MODELS[0]) as (alone, _), _cluster(MODELS[0], workers=2) as (split, pids):
        assert _ask(alone) == _ask(split)
        found["loopback"] = _tokens_per_second(
            {"one process": lambda: bool(_ask(alone)), "two workers": lambda: bool(_ask(split))}
        )
        share = split.get("/api/cluster").json()["workers"][0]["needs"]
        used, peak = psutil.Process(pids[0]).memory_info().rss, _peak(pids[0])
    imports = imports_bytes()
    found["a worker's MB"] = {
        "span and cache": share / 1e6,
        "beyond its imports": (used - imports) / 1e6,
        "at its peak": (peak - imports) / 1e6,
    }
    with _cluster(MODELS[0], workers=2, delay=DELAY) as (slow, _), ThreadPoolExecutor(4) as pool:
        found["50 ms links"] = _tokens_per_second(
            {"one": lambda: bool(_ask(slow)), "four": lambda: len(list(pool.map(_ask, [slow] * 4)))}
        )
    return found


def _peak(pid: int) -> int:
    with open(f"/proc/{pid}/status") as status:  # noqa: PTH123
        return next(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM"))


def _delaying_proxy(port: int, delay: float) -> int:
    """Start a proxy to `port` that adds `delay` seconds each way, with no bandwidth limit. Returns its port."""

    async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while data := await reader.read(1 << 20):
            loop.call_later(delay, writer.write, data)
        loop.call_later(delay, writer.close)

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(forward(reader, far_writer), forward(far_reader, writer), return_exceptions=True)

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(connect, "127.0.0.1", 0))
    threading.Thread(target=loop.run_until_complete, args=(server.serve_forever(),), daemon=True).start()
    return int(server.sockets[0].getsockname()[1])
