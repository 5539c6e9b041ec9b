"""The commands that manage run folders. None of them loads torch."""

import sys
from datetime import datetime
from typing import Annotated, Any

import typer

from trainkit.base import files, units
from trainkit.cli import output
from trainkit.cli.options import Json, RunName, RunNames, Runs, confirm
from trainkit.runs.locate import choose_run, command, find_run, list_runs, runs_root, short_path
from trainkit.runs.metrics import SOURCE_LOSS, metric_named
from trainkit.runs.run_ids import refuse_partial_name


def ls(runs: Runs = None, as_json: Json = False) -> None:
    """List the runs, newest last."""
    found = [run.summary() for run in list_runs(runs)]
    if as_json:
        return output.print_json({"root": runs_root(runs), "runs": found})
    if not found:
        return print(f"No runs in {short_path(runs_root(runs))} yet. Start one with: trainkit run CONFIG")
    rows = [
        [run["run_id"], run["state"], _steps(run), _val_loss(run), units.duration(run["wall_seconds"]), _result(run)]
        for run in found
    ]
    return typer.echo(output.table([["RUN", "STATE", "STEP", "VAL LOSS", "TIME", "RESULT"], *rows], right=(2, 3, 4)))


def show(run: RunName = None, runs: Runs = None, as_json: Json = False) -> None:
    """Show a run's state, config, checkpoints and disk use."""
    from trainkit.config.yaml_text import dump_yaml
    from trainkit.runs.manage import describe

    folder = choose_run(run, runs)
    report = describe(folder)
    if as_json:
        return output.print_json(report)
    manifest = report["manifest"]
    attempts = len(manifest.get("attempts", [])) or 1
    fields = {
        "run": report["run_id"],
        "folder": f"{short_path(folder.path)} ({units.size(report['disk_bytes'])})",
        "state": report["state"],
        "error": report["error"],
        "step": _steps(report),
        "val loss": _val_loss(report).removesuffix("-"),
        "by source": ", ".join(
            metric_named(name).format(value) for name, value in folder.figures.items() if name.startswith(SOURCE_LOSS)
        ),
        "parent": report.get("parent", {}).get("run_id"),
        "intervals": (intervals := folder.scores.get("intervals"))
        and output.intervals(intervals, folder.declared_metrics),
        "test": (test := folder.scores.get("test"))
        and output.metrics(test["figures"], folder.declared_metrics, "test"),
        "split": manifest.get("data", {}).get("split", {}).get("description"),
        "best": report["best_step"] and f"step {report['best_step']:,}, which commands use and the loss is of",
        "weights": folder.state != "running" and manifest.get("weights_sha256"),
        "started": f"{_local_time(report['started_at'])} on {manifest.get('host')}",
        "time": f"{units.duration(report['wall_seconds'])} in {units.plural(attempts, 'attempt')}",
        "memory": manifest.get("peak_memory_bytes") and f"{units.size(manifest['peak_memory_bytes'])} at the peak",
        "code": manifest.get("code_commit", "")[:12]
        + (" with uncommitted changes" if manifest.get("code_dirty") else ""),
    }
    typer.echo(output.table([[name, value] for name, value in fields.items() if value], heading=False))
    if report["generations"]:
        rows = [_checkpoint_row(checkpoint) for checkpoint in report["generations"]]
        typer.echo("\n" + output.table([["CHECKPOINT", "STEP", "SCORE", "SIZE", "SAVED", ""], *rows], right=(1, 2, 3)))
    print("\n" + dump_yaml(report["config"]), end="")
    if folder.can_resume and folder.state in ("paused", "interrupted", "failed"):
        print(f"\nContinue with: {command('resume', folder.path)}")
    return None


def pause(
    run: RunName = None,
    wait: Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait for the run to save.")] = 60,
    runs: Runs = None,
    as_json: Json = False,
) -> None:
    """Ask a running run to save and exit."""
    from trainkit.runs.manage import pause

    folder = pause(choose_run(run, runs, lambda run: run.state == "running", "running run"), wait)
    if as_json:
        output.print_json(folder.summary())
    elif folder.state == "running":
        print(f"Asked {folder.id} to pause. It will save and exit after its current step.")
    else:
        print(f"{folder.id} is {folder.state}.")
        if folder.can_resume and folder.state == "paused":
            print(f"Continue with: {command('resume', folder.path)}")


def verify(run: RunName = None, runs: Runs = None, as_json: Json = False) -> None:
    """Check every hash in a run. Exits with 1 if anything is damaged."""
    from trainkit.runs.manage import verify

    folder = choose_run(run, runs)
    report = verify(folder)
    problems = [f"{name}: {problem}" for name, found in report.items() for problem in found]
    if as_json:
        output.print_json(
            {
                "run_id": folder.id,
                "run_dir": folder.path,
                "ok": not problems,
                "checked": list(report),
                "problems": problems,
            }
        )
    else:
        intact = [name for name, found in report.items() if not found]
        copies = [name for name in intact if not name.startswith("checkpoints/")]
        lines = [f"ok       {name}" for name in intact if len(copies) < 10 or name not in copies]
        if len(copies) >= 10:
            lines.append(f"ok       {len(copies):,} other files")
        print("\n".join([*lines, *(f"DAMAGED  {problem}" for problem in problems)]) or "There is nothing to check yet.")
        if any(problem.startswith("checkpoints/") for problem in problems):
            print(f"`{command('resume', folder.path)}` continues from the newest intact checkpoint.")
    raise typer.Exit(1 if problems else 0)


def rollback(
    to: Annotated[
        str,
        typer.Option(
            metavar="STEP", help="The step of a kept checkpoint, best, or a checkpoint's name.", show_default=False
        ),
    ],
    run: RunName = None,
    runs: Runs = None,
    as_json: Json = False,
) -> None:
    """Go back to an earlier checkpoint. Nothing is deleted."""
    from trainkit.runs.rollback import rollback

    folder = choose_run(run, runs, lambda run: bool(run.store.lineage()), "run with a checkpoint")
    previous = folder.store.current()
    report = rollback(folder, to)
    if as_json:
        return output.print_json(report)
    print(f"{folder.id} is {report['state']}, at step {report['step']:,} ({report['generation']}).")
    next_command = command("resume", folder.path) if folder.can_resume else command("learn", folder.path, "SAMPLES")
    print(f"Continue with: {next_command}")
    if previous and previous.name != report["generation"]:
        print(f"Undo with:     {command('rollback', folder.path, '--to', previous.name)}")
    return None


def rm(
    names: RunNames,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")] = False,
    runs: Runs = None,
    as_json: Json = False,
) -> None:
    """Delete runs, after asking."""
    from trainkit.runs.manage import check_removable, delete

    by_path = {}
    for name in names:
        run = find_run(name, runs)
        check_removable(run)
        if yes:
            refuse_partial_name(name, run.id)
        by_path[run.path.resolve()] = run
    to_delete = list(by_path.values())
    if not yes:
        for run in to_delete:
            print(f"{run.path}  ({run.state}, {units.size(files.disk_use(run.path))})", file=sys.stderr)
        if not confirm(f"Delete {units.plural(len(to_delete), 'run')} permanently?"):
            to_delete = []
    for run in to_delete:
        delete(run)
    if as_json:
        return output.print_json({"deleted": [run.id for run in to_delete]})
    return print("\n".join(f"deleted {run.id}" for run in to_delete) or "Nothing was deleted.")


def _result(run: dict[str, Any]) -> str:
    """Unless it is the loss, which has a column."""
    return "" if run["headline"].startswith("loss ") else str(run["headline"])


def _val_loss(run: dict[str, Any]) -> str:
    return f"{output.number(run['parent']['val_loss'])} (parent)" if "parent" in run else output.number(run["val_loss"])


def _steps(run: dict[str, Any]) -> str:
    return "/".join(f"{run[key]:,}" for key in ("step", "total_steps") if isinstance(run[key], int)) or "-"


def _checkpoint_row(checkpoint: dict[str, Any]) -> list[str]:
    marks = ", ".join(mark.replace("_", " ") for mark in ("current", "best", "set_aside") if checkpoint[mark])
    size, saved = units.size(checkpoint["bytes"]), _local_time(checkpoint["saved_at"])
    return [checkpoint["name"], f"{checkpoint['step']:,}", output.number(checkpoint["score"]), size, saved, marks]


def _local_time(stamp: str | None) -> str:
    try:
        return f"{datetime.fromisoformat(stamp or '').astimezone():%Y-%m-%d %H:%M:%S}"
    except ValueError:
        return "-"
