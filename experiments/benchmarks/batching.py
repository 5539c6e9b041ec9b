"""Serving under load: streams, the prefix cache and quantisation beside llama.cpp; sampling; memory over time."""

import json
import math
import random
import subprocess
import sys
import time
import timeit
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import httpx
import psutil
import torch
from bench import TRAINKIT, Setting, served, train

from trainkit.experiment.pretrained import open_model
from trainkit.exporters.gguf.file import write_gguf
from trainkit.hub.stored import StoredModel
from trainkit.inference.sampling import Sampler, Sampling
from trainkit.models.lm.quantize import kind_for, quantized_bytes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TOKENS, PROMPT_TOKENS, LOAD_MINUTES = 64, 14, 10
FORMS = {"16 bits": ([], "F16"), "int8": (["--quantize", "int8"], "Q8_0"), "int4": (["--quantize", "int4"], "Q4_0")}
_IMPORTS = (
    "import psutil, trainkit.cli.main, trainkit.serving.nodes, trainkit.inference.cpu.backend as backend; "
    "backend.Threads(); print(psutil.Process().memory_info().rss)"
)

Peer = Callable[[list[list[int]], int], list[float]]  # see llama_peer.py


@contextmanager
def _server(*arguments: str) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    command = [*TRAINKIT, "serve", "model", *arguments, "--port", "0", "--no-browser"]
    with served(command) as (process, link), httpx.Client(base_url=link.partition("/?")[0], timeout=600) as client:
        yield client, psutil.Process(process.pid)


def _stream(client: httpx.Client, prompt: list[int], tokens: int = TOKENS, model: str = "") -> str:
    request = {
        "model": model,
        "prompt": prompt,
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
    }
    events = client.post("/v1/completions", json=request).raise_for_status().text.split("data: ")[1:-1]
    return "".join(json.loads(event)["choices"][0]["text"] for event in events)


def _seconds(
    client: httpx.Client, prompts: list[list[int]], tokens: int = TOKENS, model: str = ""
) -> tuple[float, list[str]]:
    with ThreadPoolExecutor(len(prompts)) as pool:
        start, texts = time.perf_counter(), list(pool.map(lambda one: _stream(client, one, tokens, model), prompts))
    return time.perf_counter() - start, texts


def measure(setting: Setting, model: str = MODEL) -> dict[str, Any]:
    """Ours is timed through HTTP, and llama.cpp inside its own process. The rounds are interleaved."""
    stored = open_model(model, None, None)
    ids = stored.tokenizer.encode(setting.text.read_text()[:200_000])
    found = {}
    for form, (options, dtype) in FORMS.items():
        write_gguf(setting.scratch / dtype, stored, dtype, "peer")
        with _server(model, *options) as (client, process), _peer(setting, setting.scratch / dtype) as peer:
            _stream(client, ids[:PROMPT_TOKENS], 4)
            figures = defaultdict[str, list[float]](list)
            for number in range(setting.seeds):
                for name, value in _round(client, peer, ids[10_000 * number :]).items():
                    figures[name].append(value)
            cached_tokens = _cached_tokens(client)
            needed = imports_bytes() + _weight_bytes(stored, options) + cached_tokens * _token_bytes(stored)
            resident = process.memory_info().rss
            passages = [ids[1000 * number :][:256] for number in range(16)]
            found[form] = {name: median(values) for name, values in figures.items()} | {
                "MB": resident / 1e6,
                "of weights, KV cache and imports": resident / needed,
                "perplexity": _perplexity(client, passages),
                "llama.cpp perplexity": peer(passages, 0)[0],
            }
    return found


def larger(setting: Setting) -> dict[str, Any]:
    return measure(setting, LARGER_MODEL)


def _round(client: httpx.Client, peer: Peer, ids: list[int]) -> dict[str, float]:
    """Tokens a second. Each ratio is ours over llama.cpp's."""
    prompts = [ids[100 * number :][:PROMPT_TOKENS] for number in range(8)]
    short, long = [ids[1000:1900]], [ids[2000:4000]]
    pairs = [(_seconds(client, prompts[:1])[0], sum(peer(prompts[:1], TOKENS))) for _ in range(5)]  # each is brief
    one, their_one = map(median, zip(*pairs, strict=True))
    theirs = {"one": TOKENS / their_one}
    eight, together = _seconds(client, prompts)
    theirs["eight"] = 8 * TOKENS / sum(peer(prompts, TOKENS))
    assert together[0] == _stream(client, prompts[0])
    ours = {"one": TOKENS / one, "eight": 8 * TOKENS / eight, "prompt of 900": 900 / _seconds(client, short, 1)[0]}
    theirs["prompt of 900"] = 900 / peer(short, 1)[0]
    _, first_token, all_tokens = (_seconds(client, long, tokens)[0] for tokens in (1, 1, 1 + TOKENS))
    ours["at position 2,000"] = TOKENS / (all_tokens - first_token)  # both start from the prefix cache
    theirs["at position 2,000"] = TOKENS / peer(long, 1 + TOKENS)[-1]
    ratios = {f"{name}, ratio": ours[name] / theirs[name] for name in ours}
    return ours | {f"llama.cpp {name}": value for name, value in theirs.items()} | ratios


@contextmanager
def _peer(setting: Setting, file: Path) -> Iterator[Peer]:
    """Without --peers, its figures are NaN."""
    if not setting.peers:
        yield lambda *_: [float("nan")]
        return
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([setting.peers, Path(__file__).with_name("llama_peer.py")], text=True, **pipes) as process:

        def ask(prompts: list[list[int]], tokens: int) -> list[float]:
            assert process.stdout
            print(json.dumps([str(file), prompts, tokens]), file=process.stdin, flush=True)
            return list(json.loads(process.stdout.readline()))

        yield ask


def _perplexity(client: httpx.Client, passages: list[list[int]]) -> float:
    request = {"prompt": passages, "max_tokens": 0, "echo": True, "logprobs": 0}
    choices = client.post("/v1/completions", json=request).json()["choices"]
    return math.exp(-fmean(logprob for choice in choices for logprob in choice["logprobs"]["token_logprobs"][1:]))


def imports_bytes() -> int:
    """The resident memory of a server with no model. Call it once the kernels are cached, since compiling adds some."""
    return int(subprocess.check_output([sys.executable, "-c", _IMPORTS]))


def _cached_tokens(client: httpx.Client) -> float:
    [line] = [line for line in client.get("/metrics").text.splitlines() if line.startswith("trainkit_kv_cache_prefix")]
    return float(line.split()[1])


def _token_bytes(stored: StoredModel) -> int:
    """Of the KV cache, in float32."""
    return 2 * stored.config.layers * stored.config.kv_heads * stored.config.head_width * 4


def _weight_bytes(stored: StoredModel, options: list[str]) -> int:
    kind = options[-1] if options else None
    shapes = {name: tensor.shape for name, tensor in stored.weights.locations.items()}
    return sum(quantized_bytes(shape, kind_for(name, kind)) or 2 * math.prod(shape) for name, shape in shapes.items())


def adapters(setting: Setting) -> dict[str, Any]:
    """A LoRA run's tokens a second as a share of its base's, on one server."""
    _, run = train(setting.scratch, "finetune", "train.steps=2", "train.predictions=false")
    prompts = [list(range(100 * number, 100 * number + PROMPT_TOKENS)) for number in range(1, 9)]
    found = {}
    for form, (options, _) in FORMS.items():
        with _server(str(run), MODEL, *options) as (client, _):
            for count in (1, 8):
                rounds = [
                    [_seconds(client, prompts[:count], TOKENS, name)[0] for name in (MODEL, run.name)] for _ in range(7)
                ]
                found[f"{form}, {count} at once"] = median(base / adapted for base, adapted in rounds)
    return found


def sampling(setting: Setting) -> dict[str, Any]:
    """Milliseconds a token over Qwen's vocabulary."""
    logits, found = 3 * torch.randn(1, 151_936, generator=torch.Generator().manual_seed(0)), {}
    for name, how in {"plain": Sampling(1), "top_p": Sampling(1, None, 0.9), "both": Sampling(0.7, 20, 0.8)}.items():
        found[name] = 1000 * timeit.timeit(partial(Sampler(how).sample, logits), number=200) / 200
    return found


def endurance(setting: Setting) -> dict[str, Any]:
    """Resident MB at each minute, under six clients with short, long and repeated prompts, of which some hang up."""
    end, memory = time.monotonic() + 60 * LOAD_MINUTES, []

    def client_loop(seed: int) -> int:
        draws, count = random.Random(seed), 0
        while time.monotonic() < end:
            prompt = [draws.randrange(20, 40)] * draws.choice([5, 70, 400]) + draws.sample(range(99, 9999), 9)
            request = {"prompt": prompt, "max_tokens": draws.randrange(1, 99), "top_p": 0.9, "stream": True}
            with client.stream(
                "POST", "/v1/completions", json=request | {"logprobs": draws.choice([None, 5])}
            ) as reply:
                next(reply.raise_for_status().iter_lines()) if draws.random() < 0.2 else reply.raise_for_status().read()
            count += 1
        return count

    with _server(MODEL, "--cache-tokens", "2048") as (client, process), ThreadPoolExecutor(6) as pool:
        counts = pool.map(client_loop, range(6))
        for _ in range(LOAD_MINUTES):
            time.sleep(60)
            memory.append(process.memory_info().rss / 1e6)
        return {"requests": sum(counts), "MB": memory}
