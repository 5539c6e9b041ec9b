"""The commands that use a trained model."""

from enum import StrEnum
from typing import Annotated

import typer

from trainkit.cli import output
from trainkit.cli.options import Checkpoint, Json, Overrides, RunName, Runs, run_and_overrides


class Split(StrEnum):
    val = "val"
    test = "test"


def evaluate(
    run: RunName = None,
    overrides: Overrides = None,
    data: Annotated[str | None, typer.Option(metavar="PATH", help="Score this file, folder or glob instead.")] = None,
    split: Annotated[Split, typer.Option(help="test reads data.test_path.")] = Split.val,
    checkpoint: Checkpoint = "current",
    runs: Runs = None,
    as_json: Json = False,
) -> None:
    """Score a checkpoint on the whole validation set, or on other data."""
    from trainkit.launch.score import score

    report = score(*run_and_overrides(run, overrides), runs, checkpoint, split.value, data)
    if as_json:
        return output.print_json(report)
    label = f"{data}:" if data else {"val": "validation", "test": "test"}[split]
    return print(f"step {report['step']:,}, {report['val_tokens']:,} tokens, {output.figures(report, label)}")


def sample(
    run: RunName = None,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The text to continue.")] = "",
    tokens: Annotated[int, typer.Option(metavar="N", help="How many tokens to write, at most.")] = 400,
    temperature: Annotated[float, typer.Option(metavar="T", help="0 takes the likeliest token; more is wilder.")] = 0.8,
    top_k: Annotated[int | None, typer.Option(metavar="K", help="Draw from the K likeliest tokens.")] = None,
    top_p: Annotated[float, typer.Option(metavar="P", help="Draw from the likeliest tokens that add up to P.")] = 1.0,
    seed: Annotated[int, typer.Option(metavar="S", help="The same seed gives the same text.")] = 0,
    checkpoint: Checkpoint = "current",
    device: Annotated[str, typer.Option(metavar="NAME", help="auto, cpu, mps, cuda or cuda:N.")] = "auto",
    runs: Runs = None,
    as_json: Json = False,
) -> None:
    """Write text with a trained language model."""
    from trainkit.launch.trained import load
    from trainkit.models.generate import Sampling

    sampling = Sampling(temperature, top_k, top_p, seed)
    loaded = load(run, checkpoint, device=device, runs=runs)
    pieces = loaded.stream(prompt, tokens, sampling)
    if as_json:
        place = {"run_id": loaded.run.id, "run_dir": loaded.run.path, "step": loaded.info["step"]}
        return output.print_json({"text": "".join(pieces), "prompt": prompt, **place})
    print(prompt, end="", flush=True)
    for piece in pieces:
        print(piece, end="", flush=True)
    return print()
