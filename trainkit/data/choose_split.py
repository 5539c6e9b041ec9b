"""Choosing the split that imitates the model's use, and split.json, in which a run keeps it."""

import json
import math
import re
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
from trainkit.data.splits import (
    CannotSplit,
    FoldSplit,
    GroupSplit,
    Share,
    Sides,
    TimeSplit,
    Unsplit,
    plain_split,
    without_shared_groups,
)

FILE = "split.json"
SCHEMA = 1
_FOLDABLE = ("random", "group")


@dataclass(frozen=True)
class KeptSplit:
    """A run keeps it, so that a later release's way of choosing cannot change what the run holds out."""

    kind: str  # given, none, hash, random, group or time; for a text also end or files; or sources
    description: str
    # The held-out rows; for a text, spans of characters. Empty if they follow from the config alone.
    # Of several sources, each one's name and split.
    validation: list[Any] = field(default_factory=list)
    unused: list[int] = field(default_factory=list)  # the rows on neither side of a split by time
    folds: list[int] = field(default_factory=list)  # for each row, the member that holds it out, from 1; or 0 for none

    @staticmethod
    def from_assets(assets: Mapping[str, bytes]) -> "KeptSplit | None":
        if FILE not in assets:
            return None
        check_schema(record := json.loads(assets[FILE]), SCHEMA, Path(FILE))
        del record["schema"]
        return KeptSplit(**record)

    @staticmethod
    def of_sources(splits: Mapping[str, "KeptSplit | None"]) -> "KeptSplit | None":
        found = {name: split for name, split in splits.items() if split}
        if not found:
            return None
        description = "; ".join(f"of {name}, {split.description.partition('. ')[0]}" for name, split in found.items())
        return KeptSplit("sources", description, [[name, asdict(split)] for name, split in found.items()])

    def of_source(self, name: str) -> "KeptSplit":
        return KeptSplit(**dict(self.validation)[name])

    def to_bytes(self) -> bytes:
        return json.dumps({"schema": SCHEMA, **asdict(self)}, separators=(",", ":")).encode()

    def revision(self, of_data: str) -> str:
        rows = self.folds or (self.validation and [self.validation, self.unused])
        return sha256_json([of_data, *rows]) if rows else of_data

    def sides(self, count: int) -> Sides:
        if self.folds:
            return np.arange(count), np.flatnonzero(self.folds)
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
    if kept is None:
        kept = choose(data, sources, examples, relations)
        kept = _for_each_member(config, kept, examples, relations) or kept
    if kept.validation or kept.folds:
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
    if data.split == "time" and not data.group:
        found = replace(found, groups=None, copies=None)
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
        raise InputError(
            f"The data cannot be split as asked: {problems[-1]}. Set data.val_path, or data.split=random. "
            "If the file is in order of time, set only data.split=time."
        )
    why = "; ".join(problems) or "no id repeats, and the examples are neither copies nor events in time"
    return KeptSplit("random", f"at random, since {why}")


def _for_each_member(
    config: Config, chosen: KeptSplit, examples: Unsplit, relations: Callable[[], Relations]
) -> KeptSplit | None:
    """A fold for each member of an ensemble, so that every row trains and validates. None if that does not apply."""
    data = config.data
    members = config.model.members
    is_one_fold = members and math.isclose(data.val_fraction * members, 1, abs_tol=0.02) and not data.val_size
    # A job's rows go to other machines, and a pretrained model may have seen any row.
    if not is_one_fold or data.folds or config.federated or config.model.pretrained or chosen.kind not in _FOLDABLE:
        return None
    folds = np.zeros(len(examples.strata), np.int64)
    found = relations() if chosen.kind == "group" else None
    groups = found.together(len(folds)) if found else None
    try:
        for fold in range(members):
            split = FoldSplit(members, fold) if groups is None else GroupSplit(Share(0, members, fold), groups, "")
            folds[split.divide(examples)[1]] = fold + 1
    except (CannotSplit, InputError):
        return None
    how = re.sub(r", [\d,]+ of its [\d,]+ values", "", chosen.description)
    return KeptSplit(chosen.kind, f"into {members} folds, {how}", folds=folds.tolist())


def _share(data: DataConfig, count: int) -> Share:
    if data.folds:
        return Share(1 / data.folds, data.folds, data.fold or 0)
    return Share(1 - data.training_part(count, "examples") / count if data.val_size else data.val_fraction)


def _by_time(found: Relations, examples: Unsplit, share: Share, is_guess: bool) -> KeptSplit:
    assert found.times is not None
    count = len(examples.strata)
    name = str(found.time_name)
    train, val = TimeSplit(share, found.times, name).divide(examples)
    # Judged on the same rows for every fold, so that all folds choose alike.
    early, late = TimeSplit(Share(0.25), found.times, name).divide(examples) if share.folds else (train, val)
    strata = np.array(examples.strata)
    has_new_classes = np.isin(strata[late], strata[early]).mean() < 0.8
    has_one_class = len(set(strata[late])) == 1 < len(set(strata))
    if is_guess and (has_new_classes or has_one_class):
        raise CannotSplit(f"the latest rows by {name} do not have the same classes as the others")
    description = f"by time, with {'a late period' if share.folds else 'the latest rows'} by {name} held out"
    if found.time_cells:
        description += f" (from {found.time_cells[val[found.times[val].argmin()]]})"
    before = len(train) + len(val)
    train, val = without_shared_groups(train, val, found.together(count))
    if found.groups is not None:
        description += f"; no {found.group_name} is on both sides"
    if left_out := before - len(train) - len(val):
        description += f"; {units.plural(left_out, 'row')} that would tie the sides together wait for `trainkit refit`"
    unused = np.setdiff1d(np.arange(count), np.concatenate([train, val]))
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
        together = f"with {found.copies_are} kept together" if found.copies_are else ""
        reasons.append(together or f"with each set of copies kept together ({copies})")
    return KeptSplit("group", "; ".join(reasons) if name else f"at random, {reasons[0]}", val.tolist())
