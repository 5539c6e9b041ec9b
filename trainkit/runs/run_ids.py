"""A run's id is its name, its seed and the time. This module makes ids, and says which of them a user means."""

import re
from collections.abc import Collection
from datetime import datetime

from trainkit.base.errors import InputError

_ID = re.compile(r"(.+)_seed-?\d+_\d{14}(-\d+)?")  # the last number tells apart runs of the same second


def new_id(name: str, seed: int) -> str:
    return f"{safe_name(name)}_seed{seed:02}_{datetime.now():%Y%m%d%H%M%S}"


def safe_name(name: str) -> str:
    """A name as its id spells it."""
    return re.sub(r"[^\w.+-]+", "-", name).strip(".-").encode()[:120].decode(errors="ignore") or "run"


def name_in(run_id: str) -> str:
    """An id of another form, as a renamed folder or a template's job has, is its own name."""
    parts = _ID.fullmatch(run_id)
    return parts[1] if parts else run_id


def matching_ids(given: str, ids: Collection[str]) -> list[str]:
    """The id itself; or else the ids with that name; or else those that start with it."""
    if given in ids:
        return [given]
    if named := [run_id for run_id in ids if name_in(run_id) == given]:
        return named
    if not given or _ID.fullmatch(given):  # a whole id that is gone does not stand for the run after it
        return []
    return [run_id for run_id in ids if run_id.startswith(given)]


def refuse_partial_name(given: str, run_id: str) -> None:
    """For deleting without a question: once `plants` is gone, the same command must not take `plants2`."""
    name = name_in(run_id)
    if name != given and name.startswith(given):
        raise InputError(
            f"Nothing is named {given}, so nothing was deleted. "
            f"To delete {run_id}, give its whole name, or leave out --yes."
        )
