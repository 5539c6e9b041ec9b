"""A run in Weights & Biases. Offline, it is written whole by every attempt, to the run's wandb/ folder."""

import os
import shutil
from pathlib import Path
from typing import Any

from trainkit.runs.folder import METRICS
from trainkit.runs.metrics_log import Row
from trainkit.runs.trackers.destinations import Destination
from trainkit.runs.trackers.history import ROLLBACK
from trainkit.runs.trackers.remote_run import Description, numbers_in

POSITION, UNDONE = "trainkit/position", "trainkit/undone"
MAX_TAG = 64
# The other variables could name another run, or turn on the upload of code.
_KEPT = (
    "API_KEY",
    "IDENTITY_TOKEN_FILE",
    "CREDENTIALS_FILE",
    "CONFIG_DIR",
    "INSECURE_DISABLE_SSL",
    "RUN_GROUP",
    "TAGS",
)
# By default the client uploads the console, the command line, the packages, the git state and the machine's details.
_PRIVATE: dict[str, Any] = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "host": "",
    "program": "trainkit",
    "sagemaker_disable": True,
    "save_code": False,
    "symlink": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


def prepare_process(destination: Destination, run_dir: Path) -> None:
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        if name.removeprefix("WANDB_") not in _KEPT:
            del os.environ[name]
        elif name.endswith(("_FILE", "_DIR")):
            os.environ[name] = str(Path(os.environ[name]).expanduser().absolute())
    folder = run_dir / "wandb"
    folder.mkdir(exist_ok=True)
    os.chdir(folder)  # the client reads config-defaults.yaml from the working folder
    os.environ.update(
        WANDB_MODE="online" if destination.address else "offline",
        WANDB_ERROR_REPORTING="false",
        WANDB_SILENT="true",
        WANDB_DIR=str(run_dir),
        WANDB_CACHE_DIR=str(folder / "cache"),
        WANDB_DATA_DIR=str(folder / "cache"),
    )
    os.environ.pop("KUBERNETES_SERVICE_HOST", None)  # or the client asks the cluster for the pod's image
    if destination.address:
        os.environ["WANDB_BASE_URL"] = destination.address
        os.environ["WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"] = destination.address  # the only host that it may call


class Run:
    def __init__(self, destination: Destination, run_dir: Path, description: Description) -> None:
        import wandb

        self._wandb: Any = wandb
        wandb.teardown(1)  # after an error, the client's service process may be gone
        self._destination = destination
        self._folder = run_dir / "wandb"
        self._description = description
        self._next_step = 0
        # An offline run that was synced before a rollback holds undone steps too, and cannot be asked.
        self._replacements = 0 if destination.address else (run_dir / METRICS).read_bytes().count(ROLLBACK)
        self._open()

    def describe(self, description: Description) -> None:
        self._description = description
        self._run.config.update(description.config, allow_val_change=True)
        sweep = [f"sweep {description.tags['sweep']}"] if "sweep" in description.tags else []
        self._run.tags = tuple({tag[:MAX_TAG]: None for tag in [*self._run.tags, *description.labels, *sweep] if tag})
        self._run.summary.update({f"trainkit/{name}": value for name, value in description.tags.items()})

    def add(self, rows: list[Row], position: str) -> None:
        """W&B's own step only rises, and a row cannot be added to. So charts use `step`, which may come twice."""
        for row in rows:
            values = {_valid_name(name): value for name, value in numbers_in(row).items()}
            own_step = max(row["step"], self._next_step)
            self._run.log({"step": row["step"], **values}, step=own_step, commit=True)
            self._next_step = own_step + 1
        self._run.summary[POSITION] = position

    def replace(self) -> None:
        self._run.name = f"{self._description.name} (undone)"
        self._run.summary[UNDONE] = True
        self._run.finish(1)
        self._replacements += 1
        self._open()

    def end(self, state: str, step: int, figures: dict[str, float]) -> None:
        self._run.summary.update({"trainkit/state": state, **figures})
        self._run.finish(int(state not in ("completed", "paused")))
        self._wandb.teardown()

    def _open(self) -> None:
        self._run = self._init()
        while self._run.summary.get(UNDONE):
            self._run.finish(1)
            self._replacements += 1
            self._run = self._init()
        self._run.define_metric("*", step_metric="step")
        self._next_step = int(self._run.step)
        self.position: str | None = self._run.summary.get(POSITION)
        self.url: str | None = self._run.url if self._destination.address else None

    def _init(self) -> Any:
        for earlier in [] if self._destination.address else self._folder.glob("offline-run-*"):
            shutil.rmtree(earlier)
        team, _, project = self._destination.project.rpartition("/")
        return self._wandb.init(
            entity=team or None,
            project=project,
            id=self._description.id + (f"-{self._replacements}" if self._replacements else ""),
            name=self._description.name,
            group=os.environ.get("WANDB_RUN_GROUP") or self._description.group,
            resume="allow" if self._destination.address else None,
            settings=self._wandb.Settings(**_PRIVATE),
        )


def _valid_name(name: str) -> str:
    """Names such as `_step` and `_runtime` are W&B's own."""
    return f"metric{name}" if name.startswith("_") else name
