"""The commands that work on several runs, or reproduce one."""

import shutil
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from trainkit.base import files, units
from trainkit.base.console import command_line, escape_controls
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
    from trainkit.studies.search import Search
    from trainkit.studies.trials.runner import Runner
    from trainkit.studies.trials.trial import Trial

DEFAULT_TRIALS = 13
PLOT_SUFFIXES = (".png", ".svg", ".pdf", ".html")

Metric = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The metric to rank by, such as val_acc. NAME:max or NAME:min says which way is better. "
        "Default: that of the runs' sweep, or train.metric, or val_loss.",
    ),
]
Plot = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Also write a report (.html), or draw the curves (.png, .svg, .pdf)."),
]
Jobs = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        min=1,
        help="Trials to run in parallel. This machine's cores or GPUs are divided among them. "
        "Default: 1, or on a cluster all that fit.",
    ),
]
Folds = Annotated[
    int | None,
    typer.Option(metavar="K", min=2, max=100, help="Cross-validate: train each setting K times, on K splits."),
]
Markdown = Annotated[bool, typer.Option("--markdown", help="Print the table as Markdown.")]


def sweep(
    config: ConfigFile,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=A,B|KEY=A..B]...",
            help="Keys with a list of values, as in seed=0,1,2, or with a range to search, as in optim.lr=1e-4..1e-1.",
            show_default=False,
        ),
    ] = None,
    count: Annotated[
        int | None,
        typer.Option(
            "--trials", metavar="N", min=1, max=500, help=f"Settings for a search to try. Default: {DEFAULT_TRIALS}."
        ),
    ] = None,
    folds: Folds = None,
    jobs: Jobs = None,
    ray: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Run the trials on the Ray cluster whose head has this address."),
    ] = None,
    ray_env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Also send this environment variable to the trials on Ray. Repeatable."),
    ] = None,
    metric: Metric = None,
    plot: Plot = None,
    as_markdown: Markdown = False,
    runs: Runs = None,
    as_json: Json = False,
) -> None:
    """Search ranges of values, or run every combination of lists. Repeat the command to continue."""
    from trainkit.base.extras import require_extra
    from trainkit.config.load import config_files
    from trainkit.studies import grid, sweep
    from trainkit.studies.compare import compare
    from trainkit.studies.ranges import ranges_in

    _check_output(plot, as_json, as_markdown)
    if not (arguments or folds):
        raise InputError("Say what to vary, as in optim.lr=1e-4..1e-1 or seed=0,1,2, or give --folds K.")
    axes = grid.axes(arguments or [])
    ranges = ranges_in(axes, config)
    search = None
    with _runner(runs_root(runs), jobs, ray, ray_env or []) as runner:
        if ranges or count:
            require_extra("search", "A search")
            from trainkit.studies.search import Search

            search = Search(config, axes, ranges, runner, metric, folds)
            signal = search.run(count or DEFAULT_TRIALS, jobs or 1)
            trials = search.trials
            rank_by = search.rank_by
        else:
            trials = sweep.plan(sweep.configs_of(config, axes, metric), runner, folds, config_files(config))
            rank_by = metric or sweep.shared_metric(trials)
            title = sweep.title_of(config, axes, folds)
            signal = sweep.run_all(trials, runner, sweep.Sweep.of(title, trials[0], rank_by))
    comparison = compare([trial.run for trial in trials if trial.run], rank_by)
    given = {"--folds": folds, "--metric": metric, "--runs": runs, "--ray": ray}
    pairs = [*given.items(), *(("--ray-env", name) for name in ray_env or [])]
    options = [str(word) for pair in pairs if pair[1] for word in pair]
    best = _save_best(search, comparison, options) if search and not signal else {}
    if as_json:
        outcomes = [
            {"point": trial.label, "run_dir": trial.run and trial.run.path, "outcome": trial.outcome(comparison.metric)}
            for trial in trials
        ]
        result: dict[str, Any] = comparison.to_dict() | {"points": outcomes}
        output.print_json(result | ({"best": result["best"] | best} if best else {}))
    elif comparison.groups:
        print(file=sys.stderr)
        _print(comparison, as_markdown)
        if search and best:
            advice = _advice(search.rank_of_own_setting(comparison), best)
            print(escape_controls(advice, keep="\n"), file=sys.stderr if as_markdown else sys.stdout)
    _draw(comparison, plot, rank_by)
    _exit(trials, comparison, signal)


def compare(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN]...",
            help="Folders, ids, names or prefixes. A name also selects its sweeps, and a prefix every match. "
            "Default: all runs.",
            autocompletion=complete_run,
        ),
    ] = None,
    metric: Metric = None,
    plot: Plot = None,
    folds: Folds = None,
    jobs: Jobs = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the table as CSV.")] = False,
    as_markdown: Markdown = False,
    runs: Runs = None,
    as_json: Json = False,
) -> None:
    """Rank runs by a metric, averaged over seeds, and show the config keys in which they differ."""
    from trainkit.studies.compare import compare, default_metric

    refuse_both_forms(as_json, as_csv)
    _check_output(plot, as_json or as_csv, as_markdown)
    if not (found := find_runs(names, runs) if names else list_runs(runs)):
        raise InputError(f"There are no runs in {runs_root(runs)} to compare. Start some with `trainkit sweep`.")
    given_metric, metric = metric, metric or default_metric(found)
    if folds:
        from trainkit.studies import sweep
        from trainkit.studies.trials.local import LocalRunner

        runner = LocalRunner(runs_root(runs), jobs or 1)
        trials = sweep.plan(sweep.configs_of_runs(found), runner, folds)
        title = f"{units.plural(len(found), 'run')} on {folds} folds"
        signal = sweep.run_all(trials, runner, sweep.Sweep.of(title, trials[0], metric))
        found = [trial.run for trial in trials if trial.run]
    comparison = compare(found, metric)
    if as_json:
        output.print_json(comparison.to_dict())
    elif as_csv:
        _print_csv(comparison)
    elif comparison.groups:
        _print(comparison, as_markdown)
    _draw(comparison, plot, given_metric)
    if folds:
        _exit(trials, comparison, signal)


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


def _check_output(plot: Path | None, has_other_form: bool, as_markdown: bool) -> None:
    files.refuse_url(plot or "", "--plot", "Write a local file, and then upload it.")
    if plot and plot.suffix.lower() not in PLOT_SUFFIXES:
        raise InputError(f"--plot {plot} should end in one of: {', '.join(PLOT_SUFFIXES)}.")
    if as_markdown and has_other_form:
        raise InputError("--markdown cannot go with --json or --csv. Choose one.")


def _runner(root: Path, jobs: int | None, ray: str | None, ray_env: list[str]) -> AbstractContextManager["Runner"]:
    from trainkit.base.extras import require_extra
    from trainkit.studies.trials.local import LocalRunner

    if ray is None:
        if ray_env:
            raise InputError("--ray-env goes with --ray. Trials on this machine have all of its variables.")
        return nullcontext(LocalRunner(root, jobs or 1))
    require_extra("ray", "--ray")
    from trainkit.studies.trials.ray_driver import ray_runner

    return ray_runner(ray, root, jobs, ray_env)


def _advice(own_rank: int | None, best: dict[str, Any]) -> str:
    """The end of a search's summary. `own_rank` is the row of the config's own setting, if the search included it."""
    if own_rank == 1:
        found = f"The config's own setting won: the search found nothing better. It is also in {best['config']}."
    else:
        own = f"The config's own setting is row {own_rank}. " if own_rank else ""
        found = f"{own}The best setting is in {best['config']}."
    return f"\n{found} To confirm it on new seeds:\n  {best['confirm']}"


def _save_best(search: "Search", comparison: "Comparison", options: list[str]) -> dict[str, Any]:
    """The best config's file, and the command that confirms it. Empty if no setting has finished."""
    if not (path := search.write_best(comparison)):
        return {}
    last = max(trial.config["seed"] for trial in search.trials)
    seeds = f"seed={last + 1},{last + 2},{last + 3}"
    return {"config": path, "confirm": command_line("trainkit", "sweep", str(path), seeds, *options)}


def _print(comparison: "Comparison", as_markdown: bool) -> None:
    from trainkit.studies import table
    from trainkit.studies.terminal_plot import terminal_plot

    if as_markdown:
        return print(table.markdown(comparison))
    rows = table.rows(comparison)
    typer.echo(output.table(rows, right=table.number_columns(rows)))
    if method := table.method(comparison):
        print(method)
    for warning in comparison.warnings:
        typer.secho(warning, fg="yellow")
    if curves := terminal_plot(comparison, width=min(80, max(30, shutil.get_terminal_size().columns - 12))):
        print(f"\n{curves}")
    return None


def _print_csv(comparison: "Comparison") -> None:
    rows = [
        [rank, *group.settings.values(), group.mean, group.spread, len(group.values), group.verdict]
        for rank, group in enumerate(comparison.groups, start=1)
    ]
    output.print_csv([["rank", *comparison.keys, comparison.metric, "std", f"{comparison.unit}s", "verdict"], *rows])
    for warning in comparison.warnings:
        print(warning, file=sys.stderr)


def _draw(comparison: "Comparison", plot: Path | None, rank_by: str | None) -> None:
    if not (plot and comparison.groups):
        return
    from trainkit.studies import charts, report
    from trainkit.studies.compare import each_data_set

    if (kind := plot.suffix[1:].lower()) == "html":
        files.copy(report.page(each_data_set(comparison, rank_by)).encode(errors="replace"), plot)
    else:
        metrics = list(dict.fromkeys([comparison.metric, "loss"]))
        files.copy(charts.rendered(charts.curves(comparison, metrics), kind), plot)
    print(f"Wrote {plot}", file=sys.stderr)


def _exit(trials: list["Trial"], comparison: "Comparison", signal: int) -> NoReturn:
    if unfinished := sum(not trial.is_finished for trial in trials):
        print(
            f"{unfinished:,} of {len(trials):,} trials are unfinished. The same command continues them.",
            file=sys.stderr,
        )
    failed = any(trial.error for trial in trials) or not (
        unfinished or any(group.values for group in comparison.groups)
    )
    raise typer.Exit(128 + signal if signal else int(failed))
