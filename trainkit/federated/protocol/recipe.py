"""A job as clients see it: the protocol's `job` object, and the recipe that a volunteer builds and trains from."""

from collections.abc import Mapping
from typing import Any

from trainkit.config.changes import flatten
from trainkit.config.schema import Config
from trainkit.federated.rounds.validator import JobSetup
from trainkit.models.families import family_of
from trainkit.runs.folder import RunFolder
from trainkit.runs.manifest import Manifest
from trainkit.tasks import KINDS

_ORIGIN = ("pretrained", "revision", "sha256")  # a volunteer gets those weights from the coordinator
_SITE_DATA_KEYS = ("label", "val_fraction", "missing", "not_missing", "augment", "language")
_TRAIN_KEYS = ("steps", "batch", "micro_batch", "class_weights")
_SITE_TRAIN_KEYS = ("beta", "checkpoint_activations")
_WHOLE_KEYS = ("seed", "task", "args", "objective", "model", "optim", "federated")
_STATUSES = {"running": "running", "completed": "done", "cancelled": "cancelled"}  # all other states are "paused"


def facts_of(setup: JobSetup) -> dict[str, Any]:
    """The job's fixed properties. They go into the manifest, so that a job can be listed without opening its data."""
    sharding, widths = setup.prepared.sharding, family_of(setup.config).mlp_widths
    # Clients take `layers` to mean an MLP that they can train with cross-entropy.
    layers = widths(setup.config.model, setup.assets.shapes or {}) if widths and sharding.browser_has_loss else []
    return {"encoding": sharding.encoding, "ctx": 1, "vocab": 0, "layers": layers, "chars": None, **sharding.job}


def id_of(run: RunFolder) -> str:
    return str(run.manifest.get("job", {}).get("id") or run.id)


def job_info(run_id: str, manifest: Manifest, config: Config, number: int, val_loss: float | None) -> dict[str, Any]:
    rules, facts = config.job, manifest["job"]
    return {
        "id": facts.get("id") or run_id,
        "name": facts.get("name") or config.name,
        **{key: facts.get(key) for key in ("owner", "template", "encoding", "ctx", "vocab", "layers")},
        "round": number,
        "status": _STATUSES.get(manifest["state"], "paused"),
        "target_rounds": rules.rounds,
        "local_steps": rules.local_steps,
        "batch": config.train.batch,
        "lr": config.optim.lr,
        "shards": rules.shards,
        "k": rules.k,
        "val_loss": val_loss,
        "created": facts["created"],
        "parameters": manifest["parameters"],
        "in_browser": bool(facts["layers"])
        and not (config.optim.kind == "muon" or config.optim.head_lr)
        and not rules.local_data
        and not (config.model.trainable or config.model.lora),
        "has_code": config.code is not None,
        "picture": facts.get("picture"),
        "sites": rules.sites,
        "local_data": bool(rules.local_data),
        "secure_aggregation": bool(rules.secure_aggregation),
    }


def unlisted_keys(config: Mapping[str, Any]) -> list[str]:
    """The keys of a recipe's config that `recipe_of` never sends, such as those that name a volunteer's own files."""
    listed = [
        *_WHOLE_KEYS,
        *(f"train.{key}" for key in (*_TRAIN_KEYS, *_SITE_TRAIN_KEYS)),
        *(f"data.{key}" for key in ("kind", "path", *_SITE_DATA_KEYS)),
    ]
    prefixes = tuple(f"{key}." for key in listed)
    return [key for key in flatten(config) if not f"{key}.".startswith(prefixes) or key == "federated.site_paths"]


def recipe_of(setup: JobSetup) -> dict[str, Any]:
    """The config for volunteers: without the coordinator's paths, device, mirror and notes."""
    config = setup.config.to_dict()
    recipe: dict[str, Any] = {key: config[key] for key in _WHOLE_KEYS if key in config}
    recipe["train"] = {key: config["train"][key] for key in _TRAIN_KEYS if key in config["train"]}
    if "data" in config:
        recipe["data"] = {"kind": config["data"]["kind"], "path": "/shard"} | (
            {"label": "-"} if "label" in config["data"] else {}
        )
    if "model" in recipe:
        recipe["model"] = {key: value for key, value in recipe["model"].items() if key not in _ORIGIN}
    recipe["federated"] = {key: value for key, value in config["federated"].items() if key != "site_paths"}
    if setup.config.job.local_data:  # a site reads files itself
        recipe["data"] |= {key: config["data"][key] for key in _SITE_DATA_KEYS if key in config["data"]}
        recipe["train"] |= {key: config["train"][key] for key in _SITE_TRAIN_KEYS if key in config["train"]}
        recipe["model"] |= {"pretrained": "the job's base model"} if setup.config.model.pretrained else {}
    if setup.config.code:
        file_name = setup.config.code.replace("\\", "/").rpartition("/")[2]
        recipe |= {"task": file_name} if setup.config.task else {"model": recipe["model"] | {"kind": file_name}}
    return {
        "config": recipe,
        "shapes": setup.assets.shapes,
        "has_frozen": setup.config.model.is_partial or bool(family_of(setup.config).from_pretrained),
        "revision": setup.assets.dataset_revision,
        **({"density": density} if (density := setup.config.job.sent_density) else {}),
        **({"has_reference": True} if KINDS[setup.config.task_kind].has_reference_model else {}),
    }
