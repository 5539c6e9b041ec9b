"""configs/federated.yaml in browser tabs: their speed beside native torch, and the loss that they reach."""

import shutil
import subprocess
import time
from statistics import median
from typing import Any

import torch
from bench import CONFIGS, TRAINKIT, Setting
from federation import QUIET, coordinator
from playwright.sync_api import Browser, sync_playwright

from trainkit.config.load import load_config
from trainkit.experiment.build import new_experiment
from trainkit.runs.rounds import all_rounds
from trainkit.training.ranks import Ranks
from trainkit.training.runtime import Runtime
from trainkit.training.step import Trainer, fresh_model


def measure(setting: Setting) -> dict[str, Any]:
    def config(*keys: str) -> dict[str, Any]:
        usual = [f"data.path={setting.text}", "train.threads=1", "federated.deadline=180"]
        return load_config(CONFIGS / "federated.yaml", [*usual, *keys]).to_dict()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = _train(setting, browser, config("federated.k=1", "federated.rounds=6"), tabs=1, terminals=0)[1]
        found: dict[str, Any] = {"tab, steps/s": tab, "native, steps/s": (native := _native(config()))}
        found["tab / native"] = tab / native
        for name, tabs in [("two tabs and a terminal", 2), ("three terminals", 0)]:
            jobs = (config("federated.volunteers=3", f"seed={seed}") for seed in range(setting.seeds))
            found[name] = [_train(setting, browser, job, tabs, 3 - tabs)[0] for job in jobs]
    return found


def _train(
    setting: Setting, browser: Browser, config: dict[str, Any], tabs: int, terminals: int
) -> tuple[float, float]:
    """The final validation loss, and a tab's median steps a second."""
    with coordinator(setting, config) as (link, run), browser.new_context() as context:
        pages = [context.new_page() for _ in range(tabs)]
        for page in pages:
            page.goto(link)
            page.get_by_role("button", name="Start").click()
        processes = [
            subprocess.Popen([*TRAINKIT, "volunteer", link, "train.threads=1"], **QUIET) for _ in range(terminals)
        ]
        for page in pages:
            page.get_by_text("The job is done. Thank you.").wait_for(timeout=900_000)
        assert not any(process.wait() for process in processes)
        rates = [cell for page in pages for cell in page.locator("#receipts td:nth-child(3)").all_inner_texts()]
    speed = median(float(rate.replace(",", "")) for rate in rates) / config["train"]["batch"] if rates else 0.0
    return all_rounds(run)[-1].record()["result"]["val_loss"], speed


def _native(config: dict[str, Any]) -> float:
    experiment, seconds = new_experiment(load_config(config)), []
    runtime = Runtime.choose(experiment.config, Ranks())
    with runtime.applied():
        assert torch.get_num_threads() == 1
        trainer = Trainer(experiment.task, fresh_model(experiment.task, 0), experiment.config, runtime)
        for step in range(120):
            start = time.perf_counter()
            trainer.step(step)
            seconds.append(time.perf_counter() - start)
    return 1 / median(seconds)
