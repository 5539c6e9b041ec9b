"""The manual's examples are run as they are written."""

import json
import re
import shlex
from pathlib import Path

import httpx
import pandas as pd
import pytest

from tests.helpers import REPOSITORY, announced, copy_examples, prose, table_text
from trainkit.config.reference import json_schema, reference

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
SMALLER = {
    "configs/federated.yaml": "data.path=input.txt federated.local_steps=1 model.width=16",
    "configs/char_lm.yaml": "train.steps=2",
    "my_parts.yaml": "train.steps=10",
    "configs/private.yaml": "federated.rounds=2",
}
PRETRAINED = {"photos": "dinov2", "text_classifier": "bert", "speech": "whisper"}  # by the config's name
PRETRAINED |= {"entities": "entities", "embedding": "embedding"}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "console")], ids=lambda page: page.name)
@pytest.mark.lengthy
def test_a_pages_commands_work_in_order(page, tiny, cli, spawn, pretrained, finetune):
    stand_in = pretrained("llama") if page.name in ("pretrained.md", "README.md") else None
    smaller = SMALLER | {"configs/finetune.yaml": f"model.pretrained={stand_in} train.epochs=null train.steps=2"}
    for config, name in PRETRAINED.items():
        if f"$ trainkit run configs/{config}.yaml" in page.read_text("utf-8"):
            smaller[f"configs/{config}.yaml"] = (
                f"model.pretrained={finetune.setup(name)[1]['model.pretrained']} train.steps=2"
            )
    if Path("photos").exists():
        Path("photos/red").rename("photos/ants")
    copy_examples("my_*")
    for seed, name in enumerate(("books.txt", "notes.txt")):
        Path(name).write_text(prose(seed=seed), "utf-8")
    for name in ("texts.txt", "queries.txt", "passages.txt"):
        Path(name).write_text("we met Ada\nin Rome\n")
    Path("plants.csv").write_text(table_text())
    Path("new_plants.csv").write_text("height,soil,leaves\n12.5,clay,4\n")
    Path("tickets.csv").write_text("amount,tags\n" + '1,bug\n2,billing\n3,"billing, bug"\n' * 10)
    Path("alpaca.json").write_text(json.dumps([{"instruction": f"the cat {n}", "output": "sat"} for n in range(10)]))
    row = {"height": 1010, "soil": "clay", "leaves": 1}
    Path("reviewed.jsonl").write_text(json.dumps({"input": row, "label": "fern", "reviewed": True}))
    commands = re.findall(r"^\$ trainkit (.*)", "".join(blocks(page, "console")), re.MULTILINE)
    assert commands
    for command in commands:  # with the sizes cut down, and a tiny model in place of a download
        words = [
            str(stand_in) if word.startswith("HuggingFaceTB/") else word for word in shlex.split(command, comments=True)
        ]
        if words[0] == "serve":
            url = announced(spawn(*words, "--port", 0, "--no-browser"))
            assert httpx.get(url, headers={"accept": "text/html"}).text.startswith("<!doctype html>")
        else:
            cli(*words, *(smaller.get(words[1], "").split() if words[0] == "run" else []))


def test_the_notebook_example_works(cli, capsys):
    cli("init")
    notebook, frames = blocks(REPOSITORY / "docs/library.md", "python")[:2]
    houses = pd.DataFrame({"area": range(30, 150, 4), "price": [9000 + 3000 * (n + n % 3) for n in range(30)]})
    exec(notebook + frames, found := {"houses": houses.sample(frac=1, random_state=0), "new_houses": houses[:3]})
    assert list(found["model"].predict(houses)) == ["value", "low", "high"]
    assert capsys.readouterr().out.startswith("completed ")


def test_the_config_reference_is_the_schemas():
    assert (REPOSITORY / "docs/config.md").read_text("utf-8").endswith(reference())
    assert (REPOSITORY / "configs/schema.json").read_text("utf-8") == json_schema()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))
    ):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_learner_example_works(cli):
    Path("plants.csv").write_text(table_text())
    cli("init")
    cli("run", "configs/table.yaml", "data.path=plants.csv", "data.label=species", "name=plants")
    exec(blocks(REPOSITORY / "docs/learning.md", "python")[0], {})
    assert cli("show", "learner", "--json").json["generations"][-1]["step"] == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_that_are_only_shown_exist_with_their_flags(page, cli):
    """Those in `sh` blocks need another machine, a proxy or a link."""
    for line in re.findall(r"^trainkit (.*)", "".join(blocks(page, "sh")), re.MULTILINE):
        words = shlex.split(line, comments=True)
        verb = words[:2] if re.match(r"(serve|job) \w", line) else words[:1]
        assert set(re.findall(r"--[\w-]+", " ".join(words))) <= set(re.findall(r"--[\w-]+", cli(*verb, "--help").out))


def test_the_architecture_names_only_files_that_exist():
    text = (REPOSITORY / "docs/architecture.md").read_text("utf-8")
    package = REPOSITORY / "trainkit"
    assert [path for path in re.findall(r"`(\w+/[\w/]+\.(?:py|js))`", text) if not (package / path).is_file()] == []
    rows = re.findall(r"^\| (`[\w/]+/`.*?) \| (.*) \|$", text, re.MULTILINE)
    assert len(rows) > 20
    for folders, files in rows:
        stems = {path.stem for folder in re.findall("`(.*?)`", folders) for path in (package / folder).rglob("*.py")}
        assert set(re.findall(r"`([a-z_0-9]+)`", re.sub(r"\(.*?\)", "", files))) <= stems, folders
