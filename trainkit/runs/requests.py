"""Changing a job that another process holds: a command leaves a request in the folder, and waits for the answer."""

import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainkit.base import files
from trainkit.base.errors import InputError, TrainkitError, explain
from trainkit.runs.folder import RunFolder
from trainkit.runs.lock import is_locked

FOLDER = ".requests"
TIMEOUT = 120.0  # seconds for the holder to pick up a request

Message = dict[str, Any]


def ask(run: RunFolder, request: Message) -> Message | None:
    """The holder's answer, or None if nobody holds the job, so that the caller should do the work itself."""
    if run.kind != "federated" or not is_locked(run.path):
        return None
    files.make_folder(run.path / FOLDER)
    asked = run.path / FOLDER / f"{time.time_ns()}-{secrets.token_hex(4)}.request"
    taken, answered = asked.with_suffix(".taken"), asked.with_suffix(".answer")
    files.write_json(asked, request | {"until": time.time() + TIMEOUT}, durable=False)
    deadline = time.monotonic() + TIMEOUT
    try:
        while not answered.exists() and is_locked(run.path):
            if time.monotonic() > deadline and asked.exists():
                raise TrainkitError(f"The process that holds {run.id} does not answer. Nothing was changed.")
            time.sleep(0.02)
        answer = files.read_json(answered)
        if not answer and taken.exists():
            raise TrainkitError(
                f"The process that held {run.id} exited while handling this. `trainkit show` has the job's state."
            )
    finally:
        for path in (asked, taken, answered):
            path.unlink(missing_ok=True)
    if "refusal" in answer:
        raise (InputError if answer["status"] == InputError.exit_status else TrainkitError)(answer["refusal"])
    return answer or None


def are_waiting(run_dir: Path) -> bool:
    return any((run_dir / FOLDER).glob("[0-9]*.request"))


def answer_all(run_dir: Path, handle: Callable[[Message], Message]) -> None:
    for asked in sorted((run_dir / FOLDER).glob("[0-9]*.request")):
        request = files.read_json(asked)
        with suppress(FileNotFoundError):  # it was just withdrawn
            if request.get("until", 0) < time.time():  # its command was killed
                asked.unlink()
                continue
            asked.rename(asked.with_suffix(".taken"))
            try:
                answer = handle(request)
            except (TrainkitError, OSError) as error:
                answer = {"refusal": explain(error), "status": getattr(error, "exit_status", 1)}
            files.write_json(asked.with_suffix(".answer"), answer, durable=False)
