"""Finding runs: by folder, id, name or prefix, or the newest that a command can apply to."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from trainkit.base.console import command_line, join_names, say
from trainkit.base.errors import InputError, suggestion
from trainkit.base.files import UNFINISHED, refuse_url
from trainkit.runs.folder import MANIFEST, RunFolder
from trainkit.runs.run_ids import matching_ids, name_in, safe_name

PathLike = str | os.PathLike[str]


class NoSuchRun(InputError):
    pass


def runs_root(root: PathLike | None = None) -> Path:
    from_environment = os.environ.get("TRAINKIT_RUNS", "")
    fix = "Give a local folder. To keep a copy of a run at a URL, add mirror=URL to its config."
    refuse_url(root or "", "The runs folder", fix)
    refuse_url(from_environment, "TRAINKIT_RUNS", fix)  # even beside `root`: later look-ups would meet it midway
    return Path(root or from_environment or "experiments/runs").expanduser().absolute()


def list_runs(root: PathLike | None = None) -> list[RunFolder]:
    """The runs under `root`, oldest first."""
    return _oldest_first(_runs_under(runs_root(root)))


def run_paths(root: Path) -> list[Path]:
    folders = root.iterdir() if root.is_dir() else []
    finished = (path for path in folders if not path.name.startswith(UNFINISHED))
    return [path for path in finished if os.path.isfile(path / MANIFEST)]  # noqa: PTH113 (Path raises on a private run)


def find_run(name: PathLike, root: PathLike | None = None) -> RunFolder:
    """The one run that a folder, an id, a name or a prefix stands for. A name that several runs share is refused."""
    return _only(_matching_runs(name, root), name)


def find_runs(names: list[str], root: PathLike | None = None) -> list[RunFolder]:
    """All the runs that the names stand for, oldest first.

    A run's whole name also takes the names that go on with `_`, as a sweep's do. Any other prefix takes every match.
    """
    everything = _runs_under(runs_root(root))
    found: dict[Path, RunFolder] = {}
    passed_over = set()
    for name in names:
        runs = _matching_runs(name, root)
        if _is_named(runs[0], name) and runs[0].id != name:
            stem = name_in(runs[0].id)
            runs = [run for run in everything if run.id.startswith(f"{stem}_")]
            passed_over |= {run.id for run in everything if run.id.startswith(stem)}
        found |= {run.path.resolve(): run for run in runs}
    passed_over -= {run.id for run in found.values()}
    if passed_over:
        say(f"note   Runs with other names are left out: {join_names(sorted(set(map(name_in, passed_over))), 8)}")
    return _oldest_first(found.values())


def choose_run(
    name: PathLike | None,
    root: PathLike | None = None,
    fits: Callable[[RunFolder], bool] = lambda _: True,
    wanted: str = "run",
) -> RunFolder:
    """The run named, or the newest of that name. With no name, the newest that `fits`, which `wanted` describes."""
    if name is not None:
        matches = _matching_runs(name, root)
        if len(matches) == 1 or not _is_named(matches[0], name):
            return _only(matches, name)
        originals = [run for run in matches if "reproduces" not in run.manifest]
        newest = _oldest_first(originals or matches)[-1]
        say(f"Using the newest of {len(matches)} runs named {name}: {newest.id}")
        return newest
    runs = list_runs(root)
    for run in reversed(runs):
        if "reproduces" not in run.manifest and fits(run):  # a kept replay is never the default run
            say(f"Using the newest {wanted}: {run.id}")
            return run
    advice = "`trainkit ls` lists the runs." if runs else "Start one with `trainkit run CONFIG`."
    raise InputError(f"There is no {wanted} in {runs_root(root)}. {advice}")


def short_path(path: str | Path) -> str:
    """Relative to the working folder, if it is inside it."""
    return os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else str(path)


def command(verb: str, run_dir: Path, *arguments: str) -> str:
    """A command line that works as printed: a run outside the default folder is named by its path."""
    run = run_dir.name if run_dir.parent.resolve() == runs_root().resolve() else short_path(run_dir)
    return command_line("trainkit", *verb.split(), run, *arguments)


def _matching_runs(given: PathLike, root: PathLike | None) -> list[RunFolder]:
    """At least one run. A folder or an id comes before a name, and a name before a prefix."""
    name = os.fspath(given)
    root = runs_root(root)
    for folder in (Path(name).expanduser(), root / name):
        if name and (folder / MANIFEST).is_file():
            return [RunFolder(folder.resolve())]
    runs = {run.id: run for run in _runs_under(root)}
    named = [run for run in runs.values() if _is_named(run, name)]
    if matches := named or [runs[run_id] for run_id in matching_ids(name, runs)]:
        return matches
    if name and Path(name).exists():
        raise InputError(f"{name} is not a run folder: it has no {MANIFEST}. `trainkit ls` lists the runs.")
    advice = suggestion(name, [*runs, *map(name_in, runs)]) or " `trainkit ls` lists the runs."
    raise NoSuchRun(f"There is no run {name!r} in {root}.{advice}")


def _is_named(run: RunFolder, given: PathLike) -> bool:
    """The name may be spelt as in the id, `my-model`, or as in the config, `my model`."""
    name = os.fspath(given)
    in_id = name_in(run.id)
    return in_id == name or (in_id == safe_name(name) and run.manifest.get("name") == name)


def _only(matches: list[RunFolder], given: PathLike) -> RunFolder:
    if len(matches) == 1:
        if name_in(matches[0].id).startswith(os.fspath(given)) and not _is_named(matches[0], given):
            say(f"No run is named {given}. Using {matches[0].id}")
        return matches[0]
    shown = "".join(f"\n  {run_id}" for run_id in sorted(run.id for run in matches)[-10:])
    if _is_named(matches[0], given):
        raise InputError(f"{given} is the name of {len(matches)} runs. Give an id:{shown}")
    raise InputError(f"{given} is a prefix of {len(matches)} runs. Give a longer prefix:{shown}")


def _oldest_first(runs: Iterable[RunFolder]) -> list[RunFolder]:
    return sorted(runs, key=lambda run: (str(run.manifest.get("started_at")), run.id))


def _runs_under(root: Path) -> list[RunFolder]:
    return list(map(RunFolder, run_paths(root)))
