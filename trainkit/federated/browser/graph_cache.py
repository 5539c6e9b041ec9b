"""A job's gradient graph and the runtime for it, made ready in the background when a tab first asks."""

import math
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch

import trainkit
from trainkit.base import files, units
from trainkit.base.console import say
from trainkit.base.errors import InputError, TrainkitError, explain
from trainkit.base.extras import require_extra
from trainkit.data.io.cache import cached
from trainkit.federated.browser import onnxruntime_web
from trainkit.federated.rounds.job import Job

GRAPH = "gradient.onnx"
DESCRIPTION = "gradient.json"
RETRY_AFTER = 10.0  # seconds after a failed download, if a tab still asks
MAX_PARAMETERS = 50_000_000  # a tab has 4 GB at most, for these, their gradients, Adam's state and the activations


@dataclass
class Preparation:
    """Its `state` goes from `preparing` to `ready` or `refused`."""

    state: str = "preparing"
    reason: str | None = None
    folder: Path | None = None
    graph: dict[str, Any] | None = None
    retry_at: float = math.inf  # if it is refused only because a download failed


class GraphCache:
    def __init__(self, runtime_folder: Path | None) -> None:
        self.runtime_folder = runtime_folder
        self._by_recipe: dict[tuple[str, str], Preparation] = {}
        self._exporting = threading.Lock()

    def of(self, job: Job) -> Preparation:
        fresh = Preparation()
        found = self._by_recipe.setdefault((job.run.run_id, job.recipe_id), fresh)
        if found is fresh or time.monotonic() >= found.retry_at:
            found.retry_at = math.inf
            threading.Thread(target=self._prepare, args=(job, found), name="trainkit-graph", daemon=True).start()
        return found

    def _prepare(self, job: Job, preparation: Preparation) -> None:
        is_downloading = False
        try:
            _check_supported(job)
            with self._exporting:
                is_downloading = True
                self.runtime_folder = self.runtime_folder or onnxruntime_web.downloaded()
                is_downloading = False
                preparation.state, preparation.reason = "preparing", None
                folder = _exported(job)
            preparation.folder = folder
            preparation.graph = files.read_json(folder / DESCRIPTION)
            preparation.state = "ready"
        except (TrainkitError, OSError) as error:
            reason = explain(error) + " It keeps trying." * is_downloading
            if reason != preparation.reason:
                say(f"{job.run.run_id}: a browser cannot train it. {reason}")
            preparation.state, preparation.reason = "refused", reason
            preparation.retry_at = time.monotonic() + RETRY_AFTER if is_downloading else math.inf


def _check_supported(job: Job) -> None:
    config = job.setup.config
    parameters = job.run.manifest["parameters"]
    if config.job.local_data:
        raise InputError("Each site trains on its own files, which a page does not read.")
    if config.task:
        raise InputError("Its task is Python code that loads its own data.")
    if config.optim.kind == "muon":
        raise InputError("Its optimizer is Muon, and the page has only AdamW and SGD.")
    if config.optim.head_lr:
        raise InputError("It sets optim.head_lr, and the page has one learning rate for all layers.")
    if parameters > MAX_PARAMETERS:
        raise InputError(f"It has {units.count(parameters)} parameters, and a tab takes {units.count(MAX_PARAMETERS)}.")
    require_extra("onnx", "To export its model, the coordinator")


def _exported(job: Job) -> Path:
    def build(folder: Path) -> dict[str, Any]:
        command = [sys.executable, "-m", "trainkit.federated.browser.export_process", str(job.run.dir), str(folder)]
        with TemporaryFile() as out, subprocess.Popen(command, stdin=subprocess.PIPE, stdout=out) as process:
            if status := process.wait():
                out.seek(0)
                printed = out.read().decode(errors="replace").strip().splitlines() if status == 2 else []
                raise InputError(printed[-1] if printed else "Its export failed. The coordinator's log says why.")
        return {}

    origin = [job.run.manifest["code_sha256"], job.setup.config.model.sha256, trainkit.__version__, torch.__version__]
    return cached("gradient-graphs", [job.recipe_id, *origin], build)[0]
