"""The protocol's `job` object: a job as `GET /jobs` lists it."""

from typing import Any

from trainkit.config.schema import Config
from trainkit.runs.folder import RunFolder
from trainkit.runs.manifest import Manifest

_STATUSES = {"running": "running", "completed": "done", "cancelled": "cancelled"}  # all other states are "paused"


def id_of(run: RunFolder) -> str:
    return str(run.manifest.get("job", {}).get("id") or run.id)


def job_info(
    run_id: str, manifest: Manifest, config: Config, open_round: int, val_loss: float | None
) -> dict[str, Any]:
    rules = config.job
    properties = manifest["job"]
    return {
        "id": properties.get("id") or run_id,
        "name": properties.get("name") or config.name,
        **{key: properties.get(key) for key in ("owner", "template", "encoding", "ctx", "vocab", "layers")},
        "round": open_round,
        "status": _STATUSES.get(manifest["state"], "paused"),
        "target_rounds": rules.rounds,
        "local_steps": rules.local_steps,
        "batch": config.train.batch,
        "lr": config.optim.lr,
        "shards": rules.shards,
        "k": rules.k,
        "val_loss": val_loss,
        "created": properties["created"],
        "parameters": manifest["parameters"],
        "in_browser": bool(properties["layers"]) and _page_can_train_mlp(config),
        "has_code": config.code is not None,
        "picture": properties.get("picture"),
        "sites": rules.sites,
        "local_data": bool(rules.local_data),
        "secure_aggregation": bool(rules.secure_aggregation),
    }


def _page_can_train_mlp(config: Config) -> bool:
    """With its own code for MLPs, which needs no gradient graph."""
    has_optimizer = config.optim.kind != "muon" and not config.optim.head_lr
    trains_all_weights = not (config.model.trainable or config.model.lora)
    return has_optimizer and trains_all_weights and not config.job.local_data
