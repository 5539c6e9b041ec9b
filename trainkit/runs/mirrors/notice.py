"""The line that says what of a run's data its mirror gets."""

import json
from collections.abc import Mapping
from contextlib import suppress

from trainkit.base import units
from trainkit.runs.checkpoints.checkpoint import read_assets
from trainkit.runs.folder import RunFolder
from trainkit.runs.manifest import SourceRecord


def mirror_notice(url: str, sources: Mapping[str, SourceRecord], is_copied: bool, assets: Mapping[str, bytes]) -> str:
    """`is_copied` says whether the run's folder holds the data's files."""
    if not sources:
        return f"mirror {url} gets the weights, and of your task's data only what its items() and predict() return."
    keys = ", ".join(f"data.{key}" for key in sources)
    size = units.size(sum(source["bytes"] for source in sources.values()))
    if is_copied:
        return f"mirror {url} gets a full copy of the data ({keys}: {size})."
    parts = ", ".join(["the weights", *_learnt_from_data(assets)])
    return (
        f"mirror {url} gets no copy of the data ({keys}: {size}), "
        f"only {parts} and the validation examples that the dashboard shows."
    )


def mirror_notice_of(run: RunFolder, url: str) -> str:
    sources = run.manifest["data"]["sources"]
    is_copied = any((run.path / "data" / key).is_dir() for key in sources)
    return mirror_notice(url, sources, is_copied, read_assets(run.path / "data"))


def _learnt_from_data(assets: Mapping[str, bytes]) -> list[str]:
    parts = ["the vocabulary"] if "tokenizer.json" in assets else []
    with suppress(KeyError, ValueError):  # there are no labels, or they are damaged, which `verify` reports
        processor = json.loads(assets["labels.json"])
        if processor["labels"]:
            parts.append("the class names")
        if "columns" in processor["preprocessing"]:
            parts += ["the columns' categories and ranges", "any cells that the log quotes"]
    return parts
