"""The commands that train, or prepare for training."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from trainkit.base import files, units
from trainkit.base.console import escape_controls
from trainkit.cli import output
from trainkit.cli.options import ConfigFile, Json, Nproc, Overrides, RunName, Runs, StopAt, TrustCode, run_and_overrides
from trainkit.runs.locate import command, short_path
from trainkit.runs.metrics import Metric, headline_metric, metric_named

if TYPE_CHECKING:
    from trainkit.launch.result import Result
    from trainkit.runs.checkpoints.checkpoint import Checkpoint
    from trainkit.runs.folder import RunFolder

STILL_IMPROVING = 0.02  # a fall of the validation loss in a run's second half, as a share of it


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="The project's folder.")] = Path(),
    as_json: Json = False,
) -> None:
    """Write the example configs into DIR/configs, and list what each is for."""
    from trainkit.config.examples import purposes, write_examples

    files.refuse_url(folder, "DIR", "Give a local folder for the project.")
    written, kept = write_examples(folder / "configs")
    if as_json:
        return output.print_json({"written": written, "kept": kept, "examples": purposes()})
    already = f", and kept {len(kept)} that were already there" if kept else ""
    print(f"Wrote {units.plural(len(written), 'file')} into {folder / 'configs'}{already}. The examples:\n")
    typer.echo(output.table([[f"  {name}", purpose] for name, purpose in purposes().items()], heading=False))
    print("\nFor your own files add data.path=PATH, and for a table also data.label=COLUMN.")
    return print(f"Next: trainkit run {folder / 'configs' / 'char_lm.yaml'}")


def run(
    config: ConfigFile,
    overrides: Overrides = None,
    stop_at: StopAt = None,
    nproc: Nproc = 1,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", help="Show the resolved config, data and model sizes and expected memory, without training."
        ),
    ] = False,
    trust_code: TrustCode = False,
    runs: Runs = None,
    as_json: Json = False,
) -> None:
    """Start a run."""
    from trainkit.launch import start

    if dry_run:
        (output.print_json if as_json else _print_plan)(start.dry_run(config, overrides or [], nproc, runs, trust_code))
    else:
        _report(
            start.train(config, overrides or [], runs=runs, stop_at=stop_at, nproc=nproc, trust_code=trust_code),
            as_json,
        )


def resume(
    run: RunName = None,
    overrides: Overrides = None,
    stop_at: StopAt = None,
    nproc: Nproc = 1,
    trust_code: TrustCode = False,
    runs: Runs = None,
    as_json: Json = False,
) -> None:
    """Continue a run from its folder or from a mirror's address, or extend it with a larger train.steps."""
    from trainkit.launch.resume import resume

    _report(
        resume(*run_and_overrides(run, overrides), runs=runs, stop_at=stop_at, nproc=nproc, trust_code=trust_code),
        as_json,
    )


def refit(
    run: RunName = None,
    overrides: Overrides = None,
    nproc: Nproc = 1,
    trust_code: TrustCode = False,
    runs: Runs = None,
    as_json: Json = False,
) -> None:
    """Train a run's setting again, on its training and validation data together."""
    from trainkit.launch.refit import refit

    _report(refit(*run_and_overrides(run, overrides), runs=runs, nproc=nproc, trust_code=trust_code), as_json)


def prepare(
    config: ConfigFile,
    overrides: Overrides = None,
    show: Annotated[
        int,
        typer.Option(metavar="N", min=0, help="Show N examples as the model gets them: texts, images or clips."),
    ] = 0,
    as_json: Json = False,
) -> None:
    """Download, check and convert a config's data ahead of a run."""
    from trainkit.experiment.prepare import prepare

    facts = prepare(config, overrides or [], show)
    if as_json:
        return output.print_json(facts)
    for example in facts.pop("examples", []):
        _print_example(example["title"], example["spans"])
    if shown := facts.pop("shown", []):
        heading = [name.replace("_", " ").upper() for name in shown[0]]
        typer.echo(output.table([heading, *(list(map(str, row.values())) for row in shown)]) + "\n")
    rows = [[name.replace("_", " "), _fact(value)] for name, value in facts.items() if name != "preprocessing"]
    return typer.echo(output.table(rows, heading=False))


def _print_example(title: str, spans: list[dict[str, Any]]) -> None:
    tokens, trained = (sum(span["tokens"] for span in spans if span["trained"] or is_all) for is_all in (True, False))
    print(f"--- {title}: {tokens:,} tokens; the {trained:,} between ⟦ and ⟧ are trained on")
    for span in spans:
        text = escape_controls(span["text"], keep="\n\t")
        typer.echo(typer.style(f"⟦{text}⟧", fg="green") if span["trained"] else text, nl=False)
    print("\n")


def _fact(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return f"{value:,}" if isinstance(value, int) else short_path(value)


def _print_plan(plan: dict[str, Any]) -> None:
    from trainkit.config.yaml_text import dump_yaml

    size = {name: units.size(count) for name, count in plan["memory"].items()}
    print(dump_yaml(plan["config"]))
    print(f"# data    {' '.join(plan['description'].split())}; {plan['epochs']:g} epochs")
    print(f"# model   {plan['parameters']:,} parameters; {plan['trained_parameters']:,} trainable")
    print(f"# device  {plan['device']}, {plan['precision']}, {units.plural(plan['ranks'], 'rank')}")
    print(
        f"# memory  about {size['total_bytes']} per rank: {size['state_bytes']} of weights, gradients and optimizer "
        f"state, {size['activation_bytes']} of activations and {size['library_bytes']} of libraries"
    )


def _report(result: "Result", as_json: bool) -> None:
    from trainkit.base import console
    from trainkit.runs.folder import LOG

    with console.transcript() as transcript, suppress(OSError):  # after SIGHUP there is no terminal to print to
        transcript.attach(result.run_dir / LOG)
        for paragraph in _summary(result, with_sample=not as_json):
            console.record(paragraph)
            print(
                console.escape_controls(paragraph, keep="\n\t"), file=sys.stderr if as_json else sys.stdout, flush=True
            )
    if as_json:
        output.print_json(result.to_dict())
    raise typer.Exit(128 + result.signal if result.signal else 0)


def _figures(result: "Result", run: "RunFolder") -> Iterator[str]:
    declared = run.declared_metrics
    if result.val_loss is not None:
        yield output.metrics(result.to_dict(), declared)
    else:
        yield "trained on all the data, with no validation of its own."
    if result.parent:
        yield f"Its parent, {result.parent['run_id']}, had {output.metrics(result.parent, declared)}"
    if intervals := run.scores.get("intervals") or result.parent.get("intervals"):
        yield output.intervals(intervals, declared, run.scores.get("groups", 0), run.scores.get("unit", ""))
    replies = result.figures.get("val_replies", 0)
    examples = cast(int, run.manifest["data"].get("val_examples", 0))
    if 0 < replies < examples:
        yield output.replies_left_out(replies, examples, command("eval", run.path, f"train.eval_replies={examples}"))
    if test := run.scores.get("test"):
        yield f"On data.test_path, which decided nothing: {output.metrics(test['figures'], declared, 'test')}"
        if test["intervals"]:
            yield output.intervals(test["intervals"], declared)


def _base_was_better(result: "Result", metric: Metric) -> Iterator[str]:
    before, after = result.before.get(metric.name), result.after.get(metric.name)
    if before is not None and after is not None and metric.sign * before < metric.sign * after:
        yield (
            f"The model that this run started from was better: {metric.format(before)} against "
            f"{metric.number(after)}. Keep that, or try a lower optim.lr."
        )


def _is_perfect(result: "Result", run: "RunFolder") -> bool:
    metric = headline_metric(result.figures, run.declared_metrics)
    return bool(metric.higher_is_better and metric.bounds and result.figures.get(metric.name) == metric.bounds[1])


def _is_clearly_better(best: "Checkpoint", current: "Checkpoint") -> bool:
    """A chat model's loss often rises while its replies still improve, so they must not be worse either."""
    from trainkit.training.state import FAR_BEHIND

    earlier, last = best.result(), current.result()
    if "val_replies" not in last:
        return True
    gap = abs(best.info()["score"] - current.info()["score"])
    is_worse = (earlier.get("val_exact_match") or 0) < (last.get("val_exact_match") or 0)
    return bool(gap > FAR_BEHIND * abs(best.info()["score"])) and not is_worse


def _summary(result: "Result", with_sample: bool) -> Iterator[str]:
    from trainkit.config.load import load_config
    from trainkit.config.objectives import OBJECTIVES
    from trainkit.runs.folder import RunFolder
    from trainkit.runs.metrics_log import late_gain
    from trainkit.tasks import task_module

    run = RunFolder(result.run_dir)
    config, last = load_config(run.config), run.manifest["attempts"][-1]
    unit, length = ("round", "federated.rounds") if config.federated else ("step", "train.steps")
    if result.state == "running":  # on its coordinator
        return
    if result.state != "completed":
        ranks = ["--nproc", str(last["ranks"])] if last["ranks"] > 1 and not last["torchrun"] else []
        yield f"Paused at {unit} {result.step:,} of {config.last_step:,}, and saved. Continue with:"
        yield f"  {command('resume', run.path, *ranks)}"
        return
    declared = run.declared_metrics
    yield f"\nCompleted {result.step:,} {unit}s in {units.duration(run.seconds)}: " + "\n".join(_figures(result, run))
    if result.before and result.after:
        yield output.before_and_after(result.before, result.after, declared)
        if result.before_intervals:
            yield "  before, " + output.intervals(result.before_intervals, declared)
        yield from _base_was_better(
            result,
            metric_named(config.train.metric, declared)
            if config.train.metric
            else headline_metric(result.after, declared),
        )
    verb, *arguments = task_module(config.task_kind).MODEL.next_command
    commands = [
        command(verb, run.path, *arguments, *(["--data", "FILE"] if config.is_refit and verb == "eval" else []))
    ]
    best, current = run.store.best(), run.store.current()
    gain = 0 if config.federated or _is_perfect(result, run) else late_gain(run.metrics())
    if best and current and best.step != result.step:
        if run.best_figures:
            yield f"That is the model of {unit} {best.step:,}, which was best. The other commands use it."
        elif gain < STILL_IMPROVING and _is_clearly_better(best, current):
            scores = " against ".join(output.number(one.info()["score"]) for one in (best, current))
            measure = f"better {config.train.metric}" if config.train.metric else "lower validation loss"
            yield (
                f"{unit.capitalize()} {best.step:,} had a {measure} ({scores}), so the model may be overfitting. "
                "Use that checkpoint with --checkpoint best."
            )
            commands = [command(verb, run.path, *arguments, "--checkpoint", "best")]
    if gain >= STILL_IMPROVING:
        longer = 4 * config.last_step
        yield (
            f"It was still improving: the validation loss fell by {gain:.0%} in the second half. "
            f"{longer:,} steps may do better."
        )
        commands.append(command("resume", run.path, f"{length}={longer}"))
    elif not config.is_refit and (not best or best.step == result.step):
        commands.append(command("resume", run.path, f"{length}={2 * config.last_step}"))
    fits_one_device = last["ranks"] == 1 or config.train.parallel == "ddp"
    if (
        with_sample
        and "sample" in OBJECTIVES[config.task_kind].commands
        and config.train.sample_tokens
        and fits_one_device
    ):
        from trainkit.experiment.load import load

        stored = task_module(config.task_kind).MODEL.stored_example(run, result.figures.get("val_step", result.step))
        lines = (stored or load(run.path, device=config.device).example_text()).strip("\n").splitlines()
        yield "\nA sample:\n" + "\n".join(f"  | {line}" for line in lines)
    if "val_replies" in result.figures:
        commands.append(command("eval", run.path))
    if config.data.is_labelled and not (config.is_refit or config.federated):
        commands.append(command("refit", run.path))
    if "serve model" in OBJECTIVES[config.task_kind].commands:
        commands.append(command("serve model", run.path))
    last_round = ["--round", str(result.step - 1)]
    commands.append(command("aggregate", run.path, *last_round) if config.federated else command("show", run.path))
    yield "\nTry next:" + "".join(f"\n  {line}" for line in commands)
