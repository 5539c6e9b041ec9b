"""Which remote trackers a config asks for, and where they are. It imports no client and calls no server."""

import configparser
import netrc
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from trainkit.base.credentials import masked_urls
from trainkit.base.errors import InputError
from trainkit.base.extras import require_extra
from trainkit.config.train import MLFLOW_ADDRESS, TrainConfig

DEFAULT_PROJECT = "trainkit"
WANDB_CLOUD = "https://api.wandb.ai"


@dataclass(frozen=True)
class Destination:
    tracker: str  # its module here, its extra, and its key under `train`
    address: str | None  # None: offline, in the run's folder
    project: str

    @property
    def title(self) -> str:
        return {"mlflow": "MLflow", "wandb": "W&B"}[self.tracker]

    def __str__(self) -> str:
        place = f"at {masked_urls(self.address)}" if self.address else "offline"
        return f"{self.title} {place}, project {self.project}"


def destinations(train: TrainConfig) -> list[Destination]:
    """It raises if a package, an address or a key is missing."""
    found = [_mlflow(train) if train.mlflow else None, _wandb(train) if train.wandb else None]
    return [destination for destination in found if destination]


def _mlflow(train: TrainConfig) -> Destination:
    require_extra("mlflow", "train.mlflow")
    address = train.mlflow if isinstance(train.mlflow, str) else os.environ.get("MLFLOW_TRACKING_URI", "")
    if not re.fullmatch(MLFLOW_ADDRESS, address):
        raise InputError(
            "train.mlflow needs a server's address. Give it as train.mlflow=http://HOST:5000, or in "
            "MLFLOW_TRACKING_URI. For a server on this machine, run: mlflow server"
        )
    project = train.tracker_project or os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_PROJECT
    return Destination("mlflow", address.rstrip("/"), project)


def _wandb(train: TrainConfig) -> Destination | None:
    require_extra("wandb", "train.wandb")
    if (mode := _wandb_setting("mode")) == "disabled":
        return None
    project = train.tracker_project or _wandb_setting("project") or DEFAULT_PROJECT
    if not re.fullmatch(r"([^/\\#?%:]+/)?[^/\\#?%:]{1,128}", project):
        raise InputError(
            f"W&B takes no project named {project}. Set train.tracker_project to NAME or TEAM/NAME, "
            "with at most 128 characters and none of \\#?%:"
        )
    if "/" not in project and (team := _wandb_setting("entity")):
        project = f"{team}/{project}"
    if train.wandb == "offline" or mode in ("offline", "dryrun"):
        return Destination("wandb", None, project)
    address = (_wandb_setting("base_url") or WANDB_CLOUD).rstrip("/")
    if not _has_wandb_key(address):
        raise InputError(
            f"train.wandb needs a key for {masked_urls(address)}. Run `wandb login` or set WANDB_API_KEY. "
            "train.wandb=offline needs none."
        )
    return Destination("wandb", address, project)


def _wandb_setting(name: str) -> str | None:
    """From the environment, or else from the files that `wandb offline` and `wandb login --host` write."""
    stored = configparser.ConfigParser(interpolation=None)
    of_user = Path(os.environ.get("WANDB_CONFIG_DIR", "~/.config/wandb")).expanduser()
    workspace = Path(os.environ.get("WANDB_DIR", "."))
    with suppress(configparser.Error, UnicodeError):
        stored.read([folder / "settings" for folder in (of_user, workspace / "wandb", workspace / ".wandb")])
    return os.environ.get(f"WANDB_{name.upper()}") or stored.get("default", name, fallback=None)


def _has_wandb_key(address: str) -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    for path in [os.environ["NETRC"]] if "NETRC" in os.environ else ["~/.netrc", "~/_netrc"]:
        with suppress(OSError, UnicodeError, netrc.NetrcParseError):
            if netrc.netrc(Path(path).expanduser()).authenticators(urlsplit(address).netloc):
                return True
    return False
