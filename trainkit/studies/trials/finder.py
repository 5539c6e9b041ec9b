"""Finding each trial's run, in the runs folder or in its mirror."""

import copy
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainkit.base import console, files
from trainkit.base.errors import TrainkitError
from trainkit.config.changes import value_at
from trainkit.config.yaml_text import dump_yaml, load_yaml
from trainkit.runs.folder import CONFIG, UNTRUSTED, RunFolder
from trainkit.runs.locate import list_runs, run_paths
from trainkit.runs.mirrors import sync
from trainkit.runs.mirrors.mirror import address_of, restore
from trainkit.runs.mirrors.sync import Description
from trainkit.studies.moved_files import MOVABLE, code_folders, without_folders
from trainkit.studies.trials.trial import Trial, identity_of, run_identity
from trainkit.studies.trials.trust import trust_if_own


class Finder:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._mirrors: dict[str, dict[str, Description | None]] = {}  # each is listed once, for all of a search

    def find(self, trials: list[Trial]) -> None:
        """Set each trial's run. One that is only in the mirror, or has got further there, is downloaded."""
        match_runs(trials, list_runs(self._root))
        for url in {trial.mirror for trial in trials if trial.mirror and not trial.is_finished}:
            self._fetch([trial for trial in trials if trial.mirror == url], url)
        for trial in trials:
            _trust_if_own(trial)

    def _fetch(self, trials: list[Trial], url: str) -> None:
        copies = self._copies_at(url)
        for trial in trials:
            if trial.run and trial.run.id in copies and not (trial.is_finished or trial.is_held):
                try:
                    update_from_mirror(trial, url)
                except TrainkitError as error:
                    console.say(f"warning: {error} {trial.label} goes on from the run that is here.")
        here = {path.name for path in run_paths(self._root)}
        absent = {run_id: found for run_id, found in copies.items() if found and run_id not in here}
        missing = [trial for trial in trials if not trial.run]
        for trial, run_id in _pairs(missing, absent):
            try:
                match_runs([trial], [restore(address_of(url, run_id), self._root)])
            except TrainkitError as error:
                console.say(f"warning: {error} {trial.label} starts again.")

    def _copies_at(self, url: str) -> dict[str, Description | None]:
        if url not in self._mirrors:
            try:
                self._mirrors[url] = sync.copies_at(url, {path.name for path in run_paths(self._root)})
            except TrainkitError as error:
                console.say(f"warning: {error} A trial whose run is only there starts again.")
                self._mirrors[url] = {}
        return self._mirrors[url]


def match_runs(trials: list[Trial], candidates: Iterable[RunFolder], may_have_moved: bool = True) -> None:
    runs = {run.id: run for run in candidates if run.can_resume}
    for trial in trials:
        trial.run = None
    for trial, run_id in _pairs(
        trials, {run_id: (run.config, run.manifest) for run_id, run in runs.items()}, may_have_moved
    ):
        trial.run = runs[run_id]


def update_from_mirror(trial: Trial, url: str) -> None:
    assert trial.run
    run = trial.run
    if sync.update(run, url):
        match_runs([trial], [RunFolder(run.path)])
        if not trial.run:
            trial.run = run
            raise TrainkitError(f"The copy of {run.id} at {url} was resumed with another config.")
        _trust_if_own(trial)


def use_own_places(trial: Trial) -> None:
    """Before a resume: the run's config.yaml gets the trial's mirror, and the paths that its data has here."""
    if trial.run and not trial.run.config_problem():
        with suppress(TrainkitError):  # the resume says what is wrong with the file
            before = load_yaml(trial.run.path / CONFIG)
            if (after := _with_own_places(before, trial)) != before:
                files.write_bytes(trial.run.path / CONFIG, dump_yaml(after).encode())


def _with_own_places(config: dict[str, Any], trial: Trial) -> dict[str, Any]:
    config = copy.deepcopy(config)
    for key in MOVABLE:
        block, name = key.split(".")
        if value_at(config, key) and (place := value_at(trial.config, key)):
            config[block][name] = place
    return config | ({"mirror": trial.mirror} if trial.mirror else {})


def _trust_if_own(trial: Trial) -> None:
    """Beside the run's files, its config could bring in code: by an edit of config.yaml, or from another folder."""
    if not (trial.run and (trial.run.path / UNTRUSTED).exists()):
        return
    run = trial.run
    with suppress(TrainkitError, OSError):
        is_unedited = _with_own_places(load_yaml(run.path / CONFIG), trial) == _with_own_places(run.config, trial)
        others = code_folders(run.config) - code_folders(trial.config)
        downloads = [run.path.parent, Path(trial.mirror or run.path)]
        if is_unedited and all(_is_harmless(folder, downloads) for folder in others):
            trust_if_own(run, trial.own_code)


def _is_harmless(folder: Path, downloads: list[Path]) -> bool:
    """Python imports from the folder in which a run's code once was. No other writer of the mirror may fill that."""
    if any(folder.resolve().is_relative_to(place.resolve()) for place in downloads):
        return False
    return not folder.exists() or folder.stat().st_uid == downloads[0].stat().st_uid


def _pairs(trials: list[Trial], runs: dict[str, Description], may_have_moved: bool = True) -> list[tuple[Trial, str]]:
    """The trials that have a run, each with its id. Failing one with the same paths, the files may have moved."""
    exact: dict[str, str] = {}
    moved: dict[str, str] = {}
    for run_id in sorted(runs, key=lambda run_id: _preference(runs[run_id])):
        config, manifest = runs[run_id]
        with suppress(KeyError, TypeError, AttributeError):  # in a mirror: a script's run, or a damaged one
            exact[run_identity(config, manifest)] = run_id
            moved[run_identity(without_folders(config), manifest)] = run_id
    found = [exact.get(trial.identity) for trial in trials]
    taken = set(found)
    for number, trial in enumerate(trials):
        if may_have_moved and not found[number]:
            same = moved.pop(identity_of(without_folders(trial.config), trial.data_revision, trial.code_sha256), None)
            found[number] = None if same in taken else same
    return [(trial, run_id) for trial, run_id in zip(trials, found, strict=True) if run_id]


def _preference(run: Description) -> tuple[bool, str]:
    """The last match wins: a completed run, and then the newest."""
    _, manifest = run
    return manifest.get("state") == "completed", str(manifest.get("started_at"))
