"""Arguments and options that several commands share."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from trainkit.base.errors import InputError

COORDINATOR_PORT = 8009


def complete_run(incomplete: str) -> list[str]:
    from trainkit.runs.locate import list_runs

    return [run.id for run in list_runs() if run.id.startswith(incomplete)]


def _complete_override(incomplete: str) -> list[str]:
    from trainkit.config.schema import SECTIONS, all_keys

    return [f"{key}=" for key in all_keys() if key.startswith(incomplete) and key not in SECTIONS]


_RUN_HELP = "A run's folder, id, name or unique prefix. Default: the newest run that this command applies to."

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...", help="Config keys to change, as in optim.lr=3e-4.", autocompletion=_complete_override
    ),
]
DataOverrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...", help="Config keys for the data's location or file format, as in data.encoding=cp1252."
    ),
]
RunName = Annotated[str | None, typer.Argument(metavar="[RUN]", help=_RUN_HELP, autocompletion=complete_run)]
ModelName = Annotated[
    str | None,
    typer.Argument(
        metavar="[MODEL]",
        help="A run, an export, a Hub name or a Hugging Face folder. Default: the newest run that this command "
        "applies to.",
        autocompletion=complete_run,
    ),
]
RunNames = Annotated[
    list[str],
    typer.Argument(
        metavar="RUN...", help="Folders, ids, or names or prefixes of one run each.", autocompletion=complete_run
    ),
]
Runs = Annotated[
    Path | None,
    typer.Option(
        "--runs", metavar="DIR", help="The folder that holds the runs. Default: $TRAINKIT_RUNS, or experiments/runs."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
StopAt = Annotated[
    int | None, typer.Option(metavar="STEP", help="Pause at this step, without changing the learning-rate schedule.")
]
Nproc = Annotated[int, typer.Option(metavar="N", help="Train with N processes on this machine, one for each GPU.")]
TrustCode = Annotated[
    bool,
    typer.Option("--trust-code", help="Allow running the Python code in a model, run, export or job from elsewhere."),
]
Device = Annotated[str, typer.Option(metavar="NAME", help="auto, cpu, mps, cuda or cuda:N.")]
Checkpoint = Annotated[
    str,
    typer.Option(
        metavar="WHICH",
        show_default=False,
        help="The checkpoint: current, best or a step. Default: the run's train.default_checkpoint, or else current. "
        "For a Hub model, a revision.",
    ),
]
Thresholds = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[LABEL=]P",
        help="For two classes or tags: predict LABEL if its probability is above P. Default LABEL: every tag; of two "
        "classes the yes, or else the rarer one. Repeat it for several tags.",
    ),
]
Host = Annotated[
    str, typer.Option(metavar="ADDRESS", help="The address to listen on. 0.0.0.0 opens it to the network.")
]
Port = Annotated[int, typer.Option(metavar="N", help="The port to listen on; 0 picks a free one.")]
PublicUrl = Annotated[str | None, typer.Option(metavar="URL", help="The address of a proxy in front of this server.")]
NoBrowser = Annotated[bool, typer.Option("--no-browser", help="Do not open the page in a browser.")]


def threshold_of(given: list[str] | None) -> float | dict[str, float] | None:
    found = {}
    for word in given or []:
        label, _, number = word.rpartition("=")
        try:
            found[label] = float(number)
        except ValueError:
            raise InputError(f"--threshold takes a probability, as in 0.2 or fraud=0.2, not {word!r}.") from None
    if "" in found and len(given or []) > 1:
        raise InputError("Give one --threshold for all, or name the label in each, as in fraud=0.2.")
    return found.get("", found or None)


def is_override(word: str) -> bool:
    return bool(re.match(r"[\w.]+=", word)) and not os.path.exists(word)  # noqa: PTH110 (Path raises on a long word)


def run_and_overrides(run: str | None, overrides: list[str] | None) -> tuple[str | None, list[str]]:
    """RUN is optional, so what was parsed as RUN may be the first override."""
    if run and is_override(run):
        return None, [run, *(overrides or [])]
    return run, overrides or []


def refuse_other_keys(verb: str, overrides: list[str], *others: str) -> None:
    """Refuse overrides that this command would ignore: all but `data.*` and `others`."""
    for key in (override.partition("=")[0].strip() for override in overrides):
        if not key.startswith("data.") and key not in others:
            taken = ", ".join(["the keys under data", *others])
            raise InputError(f"{key} has no effect on `{verb}`, which takes only {taken}. Leave it out.")


def refuse_both_forms(as_json: bool, as_csv: bool) -> None:
    if as_json and as_csv:
        raise InputError("Give --json or --csv, not both.")


def confirm(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    if not (answer := sys.stdin.readline()):
        print(file=sys.stderr)
        raise InputError(
            "There is no input to confirm with, so nothing was deleted. Add --yes to delete without asking."
        )
    return answer.strip().lower() in ("y", "yes")
