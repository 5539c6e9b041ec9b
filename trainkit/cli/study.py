"""The commands that work on several runs, or make one again."""

import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainkit.base.errors import InputError
from trainkit.cli import output
from trainkit.cli.options import (
    ConfigFile,
    Json,
    Overrides,
    RunName,
    Runs,
    TrustCode,
    complete_run,
    refuse_both_forms,
    run_and_overrides,
)
from trainkit.runs.locate import find_runs, list_runs, runs_root, short_path

if TYPE_CHECKING:
    from trainkit.studies.compare import Comparison

Metric = Annotated[
    str, typer.Option(metavar="NAME", help="The figure to rank by, such as val_acc or val_bits_per_byte.")
]
Plot = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also draw the curves: .png, .svg, .pdf, or .html for a page.")
]


def sweep(
    config: ConfigFile,
    axes: Annotated[list[str], typer.Argument(metavar="KEY=A,B...", help="Keys and their values, as in seed=0,1,2.")],
    jobs: Annotated[
        int, typer.Option(metavar="N", min=1, help="Runs at a time. They share out the cores or GPUs.")
    ] = 1,
    metric: Metric = "val_loss",
    plot: Plot = None,
    runs: Runs = None,
    as_json: Json = False,
) -> None:
    """Run every combination of some keys' values, then compare them. Repeat the command to continue."""
    from trainkit.studies import report, sweep
    from trainkit.studies.compare import compare

    if plot:
        report.check_plot_path(plot)
    trials = sweep.plan(config, axes, runs_root(runs))
    signal = sweep.run_all(trials, runs_root(runs), jobs)
    comparison = compare([trial.run for trial in trials if trial.run], metric)
    if as_json:
        outcomes = [
            {"point": trial.label, "run_dir": trial.run and trial.run.path, "outcome": sweep.outcome(trial)}
            for trial in trials
        ]
        output.print_json(comparison.to_dict() | {"points": outcomes})
    elif comparison.groups:
        print(file=sys.stderr)
        _print(comparison)
    _draw(comparison, plot)
    if unsettled := sum(not sweep.is_settled(trial) for trial in trials):
        print(
            f"{unsettled:,} of {len(trials):,} points are unfinished. The same command continues them.", file=sys.stderr
        )
    failed = any(trial.error for trial in trials) or not (unsettled or any(group.values for group in comparison.groups))
    raise typer.Exit(128 + signal if signal else int(failed))


def compare(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN]...",
            help="Folders, ids, or prefixes of any number of ids. Default: all.",
            autocompletion=complete_run,
        ),
    ] = None,
    metric: Metric = "val_loss",
    plot: Plot = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the table as CSV.")] = False,
    runs: Runs = None,
    as_json: Json = False,
) -> None:
    """Rank runs by the keys in which they differ, with their seeds grouped."""
    from trainkit.studies import report
    from trainkit.studies.compare import compare

    refuse_both_forms(as_json, as_csv)
    if plot:
        report.check_plot_path(plot)
    if not (found := find_runs(names, runs) if names else list_runs(runs)):
        raise InputError(f"There are no runs in {runs_root(runs)} to compare. Start some with `trainkit sweep`.")
    comparison = compare(found, metric)
    if as_json:
        output.print_json(comparison.to_dict())
    elif as_csv:
        rows = [
            [rank, *group.settings.values(), group.mean, group.spread, len(group.values), group.verdict]
            for rank, group in enumerate(comparison.groups, start=1)
        ]
        output.print_csv([["rank", *comparison.keys, metric, "std", "seeds", "verdict"], *rows])
        for warning in comparison.warnings:
            print(warning, file=sys.stderr)
    else:
        _print(comparison)
    _draw(comparison, plot)


def reproduce(
    run: RunName = None,
    overrides: Overrides = None,
    trust_code: TrustCode = False,
    runs: Runs = None,
    as_json: Json = False,
) -> None:
    """Train a run again, and say whether the weights are identical. Exits with 1 if not."""
    from trainkit.experiment.reopen import open_trained

    run, overrides = run_and_overrides(run, overrides)
    folder = open_trained(run, runs, trust_code)

    from trainkit.studies.reproduce import reproduce

    report = reproduce(folder, overrides)
    changed = "".join(f"\n  {kind:9}{line}" for kind, lines in report["changed"].items() for line in lines)
    if as_json:
        output.print_json(report)
    elif report["identical"]:
        print(f"\nIdentical: the weights at step {report['step']:,} are {report['weights_sha256']} both times.")
        print(f"That holds although these have changed:{changed}\n" * bool(changed), end="")
    elif report["identical"] is None:
        print(f"\nStopped with no verdict. The replay is in {short_path(report['reproduction_dir'])}")
    else:
        print(f"\nNot identical. The first step that differs is {report['first_different_step']:,}.")
        unexplained = "Nothing on record has changed. Does your code read the clock, or other files?"
        print(f"What has changed:{changed}" if changed else "You changed the config." if overrides else unexplained)
        print(f"The replay is kept in {short_path(report['reproduction_dir'])}")
    raise typer.Exit(128 + report["signal"] if report["signal"] else int(not report["identical"]))


def _print(comparison: "Comparison") -> None:
    from trainkit.studies.report import rows
    from trainkit.studies.terminal_plot import terminal_plot

    table = rows(comparison)
    typer.echo(output.table(table, right=(0, *range(len(table[0]) - 4, len(table[0]) - 1))))
    if any(group.verdict in ("within noise", "worse") for group in comparison.groups):
        print("A verdict sets a row against the best: Welch's t-test over the seeds, at 95%.")
    for warning in comparison.warnings:
        typer.secho(warning, fg="yellow")
    if curves := terminal_plot(comparison, width=min(80, max(30, shutil.get_terminal_size().columns - 12))):
        print(f"\n{curves}")


def _draw(comparison: "Comparison", plot: Path | None) -> None:
    from trainkit.studies.report import write_plot

    if plot and comparison.groups:
        write_plot(comparison, plot)
        print(f"Wrote {plot}", file=sys.stderr)
