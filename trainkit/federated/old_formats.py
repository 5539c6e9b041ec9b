"""Reads what earlier releases stored, and hands it over as it is stored today."""

from typing import Any

import numpy as np

from trainkit.config.changes import flatten
from trainkit.config.federated import DEFAULT_DEADLINE
from trainkit.config.load import load_config
from trainkit.config.schema import Config
from trainkit.federated.protocol.updates import compressed
from trainkit.federated.protocol.weights import Arrays, Vector
from trainkit.runs.folder import RunFolder


def stored_config_sha256(run: RunFolder, config: Config) -> str | None:
    """The hash of the config that a job was made from, to compare with that of `config`.

    A job of the first release has the default deadline in its config, and so in its hash.
    """
    stored: str | None = run.manifest["job"].get("config_sha256")
    rules = config.federated
    if stored == config.sha256 or not rules or rules.deadline or rules.local_data:
        return stored
    with_deadline = load_config(config.to_dict(), {"federated.deadline": DEFAULT_DEADLINE})
    return config.sha256 if stored == with_deadline.sha256 else stored


def step_at_one_density(difference: Vector, buffers: Vector, density: float) -> Arrays:
    """The sparse step of a round whose rule has `density`, and not `densities`, so that it can be recomputed."""
    sizes = np.abs(difference)
    dropped = min(int(len(difference) * (1 - density)), len(difference) - 1)
    kept = np.where(sizes < np.partition(sizes, dropped)[dropped], np.float32(0), difference)
    return compressed(kept, buffers, max_level=2)[0]


def upgraded_site_state(record: dict[str, Any]) -> dict[str, Any]:
    """A site.json of any format, with the fields of `SiteState`.

    Format 1 has pinned only the job's protections. Its last update has no round, and is not a safetensors file.
    """
    if record["schema"] != 1:
        return record
    return record | {
        "terms": flatten({"federated": record["terms"]}),
        "pinned_prefixes": ("federated.secure_aggregation", "federated.privacy"),
        "last": {},
    }
