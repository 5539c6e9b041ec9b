"""A model's outputs on a dozen validation items, at each evaluation."""

import functools
import itertools
import json
import random
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainkit.base.files import stamp_of
from trainkit.dashboard.log import Log
from trainkit.dashboard.tail import is_number
from trainkit.dashboard.watch import WatchedRun
from trainkit.runs import predictions
from trainkit.runs.metrics_log import plain

SHOWN = 12
MAX_SHOWN = 200
_GROUPED_BY = ("group", "reciter", "riwaya")


def draw(run: WatchedRun, seed: int) -> dict[str, Any]:
    """`clips`, `evals` and whether another seed would `reshuffle` them. The caller holds the run's lock."""
    for folder, listing, field in [(predictions.FOLDER, predictions.ITEMS, "outputs"), ("heard", "clips.json", "hyps")]:
        items = _read(run.path / folder / listing)
        items = items.get("items") if isinstance(items, dict) else items
        if isinstance(items, list) and items:
            chosen = spread(items, seed)
            files = predictions.step_files(run.path / folder)
            steps = _not_superseded(run.log(), list(files), run.folder.kind == "train")
            outputs = {step: _outputs(files[step], stamp_of(files[step]), field, chosen) for step in steps}
            return {
                "clips": plain([items[index] for index in chosen]),
                "evals": [{"step": step, "hyps": hyps} for step, hyps in outputs.items() if hyps is not None],
                "reshuffle": len(items) > len(chosen),
            }
    fixed = _read(run.path / "samples.json")
    clips, evals = (fixed.get(key) if isinstance(fixed, dict) else None for key in ("clips", "evals"))
    evals = [one for one in evals if isinstance(one, dict)] if isinstance(evals, list) else []
    return {
        "clips": plain(clips) if isinstance(clips, list) else [],
        "evals": plain([one for one in evals if is_number(one.get("step")) and isinstance(one.get("hyps"), list)]),
        "reshuffle": False,
    }


def spread(items: list[Any], seed: int) -> tuple[int, ...]:
    """The indices of a dozen items, taken from the groups or the classes in turn. With more classes, one of each."""
    draws, groups = random.Random(seed), dict[str, list[int]]()
    for index in draws.sample(range(len(items)), len(items)):
        item = items[index] if isinstance(items[index], dict) else {}
        groups.setdefault(repr([*map(item.get, _GROUPED_BY), _class_of(item)]), []).append(index)
    classes = {_class_of(item) for item in items if isinstance(item, dict)}
    in_turn = itertools.zip_longest(*draws.sample(list(groups.values()), len(groups)))
    taken = (index for row in in_turn for index in row if index is not None)
    return tuple(sorted(itertools.islice(taken, max(SHOWN, min(len(classes), MAX_SHOWN)))))


def _class_of(item: dict[str, Any]) -> str | None:
    """The label of a row or an image, or the first of its tags."""
    reference = item.get("reference") if "row" in item or ("file" in item and "image" in item) else None
    first = reference[0] if isinstance(reference, list) and reference else reference
    return first if isinstance(first, str) else None


def media_file(run: WatchedRun, name: str) -> Path | None:
    """An image or audio file that an item names. Nothing else is served, and nothing from outside the run."""
    for folder in (run.path / predictions.FOLDER, run.path / "heard", run.path):
        with suppress(OSError, RuntimeError, ValueError):  # a name too long, a loop of links, a NUL
            path = (folder / name).resolve()
            is_ours = path.is_relative_to(run.path.resolve()) and path.suffix.lower() in predictions.MEDIA_TYPES
            if is_ours and path.is_file():
                return path
    return None


def _not_superseded(log: Log, steps: list[int], logs_each: bool) -> list[int]:
    """After going back, the files of the undone steps may still be there. Only `Run.log` moves them away."""
    if not log.rewinds:
        return steps
    evaluated = set(log.series["val_loss"].steps.tolist()) if "val_loss" in log.series else set()
    reached = max([log.rewinds[-1][0], *log.steps[-1:]])
    return [step for step in steps if (step in evaluated if logs_each else step <= reached)]


@functools.lru_cache(maxsize=20_000)
def _outputs(path: Path, _: object, field: str, chosen: tuple[int, ...]) -> list[Any] | None:
    record = _read(path)
    outputs = record.get(field) if isinstance(record, dict) else None
    if not isinstance(outputs, list):
        return None
    return [plain(outputs[index]) if index < len(outputs) else None for index in chosen]


def _read(path: Path) -> Any:
    """None if it is missing, or half written."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
