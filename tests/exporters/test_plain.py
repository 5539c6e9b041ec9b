"""Plain exports, model cards, and what a killed export leaves."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt

import trainkit
from tests.helpers import REPOSITORY, table_text, wait_for
from trainkit.base.files import remove_abandoned

EXAMPLES = REPOSITORY / "experiments/examples"
HANGS = """
import sys, threading, trainkit.base.files
from trainkit.cli.main import execute

def hang(path):
    if path.is_dir() and path.name.startswith(".tmp-"):
        open("hanging", "w").close()
        threading.Event().wait()

trainkit.base.files.fsync = hang
execute(sys.argv[1:])
"""


@pytest.fixture
def plants():
    Path("plants.csv").write_text(table_text())
    return trainkit.train({"data": {"kind": "table", "path": "plants.csv", "label": "species"}}, ["train.steps=5"])


@pytest.mark.parametrize("dropped", [(), ("step", "objective", "data")], ids=["today", "format 1"])
def test_a_classifiers_export_predicts_and_scores_without_its_run(plants, cli, dropped):
    expected, scored = trainkit.load(plants).predict("plants.csv"), cli("eval", "--data", "plants.csv", "--json").json
    trainkit.export(plants, "out")
    shutil.rmtree("experiments")
    settings = json.loads(Path("out/config.json").read_text())
    Path("out/config.json").write_text(json.dumps({key: settings[key] for key in settings if key not in dropped}))
    assert trainkit.load("out").predict("plants.csv") == expected
    assert cli("predict", "out", "plants.csv", "--json").json["predictions"] == expected
    label = ["data.label=species"] if dropped else []
    assert cli("eval", "out", *label, "--data", "plants.csv", "--json").json["val_loss"] == pytest.approx(
        scored["val_loss"]
    )
    assert "Use `trainkit predict`" in cli("sample", "out", status=2).err


def test_an_mlp_on_text_samples_from_its_export(tiny):
    run = trainkit.train(tiny, ["model.kind=mlp", "train.steps=2"])
    assert trainkit.export(run, "out")["format"] == "plain"
    assert trainkit.load("out").sample("the", 20) == trainkit.load(run).sample("the", 20)


@pytest.mark.parametrize("name", ["my_task", "my_attention"])
def test_an_export_of_own_code_names_that_code_and_runs_it_only_when_trusted(name):
    run = trainkit.train(EXAMPLES / f"{name}.yaml", ["train.steps=2", "train.eval_examples=2", "device=cpu"])
    trainkit.export(run, "first")
    text = (Path("first").rename("moved") / "config.json").read_text()
    assert f"code/{name}.py:" in text and "decoder" not in text and str(REPOSITORY) not in text
    with pytest.raises(trainkit.InputError, match="trust_code=True"):
        trainkit.load("moved")
    exported, trained = trainkit.load("moved", trust_code=True), trainkit.load(run)
    torch.testing.assert_close(exported.model.state_dict(), trained.model.state_dict(), rtol=0, atol=0)


def test_the_card_shows_a_name_as_text_and_holds_no_path():
    name = "<img src=x> [a](b) *c* `d` _e_ |\n# f"
    Path("task.py").write_text((EXAMPLES / "my_task.py").read_text().replace("length: int = 64", "length=64, **_"))
    paths = ["/home/zoe/a.csv", {"deep": ["C:\\Users\\zoe\\b.csv", "s3://zoe:key@host/c.csv?sig=zoe"]}]
    config = {"name": name, "task": "task.py:Task", "args": {"files": paths, "fence": "a\n```\n<b>"}}
    trainkit.export(trainkit.train(config, ["train.steps=1"]), "out")
    card = Path("out/README.md").read_text()
    assert "zoe" not in card and str(Path.cwd()) not in card and "b.csv" in card
    blocks = MarkdownIt("commonmark").enable("table").parse(card.split("---\n", 2)[2])
    assert [(part.type, part.content) for part in blocks[1].children] == [("text", name.replace("\n", "\\n"))]
    assert [block.type for block in blocks if block.type in ("fence", "html_block")] == ["fence", "fence"]


@pytest.mark.parametrize("command", ["export run --out exports/one", "learn run samples.jsonl"])
def test_the_next_command_clears_what_a_kill_left_but_not_what_is_being_written(plants, spawn, cli, command):
    sample = {"input": {"height": 1010, "soil": "clay", "leaves": 1}, "label": "fern", "reviewed": True}
    Path("samples.jsonl").write_text(json.dumps(sample))
    process = spawn(*command.split(), command=[sys.executable, "-c", HANGS])
    wait_for(Path("hanging").exists)
    [scratch] = Path().rglob(".tmp-*")
    remove_abandoned(scratch.parent)
    assert scratch.is_dir()
    process.kill()
    process.wait()
    cli(*command.split())
    assert list(Path().rglob(".tmp-*")) == []
