"""`trainkit learn`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from trainkit.base import units
from trainkit.base.errors import InputError
from trainkit.cli import output
from trainkit.cli.options import (
    Checkpoint,
    DataOverrides,
    Json,
    Runs,
    TrustCode,
    complete_run,
    refuse_other_keys,
    run_and_overrides,
)
from trainkit.runs.locate import command

DeployedRun = Annotated[
    str,
    typer.Argument(
        metavar="RUN", help="The run of a classifier or regressor, or of its learner.", autocompletion=complete_run
    ),
]
Trainable = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="Train only these parameters. Repeat it for each pattern.")
]
LearningRate = Annotated[
    float | None, typer.Option("--lr", metavar="RATE", help="The learning rate, from 1e-6 to 1. Default: 1e-3.")
]
Epochs = Annotated[float, typer.Option(metavar="N", help="Passes over the new samples.")]
Tolerance = Annotated[
    float,
    typer.Option(metavar="FRACTION", help="How much accuracy the fine-tuned model may lose and still be accepted."),
]
TrustLabels = Annotated[bool, typer.Option("--trust-labels", help="Accept labels that the model finds very unlikely.")]
Threads = Annotated[int, typer.Option(metavar="N", help="CPU threads, from 1 to 8.")]


def learn(
    run: DeployedRun,
    samples: Annotated[
        str | None,
        typer.Argument(
            metavar="[SAMPLES]", help="A JSON Lines file with the keys input, label and reviewed.", show_default=False
        ),
    ] = None,
    overrides: DataOverrides = None,
    from_device: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Take the weights that an app saved from a LiteRT export. SAMPLES are then only scored."
        ),
    ] = None,
    trainable: Trainable = None,
    lr: LearningRate = None,
    epochs: Epochs = 60,
    tolerance: Tolerance = 0.02,
    trust_labels: TrustLabels = False,
    threads: Threads = 1,
    checkpoint: Checkpoint = "default",
    trust_code: TrustCode = False,
    runs: Runs = None,
    as_json: Json = False,
) -> None:
    """Fine-tune a model on reviewed samples, and keep the result only if it passes checks on held-out data."""
    from trainkit.experiment.reopen import open_trained

    samples, overrides = run_and_overrides(samples, overrides)
    if not (samples or from_device):
        raise InputError("Give SAMPLES, a JSON Lines file of reviewed samples, or --from-device DIR.")
    source = open_trained(run, runs, trust_code, "learn")
    refuse_other_keys("learn", overrides)

    from trainkit.ondevice.finetune import LearnOptions, learn
    from trainkit.ondevice.from_device import learn_from_device

    options = LearnOptions(epochs, tolerance, lr, threads, trainable, checkpoint, runs, trust_labels)
    if from_device:
        report = learn_from_device(source, from_device, Path(samples) if samples else None, options, overrides)
    else:
        report = learn(source, Path(samples or ""), options, overrides)
    output.print_json(report) if as_json else _print(report)


def _print(report: dict[str, Any]) -> None:
    from trainkit.experiment.load import load
    from trainkit.ondevice import outcome

    if counts := report.get("samples"):
        skipped = f"{counts['unreviewed']:,} unreviewed and {counts['already_learnt']:,} already learnt"
        print(f"{units.plural(counts['new'], 'new sample')}. Skipped: {skipped}.")
    else:
        print(f"The device has trained for {units.plural(report['device']['steps'], 'step')}.")
    if not report["before"]:
        return print("There is nothing new to learn.")
    metric = load(report["run_dir"], device="cpu").head.main_metric()
    heading, *rows = outcome.score_table(report, metric)
    typer.echo(f"\n{output.table([list(map(str.upper, heading)), *rows], right=range(1, 6))}\n")
    print(f"Promoted to {report['generation']} of {report['run_id']}." if report["promoted"] else "Not promoted.")
    print("\n".join(outcome.explanation(report, metric, "run this command again with")))
    if not report["promoted"]:
        return None
    run_dir = Path(report["run_dir"])
    return print(
        f"  {command('predict', run_dir, 'INPUT')}\n  {command('rollback', run_dir, '--to', report['parent'])}"
    )
