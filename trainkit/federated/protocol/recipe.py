"""The recipe: the part of a job's config that a volunteer or a site gets, to build and train its model from."""

from collections.abc import Mapping
from typing import Any

from trainkit.config.changes import flatten, value_at
from trainkit.config.objectives import OBJECTIVES
from trainkit.config.schema import Config, marks_of
from trainkit.config.section import Sent
from trainkit.models.families import family_of
from trainkit.training.save_restore import Assets

_ORIGIN = ("pretrained", "revision", "sha256")  # a volunteer gets those weights from the coordinator


def unlisted_keys(config: Mapping[str, Any]) -> list[str]:
    """The keys of a recipe's config that `recipe_of` never sends, such as those that name a volunteer's own files."""
    prefixes = tuple(f"{key}." for key in ("data.kind", "data.path", *marks_of(Sent)))
    return [key for key in flatten(config) if not f"{key}.".startswith(prefixes) or key == "federated.site_paths"]


def recipe_of(resolved: Config, assets: Assets) -> dict[str, Any]:
    """The config for volunteers: only the keys that are marked `Sent`."""
    config = resolved.to_dict()
    recipe: dict[str, Any] = {}
    if "data" in config:
        recipe["data"] = {"kind": config["data"]["kind"], "path": "/shard"}
        if "label" in config["data"]:
            recipe["data"]["label"] = "-"
    for key, to_whom in marks_of(Sent).items():
        if (value := value_at(config, key)) is not None and (to_whom is Sent.TO_ALL or resolved.job.local_data):
            block, _, name = key.rpartition(".")
            (recipe.setdefault(block, {}) if block else recipe)[name] = value
    if "model" in recipe:
        recipe["model"] = {key: value for key, value in recipe["model"].items() if key not in _ORIGIN}
    recipe["federated"] = {key: value for key, value in config["federated"].items() if key != "site_paths"}
    if resolved.job.local_data and resolved.model.pretrained:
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
        **({"has_reference": True} if OBJECTIVES[resolved.task_kind].has_reference_model else {}),
    }
