"""Which characters of a corpus are held out: the end of each file, or whole groups of documents."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainkit.base.console import Progress
from trainkit.base.errors import InputError
from trainkit.config.data import DataConfig
from trainkit.data.choose_split import KeptSplit
from trainkit.data.io.cache import cached
from trainkit.data.io.sources import SourceFile, fingerprint
from trainkit.data.relations import first_of
from trainkit.data.splits import CannotSplit, GroupSplit, Share, Unsplit
from trainkit.data.text.documents import Span, document_lengths

MAX_PARTS = 100  # with more files, the ends of this many equal parts are held out, so that few files are cut


def choose_held_out(data: DataConfig, files: list[SourceFile]) -> KeptSplit:
    if data.split in (None, "end") or not (data.group or len(files) > 1):
        return KeptSplit("end", "the end of the text")
    lengths, groups = _lengths(files, data)
    edges = [0, *itertools.accumulate(lengths)]
    total = edges[-1]
    if not total:
        raise InputError(f"{files[0].path.parent} holds no text.")
    fraction = 1 - data.training_part(total, "characters") / total
    if data.group:
        try:
            _, rows = GroupSplit(Share(fraction), first_of(groups), data.group).divide(Unsplit([""] * len(lengths)))
        except CannotSplit as problem:
            raise InputError(f"The text cannot be split as asked: {problem}. Remove data.group.") from None
        return KeptSplit("group", f"whole documents, by {data.group}", [edges[row : row + 2] for row in rows.tolist()])
    parts = f"the {len(files)} files"
    if len(files) > MAX_PARTS:
        edges = np.linspace(0, total, MAX_PARTS + 1).astype(np.int64).tolist()
        parts = f"{MAX_PARTS} equal parts of the {len(files):,} files"
    ends = [[stop - round(fraction * (stop - start)), stop] for start, stop in itertools.pairwise(edges)]
    description = f"the end of each of {parts}. data.split=end takes the end of the last one only."
    return KeptSplit("files", description, [end for end in ends if end[0] < end[1]])


def others_than(spans: Sequence[Span]) -> list[Span]:
    starts = [0, *(stop for _, stop in spans)]
    stops = [*(start for start, _ in spans), None]
    return [(start, stop) for start, stop in zip(starts, stops, strict=True) if start is not None and start != stop]


def _lengths(files: list[SourceFile], data: DataConfig) -> tuple[list[int], list[str]]:
    """Of each file; or with data.group, of each document, and their groups. Each includes the break before it."""
    paths = [file.path for file in files]

    def build(_: Path) -> dict[str, Any]:
        lengths: list[int] = []
        groups: list[str] = []
        with Progress("reading", len(paths)) as progress:
            for path in progress.over(paths):
                documents = list(document_lengths(path, data.encoding, data.group))
                own = [1 + length for length, _ in documents]
                lengths += own if data.group else [sum(own)] if own else []
                groups += [group for _, group in documents] if data.group else []
        if lengths:
            lengths[0] -= 1
        return {"lengths": lengths, "groups": groups}

    _, found = cached("lengths", [fingerprint(files), data.encoding, data.group], build, paths)
    return found["lengths"], found["groups"]
