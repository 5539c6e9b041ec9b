"""Training a run again, attempt by attempt, to see whether it gives the same weights."""

import itertools
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from trainkit.base import console
from trainkit.base.devices import pick_device
from trainkit.base.errors import InputError
from trainkit.config.changes import changes
from trainkit.config.load import Overrides, load_config
from trainkit.config.schema import Config
from trainkit.config.train import TRACKER_KEYS
from trainkit.experiment.inputs import Inputs, inputs_of, new_inputs
from trainkit.experiment.reopen import config_for
from trainkit.experiment.run_code import all_code_of
from trainkit.experiment.run_data import DataChanged
from trainkit.launch.rendezvous import Rendezvous
from trainkit.launch.result import Result, RunFailed
from trainkit.launch.resume import continue_run
from trainkit.launch.start import start
from trainkit.runs.code_changes import differing_modules, is_whole_repository
from trainkit.runs.folder import DIFF, RunFolder
from trainkit.runs.manage import delete
from trainkit.runs.manifest import AttemptRecord


@dataclass(frozen=True)
class Segment:
    """A range of steps that were trained under one config and on one number of ranks."""

    config: Config
    ranks: int
    last_step: int


def reproduce(run: RunFolder, overrides: Overrides = ()) -> dict[str, Any]:
    """The replay is a run of its own beside the original. It is deleted if it is identical, and otherwise kept."""
    if run.kind == "learner":
        raise InputError(f"{run.id} learnt from samples as they came, so it cannot be reproduced from its config.")
    checkpoint = run.store.find("current")
    checkpoint.check(run.store.binding)
    config_for(run, overrides)
    attempts = run.attempts_behind(checkpoint)
    if any(attempt.get("hosted") for attempt in attempts):
        raise InputError(
            f"Volunteers trained {run.id} on their own machines, so it cannot be reproduced here. "
            "`trainkit aggregate --round N` recomputes a round from the updates that they sent."
        )
    result = _replay(run, _segments(run, attempts, checkpoint.step, overrides))
    replay, expected = RunFolder(result.run_dir), checkpoint.result()
    identical = result.weights_sha256 == expected["weights_sha256"]
    cut_short = result.state == "paused" and result.step < checkpoint.step
    report = {
        "run_id": run.id,
        "run_dir": run.path,
        "state": run.state,
        **expected,
        "identical": None if cut_short else identical,
        "reproduced_sha256": result.weights_sha256,
        "first_different_step": None if identical or cut_short else _first_difference(run, replay, checkpoint.step),
        "changed": _what_changed(run, attempts, replay),
        "reproduction_dir": None if identical else replay.path,
        "signal": result.signal,
    }
    if identical:
        delete(replay)
    return report


def _segments(run: RunFolder, attempts: list[AttemptRecord], last_step: int, overrides: Overrides) -> list[Segment]:
    """Attempts with the same settings are merged, so a run that was only interrupted is replayed in one go."""
    segments: list[Segment] = []
    for attempt, end in zip(attempts, [*(later["first_step"] for later in attempts[1:]), last_step], strict=True):
        if end == attempt["first_step"]:
            continue
        as_it_ran = {
            "name": f"reproduction-{run.config['name'][:180]}",  # so a prefix of the original's id stays unique
            "device": attempt["device"] if _is_available(attempt["device"]) else "auto",
            "mirror": None,
            "train": attempt["config"]["train"]
            | dict.fromkeys(TRACKER_KEYS)
            | {"threads": attempt["threads"], "precision": attempt["precision"]},
            **{key: run.config[key] for key in ["data"] if key in run.config},  # where it was last seen
        }
        segment = Segment(load_config(attempt["config"] | as_it_ran, overrides), attempt["ranks"], end)
        if segments and replace(segments[-1], last_step=end) == segment:
            segments.pop()
        segments.append(segment)
    if not segments:
        raise InputError(f"{run.id} has not trained a step yet, so there is nothing to reproduce.")
    return segments


def _is_available(device: str) -> bool:
    with suppress(InputError):
        return bool(pick_device(device))
    return False


def _replay(run: RunFolder, segments: list[Segment]) -> Result:
    first = segments[0]
    try:
        with console.transcript() as transcript:
            inputs, rendezvous = _inputs(run, first.config), Rendezvous(first.ranks)
            result = start(
                inputs, rendezvous, transcript, run.path.parent, first.last_step, entries={"reproduces": run.id}
            )
        for before, segment in itertools.pairwise(segments):
            if result.step < before.last_step or result.signal:
                break
            changed = {key: new for key, (_, new) in changes(before.config.to_dict(), segment.config.to_dict()).items()}
            result = continue_run(
                RunFolder(result.run_dir), changed, Rendezvous(segment.ranks), segment.last_step, refuse_edits=False
            )
    except RunFailed as failure:
        if not RunFolder(failure.result.run_dir).manifest.get("diverged"):
            raise
        return failure.result
    return result


def _inputs(run: RunFolder, config: Config) -> Inputs:
    """The run's own data and code. If its data has changed and it has no copy, the data as it now is."""
    try:
        return inputs_of(run, config, refuse_edits=False, from_start=True)
    except DataChanged:
        same_objective = config.model_copy(update={"objective": config.task_kind})
        inputs = new_inputs(same_objective, run.path.parent, with_code=False)
        code, functions = all_code_of(run, config)
        return replace(inputs, code=code, functions=functions)


def _first_difference(run: RunFolder, replay: RunFolder, last_step: int) -> int:
    """The first step whose logged metrics or saved weights differ. Tiny differences may show only in the weights."""
    again = {row["step"]: row for row in replay.metrics()}
    logged = (row for row in run.metrics() if "loss" in row and row["step"] <= last_step)
    steps = [
        row["step"]
        for row in logged
        if any(row.get(key) != again.get(row["step"], {}).get(key) for key in ("loss", "grad_norm", "lr"))
    ]
    saved = {checkpoint.step: checkpoint.result()["weights_sha256"] for checkpoint in replay.store.lineage()}
    steps += [
        old.step for old in run.store.lineage() if saved.get(old.step) not in (None, old.result()["weights_sha256"])
    ]
    return int(min(steps, default=last_step))


def _what_changed(run: RunFolder, attempts: list[AttemptRecord], replay: RunFolder) -> dict[str, list[str]]:
    old, new = run.manifest, replay.manifest

    def differences(before: Mapping[str, Any], after: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
        return [f"{key} {before.get(key)} -> {after.get(key)}" for key in keys if before.get(key) != after.get(key)]

    last = new["attempts"][-1]
    found = {
        "code": differences(old, new, ["code_commit", "code_sha256", "functions", "trainkit"]),
        "data": differences(old["data"], new["data"], ["revision"]),
        "packages": differences(old, new, ["python"])
        + differences(old["packages"], new["packages"], sorted(old["packages"])),
        "device": differences(attempts[-1], last, ["device", "hardware", "precision"]),
        "threads": differences(attempts[-1], last, ["threads"]),
    }
    if last["device"] == "mps":
        found["device"].append("an Apple GPU sums in a nondeterministic order; a run with device=cpu repeats exactly")
    if modules := differing_modules([old, new]):
        names = console.join_names(modules, 5)
        found["code"].append(f"the uncommitted changes differ in {names}; each run's are in its {DIFF}")
    elif is_whole_repository(old) and old["code_diff_sha256"] != new["code_diff_sha256"]:
        found["code"].append(f"the uncommitted changes may differ; each run's are in its {DIFF}")
    return {kind: lines for kind, lines in found.items() if lines}
