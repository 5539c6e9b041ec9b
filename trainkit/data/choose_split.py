"""Choosing the split that imitates the model's use, and split.json, in which a run keeps it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainkit.base import units
from trainkit.base.errors import InputError
from trainkit.base.files import check_schema
from trainkit.base.hashing import sha256_json
from trainkit.config.data import DataConfig
from trainkit.config.schema import Config
from trainkit.data.io.sources import Sources
from trainkit.data.relations import Relations
from trainkit.data.splits import CannotSplit, GroupSplit, Share, Sides, TimeSplit, Unsplit, plain_split

FILE = "split.json"
SCHEMA = 1


@dataclass(frozen=True)
class KeptSplit:
    """A run keeps it, so that a later release's way of choosing cannot change what the run holds out."""

    kind: str  # given, none, hash, random, group or time; for a text also end or files
    description: str
    # The held-out rows; for a text, spans of characters. Empty if they follow from the config alone.
    validation: list[Any] = field(default_factory=list)
    unused: list[int] = field(default_factory=list)  # the rows that come after a fold in time

    @staticmethod
    def from_assets(assets: Mapping[str, bytes]) -> "KeptSplit | None":
        if FILE not in assets:
            return None
        check_schema(record := json.loads(assets[FILE]), SCHEMA, Path(FILE))
        del record["schema"]
        return KeptSplit(**record)

    def to_bytes(self) -> bytes:
        return json.dumps({"schema": SCHEMA, **asdict(self)}, separators=(",", ":")).encode()

    def revision(self, of_data: str) -> str:
        return sha256_json([of_data, self.validation, self.unused]) if self.validation else of_data

    def sides(self, count: int) -> Sides:
        return np.setdiff1d(np.arange(count), self.validation + self.unused), np.array(self.validation)


GIVEN = KeptSplit("given", "data.val_path is the validation set")
NOTHING_HELD_OUT = KeptSplit("none", "nothing is held out, so this run has no validation figures of its own")


def divide(
    config: Config,
    sources: Sources,
    examples: Unsplit,
    relations: Callable[[], Relations],
    kept: KeptSplit | None,
) -> tuple[Sides, KeptSplit]:
    """The training and the validation rows: as the run has `kept` them, or as the config and the data call for."""
    data = config.data
    if config.is_refit:
        return (np.arange(len(examples.strata)),) * 2, NOTHING_HELD_OUT
    kept = kept or choose(data, sources, examples, relations)
    if kept.validation:
        return kept.sides(len(examples.strata)), kept
    return plain_split(data, sources).divide(examples), kept


def choose(data: DataConfig, sources: Sources, examples: Unsplit, relations: Callable[[], Relations]) -> KeptSplit:
    if "val_path" in sources:
        return GIVEN
    if data.split == "hash":
        return KeptSplit("hash", "by a hash of each example's content")
    if data.split in (None, "random"):  # a stored run that has no data.split was split at random
        return KeptSplit("random", "at random" + (", as data.split says" if data.split else ""))
    found = relations()
    if data.split == "time" and found.times is None:
        found = replace(found, time_name="the order of the file", times=np.arange(len(examples.strata), dtype=float))
    if data.split == "group" and found.groups is None and found.copies is None:
        raise InputError("data.split is group, and no id repeats. Name the column that has the groups in data.group.")
    candidates = []
    if found.times is not None and data.split != "group":
        candidates.append(_by_time)
    if (found.groups is not None or found.copies is not None) and data.split != "time":
        candidates.append(_by_group)
    problems = []
    for candidate in candidates:
        try:
            chosen = candidate(found, examples, _share(data, len(examples.strata)), data.split == "auto")
        except CannotSplit as problem:
            problems.append(str(problem))
        else:
            advice = " data.split=random changes that." if data.split == "auto" else ""
            return replace(chosen, description=f"{chosen.description}.{advice}")
    if problems and (data.split != "auto" or data.group or data.time):
        raise InputError(f"The data cannot be split as asked: {problems[-1]}. Set data.val_path, or data.split=random.")
    why = "; ".join(problems) or "no id repeats, and the examples are neither copies nor events in time"
    return KeptSplit("random", f"at random, since {why}")


def _share(data: DataConfig, count: int) -> Share:
    if data.folds:
        return Share(1 / data.folds, data.folds, data.fold or 0)
    return Share(1 - data.training_part(count, "examples") / count if data.val_size else data.val_fraction)


def _by_time(found: Relations, examples: Unsplit, share: Share, is_guess: bool) -> KeptSplit:
    assert found.times is not None
    count = len(examples.strata)
    groups = found.together(count)
    name = str(found.time_name)
    train, val = TimeSplit(share, groups, found.times, name).divide(examples)
    strata = np.array(examples.strata)
    # Judged on the same rows for every fold, so that all folds choose alike.
    early, late = TimeSplit(Share(0.25), groups, found.times, name).divide(examples) if share.folds else (train, val)
    has_new_classes = np.isin(strata[late], strata[early]).mean() < 0.8
    has_one_class = len(set(strata[late])) == 1 < len(set(strata))
    if is_guess and (has_new_classes or has_one_class):
        raise CannotSplit(f"the latest rows by {found.time_name} do not have the same classes as the others")
    unused = np.setdiff1d(np.arange(count), np.concatenate([train, val]))
    which = "a late period" if share.folds else "the latest"
    description = f"{which} by {found.time_name}, as the model will be used on later data"
    if found.groups is not None:
        description += f", with all the examples of one {found.group_name} on one side"
    return KeptSplit("time", description, val.tolist(), unused.tolist())


def _by_group(found: Relations, examples: Unsplit, share: Share, is_guess: bool) -> KeptSplit:
    count = len(examples.strata)
    name = found.group_name if found.groups is not None else None
    _, val = GroupSplit(share, found.together(count), name or "set of copies").divide(examples)
    reasons = []
    if found.groups is not None:
        held, total = (len(np.unique(numbers)) for numbers in (found.groups[val], found.groups))
        reasons.append(f"by {name}, {held:,} of its {total:,} values, as the model will meet new ones")
    if found.copies is not None:
        copies = units.plural(count - len(np.unique(found.copies)), "repeated example")
        reasons.append(f"with copies on one side ({copies} found)")
    return KeptSplit("group", "; ".join(reasons) if name else f"at random, {reasons[0]}", val.tolist())
