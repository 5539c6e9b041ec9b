"""What someone who has not seen the terminal can tell of a model and of a search."""

import json
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

import trainkit
from tests.browser import cut_off, until
from tests.encoders import write_lines, write_photos
from tests.helpers import table_text
from tests.studies.conftest import in_process  # noqa: F401
from trainkit.runs.folder import RunFolder


def table_run(name, label_of, rows=300, **keys):
    draws = np.random.default_rng(0)
    values = draws.normal(size=(rows, 2)).round(3).tolist()
    cells = [[str(a), str(b), str(label_of(a, draws))] for a, b in values]
    Path(f"{name}.csv").write_text(table_text([["a", "b", "y"], *cells]))
    config = {"name": name, "data": {"kind": "table", "path": f"{name}.csv", "label": "y"}, "train": {"steps": 30}}
    return trainkit.train(config, keys)


def test_a_model_that_never_finds_the_rare_class_is_plainly_useless(server, person, cli):
    result = table_run("loans", lambda _, draws: "bad" if draws.random() < 0.06 else "good", **{"optim.lr": 1e-3})
    report = cli("eval", result.run_dir, "--json").json
    page = person.open(server.url)
    verdict = page.locator("#verdict")
    expect(verdict.locator(".lead")).to_contain_text(f"{report['val_acc']:.2%}")
    assert report["per_class"]["bad"]["recall"] == 0 and "'bad'" in str(report["warnings"])
    expect(verdict.locator(".note")).to_have_text([f"Warning: {text}" for text in report["warnings"]])
    expect(page.locator(".matrix td")).to_have_text([f"{count:,}" for row in report["confusion"] for count in row])
    expect(page.locator("#examples .good").first).to_be_attached()
    person.press(page.get_by_label("Only the wrong ones"))
    expect(page.locator("#examples .good")).to_have_count(0)
    expect(page.locator("#examples .item").first).to_contain_text("loans.csv:")
    assert cut_off(page.locator("#results")) == []
    items = next((result.run_dir / "predictions").glob("items.json")).read_text()
    assert items.count('"bad"') >= 4  # the examples that are shown over time


def test_a_learner_that_has_learnt_nothing_has_its_sources_warnings(client):
    source = table_run("loans", lambda _, draws: "bad" if draws.random() < 0.06 else "good").run_dir
    trainkit.Learner(source).close()
    [learner] = source.parent.glob("learner*")
    theirs, ours = (client.get(f"/api/run/{run.name}/results").json() for run in (source, learner))
    assert ours["warnings"] == theirs["warnings"] != []


def test_a_regressor_opens_on_its_error_in_the_users_units(server, client, person):
    result = table_run("prices", lambda a, draws: round(5000 + 900 * a + draws.normal(0, 100), 2))
    found = client.get(f"/api/run/{result.run_dir.name}/results").json()
    [error] = [measure for measure in found["measures"] if measure["name"] == found["headline"]]
    assert float(error["value"].replace(",", "")) == pytest.approx(result.figures[found["headline"]], rel=0.01)
    assert result.figures[found["headline"]] > 50 and error["interval"] and error["baseline"]
    page = person.open(server.url)
    expect(page.locator("#verdict .lead")).to_contain_text(error["value"])
    expect(page.locator("#verdict .lead")).to_be_in_viewport()
    expect(page.get_by_role("img", name="predictions against the truth")).to_be_visible()
    person.press(page.get_by_role("tab", name="Predictions"))
    expect(page.locator("#in-use")).to_contain_text("in use")
    assert cut_off(page.locator("main")) == []


def test_a_mislabelled_photo_comes_first_with_its_file(server, person):
    write_photos("train")
    write_photos("val", 3)
    Path("val/red/1.png").rename("val/green/stray.png")
    trainkit.train({"data": {"kind": "images", "path": "train", "val_path": "val"}, "train": {"steps": 40}})
    page = person.open(server.url)
    first = page.locator("#examples .item").first
    expect(first).to_contain_text("green/stray.png")
    expect(first.locator(".bad")).to_contain_text("red")
    until(page, "() => document.querySelector('#examples img').naturalWidth > 0")


def test_a_reply_stands_beside_the_reference_and_the_base_models(server, pretrained, visit):
    base = pretrained("llama")
    records = [{"prompt": f"the cat {number}", "completion": "sat"} for number in range(30)]
    config = {"data": {"kind": "chat", "path": write_lines("chat.jsonl", records)}, "model": {"pretrained": str(base)}}
    result = trainkit.train(config | {"train": {"steps": 2, "batch": 4}})
    example = RunFolder(result.run_dir).path.joinpath("results.json").read_text()
    first = json.loads(example)["worst"][0]
    card = visit(server.url).locator("#examples .item").first
    expect(card.locator("h3")).to_have_text(["Reference", "Model", "Base model"])
    assert card.locator(".pair p").all_text_contents()[::2] == ["sat", first["base"] or "–"]


@pytest.mark.lengthy
def test_a_search_names_its_winner_and_says_why_the_others_were_dropped(tiny, cli, in_process, server, person):  # noqa: F811
    found = cli("sweep", tiny, "optim.lr=1e-5..1e-1", "--trials", 6, "--json").json
    best, *others = found["groups"]
    page = person.open(server.url)
    expect(page.locator("#winner .lead")).to_contain_text(f"{best['mean']:.4f}")
    expect(page.locator("#winner .lead")).to_contain_text("That is the lowest")
    rows = page.locator("#trials tr:has(td)")
    expect(rows.first).to_contain_text("winner")
    dropped = rows.filter(has_text="dropped at step")
    expect(dropped).to_have_count(sum(other["mean"] is None for other in others))
    expect(dropped.first).to_contain_text("went on")
    person.press(page.get_by_role("button", name="Sort by optim.lr").locator("visible=true"))
    rates = [float(text) for text in page.locator("#trials td[data-label='optim.lr']").all_text_contents()]
    assert rates == sorted(rates) and len(rates) == 6
    expect(page.get_by_role("img", name="the metric against optim.lr")).to_be_visible()
    assert cut_off(page.locator("main")) == []
    person.press(dropped.first.get_by_role("link"))
    expect(page.locator("#heading")).to_contain_text("dropped")


def test_a_report_of_unrelated_runs_names_them_and_crowns_none(tiny, cli):
    runs = [trainkit.train(tiny).run_dir, table_run("prices", lambda a, _: round(900 * a, 2)).run_dir]
    cli("compare", "--plot", "report.html")
    page = Path("report.html").read_text()
    assert all(run.name in page for run in runs)
    assert "winner" not in page and "model.kind" not in page.partition("<details")[0]


def test_unticking_a_run_leaves_the_others_their_colours(server, visit):
    names = []
    for name in "abc":
        with trainkit.Run(name, {}) as run:
            run.log(loss=1)
            names.append(run.run_id)
    page = visit(f"{server.url}/?tab=curves&run={'&run='.join(names)}")
    colours = "count => { const { lines } = document.querySelector('.chart') ?? {}; return lines?.length === count && lines.map((line) => line.colour) }"  # noqa: E501
    before = until(page, colours, 3)
    page.get_by_label(f"Overlay {names[0]}").uncheck()
    assert until(page, colours, 2) == before[1:] and len(set(before)) == 3
