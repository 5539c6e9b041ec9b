"""Every cell of the tables in docs/commands.md: the command works on that kind of run, or says what to do instead."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import trainkit
from tests.encoders import write_photos
from tests.helpers import REPOSITORY, table_text
from tests.pretrained import write_chats
from tests.tasks.language.test_preference import PAIRS

SHORT = {"device": "cpu", "train.steps": 4, "train.batch": 4, "train.sample_tokens": 0}
PLANTS = {"data": {"kind": "table", "path": "plants.csv", "label": "species"}, "model": {"kind": "mlp"}}
ROW = {"height": 1010, "soil": "clay", "leaves": 1}
ADVICE = r"trainkit \w|--format|[Ll]eave (it )?out|data\.chat_template|predict_file|trainkit\.load"


def cells(table):
    text = re.findall(r"(?:^\|.*\n)+", (REPOSITORY / "docs/commands.md").read_text("utf-8"), re.MULTILINE)[table]
    heading, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in text.splitlines())
    return {name: dict(zip(heading[1:], row, strict=True)) for name, *row in rows}


@pytest.fixture
def make(tiny, pretrained, tiny_model, finetune, cli):
    """Makes a run of a kind. Returns it, a file of its inputs, and a reviewed sample's input and label."""
    Path("plants.csv").write_text(table_text(), "utf-8")
    plants, photos = ("plants.csv", ROW, "fern"), ("photos/red", "new.png", "red")

    def train(config, *given, **keys):
        return trainkit.train(config, SHORT | keys).run_dir, *(given or plants)

    def tune(base, data, **keys):
        return train(
            {"data": {"kind": "chat", "path": data}, "model": {"pretrained": base, "lora": {"rank": 2}}} | keys
        )

    def preference():
        Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in PAIRS))
        return tune(pretrained("qwen3"), "pairs.jsonl", objective="preference")

    def encoder(name, *given):
        return finetune(name, {"train.steps": 2}).run_dir, *given

    def learner():
        with trainkit.Learner(train(PLANTS)[0]) as one:
            one.train(one.encode([ROW]), ["fern"], reviewed=True)
            one.save()
        return next(Path("experiments/runs").glob("learner*")), *plants

    def script():
        with trainkit.Run("script", {}) as run:
            run.log(loss=1.0, val_loss=1.0)
            trainkit.save_checkpoint(run.dir / "last", torch.nn.Linear(1, 1), {})
        return run.dir, *plants

    job = {"federated.rounds": 2, "federated.local_steps": 2, "federated.volunteers": 2}
    examples = REPOSITORY / "experiments/examples"
    own = REPOSITORY / "tests/stored/1/own_seed00_20261225150636/code/line.py"
    return lambda kind: {
        "Language model": lambda: train(tiny),
        "Fine-tuned chat model": lambda: tune(pretrained("llama"), write_chats(Path("chats.jsonl"))),
        "DPO": preference,
        "GRPO": lambda: tune(
            pretrained("llama"), write_chats(Path("chats.jsonl")), objective="reward", train={"reward": "chrf"}
        ),
        "Other pretrained language model": lambda: tune(tiny_model("gemma2"), write_chats(Path("chats.jsonl"))),
        "Table classifier": lambda: train(PLANTS | {"model": {"kind": "tabular"}}),
        "Table regressor, MLP": lambda: train(
            PLANTS,
            "plants.csv",
            {"height": 1010, "soil": "clay", "species": "fern"},
            1,
            **{"data.label": "leaves"},
            objective="regression",
        ),
        "Tagger, MLP": lambda: train(PLANTS, "plants.csv", ROW, ["fern", "oak"], objective="multilabel"),
        "Image classifier, CNN": lambda: train(
            {"data": {"kind": "images", "path": write_photos()}, "model": {"kind": "cnn"}}, *photos
        ),
        "Pretrained image classifier": lambda: encoder("dinov2", *photos),
        "Pretrained text classifier": lambda: encoder("bert", "messages.csv", {"body": "a free lunch"}, "spam"),
        "Entity recogniser": lambda: encoder("entities", "entities.jsonl", "Ada", "name"),
        "Embedding model": lambda: encoder("embedding", "pairs.jsonl", "a b", "0 1"),
        "Speech recogniser": lambda: encoder("whisper", "clips/0.wav", "clips/0.wav", "zero"),
        "Federated language model": lambda: train(tiny, **job),
        "Table classifier from sites": lambda: train(
            PLANTS | {"model": {"kind": "tabular"}}, **job, **{"federated.local_data": True}
        ),
        "Learner of an MLP classifier": learner,
        "Task of your own": lambda: train({"task": f"{own}:Line"}),
        "Decoder with a part of your own": lambda: train(tiny, **{"model.mlp": f"{examples}/my_mlp.py:Experts"}),
        "Your task for a chat model": lambda: train(
            examples / "my_language_task.yaml", **{"model.pretrained": pretrained("llama")}
        ),
        "Script": script,
    }[kind]()


def check(cli, expected, *command, **options):
    outcome = cli(*command, status=0 if expected == "yes" else 2, **options)
    assert expected == "yes" or re.search(ADVICE, outcome.err), outcome


@pytest.mark.parametrize(("kind", "row"), cells(0).items(), ids=cells(0))
@pytest.mark.lengthy
def test_a_command_works_or_says_what_to_do(kind, row, make, cli, serve_once):
    run, inputs, example, label = make(kind)
    if example == "new.png":
        shutil.copy("photos/red/9.png", example)
    Path("samples.jsonl").write_text(json.dumps({"input": example, "label": label, "reviewed": True}))
    Path("prompts.txt").write_text("the cat\n")
    arguments = {
        "sample": ["--tokens", 3],
        "chat": ["--tokens", 3],
        "predict": ["prompts.txt", "train.max_reply_tokens=3"] if row["sample"] == "yes" else [inputs],
        "learn": ["samples.jsonl", "--epochs", 1],
        "serve review": ["--inbox", inputs],
    }
    for command, expected in row.items():
        words = [*command.split(), run, *arguments.get(command, [])]
        if command.startswith("serve") and expected == "yes":
            serve_once(*words)
        else:
            check(cli, expected, *words, stdin="the cat\n")
    for command in ("show", "compare", "verify"):
        cli(command, run)
    assert run.name in cli("ls").out
    cli("rm", run, "--yes")


@pytest.mark.parametrize(("kind", "row"), cells(1).items(), ids=cells(1))
@pytest.mark.lengthy
def test_an_export_works_or_says_what_to_do(kind, row, make, cli):
    run = make(kind)[0]
    for number, (option, expected) in enumerate(row.items()):
        check(cli, expected, "export", run, *option.removeprefix("export").split(), "--out", f"out{number}")
        assert Path(f"out{number}/README.md").exists() == (expected == "yes")


def test_both_tables_have_every_kind_of_run():
    assert list(cells(0)) == list(cells(1)) and len(cells(0)) == 21
