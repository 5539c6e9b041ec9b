"""The best setting of a search, as a config file."""

import itertools
import os
from pathlib import Path

from trainkit.base import files
from trainkit.config.changes import value_at
from trainkit.config.load import load_config
from trainkit.config.yaml_text import dump_yaml


def write_best_config(config: Path, overrides: dict[str, str]) -> Path:
    """It extends `config`, and is written beside it if that folder can be written to. No other file is replaced."""
    config = config.expanduser()
    folder = config.parent if os.access(config.parent, os.W_OK) else Path()
    loaded = load_config(config, [f"{key}={value}" for key, value in overrides.items()]).to_dict()
    keys = {key: value_at(loaded, key) for key in overrides if key != "name"}
    if "federated" in keys:  # in a file, null makes a job
        keys["federated"] = keys["federated"] or False
    document = {"extends": config.name if folder == config.parent else str(config.absolute()), **keys}
    content = f"# The best setting that `trainkit sweep` found.\n{dump_yaml(document)}".encode()
    paths = (folder / f"{config.stem}_best{f'_{n}' if n > 1 else ''}.yaml" for n in itertools.count(1))
    path = next(path for path in paths if not path.exists() or path.read_bytes() == content)
    files.write_bytes(path, content)
    return path
