"""Finding runs: by folder, id or prefix, or the newest that a command can apply to."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from trainkit.base.console import command_line, say
from trainkit.base.errors import InputError, suggestion
from trainkit.base.files import UNFINISHED
from trainkit.runs.folder import MANIFEST, RunFolder

PathLike = str | os.PathLike[str]


class NoSuchRun(InputError):
    pass


def runs_root(root: PathLike | None = None) -> Path:
    return Path(root or os.environ.get("TRAINKIT_RUNS") or "experiments/runs").expanduser().absolute()


def list_runs(root: PathLike | None = None) -> list[RunFolder]:
    """The runs under `root`, oldest first."""
    return _oldest_first(_runs_under(runs_root(root)))


def run_paths(root: Path) -> list[Path]:
    folders = root.iterdir() if root.is_dir() else []
    finished = (path for path in folders if not path.name.startswith(UNFINISHED))
    return [path for path in finished if os.path.isfile(path / MANIFEST)]  # noqa: PTH113 (Path raises on a private run)


def find_run(name: PathLike, root: PathLike | None = None) -> RunFolder:
    """The run that a folder, an id or a unique prefix names."""
    name, root = os.fspath(name), runs_root(root)
    for folder in (Path(name).expanduser(), root / name):
        if name and (folder / MANIFEST).is_file():
            return RunFolder(folder.resolve())
    runs = _runs_under(root)
    matches = sorted(run.id for run in runs if name and run.id.startswith(name))
    if len(matches) == 1:
        return RunFolder(root / matches[0])
    if matches:
        shown = "".join(f"\n  {match}" for match in matches[-10:])
        raise InputError(f"{name} is a prefix of {len(matches)} runs. Give a longer prefix:{shown}")
    if name and Path(name).exists():
        raise InputError(f"{name} is not a run folder: it has no {MANIFEST}. `trainkit ls` lists the runs.")
    advice = suggestion(name, [run.id for run in runs]) or " `trainkit ls` lists the runs."
    raise NoSuchRun(f"There is no run {name!r} in {root}.{advice}")


def find_runs(names: list[str], root: PathLike | None = None) -> list[RunFolder]:
    """The runs named, oldest first. A prefix selects every run whose id starts with it."""
    everything, found = _runs_under(runs_root(root)), {}
    for name in names:
        exact = [run for run in everything if run.id == name]
        for run in exact or [run for run in everything if run.id.startswith(name)] or [find_run(name, root)]:
            found[run.path.resolve()] = run
    return _oldest_first(found.values())


def choose_run(
    name: PathLike | None,
    root: PathLike | None = None,
    fits: Callable[[RunFolder], bool] = lambda _: True,
    wanted: str = "run",
) -> RunFolder:
    """The run named or, if none is, the newest that `fits`. `wanted` describes such a run."""
    if name is not None:
        is_folder = (Path(name) / MANIFEST).is_file()
        named = (
            []
            if is_folder
            else _oldest_first(one for one in _runs_under(runs_root(root)) if one.id.startswith(f"{name}_seed"))
        )
        if len(named := [run for run in named if "reproduces" not in run.manifest]) < 2:
            return find_run(name, root)
        say(f"Using the newest of {len(named)} runs named {name}: {named[-1].id}")
        return named[-1]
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


def _oldest_first(runs: Iterable[RunFolder]) -> list[RunFolder]:
    return sorted(runs, key=lambda run: (str(run.manifest.get("started_at")), run.id))


def _runs_under(root: Path) -> list[RunFolder]:
    return list(map(RunFolder, run_paths(root)))
