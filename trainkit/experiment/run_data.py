"""What a run records of its data: each file's hash and, when they are small, the files themselves."""

import json
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Any

from trainkit.base import units
from trainkit.base.console import say
from trainkit.base.credentials import masked_urls
from trainkit.base.errors import InputError, TrainkitError
from trainkit.base.files import json_bytes
from trainkit.base.hashing import sha256_file
from trainkit.config.data import DataConfig
from trainkit.config.load import DATA_PLACES, is_url, load_config
from trainkit.config.schema import Config
from trainkit.data import choose_split
from trainkit.data.datasets import gather_for
from trainkit.data.io.sources import (
    SourceFile,
    Sources,
    config_key,
    fingerprint,
    is_image_file,
    is_later_image_format,
    is_present,
    locations,
)
from trainkit.data.table import frames
from trainkit.data.text.bins import sidecar
from trainkit.runs.checkpoints.checkpoint import file_problem
from trainkit.runs.folder import LISTING, RunFolder

COPY_BELOW = 10_000_000  # bytes


class DataChanged(InputError):
    """The files at a run's data path are not the ones that it was started on."""


def summary(sources: Sources) -> dict[str, Any]:
    return {
        key: {"sha256": fingerprint(files), "files": len(files), "bytes": sum(file.size for file in files)}
        for key, files in sources.items()
    }


def without_credentials(config: Config) -> Config:
    """The config to store, once its data is downloaded. A download is found again by its hash, and not by its URL."""

    def masked(place: Any) -> Any:
        if isinstance(place, list):
            return list(map(masked, place))
        return masked_urls(place) if place and is_url(place) else place

    places = {key: masked(place) for key in DATA_PLACES if (place := getattr(config.data, key))}
    return config.model_copy(update={"data": config.data.model_copy(update=places)})


def has_protected_data(run: RunFolder) -> bool:
    """Whether its data is the records that `federated.privacy` protects, as when sites are simulated from it.

    A hash of those would let anyone test whether a record is among them.
    """
    if run.kind == "learner":
        return run.manifest["learner"].get("has_protected_data", False)
    job = load_config(run.config).federated
    return bool(job and job.privacy and not job.validates_on_whole_sample)


def without_skipped_files(data: DataConfig, files: list[SourceFile], kept: Collection[str] = ()) -> list[SourceFile]:
    """The other files in a folder of images are no part of the data, so a run neither copies nor lists them.

    `kept` are the names that a run has listed already.
    """
    if data.kind != "images" or not any(is_image_file(file.name) for file in files):
        return files
    if kept:  # it may have started before these could be read
        files = [file for file in files if file.name in kept or not is_later_image_format(file.name)]
    tables = {Path(place).name for place in (data.labels, data.val_labels) if place}
    unlisted = (file.name for file in files if file.name not in kept and file.name not in tables)
    if skipped := [name for name in unlisted if not is_image_file(name)]:
        say(f"Skipping {units.plural(len(skipped), 'file')} without an image extension, such as {skipped[0]}.")
    return [file for file in files if is_image_file(file.name) or file.name in kept]


def is_copied(sources: Sources) -> bool:
    """A DataFrame always is, since the user has no file of it."""
    files = [file for listed in sources.values() for file in listed]
    return sum(file.size for file in files) < COPY_BELOW or any(file.name == frames.FILE for file in files)


def source_copies(sources: Sources) -> dict[str, Path | bytes]:
    """The files to put into a new run folder."""
    listing = {key: [[file.name, file.sha256, file.size] for file in files] for key, files in sources.items()}
    kept: dict[str, Path | bytes] = {LISTING: json_bytes({"schema": 1, "sources": listing})}
    if is_copied(sources):
        for key, files in sources.items():
            for file in files:
                kept[f"data/{key}/{file.name}"] = file.path
                if file.name.endswith(".bin") and sidecar(file.path).exists():
                    kept[f"data/{key}/{sidecar(Path(file.name)).as_posix()}"] = sidecar(file.path).read_bytes()
    return kept


def sources_of(run: RunFolder, data: DataConfig, overridden_keys: Collection[str], refuse_edits: bool) -> Sources:
    """The data that the run was started on, wherever it is now.

    The run's own copy replaces data that is missing, and data that was edited unless `refuse_edits`.
    The copy is never used for the keys in `overridden_keys`, which the user has overridden in this command.
    """
    if not (recorded := _recorded(run)):  # its task brings its own data
        return {}
    where = locations(data)
    if extra := where.keys() - recorded.keys():
        raise InputError(
            f"{run.id} was started without data.{extra.pop()}, and its data cannot change. Start a new run."
        )
    sources = {}
    for key, copy in recorded.items():
        location = where.get(key, where.get(key.removeprefix("val_"), where.get("path")))
        name = f"data.{config_key(key)}"
        may_use_copy = name not in overridden_keys and all(file.path.is_file() for file in copy)
        is_local = location is not None and not is_url(location)
        if location and is_local and not is_present(location) and name not in overridden_keys:
            problem = f"{location} is gone"
        elif is_local or not may_use_copy:
            found = gather_for(data, location, config_key(key), data.sha256 if key == "path" and not is_local else None)
            sources[key] = without_skipped_files(data, found, {file.name for file in copy})
            if fingerprint(sources[key]) == fingerprint(copy):
                continue
            problem = _difference(copy, sources[key], location)
            if refuse_edits or not may_use_copy:
                own = copy[0].path if len(copy) == 1 else run.path / "data" / key
                fix = (
                    f"continue with the run's own copy: {_override(where, key, str(own))}"
                    if own.exists()
                    else f"give the original: {_override(where, key, 'PATH')}"
                )
                raise DataChanged(f"{problem}, and a run's data cannot change. Start a new run, or {fix}")
        else:
            problem = ""
        if not may_use_copy:
            raise InputError(f"{problem}. Say where the same content is now: {_override(where, key, 'PATH')}")
        if problem:
            say(f"{problem}. Using the run's own copy.")
        sources[key] = _checked(copy)
    return sources


def _override(where: dict[str, str | None], key: str, place: str) -> str:
    """The override that puts one source in another place."""
    if key == config_key(key):
        return f"data.{key}={place}"
    names = [own.partition("/")[2] for own in where if config_key(own) == "path"]
    places = [(where | {key: place}).get(f"{config_key(key)}/{name}") for name in names]
    return shlex.quote(f"data.{config_key(key)}={json.dumps(places, ensure_ascii=False)}")


def kept_split(run: RunFolder) -> dict[str, bytes]:
    """Its split.json by that name, if it has one."""
    name = f"data/{choose_split.FILE}"
    if name not in run.manifest.get("copies", {}):
        return {}
    if problem := file_problem(run.path, name, run.manifest["copies"][name]):
        raise TrainkitError(f"In {run.id}, {problem}. Restore it from a copy.")
    return {choose_split.FILE: (run.path / name).read_bytes()}


def _recorded(run: RunFolder) -> Sources:
    """The run's data, each file at the path that its copy would have."""
    if (listing := run.listing()) is None:
        raise TrainkitError(f"{run.path / LISTING} is missing or damaged. Restore it from a copy.")
    return {
        key: [SourceFile(run.path / "data" / key / name, name, sha256, size) for name, sha256, size in files]
        for key, files in listing.items()
    }


def _checked(copy: list[SourceFile]) -> list[SourceFile]:
    for file in copy:
        if sha256_file(file.path) != file.sha256:
            raise TrainkitError(
                f"{file.path}, the run's copy of its data, is damaged. Give the original: data.path=PATH"
            )
    return copy


def _difference(recorded: list[SourceFile], found: list[SourceFile], location: str | None) -> str:
    if len(recorded) == len(found) == 1:
        return f"{found[0].path} is not what the run was started on"
    before = {file.name: file.sha256 for file in recorded}
    for file in found:
        if before.get(file.name) != file.sha256:
            return f"{file.path} has {'changed' if file.name in before else 'been added'} since the run started"
    return f"{min(before.keys() - {file.name for file in found})} is no longer in {location}"
