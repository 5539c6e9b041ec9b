"""Recomputes a closed round from its stored files, to confirm the weights' hash in its record."""

import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch

from trainkit.base.errors import TrainkitError
from trainkit.base.hashing import sha256_file
from trainkit.federated.protocol.updates import applied
from trainkit.federated.protocol.weights import WeightSpec
from trainkit.federated.rounds.aggregators import combine, distance, shares, weighted
from trainkit.federated.rounds.calibration import calibrated, uncalibrated
from trainkit.runs.checkpoints.checkpoint import OPTIMIZER, WEIGHTS, file_problem
from trainkit.runs.folder import RunFolder
from trainkit.runs.rounds import RECORD, START, RoundFolder
from trainkit.training.tensor_files import read_arrays, write_tensors


def recompute(run: RunFolder, number: int) -> dict[str, Any]:
    """Verify a round, and return its record. This needs neither the job's data nor its code."""
    folder = RoundFolder.of(run.path, number)
    if problems := folder.problems() or _hash_chain_problems(run, folder):
        raise TrainkitError(f"Round {number} has been changed. In {folder.path}: {'; '.join(problems)}.")
    record = folder.record()
    if folder.is_pruned:
        raise TrainkitError(
            f"Round {number} cannot be recomputed: its updates were pruned, as federated.keep_rounds says. "
            f"Its record is intact, in {folder.path / RECORD}."
        )
    spec = WeightSpec.from_json(run.manifest["layout"])
    tensors = safetensors.torch.load_file(folder.path / START / WEIGHTS)
    outer = read_arrays(folder.path / START / OPTIMIZER)
    base = uncalibrated(spec.flatten(tensors), outer)
    rule = record["rule"]
    stored = [read_arrays(folder.path / update["file"]) for update in record["updates"]]
    unmasked = (applied(update, base) for update in stored if "masked" not in update)
    distances = [distance(update, base, spec.parameter_count) for update in unmasked]
    factors = shares(rule["aggregator"], [update["examples"] for update in record["updates"]], distances)
    vectors, factors = weighted(stored, factors, base)
    outcome = combine(rule, base, spec.parameter_count, vectors, factors, outer)
    weights = calibrated(outcome.weights, record.get("calibration"))
    with tempfile.TemporaryDirectory() as scratch:
        write_tensors(Path(scratch, WEIGHTS), tensors | spec.views(weights))
        found = sha256_file(Path(scratch, WEIGHTS))
    if found != record["result"]["weights_sha256"]:
        raise TrainkitError(
            f"Round {number}'s updates give the weights {found}, "
            f"but {folder.path / RECORD} has {record['result']['weights_sha256']}."
        )
    return record


def _hash_chain_problems(run: RunFolder, folder: RoundFolder) -> list[str]:
    """A round's start must match the previous result. Its result must match the next start and its checkpoint."""
    record = folder.record()
    problems = []
    for other, ours, theirs in [(folder.number - 1, "start", "result"), (folder.number + 1, "result", "start")]:
        neighbour = RoundFolder.of(run.path, other).record()
        if neighbour and neighbour[theirs]["weights_sha256"] != record[ours]["weights_sha256"]:
            problems.append(f"the {ours} in {RECORD} is not the {theirs} of round {other}")
    made = run.store.path / record["result"]["generation"]
    if (problem := file_problem(made, WEIGHTS, record["result"]["weights_sha256"])) and made.exists():
        problems.append(f"in the checkpoint that it made, {made}, {problem}")
    return problems
