"""The manual's examples are run as they are written."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.helpers import REPOSITORY, table_text
from trainkit.config.reference import reference

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "console")], ids=lambda page: page.name)
def test_a_pages_commands_work_in_order(page, tiny, cli):
    for name in ("my_attention.py", "my_attention.yaml"):
        shutil.copy(REPOSITORY / "experiments/examples" / name, name)
    Path("plants.csv").write_text(table_text())
    Path("new_plants.csv").write_text("height,soil,leaves\n12.5,clay,4\n")
    commands = re.findall(r"^\$ trainkit (.*)", "".join(blocks(page, "console")), re.MULTILINE)
    assert commands
    for command in commands:
        cli(*shlex.split(command, comments=True))


def test_the_notebook_example_works(cli, capsys):
    cli("init")
    exec(blocks(REPOSITORY / "docs/library.md", "python")[0], {})
    assert capsys.readouterr().out.startswith("completed ")


def test_the_config_reference_is_the_schemas():
    assert (REPOSITORY / "docs/config.md").read_text("utf-8").endswith(reference())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
