"""Serving under load: streams, the prefix cache and quantisation beside llama.cpp; sampling; memory over time."""

import json
import random
import subprocess
import time
import timeit
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import httpx
import numpy as np
import psutil
import torch
from bench import TRAINKIT, Setting, served

from trainkit.experiment.pretrained import open_model
from trainkit.exporters.gguf.file import write_gguf
from trainkit.inference.sampling import Sampler, Sampling

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, PROMPT_TOKENS, LOAD_MINUTES = 64, 14, 10
FORMS = {"16 bits": ([], "F16"), "int8": (["--quantize", "int8"], "Q8_0"), "int4": (["--quantize", "int4"], "Q4_0")}


@contextmanager
def _server(*options: str) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    command = [*TRAINKIT, "serve", "model", MODEL, "--port", "0", "--no-browser", *options]
    with served(command) as (process, link), httpx.Client(base_url=link.partition("/?")[0], timeout=600) as client:
        yield client, psutil.Process(process.pid)


def _stream(client: httpx.Client, prompt: list[int], tokens: int = TOKENS) -> str:
    request = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    events = client.post("/v1/completions", json=request).raise_for_status().text.split("data: ")[1:-1]
    return "".join(json.loads(event)["choices"][0]["text"] for event in events)


def _seconds(client: httpx.Client, prompts: list[list[int]], tokens: int = TOKENS) -> tuple[float, list[str]]:
    with ThreadPoolExecutor(len(prompts)) as pool:
        start, texts = time.perf_counter(), list(pool.map(lambda one: _stream(client, one, tokens), prompts))
    return time.perf_counter() - start, texts


def measure(setting: Setting) -> dict[str, Any]:
    """Ours is timed through HTTP, and llama.cpp inside its own process. The rounds are interleaved."""
    stored = open_model(MODEL, None, None)
    ids = stored.tokenizer.encode(setting.text.read_text()[:60_000])
    prompts, passages = (
        [ids[1000 * n :][:length] for n in range(count)] for count, length in ((8, PROMPT_TOKENS), (4, 256))
    )
    found: dict[str, dict[str, list[float]]] = {form: defaultdict(list) for form in FORMS}
    with ExitStack() as stack:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        script = Path(__file__).with_name("llama_peer.py")
        peer = setting.peers and stack.enter_context(subprocess.Popen([setting.peers, script], text=True, **pipes))

        def ask_peer(form: str, name: str, given: list[list[int]], tokens: int) -> None:
            if peer and peer.stdin and peer.stdout:
                print(json.dumps([str(setting.scratch / FORMS[form][1]), given, tokens]), file=peer.stdin, flush=True)
                found[form][f"llama.cpp {name}"].append(float(peer.stdout.readline()))

        for form, (options, dtype) in FORMS.items():
            write_gguf(setting.scratch / dtype, stored, dtype, "peer")
            with _server(*options) as (client, process):
                own = found[form]
                _stream(client, prompts[0], 4)
                for _ in range(setting.seeds):
                    (one, alone), (eight, together) = _seconds(client, prompts[:1]), _seconds(client, prompts)
                    assert together[:1] == alone
                    own["one"].append(TOKENS / one)
                    own["eight"].append(8 * TOKENS / eight)
                    ask_peer(form, "one", prompts[:1], TOKENS)
                    ask_peer(form, "eight", prompts, TOKENS)
                own["MB"].append(process.memory_info().rss / 1e6)
                first, again = (_seconds(client, [ids[9000:][:length]], 1)[0] for length in (900, 908))
                own["900 tokens, seconds"].append(first)
                own["again, share"].append(again / first)
                request = {"prompt": passages, "max_tokens": 0, "echo": True, "logprobs": 0}
                choices = client.post("/v1/completions", json=request).json()["choices"]
                own["perplexity"].append(
                    np.exp(-fmean(p for one in choices for p in one["logprobs"]["token_logprobs"][1:]))
                )
            ask_peer(form, "perplexity", passages, 0)
    return {form: {name: median(values) for name, values in own.items()} for form, own in found.items()}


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

    with _server("--cache-tokens", "2048") as (client, process), ThreadPoolExecutor(6) as pool:
        counts = pool.map(client_loop, range(6))
        for _ in range(LOAD_MINUTES):
            time.sleep(60)
            memory.append(process.memory_info().rss / 1e6)
        return {"requests": sum(counts), "MB": memory}
