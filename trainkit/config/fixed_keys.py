"""The keys that cannot change once a run has started."""

from collections.abc import Collection, Mapping
from typing import Any

from trainkit.base.errors import InputError
from trainkit.config.changes import changes, overridden
from trainkit.config.load import Overrides, load_config
from trainkit.config.schema import Config, marks_of, task_kind_of
from trainkit.config.section import Fixed, names_code

_FILE_FORMAT_KEYS = ("encoding", "decimal", "date_order", "sheet")  # under `data`: how the run's own files were saved
_FIELD_KEYS = ("data.text", "data.label", "data.tags")  # of entities and pairs, whose models have no column names
SCORING_KEYS = ("train.score", "train.eval_replies", "train.max_reply_tokens")  # `eval` may set them


def refuse_fixed_changes(old: Mapping[str, Any], new: Config, overrides: Overrides, free: Collection[str] = ()) -> None:
    found = changes(old, new.to_dict())
    if task_kind_of(old) == new.task_kind:  # naming the default changes nothing
        found.pop("objective", None)
    for key in sorted(found, key=lambda key: key not in overridden(overrides, {})):  # name the key that the user typed
        is_new_code = key == "optim.schedule" and names_code(new.optim.schedule)
        reason = "a run keeps only the code that it started with" if is_new_code else why_fixed(key)
        if key not in free and reason:
            raise InputError(f"{key} cannot change from {found[key][0]} to {found[key][1]}: {reason}. Start a new run.")


def why_fixed(key: str) -> str | None:
    """A key's own mark goes before that of its block."""
    marks = marks_of(Fixed)
    marked = [name for name in marks if f"{key}.".startswith(f"{name}.")]
    return marks[max(marked, key=len)].reason if marked else None


def config_for_other_data(stored: Mapping[str, Any], overrides: Overrides, free: Collection[str] = ()) -> Config:
    """A run's config for reading new files, which may have been saved with another encoding or decimal mark."""
    config = load_config(stored, overrides)
    free = [*free, *_FIELD_KEYS] if config.data.kind in ("entities", "pairs") else free
    refuse_fixed_changes(
        stored,
        config,
        overrides,
        [*free, *SCORING_KEYS, "data.columns", "data.missing", *(f"data.{key}" for key in _FILE_FORMAT_KEYS)],
    )
    for key in _FILE_FORMAT_KEYS:
        if f"data.{key}" not in overridden(overrides, {}):
            setattr(config.data, key, None)
    if "train.eval_replies" not in overridden(overrides, {}):
        config.train.eval_replies = None  # all of them
    return config
