"""The commands that work on several runs, or reproduce one."""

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
    str, typer.Option(metavar="NAME", help="The metric to rank by, such as val_acc or val_bits_per_byte.")
]
Plot = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also draw the curves: .png, .svg, .pdf, or .html for a page.")
]


def sweep(
    config: ConfigFile,
    axes: Annotated[list[str], typer.Argument(metavar="KEY=A,B...", help="Keys and their values, as in seed=0,1,2.")],
    jobs: Annotated[
        int,
        typer.Option(metavar="N", min=1, help="Trials to run in parallel. The cores or GPUs are divided among them."),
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
    if unfinished := sum(not sweep.is_finished(trial) for trial in trials):
        print(
            f"{unfinished:,} of {len(trials):,} trials are unfinished. The same command continues them.",
            file=sys.stderr,
        )
    failed = any(trial.error for trial in trials) or not (
        unfinished or any(group.values for group in comparison.groups)
    )
    raise typer.Exit(128 + signal if signal else int(failed))


def compare(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN]...",
            help="Folders, ids or id prefixes; a prefix selects every run that matches. Default: all runs.",
            autocompletion=complete_run,
        ),
    ] = None,
    metric: Metric = "val_loss",
    plot: Plot = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the table as CSV.")] = False,
    runs: Runs = None,
    as_json: Json = False,
) -> None:
    """Rank runs by a metric, averaged over seeds, and show the config keys in which they differ."""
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
        if changed:
            print(f"That holds although these have changed:{changed}")
    elif report["identical"] is None:
        print(
            f"\nStopped before the weights could be compared. The replay is in {short_path(report['reproduction_dir'])}"
        )
    else:
        print(f"\nNot identical. The first step that differs is {report['first_different_step']:,}.")
        unexplained = "Nothing that the run recorded has changed. Does your code read the clock, or other files?"
        print(f"What has changed:{changed}" if changed else "You changed the config." if overrides else unexplained)
        print(f"The replay is kept in {short_path(report['reproduction_dir'])}")
    raise typer.Exit(128 + report["signal"] if report["signal"] else int(not report["identical"]))


def _print(comparison: "Comparison") -> None:
    from trainkit.studies.report import rows
    from trainkit.studies.terminal_plot import terminal_plot

    table = rows(comparison)
    typer.echo(output.table(table, right=(0, *range(len(table[0]) - 4, len(table[0]) - 1))))
    if any(group.p_value is not None for group in comparison.groups):
        print("Each row is tested against the best with Welch's t-test over the seeds; significant means p < 0.05.")
    for warning in comparison.warnings:
        typer.secho(warning, fg="yellow")
    if curves := terminal_plot(comparison, width=min(80, max(30, shutil.get_terminal_size().columns - 12))):
        print(f"\n{curves}")


def _draw(comparison: "Comparison", plot: Path | None) -> None:
    from trainkit.studies.report import write_plot

    if plot and comparison.groups:
        write_plot(comparison, plot)
        print(f"Wrote {plot}", file=sys.stderr)
