"""`trainkit learn`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from trainkit.base import units
from trainkit.cli import output
from trainkit.cli.options import Checkpoint, DataOverrides, Json, Runs, TrustCode, complete_run, refuse_other_keys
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
        Path,
        typer.Argument(
            metavar="SAMPLES", help="A JSON Lines file with the keys input, label and reviewed.", show_default=False
        ),
    ],
    overrides: DataOverrides = None,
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

    source = open_trained(run, runs, trust_code, "learn")
    refuse_other_keys("learn", overrides or [])

    from trainkit.ondevice.finetune import LearnOptions, learn

    report = learn(
        source,
        samples,
        LearnOptions(epochs, tolerance, lr, threads, trainable, checkpoint, runs, trust_labels),
        overrides or [],
    )
    output.print_json(report) if as_json else _print(report)


def _print(report: dict[str, Any]) -> None:
    from trainkit.experiment.load import load
    from trainkit.ondevice import outcome

    counts = report["samples"]
    skipped = f"{counts['unreviewed']:,} unreviewed and {counts['already_learnt']:,} already learnt"
    print(f"{units.plural(counts['new'], 'new sample')}. Skipped: {skipped}.")
    if not counts["new"]:
        return print("There is nothing new to learn.")
    metric = load(report["run_dir"], device="cpu").objective.describe().main_metric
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
