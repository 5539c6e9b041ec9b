"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer


def _complete_run(incomplete: str) -> list[str]:
    from trainkit.runs.locate import list_runs

    return [run.id for run in list_runs() if run.id.startswith(incomplete)]


def _complete_override(incomplete: str) -> list[str]:
    from trainkit.config.schema import SECTIONS, all_keys

    return [f"{key}=" for key in all_keys() if key.startswith(incomplete) and key not in SECTIONS]


_RUN_HELP = "A run's folder, id or unique prefix. Left out: the newest run that fits."

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...", help="Config keys to change, as in optim.lr=3e-4.", autocompletion=_complete_override
    ),
]
RunName = Annotated[str | None, typer.Argument(metavar="[RUN]", help=_RUN_HELP, autocompletion=_complete_run)]
RunNames = Annotated[
    list[str], typer.Argument(metavar="RUN...", help="Folders, ids or unique prefixes.", autocompletion=_complete_run)
]
Runs = Annotated[
    Path | None,
    typer.Option("--runs", metavar="DIR", help="Where runs live. Default: $TRAINKIT_RUNS, or experiments/runs."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
StopAt = Annotated[int | None, typer.Option(metavar="STEP", help="Pause at this step, leaving the schedule as it is.")]
Nproc = Annotated[int, typer.Option(metavar="N", help="Train with N processes on this machine, one for each GPU.")]
Checkpoint = Annotated[str, typer.Option(metavar="WHICH", help="current, best or a step.")]


def run_and_overrides(run: str | None, overrides: list[str] | None) -> tuple[str | None, list[str]]:
    """RUN is optional, so what was parsed as RUN may be the first override."""
    if run and "=" in run and not Path(run).is_dir():
        return None, [run, *(overrides or [])]
    return run, overrides or []
