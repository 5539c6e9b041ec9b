"""The dashboard's routes."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote

import numpy as np
from fastapi import FastAPI, HTTPException, Query
from starlette.responses import FileResponse, Response, StreamingResponse

from trainkit.base import files
from trainkit.base.console import command_line
from trainkit.base.csv_out import csv_text
from trainkit.base.errors import TrainkitError
from trainkit.config.changes import flatten
from trainkit.dashboard import samples
from trainkit.dashboard.curves import View, curve, listed
from trainkit.dashboard.log import Array
from trainkit.dashboard.machine import Machine
from trainkit.dashboard.results import run_results, sweep_results
from trainkit.dashboard.watch import RunsWatcher, WatchedRun
from trainkit.runs.folder import STOP, RunFolder
from trainkit.runs.locate import command, runs_root
from trainkit.runs.manage import checkpoints
from trainkit.runs.metrics_log import plain
from trainkit.runs.predictions import MEDIA_TYPES
from trainkit.runs.sites import Sites
from trainkit.web.address import Address
from trainkit.web.app import new_app, page, reply
from trainkit.web.guard import Rules

STATIC = Path(__file__).parent / "static"


def dashboard(root: Path, machine: Machine, address: Address, token: str | None) -> FastAPI:
    app, watch = new_app("trainkit dashboard", address, Rules(token), STATIC), RunsWatcher(root)
    start_command = _start_command(root)

    def found(name: str) -> WatchedRun:
        if (run := watch.find(name)) is None:
            raise HTTPException(404, f"There is no run {name!r} in {root}.")
        return run

    @contextmanager
    def opened(name: str) -> Iterator[WatchedRun]:
        run = found(name)
        with run.lock:
            yield run

    @app.get("/", include_in_schema=False)
    async def index() -> Response:
        return page(STATIC)

    @app.get("/api/runs")
    def runs(v: str = "") -> Response:
        summaries = watch.summaries()
        version = f"{hash(tuple((run['version'], run['step'], run['best_loss']) for run in summaries)):x}"
        listing = {"unchanged": True} if v == version else {"runs": summaries, "start_command": start_command}
        return reply({"now": time.time(), "root": str(root), "version": version, **listing})

    @app.get("/api/run/{name}")
    def whole_run(name: str, v: str = "") -> Response:
        with opened(name) as run:
            version = run.summary["version"]
            if v == version:
                return reply({"version": version, "unchanged": True})
            log = {column: listed(values) for column, values in run.log().table().items()}
            rest = {"status": plain(run.folder.status), "samples": samples.draw(run, 0)}
        return reply({"version": version, "name": name, "log": log, **rest})

    @app.get("/api/run/{name}/curves")
    def curves(
        name: str,
        metric: Annotated[list[str] | None, Query()] = None,
        x: Literal["step", "time"] = "step",
        start: float = -math.inf,
        end: float = math.inf,
        buckets: Annotated[int, Query(ge=1, le=10_000)] = 600,
        smoothing: Annotated[float, Query(ge=0, le=0.5)] = 0,
    ) -> Response:
        view = View(x == "time", start, end, buckets, smoothing)
        with opened(name) as run:
            log = run.log()
            in_use = run.summary["best_step"] or (run.summary["state"] == "completed" and run.summary["step"])
            saved = ((step, "checkpoint in use" if step == in_use else "checkpoint") for step in _saved_steps(run))
            marks = [*log.rewinds, *saved]
            steps = np.array([step for step, _ in marks], np.float64)
            places = log.seconds_at(steps) if view.by_time else steps
            drawn = [one for one in log.metrics if metric is None or one in metric]
            torn = bool(log.tail.unfinished.strip()) and run.summary["state"] != "running"
            torn_note = f"The last line of {log.tail.path.name} is incomplete, so it is left out."
            return reply(
                {
                    "metrics": log.metrics,
                    "has_clock": log.clock is not None,
                    "curves": {one: points for one in drawn if (points := curve(log, one, view))},
                    "marks": [
                        {"x": place, "step": step, "kind": kind}
                        for place, (step, kind) in zip([] if places is None else listed(places), marks, strict=False)
                    ],
                    "notes": [*log.notes(), torn_note] if torn else log.notes(),
                }
            )

    @app.get("/api/run/{name}/samples")
    def drawn_samples(name: str, seed: int = 0) -> Response:
        with opened(name) as run:
            return reply(samples.draw(run, seed))

    @app.get("/api/run/{name}/details")
    def details(name: str) -> Response:
        return reply(plain(_details(found(name))))

    @app.get("/api/run/{name}/results")
    def results(name: str) -> Response:
        with suppress(AttributeError, LookupError, TypeError, ValueError, StopIteration):  # a damaged file
            return reply(plain(run_results(found(name).folder)))
        return reply(None)

    @app.get("/api/sweep/{sweep_id}")
    def sweep(sweep_id: str) -> Response:
        names = [run["name"] for run in watch.summaries() if any(own["id"] == sweep_id for own in run["sweeps"])]
        if (found := sweep_results(sweep_id, [root / name for name in names])) is None:
            raise HTTPException(404, f"No run in {root} is a trial of that sweep.")
        return reply(plain(found))

    @app.get("/api/run/{name}/metrics.csv")
    def download(name: str) -> Response:
        with opened(name) as run:
            table = run.log().table()
        headers = {"content-disposition": f"attachment; filename*=UTF-8''{quote(name, safe='', errors='replace')}.csv"}
        return StreamingResponse(_csv_pieces(table), headers=headers, media_type="text/csv")

    @app.get("/api/run/{name}/media")
    def media(name: str, file: str) -> Response:
        if (path := samples.media_file(found(name), file)) is None:
            raise HTTPException(404, f"{name} holds no image or audio file called {file!r}.")
        return FileResponse(path, media_type=MEDIA_TYPES[path.suffix.lower()])

    @app.post("/api/run/{name}/pause")
    def pause(name: str, cancel: bool = False) -> Response:
        run = found(name)
        if cancel and not _is_cancelled(run):
            raise HTTPException(409, "Too late to cancel: the trainer has seen the pause request, and is saving.")
        if not cancel and not run.summary["pause_taken"]:
            try:
                files.write_bytes(run.path / STOP, b"")
            except FileNotFoundError:
                raise HTTPException(404, f"{name} has just been deleted.") from None
        return reply({"ok": True})

    @app.get("/api/system")
    def system(since: float = 0) -> Response:
        return reply(machine.report(since))

    return app


def _start_command(root: Path) -> str:
    """The command that starts a first run in `root`. The user's shell may not have this server's TRAINKIT_RUNS."""
    is_default = root == runs_root() == runs_root("experiments/runs")
    options = [] if is_default else ["--runs", str(root)]
    return "trainkit init && " + command_line("trainkit", "run", "configs/char_lm.yaml", *options)


def _is_cancelled(run: WatchedRun) -> bool:
    """Try to cancel a pause. A trainer accepts one by setting `pausing` in its status, then deleting the stop file."""
    try:
        (run.path / STOP).unlink()
    except FileNotFoundError:
        now = RunFolder(run.path)
        return not (now.status.get("pausing") and now.state == "running")
    return not run.summary["pause_taken"]


def _saved_steps(run: WatchedRun) -> list[int]:
    with suppress(OSError, TypeError):  # a damaged manifest, or a folder that is being deleted
        return [checkpoint.step for checkpoint in run.folder.store.lineage()]
    return []


def _details(run: WatchedRun) -> dict[str, Any]:
    kept, sites = [], []
    with suppress(TrainkitError, OSError, KeyError, TypeError):
        sites = Sites(run.path).table()
    with suppress(OSError, TypeError):
        kept = checkpoints(run.folder)
    can_resume = run.folder.can_resume and run.summary["state"] in ("paused", "interrupted", "failed")
    return {
        "folder": run.path,
        "config": flatten(run.config()),
        "manifest": run.folder.manifest,
        "status": run.folder.status,
        "intervals": run.folder.scores.get("intervals", {}),
        "test": run.folder.scores.get("test", {}).get("figures", {}),
        "generations": kept,
        "sites": sites,
        "error": run.folder.manifest.get("error"),
        "resume_command": command("resume", run.path) if can_resume else None,
    }


def _csv_pieces(table: dict[str, Array]) -> Iterator[bytes]:
    yield csv_text([list(table)]).encode(errors="replace")
    for start in range(0, len(table["step"]), 20_000):
        columns = [listed(column[start : start + 20_000]) for column in table.values()]
        yield csv_text(zip(*columns, strict=True)).encode()
