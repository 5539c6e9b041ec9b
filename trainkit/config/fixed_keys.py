"""The keys that cannot change once a run has started."""

from collections.abc import Collection, Mapping
from typing import Any

from trainkit.base.errors import InputError
from trainkit.config.changes import changes, overridden
from trainkit.config.load import DATA_PLACES, Overrides, load_config
from trainkit.config.schema import Config, task_kind_of

# Keys that are fixed for the life of a run, by prefix, with the reason.
_FIXED = {
    "model.": "the saved weights belong to that architecture",
    "data.": "a run has one data set",
    "objective": "the saved weights belong to that objective",
    "task": "the saved weights belong to that task",
    "args": "the saved weights belong to that task",
    "optim.kind": "the saved state belongs to that optimizer",
    "train.eval_examples": "the best checkpoint is chosen on one evaluation subset",
    "train.metric": "the best checkpoint is chosen by one metric",
    "train.class_weights": "they are part of the loss by which the best checkpoint is chosen",
    "train.beta": "it is part of the loss by which the best checkpoint is chosen",
    "federated.shards": "the recorded rounds used those shards",
    "federated.local_data": "a run has one data set",
    "federated.label_skew": "a run has one data set",
    "federated.secure_aggregation": "the sites joined on those terms",
    "federated.privacy": "the sites joined on those terms",
    "seed": "it names the run",
    "name": "it names the run",
}
# Data and pretrained weights are identified by their hashes, so their paths may change.
_MAY_CHANGE = {
    "model.dropout",
    "model.pretrained",
    "model.revision",
    "data.sha256",
    *(f"data.{key}" for key in DATA_PLACES),
}
_FILE_FORMAT_KEYS = ("encoding", "decimal", "date_order")  # under `data`: how the run's own files were saved


def refuse_fixed_changes(old: Mapping[str, Any], new: Config, overrides: Overrides, free: Collection[str] = ()) -> None:
    found = changes(old, new.to_dict())
    if task_kind_of(old) == new.task_kind:  # naming the default changes nothing
        found.pop("objective", None)
    for key in sorted(found, key=lambda key: key not in overridden(overrides, {})):  # name the key that the user typed
        reason = next((reason for prefix, reason in _FIXED.items() if key.startswith(prefix)), None)
        if reason and key not in {*_MAY_CHANGE, *free}:
            raise InputError(f"{key} cannot change from {found[key][0]} to {found[key][1]}: {reason}. Start a new run.")


def config_for_other_data(stored: Mapping[str, Any], overrides: Overrides, free: Collection[str] = ()) -> Config:
    """A run's config for reading new files, which may have been saved with another encoding or decimal mark."""
    config = load_config(stored, overrides)
    refuse_fixed_changes(
        stored,
        config,
        overrides,
        [*free, "data.columns", "data.missing", *(f"data.{key}" for key in _FILE_FORMAT_KEYS)],
    )
    for key in _FILE_FORMAT_KEYS:
        if f"data.{key}" not in overridden(overrides, {}):
            setattr(config.data, key, None)
    return config
