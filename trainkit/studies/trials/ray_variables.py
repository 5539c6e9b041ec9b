"""The environment variables that a trial on another machine gets from the driver.

Ray sends a task's arguments in clear, so a secret goes only if the user names it.
"""

import os
from collections.abc import Sequence

from trainkit.base import console
from trainkit.base.credentials import masked_arguments, masked_urls
from trainkit.base.errors import InputError

# They say where a mirror, a model or a tracker is. A path or a setting of this machine would be wrong on another.
SETTINGS = (
    *("AWS_DEFAULT_REGION", "AWS_EC2_METADATA_DISABLED", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION"),
    *("HF_ENDPOINT", "HF_HUB_OFFLINE"),
    *("MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME", "MLFLOW_TRACKING_URI"),
    *("WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_MODE", "WANDB_PROJECT", "WANDB_RUN_GROUP", "WANDB_TAGS"),
)
_SERVICES = ("AWS_", "HF_", "MLFLOW_", "WANDB_")


def variables_to_send(named: Sequence[str]) -> dict[str, str]:
    """`named` are those of --ray-env."""
    for name in named:
        if "=" in name:
            raise InputError("--ray-env takes a variable's name alone. Set its value in the environment.")
        if name not in os.environ:
            raise InputError(f"--ray-env names {name}, which is not set here. Set it, or leave it out.")
    own = {name: value for name, value in os.environ.items() if name.startswith(_SERVICES) and name not in named}
    secrets = sorted(name for name, value in own.items() if _is_secret(name, value))
    if secrets:
        console.say(
            f"note   Secrets are not sent to the nodes: {', '.join(secrets)}. "
            "If the trials need one, set it where `ray start` runs, or send it with --ray-env NAME."
        )
    settings = {name: value for name, value in own.items() if name in SETTINGS and name not in secrets}
    return settings | {name: os.environ[name] for name in named}


def _is_secret(name: str, value: str) -> bool:
    assignment = [f"{name.removesuffix('_ID')}=x"]
    return masked_arguments(assignment) != assignment or masked_urls(value) != value
