"""The ledger: a line for each ticket that was spent, and a file for each update that was accepted."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from trainkit.base import files
from trainkit.base.console import say
from trainkit.base.hashing import sha256_file
from trainkit.federated.protocol.weights import Arrays
from trainkit.runs.checkpoints.checkpoint import file_problem
from trainkit.runs.rounds import RoundFolder, all_rounds
from trainkit.training.tensor_files import write_arrays

Entry = dict[str, Any]  # a line of a round's ledger. It has `file` if the update was accepted, or else `refusal`.


class Ledger:
    """The entries of all rounds by task id, so that a ticket that is sent again counts once."""

    def __init__(self, run_dir: Path, open_round: int, open_entries: tuple[Entry, ...]) -> None:
        self._run_dir = run_dir
        others = [folder for folder in all_rounds(run_dir) if folder != RoundFolder.of(run_dir, open_round)]
        entries = [entry for folder in others for entry in folder.entries()]
        self._by_task = {repr(entry["task_id"]): entry for entry in (*entries, *open_entries)}

    def find(self, task_id: str | int) -> Entry | None:
        return self._by_task.get(repr(task_id))

    def add(self, entry: Entry) -> None:
        RoundFolder.of(self._run_dir, entry["round"]).add(entry)
        self._by_task[repr(entry["task_id"])] = entry


def store_update(folder: RoundFolder, update: Arrays, accepted: list[Entry]) -> Entry:
    """Write an update beside those `accepted` so far. Returns the fields of its entry that describe the file."""
    taken = {entry["file"] for entry in accepted}
    names = (f"{number}.safetensors" for number in range(len(taken) + 1))
    name = next(name for name in names if name not in taken)
    files.make_folder(folder.path)
    with files.replacing(folder.path / name) as scratch, ThreadPoolExecutor(1) as pool:
        write_arrays(scratch, update)
        sha256 = pool.submit(sha256_file, scratch)  # in parallel with the fsync
        files.fsync(scratch)
    return {"file": name, "sha256": sha256.result(), "bytes": sum(array.nbytes for array in update.values())}


def intact_entries(folder: RoundFolder) -> tuple[Entry, ...]:
    """An open round's entries after a restart, without those whose file is damaged."""
    if folder.path.is_dir():
        files.remove_unfinished(folder.path)
    entries = []
    for entry in folder.entries():
        if "file" in entry and (problem := file_problem(folder.path, entry["file"], entry["sha256"])):
            say(f"Round {folder.number}: {problem}, so {entry['user']}'s update is left out until sent again.")
        else:
            entries.append(entry)
    return tuple(entries)
