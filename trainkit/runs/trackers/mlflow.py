"""A run on an MLflow server."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainkit.base.hashing import sha256_json
from trainkit.config.changes import flatten
from trainkit.runs.metrics_log import Row
from trainkit.runs.trackers.destinations import Destination
from trainkit.runs.trackers.history import BATCH
from trainkit.runs.trackers.remote_run import Description, numbers_in

ID, POSITION = "trainkit.id", "trainkit.position"
MAX_NAME = 250
MAX_VALUE = 6000
_STATUSES = {"completed": "FINISHED", "failed": "FAILED"}  # any other end is KILLED
_CREDENTIALS = ("TOKEN", "USERNAME", "PASSWORD", "AUTH", "AWS_SIGV4", "CLIENT_CERT_PATH")


def prepare_process(destination: Destination, run_dir: Path) -> None:
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ["MLFLOW_ENABLE_ASYNC_LOGGING"] = "false"
    os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"  # the sender tries again, from the server's position
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
    address = str(destination.address)
    if address.startswith("http") and address != os.environ.get("MLFLOW_TRACKING_URI", "").rstrip("/"):
        # The config may be someone else's, and the client would send the user's login to any address.
        for name in _CREDENTIALS:
            os.environ.pop(f"MLFLOW_TRACKING_{name}", None)
        os.environ["HOME"] = os.environ["USERPROFILE"] = os.devnull  # for ~/.mlflow/credentials


class Run:
    def __init__(self, destination: Destination, run_dir: Path, description: Description) -> None:
        from mlflow import MlflowClient, entities

        self._entities: Any = entities
        self._client: Any = MlflowClient(destination.address, destination.address)
        self._address = str(destination.address)
        self._description = description
        experiment = self._client.get_experiment_by_name(destination.project)
        self._experiment = experiment.experiment_id if experiment else self._new_experiment(destination.project)
        found = self._client.search_runs([self._experiment], f"tags.`{ID}` = '{description.id}'")
        self._open(max(found, key=lambda run: POSITION in run.data.tags) if found else self._create())

    def describe(self, description: Description) -> None:
        """A parameter cannot change, so a key that a resume changed also gets the tag `current.<key>`."""
        self._description = description
        stored = self._client.get_run(self._id).data
        config = {valid_name(key): str(value)[:MAX_VALUE] for key, value in flatten(description.config).items()}
        tags = {f"trainkit.{name}": value for name, value in description.tags.items()}
        tags |= {"trainkit.group": description.group, "trainkit.state": "running"}
        for key, first in stored.params.items():
            tag = valid_name(f"current.{key}")
            if config.get(key) != first or tag in stored.tags:
                tags[tag] = config.get(key, "None")
        self._client.log_batch(
            self._id,
            params=[self._entities.Param(key, value) for key, value in config.items() if key not in stored.params],
            tags=[self._entities.RunTag(name, value) for name, value in tags.items()],
        )
        self._client.update_run(self._id, "RUNNING")

    def add(self, rows: list[Row], position: str) -> None:
        """A value's time follows from its row, so the server drops one that it gets twice."""
        metrics = [
            self._metric(name, value, self._description.started_at + row["t"], row["step"])
            for row in rows
            for name, value in numbers_in(row).items()
        ]
        while len(metrics) > BATCH:
            self._client.log_batch(self._id, metrics[:BATCH])
            del metrics[:BATCH]
        # The client would send metrics and tags apart if they did not fit in one request.
        self._client.log_batch(self._id, metrics, tags=[self._entities.RunTag(POSITION, position)])

    def replace(self) -> None:
        self._client.update_run(self._id, "KILLED", f"{self._description.name} (undone)")
        self._client.set_tag(self._id, ID, f"{self._description.id}-undone")
        with suppress(Exception):  # it needs a permission of its own, and only hides the run
            self._client.delete_run(self._id)
        self._open(self._create())

    def end(self, state: str, step: int, figures: dict[str, float]) -> None:
        stored = self._client.get_run(self._id).data.metrics
        new = {name: value for name, value in figures.items() if stored.get(valid_name(name)) != value}
        metrics = [self._metric(name, value, time.time(), step) for name, value in new.items()]
        self._client.log_batch(self._id, metrics, tags=[self._entities.RunTag("trainkit.state", state)])
        self._client.update_run(self._id, _STATUSES.get(state, "KILLED"))

    def _new_experiment(self, name: str) -> str:
        try:
            return str(self._client.create_experiment(name))
        except Exception:
            if experiment := self._client.get_experiment_by_name(name):  # another trial was first
                return str(experiment.experiment_id)
            raise

    def _create(self) -> Any:
        description = self._description
        started_at = round(1000 * description.started_at)
        return self._client.create_run(self._experiment, started_at, {ID: description.id}, description.name)

    def _open(self, run: Any) -> None:
        self._id = run.info.run_id
        self.position: str | None = run.data.tags.get(POSITION)
        page = f"{self._address}/#/experiments/{self._experiment}/runs/{self._id}"
        self.url = page if page.startswith("http") else None

    def _metric(self, name: str, value: float, seconds: float, step: int) -> Any:
        return self._entities.Metric(valid_name(name), float(value), round(1000 * seconds), step)


def valid_name(name: str) -> str:
    """MLflow takes few characters, and nothing that looks like an odd path. A changed name ends in a hash."""
    parts = re.sub(r"[^\w./ -]", "_", name).split("/")
    valid = "/".join(re.sub(r"^\.\.|[. ]$", "_", part) or "_" for part in parts)
    if valid == name and len(name) <= MAX_NAME:
        return name
    return f"{valid[: MAX_NAME - 7]}-{sha256_json(name)[:6]}"
