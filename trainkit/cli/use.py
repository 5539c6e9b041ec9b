"""The commands that use a trained model."""

import itertools
import re
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trainkit.base import files, units
from trainkit.base.console import escape_controls, say
from trainkit.base.errors import InputError
from trainkit.cli import output
from trainkit.cli.options import (
    Checkpoint,
    DataOverrides,
    Device,
    Json,
    ModelName,
    RunName,
    Runs,
    Thresholds,
    TrustCode,
    complete_run,
    is_override,
    refuse_both_forms,
    refuse_other_keys,
    run_and_overrides,
    threshold_of,
)
from trainkit.config.fixed_keys import SCORING_KEYS
from trainkit.runs.locate import short_path
from trainkit.runs.metrics import COUNTS
from trainkit.runs.results import truth_and_answer

if TYPE_CHECKING:
    from trainkit.experiment.evaluate import Scored

MAX_MATRIX = 30  # classes
WORST = 12  # examples in a report
PROMPT_END = 400  # characters that are shown of a long prompt


class Split(StrEnum):
    val = "val"
    test = "test"


def evaluate(
    run: ModelName = None,
    overrides: DataOverrides = None,
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help="Evaluate on this file, folder or glob instead.")
    ] = None,
    split: Annotated[Split, typer.Option(help="The split to evaluate on; test reads data.test_path.")] = Split.val,
    labels: Annotated[
        str | None, typer.Option(metavar="FILE", help="For images: the labels of --data, as a table or an IDX file.")
    ] = None,
    worst: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, help=f"List the N worst examples. Default: {WORST} replies, or in a report; else none."
        ),
    ] = None,
    page: Annotated[
        Path | None,
        typer.Option("--report", metavar="FILE", help="Also write one HTML file that explains the result to anyone."),
    ] = None,
    threshold: Thresholds = None,
    checkpoint: Checkpoint = "default",
    trust_code: TrustCode = False,
    runs: Runs = None,
    as_json: Json = False,
) -> None:
    """Evaluate a checkpoint on the whole validation set, or on other data."""
    from trainkit.experiment.reopen import open_if_run

    files.refuse_url(page or "", "--report", "Write a local file, and then send it.")
    if page and page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report {page} should end in .html.")
    run, overrides = run_and_overrides(run, overrides)
    if folder := open_if_run(run, runs, trust_code):
        refuse_other_keys(
            "eval", overrides, "device", "train.micro_batch", "train.batch", "train.threads", *SCORING_KEYS
        )

    from trainkit.experiment.evaluate import OtherData, evaluate_model, evaluate_run

    other = OtherData(data, labels) if data else None
    if folder:
        scored = evaluate_run(folder, overrides, checkpoint, split.value, other, threshold_of(threshold))
    else:
        scored = evaluate_model(str(run), overrides, checkpoint, other, trust_code, threshold_of(threshold))
    report = scored.to_dict()
    if "val_replies" in report:
        wrong = scored.mistakes(report["val_replies"])
        report["wrong_replies"] = len(wrong)
        report["worst"] = wrong[: WORST if worst is None and (page or not as_json) else worst]
    elif worst and not scored.loaded.lists_mistakes:
        raise InputError(
            f"--worst lists wrong answers, and {scored.loaded.name} is not scored by its answers. Leave it out."
        )
    elif count := (WORST if page and worst is None else worst):
        report["worst"] = scored.mistakes(count)
    for warning in report["warnings"]:
        say(f"warning: {warning}")
    if page:
        _write_report(scored, report, page, data or (scored.config.data.test_path if split == Split.test else None))
    if as_json:
        return output.print_json(report)
    amounts = [f"{report[name]:,} {name.removeprefix('val_')}" for name in COUNTS if name in report]
    label = f"{data}:" if data else {"val": "validation", "test": "test"}[split]
    declared = scored.task.declared_metrics
    print(
        ", ".join(
            [f"step {report['step']:,}" if folder else str(run), *amounts, output.metrics(report, declared, label)]
        )
    )
    if report["intervals"]:
        print(
            escape_controls(output.intervals(report["intervals"], declared, scored.spread.groups, scored.spread.unit))
        )
    if "normalisation" in report:
        print(f"WER and CER are on normalised text: {report['normalisation']}.")
    if "range_coverage" in report and scored.split != "val":
        print(f"The 90% ranges hold {report['range_coverage']:.1%} of the true values.")
    if "per_class" in report:
        _print_classes(report)
    if "wrong_replies" in report:
        if report["val_replies"] < (examples := scored.task.val_size) > (scored.config.train.eval_replies or 0):
            print(output.replies_left_out(report["val_replies"], examples, f"add train.eval_replies={examples}"))
        return _print_wrong_replies(report)
    return _print_mistakes(report["worst"]) if worst else None


def _write_report(scored: "Scored", report: dict[str, Any], path: Path, data_name: str | None) -> None:
    """It adds the columns' `importance` to `report`."""
    from trainkit.base.permissions import restrict_like
    from trainkit.experiment.importance import column_importance
    from trainkit.studies.model_report import page

    if importance := column_importance(scored):
        report["importance"] = importance
    files.make_folder(path.parent)
    with files.replacing(path) as scratch:
        scratch.touch()
        sources = [scored.loaded.run and scored.loaded.run.path, data_name and Path(data_name)]
        restrict_like(scratch, [source for source in sources if source and source.exists()])
        scratch.write_bytes(page(scored, report, data_name).encode(errors="replace"))
    quoted = len(report.get("worst", []))
    say(
        f"Wrote {path}."
        + (f" It shows {units.plural(quoted, 'example')} of the data; --worst 0 shows none." if quoted else "")
    )


def _print_mistakes(mistakes: list[dict[str, Any]]) -> None:
    rows = [[short_path(mistake["input"]), *truth_and_answer(mistake)] for mistake in mistakes]
    typer.echo("\n" + (output.table([["WORST", "TRUE", "PREDICTED"], *rows]) if rows else "No example is wrong."))


def _print_wrong_replies(report: dict[str, Any]) -> None:
    count, listed = report["wrong_replies"], report["worst"]
    more = f" These are the worst; --worst {count} lists all." if count > len(listed) > 0 else ""
    print(f"\nWrong replies: {count:,} of {report['val_replies']:,}.{more}")
    for mistake in listed:
        scores = ", ".join(f"{name} {units.significant(value)}" for name, value in mistake["scores"].items())
        print(escape_controls(f"\n{short_path(mistake['input'])}  ({scores})", keep="\n"))
        for label, name in (("prompt", "prompt"), ("reference", "true"), ("reply", "text")):
            if (text := mistake[name]) or name == "text":
                text = f"...{text[-PROMPT_END:]}" if name == "prompt" and len(text) > PROMPT_END else text
                print(f"  {label:<10} {escape_controls(text)}")


def _print_classes(report: dict[str, Any]) -> None:
    columns = ("precision", "recall", "f1")
    labels = report["labels"]
    rows = [
        [label, *(output.number(own[column]) for column in columns), f"{own['support']:,}"]
        for label, own in report["per_class"].items()
    ]
    typer.echo("\n" + output.table([["class", *columns, "examples"], *rows], right=range(1, 5)))
    if "confusion" not in report:
        return None
    if len(labels) > MAX_MATRIX:
        return print(f"\nWith more than {MAX_MATRIX} classes, the confusion matrix is only in --json.")
    matrix = [
        [label, *(str(count or ".") for count in row)] for label, row in zip(labels, report["confusion"], strict=True)
    ]
    return typer.echo("\n" + output.table([["true \\ predicted", *labels], *matrix], right=range(1, len(labels) + 1)))


def predict(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN] INPUT [KEY=VALUE]...",
            help="A run, an export or a Hub name (default: the newest run that can predict), then a table, "
            "a file of texts or prompts, an image, an audio file, a folder or a glob.",
            autocompletion=complete_run,
        ),
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, with every class's probability.")] = False,
    as_srt: Annotated[bool, typer.Option("--srt", help="Print one recording's subtitles as SRT.")] = False,
    as_vtt: Annotated[bool, typer.Option("--vtt", help="Print one recording's subtitles as WebVTT.")] = False,
    corpus: Annotated[
        str | None, typer.Option(metavar="PATH", help="For an embedding model: search these documents for each input.")
    ] = None,
    top: Annotated[int, typer.Option(metavar="N", min=1, help="With --corpus: the documents to list.")] = 3,
    npy: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For an embedding model: write the vectors as a NumPy array.")
    ] = None,
    input_type: Annotated[
        str | None, typer.Option("--as", metavar="TYPE", help="query or document: add the model's prefix for that.")
    ] = None,
    threshold: Thresholds = None,
    checkpoint: Checkpoint = "default",
    device: Device = "auto",
    trust_code: TrustCode = False,
    runs: Runs = None,
    as_json: Json = False,
) -> None:
    """Predict on new rows, texts or images, reply to prompts, transcribe audio, or run your own task."""
    from trainkit.experiment.reopen import check_applies, open_if_run

    words = words or []
    overrides, places = list(filter(is_override, words)), [word for word in words if not is_override(word)]
    if len(places) not in (1, 2):
        raise InputError(
            "predict takes one INPUT: a table, a file of prompts, an image or a clip. "
            "For several files give their folder, or a glob in quotes."
        )
    *name, source = places
    refuse_other_keys("predict", overrides, "train.micro_batch", "train.batch", "train.max_reply_tokens", "task")
    refuse_both_forms(as_json, as_csv)
    if as_srt + as_vtt + (as_json or as_csv) + bool(npy) > 1:
        raise InputError("Choose one of --srt, --vtt, --csv, --npy and --json.")
    if corpus and (npy or input_type):
        raise InputError("--corpus searches, and --npy and --as are for vectors. Leave one out.")
    if npy and (npy.suffix != ".npy" or npy.exists()):
        raise InputError(f"--npy {npy} should be a new file whose name ends in .npy.")
    model = name[0] if name else None
    folder = open_if_run(model, runs, trust_code, "predict")

    from trainkit.experiment.load import load

    loaded = load(folder.path if folder else model, checkpoint, device=device, trust_code=trust_code)
    check_applies("predict", loaded.config.task_kind, loaded.name)
    if threshold:
        loaded = loaded.with_threshold(threshold_of(threshold))
        say(f"note   {loaded.head.decision_rule() or 'That is the usual threshold.'}")
    if as_srt or as_vtt:
        return output.print_text(loaded.subtitles(source, "srt" if as_srt else "vtt", overrides))
    if corpus:
        parts = loaded.search_in_parts(source, corpus, top, overrides)
    elif npy or input_type:
        parts = loaded.vectors_in_parts(source, overrides, input_type)
    else:
        parts = loaded.predict_in_parts(source, overrides)
    if npy:
        return _write_vectors(parts, npy)
    if as_json:
        return output.print_json_with_list(loaded.origin(), "predictions", parts)
    for number, part in enumerate(parts):
        _print_predictions(
            [row for prediction in part for row in loaded.as_rows(prediction, as_csv)], as_csv, not number
        )
    return None


def _write_vectors(parts: Iterator[list[dict[str, Any]]], path: Path) -> None:
    import numpy as np

    vectors = np.concatenate([np.array([prediction["embedding"] for prediction in part], np.float32) for part in parts])
    files.make_folder(path.parent)
    with files.replacing(path) as scratch, scratch.open("wb") as file:
        np.save(file, vectors)
    print(
        f"Wrote {units.plural(len(vectors), 'vector')} of {vectors.shape[1]:,} numbers to {path}, in the inputs' order."
    )


def _print_predictions(records: list[dict[str, Any]], as_csv: bool, has_heading: bool) -> None:
    columns = list(dict.fromkeys(itertools.chain.from_iterable(records)))
    rows = [list(map(record.get, columns, itertools.repeat(""))) for record in records]
    if as_csv:
        return output.print_csv([columns, *rows] if has_heading else rows)
    cells = [[units.significant(cell) if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    ends_in_numbers = all(re.fullmatch(r"[-+\d.,e%]+", row[-1]) for row in cells)
    heading = [name.upper() for name in columns]
    text = output.table([heading, *cells], right=[len(columns) - 1] if ends_in_numbers else [])
    return typer.echo(text if has_heading else text.partition("\n")[2])


def sample(
    run: ModelName = None,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The text to continue.")] = "",
    chat: Annotated[
        bool, typer.Option("--chat", help="Send the prompt as a user message, through the chat template.")
    ] = False,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message. It implies --chat.")] = None,
    tokens: Annotated[int, typer.Option(metavar="N", help="The most tokens to generate.")] = 400,
    temperature: Annotated[
        float, typer.Option(metavar="T", help="0 is greedy decoding. Higher values give more random text.")
    ] = 0.8,
    top_k: Annotated[int | None, typer.Option(metavar="K", help="Sample from the K most likely tokens.")] = None,
    top_p: Annotated[
        float, typer.Option(metavar="P", help="Sample from the most likely tokens whose probabilities add up to P.")
    ] = 1.0,
    seed: Annotated[int, typer.Option(metavar="S", help="The same seed gives the same text.")] = 0,
    checkpoint: Checkpoint = "default",
    device: Device = "auto",
    trust_code: TrustCode = False,
    runs: Runs = None,
    as_json: Json = False,
) -> None:
    """Generate text with a trained language model."""
    from trainkit.experiment.reopen import check_applies, open_if_run

    folder = open_if_run(run, runs, trust_code, "sample")

    from trainkit.experiment.load import load
    from trainkit.inference.sampling import Sampling

    sampling, chat = Sampling(temperature, top_k, top_p, seed), chat or system is not None
    loaded = load(folder.path if folder else run, checkpoint, device=device, trust_code=trust_code)
    check_applies("sample", loaded.config.task_kind, loaded.name)
    loaded.generator.take_weights()
    if loaded.expects_chat and not chat:
        say("note   This model was trained on chats. Add --chat for its reply; without that, it continues the text.")
    messages = [] if system is None else [{"role": "system", "content": system}]
    messages.append({"role": "user", "content": prompt})
    pieces = loaded.stream(loaded.chat_ids(messages) if chat else prompt, tokens, sampling)
    if as_json:
        return output.print_json({"text": "".join(pieces), "prompt": prompt, **loaded.origin()})
    print("" if chat else prompt, end="", flush=True)
    for piece in pieces:
        output.print_text(piece)
    return print()


def export(
    out: Annotated[
        str, typer.Option(metavar="DIR", help="A new or an empty folder, or hf://OWNER/NAME.", show_default=False)
    ],
    run: RunName = None,
    format: Annotated[
        str | None, typer.Option(metavar="NAME", help="onnx, gguf or litert. Default: safetensors, for transformers.")
    ] = None,
    trainable: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN", help="For litert: only these parameters may train. Repeat it for each pattern."
        ),
    ] = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Export only the LoRA adapters, for peft.")] = False,
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="float32, bfloat16 or float16. For gguf also f16, its default, q8_0 and q4_0."
        ),
    ] = None,
    threshold: Thresholds = None,
    public: Annotated[bool, typer.Option("--public", help="For the Hub: upload to a public repository.")] = False,
    replace: Annotated[bool, typer.Option("--replace", help="For the Hub: replace the repository's files.")] = False,
    checkpoint: Checkpoint = "default",
    runs: Runs = None,
    as_json: Json = False,
) -> None:
    """Export a model for transformers, ONNX, llama.cpp or LiteRT, with its preprocessing and a model card."""
    from trainkit.exporters.export import export

    report = export(
        run,
        out,
        checkpoint,
        adapter=adapter,
        dtype=dtype,
        runs=runs,
        format=format,
        trainable=trainable,
        threshold=threshold_of(threshold),
        public=public,
        replace=replace,
    )
    if as_json:
        return output.print_json(report)
    if "url" in report:
        folder, code = f"{report['url']} ({'public' if public else 'private'})", report["usage"]
    else:
        folder = short_path(report["out"])
        code = f"folder = {folder!r}\n{report['usage']}"
    print(f"Exported step {report['step']:,} of {report['run_id']} to {folder}: {', '.join(report['files'])}")
    notes = [report[name] for name in ("check", "decision", "holds") if name in report]
    print(*notes, *([escape_controls(report["licence"])] if "licence" in report else []), sep="\n")
    return print("Load it in Python:", *(f"  {escape_controls(line)}" for line in code.splitlines() if line), sep="\n")
