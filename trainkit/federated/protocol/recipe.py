"""The recipe: the part of a job's config that a volunteer or a site gets, to build and train its model from."""

from collections.abc import Mapping
from typing import Any

from trainkit.config.changes import flatten
from trainkit.config.schema import Config
from trainkit.models.families import family_of
from trainkit.tasks import KINDS
from trainkit.training.checkpointing import Assets

_ORIGIN = ("pretrained", "revision", "sha256")  # a volunteer gets those weights from the coordinator
_SITE_DATA_KEYS = ("label", "val_fraction", "missing", "not_missing", "augment", "language")
_TRAIN_KEYS = ("steps", "batch", "micro_batch", "class_weights")
_SITE_TRAIN_KEYS = ("beta", "checkpoint_activations")
_WHOLE_KEYS = ("seed", "task", "args", "objective", "model", "optim", "federated")


def unlisted_keys(config: Mapping[str, Any]) -> list[str]:
    """The keys of a recipe's config that `recipe_of` never sends, such as those that name a volunteer's own files."""
    listed = [
        *_WHOLE_KEYS,
        *(f"train.{key}" for key in (*_TRAIN_KEYS, *_SITE_TRAIN_KEYS)),
        *(f"data.{key}" for key in ("kind", "path", *_SITE_DATA_KEYS)),
    ]
    prefixes = tuple(f"{key}." for key in listed)
    return [key for key in flatten(config) if not f"{key}.".startswith(prefixes) or key == "federated.site_paths"]


def recipe_of(resolved: Config, assets: Assets) -> dict[str, Any]:
    """The config for volunteers: without the coordinator's paths, device, mirror and notes."""
    config = resolved.to_dict()
    recipe: dict[str, Any] = {key: config[key] for key in _WHOLE_KEYS if key in config}
    recipe["train"] = {key: config["train"][key] for key in _TRAIN_KEYS if key in config["train"]}
    if "data" in config:
        recipe["data"] = {"kind": config["data"]["kind"], "path": "/shard"}
        if "label" in config["data"]:
            recipe["data"]["label"] = "-"
    if "model" in recipe:
        recipe["model"] = {key: value for key, value in recipe["model"].items() if key not in _ORIGIN}
    recipe["federated"] = {key: value for key, value in config["federated"].items() if key != "site_paths"}
    if resolved.job.local_data:  # a site reads files itself
        recipe["data"] |= {key: config["data"][key] for key in _SITE_DATA_KEYS if key in config["data"]}
        recipe["train"] |= {key: config["train"][key] for key in _SITE_TRAIN_KEYS if key in config["train"]}
        if resolved.model.pretrained:
            recipe["model"]["pretrained"] = "the job's base model"
    if resolved.code:
        file_name = resolved.code.replace("\\", "/").rpartition("/")[2]
        if resolved.task:
            recipe["task"] = file_name
        else:
            recipe["model"]["kind"] = file_name
    return {
        "config": recipe,
        "shapes": assets.shapes,
        "has_frozen": resolved.model.is_partial or bool(family_of(resolved).from_pretrained),
        "revision": assets.dataset_revision,
        **({"density": density} if (density := resolved.job.sent_density) else {}),
        **({"has_reference": True} if KINDS[resolved.task_kind].has_reference_model else {}),
    }
