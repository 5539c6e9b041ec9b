"""The dashboard in Chromium: how soon it draws, and what an open page costs the server."""

import json
import os
import random
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import psutil
from bench import TRAINKIT, Setting, served, train
from playwright.sync_api import Browser, Page, sync_playwright

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
OURS = "[data-metric=loss] .line"

_TRACKIO = """
import sys, trackio
if sys.argv[1:]:
    trackio.import_csv(sys.argv[1], project="bench")
else:
    url = trackio.show(project="bench", open_browser=False, block_thread=False, share=False)[1]
    print("AT", url.split("?")[0] + "?project=bench", flush=True)
    sys.stdin.read()
"""


@contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


def dashboard(setting: Setting) -> dict[str, Any]:
    """Each opening has a new server, which has read nothing yet, and a browser with an empty cache."""
    _, real = train(setting.scratch / "real", "smoke")
    roots = {name: setting.scratch / name for name in ("100,000 points", "1,000,000 points", "1,000 runs")}
    _copies(real, roots["100,000 points"], 1, 100_000)
    _copies(real, roots["1,000,000 points"], 1, 1_000_000)
    _copies(real, roots["1,000 runs"], 1000, 1000)
    rounds: dict[str, list[dict[str, float]]] = {}
    with chromium() as browser:
        for number in range(5):
            for name, root in roots.items():
                rounds.setdefault(name, []).append(_open_ours(browser, root, measure_idle=number == 0))
            if setting.peers:
                rounds.setdefault("trackio, 100,000 points", []).append(_open_trackio(browser, setting))
    return {
        name: {key: median(one[key] for one in found if key in one) for key in found[0]}
        for name, found in rounds.items()
    }


def _rows(count: int) -> Iterator[dict[str, float]]:
    rng = random.Random(0)
    for step in range(1, count + 1):
        loss = round(1.5 + 3 / step**0.3 + rng.random() / 5, 6)
        yield {"step": step, "t": step / 50, "loss": loss, "lr": 1 / (step + 99), "grad_norm": round(rng.random(), 6)}


def _copies(real: Path, root: Path, runs: int, points: int) -> None:
    lines = "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in _rows(points))
    for number in range(runs):
        (folder := root / f"run{number}").mkdir(parents=True)
        for name in ("manifest.json", "status.json"):
            shutil.copy(real / name, folder)
        (folder / "metrics.jsonl").write_text(lines)


def _seconds_to(page: Page, url: str, selector: str) -> float:
    """Until the chart is in the page, and a frame with it has been painted."""
    start = time.perf_counter()
    page.goto(url, wait_until="commit")
    watch = """selector => new Promise((done, fail) => {
        const look = () => requestAnimationFrame(document.querySelector(selector) ? () => setTimeout(done) : look);
        look();
        setTimeout(fail, 60000, new Error(`The page has no ${selector} after a minute.`)) })"""
    page.evaluate(watch, selector)
    return time.perf_counter() - start


def _open_ours(browser: Browser, root: Path, measure_idle: bool) -> dict[str, float]:
    with served([*TRAINKIT, "serve", "--runs", str(root), "--port", "0", "--no-browser"]) as (server, url):
        page = browser.new_page()
        curves = str(httpx.URL(url).copy_add_param("tab", "curves"))  # a completed run opens on its results
        metrics = {"first chart": _seconds_to(page, curves, OURS)}
        page.wait_for_timeout(1000)
        zoom = """async () => {
            const chart = document.querySelector(".chart"), start = performance.now(), end = chart.lines[0].x.at(-1);
            (await import("./static/view.js")).change({zoom: `${end / 4},${end / 2}`});
            while (chart.lines[0].x.at(-1) === end) await new Promise(requestAnimationFrame);
            return (performance.now() - start) / 1000 }"""
        metrics["zoom"] = page.evaluate(zoom)
        if measure_idle:
            page.wait_for_timeout(30_000)  # for the best losses of all runs to be read
            process = psutil.Process(server.pid)
            process.cpu_percent()
            page.wait_for_timeout(20_000)
            metrics |= {"idle, % of a core": process.cpu_percent(), "server MB": process.memory_info().rss / 1e6}
        page.context.close()
    return metrics


def _open_trackio(browser: Browser, setting: Setting) -> dict[str, float]:
    command, table = [str(setting.peers), "-c", _TRACKIO], setting.scratch / "rows.csv"
    environment = os.environ | {"TRACKIO_DIR": str(setting.scratch / "trackio"), "HF_HUB_OFFLINE": "1"}
    if not table.exists():
        rows = ({name: value for name, value in row.items() if name != "t"} for row in _rows(100_000))
        table.write_text("step,loss,lr,grad_norm\n" + "".join(",".join(map(str, row.values())) + "\n" for row in rows))
        subprocess.run([*command, str(table)], env=environment, check=True, capture_output=True)
    with served(command, after="AT ", env=environment) as (_, url):
        page = browser.new_page()
        page.route(lambda address: "//127.0.0.1" not in address, lambda route: route.abort())  # its fonts
        seconds = _seconds_to(page, url, "canvas, .mark-line path")
        page.context.close()
    return {"first chart": seconds}


_KERNELS = """async () => {
    const {Mlp} = await import("./static/mlp.js"), {addProduct} = await import("./static/kernels.js");
    const rate = (flops, work) => {
        for (let start = performance.now(); performance.now() - start < 300; ) work();
        let count = 0, start = performance.now();
        while (performance.now() - start < 700) work(), count++;
        return (flops * count) / (performance.now() - start) / 1e6;
    };
    const [n, inputs, outputs] = [32, 784, 128], random = (size) => Float32Array.from({length: size}, Math.random);
    const x = random(n * inputs), matrix = random(inputs * outputs), out = random(n * outputs);
    function naive(out, x, matrix, n, inputs, outputs) {
        for (let r = 0; r < n; r++) for (let i = 0; i < inputs; i++) for (let j = 0; j < outputs; j++)
            out[r * outputs + j] += x[r * inputs + i] * matrix[i * outputs + j];
    }
    const model = new Mlp([inputs, outputs, 10], n), targets = new Int32Array(n), flops = 2 * n * inputs * outputs;
    model.weights.set(random(model.weights.length).map((value) => (value - 0.5) / 10));
    model.inputs.set(x.map((value) => (value < 0.19 ? value * 5 : 0)));
    return {
        "naive loops": rate(flops, () => naive(out, x, matrix, n, inputs, outputs)),
        "our matmul, dense": rate(flops, () => addProduct(out, x, matrix, n, inputs, outputs)),
        "a pass, 19% nonzero, counted as dense": rate(2 * flops + 60 * n * outputs, () => model.backward(targets)),
    };
}"""


def kernels(setting: Setting) -> dict[str, Any]:
    """GFLOP/s of the volunteer page's JavaScript."""
    command = [*TRAINKIT, "serve", "coordinator", "--runs", str(setting.scratch), "--port", "0", "--no-browser"]
    with served(command) as (_, url), chromium() as browser:
        page = browser.new_page()
        page.goto(url)
        repeats = [page.evaluate(_KERNELS) for _ in range(5)]
    return {name: median(repeat[name] for repeat in repeats) for name in repeats[0]}
