"""A real sweep, watched while it trains."""

import subprocess

import pytest
from playwright.sync_api import expect

import trainkit
from tests.browser import cut_off, until
from tests.conftest import TINY
from tests.helpers import COMMAND, prose, wait_for
from trainkit.runs.locate import list_runs

NAME = "shakespeare_character_model_with_a_long_name"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A runs folder with the two running trials of a sweep, and one other run."""
    folder = tmp_path_factory.mktemp("sweep")
    root = folder / "runs"
    (folder / "input.txt").write_text(prose(), encoding="utf-8")
    (folder / f"{NAME}.yaml").write_text(TINY)
    with trainkit.Run("unrelated", {}, root):
        pass
    endless = ["train.steps=1e6", "train.eval_every=1e6", "train.save_every=1e6"]
    command = [
        *COMMAND,
        "sweep",
        f"{NAME}.yaml",
        "optim.weight_decay=0.01,0.02",
        *endless,
        "--jobs",
        "2",
        "--runs",
        root,
    ]
    with subprocess.Popen(command, cwd=folder) as sweep:
        try:
            wait_for(lambda: sweep.poll() is not None or sum(bool(run.status["step"]) for run in list_runs(root)) == 2)
            assert sweep.poll() is None
            yield root
        finally:
            sweep.terminate()  # it pauses its trials


@pytest.mark.lengthy
def test_the_differing_keys_of_a_live_sweep_can_be_read(server, person):
    page = person.open(server.url)
    expect(page.locator("h1")).to_contain_text(f"Sweep {NAME}.yaml optim.weight_decay=0.01,0.02")
    person.press(page.locator("#trials tr", has_text="0.01").get_by_role("link"))
    expect(page.locator("#heading h1")).to_contain_text("weight_decay-0.01")
    if person.has_phone:
        person.press(page.get_by_role("button", name="Runs (3)"))
    person.type(page.get_by_label("Filter runs"), "shake")
    expect(page.locator(".run .name")).to_contain_text(["weight_decay-0.01", "weight_decay-0.02"])
    assert cut_off(page.locator("#runs")) == []
    person.press(page.get_by_role("checkbox", name="weight_decay-0.02"))
    if person.has_phone:
        person.press(page.get_by_role("button", name="Runs (3)"))

    expect(page.locator("#heading th")).to_have_text(["run", "optim.weight_decay", "best loss", "state", "step"])
    step = page.locator("#heading td").last
    expect(step).not_to_have_text(step.text_content())
    values = page.locator("#heading td[data-label='optim.weight_decay']")
    expect(values).to_have_text(["0.01", "0.02"])
    for value in values.all():
        expect(value).to_be_in_viewport(ratio=0.99)
    assert cut_off(page.locator("#heading")) == []
    if person.has_phone:  # each value has its key beside it
        assert values.first.evaluate("node => getComputedStyle(node, '::before').content") == '"optim.weight_decay"'
    named = (
        "[...new Set(document.querySelector('.chart')?.lines.map((line) => line.name))].filter(Boolean).sort().join()"
    )
    until(page, f"{named} === '…decay-0.01_seed00,…decay-0.02_seed00'")
