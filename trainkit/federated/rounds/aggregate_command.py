"""`trainkit aggregate`: choose the job and the round, recompute the round, and report on it."""

from typing import Any

from trainkit.base.console import say
from trainkit.base.errors import InputError
from trainkit.experiment.run_code import trust
from trainkit.runs import requests
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import PathLike, choose_run, command, list_runs, runs_root, short_path
from trainkit.runs.rounds import RoundFolder
from trainkit.runs.run import RunWriter

_HOW_TO_START = "Start one with: trainkit run configs/federated.yaml (`trainkit init` writes that file)."


def aggregate(name: PathLike | None, runs: PathLike | None, number: int | None, trust_code: bool) -> dict[str, Any]:
    """Close the round if it is open, then recompute and verify it. Default: the last closed round."""
    run = _choose(name, runs, number)
    run.checked_manifest()
    open_round = _open_round(run)
    number = open_round - 1 if number is None else number
    if not _has_round(run, number):
        missing = f"round {number}" if number >= 0 else "closed round"
        raise InputError(f"{run.id} has no {missing}. {_describe_rounds(run)}")
    if number == open_round:
        if not any("file" in entry for entry in RoundFolder.of(run.path, number).entries()):
            raise InputError(f"Round {number} is open, and has no update to combine yet. {_describe_rounds(run)}")
        if trust_code:
            trust(run)
        _close_round(run, number)

    from trainkit.federated.rounds.audit import recompute

    run = RunFolder(run.path)  # closing a round changes its manifest
    record = recompute(run, number)
    return {
        "run_id": run.id,
        "run_dir": run.path,
        "state": run.state,
        "step": number + 1,
        **record["result"],
        **{key: record[key] for key in ("round", "closed_by", "rule", "updates", "refused")},
        "closed_now": number == open_round,
        "confirmed": True,
    }


def _close_round(run: RunFolder, number: int) -> None:
    """Close the open round with the updates received, here or in the process that holds the job's lock."""
    if requests.ask(run, {"do": "close", "round": number}):
        return

    from trainkit.federated.rounds.job import Job
    from trainkit.federated.rounds.setup import reopened_setup

    with RunWriter(run.path) as writer:
        job = Job(writer, reopened_setup(RunFolder(run.path), ()))
        if job.state.round == number:
            job.close("command")
            ended = {"state": "completed", "goes_on": False} if job.is_done else {}
            writer.write_manifest(**job.state.checkpoint.result() | ended)
            writer.write_status()


def _choose(name: PathLike | None, runs: PathLike | None, number: int | None) -> RunFolder:
    if name is not None:
        run = choose_run(name, runs)
        if run.kind != "federated":
            raise InputError(f"{run.id} is not a federated job, so it has no rounds. {_HOW_TO_START}")
        return run
    jobs = [run for run in list_runs(runs) if run.kind == "federated"]
    if not jobs:
        raise InputError(f"There is no federated job in {short_path(runs_root(runs))}. {_HOW_TO_START}")
    with_round = [job for job in jobs if number is None or _has_round(job, number)]
    run = (with_round or jobs)[-1]
    which = "" if run is jobs[-1] else f" with a round {number}"
    say(f"Using the newest job{which}: {run.id}")
    return run


def _open_round(run: RunFolder) -> int:
    return next((checkpoint.step for checkpoint in run.store.lineage()), 0)


def _has_round(run: RunFolder, number: int) -> bool:
    return 0 <= number < _open_round(run) + (run.state != "completed")


def _describe_rounds(run: RunFolder) -> str:
    open_round = _open_round(run)
    closed = f"Rounds 0 to {open_round - 1} are closed" if open_round else "No round is closed"
    if run.state == "completed":
        more = command("resume", run.path, f"federated.rounds={2 * open_round}")
        return f"{closed}, and the job is done. For more: {more}"
    if run.state == "running":
        return f"{closed}, and round {open_round} is open."
    return f"{closed}, and round {open_round} is open. To continue: {command('resume', run.path)}"
