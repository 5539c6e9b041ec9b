"""`trainkit aggregate`: choose the job and the round, recompute the round, and report on it."""

from typing import Any

from trainkit.base.console import say
from trainkit.base.errors import InputError
from trainkit.experiment.run_code import trust
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import PathLike, command, find_run, list_runs, runs_root, short_path
from trainkit.runs.rounds import RoundFolder

_HOW_TO_START = "Start one with: trainkit run configs/federated.yaml (`trainkit init` writes that file)."


def aggregate(name: PathLike | None, runs: PathLike | None, number: int | None, trust_code: bool) -> dict[str, Any]:
    """Close the round if it is open, then recompute and verify it. Default: the last closed round."""
    run = _choose(name, runs, number)
    run.checked_manifest()
    open_round = _open_round(run)
    number = open_round - 1 if number is None else number
    if not _has_round(run, number):
        raise InputError(
            f"{run.id} has no {f'round {number}' if number >= 0 else 'closed round'}. {_describe_rounds(run)}"
        )
    if number == open_round:
        if not any("file" in entry for entry in RoundFolder.of(run.path, number).entries()):
            raise InputError(f"Round {number} is open, and has no update to combine yet. {_describe_rounds(run)}")
        if trust_code:
            trust(run)

        from trainkit.federated.rounds.setup import close_round

        close_round(run, number)

    from trainkit.federated.rounds.audit import recompute

    record = recompute(run := RunFolder(run.path), number)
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


def _choose(name: PathLike | None, runs: PathLike | None, number: int | None) -> RunFolder:
    if name is not None:
        if (run := find_run(name, runs)).kind != "federated":
            raise InputError(f"{run.id} is not a federated job, so it has no rounds. {_HOW_TO_START}")
        return run
    if not (jobs := [run for run in list_runs(runs) if run.kind == "federated"]):
        raise InputError(f"There is no federated job in {short_path(runs_root(runs))}. {_HOW_TO_START}")
    run = ([job for job in jobs if number is None or _has_round(job, number)] or jobs)[-1]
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
